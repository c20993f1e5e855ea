#include "server/tiers/gpu_tier.h"

#include <algorithm>
#include <numeric>

#include "common/gpu/await.h"
#include "common/gpu/release.h"
#include "common/status.h"

namespace zerod::server {
namespace {

static_assert(kGpuChunkRecordBytes == kernels::cuda::kTiles * sizeof(double));

// While a job is amended or moved, its old and its new state may exceed the budget by two of these.
constexpr size_t kSegmentBytes = size_t{128} << 20;

absl::StatusOr<gpu::Memory> AllocateState(Card& card, size_t bytes) {
  absl::StatusOr<gpu::Memory> memory = card.Note(card.gpu.Allocate(bytes));
  if (!absl::IsResourceExhausted(memory.status())) return memory;
  return Fail(
      memory.status().code(), memory.status().message(),
      "; set or lower --gpu-memory (zerod.gpu_memory for a private daemon), so that more of the "
      "state goes to main memory, or set offload_optimizer.device to \"cpu\"");
}

}  // namespace

double* GpuTier::Arena::tiles(size_t chunk) const {
  return reinterpret_cast<double*>(records.get() + kGpuScratchBytes + chunk * kGpuChunkRecordBytes);
}

absl::StatusOr<std::unique_ptr<GpuTier>> GpuTier::Create(
    std::vector<Batch> batches, std::unique_ptr<Tier> overflow, Gpus& gpus,
    std::function<void(const absl::Status&)> on_failure, const GpuTier* predecessor) {
  std::unique_ptr<GpuTier> tier(new GpuTier());
  tier->batches_ = std::move(batches);
  tier->overflow_ = std::move(overflow);
  tier->on_failure_ = std::move(on_failure);
  tier->FormSegments(gpus);
  for (auto& [gpu, arena] : tier->arenas_) {
    const bool inherits = predecessor != nullptr && predecessor->arenas_.contains(gpu);
    ZEROD_RETURN_IF_ERROR(SetUp(arena, inherits ? predecessor->arenas_.at(gpu).bytes : 0));
  }
  ZEROD_RETURN_IF_ERROR(tier->MapStaging());
  for (Segment& segment : tier->segments_) {
    if (predecessor == nullptr || segment.is_incoming) ZEROD_RETURN_IF_ERROR(Allocate(segment));
  }
  return tier;
}

// Work is still queued here only after a failure.
GpuTier::~GpuTier() {
  for (auto& [gpu, arena] : arenas_) {
    if (!arena.staging_stream) continue;
    for (gpu::Stream* stream : {arena.stream.get(), arena.staging_stream.get()}) {
      if (!arena.card->hangs) arena.card->Note(gpu::Await(*stream)).IgnoreError();
    }
  }
  for (Segment& segment : segments_) segment.arena->card->Release(std::move(segment.memory));
  for (auto& [gpu, arena] : arenas_) {
    arena.card->Release(std::move(arena.records));
    arena.card->Release(std::move(arena.placeholder));
  }
  const auto hangs = [](const auto& entry) { return entry.second.card->hangs.load(); };
  if (pinned_ && std::ranges::none_of(arenas_, hangs)) pinner_->Release(std::move(pinned_));
  if (std::ranges::none_of(arenas_, hangs)) return;
  gpu::Abandon(std::move(pinned_));
  gpu::Abandon(std::make_shared<Mapping>(std::move(staging_)));
}

void GpuTier::FormSegments(Gpus& gpus) {
  positions_.resize(batches_.size());
  std::map<std::pair<uint32_t, bool>, std::optional<size_t>> open_segments;
  for (size_t i = 0; i < batches_.size(); ++i) {
    const Batch& batch = batches_[i];
    if (batch.gpu == 0) continue;
    Arena& arena = arenas_[batch.gpu];
    arena.card = &gpus.cards()[batch.gpu - 1];
    const size_t bytes = std::accumulate(batch.bytes.begin(), batch.bytes.end(), size_t{0});
    std::optional<size_t>& open = open_segments[{batch.gpu, batch.is_incoming}];
    if (!open || segments_[*open].bytes + bytes > kSegmentBytes) {
      open = segments_.size();
      segments_.push_back({.arena = &arena, .is_incoming = batch.is_incoming});
    }
    Segment& segment = segments_[*open];
    positions_[i] = {*open, segment.bytes};
    segment.bytes += bytes;
    ++segment.live_batches;
    arena.chunks += batch.chunks;
    arena.bytes += bytes + batch.chunks * kGpuChunkRecordBytes;
  }
}

absl::Status GpuTier::SetUp(Arena& arena, uint64_t inherited_bytes) {
  Card& card = *arena.card;
  const uint64_t growth = arena.bytes - std::min(arena.bytes, inherited_bytes);
  ZEROD_ASSIGN_OR_RETURN(arena.reservation, card.state.Reserve(growth, kReservePatience));
  ZEROD_ASSIGN_OR_RETURN(arena.stream, card.Note(card.gpu.NewStream()));
  ZEROD_ASSIGN_OR_RETURN(arena.staging_stream, card.Note(card.gpu.NewStream()));
  ZEROD_ASSIGN_OR_RETURN(
      arena.records, AllocateState(card, kGpuScratchBytes + arena.chunks * kGpuChunkRecordBytes));
  // The gaps between a frame's pieces must not show what another job left here.
  return card.Zero(*arena.stream, {arena.scratch(), kGpuScratchBytes});
}

absl::Status GpuTier::PrepareInherit(const GpuTier& predecessor,
                                     std::span<const size_t> retired_after) {
  std::vector<size_t> freed_after(predecessor.segments_.size());
  for (size_t old = 0; old < predecessor.batches_.size(); ++old) {
    if (predecessor.batches_[old].gpu == 0) continue;
    size_t& moment = freed_after[predecessor.positions_[old].segment];
    moment = std::max(moment, retired_after[old]);
  }
  for (auto& [gpu, arena] : arenas_) {
    std::vector<int64_t> freed_bytes(batches_.size());
    for (size_t i = 0; i < freed_after.size(); ++i) {
      const Segment& segment = predecessor.segments_[i];
      if (segment.arena->card != arena.card) continue;
      freed_bytes[freed_after[i]] += static_cast<int64_t>(segment.bytes);
    }
    int64_t incoming_bytes = 0;  // These are allocated already.
    int64_t more_bytes = 0;
    int64_t peak_bytes = 0;
    for (size_t batch = 0; batch < batches_.size(); ++batch) {
      if (batches_[batch].gpu == gpu && positions_[batch].offset_bytes == 0) {
        const Segment& segment = segments_[positions_[batch].segment];
        (segment.is_incoming ? incoming_bytes : more_bytes) += static_cast<int64_t>(segment.bytes);
      }
      peak_bytes = std::max(peak_bytes, more_bytes);
      more_bytes -= freed_bytes[batch];
    }
    const uint64_t allowed_bytes = arena.reservation.get_deleter().bytes + 2 * kSegmentBytes;
    const uint64_t beyond_bytes =
        std::max<uint64_t>(incoming_bytes + peak_bytes, allowed_bytes) - allowed_bytes;
    ZEROD_ASSIGN_OR_RETURN(arena.surplus,
                           arena.card->state.Reserve(beyond_bytes, kReservePatience));
    if (peak_bytes == 0) continue;
    ZEROD_ASSIGN_OR_RETURN(arena.placeholder, AllocateState(*arena.card, peak_bytes));
  }
  return absl::OkStatus();
}

absl::Status GpuTier::Allocate(Segment& segment) {
  Arena& arena = *segment.arena;
  ZEROD_ASSIGN_OR_RETURN(segment.memory, AllocateState(*arena.card, segment.bytes));
  return arena.card->Zero(*arena.stream, {segment.memory.get(), segment.bytes});
}

absl::Status GpuTier::MapStaging() {
  size_t bytes = kGpuStagingBytes;
  for (const auto& [gpu, arena] : arenas_) bytes += arena.chunks * kGpuChunkRecordBytes;
  ZEROD_ASSIGN_OR_RETURN(staging_, Mapping::Private(bytes));
  auto* next = reinterpret_cast<double*>(staging_.bytes().data() + kGpuStagingBytes);
  for (auto& [gpu, arena] : arenas_) {
    arena.host_tiles = {next, arena.chunks * kernels::cuda::kTiles};
    next += arena.host_tiles.size();
    if (pinned_) continue;
    pinner_ = arena.card;
    pinned_ = pinner_->gpu.Pin(staging_.bytes()).value_or(nullptr);
  }
  return absl::OkStatus();
}

void GpuTier::BeginInherit(GpuTier& predecessor) {
  for (auto& [gpu, arena] : arenas_) {
    arena.card->Release(std::move(arena.placeholder));
    if (!predecessor.arenas_.contains(gpu)) continue;
    Arena& old = predecessor.arenas_.at(gpu);
    MemoryBudget::Transfer(old.reservation, arena.reservation, std::min(old.bytes, arena.bytes));
  }
}

void GpuTier::EndInherit() {
  for (auto& [gpu, arena] : arenas_) arena.surplus.reset();
}

GpuTier::Arena* GpuTier::ArenaOf(size_t batch) const {
  return batches_[batch].gpu == 0 ? nullptr : segments_[positions_[batch].segment].arena;
}

Card* GpuTier::WorkingCard() const {
  for (const auto& [gpu, arena] : arenas_) {
    if (!arena.card->has_failed) return arena.card;
  }
  return nullptr;
}

Blocks GpuTier::DeviceBlocks(size_t batch) const {
  const auto [segment, offset_bytes] = positions_[batch];
  std::byte* next = segments_[segment].memory.get() + offset_bytes;
  Blocks blocks{};
  for (ArrayId array = 0; array < kMaxArrays; ++array) {
    blocks[array] = std::exchange(next, next + batches_[batch].bytes[array]);
  }
  return blocks;
}

Blocks GpuTier::StagedBlocks(size_t stage) const {
  Blocks blocks{};
  for (size_t array = 0; array < blocks.size(); ++array) {
    blocks[array] = &staging_.bytes()[(stage * kMaxArrays + array) * kFrameBytes];
  }
  return blocks;
}

absl::Status GpuTier::Stage(size_t batch, size_t stage, ArraySet arrays, bool to_gpu) {
  if (arrays.none()) return absl::OkStatus();
  gpu::Stream& stream = *ArenaOf(batch)->staging_stream;
  const Blocks device = DeviceBlocks(batch);
  const Blocks host = StagedBlocks(stage);
  for (ArrayId array = 0; array < kMaxArrays; ++array) {
    const size_t bytes = batches_[batch].bytes[array];
    if (!arrays[array] || bytes == 0) continue;
    ZEROD_RETURN_IF_ERROR(to_gpu ? stream.Copy(device[array], host[array], bytes)
                                 : stream.Copy(host[array], device[array], bytes));
  }
  return gpu::Await(stream);
}

absl::StatusOr<Tier::Loan> GpuTier::Acquire(const Access& access) {
  const Arena* const arena = ArenaOf(access.batch);
  if (arena == nullptr) return overflow_->Acquire(access);
  size_t stage = 0;
  {
    // Whoever has a staging buffer waits only for the GPU, and that wait has a deadline.
    const auto may_stage = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return std::ranges::count(staged_, std::optional<size_t>()) > 0 &&
             std::ranges::count(staged_, std::optional(access.batch)) == 0;
    };
    absl::MutexLock lock(&mutex_, absl::Condition(&may_stage));
    ZEROD_RETURN_IF_ERROR(failure_);
    while (staged_[stage]) ++stage;
    staged_[stage] = access.batch;
  }
  Loan loan{StagedBlocks(stage), {this, Release{{.batch = access.batch}}}};
  if (Segment& segment = segments_[positions_[access.batch].segment]; !segment.memory) {
    ZEROD_RETURN_IF_ERROR(Note(*arena, Allocate(segment)));
  }
  ZEROD_RETURN_IF_ERROR(Note(*arena, Stage(access.batch, stage, access.read, /*to_gpu=*/false)));
  loan.release.get_deleter().access = access;
  return loan;
}

void GpuTier::Return(const Access& access) {
  mutex_.Lock();
  const size_t stage = std::ranges::find(staged_, std::optional(access.batch)) - staged_.begin();
  mutex_.Unlock();
  Note(*ArenaOf(access.batch), Stage(access.batch, stage, access.written, /*to_gpu=*/true))
      .IgnoreError();
  absl::MutexLock lock(&mutex_);
  staged_[stage].reset();
}

void GpuTier::Retire(size_t batch) {
  if (ArenaOf(batch) == nullptr) return overflow_->Retire(batch);
  Segment& segment = segments_[positions_[batch].segment];
  if (--segment.live_batches == 0) ArenaOf(batch)->card->Release(std::move(segment.memory));
}

absl::Status GpuTier::Note(const Arena& arena, const absl::Status& status) {
  absl::MutexLock lock(&mutex_);
  if (!arena.card->Note(status).ok() && failure_.ok()) {
    failure_ =
        Fail(absl::StatusCode::kDataLoss, arena.card->gpu.Name(), " failed: ", status.message());
    on_failure_(failure_);
  }
  return failure_;
}

}  // namespace zerod::server
