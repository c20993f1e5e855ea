// The daemon's end of every lane, whatever its transport.
#pragma once

#include <atomic>
#include <cstddef>
#include <list>
#include <memory>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "common/lane/lane.h"
#include "server/shard/shard_host.h"
#include "server/tiers/memory_budget.h"
#include "server/transport/device_slots.h"

namespace zerod::server {

// Each lane has a thread, which does the work of its frames. Thread-safe.
class LaneServer {
 public:
  enum class Carrier { kShm, kGrpc };

  LaneServer(std::string daemon_id, ShardHost& shards, MemoryBudget& budget, Gpus& gpus)
      : daemon_id_(std::move(daemon_id)), shards_(shards), budget_(budget), gpus_(gpus) {}
  ~LaneServer() { Stop(); }

  // Its memory is charged to the budget while it is open.
  void Accept(std::unique_ptr<Lane> lane, Carrier carrier);

  // Ends every lane, now and from now on. Drop the shards first, to end their waits.
  void Stop();

 private:
  struct Connection {
    std::unique_ptr<Lane> lane;  // null once its thread is done with it
    std::thread thread;
  };
  struct Binding {
    std::weak_ptr<Shard> shard;  // an open lane must not keep a job's memory
    v1::Request open;
    MemoryBudget::Reservation reservation;
    gpu::Memory pinned;
    std::unique_ptr<DeviceSlots> device;
  };

  void Run(Lane& lane, Carrier carrier);
  absl::Status Open(Lane& lane, Carrier carrier, Binding& binding);
  // Returns why the lane ends.
  static absl::Status Serve(Lane& lane, const Binding& binding);

  const std::string daemon_id_;
  ShardHost& shards_;
  MemoryBudget& budget_;
  Gpus& gpus_;
  absl::Mutex mutex_;
  std::list<Connection> connections_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace zerod::server
