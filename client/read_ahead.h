// Reads a checkpoint's pieces in a given order, on several threads and ahead of their use.
#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "client/storage.h"
#include "common/checkpoint/reader.h"

namespace zerod::client {

class ReadAhead {
 public:
  enum class Purpose { kCheck, kLoad };

  // The pieces must point into the manifest of `reader`, which keeps them alive.
  ReadAhead(Storage& storage, std::shared_ptr<const checkpoint::Reader> reader,
            std::vector<checkpoint::TypedPiece> pieces, Purpose purpose);
  ~ReadAhead() { storage_.Abandon(reads_); }

  // Waits until the next piece has passed its checksum. For a load it returns the values, which
  // stay valid until the next call. It must not be called after an error or the last piece.
  absl::StatusOr<std::span<const std::byte>> Next();

 private:
  using Buffer = checkpoint::Reader::Buffer;
  using Values = absl::StatusOr<std::span<const std::byte>>;

  Storage& storage_;
  // A thread that hangs keeps the reader and its own buffer alive.
  const std::shared_ptr<const checkpoint::Reader> reader_;
  const std::vector<checkpoint::TypedPiece> pieces_;
  const Purpose purpose_;
  std::vector<std::shared_ptr<Buffer>> buffers_;  // The pieces take them in turn.
  std::deque<Storage::Pending<Values>> reads_;
  size_t started_ = 0;
  absl::flat_hash_set<std::string_view> opened_files_;
};

}  // namespace zerod::client
