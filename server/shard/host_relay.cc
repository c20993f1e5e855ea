#include "server/shard/host_relay.h"

#include <algorithm>
#include <vector>

#include "common/gpu/await.h"
#include "common/protocol.h"
#include "common/status.h"

namespace zerod::server {
namespace {

// The parts that pass through the host together.
struct Load {
  // Bytes that lie side by side both in the GPU's buffer and on the host.
  struct Stretch {
    size_t device_offset_bytes;
    size_t host_offset_bytes;
    size_t bytes;
  };

  std::vector<Shard::Part> parts;  // with their offsets on the host
  std::vector<Stretch> stretches;
  gpu::Event copying;
};

std::vector<Load> PackLoads(std::span<const Shard::Part> parts, size_t room_bytes) {
  std::vector<Load> loads;
  size_t used_bytes = 0;
  int last_piece = 0;
  for (const Shard::Part& part : parts) {
    const size_t bytes = part.end_bytes - part.offset_bytes;
    size_t offset = AlignUp(used_bytes, kPieceAlignmentBytes);
    if (loads.empty() || offset + bytes > room_bytes) {
      loads.emplace_back();
      offset = 0;
    }
    used_bytes = offset + bytes;
    Load& load = loads.back();
    if (std::exchange(last_piece, part.piece) + 1 != part.piece || load.parts.empty()) {
      load.stretches.push_back({part.offset_bytes, offset});
    }
    load.stretches.back().bytes = used_bytes - load.stretches.back().host_offset_bytes;
    Shard::Part& packed = load.parts.emplace_back(part);
    packed.offset_bytes = offset;
    packed.end_bytes = used_bytes;
  }
  return loads;
}

}  // namespace

absl::Status RelayThroughHost(
    const Shard::DeviceBuffer& device, std::span<std::byte> host_buffer, bool is_fetch,
    std::span<const Shard::Part> parts,
    absl::FunctionRef<absl::Status(std::span<Shard::Part>, std::byte* values)> serve) {
  // A buffer of the least size holds one chunk, and is not halved.
  const size_t areas = host_buffer.size() >= 2 * kFrameBytes ? 2 : 1;
  const size_t area_bytes = host_buffer.size() / areas;
  std::vector<Load> loads = PackLoads(parts, area_bytes);
  const auto area_of = [&](size_t load) { return host_buffer.data() + load % areas * area_bytes; };

  const auto on_gpu = [&](const absl::Status& status) {
    if (device.card->Note(status).ok()) return status;
    return Unavailable(device.card->gpu.Name(), " failed: ", status.message());
  };
  const auto start = [&](size_t load) {
    absl::Status status;
    for (const Load::Stretch& each : loads[load].stretches) {
      std::byte* const host = area_of(load) + each.host_offset_bytes;
      std::byte* const gpu = device.memory.data() + each.device_offset_bytes;
      if (status.ok())
        status = device.stream->Copy(is_fetch ? gpu : host, is_fetch ? host : gpu, each.bytes);
    }
    absl::StatusOr<gpu::Event> end = gpu::EndOf(*device.stream, status);
    if (end.ok()) loads[load].copying = *end;
    return on_gpu(end.status());
  };
  const auto await = [&](size_t load) {
    const gpu::Event end = std::exchange(loads[load].copying, nullptr);
    return end ? on_gpu(gpu::Await(end)) : absl::OkStatus();
  };
  const auto relay = [&](size_t load) {
    if (is_fetch) {
      if (load >= areas) ZEROD_RETURN_IF_ERROR(await(load - areas));
      ZEROD_RETURN_IF_ERROR(serve(loads[load].parts, area_of(load)));
      return start(load);
    }
    for (size_t next = load; next < std::min(load + areas, loads.size()); ++next) {
      if (!loads[next].copying) ZEROD_RETURN_IF_ERROR(start(next));
    }
    ZEROD_RETURN_IF_ERROR(await(load));
    return serve(loads[load].parts, area_of(load));
  };

  absl::Status status;
  for (size_t load = 0; load < loads.size() && status.ok(); ++load) status = relay(load);
  for (size_t load = 0; load < loads.size() && !device.card->hangs; ++load)
    status.Update(await(load));
  return status;
}

}  // namespace zerod::server
