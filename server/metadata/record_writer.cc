#include "server/metadata/record_writer.h"

#include "server/log.h"

namespace zerod::server {
namespace {

constexpr absl::Duration kPauseBeforeRewrite = absl::Milliseconds(100);

}  // namespace

RecordWriter::RecordWriter(std::unique_ptr<Metadata> metadata, bool insists, Report report)
    : metadata_(std::move(metadata)),
      insists_(insists),
      report_(std::move(report)),
      thread_([this] { Run(); }) {}

RecordWriter::~RecordWriter() {
  {
    absl::MutexLock lock(&mutex_);
    stops_ = true;
  }
  thread_.join();
}

uint64_t RecordWriter::Submit(Records records) {
  absl::MutexLock lock(&mutex_);
  for (auto& [name, record] : records) {
    std::optional<v1::StoredJob>& older = waiting_[name];
    older&& record ? Supersede(*older, *std::move(record)) : void(older = std::move(record));
  }
  return ++ticket_;
}

absl::Status RecordWriter::Write(Batch& batch) {
  for (; !batch.empty(); batch.erase(batch.begin())) {
    const auto& [name, record] = *batch.begin();
    absl::Status status = record ? metadata_->WriteJob(*record) : metadata_->RemoveJob(name);
    if (status.ok()) continue;
    if (insists_ || (record && record->parked().is_journaled())) return status;
    Log(LogLevel::kError, "job '", name, "': ", status.message());
  }
  return absl::OkStatus();
}

void RecordWriter::Run() {
  const auto has_work = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stops_ || !waiting_.empty();
  };
  Batch batch;
  for (uint64_t ticket = 0;;) {
    {
      absl::MutexLock lock(&mutex_);
      if (batch.empty()) {
        mutex_.Await(absl::Condition(&has_work));
        batch.swap(waiting_);
        ticket = ticket_;
      } else {
        mutex_.AwaitWithTimeout(absl::Condition(&stops_), kPauseBeforeRewrite);
      }
      if (stops_) return;
    }
    const absl::Status status = Write(batch);
    report_(ticket, status);
    if (absl::IsAborted(status)) return;
  }
}

}  // namespace zerod::server
