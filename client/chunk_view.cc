#include "client/chunk_view.h"

#include <algorithm>
#include <cstring>

#include "common/access.h"
#include "common/box_math.h"
#include "common/status.h"

namespace zerod::client {

void ChunkView::ForEachStretch(absl::FunctionRef<void(std::byte*, size_t, size_t)> visit) const {
  if (view_box == nullptr) return visit(data, 0, size_bytes);
  const size_t size = SizeBytes(dtype);
  ForEachSpan(*view_box, *region, [&](int64_t in_view, int64_t in_part, int64_t count) {
    visit(data + in_view * size, in_part * size, count * size);
  });
}

void ChunkView::CopyOut(std::byte* out) const {
  ForEachStretch([out](const std::byte* in_view, size_t offset, size_t bytes) {
    std::memcpy(out + offset, in_view, bytes);
  });
}

void ChunkView::CopyIn(const std::byte* in, bool likely_same) const {
  ForEachStretch([=](std::byte* in_view, size_t offset, size_t bytes) {
    if (!likely_same || std::memcmp(in_view, in + offset, bytes) != 0)
      std::memcpy(in_view, in + offset, bytes);
  });
}

absl::StatusOr<const TensorLayout*> CheckView(const Layout& layout, const ConstView& view) {
  ZEROD_ASSIGN_OR_RETURN(const TensorLayout* tensor, layout.Find(view.tensor));
  if (!IsValid(view.dtype)) return Invalid("a view of '", tensor->name(), "' has no dtype");
  if (view.box && !Contains(tensor->box(), *view.box)) {
    return Fail(absl::StatusCode::kOutOfRange, "the box ", ToString(*view.box), " is not within '",
                tensor->name(), "', which is ", ToString(tensor->box()));
  }
  int64_t elements = view.box ? Elements(*view.box) : tensor->elements();
  if (view.chunks) {
    const auto [first, count] = *view.chunks;
    if (view.box) return Invalid("a view of '", tensor->name(), "' has both a box and chunks");
    if (first < 0 || count < 1 || count > tensor->chunks() - first) {
      return Fail(absl::StatusCode::kOutOfRange, "'", tensor->name(), "' has ", tensor->chunks(),
                  " chunks, and not ", count, " from ", first, " on");
    }
    const int64_t last = first + count - 1;
    elements = tensor->ChunkStart(last) + tensor->ChunkElements(last) - tensor->ChunkStart(first);
  }
  const size_t bytes = elements * SizeBytes(view.dtype);
  if (bytes > 0 && view.bytes.data() == nullptr) {
    return Invalid("a view of '", tensor->name(), "' has no memory");
  }
  if (view.bytes.size() == bytes) return tensor;
  return Invalid("a view of '", tensor->name(), "' has ", view.bytes.size(),
                 " bytes, but should have ", bytes);
}

absl::Status CheckViews(const Layout& layout, std::span<const ConstView> views,
                        const std::string& slot) {
  for (const ConstView& view : views) {
    ZEROD_ASSIGN_OR_RETURN(const TensorLayout* tensor, CheckView(layout, view));
    ZEROD_RETURN_IF_ERROR(CheckAccess(*tensor, slot, view.dtype).status());
  }
  return absl::OkStatus();
}

std::vector<ConstView> AsConst(std::span<const View> views) {
  std::vector<ConstView> result;
  result.reserve(views.size());
  for (const View& view : views)
    result.push_back({view.tensor, view.dtype, view.bytes, view.box, view.chunks, view.on_device});
  return result;
}

bool AnyIsOnDevice(std::span<const ConstView> views) {
  return std::ranges::any_of(views, &ConstView::on_device);
}

void ForEachChunkView(const Layout& layout, const ConstView& view,
                      absl::FunctionRef<void(ChunkView)> visit) {
  const TensorLayout& tensor = layout.tensors()[view.tensor];
  const size_t size = SizeBytes(view.dtype);
  const auto [first, count] = view.chunks.value_or(ChunkRange{0, tensor.chunks()});
  for (int64_t chunk = first; chunk < first + count; ++chunk) {
    ChunkView part{.tensor = view.tensor,
                   .chunk = static_cast<uint32_t>(chunk),
                   .number = tensor.first_chunk() + chunk,
                   .dtype = view.dtype,
                   .size_bytes = tensor.ChunkElements(chunk) * size,
                   .data = const_cast<std::byte*>(view.bytes.data()),
                   .on_device = view.on_device,
                   .view = view.bytes.data()};
    if (view.box) {
      part.region = Intersect(*view.box, tensor.ChunkBox(chunk));
      if (!part.region) continue;
      part.view_box = &*view.box;
      const size_t chunk_bytes = std::exchange(part.size_bytes, Elements(*part.region) * size);
      part.whole_chunk = part.size_bytes == chunk_bytes;
    } else {
      part.data += (tensor.ChunkStart(chunk) - tensor.ChunkStart(first)) * size;
    }
    visit(std::move(part));
  }
}

std::vector<ChunkView> ChunkViewsToHash(const Layout& layout, std::span<const ConstView> views) {
  std::vector<ChunkView> parts;
  for (ConstView view : views) {
    // A box's values are taken for the start of the tensor's.
    view.box.reset();
    size_t rest_bytes = view.bytes.size();
    ForEachChunkView(layout, view, [&](ChunkView part) {
      part.size_bytes = std::min(part.size_bytes, rest_bytes);
      rest_bytes -= part.size_bytes;
      if (part.size_bytes > 0) parts.push_back(std::move(part));
    });
  }
  return parts;
}

}  // namespace zerod::client
