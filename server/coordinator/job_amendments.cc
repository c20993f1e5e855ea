// Amendments: how a job gets more tensors, and starts to train frozen ones.
//
// Every daemon first reserves what its new shard needs, so a refusal changes nothing. Then each
// moves its state across. No chunk changes its daemon.
#include <algorithm>

#include "common/messages.h"
#include "common/status.h"
#include "server/coordinator/agreement.h"
#include "server/coordinator/job.h"
#include "server/coordinator/placement/gpu_limits.h"
#include "server/coordinator/placement/planner.h"

namespace zerod::server {

absl::Status Job::OnAmend(Trainer& trainer, const v1::Amend& amend) {
  if (!membership_.AnyMemberIs(State::kAmending)) {
    ZEROD_ASSIGN_OR_RETURN(Layout layout, CheckAmend(setup_.spec, amend));
    amendment_ = {.amend = amend, .layout = std::move(layout)};
  } else if (const auto difference = SpecDifference(amendment_->amend.spec(), amend.spec());
             difference || !std::ranges::equal(amend.sources(), amendment_->amend.sources())) {
    amendment_->refusal.Update(
        Refused(trainer.Name(), " changed its model in another way than ",
                "the others: ", difference.value_or("other tensors are new")));
  }
  trainer.Become(State::kAmending);
  return absl::OkStatus();
}

void Job::BeginAmendment() {
  for (const Trainer* member : membership_.members()) {
    if (member->state == State::kAmending) continue;
    amendment_->refusal.Update(Refused("some trainers changed which parameters there are or are ",
                                       "trained, but ", member->Name(), " did not"));
  }
  Enter(Phase::kAmending);
}

bool Job::AdvanceAmendment() {
  Amendment& amendment = *amendment_;
  if (!awaited_shards_.empty()) return false;
  if (amendment.stage == Amendment::Stage::kMoving) {
    AssignRoles();
    SendRoster();
    EndAmendment();
    return true;
  }
  if (membership_.members().empty()) amendment.refusal.Update(absl::CancelledError());
  if (amendment.stage == Amendment::Stage::kPreparing) {
    v1::DaemonCommand command;
    command.mutable_replace_shard()->set_commit(amendment.refusal.ok());
    if (amendment.refusal.ok()) {
      AdoptAmendment();
      Announce(std::move(command));
    } else {
      EndAmendment();
      ToShards(std::move(command));
    }
    return true;
  }
  if (amendment.refusal.ok()) {
    if (!readers_.MakeWay() || journal_.is_busy()) return false;
    std::vector<Room> rooms;
    rooms.reserve(setup_.shards.size());
    for (const JobSetup::Shard& shard : setup_.shards)
      rooms.push_back(context_.room_on(shard.daemon));
    absl::StatusOr<JobSetup> next = ExtendJob(setup_, GpuLimitsOf(membership_.members(), setup_),
                                              amendment.amend, amendment.layout, rooms);
    if (amendment.refusal = next.status(); next.ok()) {
      amendment.next = *std::move(next);
      amendment.stage = Amendment::Stage::kPreparing;
      CreateShards(amendment.next, &amendment.amend);
      return true;
    }
  }
  EndAmendment();
  return true;
}

void Job::AdoptAmendment() {
  const absl::Status changed =
      Fail(absl::StatusCode::kAborted, "the tensors of job '", name(), "' have changed");
  readers_.EndSnapshots(changed);
  while (!membership_.joiners().empty()) Remove(*membership_.joiners().front(), changed);

  if (amendment_->next.spec.groups() != setup_.spec.groups()) {
    for (Trainer* member : membership_.members()) member->group_settings.clear();
  }
  setup_ = std::move(amendment_->next);
  record_.description = std::exchange(*setup_.spec.mutable_description(), {});
  has_new_setup_ = true;
  const std::vector<uint64_t> counts = std::exchange(record_.update_counts, {});
  for (const int32_t source : amendment_->amend.sources()) {
    const size_t id = record_.update_counts.size();
    if (source < 0) added_.Add(id);
    const bool is_frozen = setup_.layout.tensors()[id].kind() == v1::TENSOR_KIND_FROZEN;
    record_.update_counts.push_back(source < 0 || is_frozen ? 0 : counts[source]);
  }
  RaiseStamp();
  Forgive();
  TakeCheckpoint();
  if (!checkpoint_.empty()) readers_.NoteCheckpointLost();
  checkpoint_.clear();  // it is of other tensors
  for (size_t shard = 0; shard < setup_.shards.size(); ++shard) awaited_shards_.insert(shard);
  amendment_->stage = Amendment::Stage::kMoving;
  outbox_.Note(LogLevel::kInfo, "job '", name(), "' now trains ",
               setup_.layout.trainable_elements(), " parameters");
}

void Job::EndAmendment() {
  for (Trainer* member : membership_.members()) {
    if (member->state != State::kAmending) continue;
    member->Become(State::kComputing);
    v1::Amended& answer = *To(*member).mutable_amended();
    if (amendment_->refusal.ok()) {
      *answer.mutable_admitted() = Admission(*member);
    } else {
      member->holds_step = false;  // it has pushed nothing, and may never
      *answer.mutable_error() = ToProto(amendment_->refusal);
    }
  }
  amendment_.reset();
  Enter(Phase::kComputing);
}

}  // namespace zerod::server
