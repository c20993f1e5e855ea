// What the coordinator, its stores and the daemons all need to know about a job's record.
#pragma once

#include <cstddef>

#include "zerod/v1/state.pb.h"

namespace zerod::server {

// A step's delta that is larger goes to etcd abridged. With etcd's own wrapping it is under 4 KiB.
inline constexpr size_t kMaxStepRecordBytes = 2560;

// A delta is a record without the spec and placement. See StoredJob.Parked.
inline bool IsDelta(const v1::StoredJob& job) {
  return job.has_parked() && !job.parked().has_spec();
}

// Replaces `record` by the `newer` one, and keeps the spec and placement if that is a delta.
void Supersede(v1::StoredJob& record, v1::StoredJob newer);

// The record must have `parked`. The summary gets no origin.
v1::RecordSummary Summarize(const v1::StoredJob& record);

// The copy gets no origin.
v1::RecordCopy CopyOf(const v1::StoredJob& record, bool is_draft);

// Removes the fields that grow with the model. See StoredJob.Parked.is_abridged.
void Abridge(v1::StoredJob& delta);

}  // namespace zerod::server
