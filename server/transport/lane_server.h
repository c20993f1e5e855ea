// The daemon's end of every lane, whatever its transport.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "common/footprint.h"
#include "common/lane/lane.h"
#include "server/shard/shard_registry.h"
#include "server/tiers/memory_budget.h"
#include "server/transport/access_control.h"
#include "server/transport/device_buffers.h"

namespace zerod::server {

// Each lane has a thread, which does the work of its frames. Thread-safe.
class LaneServer {
 public:
  // Counts the bytes of the values in the frames that were served.
  struct Traffic {
    const char* transport;
    std::atomic<uint64_t> received_bytes = 0;
    std::atomic<uint64_t> sent_bytes = 0;
  };

  LaneServer(std::string daemon_id, ShardRegistry& shards, MemoryBudget& budget, Gpus& gpus,
             AccessControl& access, std::string sysfs)
      : daemon_id_(std::move(daemon_id)),
        shards_(shards),
        budget_(budget),
        gpus_(gpus),
        access_(access),
        sysfs_(std::move(sysfs)) {}
  ~LaneServer() { Stop(); }

  // A lane's memory is charged to the budget while it is open. Over shm, Open names the caller.
  void AcceptShm(Descriptor socket);
  void AcceptGrpc(std::unique_ptr<rpc::Stream> stream, const Caller& caller);

  std::span<const Traffic> traffic() const { return traffic_; }

  // Ends every lane, now and from now on. A frame that waits at its shard's gate gives up.
  void Stop();

 private:
  // How the lanes of one transport differ from those of another, once they are open.
  struct Transport {
    size_t footprint_bytes;
    size_t most_buffer_bytes;
    decltype(&DeviceBuffers::ForIpc) make_device_buffers;
    Traffic& host_traffic;
    Traffic& device_traffic;
  };
  struct Connection {
    std::shared_ptr<Lane> lane;  // null once its thread is done with it
    std::thread thread;
  };
  struct Binding {
    const Transport& transport;
    std::optional<Caller> caller;  // Without one, the lane's Open must show who calls.
    std::weak_ptr<Shard> shard;    // An open lane must not keep a job's memory alive.
    v1::Request open;
    MemoryBudget::Reservation reservation;
    Card* card = nullptr;  // the GPU of the next two fields
    gpu::Memory pinned;
    std::unique_ptr<DeviceBuffers> device;
  };

  void Accept(std::unique_ptr<Lane> lane, Binding binding);
  void Run(const std::shared_ptr<Lane>& shared_lane, Binding binding);
  absl::Status Open(const std::shared_ptr<Lane>& shared_lane, Binding& binding);
  // Exchanges proofs of a token, which may replace `request` by the trainer's second Open. The lane
  // is closed when that token is revoked.
  absl::StatusOr<Caller> Authenticate(const std::shared_ptr<Lane>& lane, v1::Request& request,
                                      v1::Opened& opened, Deadline& deadline);
  // Serves requests until the lane ends, and returns why it did.
  absl::Status Serve(Lane& lane, const Binding& binding);

  const std::string daemon_id_;
  ShardRegistry& shards_;
  MemoryBudget& budget_;
  Gpus& gpus_;
  AccessControl& access_;
  const std::string sysfs_;
  std::array<Traffic, 4> traffic_{{{"grpc"}, {"shm"}, {"nccl"}, {"ipc"}}};
  const Transport grpc_{kGrpcLaneFootprintBytes, kFrameBytes, DeviceBuffers::ForNccl, traffic_[0],
                        traffic_[2]};
  const Transport shm_{kShmLaneFootprintBytes, kPinnedBufferBytes, DeviceBuffers::ForIpc,
                       traffic_[1], traffic_[3]};
  absl::Mutex mutex_;
  std::list<Connection> connections_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> stopped_ = false;  // It is set under the mutex.
};

}  // namespace zerod::server
