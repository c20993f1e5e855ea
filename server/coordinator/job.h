// One job's ledger: a state machine that takes events and decides each attempt exactly once.
//
//   allocating -> gathering -> computing -> measuring -> committing -> computing ...
//                 amending <-> computing <-> writing
//
// job.cc takes the events, job_attempt.cc moves from phase to phase, job_writes.cc runs the write
// rounds, job_amendments.cc changes the job's tensors, and job_waits.cc knows who waits for whom
// and for how long.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/layout.h"
#include "server/coordinator/job_setup.h"
#include "server/coordinator/membership.h"
#include "server/coordinator/outbox.h"
#include "server/coordinator/readers.h"
#include "server/coordinator/verdict.h"
#include "zerod/v1/admin.pb.h"

namespace zerod::server {

class Job {
 public:
  using RoomOn = std::function<Room(PeerId daemon)>;

  // Asks the daemons for their shards. The first Attach must follow at once.
  Job(JobSetup setup, FailedLaunches& failed_launches, std::function<std::string()> new_id,
      RoomOn room_on, Outbox& outbox);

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

  const std::string& name() const { return setup_.name; }
  bool ended() const { return phase_ == Phase::kEnded; }
  size_t trainers() const { return membership_.All().size(); }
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
    kAmending,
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

  // job.cc
  absl::Status Handle(Trainer& trainer, const v1::TrainerMessage& message);
  absl::Status OnSeal(Trainer& trainer, const v1::Seal& seal);
  absl::Status OnLeave(Trainer& trainer, const v1::Leave& leave, bool in_open_attempt);
  // Neither advances. A trainer's team goes with it.
  void Remove(Trainer& trainer, const absl::Status& why);
  void FailLaunch(const std::string& launch, const absl::Status& why);
  // Whether nothing is left that it should live for.
  bool IsSpent() const;
  v1::CoordinatorMessage& To(const Trainer& trainer);
  void ToShards(v1::DaemonCommand command);
  // Asks for them, and awaits them. `amend` is null for a new job.
  void CreateShards(const JobSetup& setup, const v1::Amend* amend);

  // job_attempt.cc
  // Takes every transition that is due.
  void Advance();
  bool Transition();
  void Enter(Phase phase);
  // The open attempt will be void. The first reason stands.
  void Doom(const std::string& reason, const absl::Status& error = absl::OkStatus());
  void Measure();
  void AnnounceNorm();
  Verdict Judge() const;
  // Records and announces the decision, admits the joiners, and opens the next attempt.
  void Conclude(const Verdict& verdict);
  void Welcome(const std::vector<Trainer*>& admitted);
  v1::Admitted Admission(const Trainer& member) const;
  v1::Roster Roster() const;
  void SendRoster(const TensorSet& revert = {});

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

  // job_waits.cc
  bool IsLive(const Trainer& trainer) const;
  bool IsWaiting(const Trainer& trainer) const;
  std::vector<std::string> WaitingFor() const;
  std::string WaitingForPhrase() const;
  void TimeOut(absl::Duration timeout);

  JobSetup setup_;
  const RoomOn room_on_;
  FailedLaunches& failed_launches_;
  Outbox& outbox_;
  Membership membership_;
  Phase phase_ = Phase::kAllocating;
  JobRecord record_;
  bool has_weights_ = false;
  TensorSet added_;  // and not written yet
  std::optional<Amendment> amendment_;
  std::set<size_t> awaited_shards_;
  Readers readers_;
  std::optional<v1::PeriodicSave> periodic_save_;

  // The open attempt.
  std::optional<Verdict> doom_;
  TensorSet offered_;
  TensorSet unwritten_;
  std::optional<v1::Loaded> loaded_;
  Tally tally_;
  uint64_t buffer_source_ = 0;
  uint32_t contributors_ = 0;
};

}  // namespace zerod::server
