// Reads a checkpoint's pieces in a given order, on several threads and ahead of their use.
#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "client/storage.h"
#include "common/checkpoint/reader.h"

namespace zerod::client {

class ReadAhead {
 public:
  enum class Purpose { kCheck, kLoad };

  // The pieces must be the reader's.
  ReadAhead(Storage& storage, std::shared_ptr<const checkpoint::Reader> reader,
            std::vector<checkpoint::TypedPiece> pieces, Purpose purpose);

  // Waits until the next piece has passed its checksum. For a load it returns the values, which
  // stay valid until the next call. It must not be called after an error.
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
};

}  // namespace zerod::client
