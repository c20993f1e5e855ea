// Reads a checkpoint piece by piece, and hands out no byte that fails its checksum.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/checkpoint/manifest.h"
#include "common/checkpoint/safetensors.h"
#include "common/io/directory.h"

namespace zerod::checkpoint {

// A piece that belongs to a manifest, with the dtype of its values.
struct TypedPiece {
  const Piece* piece;
  DType dtype;

  size_t SizeBytes() const;
};

// A reader is thread-safe. DATA_LOSS names the file and what is wrong with it.
class Reader {
 public:
  using Buffer = std::vector<std::byte>;

  // `path` is DIRECTORY/TAG.
  static absl::StatusOr<Reader> Open(const std::string& path);

  const std::string& path() const { return directory_.path(); }
  const Summary& summary() const { return manifest_.summary; }
  const std::vector<StoredTensor>& tensors() const { return manifest_.tensors; }

  // Returns the values, which are in `buffer`. The buffer grows as needed.
  absl::StatusOr<std::span<const std::byte>> Read(const TypedPiece& piece, Buffer& buffer) const;
  // Only checks the values, so that `buffer` can stay small.
  absl::Status Check(const TypedPiece& piece, Buffer& buffer) const;
  // Reads one of the states that the summary names.
  absl::StatusOr<std::string> ReadState(const Piece& piece) const;

  // These two cover the masters, and the slots too unless `masters_only`.
  std::vector<TypedPiece> Pieces(bool masters_only) const;
  uint64_t SizeBytes(bool masters_only) const;
  // Checks all values and states. `done` gets each piece's size.
  absl::Status Verify(const std::function<void(size_t)>& done) const;
  absl::Status VerifyStates() const;

 private:
  struct DataFile {
    io::File file;
    SafetensorsIndex index;
  };
  // No file is opened or closed under the mutex, since either may hang.
  struct OpenFiles {
    absl::Mutex mutex;
    std::map<std::string, std::shared_ptr<const DataFile>> by_name ABSL_GUARDED_BY(mutex);
  };

  Reader(io::Directory directory, Manifest manifest)
      : directory_(std::move(directory)), manifest_(std::move(manifest)) {}
  absl::StatusOr<std::shared_ptr<const DataFile>> Find(const std::string& name) const;
  // `buffer` must have room for all values, or else for exactly one block, which is then reused.
  absl::Status Stream(const TypedPiece& piece, std::span<std::byte> buffer) const;

  io::Directory directory_;
  Manifest manifest_;
  std::unique_ptr<OpenFiles> files_ = std::make_unique<OpenFiles>();
};

}  // namespace zerod::checkpoint
