// Writes some chunks of a job as one part of a checkpoint: a safetensors file for each slot.
// Daemons and clients both use it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/access.h"
#include "common/checkpoint/writer_mark.h"
#include "common/io/directory.h"
#include "common/layout.h"
#include "zerod/v1/snapshot.pb.h"

namespace zerod::checkpoint {

struct ChunkName {
  uint32_t tensor = 0;
  uint32_t chunk = 0;
};

// Where the values come from.
struct PartSource {
  struct Target {
    ChunkName chunk;
    ArrayId array = kMaster;
    std::span<std::byte> bytes;
  };

  // The chunks are in ascending order, which is that of an update. Each is read once.
  std::span<const ChunkName> chunks;
  // How many bytes to read at once; at least kFrameBytes.
  size_t window_bytes = 0;
  // The targets of one call are all of the slot that it names.
  std::function<absl::Status(const std::string&, std::span<const Target>)> read;
  // This is called a few times a second, with the bytes that are done.
  std::function<void(uint64_t)> report;
  // Whether the writer may have `kAmpleBuffers`.
  bool has_spare_memory = true;
};

struct WrittenPart {
  v1::Part part;
  // Keep this until the save has ended, or another run's save takes the files for leftovers.
  WriterMark mark;
};

// Returns once the files are durable. `directory` is the destination's. On an error, call Discard.
absl::StatusOr<WrittenPart> WritePart(const io::Directory& directory, const Layout& layout,
                                      const v1::WritePart& command, const PartSource& source);

}  // namespace zerod::checkpoint
