#include "common/access.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "common/protocol.h"
#include "common/status.h"

namespace zerod {

ArrayId EndOfArrays(const Layout& layout, const TensorLayout& tensor) {
  return kFirstSlot + (tensor.trainable() ? layout.rule().slots_size() : 0);
}

absl::StatusOr<ArrayId> FindArray(const Layout& layout, const std::string& slot) {
  if (slot.empty()) return kWeights;
  if (slot == "master") return kMaster;
  const auto& slots = layout.rule().slots();
  const auto found = std::find(slots.begin(), slots.end(), slot);
  if (found != slots.end()) return kFirstSlot + static_cast<ArrayId>(found - slots.begin());
  return Invalid("the job has no slot '", absl::CHexEscape(slot.substr(0, kMaxNameBytes)), "'");
}

DType ArrayDType(const TensorLayout& tensor, ArrayId array) {
  return array != kWeights && tensor.trainable() ? DType::kFloat32 : tensor.dtype();
}

absl::Status CheckPush(const TensorLayout& tensor, DType dtype, bool boxed) {
  if (tensor.trainable()) {
    if (IsTrainable(dtype)) return absl::OkStatus();
    return Invalid("a gradient of '", tensor.name(), "' cannot be ", std::string(Name(dtype)));
  }
  if (tensor.kind() == v1::TENSOR_KIND_FROZEN) return Invalid("'", tensor.name(), "' is frozen");
  if (boxed) return Invalid("'", tensor.name(), "' is a buffer, which is pushed without a box");
  return CheckAccess(tensor, kWeights, dtype);
}

absl::Status CheckAccess(const TensorLayout& tensor, ArrayId array, DType dtype) {
  if (array >= kFirstSlot && !tensor.trainable()) {
    return Invalid("'", tensor.name(), "' is not trained, so it has no optimizer slots");
  }
  const DType expected = ArrayDType(tensor, array);
  if (dtype == expected) return absl::OkStatus();
  return Invalid("these values of '", tensor.name(), "' are ", std::string(Name(expected)),
                 ", not ", std::string(Name(dtype)));
}

absl::StatusOr<float> PushFactor(double weight, double scale) {
  if (!(weight >= kMinWeight && weight <= kMaxWeight)) {
    return Invalid("a micro-batch's weight must be between ", kMinWeight, " and ", kMaxWeight,
                   ", not ", weight);
  }
  const double factor = weight / scale;
  if (factor >= 0x1p-126 && factor < 0x1p127) return static_cast<float>(factor);
  return Invalid("a push cannot have the scale ", scale);
}

}  // namespace zerod
