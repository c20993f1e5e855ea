// Writes a whole job as one part of a checkpoint, in the client's process.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "client/chunk_view.h"
#include "common/checkpoint/part_writer.h"
#include "common/io/directory.h"
#include "common/layout.h"
#include "zerod/v1/snapshot.pb.h"

namespace zerod::client {

// Fills the parts with that slot of a snapshot.
using FetchChunkViews =
    std::function<absl::Status(const std::string& slot, std::span<const ChunkView>)>;

// `report` gets the bytes that have been written so far.
absl::StatusOr<checkpoint::WrittenPart> WriteWholeJob(const io::Directory& directory,
                                                      const Layout& layout,
                                                      const v1::WritePart& command,
                                                      const FetchChunkViews& fetch,
                                                      const std::function<void(uint64_t)>& report);

}  // namespace zerod::client
