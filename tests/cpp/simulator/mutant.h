// Takes one rule of the design away from a real shard, by changing what reaches it.
#pragma once

#include <vector>

#include "tests/cpp/simulator/world.h"

namespace zerod::test::sim {

enum class Mutation {
  kNone,
  kAddsRepeatedPushes,  // rule 1: a repeated push is refused
  kKeepsVoidSums,       // rule 1: an accumulator is tagged with its attempt
  kServesEarlyFrames,   // rule 1: later frames wait until the decision has been applied
  kServesStalePushes,   // rule 2: a stale stamp is refused
  kDropsForwards,       // rule 6: backups have the sums before a decision
};

class Mutant {
 public:
  Mutant(World& world, Mutation mutation) : world_(world), mutation_(mutation) {}

  // Nothing if the frame has to wait.
  std::optional<absl::Status> Serve(server::Shard& shard, const Frame& frame) {
    if (LeavesFramesAlone()) return TryToServe(shard, frame);
    Frame changed = frame;
    v1::Request& request = changed.request;
    const uint64_t attempt = request.stamp().attempt();
    if (mutation_ == Mutation::kServesEarlyFrames && attempt > stamp_.attempt()) {
      *request.mutable_stamp() = stamp_;
    }
    if (!request.has_push()) return TryToServe(shard, changed);
    // With new numbers the shard cannot tell a repeat, so the other mutants do that here.
    if (frame.was_served && mutation_ != Mutation::kAddsRepeatedPushes) {
      return absl::AlreadyExistsError("it is a repeat");
    }
    request.mutable_push()->set_sequence(++sequence_);
    if (mutation_ == Mutation::kServesStalePushes && attempt < stamp_.attempt()) Renew(request);
    std::optional<absl::Status> status = TryToServe(shard, changed);
    if (status && status->ok() && mutation_ == Mutation::kKeepsVoidSums) added_.push_back(changed);
    return status;
  }

  // After the shard has carried it out.
  void Follow(server::Shard& shard, const v1::DaemonCommand& command) {
    if (LeavesFramesAlone() || (!command.has_roster() && !command.has_update())) return;
    const v1::Roster& roster = command.has_update() ? command.update().roster() : command.roster();
    member_id_ = roster.members().empty() ? 0 : roster.members(0);
    if (std::exchange(stamp_, command.stamp()).attempt() == command.stamp().attempt()) return;
    if (command.has_update()) added_.clear();
    for (Frame& frame : added_) {
      frame.request.mutable_push()->set_sequence(++sequence_);
      Renew(frame.request);
      world_.Serve(shard, frame).IgnoreError();
    }
  }

 private:
  bool LeavesFramesAlone() const {
    return mutation_ == Mutation::kNone || mutation_ == Mutation::kDropsForwards;
  }

  std::optional<absl::Status> TryToServe(server::Shard& shard, const Frame& frame) {
    if (shard.WouldWait(frame.request)) return std::nullopt;
    return world_.Serve(shard, frame);
  }

  // Makes a push pass for one of the open attempt.
  void Renew(v1::Request& request) const {
    *request.mutable_stamp() = stamp_;
    request.set_member_id(member_id_);
    request.mutable_push()->set_in_order(false);
  }

  World& world_;
  const Mutation mutation_;
  v1::Stamp stamp_;
  uint64_t member_id_ = 0;
  uint64_t sequence_ = 0;
  std::vector<Frame> added_;  // since the last update
};

}  // namespace zerod::test::sim
