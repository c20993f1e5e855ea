// Serves a frame whose values are in a buffer on a GPU, for those of its chunks that are on the
// host.
#pragma once

#include <cstddef>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/shard/shard.h"

namespace zerod::server {

// Packs as many of `parts` as fit into one half of `host_buffer`, and has `serve` work on them
// there while the GPU copies the other half. `serve` gets parts whose offsets count from its
// `values`. A fetch's values go to the GPU afterwards, and all others come from it beforehand.
absl::Status RelayThroughHost(
    const Shard::DeviceBuffer& device, std::span<std::byte> host_buffer, bool is_fetch,
    std::span<const Shard::Part> parts,
    absl::FunctionRef<absl::Status(std::span<Shard::Part>, std::byte* values)> serve);

}  // namespace zerod::server
