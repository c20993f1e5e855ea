// How a warp moves a strip, a span of N * 32 elements, between memory and N floats in each lane.
// For kernels only.
//
// Whole and Partial have the same methods, but deal the elements to the lanes differently: what one
// has loaded, only the same can store. Every lane of the warp must make each call.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <cstdint>

#include "kernels/elements.h"
#include "kernels/encodings.h"
#include "kernels/short.h"

namespace zerod::kernels::cuda {

inline constexpr uint32_t kLanes = 32;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

template <uint32_t N>
using Floats = std::array<float, N>;

__device__ inline uint32_t Lane() { return threadIdx.x % kLanes; }

template <typename Word = uint4, typename... T>
__device__ bool Aligned(const T*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % sizeof(Word) == 0;
}

// Two 16-bit elements in a word, the first in its low half. The bits are those of elements.h, but
// for a NaN's sign and payload.
__device__ inline float2 Unpack(BFloat16, uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

__device__ inline float2 Unpack(Float16, uint32_t pair) {
  return {__half2float(__ushort_as_half(pair & 0xFFFF)),
          __half2float(__ushort_as_half(pair >> 16))};
}

__device__ inline uint16_t Pack(BFloat16, float value) {
  return __nv_bfloat162_raw(__floats2bfloat162_rn(value, 0)).x;
}

__device__ inline uint16_t Pack(Float16, float value) {
  return __half2_raw(__floats2half2_rn(value, 0)).x;
}

// A full strip at a multiple of 16 bytes. Of each 128 elements a lane holds four in a row, so that
// every access is 16 bytes wide and the warp's together leave no gap.
template <uint32_t N>
struct Whole {
  static_assert(N % 8 == 0);

  // Where in the strip this lane's `i`-th element is.
  __device__ static uint32_t Index(uint32_t i) { return (i / 4 * kLanes + Lane()) * 4 + i % 4; }

  __device__ Floats<N> Load(const float* strip) const {
    Floats<N> values;
#pragma unroll
    for (uint32_t i = 0; i < N; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(strip + Index(i));
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
    return values;
  }

  __device__ void Store(const Floats<N>& values, float* strip) const {
#pragma unroll
    for (uint32_t i = 0; i < N; i += 4) {
      *reinterpret_cast<float4*>(strip + Index(i)) =
          make_float4(values[i], values[i + 1], values[i + 2], values[i + 3]);
    }
  }

  template <typename Half>
  __device__ Floats<N> Load(const Half* strip) const {
    // The compiler moves no load ahead of a shuffle.
    uint4 accessed[N / 8];
#pragma unroll
    for (uint32_t i = 0; i < N; i += 8) {
      accessed[i / 8] = *reinterpret_cast<const uint4*>(strip + EightIndex(i));
    }
    Floats<N> values;
#pragma unroll
    for (uint32_t i = 0; i < N; i += 8) {
      const uint4 eight = Trade(accessed[i / 8]);
      const uint32_t pairs[] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
      for (uint32_t p = 0; p < 4; ++p) {
        const float2 two = Unpack(Half{}, pairs[p]);
        values[i + 2 * p] = two.x, values[i + 2 * p + 1] = two.y;
      }
    }
    return values;
  }

 private:
  // Sixteen bytes of 16-bit elements belong to two neighbouring lanes. Of the elements from their
  // `i`-th on, the even lane accesses the first four of both, and the odd lane the next four.
  __device__ static uint32_t EightIndex(uint32_t i) { return Index(i + Lane() % 2 * 4) / 8 * 8; }

  // Turns what a lane accesses into what it holds.
  __device__ static uint4 Trade(uint4 mine) {
    const bool odd = Lane() % 2 != 0;
    const uint32_t first = __shfl_xor_sync(kAllLanes, odd ? mine.x : mine.z, 1);
    const uint32_t second = __shfl_xor_sync(kAllLanes, odd ? mine.y : mine.w, 1);
    return odd ? make_uint4(first, second, mine.z, mine.w)
               : make_uint4(mine.x, mine.y, first, second);
  }
};

// A strip with any alignment, an element at a time. Past `count`, it loads zeros and stores
// nothing.
template <uint32_t N>
struct Partial {
  template <typename T>
  __device__ Floats<N> Load(const T* strip) const {
    Floats<N> values;
#pragma unroll
    for (uint32_t i = 0; i < N; ++i) {
      const uint32_t index = i * kLanes + Lane();
      const T element = index < count ? strip[index] : T{};
      if constexpr (std::is_same_v<T, float>) {
        values[i] = element;
      } else {
        values[i] = Unpack(T{}, static_cast<uint32_t>(element)).x;
      }
    }
    return values;
  }

  __device__ void Store(const Floats<N>& values, float* strip) const {
#pragma unroll
    for (uint32_t i = 0; i < N; ++i) {
      if (const uint32_t index = i * kLanes + Lane(); index < count) strip[index] = values[i];
    }
  }

  uint32_t count;
};

// One row of an update's arrays, whose elements may have any width. It deals them as Whole does,
// and accesses four at once where it can. It is also the Share of encodings-inl.h.
struct Row : scalar::ElementAccess {
  static constexpr size_t kMostSize = kRowElements / kLanes;
  __host__ __device__ static constexpr uint32_t size() { return kMostSize; }
  template <typename T>
  using Part = std::array<T, kMostSize>;

  __device__ static uint32_t Index(uint32_t i) { return Whole<size()>::Index(i); }

  __device__ static bool Any(scalar::Shorts mask) { return __any_sync(kAllLanes, mask.value) != 0; }

  __device__ static int Largest(scalar::Shorts own) {
    int value = own.value;
#pragma unroll
    for (uint32_t distance = kLanes / 2; distance > 0; distance /= 2) {
      const int other = __shfl_xor_sync(kAllLanes, value, distance);
      value = other > value ? other : value;
    }
    return value;
  }

  // Returns the values with zeros past the array's end.
  __device__ Part<float> Clip(Part<float> values) const {
#pragma unroll
    for (uint32_t i = 0; i < size(); ++i) values[i] = Index(i) < rest ? values[i] : 0;
    return values;
  }

  // Past the array's end, it reads zeros and writes nothing.
  template <typename T>
  __device__ Part<T> Read(const T* row) const {
    Part<T> part;
    if (rest >= kRowElements && Aligned<Four<T>>(row)) {
#pragma unroll
      for (uint32_t i = 0; i < size(); i += 4) {
        const Four<T> four = *reinterpret_cast<const Four<T>*>(row + Index(i));
        part[i] = four.x, part[i + 1] = four.y, part[i + 2] = four.z, part[i + 3] = four.w;
      }
    } else {
#pragma unroll
      for (uint32_t i = 0; i < size(); ++i) part[i] = Index(i) < rest ? row[Index(i)] : T{};
    }
    return part;
  }

  template <typename T>
  __device__ void Write(const Part<T>& part, T* row) const {
    if (rest >= kRowElements && Aligned<Four<T>>(row)) {
#pragma unroll
      for (uint32_t i = 0; i < size(); i += 4) {
        *reinterpret_cast<Four<T>*>(row + Index(i)) = {part[i], part[i + 1], part[i + 2],
                                                       part[i + 3]};
      }
    } else {
#pragma unroll
      for (uint32_t i = 0; i < size(); ++i) {
        if (Index(i) < rest) row[Index(i)] = part[i];
      }
    }
  }

  uint32_t begin;  // its first element
  uint32_t rest;   // the array's elements from there on

 private:
  template <typename T>
  struct alignas(4 * sizeof(T)) Four {
    T x, y, z, w;
  };
};

}  // namespace zerod::kernels::cuda
