// Only the queue's own thread touches the ring: the kernel cancels a request whose submitter exits,
// and lanes' threads come and go.
#include "server/tiers/uring_queue.h"

#include <liburing.h>
#include <sys/eventfd.h>

#include <deque>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "common/os/descriptor.h"

namespace zerod::server {
namespace {

constexpr unsigned kDepth = 256;

class UringQueue final : public io::Queue {
 public:
  absl::Status Start() {
    bell_ = Descriptor(eventfd(0, EFD_CLOEXEC));
    if (!bell_.valid()) return Errno("eventfd");
    if (const int result = io_uring_queue_init(kDepth, &ring_, 0); result < 0) {
      return io::FileError(-result);
    }
    has_ring_ = true;
    // A filter may allow the ring, and yet refuse to enter it or to read.
    Ring();
    ListenForBell();
    io_uring_cqe* completion = nullptr;
    int result = io_uring_submit(&ring_);
    if (result >= 0) {
      while ((result = io_uring_wait_cqe(&ring_, &completion)) == -EINTR) {
      }
    }
    if (result >= 0) result = completion->res;
    if (result < 0) return io::FileError(-result);
    io_uring_cqe_seen(&ring_, completion);
    thread_ = std::thread([this] { Run(); });
    return absl::OkStatus();
  }

  ~UringQueue() override {
    if (thread_.joinable()) {
      {
        absl::MutexLock lock(&mutex_);
        stopping_ = true;
      }
      Ring();
      thread_.join();
    }
    if (has_ring_) io_uring_queue_exit(&ring_);
  }

  void Submit(const io::Request& request, std::function<void(int64_t)> done) override {
    absl::MutexLock lock(&mutex_);
    if (waiting_.empty()) Ring();
    waiting_.push_back(std::make_unique<Entry>(Entry{request, std::move(done)}));
  }

 private:
  struct Entry {
    io::Request request;
    std::function<void(int64_t)> done;
  };

  void Ring() { eventfd_write(bell_.get(), 1); }

  void ListenForBell() {
    io_uring_sqe* const submission = io_uring_get_sqe(&ring_);
    io_uring_prep_read(submission, bell_.get(), &rings_, sizeof(rings_), 0);
    io_uring_sqe_set_data(submission, nullptr);
  }

  void Prepare(std::unique_ptr<Entry> entry) {
    const auto& [fd, write, offset, bytes] = entry->request;
    io_uring_sqe* const submission = io_uring_get_sqe(&ring_);
    write ? io_uring_prep_write(submission, fd, bytes.data(), bytes.size(), offset)
          : io_uring_prep_read(submission, fd, bytes.data(), bytes.size(), offset);
    io_uring_sqe_set_data(submission, entry.release());
  }

  void Run() {
    bool listening = false;
    for (unsigned in_flight = 0;;) {
      {
        absl::MutexLock lock(&mutex_);
        if (stopping_ && !listening && in_flight == 0) return;
        if (!stopping_ && !std::exchange(listening, true)) ListenForBell();
        for (; !waiting_.empty() && in_flight + 1 < kDepth; ++in_flight) {
          Prepare(std::move(waiting_.front()));
          waiting_.pop_front();
        }
      }
      // What was not submitted stays in the ring. If that lasts, the users' deadlines report it.
      if (const int result = io_uring_submit_and_wait(&ring_, 1); result < 0 && result != -EINTR) {
        absl::SleepFor(absl::Milliseconds(1));
      }
      for (io_uring_cqe* completion = nullptr; io_uring_peek_cqe(&ring_, &completion) == 0;) {
        const std::unique_ptr<Entry> entry(static_cast<Entry*>(io_uring_cqe_get_data(completion)));
        const int result = completion->res;
        io_uring_cqe_seen(&ring_, completion);
        if (entry) {
          --in_flight;
          entry->done(result);
        } else {
          listening = false;
        }
      }
    }
  }

  io_uring ring_{};
  bool has_ring_ = false;
  Descriptor bell_;
  uint64_t rings_ = 0;
  absl::Mutex mutex_;
  std::deque<std::unique_ptr<Entry>> waiting_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<io::Queue>> MakeUringQueue() {
  auto queue = std::make_unique<UringQueue>();
  ZEROD_RETURN_IF_ERROR(queue->Start());
  return queue;
}

}  // namespace zerod::server
