#include "common/access.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "common/protocol.h"
#include "common/status.h"

namespace zerod {

ArrayId EndOfArrays(const TensorLayout& tensor) {
  return kFirstSlot + static_cast<ArrayId>(tensor.slots().size());
}

std::optional<ArrayId> FindArray(const TensorLayout& tensor, const std::string& slot) {
  if (slot.empty()) return kWeights;
  if (slot == kMasterSlot) return kMaster;
  if (slot == kGradientSlot && tensor.trainable()) return kSum;
  const std::span<const Slot> slots = tensor.slots();
  const auto found = std::ranges::find(slots, slot, &Slot::name);
  if (found == slots.end()) return std::nullopt;
  return kFirstSlot + static_cast<ArrayId>(found - slots.begin());
}

std::string SlotName(const TensorLayout& tensor, ArrayId array) {
  return array == kMaster ? kMasterSlot : tensor.slots()[array - kFirstSlot].name;
}

DType ArrayDType(const TensorLayout& tensor, ArrayId array) {
  return array != kWeights && tensor.trainable() ? DType::kFloat32 : tensor.dtype();
}

kernels::Encoding ArrayEncoding(const TensorLayout& tensor, ArrayId array) {
  if (array < kMaster) return kernels::Encoding::kFloat32;
  return array == kMaster ? tensor.encodings().master : tensor.encodings().slots;
}

absl::Status CheckPush(const TensorLayout& tensor, DType dtype, bool boxed) {
  if (tensor.trainable()) {
    if (IsTrainable(dtype)) return absl::OkStatus();
    return Invalid("a gradient of '", tensor.name(), "' cannot be ", std::string(Name(dtype)));
  }
  if (tensor.kind() == v1::TENSOR_KIND_FROZEN) return Invalid("'", tensor.name(), "' is frozen");
  if (boxed) return Invalid("'", tensor.name(), "' is a buffer, which is pushed without a box");
  return CheckAccess(tensor, "", dtype).status();
}

absl::StatusOr<ArrayId> CheckAccess(const TensorLayout& tensor, const std::string& slot,
                                    DType dtype) {
  const std::optional<ArrayId> array = FindArray(tensor, slot);
  if (!array && !tensor.trainable()) {
    return Invalid("'", tensor.name(), "' is not trained, so it has no optimizer slots");
  }
  if (!array) {
    return Invalid("'", tensor.name(), "' has no slot '",
                   absl::CHexEscape(slot.substr(0, kMaxNameBytes)), "'; its rule is ",
                   tensor.rule().text);
  }
  const DType expected = ArrayDType(tensor, *array);
  if (dtype == expected || (IsFloat8(expected) && dtype == DType::kUInt8)) return *array;
  return Invalid("these values of '", tensor.name(), "' are ", std::string(Name(expected)),
                 ", not ", std::string(Name(dtype)));
}

absl::Status CheckWritable(const std::string& slot) {
  return slot == kGradientSlot ? Invalid("a gradient is pushed, not written") : absl::OkStatus();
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
