#include "server/tiers/nvme_tier.h"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "common/deadline.h"
#include "common/os/mapping.h"

namespace zerod::server {
namespace {

// How many batches are read ahead of a reader that seems to go through them in order.
constexpr size_t kPrefetchedBatches = 4;

struct Block {
  enum class Io : uint8_t { kNone, kReading, kWriting };

  bool idle() const { return holds == 0 && io == Io::kNone; }
  bool is_cached() const { return data != nullptr && data == cache_place; }

  uint64_t offset_bytes = 0;
  std::byte* cache_place = nullptr;  // null if it is never cached
  std::byte* data = nullptr;         // its place in the cache or a buffer, while it is in memory
  uint64_t last_used = 0;
  uint32_t size_bytes = 0;  // padded; 0 if the batch has no such array
  uint16_t disk = 0;
  uint16_t holds = 0;
  uint8_t array = 0;
  Io io = Io::kNone;
  bool has_values = false;  // Otherwise it counts as zeros, and is never read.
  bool dirty = false;
  bool has_cache_room = false;
  bool is_read_ahead = false;  // It is in a buffer for the pass, which has yet to use it.
  bool is_prefetched = false;  // It was read on a guess, and has not been used yet.
};

class NvmeTier final : public Tier, public MemoryBudget::Cache {
 public:
  NvmeTier(MemoryBudget& budget, const Disks& disks, NvmeOptions options)
      : budget_(budget), disks_(disks), options_(std::move(options)) {}

  absl::Status Start(std::span<const ArrayBytes> batches) {
    std::vector<uint64_t> file_bytes(disks_.size());
    {
      absl::MutexLock lock(&mutex_);
      ZEROD_RETURN_IF_ERROR(LayOut(batches, file_bytes));
    }
    // The lock is not held here, since the budget may ask other tiers to shed their caches.
    for (size_t disk = 0; disk < disks_.size(); ++disk) {
      const uint64_t bytes = std::max<uint64_t>(file_bytes[disk], io::kAlignmentBytes);
      ZEROD_ASSIGN_OR_RETURN(files_.emplace_back(), disks_.CreateFile(disk, bytes, budget_));
    }
    {
      absl::MutexLock lock(&mutex_);
      GrowCache();
    }
    budget_.AddCache(this);
    return absl::OkStatus();
  }

  // The kernel may be using the buffers, so this wait cannot be given up.
  ~NvmeTier() override {
    budget_.RemoveCache(this);
    absl::MutexLock lock(&mutex_);
    failure_.Update(absl::CancelledError("the shard is gone"));
    while (ios_in_flight_ > 0) changed_.Wait(&mutex_);
  }

  absl::StatusOr<Loan> Acquire(const Access& access) override {
    const BlockList blocks = BlocksOf(access);
    absl::MutexLock lock(&mutex_);
    ++waiting_;
    const absl::Status claimable = Await([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      if (CanClaim(access, blocks)) return true;
      WriteSums(/*may_stay=*/0);
      return false;
    });
    --waiting_;
    ZEROD_RETURN_IF_ERROR(claimable);

    bool sequential = false;
    for (Block* block : blocks) ++block->holds;
    for (Block* block : blocks) {
      const bool read = access.read[block->array];
      sequential |= read && (block->data == nullptr || block->is_prefetched);
      if (block->data == nullptr) Load(*block, read);
      if (access.in_pass && std::exchange(block->is_read_ahead, false)) --read_ahead_blocks_;
      block->is_prefetched = false;
      block->has_values |= access.written[block->array];
    }
    while (access.in_pass && next_ < pass_.size() && pass_[next_].batch <= access.batch) ++next_;
    if (sequential && access.written.none() && next_ == pass_.size()) Prefetch(access);
    ReadAhead();

    ZEROD_RETURN_IF_ERROR(Await([&] {
      return std::none_of(blocks.begin(), blocks.end(),
                          [](const Block* block) { return block->io == Block::Io::kReading; });
    }));
    Loan loan{.release = {this, Release{access}}};
    for (const Block* block : blocks) loan.blocks[block->array] = block->data;
    return loan;
  }

  void BeginPass(const std::vector<Access>& accesses) override {
    absl::MutexLock lock(&mutex_);
    GrowCache();
    pass_ = accesses;
    next_ = 0;
    ReadAhead();
  }

  void Discard(size_t batch, ArrayId array) override {
    absl::MutexLock lock(&mutex_);
    Block& block = blocks_[batch * kMaxArrays + array];
    block.has_values = block.dirty = false;
    changed_.SignalAll();
    ReadAhead();
  }

  void Shed(uint64_t bytes) override {
    absl::MutexLock lock(&mutex_);
    while (bytes > 0 && cached_blocks_ > 0) {
      Block& block = *cacheable_[cached_blocks_ - 1];
      block.has_cache_room = false;
      const auto is_evictable = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
        if (block.is_cached() && block.idle() && block.dirty) StartIo(block, Block::Io::kWriting);
        return !block.is_cached() || block.idle();
      };
      if (!Await(is_evictable).ok()) return;
      if (block.is_cached()) block.data = nullptr;
      ReturnPages({block.cache_place, block.size_bytes});
      budget_.Shrink(cache_, block.size_bytes);
      --cached_blocks_;
      bytes -= std::min<uint64_t>(bytes, block.size_bytes);
    }
  }

 private:
  using BlockList = absl::InlinedVector<Block*, kMaxArrays>;

  absl::Status LayOut(std::span<const ArrayBytes> batches, std::span<uint64_t> file_bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    blocks_.resize(batches.size() * kMaxArrays);
    for (size_t i = 0; i < blocks_.size(); ++i) {
      Block& block = blocks_[i];
      block.array = i % kMaxArrays;
      block.size_bytes = AlignUp(batches[i / kMaxArrays][block.array], io::kAlignmentBytes);
      // The disks also rotate from batch to batch, so that each array is on every disk.
      block.disk = (i / kMaxArrays + block.array) % disks_.size();
      block.offset_bytes = file_bytes[block.disk];
      file_bytes[block.disk] += block.size_bytes;
    }

    size_t cache_bytes = 0;
    for (ArrayId array = 0; IsCached(array); ++array) {
      for (size_t i = array; i < blocks_.size(); i += kMaxArrays) {
        if (blocks_[i].size_bytes > 0) cacheable_.push_back(&blocks_[i]);
        cache_bytes += blocks_[i].size_bytes;
      }
    }
    ZEROD_ASSIGN_OR_RETURN(cache_memory_, Mapping::Sparse(cache_bytes));
    std::byte* next = cache_memory_.bytes().data();
    for (Block* block : cacheable_)
      block->cache_place = std::exchange(next, next + block->size_bytes);
    ZEROD_ASSIGN_OR_RETURN(pool_, Mapping::Private(options_.buffers * kFrameBytes));
    buffers_.resize(options_.buffers);
    return absl::OkStatus();
  }

  // A block that is in a buffer enters the cache when it is next read from disk.
  void GrowCache() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const bool shedding = cached_blocks_ > 0 && !cacheable_[cached_blocks_ - 1]->has_cache_room;
    while (!shedding && cached_blocks_ < cacheable_.size() &&
           budget_.Grow(cache_, cacheable_[cached_blocks_]->size_bytes)) {
      cacheable_[cached_blocks_++]->has_cache_room = true;
    }
  }

  BlockList BlocksOf(const Access& access) {
    BlockList blocks;
    for (ArrayId array = 0; array < kMaxArrays; ++array) {
      Block& block = blocks_[access.batch * kMaxArrays + array];
      if ((access.read | access.written)[array] && block.size_bytes > 0) blocks.push_back(&block);
    }
    return blocks;
  }

  static bool IsEvictable(const Block* block) {
    return block == nullptr || (block->idle() && !block->dirty && !block->is_read_ahead);
  }

  // All buffers are taken at once, so that no two users can hold each other up.
  bool CanClaim(const Access& access, const BlockList& blocks)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    auto available = std::count_if(buffers_.begin(), buffers_.end(), IsEvictable);
    for (const Block* block : blocks) {
      if (access.written[block->array] && block->io == Block::Io::kWriting) return false;
      if (block->data == nullptr ? !block->has_cache_room
                                 : !block->is_cached() && IsEvictable(block)) {
        --available;
      }
    }
    return available >= 0;
  }

  // A buffer must be free for the block, unless it has room in the cache.
  void Load(Block& block, bool read) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    block.data = block.has_cache_room ? block.cache_place : TakeBuffer(block);
    block.last_used = ++clock_;
    if (read && block.has_values) return StartIo(block, Block::Io::kReading);
    if (read) std::memset(block.data, 0, block.size_bytes);
  }

  // Weights stay longest, since trainers fetch them just after the update.
  std::byte* TakeBuffer(Block& taker) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto worth = [](const Block* block) {
      const bool useful = block != nullptr && block->has_values;
      return std::tuple(!IsEvictable(block),
                        useful && (IsCached(block->array) || block->is_prefetched),
                        useful ? block->last_used : 0);
    };
    const auto cheapest = std::min_element(buffers_.begin(), buffers_.end(),
                                           [&](Block* a, Block* b) { return worth(a) < worth(b); });
    if (Block* const evicted = std::exchange(*cheapest, &taker)) evicted->data = nullptr;
    return &pool_.bytes()[(cheapest - buffers_.begin()) * kFrameBytes];
  }

  void ReadAhead() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    // A thread that waits for buffers gets them before the pass does.
    for (; next_ < pass_.size() && waiting_ == 0 && failure_.ok(); ++next_) {
      const Access reads{.batch = pass_[next_].batch, .read = pass_[next_].read};
      const BlockList blocks = BlocksOf(reads);
      if (read_ahead_blocks_ + blocks.size() > buffers_.size() / 2) return;
      if (!CanClaim(reads, blocks)) return WriteSums(/*may_stay=*/0);
      for (Block* block : blocks) {
        block->is_read_ahead =
            block->data == nullptr ? !block->has_cache_room : !block->is_cached();
        read_ahead_blocks_ += block->is_read_ahead ? 1 : 0;
      }
      for (Block* block : blocks) {
        if (block->data == nullptr) Load(*block, /*read=*/true);
      }
    }
  }

  void Prefetch(const Access& access) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const size_t end = std::min(access.batch + 1 + kPrefetchedBatches, blocks_.size() / kMaxArrays);
    for (size_t batch = access.batch + 1; batch < end && waiting_ == 0; ++batch) {
      for (Block* block : BlocksOf({.batch = batch, .read = access.read})) {
        if (block->data != nullptr || !block->has_values) continue;
        const size_t spare = std::count_if(buffers_.begin(), buffers_.end(), [](Block* each) {
          return IsEvictable(each) && (each == nullptr || !each->is_prefetched);
        });
        if (spare <= kMaxArrays) return;
        Load(*block, /*read=*/true);
        block->is_prefetched = true;
      }
    }
  }

  void Return(const Access& access) override {
    const BlockList blocks = BlocksOf(access);
    absl::MutexLock lock(&mutex_);
    for (Block* block : blocks) {
      --block->holds;
      block->last_used = ++clock_;
      block->dirty |= access.written[block->array];
      if (block->dirty && block->idle() && !block->is_cached() && block->array != kSum) {
        StartIo(*block, Block::Io::kWriting);
      }
    }
    if (access.written[kSum]) WriteSums(/*may_stay=*/buffers_.size() / 2);
    changed_.SignalAll();
    ReadAhead();
  }

  // Sums wait in their buffers for a while, since other trainers' pushes are likely close behind.
  void WriteSums(size_t may_stay) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    while (failure_.ok()) {
      Block* oldest = nullptr;
      size_t count = 0;
      for (Block* block : buffers_) {
        if (block == nullptr || !block->dirty || !block->idle() || block->is_read_ahead) continue;
        ++count;
        if (oldest == nullptr || block->last_used < oldest->last_used) oldest = block;
      }
      if (count <= may_stay) return;
      StartIo(*oldest, Block::Io::kWriting);
    }
  }

  void StartIo(Block& block, Block::Io direction) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!failure_.ok()) return;
    const bool write = direction == Block::Io::kWriting;
    const io::File& file = files_[block.disk]->file;
    block.io = direction;
    block.dirty = false;
    ++ios_in_flight_;
    (write ? disks_.meters().written_bytes : disks_.meters().read_bytes) += block.size_bytes;
    io::Transfer(disks_.queue(),
                 {file.fd(), write, block.offset_bytes, {block.data, block.size_bytes}},
                 [this, &block, &file, write](const absl::Status& status) {
                   absl::MutexLock lock(&mutex_);
                   if (!status.ok())
                     MarkFailed(io::Cannot(write ? "write" : "read", file.path(), status));
                   block.io = Block::Io::kNone;
                   --ios_in_flight_;
                   ++ios_done_;
                   changed_.SignalAll();
                   ReadAhead();
                 });
  }

  void MarkFailed(const absl::Status& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!failure_.ok()) return;
    failure_ = absl::DataLossError(why.message());
    changed_.SignalAll();
    if (options_.on_failure) options_.on_failure(failure_);
  }

  // Holds are short, so every wait is in the end a wait for a disk.
  absl::Status Await(absl::FunctionRef<bool()> ready) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Deadline deadline(options_.stall_timeout);
    for (uint64_t seen = ios_done_; failure_.ok() && !ready();) {
      if (!changed_.WaitWithTimeout(&mutex_, Deadline::kSlice)) continue;
      if (std::exchange(seen, ios_done_) != ios_done_ || ios_in_flight_ == 0) {
        deadline = Deadline(options_.stall_timeout);
      } else if (const absl::Status late = deadline.Continue(); !late.ok()) {
        const auto stuck = std::find_if(blocks_.begin(), blocks_.end(), [](const Block& block) {
          return block.io != Block::Io::kNone;
        });
        MarkFailed(io::Cannot("use", files_[stuck->disk]->file.path(), late));
      }
    }
    return failure_;
  }

  MemoryBudget& budget_;
  const Disks& disks_;
  const NvmeOptions options_;
  std::vector<std::unique_ptr<Disks::TierFile>> files_;
  MemoryBudget::Reservation cache_;
  Mapping cache_memory_;
  Mapping pool_;

  // The mutex also guards every field of a Block that changes after LayOut.
  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::vector<Block> blocks_;
  std::vector<Block*> buffers_ ABSL_GUARDED_BY(mutex_);  // the block in each buffer
  // The blocks that may be cached, best first. The budget has paid for the first `cached_blocks_`.
  std::vector<Block*> cacheable_ ABSL_GUARDED_BY(mutex_);
  size_t cached_blocks_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Access> pass_ ABSL_GUARDED_BY(mutex_);
  size_t next_ ABSL_GUARDED_BY(mutex_) = 0;  // the first access that was not read ahead
  size_t read_ahead_blocks_ ABSL_GUARDED_BY(mutex_) = 0;
  int waiting_ ABSL_GUARDED_BY(mutex_) = 0;
  int ios_in_flight_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t ios_done_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t clock_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<Tier>> MakeNvmeTier(std::span<const ArrayBytes> batches,
                                                   MemoryBudget& budget, const Disks& disks,
                                                   NvmeOptions options) {
  auto tier = std::make_unique<NvmeTier>(budget, disks, std::move(options));
  ZEROD_RETURN_IF_ERROR(tier->Start(batches));
  return tier;
}

}  // namespace zerod::server
