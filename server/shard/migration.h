// Fetches the chunks that move to this daemon from those that have them.
#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "server/shard/daemon_lane.h"
#include "server/shard/store.h"

namespace zerod::server {

// Fills in those of `store` that `create.donors` has on other daemons. `check` may end it.
absl::Status FetchFromDonors(Store& store, const v1::Stamp& stamp, const v1::CreateShard& create,
                             MemoryBudget& budget, const DialLane& dial,
                             const std::function<absl::Status()>& check);

}  // namespace zerod::server
