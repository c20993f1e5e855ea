#include "server/coordinator/job_table.h"

#include <algorithm>
#include <utility>

#include "common/status.h"
#include "common/text.h"

namespace zerod::server {

absl::Status NoSuchJob(const std::string& name) {
  return Fail(absl::StatusCode::kNotFound, "there is no job '", name, "'");
}

Job* JobTable::Named(const std::string& name) const {
  for (const auto& [id, job] : live_) {
    if (job->name() == name) return job.get();
  }
  return nullptr;
}

Job* JobTable::WithId(const std::string& id) const {
  const auto found = live_.find(id);
  return found == live_.end() ? nullptr : found->second.get();
}

Job* JobTable::Of(PeerId peer) const {
  const auto found = job_of_.find(peer);
  return found == job_of_.end() ? nullptr : found->second;
}

const v1::StoredJob* JobTable::Lost(const std::string& name) const {
  const auto found = lost_.find(name);
  return found == lost_.end() ? nullptr : &found->second.record;
}

absl::Status JobTable::CheckOwner(const std::string& name, const Caller& caller) const {
  const Job* const live = Named(name);
  const v1::StoredJob* const lost = Lost(name);
  if ((live == nullptr || caller.MayReach(live->setup().owner())) &&
      (lost == nullptr || caller.MayReach(lost->owner().name()))) {
    return absl::OkStatus();
  }
  return Fail(absl::StatusCode::kPermissionDenied, "job '", name, "' belongs to another token");
}

Job& JobTable::Add(std::unique_ptr<Job> job) {
  if (const Job* const old = Named(job->name()); old != nullptr && !old->ended()) {
    for (const auto& [peer, its_job] : job_of_) {
      if (its_job != old) continue;
      // On ALREADY_EXISTS a trainer attaches again at once.
      const auto code =
          old->IsReader(peer) ? absl::StatusCode::kUnavailable : absl::StatusCode::kAlreadyExists;
      outbox_.ended.emplace_back(peer, Fail(code, "the job's record has just been replaced"));
    }
    live_.erase(std::string(old->id()));
  }
  std::unique_ptr<Job>& entry = live_[job->id()];
  entry = std::move(job);
  return *entry;
}

void JobTable::ForgetLost(const std::string& name) {
  outbox_.records.emplace_back(name, std::nullopt);
  lost_.erase(outbox_.records.back().first);
}

void JobTable::Tick(absl::Duration elapsed) {
  for (auto next = lost_.begin(); next != lost_.end();) {
    auto& [name, lost] = *next++;
    lost.age += elapsed;
    if (lost.age >= kLeasesOfGrace * lease_) lost.record.clear_trainers();
    if (lost.record.ephemeral() && lost.age >= absl::Hours(1)) ForgetLost(name);
  }
  for (const auto& [id, job] : live_) job->Tick(elapsed);
}

void JobTable::Sweep() {
  for (const auto& [id, job] : live_) {
    if (job->state().has_weights) lost_.erase(job->name());
    if (job->rollback_record()) AddLost(*job->rollback_record());
  }
  for (const auto& [peer, why] : outbox_.ended) job_of_.erase(peer);
  std::erase_if(live_, [](const auto& entry) { return entry.second->ended(); });
}

void JobTable::Describe(const Caller& caller, v1::ClusterStatus& status) const {
  for (const auto& [id, job] : live_) {
    if (caller.MayReach(job->setup().owner())) *status.add_jobs() = job->Describe();
  }
  for (const auto& [name, lost] : lost_) {
    if (Named(name) != nullptr || !caller.MayReach(lost.record.owner().name())) continue;
    v1::JobStatus& row = *status.add_jobs();
    row.set_name(name);
    row.set_ephemeral(lost.record.ephemeral());
    row.set_phase("lost");
    row.set_owner(lost.record.owner().name());
    row.set_last_checkpoint(lost.record.checkpoint());
  }
  // These two fields hold a client's text, which may have control characters.
  for (v1::JobStatus& row : *status.mutable_jobs()) {
    row.set_last_checkpoint(Printable(row.last_checkpoint()));
    row.set_last_save_error(Printable(row.last_save_error()));
  }
  std::sort(status.mutable_jobs()->begin(), status.mutable_jobs()->end(),
            [](const v1::JobStatus& a, const v1::JobStatus& b) { return a.name() < b.name(); });
}

}  // namespace zerod::server
