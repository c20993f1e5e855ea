// What the tests on a real GPU share.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "common/gpu/runtime.h"
#include "common/status.h"
#include "kernels/elements.h"
#include "kernels/reference.h"

namespace zerod::kernels::cuda {

inline testing::AssertionResult Ok(const absl::Status& status) {
  return status.ok() ? testing::AssertionSuccess() : testing::AssertionFailure() << status;
}

inline absl::Status Finish(gpu::Stream& stream) {
  ZEROD_ASSIGN_OR_RETURN(const gpu::Event event, stream.Record());
  for (;; std::this_thread::yield()) {
    ZEROD_ASSIGN_OR_RETURN(const bool ended, event());
    if (ended) return absl::OkStatus();
  }
}

// Skips where there is no GPU, unless ZEROD_REQUIRE_GPU is set.
class GpuTest : public testing::Test {
 protected:
  void SetUp() override {
    const auto gpus = gpu::CudaRuntime().Gpus();
    if (!gpus.ok() && std::getenv("ZEROD_REQUIRE_GPU") == nullptr) GTEST_SKIP() << gpus.status();
    ASSERT_TRUE(Ok(gpus.status()));
    gpu_ = gpus->back();
    auto stream = gpu_->NewStream();
    ASSERT_TRUE(Ok(stream.status()));
    stream_ = *std::move(stream);
  }

  gpu::Gpu* gpu_ = nullptr;
  std::unique_ptr<gpu::Stream> stream_;
};

// Arrays between guard bytes, laid out alike on a GPU and on the host. A test adds arrays, uploads
// them, runs a kernel on the one side and the reference on the other, and compares all the bytes.
class Arena {
 public:
  struct Array {
    template <typename T>
    T* OnHost() const {
      return reinterpret_cast<T*>(host);
    }
    template <typename T>
    T* OnGpu() const {
      return reinterpret_cast<T*>(gpu);
    }

    std::byte* host = nullptr;
    std::byte* gpu = nullptr;
    DType dtype = DType::kUInt8;
    size_t count = 0;
  };

  Arena(gpu::Gpu& gpu, gpu::Stream& stream)
      : stream_(stream), gpu_(gpu.Allocate(kCapacityBytes).value()) {
    host_.reserve(kCapacityBytes);
  }

  // Starts `offset` elements past a multiple of 16 bytes. Without `values` it holds guard bytes.
  Array Add(DType dtype, size_t count, size_t offset, const void* values = nullptr) {
    const size_t begin = (host_.size() + kGuardBytes) / 16 * 16 + offset * SizeBytes(dtype);
    const size_t bytes = count * SizeBytes(dtype);
    if (begin + bytes + kGuardBytes > kCapacityBytes) throw std::length_error("the arena is full");
    host_.resize(begin + bytes + kGuardBytes, kGuards[arrays_.size() % kGuards.size()]);
    if (values != nullptr && bytes > 0) std::memcpy(&host_[begin], values, bytes);
    return arrays_.emplace_back(Array{&host_[begin], gpu_.get() + begin, dtype, count});
  }

  Array AddNarrowed(DType dtype, std::span<const float> values, size_t offset) {
    const Array array = Add(dtype, values.size(), offset);
    reference::Narrow(values.data(), dtype, array.host, values.size());
    return array;
  }

  absl::Status Upload() {
    ZEROD_RETURN_IF_ERROR(stream_.Copy(gpu_.get(), host_.data(), host_.size()));
    return Finish(stream_);
  }

  absl::Status Download() {
    result_.resize(host_.size());
    ZEROD_RETURN_IF_ERROR(stream_.Copy(result_.data(), gpu_.get(), result_.size()));
    return Finish(stream_);
  }

  // What Download found.
  template <typename T>
  const T* Result(const Array& array) const {
    return reinterpret_cast<const T*>(result_.data() + (array.host - host_.data()));
  }

  // Whether Download found the host's bytes, NaN equalling NaN.
  testing::AssertionResult Matches() {
    for (const Array& array : arrays_) {
      if (!IsTrainable(array.dtype)) continue;
      VisitElement(array.dtype, [&]<typename T>(T) {
        T* expected = array.OnHost<T>();
        const T* got = Result<T>(array);
        for (size_t i = 0; i < array.count; ++i) {
          if (std::isnan(ToFloat(expected[i])) && std::isnan(ToFloat(got[i]))) expected[i] = got[i];
        }
      });
    }
    const auto [expected, got] = std::mismatch(host_.begin(), host_.end(), result_.begin());
    if (expected == host_.end()) return testing::AssertionSuccess();
    const std::byte* at = &*expected;
    size_t index = 0;
    while (index + 1 < arrays_.size() && arrays_[index + 1].host - kGuardBytes / 2 <= at) ++index;
    const Array& array = arrays_[index];
    return testing::AssertionFailure()
           << "byte " << at - array.host << " of array " << index << " (" << array.count << " of "
           << Name(array.dtype) << ", " << (array.host - host_.data()) % 16
           << " bytes off alignment) is " << static_cast<int>(*got) << ", not "
           << static_cast<int>(*expected);
  }

 private:
  static constexpr size_t kCapacityBytes = size_t{64} << 20;
  static constexpr size_t kGuardBytes = 64;
  // Ordinary numbers in every type. Neighbours' differ, or a copy could overrun unseen.
  static constexpr std::array kGuards{std::byte{0x3C}, std::byte{0x3D}, std::byte{0x3E}};

  gpu::Stream& stream_;
  gpu::Memory gpu_;
  std::vector<std::byte> host_;  // never moves
  std::vector<std::byte> result_;
  std::vector<Array> arrays_;
};

}  // namespace zerod::kernels::cuda
