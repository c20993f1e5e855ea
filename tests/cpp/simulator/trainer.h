// A trainer that follows the protocol as the client does with the `training_data` loader.
#pragma once

#include <functional>

#include "tests/cpp/simulator/daemon.h"

namespace zerod::test::sim {

// What the ranks of a team know of each other, as if through their process group.
struct Team {
  std::string launch;
  // It rises when a rank loses its membership. All ranks then attach again, under a new name.
  int generation = 0;
  bool has_lost_rank = false;  // A rank's process has ended, so the others end too.
};

class Trainer {
 public:
  // Returns null while the coordinator is down.
  using Dial = std::function<std::shared_ptr<TrainerStream>()>;

  // `team` is null for a lone trainer.
  Trainer(World& world, const Daemon::All& daemons, Dial dial, uint32_t pid,
          std::shared_ptr<Team> team)
      : world_(world),
        daemons_(daemons),
        dial_(std::move(dial)),
        pid_(pid),
        team_(std::move(team)) {}

  uint32_t pid() const { return pid_; }
  bool has_exited() const { return has_exited_; }
  int steps_after_faults() const { return steps_after_faults_; }

  void Freeze(int until_s) { frozen_until_s_ = until_s; }
  void CutControl(int until_s) {
    if (stream_) stream_->cut_until_s = until_s;
  }

  // A forked child may keep its connection open.
  void Kill(int unnoticed_s) {
    if (stream_ && unnoticed_s > 0) stream_->cut_until_s = world_.now_s + unnoticed_s;
    HangUp();
    Exit();
  }

  void Leave() {
    if (stream_ && task_ != Task::kWriting) Send().mutable_leave()->set_pushed(has_pushed_);
    Kill(0);
  }

  void Beat() {
    if (IsFrozen()) return;
    // While there are faults, a rank may go on for a while before it notices its teammate's loss.
    if (team_ && (world_.faults_stopped || world_.dice.OneIn(3))) {
      if (team_->has_lost_rank) return Leave();
      if (stream_ && generation_ != team_->generation) return HangUp();
    }
    if (!stream_) return;
    stream_->up.emplace_back().mutable_heartbeat()->set_awaits_turn(
        std::exchange(awaits_turn_, false));
  }

  // Does one thing, if it can.
  bool Act() {
    if (has_exited_ || IsFrozen()) return false;
    if (!stream_) return Attach();
    // A busy trainer notices only later that it has lost its membership.
    if (task_ != Task::kWaiting && !world_.dice.OneIn(4)) return Transfer() || Listen();
    return Listen() || Transfer();
  }

 private:
  enum class Task { kWaiting, kWriting, kFetching, kPushing, kFetchingSums };
  using Use = Oracle::Use;

  bool IsFrozen() const { return !world_.faults_stopped && world_.now_s < frozen_until_s_; }

  void Exit() {
    has_exited_ = true;
    if (team_) team_->has_lost_rank = true;
  }

  v1::TrainerMessage& Send() {
    v1::TrainerMessage& message = stream_->up.emplace_back();
    *message.mutable_stamp() = stamp_;
    return message;
  }

  bool Attach() {
    if (world_.now_s < rejoin_at_s_ || !(stream_ = dial_())) return false;
    v1::Attach& attach = *Send().mutable_attach();
    attach.set_protocol_version(kProtocolVersion);
    attach.set_job(kJob);
    model_ = world_.model;
    *attach.mutable_spec() = model_.ToSpec();
    attach.set_launch(team_ ? team_->launch : absl::StrCat("launch ", pid_));
    if (team_) {
      generation_ = team_->generation;
      attach.set_team(absl::StrCat("team ", generation_, " of ", team_->launch));
      attach.set_team_size(kTeamSize);
      attach.set_rank(pid_ % kTeamSize);
    }
    attach.set_elastic(true);
    attach.set_min_trainers(1);
    attach.set_step_timeout_s(world_.step_timeout_s);
    attach.set_host("host");
    attach.set_pid(pid_);
    attach.mutable_periodic_save()->set_directory(kCheckpointRoot);
    attach.mutable_periodic_save()->set_every_steps(world_.save_every_steps);
    attach.set_deterministic(world_.is_deterministic);
    attach.set_replicas(world_.replicas);
    attach.set_cohort(admitted_.cohort());
    return true;
  }

  void HangUp() {
    if (stream_ && team_ && generation_ == team_->generation) ++team_->generation;
    if (stream_) std::exchange(stream_, nullptr)->is_closed = true;
    for (std::deque<Frame>& lane : lanes_) {
      for (Frame& frame : lane) world_.late_frames.push_back(std::move(frame));
    }
    lanes_.clear();
    task_ = Task::kWaiting;
    has_pushed_ = false;
    kept_into_ = 0;
    rejoin_at_s_ = world_.now_s + 1;
  }

  void OnEnd(const absl::Status& why) {
    HangUp();
    const std::string text(why.message());
    if (Mentions(text, "its teammate")) ++world_.coverage["a rank is dropped with its teammate"];
    // An amendment may overtake its Attach.
    const bool is_refused = Mentions(text, "taken over") || Mentions(text, "can take the job") ||
                            (world_.amends && Mentions(text, "differs from that of job"));
    const bool is_transient =
        absl::IsUnavailable(why) || absl::IsAborted(why) || absl::IsAlreadyExists(why);
    SIM_REQUIRE(is_transient || is_refused || absl::IsDataLoss(why) || absl::IsNotFound(why) ||
                    absl::IsDeadlineExceeded(why),
                "trainer ", pid_, " was sent away: ", why.ToString());
    if (!is_transient || admitted_.cohort().empty()) Exit();
  }

  bool Listen() {
    if (!world_.faults_stopped && world_.now_s < stream_->cut_until_s) return false;
    if (stream_->down.empty()) {
      if (!stream_->end) return false;
      OnEnd(absl::Status(*stream_->end));
      return true;
    }
    const v1::CoordinatorMessage message = std::move(stream_->down.front());
    stream_->down.pop_front();
    SIM_TRACE(world_, "trainer ", pid_, " hears ", message.ShortDebugString());
    SIM_REQUIRE(task_ == Task::kWaiting, "out of order: ", message.ShortDebugString());
    if (message.has_decision() && message.stamp().attempt() == stamp_.attempt()) {
      // The attempt stays open for it, but it can only wait to leave.
      SIM_REQUIRE(team_ && message.decision().outcome() == v1::OUTCOME_VOID,
                  "a decision does not end its attempt: ", message.ShortDebugString());
      ++world_.coverage["a rank seals in vain without its teammate"];
      return true;
    }
    stamp_ = message.stamp();
    if (message.has_admitted()) {
      Adopt(message.admitted());
      BeginAttempt();
    }
    if (message.has_write_grant()) BeginWrites();
    if (message.has_norm()) BeginFetchingSums(message.norm());
    if (message.has_reopened()) OnReopened();
    if (message.has_decision()) OnDecision(message.decision());
    if (message.has_amended()) OnAmended(message.amended());
    if (message.has_written()) OnWritten(message.written());
    return true;
  }

  void OnAmended(const v1::Amended& amended) {
    if (amended.has_admitted()) {
      model_ = model_.Amended();
      Adopt(amended.admitted());
    }
    if (!HasUnwrittenTensor()) return BeginFetches();
    ++world_.coverage["an amendment adds a tensor"];
    Offer();
  }

  void OnWritten(const v1::Written& written) {
    if (!loading_.empty()) {
      const uint64_t before = std::exchange(step_, written.loaded().ledger().progress().step());
      if (step_ < before) ++world_.coverage["a load takes a live job back"];
    }
    loading_.clear();
    admitted_.clear_needs_weights();
    admitted_.clear_restore_from();
    admitted_.clear_unwritten();
    BeginFetches();
  }

  bool HasUnwrittenTensor() const { return !TensorSet(admitted_.unwritten()).Empty(); }

  void Adopt(const v1::Admitted& admitted) {
    admitted_ = admitted;
    step_ = admitted.progress().step();
    chunks_of_lane_.assign(admitted.placement().daemons_size(), {});
    copies_of_lane_ = chunks_of_lane_;
    lanes_.assign(chunks_of_lane_.size(), {});
    sequence_ = 0;
    const Ids chunks = model_.Chunks();
    size_t next = 0;
    for (const v1::Placement::Range& range : admitted.placement().ranges()) {
      for (uint64_t i = 0; i < range.chunks(); ++i) {
        const uint32_t chunk = chunks.at(next++);
        chunks_of_lane_[range.daemon()].push_back(chunk);
        copies_of_lane_[range.daemon()].push_back(chunk);
        for (const uint32_t lane : range.backups()) copies_of_lane_[lane].push_back(chunk);
        for (const uint32_t lane : range.filling()) copies_of_lane_[lane].push_back(chunk);
      }
    }
  }

  // Some attempts begin with a load. Some begin with a write round or an amendment, which leave the
  // values as they were.
  void BeginAttempt() {
    is_edited_ = false;
    const bool lacks_values = admitted_.needs_weights() || HasUnwrittenTensor();
    loading_ = admitted_.restore_from();
    if (loading_.empty() && !lacks_values) loading_ = world_.LoadAt(stamp_);
    if (lacks_values || !loading_.empty() || step_ % 5 == 2) return Offer();
    if (!world_.amends || step_ % 5 != 3) return BeginFetches();
    const Model next = model_.Amended();
    v1::Amend& amend = *Send().mutable_amend();
    *amend.mutable_spec() = next.ToSpec();
    for (uint32_t id = 0; id < next.size(); ++id) {
      const uint32_t tensor = next.TensorWith(id);
      amend.add_sources(tensor < model_.size() ? static_cast<int32_t>(model_.IdOf(tensor)) : -1);
    }
  }

  void Offer() {
    v1::BeginWrite& begin = *Send().mutable_begin_write();
    *begin.mutable_tensors() = model_.AllTensors();
    begin.set_load(!loading_.empty());
  }

  void OnDecision(const v1::Decision& decision) {
    SIM_REQUIRE(
        decision.error().code() == 0 || absl::IsDeadlineExceeded(FromProto(decision.error())),
        "an attempt has failed: ", decision.reason());
    if (decision.outcome() != v1::OUTCOME_VOID) {
      SIM_REQUIRE((decision.outcome() == v1::OUTCOME_SKIPPED) == Oracle::Overflows(step_),
                  "the outcome of step ", step_ + 1, " differs from the oracle's");
      if (const uint32_t seat = admitted_.seat().index();
          seat > 0 && Oracle::PushesBuffer(step_, seat)) {
        ++world_.coverage["a step passes over a later member's buffer"];
        if (decision.seat().index() == 0) ++world_.coverage["a step takes a lost member's buffer"];
      }
      ++step_;
      steps_after_faults_ += world_.faults_stopped ? 1 : 0;
    }
    SIM_REQUIRE(decision.step() == step_, "trainer ", pid_, " has missed a step");
    if (decision.outcome() == v1::OUTCOME_APPLIED && kept_into_ + 1 == stamp_.attempt() &&
        kept_into_ > 0) {
      ++world_.coverage["a step uses kept sums"];
    }
    has_pushed_ = false;
    kept_into_ = decision.keeps_sums() ? stamp_.attempt() : 0;
    *admitted_.mutable_seat() = decision.seat();
    if (!decision.moves()) BeginAttempt();
  }

  Frame& NewFrame(size_t lane) {
    Frame& frame = lanes_[lane].emplace_back();
    frame.daemon =
        Daemon::IndexOf(admitted_.placement().daemons(static_cast<int>(lane)).daemon_id());
    frame.step = step_;
    frame.model = model_;
    *frame.request.mutable_stamp() = stamp_;
    frame.request.set_member_id(admitted_.member_id());
    return frame;
  }

  // The trainer first writes zeros, which must be undone if it is lost.
  void BeginWrites() {
    task_ = Task::kWriting;
    const Oracle::State& state =
        world_.oracle.After(loading_.empty() ? step_ : Checkpoint().progress().step());
    for (size_t lane = 0; lane < lanes_.size(); ++lane) {
      const auto write = [&](const char* slot, const std::array<Values, kChunks>& values) {
        Frame& frame = NewFrame(lane);
        frame.request.mutable_write()->set_slot(slot);
        for (const uint32_t chunk : copies_of_lane_[lane]) {
          if (HasArray(chunk, slot)) frame.Add(chunk, values[chunk]);
        }
        if (frame.request.pieces().empty()) lanes_[lane].pop_back();
      };
      write("master", {});
      lanes_[lane].back().may_repeat = false;
      write("master", state.weights);
      if (!loading_.empty()) write(kMomentum, state.momentum);
    }
  }

  static bool HasArray(uint32_t chunk, std::string_view slot) {
    return slot != kMomentum || chunk < kTrainableChunks;
  }

  const v1::Ledger& Checkpoint() const { return world_.checkpoints.at(loading_); }

  void EndWrites() {
    task_ = Task::kWaiting;
    v1::EndWrite& end = *Send().mutable_end_write();
    if (loading_.empty()) return;
    v1::Loaded& loaded = *end.mutable_loaded();
    loaded.set_path(loading_);
    *loaded.mutable_tensors() = model_.AllTensors();
    loaded.set_takes_progress(true);
    // The tensors may have had other ids when they were saved.
    v1::Ledger& ledger = *loaded.mutable_ledger() = Checkpoint();
    const Oracle::State& state = world_.oracle.After(ledger.progress().step());
    ledger.clear_update_counts();
    for (uint32_t id = 0; id < model_.size(); ++id) {
      const uint32_t tensor = model_.TensorWith(id);
      ledger.add_update_counts(tensor < kTrainableTensors ? state.update_counts[tensor] : 0);
    }
  }

  // At stage 3, or after a void attempt, a trainer may push where it has not fetched.
  void BeginFetches() {
    task_ = Task::kFetching;
    for (size_t lane = 0; lane < lanes_.size(); ++lane) {
      if (world_.dice.OneIn(4)) continue;
      const char* const slot = world_.dice.OneIn(4) ? kMomentum : "";
      Frame& frame = NewFrame(lane);
      frame.request.mutable_fetch()->set_slot(slot);
      for (const uint32_t chunk : chunks_of_lane_[lane]) {
        if (HasArray(chunk, slot)) frame.Add(chunk);
      }
      if (frame.request.pieces().empty()) lanes_[lane].pop_back();
    }
  }

  Frame& NewPush(size_t lane, uint32_t micro_batch) {
    Frame& frame = NewFrame(lane);
    v1::Push& push = *frame.request.mutable_push();
    push.set_sequence(++sequence_);
    push.set_first_micro_batch(micro_batch);
    push.set_micro_batches(1);
    push.set_weight(Oracle::WeightOf(micro_batch));
    push.set_scale(1);
    push.set_in_order(world_.is_deterministic);
    has_pushed_ = true;
    return frame;
  }

  void BeginPushes() {
    task_ = Task::kPushing;
    const v1::Seat& seat = admitted_.seat();
    for (uint32_t number = seat.index(); number < kMicroBatches; number += seat.count()) {
      for (size_t lane = 0; lane < lanes_.size(); ++lane) {
        Frame* frame = nullptr;
        for (const uint32_t chunk : chunks_of_lane_[lane]) {
          // If the sums that were kept have been lost, their gradients are computed again.
          const uint64_t source = world_.oracle.SourceOf(step_, chunk);
          if (source < step_ && kept_into_ == stamp_.attempt()) continue;
          if (!Oracle::Uses(source, number, chunk)) continue;
          if (frame == nullptr || world_.dice.OneIn(6)) frame = &NewPush(lane, number);
          frame->Add(chunk, world_.oracle.Gradient(source, number, chunk));
        }
        if (!world_.is_deterministic) continue;
        NewPush(lane, number).request.mutable_push()->set_ends_micro_batch(true);
      }
    }
    if (!Oracle::PushesBuffer(step_, seat.index())) return;
    for (size_t lane = 0; lane < lanes_.size(); ++lane) {
      if (std::ranges::count(chunks_of_lane_[lane], kBufferChunk) == 0) continue;
      Frame& frame = NewPush(lane, 0);
      frame.request.mutable_push()->set_in_order(false);
      frame.Add(kBufferChunk, Oracle::Buffer(step_, seat.index()));
    }
  }

  void FillIn(v1::Commit& commit) const {
    Oracle::FillIn(*commit.add_groups()->mutable_sgd());
    commit.set_client_state(std::to_string(step_ + 1));
  }

  // Only a member that has a weight, or has seen the norm, knows how the gradient is used.
  void FillInUse(v1::Commit& commit) const {
    const uint32_t id = model_.IdOf(1);
    const Use use = world_.oracle.UseOf(step_);
    if (use == Use::kReplaces) *commit.mutable_use()->mutable_ignored() = SetOf({id});
    if (use == Use::kKeeps) *commit.mutable_use()->mutable_kept() = SetOf({id});
    if (use != Use::kTakesKept) return;
    commit.mutable_use()->mutable_factors()->Resize(static_cast<int>(id), 1);
    commit.mutable_use()->add_factors(0.5);
  }

  // Returns what every member that sees the norm must ask for, if anything.
  std::optional<v1::Reopen> DueReopen() const {
    v1::Reopen reopen;
    const Use use = world_.oracle.UseOf(step_);
    reopen.set_restarts(world_.uses_gradients && stamp_.attempt() % 5 == 0);
    if (reopen.restarts() || (use == Use::kReplaces && !is_edited_)) return reopen;
    if (use != Use::kRevises || is_edited_) return std::nullopt;
    *reopen.mutable_revision()->mutable_cleared() = SetOf({model_.IdOf(1)});
    v1::SumEdit& edit = *reopen.mutable_revision()->add_edits();
    *edit.mutable_tensors() = SetOf({model_.IdOf(0)});
    edit.set_factor(0.5);
    edit.set_high(Oracle::kHighestRevised);
    return reopen;
  }

  void BeginFetchingSums(const v1::Norm& norm) {
    task_ = Task::kFetchingSums;
    norm_ = norm;
    for (size_t lane = 0; lane < lanes_.size(); ++lane) {
      if (!world_.uses_gradients || world_.dice.OneIn(2)) continue;
      Frame& frame = NewFrame(lane);
      frame.is_edited = is_edited_;
      frame.request.mutable_fetch()->set_slot(kGradientSlot);
      for (const uint32_t chunk : chunks_of_lane_[lane]) {
        if (chunk < kTrainableChunks) frame.Add(chunk);
      }
      if (frame.request.pieces().empty()) lanes_[lane].pop_back();
    }
  }

  // A member may also take its seal back of its own accord, and change nothing.
  void AnswerNorm() {
    task_ = Task::kWaiting;
    asked_ = DueReopen();
    if (asked_ || (world_.uses_gradients && world_.dice.OneIn(4))) {
      *Send().mutable_reopen() = asked_.value_or(v1::Reopen());
      return;
    }
    v1::Commit& commit = *Send().mutable_commit();
    FillIn(commit);
    FillInUse(commit);
  }

  // The chunks that get late pushes are dealt to the members that have seen the norm.
  void OnReopened() {
    ++world_.coverage[!asked_                  ? "a member alone takes its seal back"
                      : asked_->restarts()     ? "an attempt restarts"
                      : asked_->has_revision() ? "sums are revised"
                                               : "sums are replaced"];
    if (asked_ && asked_->restarts()) return BeginPushes();
    task_ = Task::kPushing;
    if (!asked_) return;
    is_edited_ = true;
    for (size_t lane = 0; lane < lanes_.size(); ++lane) {
      for (const uint32_t chunk : chunks_of_lane_[lane]) {
        const std::optional<Values> values = world_.oracle.LatePush(step_, chunk);
        const int seat = static_cast<int>(chunk) % norm_.members_size();
        if (!values || norm_.members(seat) != admitted_.member_id()) continue;
        Frame& frame = NewPush(lane, 0);
        frame.request.mutable_push()->set_in_order(false);
        frame.request.mutable_push()->set_replaces(!asked_->has_revision());
        frame.Add(chunk, *values);
      }
    }
  }

  void Seal() {
    task_ = Task::kWaiting;
    v1::Seal& seal = *Send().mutable_seal();
    seal.mutable_share()->set_total(kMicroBatches);
    const v1::Seat& seat = admitted_.seat();
    for (uint32_t number = seat.index(); number < kMicroBatches; number += seat.count()) {
      v1::Share::MicroBatch& each = *seal.mutable_share()->add_micro_batches();
      each.set_index(number);
      each.set_weight(Oracle::WeightOf(number));
      seal.set_weight(seal.weight() + each.weight());
    }
    if (world_.dice.OneIn(4) || (seal.weight() > 0 && DueReopen())) return;
    FillIn(*seal.mutable_commit());
    if (seal.weight() > 0) FillInUse(*seal.mutable_commit());
  }

  // Has one frame served; or, once all have been, goes on to the next task.
  bool Transfer() {
    if (task_ == Task::kWaiting) return false;
    bool is_done = true;
    const size_t first = world_.dice.Between(0, std::ssize(lanes_) - 1);
    for (size_t i = 0; i < lanes_.size(); ++i) {
      std::deque<Frame>& lane = lanes_[(first + i) % lanes_.size()];
      if (lane.empty()) continue;
      is_done = false;
      if (const std::optional<absl::Status> status =
              daemons_[lane.front().daemon]->Serve(lane.front())) {
        OnReply(lane, *status);
        return true;
      }
    }
    if (!is_done) {
      awaits_turn_ |= task_ == Task::kPushing;
      return false;
    }
    task_ == Task::kWriting    ? EndWrites()
    : task_ == Task::kFetching ? BeginPushes()
    : task_ == Task::kPushing  ? Seal()
                               : AnswerNorm();
    return true;
  }

  void OnReply(std::deque<Frame>& lane, const absl::Status& status) {
    if (!status.ok()) {
      SIM_REQUIRE(stream_->end || world_.has_faulty_daemon, "trainer ", pid_,
                  " is a member, but its frame was refused: ", status.ToString());
      return HangUp();
    }
    lane.front().was_served = true;
    if (!world_.faults_stopped && lane.front().may_repeat &&
        world_.dice.OneIn(lane.front().request.has_push() ? 8 : 12)) {
      world_.late_frames.push_back(std::move(lane.front()));
    }
    lane.pop_front();
  }

  World& world_;
  const Daemon::All& daemons_;
  const Dial dial_;
  const uint32_t pid_;
  const std::shared_ptr<Team> team_;
  int generation_ = 0;  // the team's, when it last attached
  std::shared_ptr<TrainerStream> stream_;
  v1::Admitted admitted_;
  Model model_;
  std::string loading_;  // the checkpoint that it has offered to load, if any
  v1::Stamp stamp_;
  uint64_t step_ = 0;
  uint64_t sequence_ = 0;
  Task task_ = Task::kWaiting;
  // One for each daemon of the placement.
  std::vector<std::deque<Frame>> lanes_;
  std::vector<Ids> chunks_of_lane_;  // whose primary it is
  std::vector<Ids> copies_of_lane_;
  v1::Norm norm_;                    // the last that it got
  std::optional<v1::Reopen> asked_;  // what was due then
  bool is_edited_ = false;           // The attempt's sums have been revised or replaced.
  uint64_t kept_into_ = 0;           // the attempt for which the last step has kept sums
  bool has_pushed_ = false;
  bool awaits_turn_ = false;
  bool has_exited_ = false;
  int frozen_until_s_ = 0;
  int rejoin_at_s_ = 0;
  int steps_after_faults_ = 0;
};

}  // namespace zerod::test::sim
