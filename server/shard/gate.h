// The gate decides when a frame may touch a shard, and so makes steps atomic. A frame works only on
// the state of its own stamp, and that state changes only while no such frame is in flight.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/shard/turns.h"
#include "zerod/v1/coordinator.pb.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::server {

// Any thread may call Enter, EndTurn, WasRemoved and Shut. Only the job's thread calls the rest.
class Gate {
 public:
  struct Exit {
    void operator()(Gate* gate) const;
  };
  // A frame is in flight for as long as it holds its ticket.
  using Ticket = std::unique_ptr<Gate, Exit>;
  using Check = absl::FunctionRef<absl::Status()>;

  // A frame whose stamp is ahead of the shard's waits up to `timeout` for the shard to get there.
  Gate(v1::Stamp stamp, size_t batches, absl::Duration timeout)
      : timeout_(timeout), stamp_(std::move(stamp)), updated_(batches), readable_(batches) {}

  // Waits until the frame's stamp has come and its update is done; a fetch waits only for the
  // batches up to `last_batch`. A push uses up its sequence number. An ordered push also waits for
  // its turn at `chunks`, and must call EndTurn while it has the ticket. `check` is called before
  // each slice of a wait, and must not use the gate. Its error ends the wait, and changes nothing.
  absl::StatusOr<Ticket> Enter(const v1::Request& request, size_t last_batch,
                               std::span<const uint32_t> chunks, Check check);
  void EndTurn(const v1::Push& push, std::span<const uint32_t> chunks);

  // Whether the gate is shut, or the member has left the roster. Another daemon has no member id.
  bool WasRemoved(std::optional<uint64_t> member_id);

  // Refuses pushes for the rest of the attempt, and waits for the frames in flight.
  void ClosePushes();

  // Goes on to the next stamp once the old one's frames are done. The new one's frames then wait
  // until the batches that they need are finished.
  void Advance(const v1::Stamp& stamp, const v1::Roster& roster);
  void FinishBatch(size_t batch);
  // Lets members fetch the weights of a batch that is not finished yet.
  void PublishBatch(size_t batch);
  void FinishAll();

  // Fails every Enter, now and from now on.
  void Shut();

 private:
  struct Member {
    bool writer = false;
    uint64_t sequence = 0;
  };

  // How far the batches, which get done in any order, are all done.
  struct Frontier {
    explicit Frontier(size_t batches) : done(batches, true), ready(batches) {}
    void Finish(size_t batch);

    std::vector<bool> done;
    size_t ready;  // Every batch below this one is done.
  };

  bool MayTry(const v1::Request& request, size_t last_batch, std::span<const uint32_t> chunks) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsAhead(const v1::Stamp& stamp) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Admit(const v1::Request& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool TakesTurns(const v1::Request& request) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Drain() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const absl::Duration timeout_;
  absl::Mutex mutex_;
  v1::Stamp stamp_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, Member> members_ ABSL_GUARDED_BY(mutex_);
  uint64_t highest_member_ ABSL_GUARDED_BY(mutex_) = 0;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool pushes_closed_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_void_ ABSL_GUARDED_BY(mutex_) = false;
  Turns turns_ ABSL_GUARDED_BY(mutex_);
  bool shut_ ABSL_GUARDED_BY(mutex_) = false;
  int in_flight_ ABSL_GUARDED_BY(mutex_) = 0;
  Frontier updated_ ABSL_GUARDED_BY(mutex_);
  Frontier readable_ ABSL_GUARDED_BY(mutex_);  // of the weights alone
};

}  // namespace zerod::server
