// Serves Rescue.PinShard.
#pragma once

#include <memory>
#include <string>

#include "common/rpc/stream.h"
#include "common/security/tokens.h"
#include "server/shard/shard_host.h"

namespace zerod::server {

// `shards` must outlive the threads that run the stream's handlers.
void AcceptShardPin(ShardHost& shards, const std::string& daemon_id,
                    std::unique_ptr<rpc::Stream> stream, const Caller& caller);

}  // namespace zerod::server
