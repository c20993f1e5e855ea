// Breaks one rule of the design in a real shard or coordinator, by changing what reaches it.
#pragma once

#include <vector>

#include "tests/cpp/simulator/world.h"

namespace zerod::test::sim {

// Each mutation breaks the rule in its comment.
enum class Mutation {
  kNone,
  kAddsRepeatedPushes,      // A repeated push is refused.
  kKeepsVoidSums,           // A sum counts only in the attempt in which it was pushed.
  kServesEarlyFrames,       // The next attempt's frames wait until the decision has been applied.
  kServesStalePushes,       // A frame with a stale stamp is refused.
  kDropsForwards,           // Backups have the sums before the decision.
  kIgnoresTeams,            // The ranks of a team are admitted together, and step only together.
  kTakesAnothersBuffers,    // A step takes the lowest member's buffers.
  kServesReadersLiveState,  // A snapshot keeps the values of its step.
  kAmendsWithoutCounts,     // An amendment keeps each tensor's count of updates.
  kLoadsWithoutSlots,       // A load replaces the optimizer's state too.
  kSkipsRevisions,          // A revision changes the sums before the next push.
  kDropsKeptSums,           // Sums that a step keeps count in the next attempt.
};

class Mutant {
 public:
  Mutant(World& world, Mutation mutation) : world_(world), mutation_(mutation) {}

  // Returns nothing if the frame has to wait.
  std::optional<absl::Status> Serve(server::Shard& shard, const Frame& frame) {
    if (mutation_ == Mutation::kLoadsWithoutSlots && frame.request.write().slot() == kMomentum) {
      return absl::OkStatus();
    }
    if (LeavesFramesAlone()) return TryToServe(shard, frame);
    Frame changed = frame;
    v1::Request& request = changed.request;
    if (request.snapshot() != 0) {
      if (mutation_ == Mutation::kServesReadersLiveState) {
        request.clear_snapshot();
        *request.mutable_stamp() = stamp_;
        request.set_member_id(member_id_);
        if (TryToServe(shard, changed) == absl::OkStatus()) return absl::OkStatus();
      }
      return TryToServe(shard, frame);
    }
    const uint64_t attempt = request.stamp().attempt();
    if (mutation_ == Mutation::kServesEarlyFrames && attempt > stamp_.attempt()) {
      *request.mutable_stamp() = stamp_;
    }
    if (!request.has_push()) return TryToServe(shard, changed);
    // With new sequence numbers the shard cannot detect a repeat, so the other mutants do that
    // here. Numbers count within an attempt, so only the stamp shows a repeat from an earlier one.
    const bool renews = mutation_ == Mutation::kServesStalePushes && attempt < stamp_.attempt();
    if (frame.was_served && mutation_ != Mutation::kAddsRepeatedPushes && !renews) {
      return absl::AlreadyExistsError("it is a repeat");
    }
    request.mutable_push()->set_sequence(++sequence_);
    if (renews) Renew(request);
    std::optional<absl::Status> status = TryToServe(shard, changed);
    if (status && status->ok() && mutation_ == Mutation::kKeepsVoidSums) added_.push_back(changed);
    return status;
  }

  // Call this before the shard carries out a command.
  void Change(v1::DaemonCommand& command) {
    was_amended_ |= std::ranges::count(command.create_shard().sources(), -1) > 0;
    if (mutation_ == Mutation::kSkipsRevisions && command.has_roster()) {
      command.mutable_roster()->clear_revision();
    }
    if (!command.has_update()) return;
    v1::Update& update = *command.mutable_update();
    if (mutation_ == Mutation::kTakesAnothersBuffers) {
      update.set_buffer_source(update.buffer_source() + 1);
    } else if (mutation_ == Mutation::kAmendsWithoutCounts && was_amended_) {
      std::ranges::fill(*update.mutable_update_counts(), 1);
    } else if (mutation_ == Mutation::kDropsKeptSums) {
      update.clear_kept();
    }
  }

  // Call this after the shard has carried it out.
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
    using enum Mutation;
    return mutation_ != kAddsRepeatedPushes && mutation_ != kKeepsVoidSums &&
           mutation_ != kServesEarlyFrames && mutation_ != kServesStalePushes &&
           mutation_ != kServesReadersLiveState;
  }

  std::optional<absl::Status> TryToServe(server::Shard& shard, const Frame& frame) {
    const absl::Status status = world_.Serve(shard, frame);
    return status == NeverWait() ? std::nullopt : std::optional(status);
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
  bool was_amended_ = false;
  std::vector<Frame> added_;  // since the last update
};

}  // namespace zerod::test::sim
