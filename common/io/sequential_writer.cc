#include "common/io/sequential_writer.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "common/protocol.h"

namespace zerod::io {

absl::StatusOr<std::unique_ptr<SequentialWriter>> SequentialWriter::Create(size_t buffers,
                                                                           size_t files) {
  ZEROD_ASSIGN_OR_RETURN(Mapping memory, Mapping::Private(buffers * kBufferBytes));
  return std::unique_ptr<SequentialWriter>(new SequentialWriter(std::move(memory), files));
}

SequentialWriter::SequentialWriter(Mapping memory, size_t files)
    : memory_(std::move(memory)),
      buffer_bytes_(std::min(kBufferBytes, std::bit_floor(memory_.bytes().size() / (files + 1)))),
      queue_(MakeThreadQueue(memory_.bytes().size() / kBufferBytes - 1)) {
  for (size_t start = 0; start < memory_.bytes().size(); start += buffer_bytes_) {
    free_.push_back(&memory_.bytes()[start]);
  }
}

SequentialWriter::~SequentialWriter() { AwaitWrites().IgnoreError(); }

absl::StatusOr<size_t> SequentialWriter::Add(File file, uint64_t size_bytes) {
  // Reserving also helps speed, since direct writes that extend a file run one at a time.
  ZEROD_RETURN_IF_ERROR(Cannot("reserve space for", file.path(),
                               Allocate(file.fd(), AlignUp(size_bytes, kAlignmentBytes))));
  TryDirect(file.fd());
  streams_.push_back({.file = std::move(file), .size_bytes = size_bytes});
  return streams_.size() - 1;
}

absl::Status SequentialWriter::Append(size_t file, std::span<const std::byte> bytes) {
  Stream& stream = streams_[file];
  while (!bytes.empty()) {
    if (stream.buffer == nullptr) {
      const auto has_buffer = [this]()
                                  ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !free_.empty(); };
      absl::MutexLock lock(&mutex_, absl::Condition(&has_buffer));
      ZEROD_RETURN_IF_ERROR(failure_);
      stream.buffer = free_.back();
      free_.pop_back();
    }
    const size_t count = std::min(bytes.size(), buffer_bytes_ - stream.filled_bytes);
    std::memcpy(stream.buffer + stream.filled_bytes, bytes.data(), count);
    bytes = bytes.subspan(count);
    if ((stream.filled_bytes += count) == buffer_bytes_) Submit(stream);
  }
  return absl::OkStatus();
}

void SequentialWriter::Submit(Stream& stream) {
  const std::span buffer(std::exchange(stream.buffer, nullptr),
                         AlignUp(stream.filled_bytes, kAlignmentBytes));
  std::fill(buffer.begin() + stream.filled_bytes, buffer.end(), std::byte{0});
  const Request request{stream.file.fd(), true, stream.submitted_bytes, buffer};
  stream.submitted_bytes += std::exchange(stream.filled_bytes, 0);
  absl::MutexLock lock(&mutex_);
  ++writing_;
  Transfer(*queue_, request, [this, &stream, buffer](const absl::Status& status) {
    absl::MutexLock lock(&mutex_);
    if (!status.ok()) failure_.Update(Cannot("write", stream.file.path(), status));
    free_.push_back(buffer.data());
    --writing_;
  });
}

// A system call cannot be interrupted, so whoever waits for the writer must enforce the deadline.
absl::Status SequentialWriter::AwaitWrites() {
  const auto idle = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return writing_ == 0; };
  absl::MutexLock lock(&mutex_, absl::Condition(&idle));
  return failure_;
}

absl::Status SequentialWriter::Finish() {
  for (Stream& stream : streams_) {
    if (stream.buffer != nullptr) Submit(stream);
  }
  ZEROD_RETURN_IF_ERROR(AwaitWrites());
  for (const Stream& stream : streams_) {
    if (stream.submitted_bytes != stream.size_bytes) {
      return Fail(absl::StatusCode::kInternal, stream.file.path(), " did not get its planned size");
    }
    if (ftruncate(stream.file.fd(), static_cast<off_t>(stream.size_bytes)) != 0) {
      return Cannot("write", stream.file.path(), FileError(errno));
    }
    ZEROD_RETURN_IF_ERROR(stream.file.Sync());
  }
  streams_.clear();
  return absl::OkStatus();
}

}  // namespace zerod::io
