// How the host works on encoded arrays: it decodes a row into floats that stay in the nearest
// cache, works on those, and encodes them. The rules' loops thus know only floats.
#pragma once

#include <array>
#include <cstddef>

#include "kernels/encodings.h"
#include "kernels/kernels.h"

namespace zerod::kernels {

// One instruction set's functions. `begin` is the first element of a row.
struct RowCodec {
  void (*decode)(const EncodedArray& array, size_t begin, float* values);
  void (*encode)(const EncodedArray& array, size_t begin, const float* values, Noise noise);
  // Writes the sums that a kept gradient stands for.
  void (*scale)(const void* gradient, float factor, float* sum, size_t count);
};

// These are Decode and Encode of kernels.h.
void DecodeSpan(const RowCodec& codec, const EncodedArray& array, size_t begin, size_t count,
                float* out);
void EncodeSpan(const RowCodec& codec, const EncodedArray& array, size_t begin, size_t count,
                const float* values);

// Consecutive elements of an update, with the sum, the master and the slots as floats.
struct FloatSpan {
  const float* sum = nullptr;
  float* master = nullptr;
  std::array<float*, kMaxSlots> slots{};
  DType model_dtype = DType::kFloat32;  // It is kFloat32 unless `model` is to be written.
  void* model = nullptr;
  size_t count = 0;

  // The stored arrays, some rows after this span's start, for prefetching as many elements. They
  // are the sum, the master, the other part of a remainder, and the slots.
  struct Ahead {
    const std::byte* start = nullptr;
    size_t width_bytes = 0;
  };
  static constexpr size_t kArraysBesideSlots = 3;
  std::array<Ahead, kArraysBesideSlots + kMaxSlots> ahead{};
};

// Goes through an update's elements a row at a time, or in two spans if they are stored as floats.
class Rows {
 public:
  // The update uses so many `slots`.
  Rows(const RowCodec& codec, const UpdateArgs& args, size_t slots);

  // Decodes the next span. It returns null at the end.
  const FloatSpan* Next();
  // Stores the masters and slots of that span.
  void Encode();

 private:
  float* Decode(const EncodedArray& array, float* buffer) const;
  EncodedArray Slot(size_t slot) const;
  void LookAhead();

  const RowCodec codec_;
  const UpdateArgs& args_;
  const size_t slots_;
  const EncodedArray master_;
  size_t begin_ = 0;
  FloatSpan span_;
  alignas(64) float sums_[kRowElements];
  alignas(64) float masters_[kRowElements];
  alignas(64) float slot_values_[kMaxSlots][kRowElements];
};

}  // namespace zerod::kernels
