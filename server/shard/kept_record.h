// A daemon's copy of one job's record.
#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "zerod/v1/state.pb.h"

namespace zerod::server {

// The copy is the last whole record, the last delta to that, and a draft that is not yet durable.
// Their bytes are parsed only when somebody asks for the record.
class KeptRecord {
 public:
  void Take(v1::RecordCopy copy);
  // Notes that whole records may be missed from now on, so deltas are ignored until the next one.
  void Interrupt() { is_interrupted_ = true; }

  // Both describe the last durable record, unless the draft is asked for.
  std::optional<v1::RecordSummary> Summary() const;
  absl::StatusOr<v1::StoredJob> Get(v1::RecordCopy::Kind kind) const;

  // Passing these to Take, in order, gives the same record.
  std::vector<v1::RecordCopy> Parts() const;

 private:
  std::optional<v1::RecordCopy> whole_;
  std::optional<v1::RecordCopy> delta_;
  std::optional<v1::RecordCopy> draft_;
  bool is_interrupted_ = true;
};

}  // namespace zerod::server
