// Cuts a view along the chunks, into the chunk views that are sent and fetched.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/layout.h"
#include "zerod/job.h"

namespace zerod::client {

// What a view has of one chunk. It refers to the view.
struct ChunkView {
  // Calls visit(address in the view, offset in the chunk view, bytes).
  void ForEachStretch(absl::FunctionRef<void(std::byte*, size_t, size_t)> visit) const;
  // In main memory: gather the values from the view into `out`, or scatter them from `in`.
  void CopyOut(std::byte* out) const;
  // With `likely_same`, memory that already holds them is not written: it may be a mapped file.
  void CopyIn(const std::byte* in, bool likely_same) const;

  uint32_t tensor = 0;
  uint32_t chunk = 0;
  int64_t number = 0;  // job-wide
  DType dtype = DType::kFloat32;
  size_t size_bytes = 0;
  std::byte* data = nullptr;  // where the chunk view starts; with `view_box`, where the view does
  const Box* view_box = nullptr;  // null if the view is whole chunks
  std::optional<Box> region;      // set with `view_box`
  bool whole_chunk = true;
  bool on_device = false;
  const std::byte* view = nullptr;  // where the view starts
};

// Returns the view's tensor, if the view's dtype, box and size make sense for it.
absl::StatusOr<const TensorLayout*> CheckView(const Layout& layout, const ConstView& view);

// Checks views for a fetch or a write of `slot`.
absl::Status CheckViews(const Layout& layout, std::span<const ConstView> views,
                        const std::string& slot);

// Returns a fetch's views in the form that the rest of the library takes.
std::vector<ConstView> AsConst(std::span<const View> views);

bool AnyIsOnDevice(std::span<const ConstView> views);

// Visits the view's chunk views in the order of the chunks. The view must have passed CheckView.
void ForEachChunkView(const Layout& layout, const ConstView& view,
                      absl::FunctionRef<void(ChunkView)> visit);

// Cuts checked views of weights into the chunk views that are fingerprinted.
std::vector<ChunkView> ChunkViewsToHash(const Layout& layout, std::span<const ConstView> views);

}  // namespace zerod::client
