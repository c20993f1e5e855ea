// A stream with a blocking Receive in place of callbacks.
#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/deadline.h"
#include "common/rpc/stream.h"

namespace zerod::rpc {

// Reads ahead by a bounded number of messages; beyond that, flow control pauses the sender.
class Mailbox {
 public:
  // Starts the stream.
  Mailbox(std::unique_ptr<Stream> stream, size_t capacity);

  // Returns nothing if the time ran out. After the last message it returns the status that ended
  // the call, or UNAVAILABLE if that was OK.
  absl::StatusOr<std::optional<Message>> Receive(absl::Duration timeout);
  absl::StatusOr<Message> Receive(Deadline& deadline);

  // Cancels the call and fails every Receive. Thread-safe.
  void Close();

  Stream& stream() const { return *stream_; }

 private:
  struct Inbox;
  const std::shared_ptr<Inbox> inbox_;
  const std::unique_ptr<Stream> stream_;
};

}  // namespace zerod::rpc
