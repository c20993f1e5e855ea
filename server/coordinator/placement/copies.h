// Where the copies of a job with replicas go. A chunk's copies are on different daemons, and on
// different hosts as far as there are hosts with room.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "server/coordinator/job_setup.h"
#include "server/coordinator/placement/rebalance.h"

namespace zerod::server {

// Gives a job that has no shards yet so many `copies` of every chunk. Each daemon keeps
// `staging_bytes` free. RESOURCE_EXHAUSTED gives the numbers.
absl::StatusOr<JobSetup> PlaceCopies(JobSetup job, uint32_t copies,
                                     std::span<const Candidate> offers, uint64_t staging_bytes);

// As Rebalance, for a job in which no copy is filling. It takes the first step that is due: to drop
// the copies that leave; to add those that are missing; to replace those on draining daemons; or to
// spread them over more hosts and daemons. New copies are filling, and none goes before its
// replacement is whole. Plan again after each step.
absl::StatusOr<Relocation> Replan(const JobSetup& job, std::span<const Candidate> offers,
                                  uint64_t staging_bytes);

// As Extend.
absl::StatusOr<JobSetup> ExtendCopies(const JobSetup& job, const v1::Amend& amend,
                                      const Layout& layout, std::span<const uint64_t> free_bytes);

// The fewest whole copies that any chunk has on shards that are not lost; with `must_be_present`,
// on those whose daemon has joined.
uint32_t FewestCopies(const JobSetup& job, bool must_be_present = false);

// Promotes backups. Every chunk has a whole copy left.
JobSetup WithoutLost(JobSetup job);

bool IsFilling(const v1::Placement& placement);
// The copies that were filling are whole. No primary changes.
void FinishFill(v1::Placement& placement);

}  // namespace zerod::server
