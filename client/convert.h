// Between the library's public types and the protocol's.
#pragma once

#include "zerod/trainer.h"
#include "zerod/v1/coordinator.pb.h"

namespace zerod::client {

v1::Attach MakeAttach(const TrainerOptions& options, const JobSpec& spec);
v1::Commit ToProto(const Commit& commit);

// Without the shards.
Admission FromProto(const v1::Admitted& admitted);
Decision FromProto(const v1::Decision& decision);

}  // namespace zerod::client
