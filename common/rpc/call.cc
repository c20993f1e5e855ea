#include "common/rpc/call.h"

#include <grpc/grpc.h>
#include <grpc/support/log.h>
#include <grpcpp/support/byte_buffer.h>
#include <unistd.h>

#include <cstdlib>

#include "common/protocol.h"
#include "common/status.h"

namespace zerod::rpc {
namespace {

using Completion = std::function<void(bool)>;

constexpr size_t kMaxQueuedMessages = 1 << 14;
constexpr size_t kMaxQueuedBytes = 4 * kMaxControlMessageBytes;
// A status travels percent-encoded in a header, and headers end at 8 KiB.
constexpr size_t kMaxStatusBytes = 2000;

}  // namespace

absl::Status InitializeGrpc() {
  static const pid_t first_pid = [] {
#ifdef NDEBUG
    // Release builds of Abseil do the same. Debian's build looks up each lock in one graph of all
    // mutexes, and so slows down with the number of chunks.
    absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
#endif
    grpc_init();
    return getpid();
  }();
  if (getpid() == first_pid) return absl::OkStatus();
  return Refused(
      "this process was forked from one that had already used zerod, and gRPC does not survive a "
      "fork; start trainers with the 'spawn' method or with torchrun");
}

void SilenceGrpcLog() {
  if (std::getenv("GRPC_VERBOSITY") == nullptr) gpr_set_log_function([](gpr_log_func_args*) {});
}

Poller::Poller(std::unique_ptr<grpc::CompletionQueue> queue, int threads)
    : queue_(std::move(queue)) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([queue = queue_, drained = i == 0 ? drained_ : nullptr] {
      void* tag = nullptr;
      bool ok = false;
      while (queue->Next(&tag, &ok)) {
        const std::unique_ptr<Completion> done(static_cast<Completion*>(tag));
        (*done)(ok);
      }
      if (drained) drained->Notify();
    });
  }
}

void Poller::Run(absl::FunctionRef<void(void*)> start, std::function<void(bool)> done) {
  absl::ReaderMutexLock lock(&mutex_);
  if (!stopped_) start(new Completion(std::move(done)));
}

bool Poller::Stop(absl::Duration patience) {
  {
    absl::MutexLock lock(&mutex_);
    if (std::exchange(stopped_, true)) return true;
    queue_->Shutdown();
  }
  const bool is_drained = drained_->WaitForNotificationWithTimeout(patience);
  for (std::thread& thread : threads_) is_drained ? thread.join() : thread.detach();
  return is_drained;
}

void Call::Start(Stream::Handlers handlers) {
  handlers_ = std::move(handlers);
  Begin([self = shared_from_this()](bool ok) {
    if (!ok) return self->OnRead(false);
    absl::MutexLock lock(&self->mutex_);
    self->begun_ = true;
    self->Pump();
  });
}

void Call::Resume() {
  absl::MutexLock lock(&mutex_);
  wants_read_ = true;
  Pump();
}

void Call::Send(Message message) {
  absl::MutexLock lock(&mutex_);
  if (!writable_ || status_) return;
  outgoing_bytes_ += message.size_bytes();
  if (outgoing_.size() >= kMaxQueuedMessages || outgoing_bytes_ > kMaxQueuedBytes) {
    return CancelLocked();
  }
  outgoing_.push_back(std::move(message));
  Pump();
}

void Call::Finish(const absl::Status& status) {
  absl::MutexLock lock(&mutex_);
  if (status_) return;
  status_.emplace(static_cast<grpc::StatusCode>(status.code()),
                  std::string(status.message().substr(0, kMaxStatusBytes)));
  Pump();
}

void Call::Cancel() {
  absl::MutexLock lock(&mutex_);
  CancelLocked();
}

void Call::Release() {
  absl::MutexLock lock(&mutex_);
  if (!status_) CancelLocked();
}

void Call::Mute() {
  absl::MutexLock lock(&handling_);
  is_muted_ = true;
}

void Call::CancelLocked() {
  writable_ = false;
  TryCancel();
}

void Call::Pump() {
  if (begun_ && wants_read_ && !reading_ && !status_) {
    reading_ = true;
    wants_read_ = false;
    poller_->Run([&](void* tag) { Read(&incoming_.buffer(), tag); },
                 [self = shared_from_this()](bool ok) { self->OnRead(ok); });
  }
  if (writing_ || finished_) return;
  if (writable_ && !outgoing_.empty()) {
    if (!begun_) return;
    writing_ = true;
    const grpc::ByteBuffer& next = outgoing_.front().buffer();
    poller_->Run([&](void* tag) { Write(next, tag); },
                 [self = shared_from_this()](bool ok) { self->OnWritten(ok); });
  } else if (status_) {
    finished_ = true;
    const grpc::Status& status = *status_;
    poller_->Run([&](void* tag) { SendStatus(status, tag); }, [self = shared_from_this()](bool) {});
  }
}

void Call::OnRead(bool ok) {
  // `reading_` stays set after the end, so that Resume starts nothing.
  if (!ok) {
    return AwaitStatus([self = shared_from_this()](absl::Status status) {
      absl::MutexLock lock(&self->handling_);
      if (!self->is_muted_) std::exchange(self->handlers_, {}).on_end(std::move(status));
    });
  }
  handling_.Lock();
  const bool read_on = !is_muted_ && handlers_.on_message(std::exchange(incoming_, Message()));
  handling_.Unlock();
  absl::MutexLock lock(&mutex_);
  reading_ = false;
  wants_read_ |= read_on;
  Pump();
}

void Call::OnWritten(bool ok) {
  absl::MutexLock lock(&mutex_);
  writing_ = false;
  writable_ &= ok;
  outgoing_bytes_ -= outgoing_.front().size_bytes();
  outgoing_.pop_front();
  Pump();
}

Stream::Stream(std::shared_ptr<Call> call, std::shared_ptr<Poller> own_poller)
    : own_poller_(std::move(own_poller)), call_(std::move(call)) {}

Stream::~Stream() {
  call_->Release();
  // A write to a host that has vanished outlasts its cancellation, until the connection times out.
  constexpr absl::Duration kPatience = absl::Milliseconds(250);
  if (own_poller_ && !own_poller_->Stop(kPatience)) call_->Mute();
}

void Stream::Start(Handlers handlers) { call_->Start(std::move(handlers)); }
void Stream::Resume() { call_->Resume(); }
void Stream::Send(Message message) { call_->Send(std::move(message)); }
void Stream::Finish(const absl::Status& status) { call_->Finish(status); }
void Stream::Cancel() { call_->Cancel(); }

}  // namespace zerod::rpc
