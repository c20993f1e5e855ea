// The coordinator alone, with two jobs, under seeded crashes, freezes, slow daemons and misbehaving
// trainers. tests/cpp/simulator has real shards, and daemons that come and go.
#include <algorithm>
#include <set>

#include "tests/cpp/commands.h"
#include "tests/cpp/server/cluster_fixture.h"

namespace zerod::test {
namespace {

constexpr absl::Duration kTimeout = absl::Seconds(16);

class Simulation {
 public:
  explicit Simulation(uint64_t seed)
      : dice_(seed), cluster_({kLease}, [next = 0]() mutable { return std::to_string(++next); }) {}

  // One random event. Without `faults`, all peers are awake and well behaved, and none comes.
  void Step(bool faults) {
    if (daemons_.size() < 2) return AddDaemon();
    if (dice_.OneIn(12)) return Tick();
    if (dice_.OneIn(3)) return Answer(Pick(daemons_));
    if (faults && (trainers_.empty() || (trainers_.size() < 6 && dice_.OneIn(8)))) return Attach();
    if (trainers_.empty()) return;
    const PeerId peer = Pick(trainers_);
    Trainer& trainer = trainers_.at(peer);
    if (faults && dice_.OneIn(25)) return Fault(peer);
    if (!faults || dice_.OneIn(60)) trainer.frozen = trainer.slow = false;
    if (!trainer.frozen && !trainer.slow) Act(peer);
  }

  // Each member, with the attempt that it is in.
  std::set<std::pair<PeerId, uint64_t>> MembersAndAttempts() const {
    std::set<std::pair<PeerId, uint64_t>> members;
    for (const auto& [peer, trainer] : trainers_) {
      if (trainer.turn != Turn::kAdmission) members.emplace(peer, trainer.stamp.attempt());
    }
    return members;
  }

  void ExpectNothingLeftOnceAllAreGone() {
    while (!trainers_.empty()) Lose(trainers_.begin()->first);
    Delete("x");
    Delete("y");
    EXPECT_EQ(cluster_.Describe().jobs_size(), 0);
    for (const auto& [peer, daemon] : daemons_) EXPECT_TRUE(daemon.shards.empty());
  }

  std::map<v1::Outcome, int> outcomes;
  std::map<absl::StatusCode, int> endings;

 private:
  // What a trainer does next, or else waits for.
  enum class Turn { kCompute, kWrite, kCommit, kAdmission, kGrant, kNorm, kDecision };
  struct Trainer {
    std::string job;
    Turn turn = Turn::kAdmission;
    v1::Stamp stamp;
    uint64_t step = 0;
    bool needs_weights = false;
    bool frozen = false;  // sends nothing
    bool slow = false;    // sends only heartbeats
    absl::Duration waited;
  };
  struct Daemon {
    std::map<std::string, v1::Stamp> shards;
    std::deque<v1::DaemonMessage> answers;
    std::set<std::pair<std::string, uint64_t>> updates;
  };
  using Attempt = std::pair<std::string, uint64_t>;  // a job's id, and the attempt that follows

  template <typename Peers>
  PeerId Pick(const Peers& peers) {
    return std::next(peers.begin(), dice_.Between(0, std::ssize(peers) - 1))->first;
  }

  Ids SomeTensors() {
    Ids ids{0, 1, 2};
    std::erase_if(ids, [&](uint32_t) { return dice_.OneIn(3); });
    return ids;
  }

  v1::Commit SomeCommit() { return CommitOf(dice_.OneIn(30) ? 2 : 1); }

  void AddDaemon() {
    daemons_[++last_peer_];
    cluster_.OnOpened(last_peer_);
    cluster_.OnDaemon(last_peer_, HelloOf(last_peer_));
    Deliver();
  }

  void Attach() {
    v1::TrainerMessage message;
    v1::Attach& attach = *message.mutable_attach();
    attach = AttachOf(dice_.Between(0, 3), dice_.Between(1, 2),
                      dice_.OneIn(3) ? "" : absl::StrCat("launch ", last_peer_ / 4));
    attach.set_job(dice_.OneIn(3) ? "x" : "y");
    attach.set_ephemeral(attach.job() == "x");
    attach.set_elastic(!dice_.OneIn(4));
    attach.set_step_timeout_s(absl::ToDoubleSeconds(kTimeout));
    if (dice_.OneIn(20)) attach.mutable_spec()->mutable_tensors(0)->set_name("other");
    trainers_[++last_peer_].job = attach.job();
    cluster_.OnOpened(last_peer_);
    Say(last_peer_, message);
  }

  // Whatever is legal now.
  void Act(PeerId peer) {
    Trainer& trainer = trainers_.at(peer);
    v1::TrainerMessage message;
    *message.mutable_stamp() = trainer.stamp;
    if (trainer.turn == Turn::kCompute && (trainer.needs_weights || dice_.OneIn(12))) {
      *message.mutable_begin_write()->mutable_tensors() =
          SetOf(trainer.needs_weights ? Ids{0, 1, 2} : SomeTensors());
      trainer.turn = Turn::kGrant;
    } else if (trainer.turn == Turn::kCompute) {
      message.mutable_seal()->set_weight(1);
      trainer.turn = dice_.OneIn(2) ? Turn::kNorm : Turn::kDecision;
      if (trainer.turn == Turn::kDecision) *message.mutable_seal()->mutable_commit() = SomeCommit();
    } else if (trainer.turn == Turn::kWrite) {
      message.mutable_end_write();
      trainer.turn = Turn::kGrant;
    } else if (trainer.turn == Turn::kCommit) {
      *message.mutable_commit() = SomeCommit();
      trainer.turn = Turn::kDecision;
    } else {
      return;
    }
    Say(peer, message);
    ASSERT_TRUE(trainers_.contains(peer)) << ended_.at(peer);
  }

  void Fault(PeerId peer) {
    Trainer& trainer = trainers_.at(peer);
    v1::TrainerMessage message;
    *message.mutable_stamp() = trainer.stamp;
    switch (dice_.Between(0, 8)) {
      case 0:
        trainer.frozen = true;
        return;
      case 1:
        trainer.slow = true;
        return;
      case 2:
        return Lose(dice_.OneIn(4) ? Pick(daemons_) : peer);
      case 3:
        return dice_.OneIn(4) ? Delete(trainer.job) : Lose(peer);
      case 4:
        message.mutable_leave()->set_pushed(dice_.OneIn(2));
        break;
      case 5:
        message.mutable_seal();
        if (trainer.turn == Turn::kCompute) message.mutable_stamp()->set_attempt(0);
        break;
      case 6:
        message.mutable_begin_write();
        if (trainer.turn == Turn::kCompute) message.mutable_stamp()->set_term(0);
        break;
      case 7:
        if (trainer.turn != Turn::kCommit) *message.mutable_commit() = CommitOf();
        break;
      default:
        if (trainer.turn != Turn::kWrite) message.mutable_end_write();
    }
    Say(peer, message);
    ASSERT_FALSE(trainers_.contains(peer)) << message.ShortDebugString();
  }

  void Tick() {
    constexpr absl::Duration kElapsed = absl::Seconds(1);
    cluster_.Tick(kElapsed);
    Deliver();
    v1::TrainerMessage heartbeat;
    heartbeat.mutable_heartbeat();
    for (auto& [peer, trainer] : trainers_) {
      const bool waits = !trainer.frozen && trainer.turn >= Turn::kAdmission;
      trainer.waited = waits ? trainer.waited + kElapsed : absl::ZeroDuration();
      // One that has just woken counts as live from its first heartbeat.
      ASSERT_LE(trainer.waited, kTimeout + kElapsed) << "trainer " << peer << " hangs";
      if (!trainer.frozen) cluster_.OnTrainer(peer, heartbeat);
    }
    Deliver();
  }

  void Answer(PeerId peer) {
    std::deque<v1::DaemonMessage>& answers = daemons_.at(peer).answers;
    if (answers.empty()) return;
    cluster_.OnDaemon(peer, answers.front());
    answers.pop_front();
    Deliver();
    ASSERT_TRUE(daemons_.contains(peer)) << ended_.at(peer);
  }

  void Say(PeerId peer, const v1::TrainerMessage& message) {
    cluster_.OnTrainer(peer, message);
    Deliver();
  }

  void Lose(PeerId peer) {
    cluster_.Lose(peer, absl::UnavailableError("it crashed"));
    Deliver();
  }

  void Delete(const std::string& job) {
    v1::DeleteJobRequest request;
    request.set_name(job);
    request.set_force(true);
    cluster_.DeleteJob(request).IgnoreError();
    Deliver();
  }

  // A member's deadline is for one phase, and every phase begins with a word to someone.
  void RestartDeadlines(const std::string& job_id) {
    for (auto& [peer, trainer] : trainers_) {
      if (trainer.stamp.job_id() == job_id && !job_id.empty()) trainer.waited = {};
    }
  }

  void Obey(Daemon& daemon, const v1::DaemonCommand& command) {
    const v1::Stamp& stamp = command.stamp();
    v1::DaemonMessage answer;
    *answer.mutable_stamp() = stamp;
    if (command.has_welcome()) return;
    if (command.has_ping()) {
      answer.mutable_usage();
      return daemon.answers.push_back(answer);
    }
    RestartDeadlines(stamp.job_id());
    ASSERT_NE(daemon.shards.contains(stamp.job_id()), command.has_create_shard());
    const v1::Stamp before = std::exchange(daemon.shards[stamp.job_id()], stamp);
    ASSERT_GE(stamp.term(), before.term());
    ASSERT_GE(stamp.attempt(), before.attempt());
    if (command.has_drop_shard()) daemon.shards.erase(stamp.job_id());
    if (command.has_update()) {
      ASSERT_EQ(command.update().attempt(), before.attempt());
      ASSERT_TRUE(daemon.updates.emplace(stamp.job_id(), stamp.attempt()).second);
    }
    if (command.has_create_shard()) answer.mutable_shard_created();
    if (command.has_measure()) {
      ASSERT_EQ(stamp.SerializeAsString(), before.SerializeAsString());
      *answer.mutable_measurement() = MeasurementOf(1, {0}, dice_.OneIn(15) ? Ids{0} : Ids{});
    }
    if (answer.body_case() != v1::DaemonMessage::BODY_NOT_SET) daemon.answers.push_back(answer);
  }

  void Hear(Trainer& trainer, const v1::CoordinatorMessage& message) {
    if (message.has_heartbeat_reply() || message.has_left()) return;
    const Turn turn = std::exchange(trainer.turn, Turn::kCompute);
    const v1::Stamp before = std::exchange(trainer.stamp, message.stamp());
    RestartDeadlines(trainer.stamp.job_id());
    if (message.has_admitted()) {
      ASSERT_EQ(turn, Turn::kAdmission);
      trainer.needs_weights = message.admitted().needs_weights();
      trainer.step = message.admitted().progress().step();
      return;
    }
    ASSERT_EQ(trainer.stamp.attempt(), before.attempt() + (message.has_decision() ? 1 : 0));
    if (message.has_norm()) {
      ASSERT_EQ(turn, Turn::kNorm);
      trainer.turn = Turn::kCommit;
    } else if (!message.has_decision()) {
      ASSERT_EQ(turn, Turn::kGrant);
      trainer.needs_weights = false;
      if (message.has_write_grant()) trainer.turn = Turn::kWrite;
    } else {
      v1::Decision decision = message.decision();
      decision.clear_seat();  // all else is the same for every member
      const bool counts = decision.outcome() != v1::OUTCOME_VOID;
      ASSERT_TRUE(turn == Turn::kDecision || (turn == Turn::kNorm && !counts));
      ASSERT_EQ(decision.step(), trainer.step += counts ? 1 : 0);
      const Attempt attempt(trainer.stamp.job_id(), trainer.stamp.attempt());
      const auto [first, is_new] = decisions_.emplace(attempt, decision.SerializeAsString());
      ASSERT_EQ(first->second, decision.SerializeAsString());
      if (is_new) ++outcomes[decision.outcome()];
      for (const auto& [peer, daemon] : daemons_) {
        if (!daemon.shards.contains(attempt.first)) continue;
        ASSERT_EQ(daemon.updates.contains(attempt), counts);
      }
    }
  }

  void Deliver() {
    const server::Outbox outbox = cluster_.Flush();
    // `at` throws if the peer was ended earlier.
    for (const auto& [peer, command] : CommandsOf(outbox)) Obey(daemons_.at(peer), command);
    for (const auto& [peer, message] : outbox.to_trainers) Hear(trainers_.at(peer), message);
    for (const auto& [peers, message] : outbox.to_many_trainers) {
      for (const PeerId peer : peers) Hear(trainers_.at(peer), message);
    }
    for (const auto& [peer, why] : outbox.ended) {
      if (trainers_.contains(peer)) RestartDeadlines(trainers_.at(peer).stamp.job_id());
      ASSERT_EQ(trainers_.erase(peer) + daemons_.erase(peer), 1U) << "it ended twice";
      ended_[peer] = why;
      ++endings[why.code()];
    }
    CompareWithStatus();
  }

  // Nothing is left of peers and jobs that ended, and no member has missed a decision.
  void CompareWithStatus() const {
    const v1::ClusterStatus status = cluster_.Describe();
    ASSERT_EQ(status.daemons_size(), std::ssize(daemons_));
    int64_t trainers = std::ssize(trainers_);
    int64_t shards = 0;
    for (const auto& [peer, daemon] : daemons_) shards += std::ssize(daemon.shards);
    for (const v1::JobStatus& job : status.jobs()) {
      ASSERT_TRUE(job.trainers_size() > 0 || !job.ephemeral());
      trainers -= job.trainers_size();
      shards -= job.shards_size();
      for (const auto& [peer, trainer] : trainers_) {
        if (trainer.job != job.name() || trainer.turn == Turn::kAdmission) continue;
        ASSERT_EQ(trainer.stamp.attempt(), job.attempt());
        ASSERT_EQ(trainer.step, job.step());
      }
    }
    ASSERT_EQ(trainers, 0);
    ASSERT_EQ(shards, 0);
  }

  Dice dice_;
  server::Cluster cluster_;
  PeerId last_peer_ = 0;
  std::map<PeerId, Trainer> trainers_;
  std::map<PeerId, Daemon> daemons_;
  std::map<PeerId, absl::Status> ended_;
  std::map<Attempt, std::string> decisions_;
};

TEST(SimulationTest, InvariantsHoldUnderFaultsAndTrainingGoesOnAfterThem) {
  std::map<v1::Outcome, int> outcomes;
  std::map<absl::StatusCode, int> endings;
  for (uint64_t seed = 0; seed < 20 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Simulation simulation(seed);
    for (int i = 0; i < 5000 && !HasFailure(); ++i) simulation.Step(/*faults=*/true);
    const auto before = simulation.MembersAndAttempts();
    for (int i = 0; i < 500 && !HasFailure(); ++i) simulation.Step(/*faults=*/false);
    for (const auto& member : simulation.MembersAndAttempts())
      EXPECT_FALSE(before.contains(member));
    simulation.ExpectNothingLeftOnceAllAreGone();
    for (const auto& [outcome, count] : simulation.outcomes) outcomes[outcome] += count;
    for (const auto& [code, count] : simulation.endings) endings[code] += count;
  }
  // The dice reached every outcome, and every way to be lost.
  for (const v1::Outcome outcome : {v1::OUTCOME_APPLIED, v1::OUTCOME_SKIPPED, v1::OUTCOME_VOID}) {
    EXPECT_GT(outcomes[outcome], 50) << outcome;
  }
  using enum absl::StatusCode;
  for (const absl::StatusCode code :
       {kOk, kInvalidArgument, kFailedPrecondition, kDeadlineExceeded, kAborted, kUnavailable}) {
    EXPECT_GT(endings[code], 0) << code;
  }
}

}  // namespace
}  // namespace zerod::test
