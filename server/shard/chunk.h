// What can be done to one chunk. Every argument has been checked by the caller, who holds the
// blocks that the chunk's arrays are in. Where there is an Arithmetic, it says in whose memory they
// and the values are; otherwise they are in the host's.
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

// Part of a chunk: a box in the tensor's coordinates, or else all of it.
using Region = std::optional<Box>;

// Pushes may come from many threads. All else relies on the Gate to keep changes apart.
class Chunk {
 public:
  using Role = ChunkOwners::Role;

  struct Place {
    const TensorLayout* tensor = nullptr;
    uint32_t tensor_id = 0;
    uint32_t index = 0;
    uint32_t batch = 0;
    uint32_t index_on_gpu = 0;
    PlaneSet planes;
    PlaneBytes offsets{};  // in the batch's blocks
  };

  void Bind(const Place& place);

  const TensorLayout& tensor() const { return *place_.tensor; }
  uint32_t tensor_id() const { return place_.tensor_id; }
  uint32_t index() const { return place_.index; }
  int64_t number() const { return tensor().first_chunk() + index(); }  // job-wide
  size_t batch() const { return place_.batch; }
  size_t elements() const { return tensor().ChunkElements(index()); }

  Role role() const { return role_; }
  bool is_primary() const { return role_ == Role::kPrimary; }
  void set_role(Role role) { role_ = role; }

  // What each of the operations below needs.
  PlaneSet PlanesToRead(ArrayId array) const { return Only(PlaneOf(tensor(), array)); }
  PlaneSet PlanesToWrite(ArrayId array) const;
  Access AccessToUpdate() const;

  // sum += factor * values. A sum left from an earlier attempt counts as zero.
  void AddGradient(Arithmetic& on, const Blocks& blocks, uint64_t attempt, const Region& region,
                   DType dtype, const std::byte* values, float factor);
  // Keeps a buffer's value, unless a lower member sent one in this attempt.
  void StageBuffer(Arithmetic& on, const Blocks& blocks, uint64_t attempt, uint64_t member_id,
                   const std::byte* values);

  // A primary's sum or staged value goes to its backups. It has the size of the master.
  void ReadSum(const Blocks& blocks, std::byte* out);
  uint64_t staged_by();  // 0 for a sum
  void TakeSum(Arithmetic& on, const Blocks& blocks, uint64_t attempt, uint64_t staged_by,
               const std::byte* values);

  // Whether Measure is due. It seldom is, since a whole push measures as it adds.
  bool NeedsMeasuring(uint64_t attempt);
  void Measure(Arithmetic& on, const Blocks& blocks);
  // Of the gradient sum, once it is measured; nothing if the attempt pushed nothing.
  std::optional<Arithmetic::Squares> Squares(uint64_t attempt);

  // It reads what Update does. `inputs` must stay until the work of either is done.
  void Probe(Arithmetic& on, const Blocks& blocks, const UpdateInputs& inputs);
  Arithmetic::Squares Probed();
  void Update(Arithmetic& on, const Blocks& blocks, const UpdateInputs& inputs);
  // Adopts the staged value if it is that member's.
  void CommitBuffer(Arithmetic& on, const Blocks& blocks, uint64_t attempt, uint64_t member_id);

  std::span<const std::byte> Values(const Blocks& blocks, ArrayId array) const;
  size_t SizeBytes(ArrayId array, const Region& region = std::nullopt) const;
  // `block` is that of the array's plane, or a copy of it.
  void Read(Arithmetic& on, const std::byte* block, ArrayId array, const Region& region,
            std::byte* out) const;
  void Write(const Blocks& blocks, ArrayId array, const Region& region, const std::byte* values);

  // Takes the values of a chunk of the same shape and dtype, and its slots if both have them.
  void Inherit(const Blocks& blocks, const Chunk& old, const Blocks& old_blocks);

 private:
  // Calls visit(index in the chunk, index in the region, count).
  template <typename Visit>
  void ForEachRunOf(const Region& region, const Visit& visit) const;
  template <typename T = std::byte>
  T* At(const Blocks& blocks, int plane) const {
    return reinterpret_cast<T*>(blocks[plane] + place_.offsets[plane]);
  }
  // Clears a sum that is left from an earlier attempt.
  kernels::UpdateArgs BeginUpdate(Arithmetic& on, const Blocks& blocks, const UpdateInputs& inputs)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WriteNarrowWeights(const Blocks& blocks, size_t start, const std::byte* values,
                          size_t count) const;

  Place place_;
  std::atomic<Role> role_ = Role::kPrimary;
  absl::Mutex mutex_;
  uint64_t attempt_ ABSL_GUARDED_BY(mutex_) = 0;  // that the sum belongs to; attempts start at 1
  uint64_t staged_by_ ABSL_GUARDED_BY(mutex_) = 0;
  bool measured_ ABSL_GUARDED_BY(mutex_) = false;
  Arithmetic::Squares squares_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod::server
