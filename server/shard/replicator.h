// Keeps one shard's copies in step with those on other daemons: it sends its backups their sums,
// and fetches its own copies that are filling.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>

#include "absl/status/statusor.h"
#include "server/shard/daemon_lane.h"
#include "server/shard/store.h"

namespace zerod::server {

// For the job's thread, between commands. So the store is at the stamp that is given, throughout.
class Replicator {
 public:
  // `description` is the store's, with its present roles. `check` may end any call.
  Replicator(Store& store, const v1::CreateShard& description, MemoryBudget& budget, DialLane dial,
             std::function<absl::Status()> check);

  // Once the attempt is closed to pushes. It may be repeated.
  absl::Status Forward(const v1::Stamp& stamp);

  // A filling copy gets every sum and every write. So once it has been fetched at any stamp it
  // stays whole, and a fill can go on over many steps, a slice at a time. A slice that fails is
  // repeated.
  absl::Status FillSlice(const v1::Stamp& stamp);
  bool is_filled() const { return next_to_fill_ == store_.chunks().size(); }

 private:
  absl::Status WithLane(uint32_t daemon, const v1::Stamp& stamp,
                        absl::FunctionRef<absl::Status(DaemonLane&)> use);
  void SkipWhole();

  Store& store_;
  const google::protobuf::RepeatedPtrField<v1::Endpoint> daemons_;
  const uint32_t self_;
  const absl::Duration lease_;
  MemoryBudget& budget_;
  const DialLane dial_;
  const std::function<absl::Status()> check_;
  std::map<uint32_t, DaemonLane> lanes_;  // by daemon
  size_t next_to_fill_ = 0;               // among the store's chunks
};

}  // namespace zerod::server
