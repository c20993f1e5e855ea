// The trainers of one job: which are members, which wait to join, and what each is doing.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/security/tokens.h"
#include "common/tensor_set.h"
#include "server/coordinator/job/phase.h"
#include "server/coordinator/job_setup.h"
#include "server/coordinator/outbox.h"

namespace zerod::server {

// How long a job waits for the first of the trainers that it has sent away, since a trainer notices
// only at the end of its step. The others then get one lease more.
inline constexpr int kLeasesOfGrace = 180;

struct Trainer {
  enum class State {
    kJoining,
    kComputing,
    kOffering,
    kWriting,
    kWritten,
    kSealed,
    kAmending,
    kMoving
  };

  // Returns a name like "trainer 2 (rank 1, pid 4711 on alpha)".
  std::string Name() const;

  // Whether the trainer has done its part of that phase, and waits for others.
  bool IsWaiting(JobPhase phase) const;

  void Become(State next) {
    state = next;
    waited = absl::ZeroDuration();
    awaits_turn = false;
  }

  void BeginAttempt(State next) {
    Become(next);
    written_since_seal = {};
    holds_step = may_restate = false;
    delays_move = absl::ZeroDuration();
    commit.reset();
    reopen.reset();
    share.reset();
  }

  PeerId peer = 0;
  uint64_t member_id = 0;  // 0 until it is admitted
  uint32_t rank = 0;
  std::string host;
  uint32_t pid = 0;
  std::string launch;
  std::string settings;
  std::string group_settings;
  std::string team;
  uint32_t team_size = 0;
  std::string team_loss;  // as in HeartbeatReply
  bool deterministic = false;
  bool always_resumes = false;
  // The job has moved without this member, which stays only to keep the job alive until it resumes.
  bool is_displaced = false;
  bool returns = false;                 // It was a member before.
  bool must_follow = false;             // as in Admitted
  std::optional<v1::Stamp> resumes_at;  // for a joiner with Attach.resumes
  uint32_t quorum = 1;
  absl::Duration timeout;
  std::optional<v1::PeriodicSave> periodic_save;  // until its first step applies it
  std::vector<std::string> transports;
  v1::ForcedTransport forced_transport;
  uint64_t least_released_elements = 0;  // as in GpuLimits
  v1::GpuAllowance gpu_allowance;
  bool found_others = false;  // Others were training the job when it was admitted.

  State state = State::kJoining;
  absl::Duration silent;
  absl::Duration waited;
  absl::Duration delays_move;              // for how long a move has waited for its next step
  absl::Duration ready;                    // when it could have sealed, after the first seal
  std::optional<absl::Duration> lateness;  // as in TrainerStatus
  TensorSet offer;
  bool loads = false;
  std::string load_settings;
  bool is_offer_negligible = false;
  uint64_t proposal = 0;
  TensorSet written_since_seal;
  v1::OwnCheckpoint own_checkpoint;
  TensorSet grant;
  bool awaits_turn = false;
  bool holds_step = false;
  bool may_restate = false;  // The last step has kept its commit, which announced a Restate.
  double weight = 0;
  std::optional<v1::Share> share;
  std::optional<v1::Commit> commit;
  std::optional<v1::Reopen> reopen;
};

// Returns the text of a refusal if `attach` differs from trainers with these settings.
std::optional<std::string> SettingsDifference(const std::string& settings,
                                              const std::string& group_settings,
                                              const v1::Attach& attach);

// Returns the strictest of the trainers' limits, or the job's own if it has no trainer.
v1::GpuLimits GpuLimitsOf(std::span<Trainer* const> trainers, const JobSetup& job);

class Membership {
 public:
  Membership(absl::Duration lease, Outbox& outbox, uint64_t last_member_id = 0)
      : lease_(lease), outbox_(outbox), last_member_id_(last_member_id) {}

  // Adds a joiner, unless another launch has the job.
  absl::Status Arrive(PeerId peer, const v1::Attach& attach);
  bool HasQuorum() const;
  // Turns the joiners into members and returns them. A joiner whose team is incomplete waits on.
  std::vector<Trainer*> Admit(bool only_resuming = false);
  void Erase(PeerId peer);
  // Erases the trainer, and ends its stream with `why`.
  void Dismiss(const Trainer& trainer, const absl::Status& why);
  // Adds a HeartbeatReply to the outbox. It also serves to notify a trainer that has not asked.
  v1::HeartbeatReply& Notify(const Trainer& trainer);
  // Reserves the place of a member that is about to resume, for a lease at most.
  void ReservePlace();
  bool HasReservedPlace() const { return reserved_places_ > 0; }
  void Tick(absl::Duration elapsed);

  // Waits for at least so many trainers, which were sent away, to return.
  void AwaitReturns(uint32_t trainers);
  void StopAwaitingReturns() { returning_ = 0; }
  // Call this only for time in which the job could admit the returning trainers.
  void TickReturns(absl::Duration elapsed);
  uint32_t returning() const { return returning_; }
  // Whether the job's cohort has trainers, attached or expected back.
  bool IsUnderWay() const { return returning_ > 0 || HasIncumbents(); }

  // Returns null if the peer is no trainer of this job.
  Trainer* Find(PeerId peer);
  // The members are in the order of their ids.
  const std::vector<Trainer*>& members() const { return members_; }
  const std::vector<Trainer*>& joiners() const { return joiners_; }
  // Returns the members, and then the joiners.
  std::vector<Trainer*> All() const;
  bool empty() const { return trainers_.empty(); }
  size_t size() const { return trainers_.size(); }
  // Whether every member has sent a Commit or a Reopen.
  bool HaveAllAnswered() const;
  bool AnyMemberIs(Trainer::State state) const;
  // Whether a Restate of the last step may still come.
  bool ExpectsRestate() const;
  // Whether pushes are added in the order of their micro-batches.
  bool IsOrdered() const;
  v1::Seat SeatOf(const Trainer& member) const;
  uint64_t last_member_id() const { return last_member_id_; }
  // An incumbent is a member, or a joiner that was one before. It has the job's current settings.
  bool HasIncumbents() const;
  // Returns how many more joiners must arrive before training starts: none if there are incumbents.
  size_t Missing() const;
  bool AwaitsTeammates(const Trainer& joiner) const;
  // Returns a member's teammates among the members, or a joiner's among the joiners.
  std::vector<Trainer*> Teammates(const Trainer& trainer) const;
  // Whether every member is of this one's team.
  bool HasOnlyTeamOf(const Trainer& member) const;
  // Returns a member whose teammates are not all members, or null.
  const Trainer* MemberOfPartialTeam() const;
  // Whether a member that can still seal holds the open attempt, or is in a write round.
  bool IsStepHeld() const;
  // Whether all members could be sent away now, and would resume with nothing lost.
  bool CanAllResume() const;

 private:
  // Decides whether a trainer of another launch than those present may join.
  absl::Status CheckOtherLaunch(const v1::Attach& attach) const;
  void StopJoining(Trainer& joiner);

  const absl::Duration lease_;
  Outbox& outbox_;
  std::map<PeerId, Trainer> trainers_;
  std::vector<Trainer*> members_;
  std::vector<Trainer*> joiners_;
  std::map<std::string, uint32_t> team_arrivals_;  // the number of joiners, by team
  uint64_t last_member_id_;
  uint32_t reserved_places_ = 0;
  absl::Duration reserved_for_;
  uint32_t returning_ = 0;
  absl::Duration grace_;  // how much longer returning trainers are awaited
};

// The latest launches that failed before training began. Their slower trainers get the same error,
// where they would otherwise wait for peers that are gone. Anyone may name any launch, so a failure
// holds only for the owner of the job, and for an admin who asks for that job.
class FailedLaunches {
 public:
  struct Failure {
    std::string owner;
    std::string job;
    std::string launch;
    absl::Status why;
  };

  void Remember(Failure failure);
  absl::Status Check(const Caller& caller, const v1::Attach& attach) const;

 private:
  std::deque<Failure> failures_;
};

}  // namespace zerod::server
