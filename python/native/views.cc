#include "python/native/views.h"

#include "common/status.h"
#include "python/native/errors.h"

namespace zerod::python {
namespace {

DType DTypeOf(const Array& array) {
  using Code = nanobind::dlpack::dtype_code;
  const std::string bits = std::to_string(array.dtype().bits);
  switch (static_cast<Code>(array.dtype().code)) {
    case Code::Int:
      return DTypeNamed("int" + bits);
    case Code::UInt:
      return DTypeNamed("uint" + bits);
    case Code::Float:
      return DTypeNamed("float" + bits);
    case Code::Bfloat:
      return DTypeNamed("bfloat" + bits);
    case Code::Complex:
      return DTypeNamed("complex" + bits);
    case Code::Bool:
      return DType::kBool;
    default:
      return static_cast<DType>(0);  // not IsValid
  }
}

template <typename Byte>
std::vector<BasicView<Byte>> ViewsOf(const Arrays& arrays, const std::optional<Place>& device) {
  std::vector<BasicView<Byte>> views;
  views.reserve(arrays.size());
  for (const auto& [target, array] : arrays) {
    BasicView<Byte>& view = views.emplace_back();
    view.dtype = DTypeOf(array);
    view.bytes = {static_cast<Byte*>(array.data()), array.nbytes()};
    view.on_device = Place(array.device_type(), array.device_id()) == device;
    if (!view.on_device && array.device_type() != nanobind::device::cpu::value) {
      Raise(Invalid("a tensor is neither in main memory nor on the engine's device"));
    }
    if (target.index() == 0) {
      view.tensor = std::get<0>(target);
    } else if (target.index() == 2) {
      Box& box = view.box.emplace();
      std::tie(view.tensor, box.offset, box.extent) = std::get<2>(target);
    } else {
      ChunkRange& chunks = view.chunks.emplace();
      std::tie(view.tensor, chunks.first, chunks.count) = std::get<1>(target);
    }
  }
  return views;
}

}  // namespace

std::vector<View> Views(const Arrays& arrays, const std::optional<Place>& device) {
  return ViewsOf<std::byte>(arrays, device);
}

std::vector<ConstView> ConstViews(const Arrays& arrays, const std::optional<Place>& device) {
  return ViewsOf<const std::byte>(arrays, device);
}

}  // namespace zerod::python
