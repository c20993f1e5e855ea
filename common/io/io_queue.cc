#include "common/io/io_queue.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <deque>
#include <system_error>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace zerod::io {
namespace {

class ThreadQueue final : public Queue {
 public:
  explicit ThreadQueue(int threads) {
    try {
      for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
    } catch (const std::system_error&) {  // Fewer threads are only slower.
      if (threads_.empty()) throw;
    }
  }

  ~ThreadQueue() override {
    {
      absl::MutexLock lock(&mutex_);
      stopping_ = true;
    }
    for (std::thread& thread : threads_) thread.join();
  }

  void Submit(const Request& request, std::function<void(int64_t)> done) override {
    absl::MutexLock lock(&mutex_);
    waiting_.emplace_back(request, std::move(done));
  }

 private:
  using Entry = std::pair<Request, std::function<void(int64_t)>>;

  bool HasWork() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return stopping_ || !waiting_.empty(); }

  void Work() {
    while (true) {
      Entry entry;
      {
        absl::MutexLock lock(&mutex_, absl::Condition(this, &ThreadQueue::HasWork));
        if (waiting_.empty()) return;
        entry = std::move(waiting_.front());
        waiting_.pop_front();
      }
      const auto& [fd, write, offset, bytes] = entry.first;
      const ssize_t moved = write ? pwrite(fd, bytes.data(), bytes.size(), offset)
                                  : pread(fd, bytes.data(), bytes.size(), offset);
      entry.second(moved < 0 ? -errno : moved);
    }
  }

  absl::Mutex mutex_;
  std::deque<Entry> waiting_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;
};

void Attempt(Queue& queue, const Request& request, std::function<void(absl::Status)> done,
             int retries) {
  queue.Submit(request, [&queue, request, done = std::move(done), retries](int64_t result) {
    constexpr int kMaxRetries = 16;
    if (result == static_cast<int64_t>(request.bytes.size())) return done(absl::OkStatus());
    if (result < 0 && result != -EINTR && result != -EAGAIN) {
      return done(FileError(static_cast<int>(-result)));
    }
    if (result == 0 && !request.write) return done(absl::DataLossError("the file ends too soon"));
    // What remains must be aligned too, so a part of a block is moved again.
    const size_t moved = result < 0 ? 0 : result / kAlignmentBytes * kAlignmentBytes;
    if (moved == 0 && retries == kMaxRetries) {
      return done(absl::InternalError("the disk moves less than a block at a time"));
    }
    Attempt(queue,
            {request.fd, request.write, request.offset_bytes + moved, request.bytes.subspan(moved)},
            done, moved == 0 ? retries + 1 : 0);
  });
}

}  // namespace

std::unique_ptr<Queue> MakeThreadQueue(int threads) {
  return std::make_unique<ThreadQueue>(threads);
}

void Transfer(Queue& queue, const Request& request, std::function<void(absl::Status)> done) {
  Attempt(queue, request, std::move(done), 0);
}

bool TryDirect(int fd) {
  const int flags = fcntl(fd, F_GETFL);
  if (flags < 0 || fcntl(fd, F_SETFL, flags | O_DIRECT) != 0) return false;
  alignas(kAlignmentBytes) std::array<std::byte, kAlignmentBytes> block;
  if (pread(fd, block.data(), block.size(), 0) > 0) return true;
  fcntl(fd, F_SETFL, flags);
  return false;
}

absl::Status Allocate(int fd, uint64_t bytes) {
  // Where the file system lacks this call, posix_fallocate would write to every block instead.
  const auto size = static_cast<off_t>(bytes);
  int result = 0;
  do {
    result = fallocate(fd, 0, 0, size);
  } while (result != 0 && errno == EINTR);
  if (result != 0 && (errno == EOPNOTSUPP || errno == ENOSYS || errno == EINVAL)) {
    result = ftruncate(fd, size);
  }
  return result == 0 ? absl::OkStatus() : FileError(errno);
}

absl::Status FileError(int error) {
  const std::string text = std::generic_category().message(error);
  switch (error) {
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
      return absl::ResourceExhaustedError(text);
    case ENOENT:
      return absl::NotFoundError(text);
    case EACCES:
    case EPERM:
    case EROFS:
      return absl::PermissionDeniedError(text);
    default:
      return absl::InternalError(text);
  }
}

}  // namespace zerod::io
