// The trainers of one job: who may come, who is a member, and what each is doing.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/security/tokens.h"
#include "common/tensor_set.h"
#include "server/coordinator/job/phase.h"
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

  // "trainer 2 (rank 1, pid 4711 on alpha)".
  std::string Name() const;

  // Whether it has done its part, in a job that is in that phase, and waits for others.
  bool IsWaiting(JobPhase phase) const;

  void Become(State next) {
    state = next;
    waited = absl::ZeroDuration();
    awaits_turn = false;
  }

  void BeginAttempt(State next) {
    Become(next);
    holds_step = false;
    delays_move = absl::ZeroDuration();
    commit.reset();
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
  // The job has moved without it. It is a member only so that the job lives until it resumes.
  bool is_displaced = false;
  bool returns = false;                 // it was a member before
  bool must_follow = false;             // as in Admitted
  std::optional<v1::Stamp> resumes_at;  // for a joiner with Attach.resumes
  uint32_t quorum = 1;
  absl::Duration timeout;
  std::optional<v1::PeriodicSave> periodic_save;  // that has yet to replace the job's
  std::vector<std::string> transports;
  v1::ForcedTransport forced_transport;
  uint64_t least_released_elements = 0;  // as in GpuLimits
  v1::GpuAllowance gpu_allowance;
  bool found_others = false;  // who were training the job when it was admitted

  State state = State::kJoining;
  absl::Duration silent;
  absl::Duration waited;
  absl::Duration delays_move;              // for how long a move has waited for its next step
  absl::Duration ready;                    // when it could have sealed, from the first seal
  std::optional<absl::Duration> lateness;  // as in TrainerStatus
  TensorSet offer;
  bool loads = false;
  std::string load_settings;
  v1::OwnCheckpoint own_checkpoint;
  TensorSet grant;
  bool awaits_turn = false;
  bool holds_step = false;
  double weight = 0;
  std::optional<v1::Share> share;
  std::optional<v1::Commit> commit;
};

// Also for news that the trainer has not asked for.
v1::HeartbeatReply& HeartbeatReplyTo(const Trainer& trainer, absl::Duration lease, Outbox& outbox);

// How `attach` differs from trainers with these settings, as a refusal's text.
std::optional<std::string> SettingsDifference(const std::string& settings,
                                              const std::string& group_settings,
                                              const v1::Attach& attach);

class Membership {
 public:
  explicit Membership(uint64_t last_member_id = 0) : last_member_id_(last_member_id) {}

  // Adds a joiner, unless another launch has the job.
  absl::Status Arrive(PeerId peer, const v1::Attach& attach);
  bool HasQuorum() const;
  // Makes members of the joiners, but for those whose team has yet to arrive, and returns them.
  std::vector<Trainer*> Admit(bool only_resuming = false);
  void Erase(PeerId peer);
  // Erases it, and ends its stream with `why`.
  void Dismiss(const Trainer& trainer, const absl::Status& why, Outbox& outbox);
  // Keeps the place of a member that is about to resume, for `patience` at most.
  void KeepVacancy(absl::Duration patience);
  bool HasVacancy() const { return vacancies_ > 0; }
  void Tick(absl::Duration elapsed);

  // At least so many trainers were sent away, and will try to return.
  void AwaitReturns(uint32_t trainers, absl::Duration lease);
  void StopAwaitingReturns() { returning_ = 0; }
  // Counts only the time in which the job could admit them.
  void TickReturns(absl::Duration elapsed, absl::Duration lease);
  uint32_t returning() const { return returning_; }
  // Whether the job's cohort has trainers of its own, here or away.
  bool IsUnderWay() const { return returning_ > 0 || HasIncumbents(); }

  // Null if there is none.
  Trainer* Find(PeerId peer);
  // By member id.
  const std::vector<Trainer*>& members() const { return members_; }
  const std::vector<Trainer*>& joiners() const { return joiners_; }
  // Members, then joiners.
  std::vector<Trainer*> All() const;
  bool empty() const { return trainers_.empty(); }
  size_t size() const { return trainers_.size(); }
  bool HaveAllCommitted() const;
  bool AnyMemberIs(Trainer::State state) const;
  // Whether pushes are added in the order of their micro-batches.
  bool IsOrdered() const;
  v1::Seat SeatOf(const Trainer& member) const;
  uint64_t last_member_id() const { return last_member_id_; }
  // Members, or trainers that return.
  bool HasIncumbents() const;
  // How many more must arrive before the joiners can start on their own. None beside incumbents.
  size_t Missing() const;
  bool AwaitsTeammates(const Trainer& joiner) const;
  // The others of its team among the members or, for a joiner, among those that it waits with.
  std::vector<Trainer*> Teammates(const Trainer& trainer) const;
  // Whether every member is of this one's team.
  bool HasOnlyTeamOf(const Trainer& member) const;
  // One whose teammates are not all members, or null.
  const Trainer* MemberOfPartialTeam() const;
  // Whether a member that can still seal holds the open attempt, or is in a write round.
  bool IsStepHeld(absl::Duration lease) const;
  // Whether all members could be sent away now, and would resume with nothing lost.
  bool CanAllResume() const;

 private:
  // For a trainer of another launch than those present.
  absl::Status CheckStranger(const v1::Attach& attach) const;
  void StopJoining(Trainer& joiner);

  std::map<PeerId, Trainer> trainers_;
  std::vector<Trainer*> members_;
  std::vector<Trainer*> joiners_;
  std::map<std::string, uint32_t> team_arrivals_;  // of joiners that wait for each other
  uint64_t last_member_id_;
  uint32_t vacancies_ = 0;
  absl::Duration vacancies_last_;
  uint32_t returning_ = 0;
  absl::Duration grace_;  // How much longer they are waited for.
};

// The latest launches that failed while they gathered. Their slower trainers get the same error,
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
