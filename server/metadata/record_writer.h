// Makes records durable on a thread of its own, so that the coordinator goes on answering
// meanwhile.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/metadata/metadata.h"

namespace zerod::server {

// A job's records that wait together are written as one. Thread-safe.
class RecordWriter {
 public:
  // This is the type of Outbox::records.
  using Records = std::vector<std::pair<std::string, std::optional<v1::StoredJob>>>;
  // An OK status says that all records up to that ticket are durable. ABORTED is final. After any
  // other error the writer tries again.
  using Report = std::function<void(uint64_t ticket, const absl::Status&)>;

  // Unless it `requires_all`, a record that is not journaled holds nothing up, since an outdated
  // one matches no shard. If its write fails, it is reported as durable and retried periodically.
  RecordWriter(std::unique_ptr<Metadata> metadata, bool requires_all, Report report);
  // Waits for a write that is under way, and drops the rest.
  ~RecordWriter();

  // Returns the records' ticket. Tickets rise from 1.
  uint64_t Submit(Records records);
  // Returns Metadata::origin, which is up to date whenever a report is made.
  v1::RecordOrigin origin();
  // Returns the error of each record whose write has been postponed.
  std::vector<std::string> Faults();

 private:
  using Batch = std::map<std::string, std::optional<v1::StoredJob>>;

  void Run();
  // Removes from `batch` each record that it has written or postponed.
  absl::Status Write(Batch& batch);

  const std::unique_ptr<Metadata> metadata_;
  const bool requires_all_;
  const Report report_;
  Batch postponed_;  // Only the thread uses it.
  absl::Mutex mutex_;
  std::map<std::string, std::string> faults_ ABSL_GUARDED_BY(mutex_);  // by postponed job
  v1::RecordOrigin origin_ ABSL_GUARDED_BY(mutex_);
  Batch waiting_ ABSL_GUARDED_BY(mutex_);
  uint64_t ticket_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stops_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace zerod::server
