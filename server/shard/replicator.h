// The traffic between a job's shards: chunks that move, new copies, and sums for backups.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

#include "absl/status/statusor.h"
#include "server/shard/daemon_lane.h"
#include "server/shard/store.h"

namespace zerod::server {

// Fills the chunks that move to this daemon, from the daemons that `create.donors` has them on.
absl::Status FetchFromDonors(Store& store, const v1::Stamp& stamp, const v1::CreateShard& create,
                             const DaemonLane::Dialer& dialer);

// A replicator keeps a shard's copies equal to those on other daemons. Only the job's thread uses
// it, between commands, so the store stays at the stamp of each call.
class Replicator {
 public:
  // `description` describes the store with its present roles.
  Replicator(Store& store, const v1::CreateShard& description, DaemonLane::Dialer dialer);

  // Sends the primaries' sums to their backups, once pushes are closed. It may be repeated.
  absl::Status Forward(const v1::Stamp& stamp);

  // Fetches the next few copies that are filling; after an error, the next call repeats them. Such
  // a copy gets every sum and every write, so it stays whole once it has been fetched at any stamp.
  // A fill can therefore go on over many steps.
  absl::Status FillSome(const v1::Stamp& stamp);
  bool is_filled() const { return next_to_fill_ == store_.chunks().size(); }

 private:
  absl::Status WithLane(uint32_t daemon, const v1::Stamp& stamp,
                        absl::FunctionRef<absl::Status(DaemonLane&)> use);
  void SkipFilled();

  Store& store_;
  const google::protobuf::RepeatedPtrField<v1::Endpoint> daemons_;
  const uint32_t self_;
  const absl::Duration lease_;
  const DaemonLane::Dialer dialer_;
  std::map<uint32_t, DaemonLane> lanes_;  // by daemon
  size_t next_to_fill_ = 0;               // among the store's chunks
};

}  // namespace zerod::server
