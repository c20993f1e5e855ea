#include "server/shard/host_relay.h"

#include <algorithm>
#include <vector>

#include "common/gpu/await.h"
#include "common/protocol.h"
#include "common/status.h"

namespace zerod::server {
namespace {

// A round is the pieces that pass through the host together.
struct Round {
  // One copy moves bytes that lie side by side both in the GPU's buffer and on the host.
  struct Copy {
    size_t device_offset_bytes;
    size_t host_offset_bytes;
    size_t bytes;
  };

  std::vector<ResolvedPiece> pieces;  // with their offsets on the host
  std::vector<Copy> copies;
  gpu::Event copying;
};

std::vector<Round> PlanRounds(std::span<const ResolvedPiece> pieces, size_t room_bytes) {
  std::vector<Round> rounds;
  size_t used_bytes = 0;
  int last_index = 0;
  for (const ResolvedPiece& piece : pieces) {
    const size_t bytes = piece.end_bytes - piece.offset_bytes;
    size_t offset = AlignUp(used_bytes, kPieceAlignmentBytes);
    if (rounds.empty() || offset + bytes > room_bytes) {
      rounds.emplace_back();
      offset = 0;
    }
    used_bytes = offset + bytes;
    Round& round = rounds.back();
    if (std::exchange(last_index, piece.index) + 1 != piece.index || round.pieces.empty()) {
      round.copies.push_back({piece.offset_bytes, offset});
    }
    round.copies.back().bytes = used_bytes - round.copies.back().host_offset_bytes;
    ResolvedPiece& packed = round.pieces.emplace_back(piece);
    packed.offset_bytes = offset;
    packed.end_bytes = used_bytes;
  }
  return rounds;
}

}  // namespace

absl::Status RelayThroughHost(
    const Frame& frame, std::span<const ResolvedPiece> pieces,
    absl::FunctionRef<absl::Status(std::span<const ResolvedPiece>, std::byte* values)> serve) {
  const DeviceBuffer& device = *frame.device;
  const std::span<std::byte> host_buffer = frame.buffer;
  const bool is_fetch = frame.request.has_fetch();
  // A buffer of the least size holds one chunk, and is not halved.
  const size_t areas = host_buffer.size() >= 2 * kFrameBytes ? 2 : 1;
  const size_t area_bytes = host_buffer.size() / areas;
  std::vector<Round> rounds = PlanRounds(pieces, area_bytes);
  const auto area_of = [&](size_t round) {
    return host_buffer.data() + round % areas * area_bytes;
  };

  const auto on_gpu = [&](const absl::Status& status) {
    if (device.card->Note(status).ok()) return status;
    return Unavailable(device.card->gpu.Name(), " failed: ", status.message());
  };
  const auto start = [&](size_t round) {
    absl::Status status;
    for (const Round::Copy& each : rounds[round].copies) {
      std::byte* const host = area_of(round) + each.host_offset_bytes;
      std::byte* const gpu = device.memory.data() + each.device_offset_bytes;
      if (status.ok())
        status = device.stream->Copy(is_fetch ? gpu : host, is_fetch ? host : gpu, each.bytes);
    }
    absl::StatusOr<gpu::Event> end = gpu::EndOf(*device.stream, status);
    if (end.ok()) rounds[round].copying = *end;
    return on_gpu(end.status());
  };
  const auto await = [&](size_t round) {
    const gpu::Event end = std::exchange(rounds[round].copying, nullptr);
    return end ? on_gpu(gpu::Await(end)) : absl::OkStatus();
  };
  const auto relay = [&](size_t round) {
    if (is_fetch) {
      if (round >= areas) ZEROD_RETURN_IF_ERROR(await(round - areas));
      ZEROD_RETURN_IF_ERROR(serve(rounds[round].pieces, area_of(round)));
      return start(round);
    }
    for (size_t next = round; next < std::min(round + areas, rounds.size()); ++next) {
      if (!rounds[next].copying) ZEROD_RETURN_IF_ERROR(start(next));
    }
    ZEROD_RETURN_IF_ERROR(await(round));
    return serve(rounds[round].pieces, area_of(round));
  };

  absl::Status status;
  for (size_t round = 0; round < rounds.size() && status.ok(); ++round) status = relay(round);
  for (size_t round = 0; round < rounds.size() && !device.card->hangs; ++round)
    status.Update(await(round));
  return status;
}

}  // namespace zerod::server
