// A cluster's live and lost jobs, and the job that each stream belongs to.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "common/security/tokens.h"
#include "server/coordinator/job/job.h"

namespace zerod::server {

absl::Status NoSuchJob(const std::string& name);

class JobTable {
 public:
  JobTable(absl::Duration lease, Outbox& outbox) : lease_(lease), outbox_(outbox) {}

  // Returns the jobs by id, including those that have ended since the last Sweep.
  const std::map<std::string, std::unique_ptr<Job>>& live() const { return live_; }
  // Each of these four returns null if there is none.
  Job* Named(const std::string& name) const;
  Job* WithId(const std::string& id) const;
  Job* Of(PeerId peer) const;
  // A lost job has lost its shards, and can only roll back to its checkpoint.
  const v1::StoredJob* Lost(const std::string& name) const;
  size_t size() const { return live_.size() + lost_.size(); }
  // Refuses a caller who may not reach the live or lost job of that name, if there is one.
  absl::Status CheckOwner(const std::string& name, const Caller& caller) const;

  // The job replaces any live job of the same name, and ends that one's streams. The shards of the
  // replaced job are not told.
  Job& Add(std::unique_ptr<Job> job);
  void AddLost(const v1::StoredJob& record) { lost_[record.name()] = {record}; }
  // This also removes the job's record.
  void ForgetLost(const std::string& name);
  void Bind(PeerId peer, Job& job) { job_of_[peer] = &job; }
  void Tick(absl::Duration elapsed);
  // Forgets the streams that the outbox ends, and the jobs that have ended.
  void Sweep();

  void Describe(const Caller& caller, v1::ClusterStatus& status) const;

 private:
  struct LostJob {
    v1::StoredJob record;
    absl::Duration age;
  };

  const absl::Duration lease_;
  Outbox& outbox_;
  std::map<std::string, std::unique_ptr<Job>> live_;
  std::map<std::string, LostJob> lost_;  // by name
  std::map<PeerId, Job*> job_of_;
};

}  // namespace zerod::server
