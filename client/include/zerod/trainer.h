// A trainer's membership of a job.
//
//   Attach; if admission().needs_weights, Write every tensor; Fetch the weights; then for each
//   step: Push gradients, Seal, AwaitDecision, and Fetch what it changed.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "zerod/checkpoint.h"
#include "zerod/credentials.h"
#include "zerod/device.h"
#include "zerod/job.h"
#include "zerod/optimizer.h"

namespace zerod {
namespace client {
class Step;
}

struct TrainerOptions {
  // Any daemons of the cluster, separated by commas.
  std::string address = "127.0.0.1:7460";
  std::string job;
  // The job ends with its last trainer.
  bool ephemeral = false;
  // Shared by trainers that were started together, and never used again. May be empty.
  std::string launch = {};
  // Join even if another launch is training the job.
  bool elastic = false;
  uint32_t rank = 0;
  // How many trainers the first step waits for.
  uint32_t min_trainers = 1;
  double step_timeout_s = 1800;
  Transport transport = Transport::kAuto;
  // What else trainers must share to step together, as a line of text. An elastic trainer whose own
  // differs from the running ones' is refused.
  std::string settings = {};
  // The same for the values that its groups start with. Empty matches any. It becomes so when Amend
  // changes the number of groups.
  std::string group_settings = {};
  // Only a new job takes it.
  Tier tier = Tier::kCpu;
  std::optional<PeriodicSave> periodic_save = std::nullopt;
  // Shared by `team_size` trainers that push each other's gradients, and never used again. They are
  // admitted together, and take no step without each other.
  std::string team = {};
  uint32_t team_size = 0;
  // It is needed for views that are on_device.
  std::shared_ptr<Device> device = nullptr;
  // For a new job of Tier::kGpu: the UUIDs of the GPUs that may hold its state; none means any. If
  // no daemon has room on one, the job gets Tier::kCpu.
  std::vector<std::string> gpus = {};
  // Whether the shm transport may use it, where the daemon has the trainer's GPU.
  bool cuda_ipc = true;
  // Every push of a gradient is `in_order`, every micro-batch is ended, and every seal has a share.
  bool deterministic = false;
  // For a new job: the copies of each chunk. With more than one, Tier::kGpu becomes Tier::kCpu.
  uint32_t replicas = 1;
  // Asked about every 50 ms of a wait. True ends the call with CANCELLED.
  std::function<bool()> interrupted = nullptr;
  // Told, every 30 s of a wait for others, whom it is for.
  std::function<void(const std::string&)> on_long_wait = nullptr;
  Credentials credentials = {};
  // For a new job of Tier::kGpu: the most that it may take of each GPU whose daemon has no
  // --gpu-memory, unless main memory cannot hold the rest. With 0 it may take half.
  uint64_t gpu_allowance_bytes = 0;
  // This trainer keeps no copy of frozen tensors that have at least so many elements, so the
  // daemons may have those on GPUs. 0 means that it keeps all.
  uint64_t least_released_elements = 0;
  // A checkpoint's path may lead to another disk on each node. A save then puts a whole checkpoint
  // on the disk of every member that asks, and a load takes the newest that any member has.
  bool node_local_storage = false;
  // The caller calls Hold before it pushes, and Resume whenever it is cut off. A job that has
  // nothing to train then leaves a drained daemon without waiting for a step.
  bool always_resumes = false;
};

struct Admission {
  struct Shard {
    std::string address;
    Transport transport = Transport::kAuto;
    uint64_t memory_bytes = 0;  // without what the nvme tier caches in spare memory
    uint64_t disk_bytes = 0;
    std::string host;
    uint64_t gpu_bytes = 0;
    std::vector<std::string> gpus = {};  // the UUIDs of the daemon's
    bool uses_ipc = false;
    std::vector<uint64_t> bytes_on_gpus = {};  // the parts of `gpu_bytes`, in the order of `gpus`
    uint64_t overflow_bytes = 0;  // of `memory_bytes`, what would be on those if they had room
  };

  struct OwnStep {
    double grad_norm = 0;
    uint32_t trainers = 0;
  };

  // A rollback gives the job a new id.
  std::string job_id;
  uint64_t member_id = 0;
  uint32_t trainers = 0;
  // The job is new: every member must Write all tensors, and one member's values are taken.
  bool needs_weights = false;
  // The job has stepped or loaded, or others are training it. Otherwise a checkpoint may be newer.
  bool is_resumed = false;
  // No running trainer has its group_settings: it must take their values from `progress`.
  bool must_follow = false;
  // Tensors that Amend added. Some member must Write them before any seals.
  std::vector<uint32_t> unwritten;
  // The checkpoint that the job has just gone back to, if this trainer helped with that.
  std::string restored_from;
  Progress progress;
  // For each tensor, how many steps have changed it. It follows every decision, write and load.
  std::vector<uint64_t> update_counts;
  double last_grad_norm = 0;  // of the job's last step, when this member was admitted
  // It is set if the job's last step is the attempt that this trainer sealed last.
  std::optional<OwnStep> own_step;
  Tier tier = Tier::kCpu;
  uint32_t replicas = 1;
  std::vector<Shard> shards;
  // The slots of the job's rules. It may have gained some that this trainer did not ask for.
  std::vector<std::string> slots = {};
};

struct ChunkPlace {
  int64_t elements = 0;
  uint32_t shard = 0;  // its primary: an index into Admission::shards
  uint32_t gpu = 0;    // which of that one's `gpus`, counted from 1; 0 for none
};

// Where a push's values come from. The daemons add weight / scale * values.
struct Contribution {
  // Counted from the start of this member's attempt.
  uint32_t first_micro_batch = 0;
  uint32_t micro_batches = 1;
  double weight = 1;
  double scale = 1;
  // `first_micro_batch` counts through the whole step, and each chunk adds them in that order. A
  // micro-batch pushes a tensor once at most.
  bool in_order = false;
  // The values take the place of the sum. They must be whole chunks.
  bool replaces = false;

  bool operator==(const Contribution&) const = default;
};

// A member's place in the open attempt. Its micro-batches are those whose number % count is index.
// A team's seats are in a row, by rank.
struct Seat {
  uint32_t index = 0;
  uint32_t count = 1;
};

// What a member has done of a step whose micro-batches were dealt by seat. The attempt is void
// unless the members' shares have each exactly once.
struct Share {
  uint32_t total = 0;
  // The micro-batches' numbers, in ascending order, with their weights.
  std::vector<std::pair<uint32_t, double>> micro_batches;
};

// The gradient of an attempt that all members have sealed.
struct Norms {
  double total = 0;
  // The gradient is the sums divided by this, which is the weight of all members.
  double weight = 0;
  // The norm of each tensor that has a gradient. It is NaN if a value is.
  std::map<uint32_t, double> of_tensor;
  // This member's place among those that have sealed without a commit, and so can share work.
  Seat seat;
};

// What a member asks for when it takes its seal back. zerod.v1.Reopen has the rules.
struct Reopening {
  // sum = clamp(factor * sum, low, high), where the bounds include 0.
  struct Edit {
    std::vector<uint32_t> tensors;
    float factor = 1;
    float low = -std::numeric_limits<float>::infinity();
    float high = std::numeric_limits<float>::infinity();
  };

  bool continues = false;  // The member will add more micro-batches.
  bool restarts = false;   // Everything that was pushed is dropped.
  std::vector<uint32_t> cleared = {};
  std::vector<Edit> edits = {};
};

// Members must agree on all but `client_state` and `description`.
struct Commit {
  std::vector<Hyperparameters> groups;
  double max_norm = 0;  // 0 turns clipping off
  // Up to 1 MiB, for trainers that attach later. The lowest member's is kept.
  std::string client_state = {};
  // Unless empty, it replaces that of the JobSpec from this step on.
  std::string description = {};
  // Factors on the first tensors' gradients; the rest have 1. Clipping comes after them.
  std::vector<float> factors = {};
  // These tensors are not updated. The sums of those that are `kept` stay for the next step.
  std::vector<uint32_t> ignored = {};
  std::vector<uint32_t> kept = {};
  // Restate will follow the step. A periodic save waits for the one that `is_last`.
  bool restates = false;
};

struct Decision {
  Outcome outcome = Outcome::kVoid;
  uint64_t step = 0;
  double grad_norm = 0;  // of the weighted mean gradient, before clipping
  uint32_t trainers = 0;
  // Fetch these, and any buffer that this member pushed.
  std::vector<uint32_t> changed;
  // Skipped: the first tensor that was not finite. Void: why.
  std::string reason;
  // Not OK if a void attempt is the user's to mend. The trainer is still a member.
  absl::Status error;
  // A periodic save has failed since the last decision.
  std::string warning;
  // Chunks have changed their daemons or GPUs, and so the admission has changed.
  bool moved = false;
  // The next attempt begins with the sums that the commit has kept.
  bool keeps_sums = false;
};

// An Amend that a member would call after the step, if all would.
struct Proposal {
  uint64_t digest = 0;     // It stands for the Amend, and is not 0.
  bool is_shared = false;  // Write sets it if all members took part, and with the same digest.
};

struct WriteOptions {
  // The offered parameters differ from the job's only by rounding. If all offers say so, a member
  // that has sealed does not make the attempt void.
  bool is_negligible = false;
  // If it is given, Write also finds out whether all members make this proposal.
  Proposal* proposal = nullptr;
  // A tensor that is taken from this member also gets its entry here, if it has one.
  std::map<uint32_t, uint64_t> update_counts = {};
};

// What any thread may learn about a trainer, at any time.
struct TrainerState {
  bool has_pushed = false;     // to the open attempt, or it goes on from sums that were measured
  bool is_cut_off = false;     // The membership has ended.
  bool was_sent_away = false;  // It was ended for a daemon's orderly stop or drain.
  // Which teammate is gone, if any, and how. Attempts are then void until the whole team has
  // rejoined.
  std::string team_loss;
};

// A call touches a view on the device only after all that the caller had queued there, and is done
// with it when it returns.
//
// One thread at a time may use it; heartbeats run on a thread of their own. A forked child must
// not use it, and may destroy it.
//
// INVALID_ARGUMENT, OUT_OF_RANGE and a call in the wrong phase change nothing. After CANCELLED,
// repeat the call to go on; but a cancelled Push makes the attempt void. Any other error ends the
// membership, and every later call returns that error, until Rejoin.
class Trainer {
 public:
  // Creates the job if need be. Returns once `min_trainers` have come or, in a job that is being
  // trained, at its next decision. If the job has lost its state, this loads its last checkpoint.
  static absl::StatusOr<std::unique_ptr<Trainer>> Attach(TrainerOptions options,
                                                         const JobSpec& spec);
  // Leaves the job.
  ~Trainer();

  // Whether the membership has ended through a fault that Rejoin may mend.
  bool MayRejoin() const;
  // Ends the membership if need be, and makes it a new member once the job can go on. What it had
  // pushed is void, and the job may be at any step: see the admission. An error other than
  // CANCELLED is final.
  absl::Status Rejoin();

  // For gradients that cannot be computed again: call it before an attempt's first Push. A daemon
  // that is asked to stop then waits for the decision. It also brings the seat's count up to date.
  absl::Status Hold();
  // Like Rejoin, but only into the step at which it was, so its weights and gradients still count.
  // That works if it was sent away before it had pushed or sealed, or was dropped with its team. It
  // waits for no teammate. If it returns false, Rejoin is the way back. Fetches that were started
  // must be started again.
  absl::StatusOr<bool> Resume();

  const Admission& admission() const;
  Seat seat() const;
  // Returns where a tensor's chunks are, in their order.
  absl::StatusOr<std::vector<ChunkPlace>> Chunks(uint32_t tensor) const;
  // Why CUDA IPC, NCCL or pinned memory is not used where it might have been. Each reason is given
  // once. NCCL connects when it is first needed, so ask again after a step. Only while nothing is
  // under way.
  std::vector<std::string> TakeFallbacks();

  TrainerState state() const;
  bool HasPushed() const { return state().has_pushed; }
  bool IsCutOff() const { return state().is_cut_off; }
  // For zerod's own Python module. The class is not installed.
  client::Step& step();

  // Adds gradients, or offers buffers' values, to the open attempt. The values are copied before it
  // returns. It blocks while the daemons are behind; small pushes are batched until Flush.
  absl::Status Push(std::span<const ConstView> views, const Contribution& contribution = {});
  absl::Status Flush();
  // Pushes on a thread of its own, once the device has computed the values. Their memory must stay
  // until AwaitPushes has seen it end. Flush then queues behind it, and does not wait.
  absl::Status StartPush(std::span<const ConstView> views, const Contribution& contribution = {});
  // Waits until at most so many of those calls, Flush included, are unfinished. Returns how many.
  absl::StatusOr<size_t> AwaitPushes(size_t most_unfinished = 0);

  // Says that this micro-batch pushes nothing more, so later ones need not wait for it.
  absl::Status EndMicroBatch(uint32_t number);

  // Adds to the time that the status shows as spent waiting for the team, from the next Seal on.
  void NoteWait(double seconds);

  // Replaces the job's `gpu_allowance_bytes` from the next decision or Amend on, at which chunks
  // may move. On the GPU with that `uuid`, the least of its trainers' holds; elsewhere, the least
  // of all.
  void SetGpuAllowance(uint64_t bytes, const std::string& uuid = {});

  // The attempt will be void, for all members. It goes with the next Seal or SendCommit.
  void Abandon(const std::string& reason);

  // Ends this member's pushes. `weight` is the sum of its micro-batches' weights. Without a commit,
  // AwaitNorm and SendCommit must follow.
  absl::Status Seal(double weight, const std::optional<Commit>& commit,
                    const std::optional<Share>& share = std::nullopt);
  // Returns the gradient's norm, and fills in any `norms`. It returns nothing if the attempt is
  // void. Then go straight to AwaitDecision.
  absl::StatusOr<std::optional<double>> AwaitNorm(Norms* norms = nullptr);
  absl::Status SendCommit(const Commit& commit);
  // In place of SendCommit: waits for the other members, and takes the seal back. Returns false if
  // the attempt is void; then go straight to AwaitDecision.
  absl::StatusOr<bool> Reopen(const Reopening& reopening);
  absl::StatusOr<Decision> AwaitDecision();
  // Replaces the `client_state` of the last step's commit, which must have announced that. It has
  // no effect after the next commit. It does not wait.
  absl::Status Restate(const std::string& client_state, bool is_last);

  // Reads the weights, or else `slot`: "master" or one of the rule's, in float32. All values are
  // from one step. Between Seal and the decision, it is allowed only right after AwaitNorm. The
  // slot "gradient" then has the sum.
  absl::Status Fetch(std::span<const View> views, const std::string& slot = "");

  // Fetches weights on a thread of its own, in the order asked, while the caller computes and
  // pushes. Their memory must stay until the ticket is awaited or dropped. Seal, Write, Load,
  // Amend, Leave and the end of the membership drop all. Edited knows of it only if it is to
  // `remember` them.
  absl::StatusOr<uint64_t> StartFetch(std::span<const View> views, bool remember = false);
  absl::Status AwaitFetch(uint64_t ticket);
  // Stops a fetch, whose memory may have been written in part. An unknown ticket is ignored.
  void DropFetch(uint64_t ticket);

  // For Edited: these are the job's weights, though they came another way than by Fetch. It does
  // not wait for fetches that were started, none of which may be of the same chunks.
  absl::Status Remember(std::span<const ConstView> views);
  // Which of these tensors no longer hold the weights that Fetch last gave. A box is compared with
  // what Remember was given for it; a tensor can have one such, in place of its whole.
  absl::StatusOr<std::vector<uint32_t>> Edited(std::span<const ConstView> views) const;

  // Offers new values, and waits until every member has offered or sealed. Each tensor is taken
  // from the lowest member that offered it, whose `produce` must then Put it. A member that sealed
  // instead makes the attempt void. Returns all that anyone wrote, for this member to Fetch.
  // `produce` may be asked again for a tensor if it, or a wait, was CANCELLED.
  absl::StatusOr<std::vector<uint32_t>> Write(std::span<const uint32_t> tensors,
                                              const std::function<absl::Status(uint32_t)>& produce,
                                              const WriteOptions& options = {});
  // Writing "master" sets the weights too. Writing 16-bit weights keeps the master's precision
  // wherever their value is unchanged. A tensor's update count, which Adam's bias correction and
  // SGD's first momentum depend on, stays as it is.
  absl::Status Put(const ConstView& view, const std::string& slot = "");

  // Changes the job's tensors and groups; zerod.v1.Amend has the rules. Every member calls it
  // alike, before it pushes. A refusal changes nothing and keeps the membership, which CANCELLED
  // ends. Then Write `admission().unwritten`, and Fetch all weights that Edited is to judge.
  absl::Status Amend(const JobSpec& spec, std::span<const int32_t> sources);

  // Saves the last decided step, and returns once that is pinned. One member or all may call it:
  // those that name the same tag share one save. No error of it ends the membership.
  absl::StatusOr<std::unique_ptr<Save>> StartSave(const SaveOptions& options);
  // Ends when the job has no save under way, with the outcome of its last periodic one.
  absl::StatusOr<std::unique_ptr<Save>> WatchSaves();
  // Waits for the other members as Write does; the lowest one that asks reads the files. A load
  // drops what was pushed. Fetch the result's tensors.
  absl::StatusOr<Loaded> Load(const LoadOptions& options);

  // Returns whether the job ended too. Leaving after a Push makes the attempt void. Between
  // steps, a `client_state` replaces the committed one.
  absl::StatusOr<bool> Leave(const std::string& client_state = "");

 private:
  class Impl;
  explicit Trainer(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace zerod
