// A trainer that follows the protocol as the client does with the `training_data` loader.
#pragma once

#include <functional>

#include "tests/cpp/simulator/daemon.h"

namespace zerod::test::sim {

class Trainer {
 public:
  // Null while the coordinator is down.
  using Dial = std::function<std::shared_ptr<TrainerStream>()>;

  Trainer(World& world, const Daemon::All& daemons, Dial dial, uint32_t pid)
      : world_(world), daemons_(daemons), dial_(std::move(dial)), pid_(pid) {}

  uint32_t pid() const { return pid_; }
  bool has_exited() const { return has_exited_; }
  int steps_since_calm() const { return steps_since_calm_; }

  void Freeze(int until_s) { frozen_until_s_ = until_s; }
  void CutControl(int until_s) {
    if (stream_) stream_->cut_until_s = until_s;
  }

  // A forked child may keep its connection open.
  void Kill(int unnoticed_s) {
    if (stream_ && unnoticed_s > 0) stream_->cut_until_s = world_.now_s + unnoticed_s;
    HangUp();
    has_exited_ = true;
  }

  void Leave() {
    if (stream_ && task_ != Task::kWriting) Send().mutable_leave()->set_pushed(has_pushed_);
    Kill(0);
  }

  void Beat() {
    if (!stream_ || IsFrozen()) return;
    stream_->up.emplace_back().mutable_heartbeat()->set_awaits_turn(
        std::exchange(awaits_turn_, false));
  }

  // Does one thing, if it can.
  bool Act() {
    if (has_exited_ || IsFrozen()) return false;
    if (!stream_) return Attach();
    // One that is busy notices only later that it has lost its membership.
    if (task_ != Task::kWaiting && !world_.dice.OneIn(4)) return Transfer() || Listen();
    return Listen() || Transfer();
  }

 private:
  enum class Task { kWaiting, kWriting, kFetching, kPushing };

  bool IsFrozen() const { return !world_.is_calm && world_.now_s < frozen_until_s_; }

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
    *attach.mutable_spec() = TinySpec();
    attach.set_launch(absl::StrCat("launch ", pid_));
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
    if (stream_) std::exchange(stream_, nullptr)->is_closed = true;
    for (std::deque<Frame>& lane : lanes_) {
      for (Frame& frame : lane) world_.strays.push_back(std::move(frame));
    }
    lanes_.clear();
    task_ = Task::kWaiting;
    has_pushed_ = false;
    rejoin_at_s_ = world_.now_s + 1;
  }

  void OnEnd(const absl::Status& why) {
    HangUp();
    const bool is_refused = Mentions(std::string(why.message()), "taken over") ||
                            Mentions(std::string(why.message()), "can take the job");
    const bool is_transient =
        absl::IsUnavailable(why) || absl::IsAborted(why) || absl::IsAlreadyExists(why);
    SIM_REQUIRE(is_transient || is_refused || absl::IsDataLoss(why) || absl::IsNotFound(why) ||
                    absl::IsDeadlineExceeded(why),
                "trainer ", pid_, " was sent away: ", why.ToString());
    has_exited_ = !is_transient || admitted_.cohort().empty();
  }

  bool Listen() {
    if (!world_.is_calm && world_.now_s < stream_->cut_until_s) return false;
    if (stream_->down.empty()) {
      if (!stream_->end) return false;
      OnEnd(absl::Status(*stream_->end));
      return true;
    }
    const v1::CoordinatorMessage message = std::move(stream_->down.front());
    stream_->down.pop_front();
    SIM_TRACE(world_, "trainer ", pid_, " hears ", message.ShortDebugString());
    SIM_REQUIRE(task_ == Task::kWaiting, "out of turn: ", message.ShortDebugString());
    stamp_ = message.stamp();
    if (message.has_admitted()) {
      Adopt(message.admitted());
      BeginAttempt();
    }
    if (message.has_write_grant()) BeginWrites();
    if (message.has_norm()) FillIn(*Send().mutable_commit());
    if (message.has_decision()) OnDecision(message.decision());
    if (message.amended().has_admitted()) Adopt(message.amended().admitted());
    if (message.has_written()) {
      if (Loads()) step_ = message.written().loaded().ledger().progress().step();
      admitted_.clear_needs_weights();
      admitted_.clear_restore_from();
    }
    if (message.has_written() || message.has_amended()) BeginFetches();
    return true;
  }

  bool Loads() const { return !admitted_.restore_from().empty(); }

  void Adopt(const v1::Admitted& admitted) {
    admitted_ = admitted;
    step_ = admitted.progress().step();
    chunks_of_lane_.assign(admitted.placement().daemons_size(), {});
    copies_of_lane_ = chunks_of_lane_;
    lanes_.assign(chunks_of_lane_.size(), {});
    sequence_ = 0;
    uint32_t chunk = 0;
    for (const v1::Placement::Range& range : admitted.placement().ranges()) {
      for (uint64_t i = 0; i < range.chunks(); ++i, ++chunk) {
        chunks_of_lane_[range.daemon()].push_back(chunk);
        copies_of_lane_[range.daemon()].push_back(chunk);
        for (const uint32_t lane : range.backups()) copies_of_lane_[lane].push_back(chunk);
        for (const uint32_t lane : range.filling()) copies_of_lane_[lane].push_back(chunk);
      }
    }
  }

  // Some steps begin with a write round or an amendment, which leave the values as they were.
  void BeginAttempt() {
    if (admitted_.needs_weights() || Loads() || step_ % 5 == 2) {
      v1::BeginWrite& begin = *Send().mutable_begin_write();
      *begin.mutable_tensors() = SetOf({0, 1});
      begin.set_load(Loads());
    } else if (world_.amends && step_ % 5 == 3) {
      v1::Amend& amend = *Send().mutable_amend();
      *amend.mutable_spec() = TinySpec();
      amend.add_sources(0);
      amend.add_sources(1);
    } else {
      BeginFetches();
    }
  }

  void OnDecision(const v1::Decision& decision) {
    if (decision.outcome() != v1::OUTCOME_VOID) {
      SIM_REQUIRE((decision.outcome() == v1::OUTCOME_SKIPPED) == Oracle::Overflows(step_),
                  "the outcome of step ", step_ + 1, " differs from the oracle's");
      ++step_;
      steps_since_calm_ += world_.is_calm ? 1 : 0;
    }
    SIM_REQUIRE(decision.step() == step_, "trainer ", pid_, " has missed a step");
    has_pushed_ = false;
    *admitted_.mutable_seat() = decision.seat();
    if (!decision.moves()) BeginAttempt();
  }

  Frame& NewFrame(size_t lane) {
    Frame& frame = lanes_[lane].emplace_back();
    frame.daemon =
        Daemon::IndexOf(admitted_.placement().daemons(static_cast<int>(lane)).daemon_id());
    frame.step = step_;
    *frame.request.mutable_stamp() = stamp_;
    frame.request.set_member_id(admitted_.member_id());
    return frame;
  }

  // It first writes zeros, which must not stay if it is lost.
  void BeginWrites() {
    task_ = Task::kWriting;
    const Oracle::State& state =
        world_.oracle.After(Loads() ? Checkpoint().progress().step() : step_);
    for (size_t lane = 0; lane < lanes_.size(); ++lane) {
      const auto write = [&](const char* slot, const std::array<Values, kChunks>& values) {
        Frame& frame = NewFrame(lane);
        frame.request.mutable_write()->set_slot(slot);
        for (const uint32_t chunk : copies_of_lane_[lane]) frame.Add(chunk, values[chunk]);
      };
      write("master", {});
      lanes_[lane].back().may_repeat = false;
      write("master", state.weights);
      if (Loads()) write(kMomentum, state.momentum);
    }
  }

  const v1::Ledger& Checkpoint() const { return world_.checkpoints.at(admitted_.restore_from()); }

  void EndWrites() {
    task_ = Task::kWaiting;
    v1::EndWrite& end = *Send().mutable_end_write();
    if (!Loads()) return;
    end.mutable_loaded()->set_path(admitted_.restore_from());
    *end.mutable_loaded()->mutable_tensors() = SetOf({0, 1});
    *end.mutable_loaded()->mutable_ledger() = Checkpoint();
    end.mutable_loaded()->set_takes_progress(true);
  }

  // At stage 3, or after a void attempt, a trainer may push where it has not fetched.
  void BeginFetches() {
    task_ = Task::kFetching;
    for (size_t lane = 0; lane < lanes_.size(); ++lane) {
      if (world_.dice.OneIn(4) || chunks_of_lane_[lane].empty()) continue;
      Frame& frame = NewFrame(lane);
      frame.request.mutable_fetch()->set_slot(world_.dice.OneIn(4) ? kMomentum : "");
      for (const uint32_t chunk : chunks_of_lane_[lane]) frame.Add(chunk);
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
          if (!Oracle::Uses(step_, number, chunk)) continue;
          if (frame == nullptr || world_.dice.OneIn(6)) frame = &NewPush(lane, number);
          frame->Add(chunk, world_.oracle.Gradient(step_, number, chunk));
        }
        if (!world_.is_deterministic) continue;
        NewPush(lane, number).request.mutable_push()->set_ends_micro_batch(true);
      }
    }
  }

  void FillIn(v1::Commit& commit) const {
    Oracle::FillIn(*commit.add_groups()->mutable_sgd());
    commit.set_client_state(std::to_string(step_ + 1));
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
    if (!world_.dice.OneIn(4)) FillIn(*seal.mutable_commit());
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
    task_ == Task::kWriting ? EndWrites() : task_ == Task::kFetching ? BeginPushes() : Seal();
    return true;
  }

  void OnReply(std::deque<Frame>& lane, const absl::Status& status) {
    if (!status.ok()) {
      SIM_REQUIRE(stream_->end || world_.has_harmed, "trainer ", pid_,
                  " is a member, but its frame was refused: ", status.ToString());
      return HangUp();
    }
    lane.front().was_served = true;
    if (!world_.is_calm && lane.front().may_repeat && world_.dice.OneIn(12)) {
      world_.strays.push_back(std::move(lane.front()));
    }
    lane.pop_front();
  }

  World& world_;
  const Daemon::All& daemons_;
  const Dial dial_;
  const uint32_t pid_;
  std::shared_ptr<TrainerStream> stream_;
  v1::Admitted admitted_;
  v1::Stamp stamp_;
  uint64_t step_ = 0;
  uint64_t sequence_ = 0;
  Task task_ = Task::kWaiting;
  // One for each daemon of the placement.
  std::vector<std::deque<Frame>> lanes_;
  std::vector<Ids> chunks_of_lane_;  // whose primary it is
  std::vector<Ids> copies_of_lane_;
  bool has_pushed_ = false;
  bool awaits_turn_ = false;
  bool has_exited_ = false;
  int frozen_until_s_ = 0;
  int rejoin_at_s_ = 0;
  int steps_since_calm_ = 0;
};

}  // namespace zerod::test::sim
