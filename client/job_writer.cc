#include "client/job_writer.h"

#include <vector>

#include "common/checkpoint/names.h"
#include "common/protocol.h"

namespace zerod::client {

absl::StatusOr<checkpoint::WrittenPart> WriteWholeJob(const io::Directory& directory,
                                                      const Layout& layout,
                                                      const v1::WritePart& command,
                                                      const FetchChunkViews& fetch,
                                                      const std::function<void(uint64_t)>& report) {
  // Enough to keep a lane's buffers busy.
  constexpr size_t kWindowBytes = 2 * kLaneBytes;
  std::vector<checkpoint::ChunkName> chunks;
  for (uint32_t tensor = 0; tensor < layout.tensors().size(); ++tensor) {
    for (uint32_t chunk = 0; chunk < layout.tensors()[tensor].chunks(); ++chunk) {
      chunks.push_back({tensor, chunk});
    }
  }
  std::vector<ChunkView> parts;
  const auto read = [&](const std::string& slot,
                        std::span<const checkpoint::PartSource::Target> targets) {
    parts.clear();
    for (const auto& [name, array, bytes] : targets) {
      const TensorLayout& tensor = layout.tensors()[name.tensor];
      parts.push_back({.tensor = name.tensor,
                       .chunk = name.chunk,
                       .number = tensor.first_chunk() + name.chunk,
                       .dtype = ArrayDType(tensor, array),
                       .size_bytes = bytes.size(),
                       .data = bytes.data()});
    }
    return fetch(slot, parts);
  };
  return checkpoint::WritePart(directory, layout, command, {chunks, kWindowBytes, read, report});
}

}  // namespace zerod::client
