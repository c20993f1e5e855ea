// The lifetime of a gRPC call: the one place that reads, writes, cancels and finishes.
// Private to the rpc layer and the server that accepts calls.
#pragma once

#include <grpcpp/completion_queue.h>

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "common/rpc/stream.h"

namespace zerod::rpc {

// Starts gRPC for the life of the process. Fails in a child forked after that.
absl::Status InitializeGrpc();

// A completion queue and the threads that drain it.
class Poller {
 public:
  Poller(std::unique_ptr<grpc::CompletionQueue> queue, int threads);

  // Calls start(tag) and, when that operation completes, done(ok). Does neither after Stop.
  void Run(absl::FunctionRef<void(void*)> start, std::function<void(bool)> done);

  // Waits for the operations in progress, so cancel them first. Call it before destruction. Returns
  // false if some outlast `patience`; they then complete later.
  bool Stop(absl::Duration patience = absl::InfiniteDuration());

  grpc::CompletionQueue* queue() const { return queue_.get(); }

 private:
  // The queue is shared, since the threads may outlive the poller.
  const std::shared_ptr<grpc::CompletionQueue> queue_;
  const std::shared_ptr<absl::Notification> drained_ = std::make_shared<absl::Notification>();
  std::vector<std::thread> threads_;
  absl::Mutex mutex_;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

// A call lives until its Stream is gone and its last operation has completed.
class Call : public std::enable_shared_from_this<Call> {
 public:
  explicit Call(std::shared_ptr<Poller> poller) : poller_(std::move(poller)) {}
  virtual ~Call() = default;

  void Start(Stream::Handlers handlers);
  void Resume();
  void Send(Message message);
  void Finish(const absl::Status& status);
  void Cancel();
  // The Stream calls this as it is destroyed.
  void Release();
  // Waits for a handler that is running. None is called afterwards.
  void Mute();

 protected:
  // Calls ready(true) once messages may flow, or ready(false) if they never will.
  virtual void Begin(const std::function<void(bool)>& ready) { ready(true); }
  virtual void Read(grpc::ByteBuffer* buffer, void* tag) = 0;
  virtual void Write(const grpc::ByteBuffer& buffer, void* tag) = 0;
  // Calls `report` with what on_end should get, once reading has ended.
  virtual void AwaitStatus(const std::function<void(absl::Status)>& report) {
    report(absl::OkStatus());
  }
  virtual void SendStatus(const grpc::Status& status, void* tag) = 0;
  virtual void TryCancel() = 0;

  Poller& poller() const { return *poller_; }

 private:
  // Starts whichever operations are due.
  void Pump() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnRead(bool ok);
  void OnWritten(bool ok);
  void CancelLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<Poller> poller_;
  absl::Mutex handling_;
  bool is_muted_ ABSL_GUARDED_BY(handling_) = false;
  // Both belong to whoever runs the single read in progress.
  Stream::Handlers handlers_;
  Message incoming_;

  absl::Mutex mutex_;
  bool begun_ ABSL_GUARDED_BY(mutex_) = false;
  bool reading_ ABSL_GUARDED_BY(mutex_) = false;
  bool wants_read_ ABSL_GUARDED_BY(mutex_) = true;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool writable_ ABSL_GUARDED_BY(mutex_) = true;
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
  std::deque<Message> outgoing_ ABSL_GUARDED_BY(mutex_);
  size_t outgoing_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<grpc::Status> status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod::rpc
