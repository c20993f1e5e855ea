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
#include "common/lane/lane.h"
#include "server/shard/shard_host.h"
#include "server/tiers/memory_budget.h"
#include "server/transport/device_buffers.h"
#include "server/transport/doorkeeper.h"

namespace zerod::server {

// Each lane has a thread, which does the work of its frames. Thread-safe.
class LaneServer {
 public:
  // Of the values in frames that were served.
  struct Traffic {
    const char* transport;
    std::atomic<uint64_t> received_bytes = 0;
    std::atomic<uint64_t> sent_bytes = 0;
  };

  LaneServer(std::string daemon_id, ShardHost& shards, MemoryBudget& budget, Gpus& gpus,
             Doorkeeper& doorkeeper, std::string sysfs)
      : daemon_id_(std::move(daemon_id)),
        shards_(shards),
        budget_(budget),
        gpus_(gpus),
        doorkeeper_(doorkeeper),
        sysfs_(std::move(sysfs)) {}
  ~LaneServer() { Stop(); }

  // Its memory is charged to the budget while it is open. Over shm, its Open tells who calls.
  void AcceptShm(Descriptor socket);
  void AcceptGrpc(std::unique_ptr<rpc::Stream> stream, const Caller& caller);

  std::span<const Traffic> traffic() const { return traffic_; }

  // Ends every lane, now and from now on. Drop the shards first, to end their waits.
  void Stop();

 private:
  struct Connection {
    std::shared_ptr<Lane> lane;  // null once its thread is done with it
    std::thread thread;
  };
  struct Binding {
    std::weak_ptr<Shard> shard;  // an open lane must not keep a job's memory
    v1::Request open;
    MemoryBudget::Reservation reservation;
    Card* card = nullptr;  // of the next two
    gpu::Memory pinned;
    std::unique_ptr<DeviceBuffers> device;
  };

  // There is no `caller` for a shm lane.
  void Accept(std::unique_ptr<Lane> lane, const std::optional<Caller>& caller);
  void Run(const std::shared_ptr<Lane>& shared_lane, const std::optional<Caller>& caller);
  absl::Status Open(const std::shared_ptr<Lane>& shared_lane, std::optional<Caller> caller,
                    Binding& binding);
  // Returns why the lane ends.
  absl::Status Serve(Lane& lane, const Binding& binding, bool is_shm);

  const std::string daemon_id_;
  ShardHost& shards_;
  MemoryBudget& budget_;
  Gpus& gpus_;
  Doorkeeper& doorkeeper_;
  const std::string sysfs_;
  std::array<Traffic, 4> traffic_{{{"grpc"}, {"shm"}, {"nccl"}, {"ipc"}}};
  absl::Mutex mutex_;
  std::list<Connection> connections_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace zerod::server
