// One job's ledger: a state machine that takes events and decides each attempt exactly once.
//
//   allocating -> gathering -> computing -> measuring -> committing -> (probing) -> computing ...
//                 amending <-> computing <-> writing
//   suspended <-> gathering <-> moving                   committing -> moving -> computing
//
// job.cc takes the events, job_attempt.cc moves from phase to phase, job_writes.cc runs the write
// rounds, job_amendments.cc changes the job's tensors, job_moves.cc moves its chunks,
// job_copies.cc looks after its replicas, job_recovery.cc sees it through daemons' restarts,
// job_records.cc keeps its records, and job_waits.cc knows who waits for whom.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/layout.h"
#include "server/coordinator/cohort.h"
#include "server/coordinator/departures.h"
#include "server/coordinator/job_setup.h"
#include "server/coordinator/journal.h"
#include "server/coordinator/membership.h"
#include "server/coordinator/outbox.h"
#include "server/coordinator/placement/planner.h"
#include "server/coordinator/readers.h"
#include "server/coordinator/scrubber.h"
#include "server/coordinator/step_clock.h"
#include "server/coordinator/verdict.h"
#include "zerod/v1/admin.pb.h"

namespace zerod::server {

class Job {
 public:
  // What it needs of its cluster, which outlives it.
  struct Context {
    FailedLaunches& failed_launches;
    Outbox& outbox;
    std::function<std::string()> new_id;
    std::function<Room(PeerId daemon)> room_on;
    std::function<std::vector<Candidate>(const JobSetup&)> offers;
    std::function<absl::Duration()> now;  // for the StepClock alone
    // Whether etcd knows the daemon to be running. Nothing without etcd.
    std::function<std::optional<bool>(const std::string& daemon_id)> is_registered;
  };

  // Asks the daemons for their shards. The first Attach must follow at once. If it takes the place
  // of a `lost` one, its first trainers load that one's checkpoint.
  Job(JobSetup setup, Context context, const v1::StoredJob* lost);
  // One that is parked or journaled. It is suspended until its daemons have joined.
  static absl::StatusOr<std::unique_ptr<Job>> Restore(const v1::StoredJob& stored, Leases leases,
                                                      Context context);

  // Makes way for a trainer that comes to a named job: a dead trainer's connection stays open for
  // as long as a forked child of it lives.
  void ExpireLapsed();
  // On an error the peer is not part of the job.
  absl::Status Attach(PeerId peer, const v1::Attach& attach);
  // A trainer that breaks the protocol is lost.
  void OnTrainer(PeerId peer, const v1::TrainerMessage& message);
  // An error is the daemon's breach of the protocol.
  absl::Status OnDaemon(PeerId peer, const v1::DaemonMessage& message);
  // On an error the peer is not a reader.
  absl::Status OpenRead(PeerId peer, const v1::OpenRead& open);
  void OnReader(PeerId peer, const v1::ReaderMessage& message);
  // A trainer or a reader.
  void Lose(PeerId peer, const absl::Status& why);
  void Tick(absl::Duration elapsed);
  // Sends trainers and readers away with `why`, and frees the shards.
  void End(const absl::Status& why);

  // It moves chunks at the next chance, if that is worth it.
  void Reconsider();
  // A job that has nothing to train takes no steps, so for a drain it moves between its fetches.
  void MoveIfUntrained();
  // Why the last move failed, once.
  absl::Status TakeMoveError() { return std::exchange(move_error_, absl::OkStatus()); }
  // Once no step is held, it sends the trainers away, and parks the shards until that daemon has
  // gone and come back; unless other copies can take over.
  void Suspend(Departure departure);
  bool HoldsUp(PeerId daemon) const { return !ended() && departures_.Has(daemon); }
  // Whether the shards have been told to park; with `all`, whether they have also answered.
  bool IsParked(bool all) const;
  // Returns whether it has a use for a shard that the daemon holds.
  bool Greet(PeerId daemon, const v1::Hello& hello);
  // `loss` says what happened. A parked shard stays valid if the daemon `may_return`.
  void LoseDaemon(PeerId daemon, const std::string& loss, bool may_return);
  // Once it has ended: its record, if its trainers can go on from a checkpoint.
  const std::optional<v1::StoredJob>& remains() const { return remains_; }

  const std::string& id() const { return setup_.id; }
  const std::string& name() const { return setup_.name; }
  const v1::Owner& owner() const { return setup_.placement.owner(); }
  bool ended() const { return phase_ == Phase::kEnded; }
  bool IsReader(PeerId peer) const { return readers_.Has(peer); }
  size_t trainers() const { return membership_.All().size(); }
  bool IsMoving() const { return move_ || should_reconsider_ || !unfilled_.empty(); }
  bool has_weights() const { return has_weights_; }
  // Whether this coordinator has admitted a trainer to it.
  bool has_trained() const { return record_.admissions > 0; }
  // With `parked`, and not only news.
  v1::StoredJob WholeRecord() const;
  bool IsNeeded() const;
  // State and staging; 0 if the daemon has no shard of this job.
  uint64_t BytesOn(PeerId daemon) const;
  // Adds what it has on each of the daemon's GPUs.
  void AddGpuBytesOn(PeerId daemon, std::vector<uint64_t>& bytes) const;
  v1::JobStatus Describe() const;

 private:
  enum class Phase {
    kAllocating,
    kGathering,
    kComputing,
    kWriting,
    kMeasuring,
    kCommitting,
    kProbing,
    kAmending,
    kMoving,
    kSuspended,
    kEnded
  };
  using State = Trainer::State;

  struct Amendment {
    enum class Stage { kProposed, kPreparing, kMoving };

    v1::Amend amend;
    Layout layout;
    JobSetup next;  // from kPreparing on
    Stage stage = Stage::kProposed;
    absl::Status refusal;
  };

  struct Move {
    enum class Stage { kProposed, kFetching, kSwitching };

    Relocation plan;
    Stage stage = Stage::kProposed;
    std::set<PeerId> awaited;
    std::set<PeerId> full;  // daemons without a shard that lacked the room that they had offered
    absl::Status failure;
  };

  // A shard that could not give its backups their sums.
  struct Unforwarded {
    std::string why;
    bool is_due = true;  // to be asked again
  };

  // job.cc
  Job(JobSetup setup, Context context);
  absl::Status Handle(Trainer& trainer, const v1::TrainerMessage& message);
  absl::Status OnSeal(Trainer& trainer, const v1::Seal& seal);
  absl::Status OnLeave(Trainer& trainer, const v1::Leave& leave, bool in_open_attempt);
  absl::Status OnAnswer(size_t shard, const v1::DaemonMessage& message);
  // None of these advances.
  void Remove(Trainer& trainer, const absl::Status& why);
  // Tells the teammates of a member that goes.
  void BreakTeam(const Trainer& member, const std::string& loss);
  // For a member of a broken team. It is dropped if the job has other members. Otherwise it stays,
  // and its seal is answered without an end of the attempt, which its teammates may never seal.
  void Sideline(Trainer& member, absl::StatusCode code);
  void FailLaunch(const std::string& launch, const absl::Status& why);
  // Whether nothing is left that it should live for.
  bool IsSpent() const;
  v1::CoordinatorMessage& To(const Trainer& trainer);
  v1::HeartbeatReply& HeartbeatReplyTo(const Trainer& trainer);
  void ToShards(v1::DaemonCommand command);
  // The same, and awaits their answers.
  void AskShards(v1::DaemonCommand command);
  // With the job's stamp.
  v1::DaemonCommand& ToDaemon(PeerId daemon);
  // Fences off every frame and every sum so far.
  void RaiseStamp();
  // For any of its shards.
  std::shared_ptr<v1::DaemonCommand> CreateCommand(const JobSetup& setup) const;
  void CreateShard(const JobSetup& setup, uint32_t shard,
                   std::shared_ptr<const v1::DaemonCommand> create);
  std::optional<size_t> ShardOn(PeerId daemon) const;
  // Asks for them, and awaits them. `amend` is null for a new job.
  void CreateShards(const JobSetup& setup, const v1::Amend* amend);

  // job_attempt.cc
  // Takes every transition that is due.
  void Advance();
  bool Transition();
  void Enter(Phase phase);
  // The open attempt will be void. The first reason stands.
  void Doom(const std::string& reason, const absl::Status& error = absl::OkStatus());
  // After a change that drops what was pushed. Seats that were dealt in order stay empty, though.
  void Forgive();
  // Of all micro-batches. Nothing if the members' shares lack one.
  std::optional<double> SealedWeight() const;
  void Measure(double weight);
  void OpenAttempt();
  void AnnounceNorm();
  Verdict Judge() const;
  // Concludes, unless the rule first needs tensor norms.
  void Decide(Verdict verdict);
  // Without a roster or trust ratios.
  v1::Update Draft(const Verdict& verdict) const;
  // Records and announces the decision, admits the joiners, and opens the next attempt.
  void Conclude(const Verdict& verdict);
  bool MayAdmit() const;
  std::vector<Trainer*> AdmitJoiners();
  // Into the open attempt. Returns whether there were any.
  bool AdmitResuming();
  // Those that would resume at another step, or that have missed a write.
  void RefuseResuming(uint64_t step);
  void Welcome(const std::vector<Trainer*>& admitted);
  v1::Admitted Admission(const Trainer& member) const;
  v1::Roster Roster() const;
  v1::DaemonCommand RosterCommand(const TensorSet& revert) const;
  void SendRoster() { ToShards(RosterCommand({})); }

  // job_writes.cc
  absl::Status OnBeginWrite(Trainer& trainer, const v1::BeginWrite& begin);
  absl::Status OnEndWrite(Trainer& trainer, const v1::EndWrite& end);
  void BeginWrite();
  void GrantOrFinishWrite();
  void FinishWrite();
  void TakeLoaded();

  // job_amendments.cc
  absl::Status OnAmend(Trainer& trainer, const v1::Amend& amend);
  void BeginAmendment();
  // Whether it got further.
  bool AdvanceAmendment();
  void AdoptAmendment();
  void EndAmendment();

  // job_moves.cc
  // Whether there is one to make now.
  bool PlanMove();
  absl::StatusOr<Relocation> Relocate() const;
  // After a move that failed: whether it is to be tried without the daemons that were full.
  bool RetryMove(const std::set<PeerId>& full);
  // Reports a move that has waited a step timeout for the next step. The move stays due.
  void TickMove(absl::Duration elapsed);
  bool AdvanceMove();
  void FetchChunks();
  void SwitchShards();
  // Fails the move if chunks were to go to that daemon, which has no shard yet. Returns whether so.
  bool LoseTaker(PeerId daemon, const absl::Status& why);
  // Fails a move that can still be undone. Returns whether there is one.
  bool AbortMove(const absl::Status& why);
  // Frees what the daemons have made for it.
  void UndoMove();

  // job_copies.cc
  bool HasLostShard() const;
  // Whether every chunk has a whole copy on another shard.
  bool CanSpare(size_t shard);
  // Loses the state unless it can be spared. It does not advance.
  void LoseShard(size_t shard, const absl::Status& why);
  // Promotes the backups of lost shards, and gives the rest a new stamp.
  void Regroup();
  // Tells the shards their roles, which starts every fill afresh.
  void AssignRoles();
  void OnFilled(size_t shard, const v1::Stamp& stamp);
  void TickCopies(absl::Duration elapsed);
  void DescribeCopies(v1::JobStatus& status) const;

  // job_recovery.cc
  absl::Status CheckCohort(const v1::Attach& attach);
  // Whether the run has trainers of its own, here or away.
  bool IsUnderWay() const { return returning_ > 0 || membership_.HasIncumbents(); }
  void AwaitReturns(uint32_t trainers);
  // Neither advances.
  void LetGo(const Departure& departure);
  void SuspendFor(PeerId daemon, const absl::Status& why);
  void SendMembersAway(const absl::Status& why);
  void Park();
  bool IsUnchangedOnRecord() const { return setup_.is_durable && journal_.is_unchanged(); }
  // Whether it is to wait for the shard's file, now that its daemon is lost.
  bool AwaitsFileOf(size_t shard);
  // Those whose daemon may yet come back.
  std::vector<size_t> AbsentShards() const;
  bool Resume();
  // Returns whether it was time to.
  bool GiveUpOnAbsent();
  // The step of that daemon's shard, if the record knows nothing of it.
  std::optional<uint64_t> StepAhead(const v1::Hello& hello) const;
  // Returns whether the daemon has that shard, in a state that can be brought up to date.
  bool TakeBack(size_t shard, PeerId daemon, const v1::Hello& hello);
  // Ends it, and keeps what a rollback needs.
  void LoseState(const absl::Status& why);

  // job_records.cc
  // ToShards, for a command that changes the state. Its stamp is new, and none is pending.
  void Announce(v1::DaemonCommand command);
  // How many trainers would come back after a restart.
  size_t MayReturn() const;
  // Without `parked`.
  v1::StoredJob Record() const;
  v1::StoredJob::Parked ParkedRecord(bool with_setup) const;
  // Takes from the record what a job keeps even when it loses its state.
  void TakeUp(const v1::StoredJob& stored);
  // Notes the checkpoint that was published last, if a rollback should go there.
  void TakeCheckpoint();
  // If what a restart needs has changed.
  void StoreRecord();
  void SetDescription(const std::string& description);

  // job_waits.cc
  bool IsLive(const Trainer& trainer) const;
  bool IsWaiting(const Trainer& trainer) const;
  std::vector<Trainer*> StuckPushers() const;
  std::vector<std::string> WaitingFor() const;
  std::string WaitingForPhrase() const;
  void TimeOut(absl::Duration timeout);

  JobSetup setup_;
  const Context context_;
  Outbox& outbox_;
  Membership membership_;
  Phase phase_ = Phase::kAllocating;
  JobRecord record_;
  bool has_weights_ = false;
  TensorSet added_;  // and not written yet
  TensorSet added_before_round_;
  std::optional<Amendment> amendment_;
  std::set<size_t> awaited_shards_;
  Readers readers_;
  StepClock clock_{context_.now()};
  // Others have joined the members since the last step. Further joiners wait for the next, since
  // one that failed and came back at once would otherwise make every attempt void.
  bool has_admitted_ = false;

  bool should_reconsider_ = false;
  std::optional<Move> move_;
  absl::Status move_error_;
  std::set<PeerId> full_;  // as in Move, from the tries before
  // Of the trainer that connected last. Its like may come again.
  v1::ForcedTransport last_forced_;

  Scrubber scrubber_;
  v1::Stamp roles_stamp_;
  std::set<size_t> unfilled_;  // shards
  std::set<PeerId> shunned_;   // daemons that have lost a shard of this job
  absl::Duration since_rebuild_;
  uint64_t failovers_ = 0;

  Journal journal_;
  bool has_new_setup_ = true;  // since the last record
  bool was_live_ = false;      // it is suspended because its last coordinator was lost
  absl::Duration absent_for_;
  Cohort cohort_;
  std::string checkpoint_;  // what a rollback goes to
  std::string stored_;      // what tells the last record from the next
  std::optional<v1::StoredJob> remains_;
  Departures departures_;
  std::set<PeerId> stopping_;  // daemons
  // The trainers that were sent away, and how much longer they are waited for.
  uint32_t returning_ = 0;
  absl::Duration grace_;

  // The open attempt.
  bool doom_is_announced_ = false;
  std::optional<Verdict> doom_;
  TensorSet offered_;
  TensorSet unwritten_;
  std::optional<v1::Loaded> loaded_;
  Tally tally_;
  std::map<size_t, Unforwarded> unforwarded_;  // by shard
  Verdict probed_;
  uint64_t buffer_source_ = 0;
  uint32_t contributors_ = 0;
};

}  // namespace zerod::server
