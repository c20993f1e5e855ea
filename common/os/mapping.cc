#include "common/os/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

namespace zerod {

constexpr absl::StatusCode kExhausted = absl::StatusCode::kResourceExhausted;

namespace {

void AdviseWholePages(std::span<std::byte> bytes, int advice) {
  const size_t page = sysconf(_SC_PAGESIZE);
  const size_t skipped = -reinterpret_cast<uintptr_t>(bytes.data()) % page;
  if (bytes.size() <= skipped) return;
  madvise(bytes.data() + skipped, (bytes.size() - skipped) / page * page, advice);
}

}  // namespace

absl::StatusOr<Mapping> Mapping::Map(int fd, int flags, size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, fd, 0);
  if (start == MAP_FAILED) return Errno("cannot map memory", kExhausted);
  madvise(start, bytes, MADV_DONTFORK);
  if (fd < 0) madvise(start, bytes, MADV_HUGEPAGE);
  Mapping mapping;
  mapping.bytes_ = {static_cast<std::byte*>(start), bytes};
  return mapping;
}

absl::StatusOr<Mapping> Mapping::Private(size_t bytes) {
  return Map(-1, MAP_PRIVATE | MAP_ANONYMOUS, bytes);
}

absl::StatusOr<Mapping> Mapping::Sparse(size_t bytes) {
  return Map(-1, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, bytes);
}

absl::StatusOr<Mapping> Mapping::Shared(const Descriptor& memory, size_t bytes) {
  struct stat info {};
  const int seals = fcntl(memory.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(memory.get(), &info) != 0 ||
      static_cast<size_t>(info.st_size) < bytes) {
    return Invalid("the shared memory is too small or not sealed");
  }
  return Map(memory.get(), MAP_SHARED, bytes);
}

Mapping::~Mapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

absl::StatusOr<Descriptor> CreateSharedMemory(size_t bytes) {
  Descriptor memory(memfd_create("zerod-lane", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!memory.valid() || ftruncate(memory.get(), static_cast<off_t>(bytes)) != 0 ||
      fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return Errno("cannot create shared memory", kExhausted);
  }
  return memory;
}

void ReturnPages(std::span<std::byte> bytes) { AdviseWholePages(bytes, MADV_DONTNEED); }

void UseSmallPages(std::span<std::byte> bytes) { AdviseWholePages(bytes, MADV_NOHUGEPAGE); }

void Prefault(std::span<std::byte> bytes) {
  constexpr size_t kSmallestPageBytes = 4096;
  for (size_t i = 0; i < bytes.size(); i += kSmallestPageBytes) {
    *static_cast<volatile std::byte*>(&bytes[i]) = std::byte{0};
  }
}

}  // namespace zerod
