// What the coordinator, its stores and the daemons all need to know about a job's record.
#pragma once

#include <cstddef>

#include "zerod/v1/state.pb.h"

namespace zerod::server {

// A step's news that is larger goes to etcd abridged. With etcd's own wrapping it is under 4 KiB.
inline constexpr size_t kMaxStepRecordBytes = 2560;

// As in StoredJob.Parked.
inline bool IsNews(const v1::StoredJob& job) {
  return job.has_parked() && !job.parked().has_spec();
}

// Makes `record` the one record that says what it and the `newer` one say together.
void Supersede(v1::StoredJob& record, v1::StoredJob newer);

// The record has `parked`. The summary gets no origin.
v1::RecordSummary Summarize(const v1::StoredJob& record);

// Without an origin.
v1::RecordCopy CopyOf(const v1::StoredJob& record, bool is_draft);

// As in StoredJob.Parked.
void Abridge(v1::StoredJob& news);

}  // namespace zerod::server
