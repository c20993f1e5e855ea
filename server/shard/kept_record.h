// A daemon's copy of one job's record.
#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "zerod/v1/state.pb.h"

namespace zerod::server {

// It holds the bytes as they came, and parses them only when somebody asks for the record.
class KeptRecord {
 public:
  void Take(v1::RecordCopy copy);
  // The stream has ended. Whole records may be missed now, so news is ignored until the next one.
  void Interrupt() { is_interrupted_ = true; }

  // Both are of the last durable one, unless the draft is asked for.
  std::optional<v1::RecordSummary> Summary() const;
  absl::StatusOr<v1::StoredJob> Get(v1::RecordCopy::Kind kind) const;

  // Taking these in order gives the same record.
  std::vector<v1::RecordCopy> Parts() const;

 private:
  std::optional<v1::RecordCopy> whole_;
  std::optional<v1::RecordCopy> news_;
  std::optional<v1::RecordCopy> draft_;
  bool is_interrupted_ = true;
};

}  // namespace zerod::server
