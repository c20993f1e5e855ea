// Reads a checkpoint piece by piece, and hands out no byte that fails its checksum.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/checkpoint/manifest.h"
#include "common/checkpoint/safetensors.h"
#include "common/io/directory.h"

namespace zerod::checkpoint {

// Only one thread may use a reader. DATA_LOSS names the file and what is wrong with it.
class Reader {
 public:
  // `path` is DIRECTORY/TAG.
  static absl::StatusOr<Reader> Open(const std::string& path);

  const std::string& path() const { return directory_.path(); }
  const Summary& summary() const { return manifest_.summary; }
  const std::vector<StoredTensor>& tensors() const { return manifest_.tensors; }

  // The values stay valid until the next call.
  absl::StatusOr<std::span<const std::byte>> Read(const Piece& piece, DType dtype);
  // Reads one of the states that the summary names.
  absl::StatusOr<std::string> ReadState(const Piece& piece);

  // Returns the size of the masters, and of the slots too unless `masters_only`.
  uint64_t SizeBytes(bool masters_only) const;
  // Reads and checks all values and states. `done` gets each piece's size.
  absl::Status Verify(const std::function<void(size_t)>& done);
  // These are the two halves of Verify.
  absl::Status VerifyStates();
  absl::Status ForEachPiece(bool masters_only,
                            const std::function<absl::Status(const Piece&, DType)>& visit) const;

 private:
  struct DataFile {
    io::File file;
    SafetensorsIndex index;
  };

  Reader(io::Directory directory, Manifest manifest)
      : directory_(std::move(directory)), manifest_(std::move(manifest)) {}
  absl::StatusOr<const DataFile*> Find(const std::string& name);

  io::Directory directory_;
  Manifest manifest_;
  std::map<std::string, DataFile> files_;
  std::vector<std::byte> values_;
};

}  // namespace zerod::checkpoint
