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
#include "server/shard/gpu_work.h"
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
    int piece = 0;  // its index in the request
    size_t offset_bytes = 0;
    size_t end_bytes = 0;
  };

  // A lane's buffer on one of the daemon's GPUs, and an idle stream there.
  struct DeviceBuffer {
    std::span<std::byte> memory;
    Card* card = nullptr;
    gpu::Stream* stream = nullptr;
  };

  static absl::StatusOr<std::shared_ptr<Shard>> Create(const v1::Stamp& stamp,
                                                       const v1::CreateShard& create,
                                                       const Resources& resources, const Tell& tell,
                                                       const Shard* predecessor = nullptr);
  ~Shard() { Shut(); }

  // `buffer` holds the request's `payload_bytes`, and receives the reply's, whose size is returned.
  // A refused request changes nothing. `scratch` saves allocations between calls. `device` is null
  // if the lane has no such buffers.
  absl::StatusOr<size_t> Serve(const v1::Request& request, std::span<std::byte> buffer,
                               size_t payload_bytes, std::vector<Part>& scratch,
                               const DeviceBuffer* device = nullptr);
  // Whether Serve would now wait for the coordinator's word, for an update or for a turn. The
  // simulator, which has one thread, asks first.
  bool WouldWait(const v1::Request& request);
  // The size, from kFrameBytes to `most_bytes`, at which a lane's buffers hold all the weights.
  size_t UsefulBufferBytes(size_t most_bytes) const;
  bool UsesGpus() const { return store_->gpu_tier() != nullptr; }
  // One that has some of its state and has not failed, or null.
  Card* AnyCard() const;
  // Whether the member or the snapshot that a lane was opened for is gone.
  bool Outlived(const v1::Request& open);

  // After an error from any of these the shard is of no more use.
  // Comes first, if it was created with a predecessor, which it shuts.
  absl::Status Inherit(Shard& predecessor);
  absl::Status SetRoster(const v1::Stamp& stamp, const v1::Roster& roster);
  // Serves nobody, undoes an open write round, and ends its snapshots.
  absl::Status Park(const v1::Stamp& stamp);
  absl::StatusOr<v1::Measurement> Measure(uint64_t attempt, const v1::Measure& command = {});
  // Only between a Measure and the next stamp.
  absl::StatusOr<v1::TensorNorms> Probe(const v1::Update& update);
  // In forward order; fetches follow close behind.
  absl::Status Update(const v1::Stamp& stamp, const v1::Update& update);

  const std::string& job() const { return job_; }
  const std::string& owner() const { return owner_; }

  // For carrying its values in or out, while it serves nobody.
  Store& store() const { return *store_; }

  // Those of a coordinator. From any thread.
  void ReleaseSnapshots();
  // For a snapshot that no coordinator knows of. Only while nothing changes the state.
  absl::Status Pin(uint64_t id, const v1::Pin& pin) { return snapshots_.Pin(id, pin); }
  // A Pin is for the job's thread. The others are for any, and do not block.
  void Execute(v1::SnapshotCommand command);

  // Fails every frame and ends every wait. From any thread.
  void Shut();

 private:
  Shard(const v1::Stamp& stamp, const v1::CreateShard& create, const Resources& resources,
        Saver::Report report, std::unique_ptr<Store> store);

  // A request that has been checked, and where its values are.
  struct Frame {
    // Whether that GPU's kernels can work on the values where they are.
    bool IsReachedBy(const GpuTier::Share& share) const {
      return device != nullptr && share.card->Reaches(*device->card);
    }

    const v1::Request& request;
    ArrayId array;
    float factor;
    std::span<std::byte> buffer;
    const DeviceBuffer* device;  // null unless the values are there
  };
  using VisitBatch = absl::FunctionRef<void(Arithmetic&, size_t batch, const Blocks&)>;

  // shard.cc
  // For each batch. One in which no chunk is among `tensors` has no planes.
  std::vector<Access> PassToUpdate(const TensorSet& tensors) const;
  // Starts `visit` for the batches that are on GPUs, and the download of their sums of squares.
  void StartOnGpus(GpuWork& work, VisitBatch visit, bool downloads);

  // shard_norms.cc
  absl::Status AddChecksums(const v1::Measure& command, v1::Measurement& measurement) const;

  // shard_frames.cc
  // Returns the size of the payload that the pieces take.
  absl::StatusOr<size_t> Resolve(const Frame& frame, std::vector<Part>& parts) const;
  static absl::Status CheckRole(const v1::Request& request, const Chunk& chunk);
  absl::Status ServeParts(const Frame& frame, std::span<Part> parts);
  // In these two, the parts lie side by side in the buffer.
  void QueueOnGpu(const Frame& frame, GpuTier::Share& share, std::span<const Part> parts,
                  GpuWork& work);
  // `values` are those of the first part.
  absl::Status ServeOnHost(const Frame& frame, std::span<Part> parts, std::byte* values);
  // The parts are of one batch, and their offsets count from `origin_bytes` at `values`.
  absl::Status ServeBatch(const Frame& frame, std::span<const Part> parts, std::byte* values,
                          size_t origin_bytes);
  void ServePart(const Frame& frame, const Part& part, Arithmetic& on, const Blocks& blocks,
                 std::byte* values);

  const std::string job_;
  const std::string owner_;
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
