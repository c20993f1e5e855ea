// The chunks that one daemon holds for one job.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/shard/gate.h"
#include "server/shard/saver.h"
#include "server/shard/snapshots.h"
#include "server/shard/store.h"
#include "server/shard/undo_log.h"

namespace zerod::server {

// Lanes call Serve from their own threads. One thread, the job's, carries out the coordinator's
// commands.
class Shard {
 public:
  // For what the coordinator does not wait for: a lost shard, and news of snapshots. It is called
  // from any thread, and must not block.
  using Tell = std::function<void(const v1::DaemonMessage&)>;

  // A piece of a request that has been checked.
  struct Part {
    Chunk* chunk = nullptr;
    Region region;
    DType dtype = DType::kFloat32;
    size_t offset_bytes = 0;
  };

  static absl::StatusOr<std::shared_ptr<Shard>> Create(const v1::Stamp& stamp,
                                                       const v1::CreateShard& create,
                                                       const Resources& resources, const Tell& tell,
                                                       const Shard* predecessor = nullptr);
  ~Shard() { Shut(); }

  // `slot` holds the request's `payload_bytes`, and receives the reply's, whose size is returned.
  // A refused request changes nothing. `scratch` saves allocations between calls.
  absl::StatusOr<size_t> Serve(const v1::Request& request, std::span<std::byte> slot,
                               size_t payload_bytes, std::vector<Part>& scratch);
  // Whether the member or the snapshot that a lane was opened for is gone.
  bool Outlived(const v1::Request& open);

  // After an error from any of these the shard is of no more use.
  // Comes first, if it was created with a predecessor, which it shuts.
  absl::Status Inherit(Shard& predecessor);
  absl::Status SetRoster(const v1::Stamp& stamp, const v1::Roster& roster);
  absl::StatusOr<v1::Measurement> Measure(uint64_t attempt);
  // In forward order; fetches follow close behind.
  absl::Status Update(const v1::Stamp& stamp, const v1::Update& update);

  // A Pin is for the job's thread. The others are for any, and do not block.
  void Execute(v1::SnapshotCommand command);

  // Fails every frame and ends every wait. From any thread.
  void Shut();

 private:
  Shard(const v1::Stamp& stamp, const v1::CreateShard& create, const Resources& resources,
        Saver::Report report, std::unique_ptr<Store> store);

  // Returns the size of the payload that the pieces take.
  absl::StatusOr<size_t> Resolve(const v1::Request& request, ArrayId array,
                                 std::vector<Part>& parts) const;
  // The parts are of one batch.
  absl::Status ServeBatch(const v1::Request& request, ArrayId array, float factor,
                          std::span<const Part> parts, std::byte* slot);

  kernels::ThreadPool& pool_;
  const Saver::Report report_;
  const std::unique_ptr<Store> store_;
  Gate gate_;
  uint64_t attempt_ = 0;
  std::atomic<bool> has_weights_ = false;  // until then, there is nothing to undo
  UndoLog undo_;
  Snapshots snapshots_;
  Saver saver_;
};

}  // namespace zerod::server
