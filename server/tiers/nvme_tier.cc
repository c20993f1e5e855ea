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
constexpr size_t kGuessedBatches = 4;

struct Block {
  enum class Motion : uint8_t { kNone, kReading, kWriting };

  bool idle() const { return holds == 0 && motion == Motion::kNone; }
  bool at_home() const { return data != nullptr && data == home; }

  uint64_t offset_bytes = 0;
  std::byte* home = nullptr;  // null if it is never cached
  std::byte* data = nullptr;  // its home or a buffer, while it is in memory
  uint64_t last_used = 0;
  uint32_t size_bytes = 0;  // padded; 0 if the batch has no such plane
  uint16_t disk = 0;
  uint16_t holds = 0;
  uint8_t plane = 0;
  Motion motion = Motion::kNone;
  bool has_values = false;  // otherwise it counts as zeros, and is never read
  bool dirty = false;
  bool owns_home = false;
  bool promised = false;  // in a buffer for the pass, which has yet to come to it
  bool guessed = false;   // read on a guess, and not used yet
};

class NvmeTier final : public Tier, public MemoryBudget::Cache {
 public:
  NvmeTier(MemoryBudget& budget, const Disks& disks, NvmeOptions options)
      : budget_(budget), disks_(disks), options_(std::move(options)) {}

  absl::Status Start(std::span<const PlaneBytes> batches) {
    std::vector<uint64_t> file_bytes(disks_.size());
    {
      absl::MutexLock lock(&mutex_);
      ZEROD_RETURN_IF_ERROR(Lay(batches, file_bytes));
    }
    // Without the lock, since the budget may ask other tiers to shed their caches.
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
    while (moving_ > 0) changed_.Wait(&mutex_);
  }

  absl::StatusOr<Hold> Acquire(const Access& access) override {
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
      const bool read = access.read[block->plane];
      sequential |= read && (block->data == nullptr || block->guessed);
      if (block->data == nullptr) Bring(*block, read);
      if (access.in_pass && std::exchange(block->promised, false)) --promised_;
      block->guessed = false;
      block->has_values |= access.written[block->plane];
    }
    while (access.in_pass && next_ < pass_.size() && pass_[next_].batch <= access.batch) ++next_;
    if (sequential && access.written.none() && next_ == pass_.size()) Guess(access);
    ReadAhead();

    ZEROD_RETURN_IF_ERROR(Await([&] {
      return std::none_of(blocks.begin(), blocks.end(), [](const Block* block) {
        return block->motion == Block::Motion::kReading;
      });
    }));
    Hold hold{.release = {this, Release{access}}};
    for (const Block* block : blocks) hold.blocks[block->plane] = block->data;
    return hold;
  }

  void BeginPass(const std::vector<Access>& accesses) override {
    absl::MutexLock lock(&mutex_);
    GrowCache();
    pass_ = accesses;
    next_ = 0;
    ReadAhead();
  }

  void Discard(size_t batch, Plane plane) override {
    absl::MutexLock lock(&mutex_);
    Block& block = blocks_[batch * kPlanes + plane];
    block.has_values = block.dirty = false;
    changed_.SignalAll();
    ReadAhead();
  }

  void Shed(uint64_t bytes) override {
    absl::MutexLock lock(&mutex_);
    while (bytes > 0 && homes_owned_ > 0) {
      Block& block = *cacheable_[homes_owned_ - 1];
      block.owns_home = false;
      const auto has_left = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
        if (block.at_home() && block.idle() && block.dirty) Move(block, Block::Motion::kWriting);
        return !block.at_home() || block.idle();
      };
      if (!Await(has_left).ok()) return;
      if (block.at_home()) block.data = nullptr;
      ReturnPages({block.home, block.size_bytes});
      budget_.Shrink(cache_, block.size_bytes);
      --homes_owned_;
      bytes -= std::min<uint64_t>(bytes, block.size_bytes);
    }
  }

 private:
  using BlockList = absl::InlinedVector<Block*, kPlanes>;

  absl::Status Lay(std::span<const PlaneBytes> batches, std::span<uint64_t> file_bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    blocks_.resize(batches.size() * kPlanes);
    for (size_t i = 0; i < blocks_.size(); ++i) {
      Block& block = blocks_[i];
      block.plane = i % kPlanes;
      block.size_bytes = AlignUp(batches[i / kPlanes][block.plane], io::kAlignmentBytes);
      // Batches take turns too, so that each plane is on every disk.
      block.disk = (i / kPlanes + block.plane) % disks_.size();
      block.offset_bytes = file_bytes[block.disk];
      file_bytes[block.disk] += block.size_bytes;
    }

    size_t home_bytes = 0;
    for (int plane = 0; IsCached(plane); ++plane) {
      for (size_t i = plane; i < blocks_.size(); i += kPlanes) {
        if (blocks_[i].size_bytes > 0) cacheable_.push_back(&blocks_[i]);
        home_bytes += blocks_[i].size_bytes;
      }
    }
    ZEROD_ASSIGN_OR_RETURN(homes_, Mapping::Sparse(home_bytes));
    std::byte* next = homes_.bytes().data();
    for (Block* block : cacheable_) block->home = std::exchange(next, next + block->size_bytes);
    ZEROD_ASSIGN_OR_RETURN(pool_, Mapping::Private(options_.buffers * kFrameBytes));
    buffers_.resize(options_.buffers);
    return absl::OkStatus();
  }

  // A block that is in a buffer moves in when it is next read.
  void GrowCache() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const bool shedding = homes_owned_ > 0 && !cacheable_[homes_owned_ - 1]->owns_home;
    while (!shedding && homes_owned_ < cacheable_.size() &&
           budget_.Grow(cache_, cacheable_[homes_owned_]->size_bytes)) {
      cacheable_[homes_owned_++]->owns_home = true;
    }
  }

  BlockList BlocksOf(const Access& access) {
    BlockList blocks;
    for (int plane = 0; plane < kPlanes; ++plane) {
      Block& block = blocks_[access.batch * kPlanes + plane];
      if ((access.read | access.written)[plane] && block.size_bytes > 0) blocks.push_back(&block);
    }
    return blocks;
  }

  static bool MayGiveWay(const Block* block) {
    return block == nullptr || (block->idle() && !block->dirty && !block->promised);
  }

  // All buffers are taken at once, so that no two users can hold each other up.
  bool CanClaim(const Access& access, const BlockList& blocks)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    auto available = std::count_if(buffers_.begin(), buffers_.end(), MayGiveWay);
    for (const Block* block : blocks) {
      if (access.written[block->plane] && block->motion == Block::Motion::kWriting) return false;
      if (block->data == nullptr ? !block->owns_home : !block->at_home() && MayGiveWay(block)) {
        --available;
      }
    }
    return available >= 0;
  }

  // There must be a buffer for it, if it needs one.
  void Bring(Block& block, bool read) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    block.data = block.owns_home ? block.home : TakeBuffer(block);
    block.last_used = ++clock_;
    if (read && block.has_values) return Move(block, Block::Motion::kReading);
    if (read) std::memset(block.data, 0, block.size_bytes);
  }

  // Weights stay longest, since trainers fetch them just after the update.
  std::byte* TakeBuffer(Block& taker) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto worth = [](const Block* block) {
      const bool useful = block != nullptr && block->has_values;
      return std::tuple(!MayGiveWay(block), useful && (IsCached(block->plane) || block->guessed),
                        useful ? block->last_used : 0);
    };
    const auto cheapest = std::min_element(buffers_.begin(), buffers_.end(),
                                           [&](Block* a, Block* b) { return worth(a) < worth(b); });
    if (Block* const evicted = std::exchange(*cheapest, &taker)) evicted->data = nullptr;
    return &pool_.bytes()[(cheapest - buffers_.begin()) * kFrameBytes];
  }

  void ReadAhead() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    // Whoever waits for buffers has the first call on them.
    for (; next_ < pass_.size() && waiting_ == 0 && failure_.ok(); ++next_) {
      const Access reads{.batch = pass_[next_].batch, .read = pass_[next_].read};
      const BlockList blocks = BlocksOf(reads);
      if (promised_ + blocks.size() > buffers_.size() / 2) return;
      if (!CanClaim(reads, blocks)) return WriteSums(/*may_stay=*/0);
      for (Block* block : blocks) {
        block->promised = block->data == nullptr ? !block->owns_home : !block->at_home();
        promised_ += block->promised ? 1 : 0;
      }
      for (Block* block : blocks) {
        if (block->data == nullptr) Bring(*block, /*read=*/true);
      }
    }
  }

  void Guess(const Access& access) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const size_t end = std::min(access.batch + 1 + kGuessedBatches, blocks_.size() / kPlanes);
    for (size_t batch = access.batch + 1; batch < end && waiting_ == 0; ++batch) {
      for (Block* block : BlocksOf({.batch = batch, .read = access.read})) {
        if (block->data != nullptr || !block->has_values) continue;
        const size_t spare = std::count_if(buffers_.begin(), buffers_.end(), [](Block* each) {
          return MayGiveWay(each) && (each == nullptr || !each->guessed);
        });
        if (spare <= kPlanes) return;
        Bring(*block, /*read=*/true);
        block->guessed = true;
      }
    }
  }

  void Return(const Access& access) override {
    const BlockList blocks = BlocksOf(access);
    absl::MutexLock lock(&mutex_);
    for (Block* block : blocks) {
      --block->holds;
      block->last_used = ++clock_;
      block->dirty |= access.written[block->plane];
      if (block->dirty && block->idle() && !block->at_home() && block->plane != kSumPlane) {
        Move(*block, Block::Motion::kWriting);
      }
    }
    if (access.written[kSumPlane]) WriteSums(/*may_stay=*/buffers_.size() / 2);
    changed_.SignalAll();
    ReadAhead();
  }

  // Sums wait in their buffers for a while, since other trainers' pushes are likely close behind.
  void WriteSums(size_t may_stay) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    while (failure_.ok()) {
      Block* oldest = nullptr;
      size_t count = 0;
      for (Block* block : buffers_) {
        if (block == nullptr || !block->dirty || !block->idle() || block->promised) continue;
        ++count;
        if (oldest == nullptr || block->last_used < oldest->last_used) oldest = block;
      }
      if (count <= may_stay) return;
      Move(*oldest, Block::Motion::kWriting);
    }
  }

  void Move(Block& block, Block::Motion motion) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!failure_.ok()) return;
    const bool write = motion == Block::Motion::kWriting;
    const io::File& file = files_[block.disk]->file();
    block.motion = motion;
    block.dirty = false;
    ++moving_;
    (write ? disks_.meters().written_bytes : disks_.meters().read_bytes) += block.size_bytes;
    io::Transfer(disks_.queue(),
                 {file.fd(), write, block.offset_bytes, {block.data, block.size_bytes}},
                 [this, &block, &file, write](const absl::Status& status) {
                   absl::MutexLock lock(&mutex_);
                   if (!status.ok())
                     Lose(io::Cannot(write ? "write" : "read", file.path(), status));
                   block.motion = Block::Motion::kNone;
                   --moving_;
                   ++moved_;
                   changed_.SignalAll();
                   ReadAhead();
                 });
  }

  void Lose(const absl::Status& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!failure_.ok()) return;
    failure_ = absl::DataLossError(why.message());
    changed_.SignalAll();
    if (options_.on_failure) options_.on_failure(failure_);
  }

  // Holds are short, so whatever is waited for is in the end the disk.
  absl::Status Await(absl::FunctionRef<bool()> ready) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Deadline deadline(options_.stall_timeout);
    for (uint64_t seen = moved_; failure_.ok() && !ready();) {
      if (!changed_.WaitWithTimeout(&mutex_, Deadline::kSlice)) continue;
      if (std::exchange(seen, moved_) != moved_ || moving_ == 0) {
        deadline = Deadline(options_.stall_timeout);
      } else if (const absl::Status late = deadline.Continue(); !late.ok()) {
        const auto stuck = std::find_if(blocks_.begin(), blocks_.end(), [](const Block& block) {
          return block.motion != Block::Motion::kNone;
        });
        Lose(io::Cannot("use", files_[stuck->disk]->file().path(), late));
      }
    }
    return failure_;
  }

  MemoryBudget& budget_;
  const Disks& disks_;
  const NvmeOptions options_;
  std::vector<std::unique_ptr<Disks::TierFile>> files_;
  MemoryBudget::Reservation cache_;
  Mapping homes_;
  Mapping pool_;

  // It also guards all in a Block that changes after Lay.
  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::vector<Block> blocks_;
  std::vector<Block*> buffers_ ABSL_GUARDED_BY(mutex_);  // who is in each
  // In the order of their claim to memory. The first `homes_owned_` are paid for.
  std::vector<Block*> cacheable_ ABSL_GUARDED_BY(mutex_);
  size_t homes_owned_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Access> pass_ ABSL_GUARDED_BY(mutex_);
  size_t next_ ABSL_GUARDED_BY(mutex_) = 0;  // the first access that was not read ahead
  size_t promised_ ABSL_GUARDED_BY(mutex_) = 0;
  int waiting_ ABSL_GUARDED_BY(mutex_) = 0;
  int moving_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t moved_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t clock_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<Tier>> MakeNvmeTier(std::span<const PlaneBytes> batches,
                                                   MemoryBudget& budget, const Disks& disks,
                                                   NvmeOptions options) {
  auto tier = std::make_unique<NvmeTier>(budget, disks, std::move(options));
  ZEROD_RETURN_IF_ERROR(tier->Start(batches));
  return tier;
}

}  // namespace zerod::server
