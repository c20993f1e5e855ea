// Converts between the library's public types and the protocol's.
#pragma once

#include "zerod/trainer.h"
#include "zerod/v1/coordinator.pb.h"
#include "zerod/v1/reader.pb.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::client {

absl::StatusOr<v1::Attach> MakeAttach(const TrainerOptions& options, const JobSpec& spec);
absl::StatusOr<v1::Save> ToProto(const SaveOptions& options);
v1::JobSpec ToProto(const JobSpec& spec);
v1::Commit ToProto(const Commit& commit);
v1::Reopen ToProto(const Reopening& reopening);
Norms FromProto(const v1::Norm& norm, uint64_t member_id);
v1::Share ToProto(const Share& share);
v1::Push ToProto(const Contribution& contribution);

// The result has no shards.
Admission FromProto(const v1::Admitted& admitted);
// The result does not say how the shard is reached.
Admission::Shard FromProto(const v1::Endpoint& daemon, const v1::ShardSize& size);
JobSpec FromProto(const v1::JobSpec& spec);
Loaded FromProto(const v1::Loaded& loaded);
Decision FromProto(const v1::Decision& decision);

}  // namespace zerod::client
