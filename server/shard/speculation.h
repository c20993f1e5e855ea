// Computes a step's weights while its backward pass is still running, so that trainers can fetch
// them as soon as the step is decided. The state then catches up during the next forward pass.
//
// It guesses the step's Update command: the last one, with the hyperparameters that a trainer has
// forecast. It works on a batch once that has had as many pushes as last time, and changes no
// state. The weights are published only if the real command is the guessed one and no further push
// has come, so they are those that the update then computes. It works only if the last guess was
// right, which that of a clipped step is not. Its memory gives way to any other use, and it takes
// none while the shard has a snapshot.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/shard/frame.h"
#include "server/shard/snapshots.h"
#include "server/tiers/spare_memory.h"

namespace zerod::server {

class Speculation final : MemoryBudget::Cache {
 public:
  Speculation(const Store& store, Snapshots& snapshots, const Resources& resources);
  ~Speculation() override;

  // Lanes call these three while the Gate has admitted their frame.
  void OnForecast(uint64_t attempt, const v1::Forecast& forecast);
  // Call it once the pieces have been added to their sums.
  void OnPush(std::span<const ResolvedPiece> pieces);
  // Copies out a piece of weights if they are published, and returns whether they are.
  bool Fetch(const ResolvedPiece& piece, std::byte* out);

  // Stops until the next attempt, and frees its memory. Call it after a snapshot has been pinned.
  void GiveWay();

  // The job's thread calls the rest. It calls the first two while no frame is in flight.
  // Gives up what it has computed, since the state or the sums may be about to change.
  void Abandon();
  // Ends the attempt, and returns for each batch whether its weights are now published.
  std::vector<bool> Publish(const v1::Update& update);
  // Waits while trainers keep fetching published weights, since an update would slow them down.
  void AwaitFetches();
  // Ends the publication of a batch that has been updated. Any thread may call it.
  void Withdraw(size_t batch);

 private:
  struct Batch {
    std::atomic<uint32_t> pushes = 0;  // of pieces, in this attempt
    uint32_t last_pushes = 0;
    absl::Mutex mutex;
    // The next weights, laid out as the batch's block. It is kept for the following step.
    std::shared_ptr<std::byte> weights ABSL_GUARDED_BY(mutex);
    bool is_computed ABSL_GUARDED_BY(mutex) = false;
    bool is_published ABSL_GUARDED_BY(mutex) = false;
  };

  void Shed(uint64_t bytes) override;
  void Run();
  void Compute(size_t batch, const UpdateInputs& inputs);
  // Returns once no batch is being computed. None will be until the next forecast.
  void Stop();

  const Store& store_;
  Snapshots& snapshots_;
  const Resources resources_;
  SpareMemory memory_;
  std::vector<Batch> batches_;
  std::atomic<bool> is_active_ = false;
  std::atomic<bool> has_unpublished_memory_ = false;
  std::atomic<bool> has_published_ = false;
  std::atomic<uint64_t> fetches_ = 0;
  uint64_t published_bytes_ = 0;

  absl::Mutex mutex_;
  // The parts of an Update that decide the weights: of the last one, and as they are guessed now.
  std::optional<v1::Update> last_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::Update> guess_ ABSL_GUARDED_BY(mutex_);
  bool has_forecast_ ABSL_GUARDED_BY(mutex_) = false;
  bool was_right_ ABSL_GUARDED_BY(mutex_) = false;
  std::shared_ptr<const UpdateInputs> inputs_ ABSL_GUARDED_BY(mutex_);  // of the guess, if active
  std::vector<size_t> due_ ABSL_GUARDED_BY(mutex_);
  bool is_computing_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_ending_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;  // It starts when it is first needed.
};

}  // namespace zerod::server
