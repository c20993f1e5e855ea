#include "server/shard/gate.h"

#include <algorithm>

#include "common/deadline.h"
#include "common/messages.h"
#include "common/status.h"

namespace zerod::server {

void Gate::Exit::operator()(Gate* gate) const {
  absl::MutexLock lock(&gate->mutex_);
  --gate->in_flight_;
}

absl::StatusOr<Gate::Ticket> Gate::Enter(const v1::Request& request, size_t last_batch,
                                         std::span<const uint32_t> chunks, Check check) {
  absl::MutexLock lock(&mutex_);
  const auto may_try = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return MayTry(request, last_batch, chunks);
  };
  // The time of an update is not counted, since that is this daemon's own work and ends by itself.
  // Nor is the wait for a turn, which the coordinator times and ends.
  Deadline deadline(timeout_);
  while (!may_try()) {
    ZEROD_RETURN_IF_ERROR(check());
    if (mutex_.AwaitWithTimeout(absl::Condition(&may_try), Deadline::kSlice)) break;
    if (updated_.ready == updated_.done.size() && IsAhead(request.stamp()) &&
        !deadline.Continue().ok()) {
      return Fail(absl::StatusCode::kDeadlineExceeded, "the coordinator never announced term ",
                  request.stamp().term(), ", attempt ", request.stamp().attempt());
    }
  }
  ZEROD_RETURN_IF_ERROR(Admit(request));
  if (TakesTurns(request) && turns_.HasPassed(request.push(), chunks)) {
    return Fail(absl::StatusCode::kAlreadyExists, "the turn of micro-batch ",
                request.push().first_micro_batch(), " has passed");
  }
  ++in_flight_;
  return Ticket(this);
}

bool Gate::MayTry(const v1::Request& request, size_t last_batch,
                  std::span<const uint32_t> chunks) const {
  const size_t needed = request.has_fetch() ? last_batch + 1 : updated_.done.size();
  const bool is_of_weights = request.has_fetch() && request.fetch().slot().empty();
  const size_t ready = (is_of_weights ? readable_ : updated_).ready;
  return shut_ || (!IsAhead(request.stamp()) && ready >= needed &&
                   (!TakesTurns(request) || turns_.HasCome(request.push(), chunks)));
}

bool Gate::TakesTurns(const v1::Request& request) const {
  return request.push().in_order() && !is_void_ && !pushes_closed_ &&
         SameStamp(request.stamp(), stamp_) && members_.contains(request.member_id());
}

void Gate::EndTurn(const v1::Push& push, std::span<const uint32_t> chunks) {
  absl::MutexLock lock(&mutex_);
  turns_.Take(push, chunks);
}

bool Gate::IsAhead(const v1::Stamp& stamp) const {
  return stamp.job_id() == stamp_.job_id() && stamp.term() >= stamp_.term() &&
         stamp.attempt() >= stamp_.attempt() &&
         (stamp.term() > stamp_.term() || stamp.attempt() > stamp_.attempt());
}

absl::Status Gate::Admit(const v1::Request& request) {
  if (shut_) return absl::NotFoundError("the job has ended");
  if (!SameStamp(request.stamp(), stamp_)) {
    return Fail(absl::StatusCode::kAborted, "the stamp is stale: the job is at term ",
                stamp_.term(), ", attempt ", stamp_.attempt());
  }
  if (request.from_daemon()) {
    return writing_ ? Refused("the job's tensors are being written") : absl::OkStatus();
  }
  const auto found = members_.find(request.member_id());
  if (found == members_.end()) {
    return Fail(absl::StatusCode::kAborted, "trainer ", request.member_id(), " is not a member");
  }
  Member& member = found->second;
  if (request.has_write()) {
    return member.writer ? absl::OkStatus() : Refused("a write needs a grant");
  }
  if (writing_) return Refused("the job's tensors are being written");
  if (!request.has_push()) return absl::OkStatus();
  if (pushes_closed_) return Refused("the attempt is sealed");
  if (request.push().sequence() <= member.sequence) {
    return Fail(absl::StatusCode::kAlreadyExists, "push ", request.push().sequence(),
                " does not follow push ", member.sequence);
  }
  member.sequence = request.push().sequence();
  return absl::OkStatus();
}

bool Gate::WasRemoved(std::optional<uint64_t> member_id) {
  absl::MutexLock lock(&mutex_);
  return shut_ || (member_id && *member_id <= highest_member_ && !members_.contains(*member_id));
}

void Gate::ClosePushes() {
  absl::MutexLock lock(&mutex_);
  pushes_closed_ = true;
  Drain();
}

void Gate::Advance(const v1::Stamp& stamp, const v1::Roster& roster) {
  absl::MutexLock lock(&mutex_);
  const bool is_new_attempt = std::exchange(stamp_, stamp).attempt() != stamp.attempt();
  is_void_ = roster.is_void();
  pushes_closed_ = false;
  writing_ = !roster.writers().empty();
  const auto before = std::exchange(members_, {});
  for (uint64_t id : roster.members()) {
    const auto known = before.find(id);
    members_[id].sequence = is_new_attempt || known == before.end() ? 0 : known->second.sequence;
    highest_member_ = std::max(highest_member_, id);
  }
  for (uint64_t id : roster.writers()) members_[id].writer = true;

  updated_.ready = readable_.ready = 0;
  Drain();
  if (is_new_attempt) turns_.Reset();
  for (Frontier* each : {&updated_, &readable_}) each->done.assign(each->done.size(), false);
}

void Gate::FinishAll() {
  absl::MutexLock lock(&mutex_);
  updated_.ready = readable_.ready = updated_.done.size();
}

void Gate::FinishBatch(size_t batch) {
  absl::MutexLock lock(&mutex_);
  updated_.Finish(batch);
  readable_.Finish(batch);
}

void Gate::PublishBatch(size_t batch) {
  absl::MutexLock lock(&mutex_);
  readable_.Finish(batch);
}

void Gate::Frontier::Finish(size_t batch) {
  done[batch] = true;
  while (ready < done.size() && done[ready]) ++ready;
}

void Gate::Shut() {
  absl::MutexLock lock(&mutex_);
  shut_ = true;
}

// A frame in flight waits only for the tier or for a snapshot, and both have deadlines.
void Gate::Drain() {
  mutex_.Await(absl::Condition(
      +[](int* in_flight) { return *in_flight == 0; }, &in_flight_));
}

}  // namespace zerod::server
