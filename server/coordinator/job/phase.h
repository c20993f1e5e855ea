// The phases of a job. Only Job changes the phase; its parts may read it.
//
//   allocating -> gathering -> computing -> measuring -> committing -> (probing) -> computing ...
//                 amending <-> computing <-> writing
//   committing -> computing, if a member takes its seal back
//   suspended <-> gathering <-> moving                   committing -> moving -> computing
#pragma once

namespace zerod::server {

enum class JobPhase {
  kAllocating,  // The daemons are creating the shards.
  kGathering,   // The job has no members, and waits for enough trainers.
  kComputing,   // The members push gradients, and the attempt is open.
  kWriting,     // A write round is under way.
  kMeasuring,   // The shards report the sums' squares.
  kCommitting,  // The members send their hyperparameters.
  kProbing,     // The shards report the norms of single tensors, for a rule that needs them.
  kAmending,    // The job's tensors are changing.
  kMoving,      // Chunks are changing their daemons or GPUs.
  kSuspended,   // The shards are parked until their daemons are back.
  kEnded
};

// Whether every push of the attempt is in, and its decision is still to come.
constexpr bool IsDeciding(JobPhase phase) {
  using enum JobPhase;
  return phase == kMeasuring || phase == kCommitting || phase == kProbing;
}

// Whether the shards are being changed other than by a step.
constexpr bool IsChanging(JobPhase phase) {
  using enum JobPhase;
  return phase == kWriting || phase == kAmending || phase == kMoving;
}

}  // namespace zerod::server
