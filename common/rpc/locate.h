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
// election. `check` may end the wait. `election`, if any, is set to how long the daemons say that
// one may take, or to zero if they hold none.
absl::StatusOr<Address> LocateCoordinator(const std::string& addresses, absl::Duration patience,
                                          const std::function<absl::Status()>& check = nullptr,
                                          const Credentials& credentials = {},
                                          absl::Duration* election = nullptr);

}  // namespace zerod::rpc
