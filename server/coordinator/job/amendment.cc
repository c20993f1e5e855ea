#include "server/coordinator/job/amendment.h"

#include <algorithm>
#include <utility>

#include "common/messages.h"
#include "common/status.h"
#include "server/coordinator/job/agreement.h"
#include "server/coordinator/placement/planner.h"

namespace zerod::server {

absl::Status Amendment::OnAmend(Trainer& member, const v1::Amend& amend) {
  if (!membership_.AnyMemberIs(Trainer::State::kAmending)) {
    ZEROD_ASSIGN_OR_RETURN(Layout layout, CheckAmend(setup_.spec, amend));
    proposal_ = {amend, std::move(layout)};
  } else if (const auto difference = SpecDifference(proposal_->amend.spec(), amend.spec());
             difference || !std::ranges::equal(amend.sources(), proposal_->amend.sources())) {
    proposal_->disagreement.Update(Refused(member.Name(),
                                           " changed its model in another way than the others: ",
                                           difference.value_or("other tensors are new")));
  }
  member.Become(Trainer::State::kAmending);
  return absl::OkStatus();
}

absl::Status Amendment::CheckAgreement() const {
  ZEROD_RETURN_IF_ERROR(proposal_->disagreement);
  for (const Trainer* member : membership_.members()) {
    if (member->state == Trainer::State::kAmending) continue;
    return Refused("some trainers changed which parameters there are or are trained, but ",
                   member->Name(), " did not");
  }
  return absl::OkStatus();
}

absl::Status Amendment::Prepare(Reconfiguration::Plan& plan) {
  std::vector<Room> rooms;
  rooms.reserve(setup_.shards.size());
  for (const JobSetup::Shard& shard : setup_.shards)
    rooms.push_back(context_.room_on(shard.daemon));
  plan.daemons = setup_.Daemons();
  ZEROD_ASSIGN_OR_RETURN(plan.next, ExtendJob(setup_, GpuLimitsOf(membership_.members(), setup_),
                                              proposal_->amend, proposal_->layout, rooms));
  *plan.create.mutable_sources() = proposal_->amend.sources();
  return absl::OkStatus();
}

void Amendment::Switch(const JobSetup& next) {
  const absl::Status changed =
      Fail(absl::StatusCode::kAborted, "the tensors of job '", setup_.name, "' have changed");
  readers_.EndSnapshots(changed);
  while (!membership_.joiners().empty()) removals_.Remove(*membership_.joiners().front(), changed);
  if (next.spec.groups() != setup_.spec.groups()) {
    for (Trainer* member : membership_.members()) member->group_settings.clear();
  }
  ledger_.Amend(proposal_->amend, setup_.layout, next.layout);
  attempt_.ClearVoid();
  outbox_.Note(LogLevel::kInfo, "job '", setup_.name, "' now trains ",
               next.layout.trainable_elements(), " parameters");
}

void Amendment::Finish(const absl::Status& status, const std::set<PeerId>& /*full*/) {
  if (status.ok()) attempt_.SendRoster();
  for (Trainer* member : membership_.members()) {
    if (member->state != Trainer::State::kAmending) continue;
    member->Become(Trainer::State::kComputing);
    v1::Amended& answer = *To(*member).mutable_amended();
    if (status.ok()) {
      *answer.mutable_admitted() = admissions_.AdmissionOf(*member);
    } else {
      member->holds_step = false;  // It has pushed nothing, and may never push.
      *answer.mutable_error() = ToProto(status);
    }
  }
  proposal_.reset();
}

}  // namespace zerod::server
