// One job's state machine. It routes events to its parts, and owns the phase that phase.h shows.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/coordinator/job/amendment.h"
#include "server/coordinator/job/context.h"
#include "server/coordinator/job/phase.h"
#include "server/coordinator/job/step_clock.h"
#include "server/coordinator/job/waits.h"
#include "server/coordinator/job/write_round.h"
#include "zerod/v1/admin.pb.h"

namespace zerod::server {

class Job {
 public:
  // If `earlier` has `parked`, the job goes on from there, and is suspended until its daemons have
  // joined; `setup` is then DecodeSetup's. Otherwise the daemons are asked for new shards, and the
  // first Attach must follow at once. Such a job's first trainers load the checkpoint of the
  // `earlier` one. For a job without a predecessor, that record is empty.
  Job(JobSetup setup, const JobContext& context, const v1::StoredJob& earlier);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  // Drops a named job's trainers whose lease has lapsed, before another attaches. A dead trainer's
  // connection stays open for as long as a forked child of it lives.
  void ExpireLapsed();
  // On an error the peer is not part of the job.
  absl::Status Attach(PeerId peer, const v1::Attach& attach);
  // A trainer that breaks the protocol is dropped.
  void OnTrainer(PeerId peer, const v1::TrainerMessage& message);
  // Returns an error if the daemon has broken the protocol.
  absl::Status OnDaemon(PeerId peer, const v1::DaemonMessage& message);
  // On an error the peer is not a reader.
  absl::Status OpenRead(PeerId peer, const v1::OpenRead& open);
  void OnReader(PeerId peer, const v1::ReaderMessage& message);
  // Drops a trainer or a reader.
  void Lose(PeerId peer, const absl::Status& why);
  void Tick(absl::Duration elapsed);
  // Sends trainers and readers away with `why`, and frees the shards.
  void End(const absl::Status& why);

  // Moves chunks at the next chance, if a better placement exists.
  void RequestMove();
  // A job that has nothing to train takes no steps, so for a drain it moves between its fetches.
  void MoveIfUntrained();
  // Returns the error of the last move, and clears it.
  absl::Status TakeMoveError() { return mover_.TakeError(); }
  // Once no step is held, the job sends its trainers away. Unless other copies can take over, it
  // then parks its shards until that daemon has gone and come back.
  void Suspend(Departure departure);
  // Whether that daemon has asked to stop, and waits for a step of this job.
  bool HoldsUp(PeerId daemon) const { return !ended() && recovery_.IsDeparting(daemon); }
  // Whether the shards have been told to park; with `all`, whether they have also answered.
  bool IsParked(bool all) const;
  // Returns whether the job takes back a shard from this daemon, which has just joined.
  bool OnHello(PeerId daemon, const v1::Hello& hello);
  // `loss` says what happened. A parked shard stays valid if the daemon `may_return`.
  void LoseDaemon(PeerId daemon, const std::string& loss, bool may_return);

  const JobSetup& setup() const { return shards_.setup(); }
  const JobState& state() const { return ledger_.state(); }
  const std::string& id() const { return setup().id; }
  const std::string& name() const { return setup().name; }
  bool ended() const { return phase_ == JobPhase::kEnded; }
  // If the job has ended but can roll back to a checkpoint, this is the record for that.
  const std::optional<v1::StoredJob>& rollback_record() const { return ledger_.rollback_record(); }
  bool IsReader(PeerId peer) const { return readers_.Has(peer); }
  size_t trainers() const { return membership_.size(); }
  bool IsMoving() const;
  v1::StoredJob WholeRecord() const;
  // Whether a trainer is alive, or a save is under way.
  bool IsNeeded() const;
  // Returns the main memory, including that of lanes, and the GPU memory that the job claims on the
  // daemon. Returns nothing if the daemon has no shard of the job, and is not about to get one.
  std::optional<v1::ShardSize> ClaimOn(PeerId daemon) const;
  bool IsOn(PeerId daemon) const { return ClaimOn(daemon).has_value(); }
  v1::JobStatus Describe() const;

 private:
  absl::Status Route(Trainer& trainer, const v1::TrainerMessage& message);
  absl::Status OnAnswer(size_t shard, const v1::DaemonMessage& message);

  // Takes every transition that is due. Every event handler calls it last.
  void Advance();
  // These return whether they have changed anything.
  bool Transition();
  bool TransitionFromGathering();
  bool TransitionFromComputing();
  bool TransitionFromReconfiguring();
  void Enter(JobPhase phase);
  // Returns whether a move was due. The caller then enters kMoving.
  bool BeginMove();
  // Admits the joiners into a new attempt.
  void OpenAttempt();
  // Announces the decision, admits the joiners, and opens the next attempt.
  void Conclude(const Verdict& verdict);
  void TimeOut(const absl::Status& error);
  // Ends the job, and keeps what a rollback needs.
  void LoseState(const absl::Status& why);
  // Whether the job has no trainers and no saves, and no state that it should keep for others.
  bool IsAbandoned() const;
  RecordInputs Inputs() const;

  // Each part refers only to the parts that are declared before it.
  const JobContext& context_;
  Outbox& outbox_ = context_.outbox;
  JobPhase phase_ = JobPhase::kAllocating;
  StepClock clock_{context_.now()};
  Ledger ledger_;
  ShardSet shards_;
  Membership membership_;
  SaveHistory saves_{name(), outbox_};
  Readers readers_{setup(), state(), saves_, context_.new_id, outbox_};
  const JobComponent common_{context_, phase_, ledger_, shards_, membership_, readers_};
  Attempt attempt_{common_};
  WriteRound write_round_{common_, attempt_};
  Admissions admissions_;
  Removals removals_{common_, admissions_, attempt_};
  Reconfiguration reconfiguration_{shards_, readers_};
  Amendment amendment_{common_, attempt_, admissions_, removals_};
  Mover mover_{common_, attempt_, admissions_};
  Recovery recovery_;
  Waits waits_{common_, attempt_, reconfiguration_, recovery_, removals_};
};

}  // namespace zerod::server
