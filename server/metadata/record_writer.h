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
  // As in Outbox.
  using Records = std::vector<std::pair<std::string, std::optional<v1::StoredJob>>>;
  // With OK: all records up to that ticket are durable. ABORTED is final. After any other error it
  // tries again.
  using Report = std::function<void(uint64_t ticket, const absl::Status&)>;

  // Unless it `insists` on all, a record that is not journaled holds nothing up, since an outdated
  // one matches no shard. If it fails it counts as durable, and is tried again from time to time.
  RecordWriter(std::unique_ptr<Metadata> metadata, bool insists, Report report);
  // Waits for a write that is under way, and drops the rest.
  ~RecordWriter();

  // Returns their ticket. Tickets rise from 1.
  uint64_t Submit(Records records);
  // As in Metadata. It is up to date when a report is made.
  v1::RecordOrigin origin();
  // Why each record that holds nothing up is still unwritten.
  std::vector<std::string> Faults();

 private:
  using Batch = std::map<std::string, std::optional<v1::StoredJob>>;

  void Run();
  // Leaves in it what is still to be written.
  absl::Status Write(Batch& batch);

  const std::unique_ptr<Metadata> metadata_;
  const bool insists_;
  const Report report_;
  Batch postponed_;  // the thread's
  absl::Mutex mutex_;
  std::map<std::string, std::string> faults_ ABSL_GUARDED_BY(mutex_);  // of the postponed ones
  v1::RecordOrigin origin_ ABSL_GUARDED_BY(mutex_);
  Batch waiting_ ABSL_GUARDED_BY(mutex_);
  uint64_t ticket_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stops_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace zerod::server
