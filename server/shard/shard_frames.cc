// Checking and serving the frames that trainers and other daemons send to a shard.
#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "common/box_math.h"
#include "common/messages.h"
#include "common/protocol.h"
#include "common/status.h"
#include "server/shard/host_relay.h"
#include "server/shard/parallel.h"
#include "server/shard/shard.h"

namespace zerod::server {
namespace {

constexpr absl::StatusCode kOutOfRange = absl::StatusCode::kOutOfRange;

// Removes the first part, and those after it for which `belongs` holds.
template <typename Belongs>
std::span<Shard::Part> TakeRun(std::span<Shard::Part>& parts, const Belongs& belongs) {
  const size_t count = std::find_if_not(parts.begin() + 1, parts.end(), belongs) - parts.begin();
  return std::exchange(parts, parts.subspan(count)).first(count);
}

}  // namespace

size_t Shard::UsefulBufferBytes(size_t most_bytes) const {
  const size_t share = AlignUp(store_->weights_bytes() / kLaneBuffers, kFrameBytes) + kFrameBytes;
  return std::max(std::min(share, most_bytes / kFrameBytes * kFrameBytes), kFrameBytes);
}

absl::StatusOr<size_t> Shard::Resolve(const Frame& frame, std::vector<Part>& parts) const {
  const v1::Request& request = frame.request;
  const size_t limit = frame.device != nullptr ? frame.device->memory.size() : frame.buffer.size();
  const bool ends = request.push().in_order() && request.push().ends_micro_batch();
  if (request.pieces().empty() != ends) {
    return Invalid(ends ? "the end of a micro-batch has pieces" : "the request has no pieces");
  }
  if (request.has_forward() && request.forward().staged_by_size() != request.pieces_size()) {
    return Invalid("a forward needs one member for each piece");
  }
  parts.clear();
  size_t end_bytes = 0;
  for (const v1::Piece& piece : request.pieces()) {
    ZEROD_ASSIGN_OR_RETURN(const TensorLayout* tensor, store_->layout().Find(piece.tensor()));
    Chunk* const chunk = store_->Find(*tensor, piece.chunk());
    if (chunk == nullptr) {
      return Fail(kOutOfRange, "this daemon has no chunk ", piece.chunk(), " of '", tensor->name(),
                  "'");
    }
    const auto dtype = static_cast<DType>(piece.dtype());
    ZEROD_RETURN_IF_ERROR(request.has_push() ? CheckPush(*tensor, dtype, piece.has_box())
                                             : CheckAccess(*tensor, frame.array, dtype));
    Part& part = parts.emplace_back(Part{.chunk = chunk,
                                         .dtype = dtype,
                                         .piece = static_cast<int>(parts.size()),
                                         .offset_bytes = AlignUp(end_bytes, kPieceAlignmentBytes)});
    if (request.has_forward() && (piece.has_box() || tensor->kind() == v1::TENSOR_KIND_FROZEN)) {
      return Invalid("only the sums of whole chunks are forwarded");
    }
    int64_t elements = tensor->ChunkElements(piece.chunk());
    if (piece.has_box()) {
      part.region = FromProto(piece.box());
      if (const Box whole = tensor->ChunkBox(piece.chunk()); !Contains(whole, *part.region)) {
        return Fail(kOutOfRange, "a box is not within chunk ", ToString(whole), " of '",
                    tensor->name(), "'");
      }
      elements = Elements(*part.region);
    }
    part.end_bytes = end_bytes = part.offset_bytes + elements * SizeBytes(part.dtype);
    if (end_bytes > limit) return Invalid("the pieces exceed ", limit, " bytes");
  }
  return end_bytes;
}

absl::StatusOr<size_t> Shard::Serve(const v1::Request& request, std::span<std::byte> buffer,
                                    size_t payload_bytes, std::vector<Part>& scratch,
                                    const DeviceBuffer* device) {
  if (request.on_device() && (device == nullptr || request.snapshot() != 0)) {
    return Invalid("the lane has no device buffers for this");
  }
  if (request.from_daemon() ? !request.has_fetch() && !request.has_forward()
                            : request.has_forward()) {
    return Refused("a daemon's lane fetches and forwards, and no other lane forwards");
  }
  ArrayId array = kWeights;
  float factor = 0;
  if (request.has_forward()) {
    array = kMaster;  // which has the dtype of the sum
  } else if (request.has_push()) {
    ZEROD_ASSIGN_OR_RETURN(factor, PushFactor(request.push().weight(), request.push().scale()));
  } else if (request.has_fetch() || request.has_write()) {
    ZEROD_ASSIGN_OR_RETURN(
        array, FindArray(store_->layout(),
                         request.has_fetch() ? request.fetch().slot() : request.write().slot()));
  } else {
    return Invalid("the request is empty, unknown, or a second Open");
  }
  const Frame frame{request, array, factor, buffer, request.on_device() ? device : nullptr};
  ZEROD_ASSIGN_OR_RETURN(size_t piece_bytes, Resolve(frame, scratch));
  if (request.on_device()) piece_bytes = 0;
  if (const size_t expected = request.has_fetch() ? 0 : piece_bytes; payload_bytes != expected) {
    return Invalid("the payload has ", payload_bytes, " bytes, but should have ", expected);
  }

  if (request.snapshot() != 0) {
    if (!request.has_fetch()) return Refused("a snapshot can only be fetched");
    for (const Part& part : scratch) {
      ZEROD_RETURN_IF_ERROR(CheckRole(request, *part.chunk));
      ZEROD_RETURN_IF_ERROR(snapshots_.Read(request.snapshot(), *part.chunk, array, part.region,
                                            buffer.data() + part.offset_bytes));
    }
    return piece_bytes;
  }

  size_t last_batch = 0;
  for (const Part& part : scratch) last_batch = std::max(last_batch, part.chunk->batch());
  absl::InlinedVector<uint32_t, 64> turns;
  if (request.push().in_order()) {
    for (const Part& part : scratch) turns.push_back(part.chunk - store_->chunks().data());
  }
  ZEROD_ASSIGN_OR_RETURN(const Gate::Pass pass, gate_.Enter(request, last_batch, turns));
  // Only now, since the roles go with the stamp.
  for (const Part& part : scratch) ZEROD_RETURN_IF_ERROR(CheckRole(request, *part.chunk));
  ZEROD_RETURN_IF_ERROR(ServeParts(frame, scratch));
  if (request.push().in_order()) gate_.EndTurn(request.push(), turns);
  return request.has_fetch() ? piece_bytes : 0;
}

absl::Status Shard::CheckRole(const v1::Request& request, const Chunk& chunk) {
  const bool suits_any_copy = request.has_write() || request.snapshot() >= kFirstRescueSnapshot;
  if (suits_any_copy || chunk.is_primary() != request.has_forward()) return absl::OkStatus();
  return Fail(absl::StatusCode::kAborted, "this daemon is ", chunk.is_primary() ? "" : "not ",
              "the primary of chunk ", chunk.index(), " of '", chunk.tensor().name(), "'");
}

bool Shard::WouldWait(const v1::Request& request) {
  size_t last_batch = 0;
  absl::InlinedVector<uint32_t, 64> turns;
  for (const v1::Piece& piece : request.pieces()) {
    const absl::StatusOr<const TensorLayout*> tensor = store_->layout().Find(piece.tensor());
    const Chunk* const chunk = tensor.ok() ? store_->Find(**tensor, piece.chunk()) : nullptr;
    if (chunk == nullptr) return false;
    last_batch = std::max(last_batch, chunk->batch());
    turns.push_back(chunk - store_->chunks().data());
  }
  return request.snapshot() == 0 && gate_.WouldWait(request, last_batch, turns);
}

absl::Status Shard::ServeParts(const Frame& frame, std::span<Part> parts) {
  // Writes are rare and have much to keep in step, so they are always done on the host.
  const auto share_of = [&](const Part& part) {
    return frame.request.has_write() ? nullptr : store_->GpuShareOf(part.chunk->batch());
  };
  const auto serve_on_host = [&](std::span<Part> some, std::byte* values) {
    return ServeOnHost(frame, some, values);
  };
  GpuWork work(store_->gpu_tier());
  std::vector<Part> relayed;
  while (!parts.empty()) {
    GpuTier::Share* const share = share_of(parts.front());
    const size_t start = parts.front().offset_bytes;
    const size_t room = share == nullptr || frame.IsReachedBy(*share) ? SIZE_MAX : kGpuScratchBytes;
    const std::span<Part> run = TakeRun(parts, [&](const Part& part) {
      return share_of(part) == share && part.end_bytes - start <= room;
    });
    if (share != nullptr) {
      QueueOnGpu(frame, *share, run, work);
    } else if (frame.device != nullptr) {
      relayed.insert(relayed.end(), run.begin(), run.end());
    } else {
      ZEROD_RETURN_IF_ERROR(serve_on_host(run, &frame.buffer[start]));
    }
  }
  if (!relayed.empty()) {
    ZEROD_RETURN_IF_ERROR(RelayThroughHost(*frame.device, frame.buffer, frame.request.has_fetch(),
                                           relayed, serve_on_host));
  }
  return work.Await();
}

void Shard::QueueOnGpu(const Frame& frame, GpuTier::Share& share, std::span<const Part> parts,
                       GpuWork& work) {
  const size_t start = parts.front().offset_bytes;
  const size_t bytes = parts.back().end_bytes - start;
  std::byte* const in_buffer =
      (frame.device != nullptr ? frame.device->memory : frame.buffer).data() + start;
  std::byte* const values = frame.IsReachedBy(share) ? in_buffer : share.scratch();
  work.Start(share, [&](GpuQueue& queue) {
    if (values != in_buffer && frame.request.has_push()) queue.Transfer(values, in_buffer, bytes);
    absl::flat_hash_set<const Chunk*> in_launch;
    for (const Part& part : parts) {
      if (!in_launch.insert(part.chunk).second) {
        queue.Flush();
        in_launch = {part.chunk};
      }
      ServePart(frame, part, queue, store_->gpu_tier()->DeviceBlocks(part.chunk->batch()),
                values + (part.offset_bytes - start));
    }
    if (values != in_buffer && frame.request.has_fetch()) queue.Transfer(in_buffer, values, bytes);
  });
}

absl::Status Shard::ServeOnHost(const Frame& frame, std::span<Part> parts, std::byte* values) {
  const size_t start = parts.front().offset_bytes;
  const auto batch_of = [](const Part& part) { return part.chunk->batch(); };
  const auto take_batch = [&] {
    return TakeRun(parts, [&](const Part& part) { return batch_of(part) == batch_of(parts[0]); });
  };
  if (parts.back().end_bytes - start <= kFrameBytes) {
    while (!parts.empty()) ZEROD_RETURN_IF_ERROR(ServeBatch(frame, take_batch(), values, start));
    return absl::OkStatus();
  }
  // One thread could not keep up with a GPU's link. Each chunk's parts stay in their order.
  std::vector<const Part*> order;
  for (const Part& part : parts) order.push_back(&part);
  std::ranges::stable_sort(order, {}, [&](const Part* part) { return batch_of(*part); });
  std::vector<Part> sorted;
  sorted.reserve(order.size());
  for (const Part* part : order) sorted.push_back(*part);
  parts = sorted;
  std::vector<std::span<Part>> batches;
  while (!parts.empty()) batches.push_back(take_batch());
  return TryInParallel(pool_, batches.size(),
                       [&](size_t i) { return ServeBatch(frame, batches[i], values, start); });
}

absl::Status Shard::ServeBatch(const Frame& frame, std::span<const Part> parts, std::byte* values,
                               size_t origin_bytes) {
  const v1::Request& request = frame.request;
  Access access{.batch = parts.front().chunk->batch()};
  for (const Part& part : parts) {
    access.read |= request.has_push() || request.has_forward() ? Only(kSumPlane)
                   : request.has_fetch() ? part.chunk->PlanesToRead(frame.array)
                                         : part.chunk->PlanesToWrite(frame.array);
  }
  if (!request.has_fetch()) access.written = access.read;
  if (request.has_write()) ZEROD_RETURN_IF_ERROR(snapshots_.Preserve(access.batch, access.written));
  ZEROD_ASSIGN_OR_RETURN(const Tier::Hold hold, store_->tier().Acquire(access));
  for (const Part& part : parts) {
    ServePart(frame, part, OnHost(), hold.blocks, values + (part.offset_bytes - origin_bytes));
  }
  return absl::OkStatus();
}

void Shard::ServePart(const Frame& frame, const Part& part, Arithmetic& on, const Blocks& blocks,
                      std::byte* values) {
  Chunk& chunk = *part.chunk;
  const uint64_t attempt = frame.request.stamp().attempt();
  if (frame.request.has_fetch()) {
    chunk.Read(on, blocks[PlaneOf(chunk.tensor(), frame.array)], frame.array, part.region, values);
  } else if (frame.request.has_write()) {
    if (has_weights_) undo_.Save(chunk, blocks, frame.array);
    chunk.Write(blocks, frame.array, part.region, values);
  } else if (frame.request.has_forward()) {
    chunk.TakeSum(on, blocks, attempt, frame.request.forward().staged_by(part.piece), values);
  } else if (chunk.tensor().trainable()) {
    chunk.AddGradient(on, blocks, attempt, part.region, part.dtype, values, frame.factor);
  } else {
    chunk.StageBuffer(on, blocks, attempt, frame.request.member_id(), values);
  }
}

}  // namespace zerod::server
