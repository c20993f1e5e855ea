#include "server/shard/saver.h"

#include <algorithm>
#include <optional>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_split.h"
#include "common/checkpoint/names.h"
#include "common/checkpoint/part_writer.h"
#include "common/checkpoint/publish.h"
#include "common/io/sequential_writer.h"
#include "common/messages.h"

namespace zerod::server {
namespace {

// This wait is short, since the shard's memory is freed only afterwards.
constexpr absl::Duration kCleanupTimeout = absl::Milliseconds(250);

absl::Status SaveGivenUp() { return absl::AbortedError("the save was given up"); }

// Returns the root that the path is under, or an empty string.
std::string RootOf(const std::string& path, const std::vector<std::string>& roots) {
  const auto root = std::ranges::find_if(
      roots, [&](const std::string& each) { return checkpoint::IsUnder(path, each); });
  return root == roots.end() ? "" : *root;
}

}  // namespace

// A task is one save. Its thread keeps it alive.
class Saver::Task {
 public:
  Task(v1::SnapshotCommand write, const Saver& saver)
      : write_(std::move(write)),
        root_(RootOf(destination().directory(), saver.resources_.checkpoint_roots)),
        loan_(saver.loan_),
        hung_threads_(saver.resources_.hung_threads) {}

  uint64_t snapshot() const { return write_.snapshot(); }

  void Run() {
    if (const absl::Status status = Save(); !status.ok()) {
      v1::SnapshotReport answer;
      *answer.mutable_error() = ToProto(status);
      Report(answer);
    }
    job_.reset();
    absl::MutexLock lock(&mutex_);
    has_ended_ = true;
    as_hung_thread_.reset();
  }

  void Publish(v1::Publish command) {
    absl::MutexLock lock(&mutex_);
    if (!publish_) publish_ = std::move(command);
  }

  // Without `discard`, a part that has been reported stays, since another daemon may publish it.
  void GiveUp(bool discard) {
    absl::MutexLock lock(&mutex_);
    if (std::exchange(is_given_up_, true)) return;
    discards_ = discard;
    buffers_.reset();  // The job's next save needs the room, and the budget may be destroyed.
    if (!has_ended_) as_hung_thread_ = hung_threads_->Add(root_);
  }

  void AwaitEnd(absl::Duration patience) {
    absl::MutexLock lock(&mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(&has_ended_), patience);
  }

 private:
  struct JobCopy {
    v1::JobSpec spec;
    Layout layout;
    std::vector<checkpoint::ChunkName> primaries = {};
  };

  const v1::Destination& destination() const { return write_.write_part().destination(); }

  bool IsWanted() {
    absl::MutexLock lock(&mutex_);
    return !is_given_up_;
  }

  // `use` must not touch the checkpoint's storage.
  absl::Status Borrow(absl::FunctionRef<absl::Status(const Saver&)> use) {
    if (!IsWanted()) return SaveGivenUp();
    absl::ReaderMutexLock lock(&loan_->mutex);
    return loan_->saver != nullptr ? use(*loan_->saver) : SaveGivenUp();
  }

  // Returns whether anyone was told.
  bool Report(v1::SnapshotReport& answer) {
    answer.set_snapshot(snapshot());
    const auto tell = [&](const Saver& saver) {
      saver.report_(answer);
      return absl::OkStatus();
    };
    return Borrow(tell).ok();
  }

  absl::Status Save() {
    ZEROD_RETURN_IF_ERROR(hung_threads_->Admit(root_));
    ZEROD_RETURN_IF_ERROR(Borrow([&](const Saver& saver) { return Prepare(saver); }));
    ZEROD_ASSIGN_OR_RETURN(const io::Directory directory, Open());
    absl::StatusOr<checkpoint::WrittenPart> written = Write(directory);
    v1::SnapshotReport answer;
    if (written.ok()) *answer.mutable_part() = std::move(written->part);
    if (!written.ok() || !Report(answer) || AwaitDiscardOrPublish()) {
      if (written.ok()) written->mark.reset();
      checkpoint::Discard(directory, destination());
      return written.status();
    }
    mutex_.Lock();
    const std::optional<v1::Publish> command = std::exchange(publish_, std::nullopt);
    mutex_.Unlock();
    if (!command) return absl::OkStatus();
    ZEROD_ASSIGN_OR_RETURN(
        const checkpoint::Published published,
        checkpoint::Publish(directory, job_->layout, job_->spec, *command, std::move(written->mark),
                            [this] { return IsWanted(); }));
    answer.set_published(true);
    answer.set_tag(published.tag);
    answer.set_warning(std::string(published.pruning.message()));
    Report(answer);
    return absl::OkStatus();
  }

  // Copies what it needs to know of the shard, and reserves its buffers.
  absl::Status Prepare(const Saver& saver) {
    job_ = {saver.store_.spec(), saver.store_.layout()};
    for (const Chunk& chunk : saver.store_.chunks()) {
      if (chunk.is_primary()) job_->primaries.push_back({chunk.tensor_id(), chunk.index()});
    }
    ZEROD_ASSIGN_OR_RETURN(MemoryBudget::Reservation buffers,
                           saver.resources_.budget.Reserve(kSaveFootprintBytes, kReservePatience));
    using Writer = io::SequentialWriter;
    has_spare_memory_ = saver.resources_.budget.Grow(
        buffers, (Writer::kAmpleBuffers - Writer::kFewestBuffers) * Writer::kBufferBytes);
    absl::MutexLock lock(&mutex_);
    if (is_given_up_) return SaveGivenUp();
    buffers_ = std::move(buffers);
    return absl::OkStatus();
  }

  // Refuses a path that is not under a root, or that gets there through a link.
  absl::StatusOr<io::Directory> Open() const {
    const std::string& path = destination().directory();
    ZEROD_RETURN_IF_ERROR(checkpoint::CheckDestination(destination()));
    if (root_.empty()) {
      return Fail(absl::StatusCode::kPermissionDenied, path, " is not under a --checkpoint-root");
    }
    ZEROD_ASSIGN_OR_RETURN(io::Directory directory, io::Directory::Open(root_));
    const std::vector<std::string> names =
        absl::StrSplit(path.substr(root_.size()), '/', absl::SkipEmpty());
    for (const std::string& name : names) {
      ZEROD_ASSIGN_OR_RETURN(directory, directory.Child(name, io::Directory::IfMissing::kCreate));
    }
    return directory;
  }

  absl::StatusOr<checkpoint::WrittenPart> Write(const io::Directory& directory) {
    const auto read = [&](const std::string&,
                          std::span<const checkpoint::PartSource::Target> targets) {
      return Borrow([&](const Saver& saver) {
        const Store& store = saver.store_;
        for (const auto& [name, array, bytes] : targets) {
          const Chunk& chunk = *store.Find(store.layout().tensors()[name.tensor], name.chunk);
          ZEROD_RETURN_IF_ERROR(
              saver.snapshots_.Read(snapshot(), chunk, array, std::nullopt, bytes.data()));
        }
        return absl::OkStatus();
      });
    };
    const auto report = [&](uint64_t bytes) {
      v1::SnapshotReport answer;
      answer.set_written_bytes(bytes);
      Report(answer);
    };
    absl::StatusOr<checkpoint::WrittenPart> written =
        checkpoint::WritePart(directory, job_->layout, write_.write_part(),
                              {job_->primaries, kFrameBytes, read, report, has_spare_memory_});
    absl::MutexLock lock(&mutex_);
    buffers_.reset();
    return written;
  }

  // Returns whether the part is to be discarded. The coordinator's deadline bounds this wait, and
  // its loss gives the save up.
  bool AwaitDiscardOrPublish() {
    const auto is_decided = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return is_given_up_ || publish_.has_value();
    };
    absl::MutexLock lock(&mutex_, absl::Condition(&is_decided));
    return discards_;
  }

  const v1::SnapshotCommand write_;
  const std::string root_;
  const std::shared_ptr<Loan> loan_;
  const std::shared_ptr<checkpoint::HungThreads> hung_threads_;

  // Only the task's thread uses these two.
  std::optional<JobCopy> job_;
  bool has_spare_memory_ = false;

  absl::Mutex mutex_;
  std::optional<v1::Publish> publish_ ABSL_GUARDED_BY(mutex_);
  MemoryBudget::Reservation buffers_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<void> as_hung_thread_ ABSL_GUARDED_BY(mutex_);
  bool is_given_up_ ABSL_GUARDED_BY(mutex_) = false;
  bool discards_ ABSL_GUARDED_BY(mutex_) = false;
  bool has_ended_ ABSL_GUARDED_BY(mutex_) = false;
};

Saver::~Saver() {
  Close();
  absl::MutexLock lock(&mutex_);
  if (task_) task_->AwaitEnd(kCleanupTimeout);
}

void Saver::Queue(v1::SnapshotCommand command) {
  absl::MutexLock lock(&mutex_);
  if (command.has_write_part()) {
    if (task_) task_->GiveUp(/*discard=*/false);
    task_ = std::make_shared<Task>(std::move(command), *this);
    return std::thread([task = task_] { task->Run(); }).detach();
  }
  if (!task_ || task_->snapshot() != command.snapshot()) return;
  command.has_publish() ? task_->Publish(std::move(*command.mutable_publish()))
                        : task_->GiveUp(command.release().discard());
}

void Saver::GiveUp() {
  absl::MutexLock lock(&mutex_);
  if (task_) task_->GiveUp(/*discard=*/false);
}

void Saver::Close() {
  GiveUp();
  absl::MutexLock lock(&loan_->mutex);
  loan_->saver = nullptr;
}

}  // namespace zerod::server
