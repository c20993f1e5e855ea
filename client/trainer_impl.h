// What a Trainer knows, and the waits that its calls share.
#pragma once

#include <unistd.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "client/data_path.h"
#include "client/prefetcher.h"
#include "client/reading.h"
#include "client/session.h"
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

  const Layout& layout() const { return job->layout; }

  absl::Status Usable() const;
  absl::Status Expect(Turn expected, const char* call) const;
  absl::Status ExpectWeights(const char* call) const;
  // Also for the prefetcher's thread.
  absl::Status CheckWait() const;
  // Ends the membership. The lanes stay, since a call on them may be on the stack.
  absl::Status End(const absl::Status& why);
  absl::Status OutOfTurn();
  // Takes the outcome of a call on the lanes.
  absl::Status OnLanes(const absl::Status& status);
  // Leaves no frame in flight, so that the stamp may change.
  absl::Status Quiesce();

  // The coordinator's next word, whose stamp holds from then on.
  absl::StatusOr<v1::CoordinatorMessage> Await();
  void Send(v1::TrainerMessage message);
  v1::Request Header() const;
  ReaderOptions AsReader() const;

  // Takes part in a write round, from wherever an earlier call was cancelled. `write` is to Put
  // what is in `grant`.
  absl::StatusOr<v1::Written> WriteRound(const TensorSet& offer,
                                         const std::optional<std::string>& load_settings,
                                         const std::function<absl::Status(v1::EndWrite&)>& write);

  TrainerOptions options;
  const pid_t pid = getpid();
  Address coordinator;
  std::shared_ptr<client::JobMap> job = std::make_shared<client::JobMap>();
  Admission admission;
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
  std::optional<TensorSet> grant;
  size_t produced = 0;  // of the grant's tensors
  std::string last_put_slot;

  // Last, since its thread uses the rest.
  client::Prefetcher prefetcher;

 private:
  absl::Status OpenLanes(const v1::Admitted& admitted);
  // Sends Attach, and again for as long as another launch's leases are running out.
  absl::StatusOr<v1::CoordinatorMessage> Knock(const v1::TrainerMessage& attach);
  absl::StatusOr<v1::Written> TakeGrants(const std::function<absl::Status(v1::EndWrite&)>& write);
};

}  // namespace zerod
