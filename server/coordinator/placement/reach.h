// Which daemons can serve a trainer that has forced its transport, and so has no fall-back.
#pragma once

#include "absl/status/status.h"
#include "server/coordinator/job_setup.h"
#include "server/coordinator/placement/candidate.h"
#include "zerod/v1/coordinator.pb.h"

namespace zerod::server {

// Returns true unless the transport is known not to reach the candidate.
bool Reaches(const v1::ForcedTransport& forced, const Candidate& candidate);

// Adds to an error about too few daemons that this one was left out.
absl::Status WithUnreached(const absl::Status& error, const v1::Endpoint& daemon);

}  // namespace zerod::server
