// Builds the command for a new save, both for the coordinator and for a rescue. It does no I/O.
#pragma once

#include <string>

#include "zerod/v1/reader.pb.h"
#include "zerod/v1/snapshot.pb.h"

namespace zerod::checkpoint {

// Returns the command that publishes `ledger` where `ask` says. The caller adds the parts once they
// are written. `random_id` is as NewSaveId takes it.
v1::Publish NewPublishCommand(const v1::Save& ask, const std::string& job, v1::Ledger ledger,
                              const std::string& random_id);

}  // namespace zerod::checkpoint
