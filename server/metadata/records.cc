#include "server/metadata/records.h"

namespace zerod::server {

void Supersede(v1::StoredJob& record, v1::StoredJob newer) {
  if (IsDelta(newer) && record.parked().has_spec()) {
    v1::StoredJob::Parked& base = *record.mutable_parked();
    newer.mutable_parked()->mutable_spec()->Swap(base.mutable_spec());
    newer.mutable_parked()->mutable_placement()->Swap(base.mutable_placement());
    newer.mutable_parked()->mutable_shards()->Swap(base.mutable_shards());
  }
  record = std::move(newer);
}

v1::RecordSummary Summarize(const v1::StoredJob& record) {
  const v1::StoredJob::Parked& parked = record.parked();
  v1::RecordSummary summary;
  summary.set_job(record.name());
  *summary.mutable_stamp() = parked.stamp();
  *summary.mutable_last_change() =
      parked.has_pending() ? parked.pending().stamp() : parked.last_confirmed();
  summary.set_is_journaled(parked.is_journaled());
  return summary;
}

v1::RecordCopy CopyOf(const v1::StoredJob& record, bool is_draft) {
  v1::RecordCopy copy;
  copy.set_kind(is_draft          ? v1::RecordCopy::KIND_DRAFT
                : IsDelta(record) ? v1::RecordCopy::KIND_DELTA
                                  : v1::RecordCopy::KIND_WHOLE);
  *copy.mutable_summary() = Summarize(record);
  copy.set_record(record.SerializeAsString());
  return copy;
}

void Abridge(v1::StoredJob& delta) {
  v1::StoredJob::Parked& parked = *delta.mutable_parked();
  parked.set_is_abridged(true);
  parked.clear_update_counts();
  parked.mutable_progress()->clear_client_state();
  parked.clear_unwritten();
  parked.clear_gpus();
  parked.clear_gpu_limits();
  parked.mutable_pending()->clear_body();
}

}  // namespace zerod::server
