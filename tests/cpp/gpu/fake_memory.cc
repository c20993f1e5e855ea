#include "tests/cpp/gpu/fake_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <new>
#include <utility>

namespace zerod::test::fake {
namespace {

// An odd multiple of 256, since the seam promises no more alignment than that.
constexpr size_t kMarginBytes = 4096 + 256;

Pages MapPages(size_t bytes, int protection) {
  void* start =
      mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<std::byte*>(start), [bytes](std::byte* pages) { munmap(pages, bytes); }};
}

uintptr_t Number(const void* address) { return reinterpret_cast<uintptr_t>(address); }

// How far the accesses of each mode have reached, in a sweep by rising start.
class Reach {
 public:
  void Add(const Access& access) {
    ends_[access.mode] = std::max(ends_[access.mode], Number(access.start) + access.bytes);
  }

  bool ConflictsWith(const Access& access) const {
    for (const auto mode : {Access::kRead, Access::kWrite, Access::kAtomicAdd}) {
      const bool commute = mode == access.mode && mode != Access::kWrite;
      if (!commute && ends_[mode] > Number(access.start)) return true;
    }
    return false;
  }

 private:
  std::array<uintptr_t, 3> ends_{};
};

}  // namespace

Allocation::Allocation(size_t bytes)
    : bytes_(bytes),
      pages_(MapPages(bytes + kBlockBytes, PROT_READ | PROT_WRITE)),
      owed_fills_(bytes / kBlockBytes + 1, kGarbage) {}

void Allocation::Touch(const std::byte* start, size_t bytes) {
  const size_t offset = start - data();
  for (size_t block = offset / kBlockBytes; block * kBlockBytes < offset + bytes; ++block) {
    if (const auto value = std::exchange(owed_fills_[block], std::nullopt)) {
      std::memset(data() + block * kBlockBytes, static_cast<int>(*value), kBlockBytes);
    }
  }
}

void Allocation::Fill(std::byte* start, size_t bytes, std::byte value) {
  while (bytes > 0) {
    const size_t offset = start - data();
    const size_t part = std::min(bytes, kBlockBytes - offset % kBlockBytes);
    if (part == kBlockBytes) {
      owed_fills_[offset / kBlockBytes] = value;
    } else {
      Touch(start, part);
      std::memset(start, static_cast<int>(value), part);
    }
    start += part;
    bytes -= part;
  }
}

Mapping& AddressSpace::Map(const Context& context, std::shared_ptr<Allocation> allocation,
                           const Mapping* imported_from) {
  const size_t address_bytes = allocation->size() + 2 * kMarginBytes;
  Pages addresses = MapPages(address_bytes, PROT_NONE);
  std::byte* const first = addresses.get();
  return mappings_[first] = {.context = &context,
                             .start = first + kMarginBytes,
                             .allocation = std::move(allocation),
                             .imported_from = imported_from,
                             .addresses = std::move(addresses),
                             .address_bytes = address_bytes};
}

const Mapping* AddressSpace::Find(const void* address) const {
  const auto after = mappings_.upper_bound(address);
  if (after == mappings_.begin()) return nullptr;
  const auto& [first, mapping] = *std::prev(after);
  return Number(address) - Number(first) < mapping.address_bytes ? &mapping : nullptr;
}

std::vector<const Mapping*> AddressSpace::OpenImportsOf(const Mapping& exported) const {
  std::vector<const Mapping*> imports;
  for (const auto& [first, mapping] : mappings_) {
    if (mapping.imported_from == &exported && mapping.allocation) imports.push_back(&mapping);
  }
  return imports;
}

bool Access::Overlaps(std::span<const std::byte> range) const {
  return Number(start) < Number(range.data()) + range.size() &&
         Number(range.data()) < Number(start) + bytes;
}

void SortByStart(std::vector<Access>& accesses) {
  std::sort(accesses.begin(), accesses.end(),
            [](const Access& a, const Access& b) { return Number(a.start) < Number(b.start); });
}

bool Conflict(std::span<const Access> sorted) {
  Reach reach;
  for (const Access& access : sorted) {
    if (reach.ConflictsWith(access)) return true;
    reach.Add(access);
  }
  return false;
}

bool Conflict(std::span<const Access> sorted, std::span<const Access> other_sorted) {
  Reach reach;
  Reach other_reach;
  size_t i = 0;
  size_t j = 0;
  while (i < sorted.size() || j < other_sorted.size()) {
    if (j == other_sorted.size() ||
        (i < sorted.size() && Number(sorted[i].start) < Number(other_sorted[j].start))) {
      if (other_reach.ConflictsWith(sorted[i])) return true;
      reach.Add(sorted[i++]);
    } else {
      if (reach.ConflictsWith(other_sorted[j])) return true;
      other_reach.Add(other_sorted[j++]);
    }
  }
  return false;
}

}  // namespace zerod::test::fake
