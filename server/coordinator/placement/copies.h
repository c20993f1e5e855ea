// How the copies of a job's chunks change their roles without a move.
#pragma once

#include <cstdint>

#include "server/coordinator/job_setup.h"

namespace zerod::server {

// Returns the fewest whole copies that any chunk has on shards that are not lost. With
// `must_be_present`, only shards whose daemon has joined count.
uint32_t FewestCopies(const JobSetup& job, bool must_be_present = false);

// Leaves out the lost shards and promotes backups. Every chunk must have a whole copy left.
JobSetup WithoutLost(JobSetup job);

bool IsFilling(const v1::Placement& placement);
// Marks the copies that were filling as whole. No primary changes.
void FinishFill(v1::Placement& placement);

}  // namespace zerod::server
