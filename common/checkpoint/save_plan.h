// What a new save will write, and where. The coordinator uses this too, so it does no I/O.
#pragma once

#include <cstdint>
#include <string>

#include "common/layout.h"
#include "zerod/v1/reader.pb.h"
#include "zerod/v1/snapshot.pb.h"

namespace zerod::checkpoint {

bool IsSaved(const TensorLayout& tensor, bool without_frozen);
// Returns the size of the whole job's values.
uint64_t CheckpointBytes(const Layout& layout, bool without_frozen);

// Returns the command that publishes `ledger` where `ask` says. The caller adds the parts once they
// are written. `random_id` is as NewSaveId takes it.
v1::Publish NewPublishCommand(const v1::Save& ask, const std::string& job, v1::Ledger ledger,
                              const std::string& random_id);

}  // namespace zerod::checkpoint
