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

  // Unless it `insists` on all, a record that is not journaled is tried once: an outdated one
  // matches no shard, so at worst a restart goes back to an older checkpoint.
  RecordWriter(std::unique_ptr<Metadata> metadata, bool insists, Report report);
  // Waits for a write that is under way, and drops the rest.
  ~RecordWriter();

  // Returns their ticket. Tickets rise from 1.
  uint64_t Submit(Records records);

 private:
  using Batch = std::map<std::string, std::optional<v1::StoredJob>>;

  void Run();
  // Leaves in it what is still to be written.
  absl::Status Write(Batch& batch);

  const std::unique_ptr<Metadata> metadata_;
  const bool insists_;
  const Report report_;
  absl::Mutex mutex_;
  Batch waiting_ ABSL_GUARDED_BY(mutex_);
  uint64_t ticket_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stops_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace zerod::server
