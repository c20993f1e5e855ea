// Finding the coordinator.
#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/address.h"
#include "zerod/credentials.h"

namespace zerod::rpc {

// Asks the daemons in `addresses`, which are separated by commas, where the coordinator is. Daemons
// that refuse the connection are tried again for `patience`; with any at all, it also waits out an
// election. `check` may end the wait.
absl::StatusOr<Address> LocateCoordinator(const std::string& addresses, absl::Duration patience,
                                          const std::function<absl::Status()>& check = nullptr,
                                          const Credentials& credentials = {});

}  // namespace zerod::rpc
