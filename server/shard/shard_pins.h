// Serves Rescue.PinShard, which keeps a snapshot of one shard for as long as the call lasts.
#pragma once

#include <memory>
#include <string>

#include "common/rpc/stream.h"
#include "common/security/tokens.h"
#include "server/shard/shard_registry.h"

namespace zerod::server {

// `shards` must outlive the threads that run the stream's handlers.
void AcceptShardPin(ShardRegistry& shards, const std::string& daemon_id,
                    std::unique_ptr<rpc::Stream> stream, const Caller& caller);

}  // namespace zerod::server
