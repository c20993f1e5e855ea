// What may be pushed, fetched and written. A client checks before it sends, and a shard again.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "common/layout.h"

namespace zerod {

// Names one of a tensor's arrays: its gradient sum, its weights, its master, or a slot. The slots
// follow kFirstSlot in the order in which the tensor's rule lists them.
using ArrayId = int;
inline constexpr ArrayId kSum = 0;
inline constexpr ArrayId kWeights = 1;
inline constexpr ArrayId kMaster = 2;
inline constexpr ArrayId kFirstSlot = 3;
inline constexpr int kMaxArrays = kFirstSlot + kMaxSlots;

inline constexpr char kMasterSlot[] = "master";
// A fetch of this name reads a trainable tensor's sum.
inline constexpr char kGradientSlot[] = "gradient";

// Returns the id after that of the tensor's last array. Only a trainable tensor has slots.
ArrayId EndOfArrays(const TensorLayout& tensor);

// Returns the array that a request's `slot` field names. The empty name means the weights.
std::optional<ArrayId> FindArray(const TensorLayout& tensor, const std::string& slot);
// Returns the name of the master or of a slot.
std::string SlotName(const TensorLayout& tensor, ArrayId array);

// Returns the type in which the array's values travel and are saved.
DType ArrayDType(const TensorLayout& tensor, ArrayId array);
// Returns how a daemon stores them. kFloat32 stands for any array that it stores as it travels.
kernels::Encoding ArrayEncoding(const TensorLayout& tensor, ArrayId array);

absl::Status CheckPush(const TensorLayout& tensor, DType dtype, bool boxed);

// Returns the array that `slot` names, if it has that `dtype`.
absl::StatusOr<ArrayId> CheckAccess(const TensorLayout& tensor, const std::string& slot,
                                    DType dtype);

absl::Status CheckWritable(const std::string& slot);

// Returns the factor by which a push's values are multiplied.
absl::StatusOr<float> PushFactor(double weight, double scale);

}  // namespace zerod
