#include "server/metadata/record_writer.h"

#include "server/log.h"

namespace zerod::server {
namespace {

constexpr absl::Duration kPauseBeforeRewrite = absl::Milliseconds(100);
constexpr absl::Duration kPauseBeforePostponed = absl::Milliseconds(500);

}  // namespace

RecordWriter::RecordWriter(std::unique_ptr<Metadata> metadata, bool requires_all, Report report)
    : metadata_(std::move(metadata)),
      requires_all_(requires_all),
      report_(std::move(report)),
      origin_(metadata_->origin()),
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
    if (older && record) {
      Supersede(*older, *std::move(record));
    } else {
      older = std::move(record);
    }
  }
  return ++ticket_;
}

v1::RecordOrigin RecordWriter::origin() {
  absl::MutexLock lock(&mutex_);
  return origin_;
}

std::vector<std::string> RecordWriter::Faults() {
  absl::MutexLock lock(&mutex_);
  std::vector<std::string> faults;
  faults.reserve(faults_.size());
  for (const auto& [name, fault] : faults_) faults.push_back(fault);
  return faults;
}

absl::Status RecordWriter::Write(Batch& batch) {
  while (!batch.empty()) {
    const auto& [name, record] = *batch.begin();
    absl::Status status = record ? metadata_->WriteJob(*record) : metadata_->RemoveJob(name);
    if (!status.ok() && (requires_all_ || (record && record->parked().is_journaled())))
      return status;
    absl::MutexLock lock(&mutex_);
    origin_ = metadata_->origin();
    if (status.ok()) {
      faults_.erase(name);
      batch.erase(batch.begin());
      continue;
    }
    const std::string fault =
        absl::StrCat("the record of job '", name, "' is out of date: ", status.message());
    if (faults_.insert_or_assign(name, fault).second) Log(LogLevel::kError, fault);
    postponed_.insert(batch.extract(batch.begin()));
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
        mutex_.AwaitWithTimeout(absl::Condition(&has_work), postponed_.empty()
                                                                ? absl::InfiniteDuration()
                                                                : kPauseBeforePostponed);
        batch.swap(waiting_);
        batch.merge(std::exchange(postponed_, {}));  // A newer record wins.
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
