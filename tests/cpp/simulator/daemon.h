// A daemon with real shards. It stands in for ShardRegistry, CoordinatorLink and Saver, which have
// threads.
#pragma once

#include <functional>
#include <set>

#include "server/shard/command_handler.h"
#include "server/shard/kept_record.h"
#include "tests/cpp/simulator/peer_lane.h"

namespace zerod::test::sim {

class Daemon {
 public:
  using All = std::vector<std::unique_ptr<Daemon>>;
  // Returns null while the coordinator is down.
  using Dial = std::function<std::shared_ptr<DaemonStream>()>;

  // Without elections the first is the coordinator's. Without a `state_path`, a saved shard just
  // stays in memory.
  Daemon(World& world, const All& all, Dial dial, Mutation mutation, const std::string& state_path)
      : world_(world), all_(all), index_(all.size()), dial_(std::move(dial)), mutation_(mutation) {
    if (!state_path.empty()) state_ = Must(server::StateDirectory::Open(state_path));
    resources_.state = state_.get();
  }

  static size_t IndexOf(const std::string& daemon_id) { return daemon_id[0] - '0'; }
  std::string id() const { return std::to_string(index_); }
  bool is_up() const { return is_up_; }
  bool is_stopping() const { return is_stopping_; }
  int down_s() const { return is_up_ ? 0 : world_.now_s - down_since_s_; }
  // Whether its disk has failed since it last joined.
  bool has_bad_disk() const { return has_bad_disk_; }
  uint64_t UsedBytes() { return budget_.limit_bytes() - budget_.free_bytes(); }
  // Whether it has joined, gets all that it is sent, and has no file that could go stale.
  bool IsInStep() const {
    const auto is_saved = [](const auto& entry) { return entry.second->saved_at.has_value(); };
    return is_welcome_ && !is_stopping_ && !stream_->end && world_.now_s >= stream_->cut_until_s &&
           std::ranges::none_of(jobs_, is_saved);
  }
  bool HoldsNothing() {
    return jobs_.empty() && (!state_ || Must(state_->FilesEndingIn(server::kShardSuffix)).empty());
  }

  void Start() {
    is_up_ = true;
    if (!state_) return;
    for (const std::string& file : Must(state_->FilesEndingIn(server::kShardSuffix))) {
      auto job = std::make_unique<Job>(*this);
      const v1::StoredShard header = Must(job->handler.Load(file, absl::OkStatus));
      job->saved_at = job->last_queued = header.stamp();
      job->is_saved_sealed = job->handler.is_sealed();
      job->saved_record.assign(header.records().begin(), header.records().end());
      job->ReloadRecord();
      job->is_unchanged = true;
      if (!job->is_saved_sealed) job->parked = job->saved_at;
      ++world_.coverage["a shard is read from its file"];
      const std::string job_id = job->saved_at->job_id();
      jobs_[job_id] = std::move(job);
    }
  }

  // Acts like SIGTERM.
  void Stop() {
    is_stopping_ = true;
    if (is_welcome_) stream_->up.emplace_back().set_stopping(true);
  }

  void Kill() {
    HangUp();
    is_up_ = is_stopping_ = false;
    down_since_s_ = world_.now_s;
    for (const auto& [job_id, job] : jobs_) {
      if (job->saved_at && IsBefore(*job->saved_at, job->last_queued)) {
        ++world_.coverage["a file outlasts its stamp"];
      }
    }
    std::erase_if(jobs_, [&](const auto& entry) { return state_ || !entry.second->saved_at; });
    for (const auto& [job_id, job] : jobs_) {
      job->queue.clear();
      job->saves.clear();
      job->last_queued = *job->saved_at;
      job->ReloadRecord();
      job->parked = job->is_saved_sealed ? std::nullopt : job->saved_at;
      job->is_unchanged = true;
    }
  }

  // Breaks the daemon's connection, which the coordinator notices only later.
  void Reset(int unnoticed_s) {
    if (!stream_) return;
    stream_->up.clear();
    stream_->cut_until_s = world_.now_s + unnoticed_s;
    LoseCoordinator();
  }
  // Loses the shards, as when their tier reports an I/O error.
  void LoseShards() {
    for (const auto& [job_id, job] : jobs_) {
      if (!job->shard || job->parked || job->saved_at) continue;
      job->shard->Shut();
      TellOfLoss(job_id);
      job->is_lost = true;
      job->queue.clear();
      job->saves.clear();
    }
  }
  void CutControl(int until_s) {
    if (stream_) stream_->cut_until_s = until_s;
  }
  void CutData(int until_s) { unreachable_until_s_ = until_s; }
  // Keeps the jobs' threads from doing anything until then.
  void Stall(int until_s) { stalled_until_s_ = until_s; }

  // Does one thing, if it can.
  bool Act() {
    if (!is_up_) return false;
    if (!stream_ && is_stopping_) return Work() || SaveAndExit();
    if (!stream_) return Work() || Join();
    return world_.dice.OneIn(2) ? Work() || Listen() : Listen() || Work();
  }

  // Returns nothing if the frame has to wait.
  std::optional<absl::Status> Serve(const Frame& frame) {
    if (!is_up_) return absl::UnavailableError("the daemon is down");
    if (!IsReachable()) return std::nullopt;
    const auto found = jobs_.find(frame.request.stamp().job_id());
    if (found == jobs_.end() || !found->second->shard) return absl::NotFoundError("no shard");
    if (frame.request.has_write() && found->second->AwaitsSave()) return std::nullopt;
    return found->second->mutant.Serve(*found->second->shard, frame);
  }

 private:
  struct Job {
    explicit Job(Daemon& daemon)
        : mutant(daemon.world_, daemon.mutation_),
          handler(daemon.resources_,
                  {.tell = [&daemon](const v1::DaemonMessage& message) { daemon.Tell(message); },
                   .publish = [this](std::shared_ptr<server::Shard> next) { shard.swap(next); },
                   .check = absl::OkStatus,
                   .dial = [&daemon](const v1::Endpoint& to) { return daemon.DialPeer(to); }}) {}

    // Only the oldest save gets copies. For a later one, a change waits.
    bool AwaitsSave() const { return pinned.size() > 1; }

    void ReloadRecord() {
      record = {};
      for (const v1::RecordCopy& part : saved_record) record.Take(part);
      record.Interrupt();
    }

    server::KeptRecord record;
    std::vector<v1::RecordCopy> saved_record;
    std::shared_ptr<server::Shard> shard;
    Mutant mutant;
    server::CommandHandler handler;
    std::deque<v1::DaemonCommand> queue;
    std::deque<v1::DaemonCommand> saves;  // as on the saver's thread
    std::set<uint64_t> pinned;            // the snapshots of saves
    std::optional<v1::Stamp> parked;      // once the queue is done
    std::optional<v1::Stamp> saved_at;    // while it has a file
    bool is_saved_sealed = false;
    bool is_unchanged = false;  // once the queue is done
    bool is_lost = false;
    bool lacks_coordinator = false;
    v1::Stamp last_queued;
    v1::Placement placement;             // as last told
    std::optional<int> patient_until_s;  // the end of its wait for peers
  };

  bool IsReachable() const { return world_.faults_stopped || world_.now_s >= unreachable_until_s_; }

  void Tell(const v1::DaemonMessage& message) {
    if (is_welcome_) stream_->up.push_back(message);
  }

  void TellOfLoss(const std::string& job_id) {
    has_bad_disk_ = true;
    v1::DaemonMessage message;
    message.mutable_stamp()->set_job_id(job_id);
    *message.mutable_shard_lost() = ToProto(absl::DataLossError("its disk failed"));
    Tell(message);
  }

  bool Join() {
    if (world_.now_s < rejoin_at_s_ || !(stream_ = dial_())) return false;
    stream_->offer_draft = [this, stream = stream_.get()](const v1::RecordCopy& draft) {
      const auto found = jobs_.find(draft.summary().stamp().job_id());
      if (stream_.get() != stream || found == jobs_.end()) return false;
      found->second->record.Take(draft);
      return true;
    };
    v1::Hello& hello = hello_ = v1::Hello();
    hello.set_protocol_version(kProtocolVersion);
    hello.mutable_endpoint()->set_daemon_id(id());
    hello.mutable_endpoint()->set_address("unix:d" + id());
    hello.mutable_endpoint()->set_is_coordinator(index_ == 0 && !world_.elects);
    hello.set_election(stream_->election);
    hello.set_memory_budget_bytes(budget_.limit_bytes());
    hello.set_host(absl::StrCat("host", index_ % 3));
    hello.set_simd_target("none");
    hello.add_checkpoint_roots(kCheckpointRoot);
    hello.set_has_state_directory(true);
    for (const auto& [job_id, job] : jobs_) {
      *(job->parked ? hello.add_parked() : hello.add_live()) =
          job->parked.value_or(job->last_queued);
      if (job->saved_at && job->is_unchanged) hello.add_saved_jobs(job_id);
      if (const auto summary = job->record.Summary()) *hello.add_records() = *summary;
    }
    hello.set_has_loaded_shards(std::ranges::any_of(
        jobs_, [](const auto& entry) { return entry.second->saved_at.has_value(); }));
    has_bad_disk_ = false;
    *stream_->up.emplace_back().mutable_hello() = hello;
    return true;
  }

  // Returns whether the command was one of those that are for no shard.
  bool HearOfRecords(const v1::DaemonCommand& command) {
    if (command.has_welcome()) {
      is_welcome_ = true;
      if (is_stopping_) Stop();
    } else if (command.has_wanted_record()) {
      const server::KeptRecord& record = jobs_.at(command.stamp().job_id())->record;
      hello_.set_record(Must(record.Get(command.wanted_record())).SerializeAsString());
      *stream_->up.emplace_back().mutable_hello() = hello_;
      if (command.wanted_record() == v1::RecordCopy::KIND_DRAFT) {
        ++world_.coverage["a draft completes a record"];
      }
    } else if (command.has_record()) {
      const auto found = jobs_.find(command.record().summary().stamp().job_id());
      if (found != jobs_.end()) found->second->record.Take(command.record());
    } else {
      return false;
    }
    return true;
  }

  void HangUp() {
    is_welcome_ = false;
    if (stream_) std::exchange(stream_, nullptr)->is_closed = true;
  }

  void LoseCoordinator() {
    HangUp();
    rejoin_at_s_ = world_.now_s + 1;
    std::erase_if(jobs_, [&](const auto& entry) {
      const Job& job = *entry.second;
      const bool stays = job.parked || ((world_.is_journaled || job.is_unchanged) && !job.is_lost);
      if (!stays) Must(entry.second->handler.ForgetFile());
      return !stays;
    });
    for (const auto& [job_id, job] : jobs_) {
      std::erase_if(job->queue, [](const auto& command) { return command.has_snapshot(); });
      job->saves.clear();
      job->pinned.clear();
      job->lacks_coordinator = true;
      job->record.Interrupt();
      if (job->shard) job->shard->ReleaseSnapshots();
    }
  }

  bool SaveAndExit() {
    for (const auto& [job_id, job] : jobs_) {
      if (!job->queue.empty()) return false;
    }
    for (const auto& [job_id, job] : jobs_) {
      const bool needs_sums = job->handler.is_sealed() && world_.is_journaled;
      if (job->saved_at && (job->is_saved_sealed || !needs_sums)) {
        if (state_) Must(job->handler.Save(job->record.Parts(), absl::OkStatus));
        continue;
      }
      job->is_saved_sealed = needs_sums;
      job->saved_record = job->record.Parts();
      if (needs_sums) {
        ++world_.coverage["a shard is saved with its sums"];
      } else if (!job->parked) {
        // A parked shard cannot catch up on the end of a write round or a move that it has missed.
        world_.MarkFaulty(id());
        ++world_.coverage["a shard is saved without a coordinator"];
        v1::DaemonCommand park;
        *park.mutable_stamp() = *(job->parked = job->last_queued);
        park.set_park(true);
        if (!state_) Must(job->handler.Execute(park));
      }
      if (state_) Must(job->handler.Save(job->record.Parts(), absl::OkStatus));
      job->saved_at = job->parked.value_or(job->last_queued);
    }
    SIM_TRACE(world_, "daemon ", index_, " exits");
    Kill();
    return true;
  }

  bool Listen() {
    if (!world_.faults_stopped && world_.now_s < stream_->cut_until_s) return false;
    if (stream_->down.empty()) {
      if (!stream_->end) return false;
      LoseCoordinator();
      return true;
    }
    v1::DaemonCommand command = std::move(stream_->down.front());
    stream_->down.pop_front();
    if (HearOfRecords(command)) return true;
    if (command.has_ping()) stream_->up.emplace_back().mutable_usage();
    const std::string job_id = command.stamp().job_id();
    if (command.has_create_shard() && !jobs_.contains(job_id)) {
      jobs_[job_id] = std::make_unique<Job>(*this);
      world_.faulty.erase(id());
    }
    const auto found = jobs_.find(job_id);
    if (found == jobs_.end()) return true;
    Job& job = *found->second;
    if (command.has_drop_shard()) {
      SIM_TRACE(world_, "daemon ", index_, " drops its shard of ", job_id);
      Must(job.handler.ForgetFile());
      jobs_.erase(found);
      return true;
    }
    if (std::exchange(job.lacks_coordinator, false) && job.is_lost) TellOfLoss(job_id);
    if (job.is_lost) return true;
    if (command.has_snapshot() && !command.snapshot().has_pin()) {
      ExecuteOutOfOrder(job, std::move(command));
      return true;
    }
    if (!command.has_snapshot()) job.last_queued = command.stamp();
    job.is_unchanged = !server::OutdatesSavedState(command, world_.is_journaled) &&
                       (job.is_unchanged || command.has_park());
    if (command.has_park()) job.parked = command.stamp();
    if (command.has_roster()) job.parked.reset();
    job.queue.push_back(std::move(command));
    return true;
  }

  void ExecuteOutOfOrder(Job& job, v1::DaemonCommand command) {
    const uint64_t id = command.snapshot().snapshot();
    if (!command.snapshot().has_release()) return job.saves.push_back(std::move(command));
    const auto is_its = [id](const auto& each) { return each.snapshot().snapshot() == id; };
    std::erase_if(job.queue, is_its);
    std::erase_if(job.saves, is_its);
    job.pinned.erase(id);
    command.mutable_snapshot()->mutable_release()->clear_discard();  // there are no files
    Execute(job, command);
  }

  bool Work() {
    if (!world_.faults_stopped && world_.now_s < stalled_until_s_) return false;
    for (const auto& [job_id, job] : jobs_) {
      working_on_ = job_id;
      const bool may_fill = stream_ && !job->is_lost && job->queue.empty();
      if (may_fill && job->handler.WantsToFill() &&
          world_.dice.OneIn(world_.faults_stopped ? 1 : 8) && job->handler.Fill().ok()) {
        if (!job->handler.WantsToFill()) job->saved_at.reset();
        return true;
      }
      const bool waits = job->queue.empty() || AwaitsPeers(*job) ||
                         (job->queue.front().has_update() && job->AwaitsSave());
      if (!job->saves.empty() && (waits || world_.dice.OneIn(4))) {
        Save(*job, job->saves.front());
        job->saves.pop_front();
        return true;
      }
      if (waits) continue;
      v1::DaemonCommand command = std::move(job->queue.front());
      job->mutant.Change(command);
      job->queue.pop_front();
      job->patient_until_s.reset();
      Execute(*job, command);
      return true;
    }
    return false;
  }

  void Execute(Job& job, const v1::DaemonCommand& command) {
    SIM_TRACE(world_, "daemon ", index_, " executes ", command.ShortDebugString());
    if (command.snapshot().pin().contents() >= v1::Pin::CONTENTS_STATE) {
      job.pinned.insert(command.snapshot().snapshot());
    }
    if (server::OutdatesSavedState(command, world_.is_journaled)) job.saved_at.reset();
    if (command.has_create_shard() && !job.shard)
      job.placement = command.create_shard().placement();
    if (command.has_assign_roles()) job.placement = command.assign_roles().placement();
    Must(job.handler.Execute(command));
    // In memory, a sealed shard keeps its sums only until the next stamp.
    if (state_ ? !job.handler.has_file() : job.is_saved_sealed && !command.has_snapshot()) {
      job.saved_at.reset();
    }
    if (job.shard) job.mutant.Follow(*job.shard, command);
  }

  // Reads the snapshot as a writer of checkpoints would.
  void Save(Job& job, const v1::DaemonCommand& command) {
    const v1::SnapshotCommand& order = command.snapshot();
    v1::DaemonMessage answer;
    *answer.mutable_stamp() = command.stamp();
    answer.mutable_snapshot()->set_snapshot(order.snapshot());
    const auto& tensors = job.shard->store().layout().tensors();
    const Model model(tensors.size(), tensors[0].name());
    if (order.has_publish()) {
      const v1::Ledger& ledger = order.publish().ledger();
      const Oracle::State& state = world_.oracle.After(ledger.progress().step());
      for (uint32_t tensor = 0; tensor < kTrainableTensors; ++tensor) {
        SIM_REQUIRE(ledger.update_counts(static_cast<int>(model.IdOf(tensor))) ==
                        state.update_counts[tensor],
                    "a saved count of updates differs from the oracle's");
      }
      const v1::Destination& to = order.publish().destination();
      world_.checkpoints[to.directory() + "/" + to.tag()] = ledger;
      answer.mutable_snapshot()->set_published(true);
      return Tell(answer);
    }
    const std::string& tag = order.write_part().destination().tag();
    const uint64_t step = std::stoul(tag.substr(tag.find_first_of("0123456789")));
    for (const bool is_slot : {false, true}) {
      Frame frame{.daemon = index_, .step = step, .model = model};
      *frame.request.mutable_stamp() = command.stamp();
      frame.request.set_snapshot(order.snapshot());
      frame.request.mutable_fetch()->set_slot(is_slot ? kMomentum : "master");
      for (const server::Chunk& chunk : job.shard->store().chunks()) {
        if (!chunk.is_primary() || (is_slot && !chunk.tensor().trainable())) continue;
        frame.Add(kFirstChunk[model.TensorWith(chunk.tensor_id())] + chunk.index());
      }
      if (!frame.request.pieces().empty()) Must(world_.Serve(*job.shard, frame));
    }
    answer.mutable_snapshot()->mutable_part()->set_part(order.write_part().part());
    Tell(answer);
  }

  std::shared_ptr<server::Shard> Find(const std::string& job_id) const {
    const auto found = jobs_.find(job_id);
    return is_up_ && found != jobs_.end() ? found->second->shard : nullptr;
  }

  // Whether a frame with this stamp would wait at the shard.
  bool IsBehind(server::Shard& shard, const v1::Stamp& stamp) const {
    const server::Chunk& chunk = shard.store().chunks().front();
    v1::Request probe;
    *probe.mutable_stamp() = stamp;
    probe.set_from_daemon(true);
    probe.mutable_fetch();
    v1::Piece& piece = *probe.add_pieces();
    piece.set_tensor(chunk.tensor_id());
    piece.set_chunk(chunk.index());
    piece.set_dtype(static_cast<v1::DType>(chunk.tensor().dtype()));
    std::vector<std::byte> buffer(chunk.SizeBytes(kWeights));
    return shard.Serve(probe, buffer, 0, world_.scratch, NeverWait).status() == NeverWait();
  }

  // A move or a forward runs in one go here, so its wait for the peers comes beforehand.
  bool AwaitsPeers(Job& job) {
    const v1::DaemonCommand& command = job.queue.front();
    const bool copies = world_.replicas > 1;
    if (copies ? !command.has_measure() : !command.create_shard().has_donors()) return false;
    if (job.last_queued.attempt() > command.stamp().attempt()) return false;
    if (!job.patient_until_s) job.patient_until_s = world_.now_s + kLeaseS;
    for (const v1::Endpoint& endpoint :
         (copies ? job.placement : command.create_shard().donors()).daemons()) {
      const Daemon& peer = *all_[IndexOf(endpoint.daemon_id())];
      const std::shared_ptr<server::Shard> shard = peer.Find(command.stamp().job_id());
      if (shard && &peer != this && (!peer.IsReachable() || IsBehind(*shard, command.stamp()))) {
        return world_.now_s < *job.patient_until_s;
      }
    }
    return false;
  }

  absl::StatusOr<std::unique_ptr<Lane>> DialPeer(const v1::Endpoint& endpoint) const {
    const auto find = [&peer = *all_[IndexOf(endpoint.daemon_id())], job_id = working_on_] {
      return peer.IsReachable() ? peer.Find(job_id) : nullptr;
    };
    return std::make_unique<PeerLane>(find, mutation_);
  }

  World& world_;
  const All& all_;
  const size_t index_;
  const Dial dial_;
  const Mutation mutation_;
  server::MemoryBudget budget_{uint64_t{1} << 30};
  kernels::ThreadPool pool_{1};
  server::Resources resources_{budget_, pool_};
  std::unique_ptr<server::StateDirectory> state_;
  std::shared_ptr<DaemonStream> stream_;
  std::map<std::string, std::unique_ptr<Job>> jobs_;  // by id
  std::string working_on_;
  v1::Hello hello_;
  bool is_welcome_ = false;
  bool is_up_ = false;
  bool is_stopping_ = false;
  bool has_bad_disk_ = false;
  int down_since_s_ = 0;
  int rejoin_at_s_ = 0;
  int unreachable_until_s_ = 0;
  int stalled_until_s_ = 0;
};

}  // namespace zerod::test::sim
