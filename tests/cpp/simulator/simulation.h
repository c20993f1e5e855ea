// One seed's run: a cluster on one thread, whose events come in a random order.
//
// First there are faults. Then they stop, and every trainer must make progress and a reader must
// succeed. Then the job is deleted, and nothing may be left. Whatever goes wrong is thrown as an
// exception.
#pragma once

#include "tests/cpp/simulator/coordinator.h"
#include "tests/cpp/simulator/reader.h"
#include "tests/cpp/simulator/trainer.h"

namespace zerod::test::sim {

struct Options {
  Mutation mutation = Mutation::kNone;
  std::string state_prefix;  // of state directories, if parked shards go through real files
  bool traces = false;
};

class Simulation {
 public:
  Simulation(uint64_t seed, Options options, Coverage& coverage)
      : options_(std::move(options)), world_(seed, options_.traces, coverage) {}

  void Run() {
    for (int64_t i = dice_.Between(world_.replicas, 3); i > 0; --i) AddDaemon();
    // Some seeds leave time to recover between faults, and in others the faults overlap.
    const int64_t events_per_fault = int64_t{12} << dice_.Between(0, 3);
    for (int event = 0; event < kEventsWithFaults; ++event) {
      if (dice_.OneIn(events_per_fault)) Fault();
      if (dice_.OneIn(kEventsPerSecond) || !Act()) Tick();
    }
    Recover();
    TearDown();
    world_.coverage["events"] += events_;
  }

 private:
  static constexpr int kEventsWithFaults = 1200;
  static constexpr int kEventsPerSecond = 80;
  static constexpr size_t kMostDaemons = 5;
  static constexpr size_t kMostTrainers = 4;
  static constexpr size_t kMostReaders = 2;
  static constexpr size_t kMostLateFrames = 16;

  void AddDaemon() {
    const std::string& prefix = options_.state_prefix;
    daemons_.push_back(std::make_unique<Daemon>(
        world_, daemons_,
        [this, is_own = daemons_.empty()] { return coordinator_.AcceptDaemon(is_own); },
        options_.mutation, prefix.empty() ? "" : absl::StrCat(prefix, daemons_.size())));
    Start(*daemons_.back());
  }

  void Start(Daemon& daemon) {
    SIM_TRACE(world_, "daemon ", daemon.id(), " starts");
    daemon.Start();
    if (!world_.elects && !coordinator_.is_up() && daemons_[0]->is_up()) coordinator_.Start({});
  }

  // Stands in for etcd.
  void Elect() {
    std::set<std::string> registered;
    for (const auto& daemon : daemons_) {
      if (daemon->is_up()) registered.insert(daemon->id());
    }
    if (coordinator_.is_up()) return coordinator_.SetRegistered(registered);
    const size_t first = dice_.Between(0, 1023);
    for (size_t i = 0; i < daemons_.size() && (world_.faults_stopped || dice_.OneIn(2)); ++i) {
      leader_ = (first + i) % daemons_.size();
      if (!daemons_[leader_]->is_up() || daemons_[leader_]->is_stopping()) continue;
      Announce("a coordinator is elected", daemons_[leader_]->id());
      return coordinator_.Start(registered);
    }
  }

  // Starts a lone trainer or a team.
  void Launch() {
    std::shared_ptr<Team> team;
    if (world_.has_teams && !dice_.OneIn(3)) {
      team = std::make_shared<Team>(Team{absl::StrCat("launch ", last_pid_ + 1)});
    }
    for (uint32_t rank = 0; rank < (team ? kTeamSize : 1); ++rank) {
      trainers_.push_back(std::make_unique<Trainer>(
          world_, daemons_, [this] { return coordinator_.AcceptTrainer(); }, ++last_pid_, team));
    }
  }

  // Readers come and go. Once the faults have stopped, they come only until one has succeeded.
  void TickReaders() {
    if (!readers_.empty() && !world_.faults_stopped && dice_.OneIn(20)) readers_.front()->Kill();
    std::erase_if(readers_, [](const auto& reader) { return reader->has_exited(); });
    for (const auto& reader : readers_) reader->Beat();
    const bool is_due = world_.faults_stopped ? !world_.has_read_after_faults : dice_.OneIn(2);
    if (!is_due || readers_.size() == kMostReaders) return;
    if (std::shared_ptr<ReaderStream> stream = coordinator_.AcceptReader()) {
      readers_.push_back(std::make_unique<Reader>(world_, daemons_, std::move(stream)));
    }
  }

  // Lets one process do one thing. Returns false if all are waiting.
  bool Act() {
    ++events_;
    if (!world_.late_frames.empty() && dice_.OneIn(10)) ServeLateFrame();
    // The coordinator has two chances, since everyone talks to it.
    const size_t count = trainers_.size() + daemons_.size() + readers_.size() + 2;
    const size_t first = dice_.Between(0, 1023);
    for (size_t i = 0; i < count; ++i) {
      if (LetAct((first + i) % count)) return true;
    }
    return false;
  }

  // The processes are numbered through the trainers, the readers, the daemons and the coordinator.
  bool LetAct(size_t index) {
    if (index < trainers_.size()) return trainers_[index]->Act();
    index -= trainers_.size();
    if (index < readers_.size()) return readers_[index]->Act();
    index -= readers_.size();
    if (index >= daemons_.size()) return coordinator_.Act();
    if (!daemons_[index]->Act()) return false;
    if (coordinator_.is_up() && !daemons_[leader_]->is_up()) coordinator_.Exit(/*crashes=*/false);
    return true;
  }

  void ServeLateFrame() {
    std::vector<Frame>& late_frames = world_.late_frames;
    std::swap(late_frames[dice_.Between(0, std::ssize(late_frames) - 1)], late_frames.back());
    const std::optional<absl::Status> status =
        daemons_[late_frames.back().daemon]->Serve(late_frames.back());
    if (status && absl::IsAborted(*status)) ++world_.coverage["a stale frame is refused"];
    if (status && absl::IsAlreadyExists(*status)) ++world_.coverage["a repeated push is refused"];
    if (status || late_frames.size() > kMostLateFrames) late_frames.pop_back();
  }

  // A second passes. Operators start what is down, sooner or later.
  void Tick() {
    ++world_.now_s;
    if (coordinator_.is_up()) coordinator_.Tick();
    std::erase_if(trainers_, [](const auto& trainer) { return trainer->has_exited(); });
    for (const auto& trainer : trainers_) trainer->Beat();
    for (const auto& daemon : daemons_) {
      if (world_.is_journaled && daemon->down_s() >= 2 * kLeaseS) world_.MarkFaulty(daemon->id());
      if (!daemon->is_up() && (world_.faults_stopped || dice_.OneIn(3))) Start(*daemon);
    }
    if (world_.elects) Elect();
    if (world_.has_readers) TickReaders();
    if (trainers_.empty() && (world_.faults_stopped || dice_.OneIn(2))) {
      for (int64_t i = dice_.Between(1, 3); i > 0; --i) Launch();
    }
  }

  void Fault() {
    const int duration_s = static_cast<int>(dice_.Between(1, int64_t{3} * kLeaseS));
    if (dice_.OneIn(2)) {
      InjectFault(*daemons_[dice_.Between(0, std::ssize(daemons_) - 1)], duration_s);
    } else if (trainers_.size() < kMostTrainers && (trainers_.empty() || dice_.OneIn(3))) {
      Launch();
    } else {
      InjectFault(*trainers_[dice_.Between(0, std::ssize(trainers_) - 1)], duration_s);
    }
  }

  void Announce(const char* fault, const std::string& whom) {
    SIM_TRACE(world_, "FAULT: ", fault, ": ", whom);
    ++world_.coverage[fault];
  }

  void InjectFault(Trainer& trainer, int duration_s) {
    const std::string pid = std::to_string(trainer.pid());
    switch (dice_.Between(0, 3)) {
      case 0:
        Announce("a trainer is killed", pid);
        return trainer.Kill(dice_.OneIn(4) ? duration_s : 0);
      case 1:
        Announce("a trainer leaves", pid);
        return trainer.Leave();
      case 2:
        Announce("a trainer freezes", pid);
        return trainer.Freeze(world_.now_s + duration_s);
      default:
        Announce("a trainer is cut off from the coordinator", pid);
        return trainer.CutControl(world_.now_s + duration_s);
    }
  }

  void InjectFault(Daemon& daemon, int duration_s) {
    constexpr int64_t kLastGentle = 6;
    if (!daemon.is_up()) return Start(daemon);
    const bool is_coordinator = coordinator_.is_up() && &daemon == daemons_[leader_].get();
    if (world_.elects && coordinator_.is_up() && dice_.OneIn(8)) {
      Announce("the coordinator is deposed", daemons_[leader_]->id());
      return coordinator_.Exit(/*crashes=*/true, duration_s);
    }
    if (world_.elects && !world_.is_harsh && coordinator_.is_up() && dice_.OneIn(6)) {
      return InjectEtcdFault();
    }
    const int64_t fault = dice_.Between(0, world_.is_harsh ? kLastGentle + 5 : kLastGentle);
    if (fault > kLastGentle) world_.MarkFaulty(daemon.id());
    switch (fault) {
      case 0:
        if (daemons_.size() == kMostDaemons) return;
        Announce("a daemon is added", std::to_string(daemons_.size()));
        return AddDaemon();
      case 1:
      case 2:
        if (!coordinator_.is_up()) return;
        Announce("a daemon is drained", daemon.id());
        return void(coordinator_.Drain(daemon.id()));
      case 3:
      case 4:
        if (daemon.is_stopping()) return;
        Announce(is_coordinator ? "the coordinator stops" : "a daemon stops", daemon.id());
        return daemon.Stop();
      case 5:
        Announce("a daemon stalls", daemon.id());
        return daemon.Stall(world_.now_s + duration_s);
      case kLastGentle:
        Announce("a daemon's lanes are cut", daemon.id());
        return daemon.CutData(world_.now_s + duration_s);
      case 7:
        if (is_coordinator) return;
        Announce("a daemon is cut off from the coordinator", daemon.id());
        return daemon.CutControl(world_.now_s + duration_s);
      case 8:
        if (is_coordinator) return;
        Announce("a daemon's connection breaks", daemon.id());
        return daemon.Reset(dice_.OneIn(2) ? duration_s : 0);
      case 9:
        Announce("a daemon's disk fails", daemon.id());
        return daemon.LoseShards();
      default:
        Announce(is_coordinator ? "the coordinator is killed" : "a daemon is killed", daemon.id());
        if (is_coordinator) coordinator_.Exit(/*crashes=*/true);
        return daemon.Kill();
    }
  }

  // The daemons then have the job's only good record, so they must rejoin before the next fault.
  void InjectEtcdFault() {
    if (dice_.OneIn(2)) return coordinator_.TakeSnapshot();
    const auto is_in_step = [](const auto& daemon) { return daemon->IsInStep(); };
    if (!std::ranges::all_of(daemons_, is_in_step) || !coordinator_.HasOnlyCopiedRecords()) return;
    Announce("etcd loses writes", daemons_[leader_]->id());
    coordinator_.RestoreSnapshot();
    while (!coordinator_.is_up() || !std::ranges::all_of(daemons_, is_in_step)) {
      if (dice_.OneIn(kEventsPerSecond) || !Act()) Tick();
    }
  }

  // Asks again for every drain, as zeroctl does, and adds a daemon if too few are usable.
  bool FinishDrains() {
    const v1::ClusterStatus status = coordinator_.Describe();
    if (status.daemons_size() < std::ssize(daemons_)) return false;
    const auto is_usable = [&](const v1::DaemonStatus& daemon) {
      return !daemon.is_draining() && !daemons_[Daemon::IndexOf(daemon.id())]->has_bad_disk();
    };
    if (std::ranges::count_if(status.daemons(), is_usable) < world_.replicas) {
      AddDaemon();
      return false;
    }
    bool are_done = true;
    for (const v1::DaemonStatus& daemon : status.daemons()) {
      if (daemon.is_draining()) are_done &= coordinator_.Drain(daemon.id());
    }
    return are_done;
  }

  bool HasAllCopies() const {
    const v1::ClusterStatus status = coordinator_.Describe();
    return status.jobs_size() == 1 && status.jobs(0).copies() == world_.replicas;
  }

  // Training must go on far sooner than the default step timeout, which would hide a hang.
  void Recover() {
    SIM_TRACE(world_, "the faults stop");
    world_.faults_stopped = true;
    const int deadline_s = world_.now_s + 5 * kLeaseS;
    const auto has_progressed = [](const auto& trainer) {
      return trainer->steps_after_faults() >= 2;
    };
    const auto is_running = [](const auto& daemon) {
      return daemon->is_up() && !daemon->is_stopping();
    };
    while (true) {
      for (int event = 0; event < kEventsPerSecond && Act();) ++event;
      if (coordinator_.is_up() && std::ranges::all_of(daemons_, is_running) && FinishDrains() &&
          HasAllCopies() && !trainers_.empty() && std::ranges::all_of(trainers_, has_progressed) &&
          (world_.has_read_after_faults || !world_.has_readers)) {
        return;
      }
      SIM_REQUIRE(world_.now_s < deadline_s, "no progress without faults: ",
                  coordinator_.is_up() ? coordinator_.Describe().ShortDebugString() : "");
      Tick();
    }
  }

  void Quiesce() {
    for (int events = 0; Act(); ++events) SIM_REQUIRE(events < 10000, "it never comes to rest");
  }

  void TearDown() {
    for (const auto& trainer : trainers_) trainer->Leave();
    for (const auto& reader : readers_) reader->Kill();
    Quiesce();
    const v1::ClusterStatus status = coordinator_.Describe();
    SIM_REQUIRE(status.jobs_size() == 1 && status.jobs(0).phase() == "idle" &&
                    status.jobs(0).snapshots() == 0,
                "the job is not at rest: ", status.ShortDebugString());
    std::vector<uint64_t> planned_bytes(daemons_.size());
    for (const v1::ShardStatus& shard : status.jobs(0).shards()) {
      planned_bytes[Daemon::IndexOf(shard.daemon_id())] = shard.bytes();
    }
    for (size_t i = 0; i < daemons_.size(); ++i) {
      const uint64_t lanes_bytes = daemons_[i]->UsedBytes() - planned_bytes[i];
      const uint64_t peers = world_.replicas > 1 ? status.jobs(0).shards_size() - 1 : 0;
      SIM_REQUIRE(lanes_bytes % kGrpcLaneFootprintBytes == 0 &&
                      lanes_bytes / kGrpcLaneFootprintBytes <= peers,
                  "daemon ", i, " uses ", daemons_[i]->UsedBytes(), " bytes, but should use ",
                  planned_bytes[i]);
    }
    coordinator_.DeleteJob();
    Quiesce();
    SIM_REQUIRE(coordinator_.Describe().jobs().empty() && !coordinator_.has_records(),
                "the coordinator keeps something of a deleted job");
    for (const auto& daemon : daemons_) {
      SIM_REQUIRE(daemon->HoldsNothing() && daemon->UsedBytes() == 0, "daemon ", daemon->id(),
                  " keeps something of a deleted job");
    }
  }

  const Options options_;
  World world_;
  Dice& dice_ = world_.dice;
  Coordinator coordinator_{world_, options_.mutation};
  Daemon::All daemons_;
  std::vector<std::unique_ptr<Trainer>> trainers_;
  std::vector<std::unique_ptr<Reader>> readers_;
  size_t leader_ = 0;  // the daemon that is the coordinator
  uint32_t last_pid_ = 0;
  int events_ = 0;
};

}  // namespace zerod::test::sim
