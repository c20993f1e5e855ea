// The operations on one chunk. The caller has checked every argument, and holds the blocks that the
// chunk's arrays are in. The blocks and the values are in the memory of the Arithmetic, or in the
// host's for an operation that takes none.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "absl/synchronization/mutex.h"
#include "common/access.h"
#include "common/layout.h"
#include "server/shard/update_inputs.h"
#include "server/tiers/arithmetic.h"
#include "server/tiers/tier.h"
#include "zerod/box.h"

namespace zerod::server {

// A region is a box within a chunk, in the tensor's coordinates. Without a box it is all of it.
using Region = std::optional<Box>;

// Pushes may come from many threads at once. The Gate keeps all other changes apart.
class Chunk {
 public:
  using Role = ChunkOwners::Role;

  struct Place {
    const TensorLayout* tensor = nullptr;
    uint32_t tensor_id = 0;
    uint32_t index = 0;
    uint32_t batch = 0;
    uint32_t index_on_gpu = 0;
    ArraySet arrays;
    ArrayBytes offsets{};  // in the batch's blocks
    bool is_in_main_memory = false;
  };

  void Bind(const Place& place);

  const TensorLayout& tensor() const { return *place_.tensor; }
  uint32_t tensor_id() const { return place_.tensor_id; }
  uint32_t index() const { return place_.index; }
  int64_t number() const { return tensor().first_chunk() + index(); }  // job-wide
  size_t batch() const { return place_.batch; }
  size_t elements() const { return tensor().ChunkElements(index()); }

  bool is_in_main_memory() const { return place_.is_in_main_memory; }

  Role role() const { return role_; }
  bool is_primary() const { return role_ == Role::kPrimary; }
  void set_role(Role role) { role_ = role; }

  // Returns the array in whose block `array` is stored: the weights, for a master that is the same.
  ArrayId BlockOf(ArrayId array) const {
    return array == kMaster && !place_.arrays[kMaster] ? kWeights : array;
  }
  // Returns the blocks from which `array` is read. A master that is a remainder needs the weights.
  ArraySet BlocksOf(ArrayId array) const;
  // These return what the caller must acquire from the tier for the operations below.
  Access AccessToRead(ArrayId array) const { return {batch(), BlocksOf(array)}; }
  Access AccessToWrite(ArrayId array) const;
  Access AccessToUpdate() const;

  // Adds factor * values to the sum. A sum left from an earlier attempt counts as zero, and so does
  // any sum that the push `replaces`. A first push in bfloat16 is kept as it is, which touches only
  // half of the sum's memory, until the chunk has once needed floats.
  void AddGradient(Arithmetic& on, const Blocks& blocks, uint64_t attempt, const Region& region,
                   DType dtype, const std::byte* values, float factor, bool replaces = false);
  // Makes the sum an array of floats, as Read needs it.
  void WidenSum(const Blocks& blocks);
  // Applies `edit` to the attempt's sum, if there is one. `edit` must outlive the work.
  void EditSum(Arithmetic& on, const Blocks& blocks, uint64_t attempt, const Hyperparameters& edit);
  // Makes a sum of attempt `from` count as one of `to`, where 0 is none.
  void MoveSum(uint64_t from, uint64_t to);
  // Keeps a buffer's value, unless a lower member sent one in this attempt.
  void StageBuffer(Arithmetic& on, const Blocks& blocks, uint64_t attempt, uint64_t member_id,
                   const std::byte* values);

  // Returns the member whose value of a buffer is staged, or 0 for a gradient sum.
  uint64_t staged_by();
  // Whether the last push has replaced the sum.
  bool is_replaced();
  // Makes what was written to kSum count as this attempt's sum, or as that member's staged value.
  void TagSum(uint64_t attempt, uint64_t staged_by);
  // Writes and tags, in one step, what the primary has forwarded to this backup.
  void TakeSum(Arithmetic& on, const Blocks& blocks, uint64_t attempt, uint64_t staged_by,
               const std::byte* values);

  // Measure is seldom needed, since a push of a whole chunk measures the sum as it adds.
  bool NeedsMeasuring(uint64_t attempt);
  void Measure(Arithmetic& on, const Blocks& blocks);
  // Returns the squares of the measured sum, or nothing if the attempt has no sum for this chunk.
  std::optional<Arithmetic::Squares> Squares(uint64_t attempt);

  // Probe needs AccessToUpdate too. `inputs` must outlive the work of Probe and of Update.
  void Probe(Arithmetic& on, const Blocks& blocks, const UpdateInputs& inputs);
  Arithmetic::Squares Probed();
  // Applies the rule to a trainable tensor. A buffer adopts the value that its source has staged.
  void Update(Arithmetic& on, const Blocks& blocks, const UpdateInputs& inputs);
  // Writes the weights that Update would give, or without `inputs` the present ones, to the chunk's
  // place in a copy of the weights' block. It works on the host.
  void Preview(const Blocks& blocks, const UpdateInputs* inputs, std::byte* block);

  // Returns the chunk's bytes in one of the blocks that it has, and puts such bytes back.
  std::span<const std::byte> Stored(const Blocks& blocks, ArrayId block) const;
  void Restore(const Blocks& blocks, ArrayId block, const std::byte* bytes);

  // The rest take and give values as they travel, whatever their encoding.
  // Copies a whole array out, and never sees a part of a TakeSum.
  void CopyTo(const Blocks& blocks, ArrayId array, std::byte* out);
  size_t SizeBytes(ArrayId array, const Region& region = std::nullopt) const;
  // The blocks may be copies. Only the host reads an encoded array.
  void Read(Arithmetic& on, const Blocks& blocks, ArrayId array, const Region& region,
            std::byte* out) const;
  void Write(const Blocks& blocks, ArrayId array, const Region& region, const std::byte* values);

  // Takes the values of a chunk of the same shape and dtype, and its slots if both have one rule.
  void Inherit(const Blocks& blocks, const Chunk& old, const Blocks& old_blocks);

 private:
  struct SumTag {
    uint64_t attempt = 0;  // Attempts start at 1.
    uint64_t staged_by = 0;
    bool is_measured = false;
    bool is_replaced = false;
    std::optional<float> kept_factor = std::nullopt;  // It is set while the sum is a kept push.
  };

  // Calls visit(index in the chunk, index in the region, count).
  template <typename Visit>
  void ForEachSpanOf(const Region& region, const Visit& visit) const;
  template <typename T = std::byte>
  T* At(const Blocks& blocks, ArrayId array) const {
    return reinterpret_cast<T*>(blocks[BlockOf(array)] + place_.offsets[BlockOf(array)]);
  }
  // Clears a sum that is left from an earlier attempt.
  kernels::UpdateArgs BeginUpdate(Arithmetic& on, const Blocks& blocks, const UpdateInputs& inputs)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool MayKeepPush() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return is_in_main_memory() && tensor().dtype() == DType::kBFloat16 && !has_needed_floats_;
  }
  void WidenKept(const Blocks& blocks) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  kernels::EncodedArray Encoded(const Blocks& blocks, ArrayId array) const;
  // Writes floats to a trainable tensor's slot, or to its master and so to its weights too.
  void WriteFloats(const Blocks& blocks, ArrayId array, size_t start, const float* values,
                   size_t count) const;
  // A master keeps its precision unless its weight changes.
  void WriteNarrowWeights(const Blocks& blocks, size_t start, const uint16_t* values,
                          size_t count) const;

  Place place_;
  std::atomic<Role> role_ = Role::kPrimary;
  absl::Mutex mutex_;
  SumTag tag_ ABSL_GUARDED_BY(mutex_);
  bool has_needed_floats_ ABSL_GUARDED_BY(mutex_) = false;
  Arithmetic::Squares squares_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod::server
