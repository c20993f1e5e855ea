#include "client/fingerprints.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <system_error>
#include <thread>

#include "client/cuda_device.h"
#include "client/route.h"
#include "common/gpu/await.h"
#include "common/hash.h"
#include "common/os/host.h"
#include "common/protocol.h"

namespace zerod::client {
namespace {

constexpr size_t kChunksPerGpuPass = size_t{1} << 14;
constexpr size_t kChunksPerStagedPass = 16;
// About a millisecond of work, so that starting the thread costs little beside it.
constexpr size_t kBytesPerThread = size_t{16} << 20;
constexpr int kMostThreads = 8;

// Hashes the chunk views that are in main memory. A step waits for this, and one core reads at a
// fraction of memory's rate.
void HashOnHost(std::span<const ChunkView> parts, std::span<uint64_t> hashes) {
  static const size_t most_threads = std::min(UsableCpus(), kMostThreads);
  size_t bytes = 0;
  for (const ChunkView& part : parts) bytes += part.on_device ? 0 : part.size_bytes;
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < parts.size(); i = next++) {
      if (!parts[i].on_device) hashes[i] = Hash(parts[i].data, parts[i].size_bytes);
    }
  };
  std::vector<std::jthread> helpers;
  while (helpers.size() + 1 < std::min(most_threads, bytes / kBytesPerThread)) {
    try {
      helpers.emplace_back(work);
    } catch (const std::system_error&) {
      break;  // those that did start do it all
    }
  }
  work();
}

}  // namespace

void Fingerprints::Note(const ChunkView& part, const std::byte* values) {
  hashes_[part.number] = Hash(values, part.size_bytes);
}

absl::Status Fingerprints::Record(std::span<const ChunkView> parts) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<uint64_t> hashes, HashAll(parts));
  for (size_t i = 0; i < parts.size(); ++i) hashes_[parts[i].number] = hashes[i];
  return absl::OkStatus();
}

absl::StatusOr<std::vector<uint32_t>> Fingerprints::Differing(std::span<const ChunkView> parts) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<uint64_t> hashes, HashAll(parts));
  std::vector<uint32_t> tensors;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (hashes_[parts[i].number] == hashes[i]) continue;
    if (tensors.empty() || tensors.back() != parts[i].tensor) tensors.push_back(parts[i].tensor);
  }
  return tensors;
}

absl::StatusOr<std::vector<uint64_t>> Fingerprints::HashAll(std::span<const ChunkView> parts) {
  std::vector<uint64_t> hashes(parts.size());
  HashOnHost(parts, hashes);
  for (size_t i = 0; i < parts.size();) {
    if (!parts[i].on_device) {
      ++i;
      continue;
    }
    const bool on_gpu = device_->cuda().has_value();
    const size_t most =
        std::min(parts.size() - i, on_gpu ? kChunksPerGpuPass : kChunksPerStagedPass);
    std::span<const ChunkView> pass = parts.subspan(i, most);
    pass = {pass.begin(), std::ranges::find(pass, false, &ChunkView::on_device)};
    absl::MutexLock lock(&mutex_);
    ZEROD_RETURN_IF_ERROR(
        DeviceFailed(on_gpu ? HashOnGpu(pass, &hashes[i]) : HashStaged(pass, &hashes[i])));
    i += pass.size();
  }
  return hashes;
}

absl::Status Fingerprints::HashOnGpu(std::span<const ChunkView> parts, uint64_t* hashes) {
  if (!stream_) {
    ZEROD_ASSIGN_OR_RETURN(gpu::Gpu* const gpu, FindGpu(*device_->cuda()));
    ZEROD_ASSIGN_OR_RETURN(gpu_hashes_, gpu->Allocate(kChunksPerGpuPass * sizeof(uint64_t)));
    ZEROD_ASSIGN_OR_RETURN(staging_, Mapping::Private(kChunksPerGpuPass * sizeof(uint64_t)));
    pinned_ = gpu->Pin(staging_.bytes()).value_or(nullptr);
    ZEROD_ASSIGN_OR_RETURN(stream_, gpu->NewStream());
  }
  std::vector<kernels::cuda::HashTask> tasks;
  tasks.reserve(parts.size());
  for (const ChunkView& part : parts) {
    tasks.push_back({part.data, reinterpret_cast<uint64_t*>(gpu_hashes_.get()) + tasks.size(), 0,
                     static_cast<uint32_t>(part.size_bytes)});
  }
  const size_t bytes = parts.size() * sizeof(uint64_t);
  absl::Status status = stream_->Zero(gpu_hashes_.get(), bytes);
  status.Update(stream_->Launch(tasks));
  status.Update(stream_->Copy(staging_.bytes().data(), gpu_hashes_.get(), bytes));
  status.Update(gpu::Await(*stream_));
  if (status.ok()) std::memcpy(hashes, staging_.bytes().data(), bytes);
  return status;
}

absl::Status Fingerprints::HashStaged(std::span<const ChunkView> parts, uint64_t* hashes) {
  if (staging_.bytes().empty()) {
    ZEROD_ASSIGN_OR_RETURN(staging_, Mapping::Private(kChunksPerStagedPass * kFrameBytes));
  }
  std::vector<Device::Copy> copies;
  copies.reserve(parts.size());
  for (const ChunkView& part : parts) {
    copies.push_back({&staging_.bytes()[copies.size() * kFrameBytes], part.data, part.size_bytes});
  }
  ZEROD_ASSIGN_OR_RETURN(const Device::Event end,
                         device_->StartCopies(Device::Direction::kToHost, copies));
  ZEROD_RETURN_IF_ERROR(gpu::Await(end));
  for (const Device::Copy& copy : copies) *hashes++ = Hash(copy.to, copy.bytes);
  return absl::OkStatus();
}

}  // namespace zerod::client
