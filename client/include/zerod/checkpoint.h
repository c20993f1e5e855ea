// Saving a job as a checkpoint, DIRECTORY/TAG, and loading one.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "zerod/job.h"
#include "zerod/snapshot.h"

namespace zerod {

// Written by the daemons, so `directory` must be under a --checkpoint-root of each.
struct PeriodicSave {
  std::string directory;
  uint64_t every_steps = 0;
  uint32_t keep = 0;  // 0 keeps all
};

// A tensor as a member has it, which may differ from the job's.
struct SavedTensor {
  // With a source, only the names count. Without one, it must not be trainable.
  TensorSpec spec;
  // The job's tensor whose values, optimizer state and update count it has, or -1.
  int32_t source = -1;
  // The member gives its values. That is needed if it has no source.
  bool is_edited = false;
};

struct SaveOptions {
  std::string directory;
  std::string tag = {};  // empty is global_stepN
  // Point DIRECTORY/latest at it.
  bool latest = true;
  // Without it, a tag that is taken gives ALREADY_EXISTS.
  bool replace = true;
  bool without_frozen = false;
  // From members only. The first, unless empty, stands in for the committed state. The second may
  // have up to 8 MiB, and goes only to whoever loads the checkpoint.
  std::string client_state = {};
  std::string user_state = {};
  // From members only. Unless empty, it stands in for that of the JobSpec.
  std::string description = {};
  // From members only. By tensor, the bytes of whole buffers, up to 16 MiB in all. The checkpoint
  // has them in place of the job's, which stay as they are.
  std::map<uint32_t, std::string> buffers = {};
  // From members only. Unless it is empty, the checkpoint has these tensors in place of the job's,
  // which stay as they are. This process then writes the edited ones and the manifest, so it needs
  // the right to, even where the daemons write the rest. See Save::WantedEdits.
  std::vector<SavedTensor> tensors = {};
};

// How far a long operation is.
struct Headway {
  std::string path;
  uint64_t done_bytes = 0;
  uint64_t total_bytes = 0;
};

// A save under way. Daemons write it if the directory is under a --checkpoint-root of each, and
// otherwise a thread of this process does. Thread-safe. A forked child may only destroy it.
class Save {
 public:
  // Starts a save without joining the job. Returns once the step is pinned.
  static absl::StatusOr<std::unique_ptr<Save>> Start(const ReaderOptions& reader,
                                                     const SaveOptions& options);
  // Gives up a save that this process is still writing. Daemons go on with theirs.
  ~Save();

  // Returns the indexes of the edited SaveOptions::tensors, or none if a lower member's are saved.
  // Give PutEdit the values of each in this order, before the member steps. A trainable tensor's
  // are its master's. Only the thread that started the save may call these two.
  std::vector<uint32_t> WantedEdits() const;
  // After an error the save is given up. `interrupted` is as in TrainerOptions.
  absl::Status PutEdit(std::span<const std::byte> values,
                       const std::function<bool()>& interrupted = nullptr);

  // Returns the checkpoint's path once it is durable, or nothing if the time ran out. A save that
  // gets no further ends with an error by itself.
  absl::StatusOr<std::optional<std::string>> Wait(double timeout_s);
  Headway headway() const;

 private:
  friend class Trainer;
  class Impl;
  explicit Save(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

// A checkpoint in another format, which the caller reads. Only the member that loads is asked. An
// error fails the load and leaves the job as it was; after CANCELLED the load may be repeated.
class ForeignCheckpoint {
 public:
  struct Contents {
    std::string path;
    // Trainable tensors have a float32 master and the rule's slots.
    JobSpec spec;
    // These two are by tensor. A frozen one may be without values.
    std::vector<uint64_t> update_counts;
    std::vector<bool> has_values;
    Progress progress;
    std::string user_state;
    std::vector<std::string> warnings;
  };

  virtual ~ForeignCheckpoint() = default;

  virtual absl::StatusOr<Contents> Open() = 0;
  // All of "master" or of a slot. The values must stay until the next call.
  virtual absl::StatusOr<std::span<const std::byte>> Read(uint32_t tensor,
                                                          const std::string& slot) = 0;
};

struct LoadOptions {
  std::string directory;
  // If empty, the one that DIRECTORY/latest names or, should that be of no use, the newest that is.
  std::string tag = {};
  // Refuse a checkpoint that lacks tensors of the job, or has others.
  bool strict = true;
  // Load the rule's slots and the update counts too.
  bool optimizer_state = true;
  bool progress = true;
  // What else members must agree on, as text. They must also agree on all above but the directory.
  std::string settings = {};
  // It is called often. Every byte is checked before the first is loaded.
  std::function<void(bool checking, const Headway&)> on_headway = nullptr;
  // It is loaded in place of the directory's. Nothing of it is checked beforehand, and no rollback
  // goes to it.
  ForeignCheckpoint* foreign = nullptr;
};

struct Loaded {
  // Empty if the directory has no checkpoint, or with an error. The job is then as it was.
  std::string path;
  // After this error the trainer is still a member.
  absl::Status error;
  std::vector<uint32_t> tensors;
  Progress progress;
  std::string user_state;
  // What the user should know, such as checkpoints that were passed over.
  std::vector<std::string> warnings;
  // With an error: the job's rule needs these slots besides, which Amend can add.
  std::vector<std::string> lacking_slots = {};
  // With an error: the checkpoint would fit if the job's tensors of these names, which it does not
  // train, had these shapes.
  std::map<std::string, std::vector<int64_t>> other_shapes = {};
};

}  // namespace zerod
