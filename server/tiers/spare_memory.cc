#include "server/tiers/spare_memory.h"

#include <cstring>

#include "common/os/host.h"
#include "common/os/mapping.h"
#include "common/protocol.h"

namespace zerod::server {

struct SpareMemory::Slab {
  MemoryBudget::Reservation reservation;
  Mapping memory;
  size_t used_bytes = 0;
};

std::shared_ptr<const std::byte> SpareMemory::Copy(std::span<const std::byte> values) {
  // This is never written, so it takes no memory. A job's slots are zeros until its first step.
  alignas(kPieceAlignmentBytes) static std::byte zeros[kFrameBytes];
  if (std::memcmp(values.data(), zeros, values.size()) == 0) {
    return {zeros, [](const std::byte*) {}};
  }
  const size_t bytes = AlignUp(values.size(), kPieceAlignmentBytes);
  std::shared_ptr<std::byte> copy = Allocate(bytes);
  if (!copy) {
    budget_.ShedDisposables();
    copy = Allocate(bytes);
  }
  if (copy) std::memcpy(copy.get(), values.data(), values.size());
  return copy;
}

std::shared_ptr<std::byte> SpareMemory::Allocate(size_t bytes) {
  constexpr size_t kSlabBytes = size_t{8} << 20;  // enough for huge pages
  absl::MutexLock lock(&mutex_);
  std::shared_ptr<Slab> slab = open_.lock();
  if (!slab || slab->used_bytes + bytes > slab->memory.bytes().size()) {
    slab = std::make_shared<Slab>();
    // A private daemon's budget is memory that its trainers use too.
    if (!budget_.Grow(slab->reservation, kSlabBytes) || !HasMemoryToSpare()) return nullptr;
    absl::StatusOr<Mapping> memory = Mapping::Private(kSlabBytes);
    if (!memory.ok()) return nullptr;
    slab->memory = *std::move(memory);
    open_ = slab;
  }
  std::byte* const start = &slab->memory.bytes()[slab->used_bytes];
  slab->used_bytes += bytes;
  return {slab, start};
}

}  // namespace zerod::server
