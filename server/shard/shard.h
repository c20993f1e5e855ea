// The chunks that one daemon holds for one job.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/shard/executor.h"
#include "server/shard/gate.h"
#include "server/shard/saver.h"

namespace zerod::server {

// A shard admits frames and commands through its Gate, and hands their work to its Executor. Lanes
// call Serve from their own threads. One thread, the job's, carries out the coordinator's commands.
class Shard {
 public:
  // Sends the coordinator what it does not wait for: the loss of the shard, and reports on
  // snapshots. It is called from any thread, and must not block.
  using Tell = std::function<void(const v1::DaemonMessage&)>;

  // A shard that is to replace a `predecessor` may not be used until Inherit is called.
  static absl::StatusOr<std::shared_ptr<Shard>> Create(const v1::Stamp& stamp,
                                                       const v1::CreateShard& create,
                                                       const Resources& resources, const Tell& tell,
                                                       const Shard* predecessor = nullptr);
  ~Shard() { Shut(); }

  // `buffer` holds the request's `payload_bytes`, and receives the reply's, whose size is returned.
  // A refused request changes nothing. `scratch` saves allocations between calls. `check` is as in
  // Gate::Enter. `device` is null if the lane has no buffers on a GPU.
  absl::StatusOr<size_t> Serve(const v1::Request& request, std::span<std::byte> buffer,
                               size_t payload_bytes, std::vector<ResolvedPiece>& scratch,
                               Gate::Check check, const DeviceBuffer* device = nullptr);
  // Returns the size, from kFrameBytes to `most_bytes`, at which a lane's buffers hold all weights.
  size_t UsefulBufferBytes(size_t most_bytes) const;
  // Whether the member or the snapshot that a lane was opened for is gone.
  bool IsLaneObsolete(const v1::Request& open);

  // The next six are for the job's thread. After an error from any of them the shard is lost.
  // Takes over the state of the predecessor, which it shuts.
  absl::Status Inherit(Shard& predecessor);
  absl::Status SetRoster(const v1::Stamp& stamp, const v1::Roster& roster);
  // Removes every member, undoes an open write round, and releases the coordinator's snapshots.
  absl::Status Park(const v1::Stamp& stamp);
  // Closes the attempt to pushes, and measures its sums.
  absl::StatusOr<v1::Measurement> Measure(uint64_t attempt, const v1::Measure& command);
  // It may be called only between Measure and the next stamp.
  absl::StatusOr<v1::TensorNorms> Probe(const v1::Update& update);
  // Updates the batches in the model's forward order. Each can be fetched as soon as it is done,
  // or at once if its weights were computed ahead.
  absl::Status Update(const v1::Stamp& stamp, const v1::Update& update);

  const std::string& job() const { return job_; }
  const std::string& owner() const { return owner_; }
  // The store's values may be read or written directly only while no frame can change them.
  Store& store() const { return *store_; }

  // Releases the snapshots that a coordinator asked for, and gives up its save. Thread-safe.
  void ReleaseSnapshots();
  // A snapshot that no coordinator knows of is pinned and released here.
  Snapshots& snapshots() { return versions_.snapshots(); }
  // Only the job's thread may pin. The other commands may come from any thread, and do not block.
  void Execute(v1::SnapshotCommand command);

  // Fails every frame and ends every wait, now and from now on. Thread-safe.
  void Shut();

 private:
  Shard(const v1::Stamp& stamp, const v1::CreateShard& create, const Resources& resources,
        Saver::Report report, std::unique_ptr<Store> store);

  const std::string job_;
  const std::string owner_;
  const Saver::Report report_;
  const std::unique_ptr<Store> store_;
  Gate gate_;
  uint64_t attempt_ = 0;
  Versions versions_;
  Speculation speculation_;
  Executor executor_;
  Saver saver_;
};

}  // namespace zerod::server
