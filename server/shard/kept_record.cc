#include "server/shard/kept_record.h"

#include "common/messages.h"
#include "common/status.h"
#include "server/metadata/records.h"

namespace zerod::server {
namespace {

absl::StatusOr<v1::StoredJob> ParseCopy(const std::optional<v1::RecordCopy>& copy) {
  if (!copy) return absl::NotFoundError("this daemon has no copy of the job's record");
  v1::StoredJob record;
  if (record.ParseFromString(copy->record())) return record;
  return absl::DataLossError("this daemon's copy of the job's record is damaged");
}

}  // namespace

void KeptRecord::Take(v1::RecordCopy copy) {
  if (copy.kind() == v1::RecordCopy::KIND_DRAFT) return void(draft_ = std::move(copy));
  const bool is_whole = copy.kind() == v1::RecordCopy::KIND_WHOLE;
  if (!is_whole && is_interrupted_) return;
  if (draft_ && !IsBefore(copy.summary().last_change(), draft_->summary().last_change())) {
    draft_.reset();
  }
  delta_.reset();
  (is_whole ? whole_ : delta_) = std::move(copy);
  is_interrupted_ = false;
}

std::optional<v1::RecordSummary> KeptRecord::Summary() const {
  if (!whole_) return std::nullopt;
  v1::RecordSummary summary = (delta_ ? delta_ : whole_)->summary();
  if (draft_) *summary.mutable_draft() = draft_->summary().last_change();
  return summary;
}

absl::StatusOr<v1::StoredJob> KeptRecord::Get(v1::RecordCopy::Kind kind) const {
  if (kind == v1::RecordCopy::KIND_DRAFT) return ParseCopy(draft_);
  ZEROD_ASSIGN_OR_RETURN(v1::StoredJob record, ParseCopy(whole_));
  if (!delta_) return record;
  ZEROD_ASSIGN_OR_RETURN(v1::StoredJob delta, ParseCopy(delta_));
  Supersede(record, std::move(delta));
  return record;
}

std::vector<v1::RecordCopy> KeptRecord::Parts() const {
  std::vector<v1::RecordCopy> parts;
  for (const auto* part : {&whole_, &delta_, &draft_}) {
    if (*part) parts.push_back(**part);
  }
  return parts;
}

}  // namespace zerod::server
