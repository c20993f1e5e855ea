// The two ways in which a gRPC call shows its token.
#pragma once

#include <vector>

#include "common/address.h"
#include "server/transport/access_control.h"
#include "server/transport/server_call.h"

namespace zerod::server {

// Admits calls over TLS, whose metadata has the token.
Admission AdmitByBearer(AccessControl& access);

// Admits calls without TLS, which prove the token as proof.proto describes. A proof must name one
// of `own_addresses`, unless `access` is insecure.
Admission AdmitByProof(AccessControl& access, const std::vector<Address>& own_addresses);

}  // namespace zerod::server
