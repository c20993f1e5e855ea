// The fake machine's memory. Not thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace zerod::test::fake {

struct Context;

inline constexpr std::byte kGarbage{0xFF};

using Pages = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// The hidden bytes of device memory. They start as garbage, and cost nothing until touched.
class Allocation {
 public:
  explicit Allocation(size_t bytes);

  std::byte* data() const { return pages_.get(); }
  size_t size() const { return bytes_; }

  // Must precede each use of a part of data().
  void Touch(const std::byte* start, size_t bytes);
  void Fill(std::byte* start, size_t bytes, std::byte value);

 private:
  static constexpr size_t kBlockBytes = size_t{1} << 16;

  const size_t bytes_;
  const Pages pages_;
  std::vector<std::optional<std::byte>> owed_fills_;  // for each block
};

// An allocation as one context addresses it.
struct Mapping {
  const Context* context;
  std::byte* start;
  std::shared_ptr<Allocation> allocation;  // null once freed or closed
  const Mapping* imported_from;
  Pages addresses;  // inaccessible, and wider than the allocation on both sides
  size_t address_bytes;
};

// Addresses are never used twice, so that a stale pointer is always known as one.
class AddressSpace {
 public:
  Mapping& Map(const Context& context, std::shared_ptr<Allocation> allocation,
               const Mapping* imported_from = nullptr);
  // The mapping that `address` is in or just beside. Null for host memory.
  const Mapping* Find(const void* address) const;
  std::vector<const Mapping*> OpenImportsOf(const Mapping& exported) const;

 private:
  std::map<const void*, Mapping> mappings_;
};

// Bytes that some work uses, at their real address, which all imports of an allocation share.
struct Access {
  enum Mode { kRead, kWrite, kAtomicAdd };

  std::byte* start;
  size_t bytes;
  Mode mode;
  const Mapping* mapping;  // null for host memory

  bool Overlaps(std::span<const std::byte> range) const;
};

void SortByStart(std::vector<Access>& accesses);
// Whether the order of two accesses would matter: within one sorted list, or one from each.
bool Conflict(std::span<const Access> sorted);
bool Conflict(std::span<const Access> sorted, std::span<const Access> other_sorted);

}  // namespace zerod::test::fake
