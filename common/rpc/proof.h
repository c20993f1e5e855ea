// What both ends of a call agree on when they prove a token. proof.proto describes the exchange.
#pragma once

#include <string>

#include "common/address.h"

namespace zerod::rpc {

// Over TLS a token travels in this metadata, after this prefix.
inline constexpr char kAuthorization[] = "authorization";
inline constexpr char kBearer[] = "Bearer ";
// Without TLS, this metadata begins the exchange of proofs.
inline constexpr char kNonce[] = "zerod-nonce";

// Returns the text by which a proof names `address`, whose host must be numeric.
std::string AddressInProof(Address address);

}  // namespace zerod::rpc
