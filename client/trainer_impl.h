// What a Trainer knows, and the waits that its calls share.
#pragma once

#include <unistd.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "client/background.h"
#include "client/data_path.h"
#include "client/reading.h"
#include "client/session.h"
#include "client/tidings.h"
#include "common/tensor_set.h"
#include "zerod/trainer.h"

namespace zerod {

class Trainer::Impl {
 public:
  enum class Turn {
    kComputing,
    kWriting,
    kWriteCancelled,
    kLoadCancelled,
    kAwaitingNorm,
    kCommitting,
    kAwaitingDecision
  };

  absl::Status Attach(const JobSpec& spec);
  absl::Status Amend(const v1::Amend& amend);

  // trainer_rejoin.cc
  // One try, at the coordinator that was just found.
  absl::Status AttachAgain(bool resumes);
  // Keeps the fingerprints. The device has `patience` to become idle, and as much to give the
  // lanes' memory back. After an error, or an interrupt, the lanes are gone all the same, but their
  // memory may stay, and no others are to be opened.
  absl::Status CloseLanes(absl::Duration patience);
  // Waits for the new placement, after a decision that `moves`.
  absl::Status FollowMove();

  const Layout& layout() const { return job->layout; }
  absl::Duration step_timeout() const { return absl::Seconds(options.step_timeout_s); }

  absl::Status Usable() const;
  absl::Status Expect(Turn expected, const char* call) const;
  absl::Status ExpectWeights(const char* call) const;
  // Also for the background threads.
  absl::Status CheckWait() const;
  // Ends the membership. The lanes stay, since a call on them may be on the stack.
  absl::Status End(const absl::Status& why);
  absl::Status OutOfTurn();
  // Takes the outcome of a call on the lanes.
  absl::Status OnLanes(const absl::Status& status);
  // Leaves no frame in flight, so that the stamp may change.
  absl::Status Quiesce();
  absl::StatusOr<size_t> AwaitPushes(size_t most_unfinished);
  // For good.
  void DropTransfers();

  using Task = client::Background::Task;
  // The task, made to wait for what the caller has queued on the device, if a view is there.
  absl::StatusOr<Task> WhenReady(std::span<const ConstView> views, Task task);
  // Runs it once `background` is idle: on this thread, unless a view is on the device. Takes the
  // outcome as OnLanes does.
  absl::Status Transfer(client::Background& background, std::span<const ConstView> views,
                        Task task);
  // It is skipped if an earlier one has failed.
  void StartOnPusher(Task task);
  // Checks the push and notes it. The task owns a copy of the views.
  absl::StatusOr<Task> PreparePush(std::span<const ConstView> views,
                                   const Contribution& contribution);
  // Checks views of weights, and cuts them into the parts that are fingerprinted.
  absl::StatusOr<std::vector<client::Part>> PartsToHash(std::span<const ConstView> views) const;

  // The coordinator's next word, whose stamp holds from then on.
  absl::StatusOr<v1::CoordinatorMessage> Await(bool wants_held = false);
  void Send(v1::TrainerMessage message);
  v1::Request Header() const;
  ReaderOptions AsReader() const;

  // Takes part in a write round, from wherever an earlier call was cancelled. `write` is to Put
  // what is in `grant`. `load` has the fields that only a load sets.
  absl::StatusOr<v1::Written> WriteRound(const TensorSet& offer, std::optional<v1::BeginWrite> load,
                                         const std::function<absl::Status(v1::EndWrite&)>& write);

  TrainerOptions options;
  const pid_t pid = getpid();
  Address coordinator;
  std::shared_ptr<client::JobMap> job = std::make_shared<client::JobMap>();
  Admission admission;
  std::atomic<bool> is_cut_off = false;
  client::Tidings tidings;
  std::unique_ptr<client::TrainSession> session;
  std::unique_ptr<client::DataPath> data;
  absl::Status failure;
  v1::Stamp stamp;
  Turn turn = Turn::kComputing;
  bool has_weights = false;
  std::optional<v1::CoordinatorMessage> unread;

  // The open attempt.
  std::optional<Contribution> last_push;
  std::string abandon;
  double waited_s = 0;
  std::optional<TensorSet> grant;
  size_t produced = 0;  // of the grant's tensors
  std::string last_put_buffer;

  Seat seat;
  v1::Stamp sealed;                     // last
  std::optional<v1::Decision> decided;  // and not returned yet
  std::string cohort;
  bool has_stepped = false;
  std::string restore_from;
  v1::Lineage lineage;  // the job's, as of the admission
  bool is_restoring = false;
  bool is_durable = false;
  bool takes_holds = false;
  bool cannot_resume = false;              // the job has gone on, or back
  bool has_given_up = false;               // on rejoining
  std::vector<uint64_t> old_fingerprints;  // while it has no lanes

  v1::GpuAllowance gpu_allowance;  // as it was set since the trainer attached
  bool device_hangs = false;
  std::set<std::string> told_fallbacks;
  std::atomic<bool> is_ending = false;
  absl::Status push_failure;  // the pusher's own

  // Last, since their threads use the rest.
  client::Background fetcher;
  client::Background pusher;
  client::Background hasher;  // for Remember, which must not queue behind fetches

 private:
  // For all that the caller has queued there.
  absl::Status AwaitDevice(absl::Duration patience);
  absl::Status OpenLanes(const v1::Admitted& admitted);
  // Takes the outcome of replacing the lanes. Any error ends the membership.
  absl::Status OnNewLanes(const absl::Status& status);
  // Sends Attach, and again for as long as another launch's leases are running out, or a new
  // coordinator's daemons are joining.
  absl::StatusOr<v1::CoordinatorMessage> Knock(const v1::TrainerMessage& attach);
  absl::StatusOr<v1::Written> TakeGrants(const std::function<absl::Status(v1::EndWrite&)>& write);
};

}  // namespace zerod
