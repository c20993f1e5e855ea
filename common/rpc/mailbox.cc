#include "common/rpc/mailbox.h"

#include <deque>

#include "absl/synchronization/mutex.h"
#include "common/status.h"

namespace zerod::rpc {

struct Mailbox::Inbox {
  bool Ready() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) { return !messages.empty() || !end.ok(); }

  void End(const absl::Status& status) {
    absl::MutexLock lock(&mutex);
    end.Update(status.ok() ? Unavailable("the connection was closed") : status);
  }

  absl::Mutex mutex;
  std::deque<Message> messages ABSL_GUARDED_BY(mutex);
  bool paused ABSL_GUARDED_BY(mutex) = false;
  absl::Status end ABSL_GUARDED_BY(mutex);
};

Mailbox::Mailbox(std::unique_ptr<Stream> stream, size_t capacity)
    : inbox_(std::make_shared<Inbox>()), stream_(std::move(stream)) {
  stream_->Start({.on_message =
                      [inbox = inbox_, capacity](Message message) {
                        absl::MutexLock lock(&inbox->mutex);
                        inbox->messages.push_back(std::move(message));
                        inbox->paused = inbox->messages.size() >= capacity;
                        return !inbox->paused;
                      },
                  .on_end = [inbox = inbox_](const absl::Status& status) { inbox->End(status); }});
}

absl::StatusOr<std::optional<Message>> Mailbox::Receive(absl::Duration timeout) {
  std::optional<Message> message;
  bool resume = false;
  {
    Inbox& inbox = *inbox_;
    absl::MutexLock lock(&inbox.mutex);
    if (!inbox.mutex.AwaitWithTimeout(absl::Condition(&inbox, &Inbox::Ready), timeout)) {
      return std::nullopt;
    }
    if (inbox.messages.empty()) return inbox.end;
    message = std::move(inbox.messages.front());
    inbox.messages.pop_front();
    resume = std::exchange(inbox.paused, false);
  }
  if (resume) stream_->Resume();
  return message;
}

absl::StatusOr<Message> Mailbox::Receive(Deadline& deadline) {
  while (true) {
    ZEROD_ASSIGN_OR_RETURN(std::optional<Message> message, Receive(Deadline::kSlice));
    if (message) return *std::move(message);
    ZEROD_RETURN_IF_ERROR(deadline.Continue());
  }
}

void Mailbox::Close() {
  inbox_->End(absl::OkStatus());
  stream_->Cancel();
}

}  // namespace zerod::rpc
