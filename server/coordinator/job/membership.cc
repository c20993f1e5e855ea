#include "server/coordinator/job/membership.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "common/protocol.h"
#include "common/status.h"

namespace zerod::server {
namespace {

bool IsIncumbent(const Trainer* trainer) { return trainer->member_id > 0 || trainer->returns; }

bool JoinsWithTeam(const Trainer& joiner) { return !joiner.team.empty() && !joiner.resumes_at; }

void Lower(uint64_t& allowance_bytes, uint64_t bytes) {
  if (allowance_bytes == 0 || bytes < allowance_bytes) allowance_bytes = bytes;
}

bool HasGpu(const JobSetup& job, const std::string& uuid) {
  return std::ranges::any_of(job.placement.daemons(), [&](const v1::Endpoint& daemon) {
    return std::ranges::count(daemon.gpus(), uuid, &v1::Gpu::uuid) > 0;
  });
}

}  // namespace

v1::GpuLimits GpuLimitsOf(std::span<Trainer* const> trainers, const JobSetup& job) {
  if (trainers.empty()) return job.gpu_limits;
  v1::GpuLimits limits;
  uint64_t allowance_bytes = 0;
  uint64_t least_released = 0;
  bool all_release = true;
  for (const Trainer* trainer : trainers) {
    least_released = std::max(least_released, trainer->least_released_elements);
    all_release &= trainer->least_released_elements > 0;
    const v1::GpuAllowance& own = trainer->gpu_allowance;
    if (own.bytes() == 0) continue;
    Lower(allowance_bytes, own.bytes());
    if (HasGpu(job, own.uuid()))
      Lower((*limits.mutable_own_allowance_bytes())[own.uuid()], own.bytes());
  }
  limits.set_allowance_bytes(allowance_bytes);
  if (allowance_bytes == 0) limits = job.gpu_limits;
  limits.set_least_released_elements(all_release ? least_released : 0);
  return limits;
}

std::optional<std::string> SettingsDifference(const std::string& settings,
                                              const std::string& group_settings,
                                              const v1::Attach& attach) {
  const auto phrase = [&](const std::string& theirs, const std::string& own) {
    return absl::StrCat("job '", attach.job(), "' is being trained with ", theirs,
                        ", but this trainer has ", own);
  };
  if (settings != attach.settings()) return phrase(settings, attach.settings());
  const std::string& groups = attach.group_settings();
  if (groups.empty() || group_settings.empty() || groups == group_settings) return std::nullopt;
  return phrase(group_settings, groups);
}

std::string Trainer::Name() const {
  return absl::StrCat(member_id > 0 ? absl::StrCat("trainer ", member_id) : "a trainer", " (rank ",
                      rank, ", pid ", pid, " on ", host, ")");
}

bool Trainer::IsWaiting(JobPhase phase) const {
  if (state == State::kSealed) return phase != JobPhase::kCommitting || commit || reopen;
  if (state == State::kComputing) return awaits_turn;
  return state != State::kWriting;
}

v1::HeartbeatReply& Membership::Notify(const Trainer& trainer) {
  v1::HeartbeatReply& reply = *outbox_.ToTrainer(trainer.peer).mutable_heartbeat_reply();
  reply.set_lease_s(absl::ToDoubleSeconds(lease_));
  reply.set_team_loss(trainer.team_loss);
  return reply;
}

absl::Status Membership::Arrive(PeerId peer, const v1::Attach& attach) {
  if (trainers_.size() >= kMaxTrainers) {
    return Fail(absl::StatusCode::kResourceExhausted, "the job has ", kMaxTrainers, " trainers");
  }
  // Trainers that were started by hand have no launch: they count as one until training begins.
  const auto same_launch = [&](const auto& entry) {
    return entry.second.launch == attach.launch() && (!attach.launch().empty() || Missing() > 0);
  };
  if (!empty() && std::none_of(trainers_.begin(), trainers_.end(), same_launch)) {
    ZEROD_RETURN_IF_ERROR(CheckOtherLaunch(attach));
  }
  Trainer& trainer =
      trainers_[peer] = {.peer = peer,
                         .rank = attach.rank(),
                         .host = attach.host(),
                         .pid = attach.pid(),
                         .launch = attach.launch(),
                         .settings = attach.settings(),
                         .group_settings = attach.group_settings(),
                         .team = attach.team(),
                         .team_size = attach.team_size(),
                         .deterministic = attach.deterministic(),
                         .always_resumes = attach.always_resumes(),
                         .returns = !attach.cohort().empty(),
                         .quorum = HasIncumbents() ? 1 : attach.min_trainers(),
                         .timeout = absl::Seconds(attach.step_timeout_s()),
                         .forced_transport = attach.forced_transport(),
                         .least_released_elements = attach.gpu_limits().least_released_elements()};
  joiners_.push_back(&trainer);
  if (attach.has_resumes()) trainer.resumes_at = attach.resumes();
  if (JoinsWithTeam(trainer)) ++team_arrivals_[trainer.team];
  return absl::OkStatus();
}

absl::Status Membership::CheckOtherLaunch(const v1::Attach& attach) const {
  const Trainer& present = trainers_.begin()->second;
  const bool may_join = attach.elastic() || !attach.cohort().empty();
  std::optional<std::string> difference;
  // Another joiner's group_settings count only if there is no incumbent for it to follow.
  const bool starts_afresh = attach.cohort().empty() && !HasIncumbents();
  for (const auto& [peer, trainer] : trainers_) {
    const bool compares_groups = starts_afresh || IsIncumbent(&trainer);
    difference =
        SettingsDifference(trainer.settings, compares_groups ? trainer.group_settings : "", attach);
    if (difference) break;
  }
  if (may_join && !difference) return absl::OkStatus();
  // Silent trainers may be dead, with forked children holding their connections open.
  if (std::all_of(trainers_.begin(), trainers_.end(), [](const auto& entry) {
        return entry.second.silent >= absl::Seconds(2 * kHeartbeatPeriodS);
      })) {
    return Fail(absl::StatusCode::kAlreadyExists, "job '", attach.job(), "' still has ",
                present.Name(), ", which is silent");
  }
  if (may_join && difference) return Refused(*difference);
  return Refused("another launch is training job '", attach.job(), "', with ", present.Name(),
                 "; choose another name, or set zerod.elastic to train it together");
}

bool Membership::HasIncumbents() const {
  return !members_.empty() || std::ranges::any_of(joiners_, IsIncumbent);
}

size_t Membership::Missing() const {
  if (HasIncumbents()) return 0;
  size_t quorum = joiners_.size();
  for (const Trainer* joiner : joiners_) quorum = std::max<size_t>(quorum, joiner->quorum);
  return quorum - joiners_.size();
}

bool Membership::AwaitsTeammates(const Trainer& joiner) const {
  return JoinsWithTeam(joiner) && team_arrivals_.at(joiner.team) < joiner.team_size;
}

std::vector<Trainer*> Membership::Teammates(const Trainer& trainer) const {
  const bool is_member = trainer.member_id > 0;
  if (is_member ? trainer.team.empty() : !JoinsWithTeam(trainer)) return {};
  std::vector<Trainer*> teammates = is_member ? members_ : joiners_;
  std::erase_if(teammates, [&](const Trainer* other) {
    return other == &trainer || other->team != trainer.team ||
           !(is_member || JoinsWithTeam(*other));
  });
  return teammates;
}

bool Membership::HasOnlyTeamOf(const Trainer& member) const {
  return std::ranges::all_of(members_,
                             [&](const Trainer* other) { return other->team == member.team; });
}

const Trainer* Membership::MemberOfPartialTeam() const {
  std::map<std::string_view, uint32_t> sizes;
  for (const Trainer* member : members_) ++sizes[member->team];
  const auto found = std::ranges::find_if(members_, [&](const Trainer* member) {
    return !member->team.empty() && sizes[member->team] < member->team_size;
  });
  return found == members_.end() ? nullptr : *found;
}

bool Membership::IsStepHeld() const {
  return std::ranges::any_of(members_, [this](const Trainer* member) {
    // A script can no more repeat a write or a load than it can repeat a batch.
    const bool writes = member->state == Trainer::State::kOffering ||
                        member->state == Trainer::State::kWriting ||
                        member->state == Trainer::State::kWritten;
    return (member->holds_step || writes) && member->team_loss.empty() && member->silent < lease_;
  });
}

bool Membership::CanAllResume() const {
  return std::ranges::all_of(members_, [](const Trainer* member) {
    return member->always_resumes && member->state == Trainer::State::kComputing &&
           !member->holds_step && (member->is_displaced || !member->transports.empty());
  });
}

bool Membership::HasQuorum() const {
  return !joiners_.empty() && Missing() == 0 &&
         std::none_of(joiners_.begin(), joiners_.end(),
                      [&](const Trainer* joiner) { return AwaitsTeammates(*joiner); });
}

std::vector<Trainer*> Membership::Admit(bool only_resuming) {
  // Joiners are sorted by rank, but the ranks of each team stay together.
  std::map<std::string, uint32_t> lowest_rank;
  for (const Trainer* joiner : joiners_) {
    uint32_t& lowest = lowest_rank.try_emplace(joiner->team, joiner->rank).first->second;
    lowest = std::min(lowest, joiner->rank);
  }
  std::ranges::stable_sort(joiners_, {}, [&](const Trainer* joiner) {
    const uint32_t place = joiner->team.empty() ? joiner->rank : lowest_rank[joiner->team];
    return std::tuple(place, std::string_view(joiner->team), joiner->rank);
  });
  std::set<std::string> known_settings;
  for (const Trainer* trainer : All()) {
    if (IsIncumbent(trainer)) known_settings.insert(trainer->group_settings);
  }
  const bool has_incumbents = HasIncumbents();
  known_settings.erase("");
  std::vector<Trainer*> admitted;
  for (Trainer* joiner : joiners_) {
    if (joiner->resumes_at || !(only_resuming || AwaitsTeammates(*joiner))) {
      admitted.push_back(joiner);
    }
  }
  for (Trainer* joiner : admitted) {
    StopJoining(*joiner);
    if (has_incumbents) {
      joiner->must_follow = !joiner->returns && !known_settings.contains(joiner->group_settings);
    }
    if (joiner->must_follow) joiner->group_settings.clear();
    if (joiner->resumes_at && reserved_places_ > 0) --reserved_places_;
    joiner->member_id = ++last_member_id_;
    joiner->Become(Trainer::State::kComputing);
    members_.push_back(joiner);
  }
  return admitted;
}

void Membership::StopJoining(Trainer& joiner) {
  if (std::erase(joiners_, &joiner) == 0 || !JoinsWithTeam(joiner)) return;
  if (--team_arrivals_.at(joiner.team) == 0) team_arrivals_.erase(joiner.team);
}

void Membership::Erase(PeerId peer) {
  Trainer* const trainer = Find(peer);
  if (trainer == nullptr) return;
  std::erase(members_, trainer);
  StopJoining(*trainer);
  trainers_.erase(peer);
}

void Membership::Dismiss(const Trainer& trainer, const absl::Status& why) {
  outbox_.ended.emplace_back(trainer.peer, why);
  Erase(trainer.peer);
}

void Membership::ReservePlace() {
  ++reserved_places_;
  reserved_for_ = lease_;
}

void Membership::Tick(absl::Duration elapsed) {
  if (reserved_places_ > 0 && (reserved_for_ -= elapsed) <= absl::ZeroDuration())
    reserved_places_ = 0;
}

void Membership::AwaitReturns(uint32_t trainers) {
  returning_ = std::max(returning_, trainers);
  grace_ = kLeasesOfGrace * lease_;
}

void Membership::TickReturns(absl::Duration elapsed) {
  if (returning_ == 0) return;
  if (!empty()) grace_ = std::min(grace_, lease_);
  if ((grace_ -= elapsed) <= absl::ZeroDuration()) returning_ = 0;
}

Trainer* Membership::Find(PeerId peer) {
  const auto found = trainers_.find(peer);
  return found == trainers_.end() ? nullptr : &found->second;
}

std::vector<Trainer*> Membership::All() const {
  std::vector<Trainer*> all = members_;
  all.insert(all.end(), joiners_.begin(), joiners_.end());
  return all;
}

bool Membership::AnyMemberIs(Trainer::State state) const {
  return std::any_of(members_.begin(), members_.end(),
                     [state](const Trainer* member) { return member->state == state; });
}

bool Membership::HaveAllAnswered() const {
  return std::ranges::all_of(
      members_, [](const Trainer* member) { return member->commit || member->reopen; });
}

bool Membership::ExpectsRestate() const {
  return std::ranges::any_of(
      members_, [](const Trainer* member) { return member->may_restate && !member->commit; });
}

bool Membership::IsOrdered() const {
  return std::ranges::any_of(members_, &Trainer::deterministic);
}

v1::Seat Membership::SeatOf(const Trainer& member) const {
  v1::Seat seat;
  seat.set_index(std::ranges::lower_bound(members_, member.member_id, {}, &Trainer::member_id) -
                 members_.begin());
  seat.set_count(members_.size());
  return seat;
}

void FailedLaunches::Remember(Failure failure) {
  constexpr size_t kRemembered = 64;
  const auto is_same = [&](const Failure& known) {
    return known.owner == failure.owner && known.launch == failure.launch;
  };
  if (failure.launch.empty() || failure.why.ok() || std::ranges::any_of(failures_, is_same)) return;
  if (failures_.size() == kRemembered) failures_.pop_front();
  failures_.push_back(std::move(failure));
}

absl::Status FailedLaunches::Check(const Caller& caller, const v1::Attach& attach) const {
  for (const Failure& failure : failures_) {
    const bool concerns_it =
        failure.owner == caller.name || (caller.is_admin && failure.job == attach.job());
    if (concerns_it && failure.launch == attach.launch()) return failure.why;
  }
  return absl::OkStatus();
}

}  // namespace zerod::server
