#include "server/transport/lane_server.h"

#include <system_error>
#include <vector>

#include "common/deadline.h"
#include "common/messages.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::server {
namespace {

constexpr size_t kMaxLanes = 8192;
constexpr absl::Duration kOpenTimeout = absl::Seconds(5);
// How soon an idle lane finds that its job, its member or its snapshot is gone.
constexpr absl::Duration kIdleCheck = absl::Milliseconds(500);

absl::Status Answer(Lane& lane, const absl::Status& status,
                    std::span<const std::byte> payload = {}) {
  v1::Reply reply;
  if (!status.ok()) *reply.mutable_error() = ToProto(status);
  return lane.Send(reply, payload);
}

void Refuse(Lane& lane, const absl::Status& status) { Answer(lane, status).IgnoreError(); }

}  // namespace

void LaneServer::Accept(std::unique_ptr<Lane> lane, size_t footprint_bytes) {
  absl::MutexLock lock(&mutex_);
  connections_.remove_if([](Connection& connection) {
    if (!connection.lane) connection.thread.join();
    return !connection.lane;
  });
  if (stopped_) return Refuse(*lane, Unavailable("it is shutting down"));
  const absl::Status full = absl::ResourceExhaustedError("it cannot take another connection");
  if (connections_.size() >= kMaxLanes) return Refuse(*lane, full);
  Connection& connection = connections_.emplace_back(Connection{std::move(lane)});
  try {
    connection.thread = std::thread([this, &connection, &lane = *connection.lane, footprint_bytes] {
      const absl::StatusOr<Binding> binding = Open(lane, footprint_bytes);
      binding.ok() ? Serve(lane, *binding) : Refuse(lane, binding.status());
      absl::MutexLock lock(&mutex_);
      connection.lane.reset();
    });
  } catch (const std::system_error&) {  // out of threads
    Refuse(*connection.lane, full);
    connections_.pop_back();
  }
}

void LaneServer::Stop() {
  std::list<Connection> connections;
  {
    absl::MutexLock lock(&mutex_);
    stopped_ = true;
    for (Connection& connection : connections_) {
      if (connection.lane) connection.lane->Close();
    }
    connections.swap(connections_);
  }
  for (Connection& connection : connections) connection.thread.join();
}

absl::StatusOr<LaneServer::Binding> LaneServer::Open(Lane& lane, size_t footprint_bytes) {
  v1::Request request;
  Deadline deadline(kOpenTimeout);
  ZEROD_RETURN_IF_ERROR(lane.Receive(request, {}, deadline).status());
  if (!request.has_open()) return Invalid("the first request must be Open");
  if (request.open().daemon_id() != daemon_id_) {
    return absl::NotFoundError("another daemon answers at this address");
  }
  Binding binding{.shard = shards_.Find(request.stamp().job_id()), .open = request};
  if (binding.shard.expired()) return absl::NotFoundError("it has no shard of the job");
  ZEROD_ASSIGN_OR_RETURN(binding.reservation, budget_.Reserve(footprint_bytes, kReservePatience));
  ZEROD_RETURN_IF_ERROR(Answer(lane, absl::OkStatus()));
  ZEROD_RETURN_IF_ERROR(lane.SetUpSlots(kOpenTimeout));
  return binding;
}

void LaneServer::Serve(Lane& lane, const Binding& binding) {
  v1::Request request;
  std::vector<Shard::Part> scratch;
  for (uint64_t served = 0;;) {
    const std::span<std::byte> slot = lane.Slot(served);
    const absl::StatusOr<std::optional<size_t>> received = lane.Receive(request, slot, kIdleCheck);
    if (!received.ok()) return Refuse(lane, received.status());
    const std::shared_ptr<Shard> shard = binding.shard.lock();
    if (!shard) return Refuse(lane, absl::NotFoundError("the job has ended"));
    if (!received->has_value()) {
      if (!shard->Outlived(binding.open)) continue;
      return Refuse(lane, absl::AbortedError(binding.open.snapshot() != 0
                                                 ? "the snapshot has ended"
                                                 : "the trainer is no longer a member"));
    }
    const absl::StatusOr<size_t> reply_bytes = shard->Serve(request, slot, **received, scratch);
    if (!Answer(lane, reply_bytes.status(), slot.first(reply_bytes.value_or(0))).ok()) return;
    ++served;
  }
}

}  // namespace zerod::server
