// What may be pushed, fetched and written. A client checks before it sends, and a shard again.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/layout.h"

namespace zerod {

// Which of a tensor's arrays: the weights, the master, or the rule's slot of that index.
using ArrayId = int;
inline constexpr ArrayId kWeights = -2;
inline constexpr ArrayId kMaster = -1;

// The empty name means the weights.
absl::StatusOr<ArrayId> FindArray(const Layout& layout, const std::string& slot);

DType ArrayDType(const TensorLayout& tensor, ArrayId array);

absl::Status CheckPush(const TensorLayout& tensor, DType dtype, bool boxed);

// For fetches and writes.
absl::Status CheckAccess(const TensorLayout& tensor, ArrayId array, DType dtype);

// What a push's values are multiplied by.
absl::StatusOr<float> PushFactor(double weight, double scale);

}  // namespace zerod
