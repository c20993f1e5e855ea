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

double* GpuTier::Share::tiles(size_t chunk) const {
  return reinterpret_cast<double*>(records.get() + kGpuScratchBytes + chunk * kGpuChunkRecordBytes);
}

absl::StatusOr<std::unique_ptr<GpuTier>> GpuTier::Create(
    std::vector<Batch> batches, std::unique_ptr<Tier> overflow, Gpus& gpus,
    std::function<void(const absl::Status&)> on_failure, const GpuTier* predecessor) {
  std::unique_ptr<GpuTier> tier(new GpuTier());
  tier->batches_ = std::move(batches);
  tier->overflow_ = std::move(overflow);
  tier->on_failure_ = std::move(on_failure);
  tier->Cut(gpus);
  for (uint32_t gpu = 0; gpu < tier->shares_.size(); ++gpu) {
    if (tier->shares_[gpu])
      ZEROD_RETURN_IF_ERROR(tier->SetUp(*tier->shares_[gpu], gpu, predecessor));
  }
  ZEROD_RETURN_IF_ERROR(tier->MapStaging());
  for (Segment& segment : tier->segments_) {
    if (predecessor == nullptr || segment.arrives) ZEROD_RETURN_IF_ERROR(tier->Allocate(segment));
  }
  return tier;
}

// Only after a failure is anything still queued.
GpuTier::~GpuTier() {
  for (const std::unique_ptr<Share>& share : shares_) {
    if (!share || !share->staging_stream) continue;
    Card& card = *share->card;
    for (gpu::Stream* stream : {share->stream.get(), share->staging_stream.get()}) {
      if (!card.hangs) card.Note(gpu::Await(*stream)).IgnoreError();
    }
  }
  for (Segment& segment : segments_) shares_[segment.gpu]->card->Release(std::move(segment.memory));
  for (const std::unique_ptr<Share>& share : shares_) {
    if (!share) continue;
    share->card->Release(std::move(share->records));
    share->card->Release(std::move(share->ballast));
  }
  const auto hangs = [](const auto& share) { return share && share->card->hangs; };
  if (pinned_ && std::ranges::none_of(shares_, hangs)) pinner_->Release(std::move(pinned_));
  if (std::ranges::none_of(shares_, hangs)) return;
  gpu::Abandon(std::move(pinned_));
  gpu::Abandon(std::make_shared<Mapping>(std::move(staging_)));
}

void GpuTier::Cut(Gpus& gpus) {
  shares_.resize(gpus.cards().size());
  positions_.resize(batches_.size());
  std::vector<std::array<std::optional<size_t>, 2>> open_segments(shares_.size());
  for (size_t i = 0; i < batches_.size(); ++i) {
    const Batch& batch = batches_[i];
    if (batch.gpu == 0) continue;
    const uint32_t gpu = batch.gpu - 1;
    const size_t bytes = std::accumulate(batch.bytes.begin(), batch.bytes.end(), size_t{0});
    std::optional<size_t>& open = open_segments[gpu][batch.arrives ? 1 : 0];
    if (!open || segments_[*open].bytes + bytes > kSegmentBytes) {
      open = segments_.size();
      segments_.push_back({.gpu = gpu, .arrives = batch.arrives});
    }
    if (!shares_[gpu]) {
      shares_[gpu] = std::make_unique<Share>();
      shares_[gpu]->card = &gpus.cards()[gpu];
      shares_[gpu]->bytes = kGpuScratchBytes;
    }
    Segment& segment = segments_[*open];
    positions_[i] = {*open, segment.bytes};
    segment.bytes += bytes;
    ++segment.live_batches;
    shares_[gpu]->chunks += batch.chunks;
    shares_[gpu]->bytes += bytes + batch.chunks * kGpuChunkRecordBytes;
  }
}

absl::Status GpuTier::SetUp(Share& share, uint32_t gpu, const GpuTier* predecessor) {
  Card& card = *share.card;
  const Share* const old = predecessor != nullptr ? predecessor->shares_[gpu].get() : nullptr;
  const uint64_t growth = share.bytes - std::min(share.bytes, old != nullptr ? old->bytes : 0);
  ZEROD_ASSIGN_OR_RETURN(share.reservation, card.state.Reserve(growth, kReservePatience));
  ZEROD_ASSIGN_OR_RETURN(share.stream, card.Note(card.gpu.NewStream()));
  ZEROD_ASSIGN_OR_RETURN(share.staging_stream, card.Note(card.gpu.NewStream()));
  ZEROD_ASSIGN_OR_RETURN(
      share.records, AllocateState(card, kGpuScratchBytes + share.chunks * kGpuChunkRecordBytes));
  // The gaps between a frame's pieces must not show what another job left here.
  return card.Zero(*share.stream, {share.scratch(), kGpuScratchBytes});
}

absl::Status GpuTier::Rehearse(const GpuTier& predecessor, std::span<const size_t> retired_after) {
  std::vector<size_t> freed_after(predecessor.segments_.size());
  for (size_t old = 0; old < predecessor.batches_.size(); ++old) {
    if (predecessor.batches_[old].gpu == 0) continue;
    size_t& moment = freed_after[predecessor.positions_[old].segment];
    moment = std::max(moment, retired_after[old]);
  }
  for (uint32_t gpu = 0; gpu < shares_.size(); ++gpu) {
    if (!shares_[gpu]) continue;
    std::vector<int64_t> freed_bytes(batches_.size());
    for (size_t i = 0; i < freed_after.size(); ++i) {
      const Segment& segment = predecessor.segments_[i];
      if (segment.gpu == gpu) freed_bytes[freed_after[i]] += static_cast<int64_t>(segment.bytes);
    }
    uint64_t arrived_bytes = 0;  // they are allocated already
    int64_t more_bytes = 0;
    int64_t peak_bytes = 0;
    for (size_t batch = 0; batch < batches_.size(); ++batch) {
      if (batches_[batch].gpu == gpu + 1 && positions_[batch].offset_bytes == 0) {
        const Segment& segment = segments_[positions_[batch].segment];
        if (segment.arrives) {
          arrived_bytes += segment.bytes;
        } else {
          more_bytes += static_cast<int64_t>(segment.bytes);
        }
      }
      peak_bytes = std::max(peak_bytes, more_bytes);
      more_bytes -= freed_bytes[batch];
    }
    Share& share = *shares_[gpu];
    const uint64_t allowed_bytes = share.reservation.get_deleter().bytes + 2 * kSegmentBytes;
    const uint64_t beyond_bytes =
        std::max(arrived_bytes + peak_bytes, allowed_bytes) - allowed_bytes;
    ZEROD_ASSIGN_OR_RETURN(share.passage,
                           share.card->state.Reserve(beyond_bytes, kReservePatience));
    if (peak_bytes == 0) continue;
    ZEROD_ASSIGN_OR_RETURN(share.ballast, AllocateState(*share.card, peak_bytes));
  }
  return absl::OkStatus();
}

absl::Status GpuTier::Allocate(Segment& segment) {
  Share& share = *shares_[segment.gpu];
  ZEROD_ASSIGN_OR_RETURN(segment.memory, AllocateState(*share.card, segment.bytes));
  return share.card->Zero(*share.stream, {segment.memory.get(), segment.bytes});
}

absl::Status GpuTier::MapStaging() {
  size_t bytes = kGpuStagingBytes;
  for (const auto& share : shares_) bytes += share ? share->chunks * kGpuChunkRecordBytes : 0;
  ZEROD_ASSIGN_OR_RETURN(staging_, Mapping::Private(bytes));
  auto* next = reinterpret_cast<double*>(staging_.bytes().data() + kGpuStagingBytes);
  for (const auto& share : shares_) {
    if (!share) continue;
    share->host_tiles = {next, share->chunks * kernels::cuda::kTiles};
    next += share->host_tiles.size();
    if (pinned_) continue;
    pinner_ = share->card;
    pinned_ = pinner_->gpu.Pin(staging_.bytes()).value_or(nullptr);
  }
  return absl::OkStatus();
}

void GpuTier::Succeed(GpuTier& predecessor) {
  for (size_t gpu = 0; gpu < shares_.size(); ++gpu) {
    if (!shares_[gpu]) continue;
    Share& share = *shares_[gpu];
    share.card->Release(std::move(share.ballast));
    if (Share* const old = predecessor.shares_[gpu].get()) {
      MemoryBudget::Transfer(old->reservation, share.reservation,
                             std::min(old->bytes, share.bytes));
    }
  }
}

void GpuTier::ReplaceShard() {
  for (const std::unique_ptr<Share>& share : shares_) {
    if (share) share->passage.reset();
  }
}

GpuTier::Share* GpuTier::ShareOf(size_t batch) const {
  return batches_[batch].gpu == 0 ? nullptr : shares_[batches_[batch].gpu - 1].get();
}

Blocks GpuTier::DeviceBlocks(size_t batch) const {
  const auto [segment, offset_bytes] = positions_[batch];
  std::byte* next = segments_[segment].memory.get() + offset_bytes;
  Blocks blocks{};
  for (int plane = 0; plane < kPlanes; ++plane) {
    blocks[plane] = std::exchange(next, next + batches_[batch].bytes[plane]);
  }
  return blocks;
}

Blocks GpuTier::StagedBlocks(size_t stage) const {
  Blocks blocks{};
  for (size_t plane = 0; plane < blocks.size(); ++plane) {
    blocks[plane] = &staging_.bytes()[(stage * kPlanes + plane) * kFrameBytes];
  }
  return blocks;
}

absl::Status GpuTier::Stage(size_t batch, size_t stage, PlaneSet planes, bool to_gpu) {
  if (planes.none()) return absl::OkStatus();
  gpu::Stream& stream = *ShareOf(batch)->staging_stream;
  const Blocks device = DeviceBlocks(batch);
  const Blocks host = StagedBlocks(stage);
  for (int plane = 0; plane < kPlanes; ++plane) {
    const size_t bytes = batches_[batch].bytes[plane];
    if (!planes[plane] || bytes == 0) continue;
    ZEROD_RETURN_IF_ERROR(to_gpu ? stream.Copy(device[plane], host[plane], bytes)
                                 : stream.Copy(host[plane], device[plane], bytes));
  }
  return gpu::Await(stream);
}

absl::StatusOr<Tier::Hold> GpuTier::Acquire(const Access& access) {
  const Share* const share = ShareOf(access.batch);
  if (share == nullptr) return overflow_->Acquire(access);
  size_t stage = 0;
  {
    // Whoever has a stage waits only for the GPU, and that has a deadline.
    const auto may_stage = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return std::ranges::count(staged_, std::optional<size_t>()) > 0 &&
             std::ranges::count(staged_, std::optional(access.batch)) == 0;
    };
    absl::MutexLock lock(&mutex_, absl::Condition(&may_stage));
    ZEROD_RETURN_IF_ERROR(failure_);
    while (staged_[stage]) ++stage;
    staged_[stage] = access.batch;
  }
  Hold hold{StagedBlocks(stage), {this, Release{{.batch = access.batch}}}};
  if (Segment& segment = segments_[positions_[access.batch].segment]; !segment.memory) {
    ZEROD_RETURN_IF_ERROR(Note(*share, Allocate(segment)));
  }
  ZEROD_RETURN_IF_ERROR(Note(*share, Stage(access.batch, stage, access.read, /*to_gpu=*/false)));
  hold.release.get_deleter().access = access;
  return hold;
}

void GpuTier::Return(const Access& access) {
  mutex_.Lock();
  const size_t stage = std::ranges::find(staged_, std::optional(access.batch)) - staged_.begin();
  mutex_.Unlock();
  Note(*ShareOf(access.batch), Stage(access.batch, stage, access.written, /*to_gpu=*/true))
      .IgnoreError();
  absl::MutexLock lock(&mutex_);
  staged_[stage].reset();
}

void GpuTier::Retire(size_t batch) {
  if (ShareOf(batch) == nullptr) return overflow_->Retire(batch);
  Segment& segment = segments_[positions_[batch].segment];
  if (--segment.live_batches == 0) ShareOf(batch)->card->Release(std::move(segment.memory));
}

absl::Status GpuTier::Note(const Share& share, const absl::Status& status) {
  absl::MutexLock lock(&mutex_);
  if (!share.card->Note(status).ok() && failure_.ok()) {
    failure_ =
        Fail(absl::StatusCode::kDataLoss, share.card->gpu.Name(), " failed: ", status.message());
    on_failure_(failure_);
  }
  return failure_;
}

}  // namespace zerod::server
