// One membership of a job: a control stream, a stamp and lanes, from admission to the first
// failure.
#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "client/control_stream.h"
#include "client/notices.h"
#include "client/reading.h"
#include "client/transfers.h"

namespace zerod::client {

// A failure is latched here, once, and every later call of the trainer returns it. A session never
// recovers: a rejoin makes a new one. One thread at a time may use it.
class Session {
 public:
  // What outlasts a session.
  struct Context {
    std::shared_ptr<JobMap> job = std::make_shared<JobMap>();
    Address coordinator;
    v1::Stamp stamp;
    v1::Stamp last_seal;
    std::vector<uint64_t> fingerprints;  // while there are no lanes
  };

  // The arguments must outlive it.
  Session(const TrainerOptions& options, Notices& notices, Context& context);
  const JobMap& job() const { return *context_.job; }
  const Layout& layout() const { return job().layout; }
  uint64_t attempt() const { return context_.stamp.attempt(); }
  const TrainerOptions& options() const { return options_; }
  absl::Duration step_timeout() const { return absl::Seconds(options_.step_timeout_s); }

  // Opens the stream, and returns the coordinator's answer to `attach`.
  absl::StatusOr<v1::CoordinatorMessage> Attach(const v1::TrainerMessage& attach);
  absl::Status OpenLanes(const v1::Admitted& admitted);
  // Keeps their fingerprints for the next lanes. The lanes are gone even after an error.
  absl::Status CloseLanes(absl::Duration patience);
  // Stops the transfers and says goodbye. Returns whether the job has ended with this trainer.
  absl::StatusOr<bool> Leave(const v1::TrainerMessage& leave);

  // The latched failure, or a refusal in a forked child. All below but End need it to be OK.
  absl::Status status() const;
  // Latches `why` unless there is a failure already, and returns it. The lanes stay, since a call
  // on them may be on the stack.
  absl::Status End(const absl::Status& why);
  // Ends it, and from then on gives `why` in place of any earlier failure.
  absl::Status Supersede(const absl::Status& why);
  // Ends it with the cause that the stream knows of, if any.
  void GiveUp();
  absl::Status OutOfOrder();
  bool device_hangs() const { return transfers_.device_hangs(); }
  // Whether a wait may go on. The background threads ask it too.
  absl::Status CheckWait() const;

  void Send(v1::TrainerMessage message);
  // Returns the coordinator's next message, whose stamp holds from then on.
  absl::StatusOr<v1::CoordinatorMessage> Await(bool wants_held = false);

  // These use the lanes, and any error of theirs but CANCELLED ends the session. zerod::Trainer has
  // the contracts of the calls that have its names.
  absl::Status CheckPush(std::span<const ConstView> views) const;
  // The views must have passed CheckPush. Unless it `waits`, it is like StartPush.
  absl::Status Push(std::span<const ConstView> views, const v1::Push& push, bool has_new_header,
                    bool waits);
  // Sends every daemon a request that has only a body, after all earlier pushes.
  absl::Status SendBare(v1::Request request);
  // It sends nothing if the groups would not fit a frame's header.
  absl::Status SendForecast(const std::vector<Hyperparameters>& groups);
  absl::Status Put(const ConstView& view, const std::string& slot);
  absl::Status Flush();
  absl::StatusOr<size_t> AwaitPushes(size_t most) { return Latch(transfers_.AwaitPushes(most)); }
  absl::Status Fetch(std::span<const ConstView> views, const std::string& slot);
  absl::StatusOr<uint64_t> StartFetch(const std::vector<ConstView>& views, bool remember);
  absl::Status AwaitFetch(uint64_t ticket);
  void DropFetch(uint64_t ticket) { transfers_.DropFetch(ticket); }
  absl::Status Remember(std::span<const ConstView> views);
  absl::StatusOr<std::vector<uint32_t>> Edited(std::span<const ConstView> views);
  // Leaves no frame in flight, so that the stamp may change.
  absl::Status Quiesce();

  const ChunkOwners& owners() const { return lanes_->owners(); }
  const Route& route(size_t daemon) const { return lanes_->route(daemon); }
  std::set<std::string> Fallbacks() const { return lanes_->Fallbacks(); }

 private:
  // Takes the outcome of a transfer.
  absl::Status Latch(const absl::Status& outcome);
  template <typename T>
  absl::StatusOr<T> Latch(absl::StatusOr<T> outcome) {
    if (outcome.ok()) return outcome;
    return Latch(outcome.status());
  }
  // Returns a request on a lane, without its kind and its pieces.
  v1::Request Header() const;
  // Checks views for a fetch or a write of `slot`, and calls CheckDevice.
  absl::Status CheckViews(std::span<const ConstView> views, const std::string& slot) const;
  // Refuses views on a device if the trainer has none.
  absl::Status CheckDevice(std::span<const ConstView> views) const;
  // Like CheckWait, for the waits of transfers.
  absl::Status CheckTransfer() const;

  const TrainerOptions& options_;
  Notices& notices_;
  Context& context_;
  const pid_t pid_ = getpid();
  uint64_t member_id_ = 0;
  absl::Status failure_;
  std::string last_put_slot_;
  std::atomic<bool> is_ending_ = false;
  std::unique_ptr<TrainStream> stream_;
  std::unique_ptr<DataPath> lanes_;
  Transfers transfers_;  // last, since its threads use the rest
};

}  // namespace zerod::client
