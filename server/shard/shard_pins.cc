#include "server/shard/shard_pins.h"

#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace zerod::server {
namespace {

// The state of one call. The stream's handlers own it.
struct PinCall {
  absl::StatusOr<v1::PinShardReply> Pin(const rpc::Message& bytes) {
    v1::PinShardRequest request;
    ZEROD_RETURN_IF_ERROR(bytes.Parse(request));
    ZEROD_RETURN_IF_ERROR(CheckName("the job's name", request.job()));
    if (request.snapshot() < kFirstRescueSnapshot) return Invalid("the snapshot's id is too low");
    v1::PinShardReply reply;
    ZEROD_ASSIGN_OR_RETURN(shard, shards.PinWithRecord(request, caller, reply));
    snapshot = request.snapshot();
    reply.set_daemon_id(daemon_id);
    return reply;
  }

  void End(const absl::Status& status) {
    if (const auto pinned = std::exchange(shard, {}).lock()) pinned->snapshots().Release(snapshot);
    if (stream) std::exchange(stream, nullptr)->Finish(status);
  }

  ShardRegistry& shards;
  std::string daemon_id;
  Caller caller;
  std::unique_ptr<rpc::Stream> stream;
  std::weak_ptr<Shard> shard = {};
  uint64_t snapshot = 0;
};

}  // namespace

void AcceptShardPin(ShardRegistry& shards, const std::string& daemon_id,
                    std::unique_ptr<rpc::Stream> stream, const Caller& caller) {
  const auto call =
      std::make_shared<PinCall>(PinCall{shards, daemon_id, caller, std::move(stream)});
  const auto hear = [call](const rpc::Message& request) {
    const absl::StatusOr<v1::PinShardReply> reply =
        call->snapshot == 0 ? call->Pin(request) : Invalid("the call takes one request");
    reply.ok() ? call->stream->Send(rpc::Message(*reply)) : call->End(reply.status());
    return reply.ok();
  };
  call->stream->Start(
      {.on_message = hear, .on_end = [call](const absl::Status& status) { call->End(status); }});
}

}  // namespace zerod::server
