// The file in the state directory that holds a shard while its daemon is stopped.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/shard/shard.h"
#include "server/state/state_directory.h"
#include "zerod/v1/state.pb.h"

namespace zerod::server {

// Lists in the header the sums of the attempt at its stamp, so that SaveShard saves those too.
void ListSums(const Store& store, v1::StoredShard& header);

// Returns the most that the shard can take in the state directory, with its job's record.
uint64_t MostSavedBytes(const v1::CreateShard& description, const Store& store);

// In both, an error from `check` ends the call.
absl::Status SaveShard(const StateDirectory& state, const v1::StoredShard& header,
                       const Store& store, const std::function<absl::Status()>& check);
absl::StatusOr<std::shared_ptr<Shard>> LoadShard(const std::string& file,
                                                 const Resources& resources,
                                                 const Shard::Tell& tell, v1::StoredShard& header,
                                                 const std::function<absl::Status()>& check);

}  // namespace zerod::server
