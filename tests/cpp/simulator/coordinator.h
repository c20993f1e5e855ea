// The real coordinator, with simulated streams and disk. It checks all that the coordinator says.
#pragma once

#include "server/coordinator/cluster.h"
#include "server/metadata/metadata.h"
#include "tests/cpp/commands.h"
#include "tests/cpp/simulator/mutant.h"
#include "tests/cpp/simulator/team_checker.h"

namespace zerod::test::sim {

// These phrases of the coordinator's log show which situations the seeds have reached.
inline constexpr std::array kLogPhrases{"is void",
                                        "lease lapsed",
                                        "step_timeout_s",
                                        "has moved",
                                        "cannot move",
                                        "is suspended",
                                        "goes on from step",
                                        "waits for its daemons",
                                        "not stopped in good order",
                                        "came back without",
                                        "joined again",
                                        "now trains",
                                        "its disk failed",
                                        "loaded a checkpoint",
                                        "no checkpoint to go back to",
                                        "other copies take over",
                                        "gives up its part",
                                        "new copies are whole",
                                        "did not come back",
                                        "from a daemon's copy"};

class Coordinator {
 public:
  Coordinator(World& world, Mutation mutation) : world_(world), mutation_(mutation) {}

  bool is_up() const { return cluster_.has_value(); }
  bool has_records() const { return !disk_.empty(); }
  v1::ClusterStatus Describe() const { return cluster_->Describe(); }

  void SetRegistered(std::set<std::string> ids) { cluster_->SetRegistered(std::move(ids)); }

  void Start(std::set<std::string> registered) {
    election_ += world_.elects ? 1 : 0;
    is_serving_ = world_.elects;
    ++incarnation_;
    cluster_.emplace(
        server::Leases{absl::Seconds(kLeaseS)},
        [this] { return absl::StrCat(absl::Hex(++last_id_, absl::kZeroPad16)); },
        /*is_durable=*/true, "",
        server::ClusterOptions{.election = election_, .history = History()});
    SetRegistered(std::move(registered));
    for (const auto& [name, record] : std::map(disk_)) Must(cluster_->Restore(record));
    Flush();
  }

  // If it `crashes`, some of what it has sent never arrives. Some peers get the rest, and notice
  // its end, only after `unnoticed_s`.
  void Exit(bool crashes, int unnoticed_s = 0) {
    cluster_.reset();
    is_serving_ = false;
    EndAll(trainers_, crashes, unnoticed_s);
    EndAll(daemons_, crashes, unnoticed_s);
    EndAll(readers_, crashes, unnoticed_s);
    teams_.OnCoordinatorExit();
  }

  void TakeSnapshot() { snapshot_ = {disk_, writes_}; }
  // Whether the daemons have copies of all records.
  bool HasOnlyCopiedRecords() const {
    const auto found = disk_.find(kJob);
    return found != disk_.end() && found->second.has_parked() &&
           !cluster_->Describe().jobs().empty() &&
           cluster_->Describe().jobs(0).phase() != "suspended";
  }
  // Until the first snapshot, this empties the store.
  void RestoreSnapshot() {
    Exit(/*crashes=*/false);
    std::tie(disk_, writes_) = snapshot_;
  }

  // Nobody else can locate the coordinator until its own daemon has joined.
  std::shared_ptr<TrainerStream> AcceptTrainer() { return Accept(trainers_); }
  std::shared_ptr<ReaderStream> AcceptReader() { return Accept(readers_); }
  std::shared_ptr<DaemonStream> AcceptDaemon(bool is_own) {
    is_serving_ |= is_own && is_up();
    return Accept(daemons_);
  }

  // Handles one message, if one has come.
  bool Act() {
    if (!is_up()) return false;
    const size_t count = trainers_.size() + daemons_.size() + readers_.size();
    const size_t first = world_.dice.Between(0, 1023);
    for (size_t i = 0; i < count; ++i) {
      if (HearStream((first + i) % count)) {
        Flush();
        return true;
      }
    }
    return false;
  }

  void Tick() {
    cluster_->Tick(absl::Seconds(1));
    Flush();
    const v1::ClusterStatus status = Describe();
    for (const v1::JobStatus& job : status.jobs()) {
      SIM_REQUIRE(job.waited_s() == 0 || !job.waiting_for().empty(),
                  "the status does not say who is waited for: ", job.ShortDebugString());
      SIM_REQUIRE(job.waited_s() <= world_.step_timeout_s,
                  "a wait outlasts the step timeout: ", job.ShortDebugString());
    }
  }

  // Returns whether the drain is done, or has failed.
  bool Drain(const std::string& daemon_id) {
    v1::DrainRequest request;
    request.set_daemon(daemon_id);
    const absl::StatusOr<v1::DrainReply> reply = cluster_->Drain(request);
    Flush();
    return !reply.ok() || reply->jobs().empty();
  }

  void DeleteJob() {
    v1::DeleteJobRequest request;
    request.set_name(kJob);
    is_deleting_ = true;
    Must(cluster_->DeleteJob(request));
    Flush();
  }

 private:
  template <typename Kind>
  using Streams = std::vector<std::shared_ptr<Kind>>;

  std::optional<server::StoreHistory> History() const {
    if (!world_.elects) return std::nullopt;
    return server::StoreHistory{std::to_string(incarnation_), writes_};
  }

  // Abridges each record whose daemons all take a draft.
  void AbridgeRecords(server::Outbox& outbox) {
    for (const server::CopyOrder& order : outbox.copies) {
      if (!world_.abridges || !order.step_record) continue;
      const auto takes_it = [&](PeerId daemon) {
        const DaemonStream* const stream = Find(daemons_, daemon);
        return stream != nullptr &&
               std::ranges::none_of(stream->down, &v1::DaemonCommand::has_record) &&
               stream->offer_draft(server::CopyOf(order.record, /*is_draft=*/true));
      };
      if (std::ranges::all_of(order.daemons, takes_it)) {
        server::Abridge(*outbox.records[*order.step_record].second);
      }
    }
  }

  void SendCopy(const server::CopyOrder& order) {
    v1::DaemonCommand command;
    *command.mutable_record() = server::CopyOf(order.record, /*is_draft=*/false);
    v1::RecordOrigin& origin = *command.mutable_record()->mutable_summary()->mutable_origin();
    origin.set_coordinator(std::to_string(incarnation_));
    origin.set_writes(writes_[origin.coordinator()]);
    for (const PeerId daemon : order.daemons) {
      if (DaemonStream* const to = Find(daemons_, daemon)) to->down.push_back(command);
    }
  }

  template <typename Kind>
  std::shared_ptr<Kind> Accept(Streams<Kind>& streams) {
    if (!is_serving_) return nullptr;
    streams.push_back(std::make_shared<Kind>(Kind{.peer = ++last_peer_, .election = election_}));
    cluster_->OnOpened(last_peer_);
    return streams.back();
  }

  template <typename Kind>
  static Kind* Find(const Streams<Kind>& streams, PeerId peer) {
    for (const std::shared_ptr<Kind>& stream : streams) {
      if (stream->peer == peer) return stream.get();
    }
    return nullptr;
  }

  template <typename Kind>
  void EndAll(Streams<Kind>& streams, bool crashes, int unnoticed_s) {
    for (const std::shared_ptr<Kind>& stream : std::exchange(streams, {})) {
      if (crashes) stream->down.resize(world_.dice.Between(0, std::ssize(stream->down)));
      if (unnoticed_s > 0 && world_.dice.OneIn(3)) stream->cut_until_s = world_.now_s + unnoticed_s;
      stream->end = absl::UnavailableError("the coordinator has gone");
    }
  }

  template <typename Kind>
  static bool End(Streams<Kind>& streams, PeerId peer, const absl::Status& why) {
    if (Kind* const stream = Find(streams, peer)) stream->end = why;
    return std::erase_if(streams, [&](const auto& stream) { return stream->peer == peer; }) > 0;
  }

  // The streams are numbered through the trainers, the daemons and the readers.
  bool HearStream(size_t index) {
    if (index < trainers_.size()) return Hear(*trainers_[index], &server::Cluster::OnTrainer);
    index -= trainers_.size();
    if (index < daemons_.size()) return Hear(*daemons_[index], &server::Cluster::OnDaemon);
    return Hear(*readers_[index - daemons_.size()], &server::Cluster::OnReader);
  }

  template <typename Kind, typename Message>
  bool Hear(Kind& stream, void (server::Cluster::*on_message)(PeerId, const Message&)) {
    if (!world_.faults_stopped && world_.now_s < stream.cut_until_s) return false;
    if (stream.up.empty()) {
      if (stream.is_closed) cluster_->Lose(stream.peer, absl::UnavailableError("it hung up"));
      return stream.is_closed;
    }
    SIM_TRACE(world_, "peer ", stream.peer, " says ", stream.up.front().ShortDebugString());
    if constexpr (std::is_same_v<Kind, DaemonStream>) {
      const v1::DaemonMessage& message = stream.up.front();
      if (message.has_hello()) daemon_ids_[stream.peer] = message.hello().endpoint().daemon_id();
    } else if constexpr (std::is_same_v<Kind, TrainerStream>) {
      if (v1::TrainerMessage& message = stream.up.front(); message.has_attach()) {
        teams_.OnAttach(stream.peer, message.attach());
        if (mutation_ == Mutation::kIgnoresTeams) message.mutable_attach()->clear_team();
      }
    }
    (*cluster_.*on_message)(stream.peer, stream.up.front());
    stream.up.pop_front();
    return true;
  }

  void Flush() {
    server::Outbox outbox = cluster_->Flush();
    for (const auto& [level, text] : outbox.log) Note(text);
    for (const auto& [peer, why] : outbox.ended) {
      // ABORTED means that the daemon's lease has lapsed.
      if (daemon_ids_.contains(peer) && absl::IsAborted(why)) world_.MarkFaulty(daemon_ids_[peer]);
    }
    AbridgeRecords(outbox);
    for (const auto& [name, record] : outbox.records) {
      ++writes_[std::to_string(incarnation_)];
      if (!record || !record->has_parked()) CheckLoss(disk_[name]);
      record ? server::Supersede(disk_[name], *record) : void(disk_.erase(name));
      SIM_REQUIRE(!record || !server::IsDelta(disk_[name]), "there is a delta without a record");
    }
    for (const server::CopyOrder& order : outbox.copies) SendCopy(order);
    for (auto& [peer, command] : CommandsOf(outbox)) {
      if (command.has_update()) CheckUpdate(command);
      if (command.has_measure()) teams_.OnMeasure(command.stamp());
      if (command.has_create_shard() && command.stamp().job_id() != created_job_id_) {
        created_job_id_ = command.stamp().job_id();
        world_.model = Model(command.create_shard().spec());
      }
      CheckRecorded(command);
      if (DaemonStream* const to = Find(daemons_, peer)) to->down.push_back(std::move(command));
    }
    for (const auto& [peer, message] : outbox.to_trainers) Send(peer, message);
    for (const auto& [peers, message] : outbox.to_many_trainers) {
      for (const PeerId peer : peers) Send(peer, message);
    }
    for (const auto& [peer, event] : outbox.to_readers) {
      ReaderStream* const stream = Find(readers_, peer);
      SIM_REQUIRE(stream != nullptr, "peer ", peer, " is told something after its end");
      if (!event.has_heartbeat_reply()) stream->down.push_back(event);
    }
    for (const auto& [peer, why] : outbox.ended) {
      teams_.OnEnded(peer);
      SIM_TRACE(world_, "peer ", peer, " is ended: ", why.ToString());
      if (End(trainers_, peer, why) || End(readers_, peer, why)) continue;
      SIM_REQUIRE(End(daemons_, peer, why), "peer ", peer, " was ended twice");
      SIM_REQUIRE(why.ok() || absl::IsAborted(why) || absl::IsUnavailable(why),
                  "a daemon was sent away: ", why.ToString());
    }
    teams_.Check();
  }

  void Note(const std::string& text) {
    SIM_TRACE(world_, "the coordinator logs: ", text);
    SIM_REQUIRE(!Mentions(text, "the copies of chunk"), "a copy differs from the oracle's: ", text);
    if (const size_t at = text.find("saved /"); at != std::string::npos) {
      last_checkpoint_ = text.substr(text.find('/', at));
    }
    if (Mentions(text, "now trains")) {
      world_.model = world_.model.Amended();
      last_checkpoint_.clear();  // The checkpoint has other tensors.
    }
    for (const char* phrase : kLogPhrases) {
      if (text.find(phrase) != std::string::npos) ++world_.coverage[phrase];
    }
  }

  void Send(PeerId peer, const v1::CoordinatorMessage& message) {
    TrainerStream* const stream = Find(trainers_, peer);
    SIM_REQUIRE(stream != nullptr, "peer ", peer, " is told something after its end");
    if (message.has_heartbeat_reply() || message.has_left()) return;
    if (message.has_admitted()) {
      CheckAdmission(message.stamp(), message.admitted());
      teams_.OnAdmitted(peer);
    }
    const v1::Loaded& loaded = message.written().loaded();
    if (message.has_written() && (message.stamp().job_id() != job_id_ || !loaded.path().empty())) {
      job_id_ = message.stamp().job_id();
      world_.step = loaded.ledger().progress().step();
      last_checkpoint_ = loaded.path();
    }
    if (message.has_decision()) {
      SIM_REQUIRE(message.decision().step() == world_.step,
                  "a decision is not what the shards got");
    }
    stream->down.push_back(message);
  }

  // A journaled job loses its state only with the last whole copy of some chunk.
  void CheckLoss(const v1::StoredJob& last) {
    const v1::StoredJob::Parked& record = last.parked();
    if (!record.is_journaled() || is_deleting_) return;
    const auto is_gone = [&](uint32_t shard) {
      const auto index = static_cast<int>(shard);
      return record.shards(index).is_lost() ||
             world_.faulty.contains(record.placement().daemons(index).daemon_id());
    };
    const auto has_no_copy = [&](const v1::Placement::Range& range) {
      return is_gone(range.daemon()) && std::ranges::all_of(range.backups(), is_gone);
    };
    SIM_REQUIRE(std::ranges::any_of(record.placement().ranges(), has_no_copy),
                "the job has lost its state, though every chunk has a copy");
    world_.may_lose_state = true;
  }

  void CheckRecorded(const v1::DaemonCommand& command) {
    const auto found = disk_.find(kJob);
    if (found == disk_.end() || !found->second.parked().is_journaled()) return;
    const v1::Stamp& recorded = found->second.parked().stamp();
    SIM_REQUIRE(
        command.stamp().job_id() != recorded.job_id() || !IsBefore(recorded, command.stamp()),
        "a stamp is announced before it is on record");
  }

  void CheckUpdate(const v1::DaemonCommand& command) {
    const v1::Stamp& stamp = command.stamp();
    if (SameStamp(std::exchange(last_update_, stamp), stamp)) {  // for another shard
      if (incarnation_ != last_update_incarnation_)
        ++world_.coverage["the next coordinator finishes a decision"];
      return;
    }
    last_update_incarnation_ = incarnation_;
    SIM_REQUIRE(stamp.job_id() == job_id_, "a job without weights has taken a step");
    ++world_.step;
    ++world_.coverage["steps"];
  }

  // No step is lost without cause, and then none that a checkpoint holds.
  void CheckAdmission(const v1::Stamp& stamp, const v1::Admitted& admitted) const {
    const v1::Progress& progress = admitted.progress();
    if (admitted.needs_weights() || !admitted.restore_from().empty()) {
      SIM_REQUIRE(world_.step == 0 || world_.may_lose_state,
                  "the job has lost its state without cause");
      SIM_REQUIRE(admitted.restore_from() == last_checkpoint_, "the job forgot ", last_checkpoint_);
      return;
    }
    if (stamp.job_id() != job_id_) return;
    SIM_REQUIRE(progress.step() == world_.step, "the job is at step ", progress.step(), ", not ",
                world_.step);
    SIM_REQUIRE(world_.step == 0 || progress.client_state() == std::to_string(world_.step),
                "the data position is not that of step ", world_.step);
  }

  World& world_;
  const Mutation mutation_;
  TeamChecker teams_{world_};
  std::optional<server::Cluster> cluster_;
  std::map<std::string, v1::StoredJob> disk_;
  std::map<std::string, uint64_t> writes_;  // as in StoreHistory
  std::pair<decltype(disk_), decltype(writes_)> snapshot_;
  Streams<TrainerStream> trainers_;
  Streams<DaemonStream> daemons_;
  Streams<ReaderStream> readers_;
  bool is_serving_ = false;
  bool is_deleting_ = false;
  uint64_t election_ = 0;
  std::map<PeerId, std::string> daemon_ids_;
  PeerId last_peer_ = 0;
  int last_id_ = 0;

  // What the coordinator has announced, over all its restarts.
  std::string created_job_id_;
  std::string job_id_;  // of the last job that got weights
  v1::Stamp last_update_;
  int incarnation_ = 0;
  int last_update_incarnation_ = 0;
  std::string last_checkpoint_;
};

}  // namespace zerod::test::sim
