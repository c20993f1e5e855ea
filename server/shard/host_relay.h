// Serves the pieces of a frame whose values are in a buffer on a GPU, but whose chunks are not.
#pragma once

#include "absl/functional/function_ref.h"
#include "server/shard/frame.h"

namespace zerod::server {

// Packs as many of `pieces` as fit into one half of the frame's host buffer, and has `serve` work
// on them there while the GPU copies the other half. `serve` gets pieces whose offsets count from
// its `values`. A fetch's values go to the GPU afterwards, and all others come from it beforehand.
absl::Status RelayThroughHost(
    const Frame& frame, std::span<const ResolvedPiece> pieces,
    absl::FunctionRef<absl::Status(std::span<const ResolvedPiece>, std::byte* values)> serve);

}  // namespace zerod::server
