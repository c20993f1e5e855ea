#include "zerod/trainer.h"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "absl/time/clock.h"
#include "client/convert.h"
#include "client/data_path.h"
#include "client/session.h"
#include "common/access.h"
#include "common/messages.h"
#include "common/rpc/unary.h"
#include "common/tensor_set.h"
#include "common/text.h"

namespace zerod {
namespace {

// For a daemon that is just starting.
constexpr absl::Duration kConnectPatience = absl::Seconds(3);
constexpr absl::Duration kLongWait = absl::Seconds(30);
constexpr absl::Duration kLeaveTimeout = absl::Seconds(2);
// When a lane breaks, the coordinator soon tells the cause.
constexpr absl::Duration kCausePatience = absl::Milliseconds(500);

enum class Turn {
  kComputing,
  kWriting,
  kWriteCancelled,
  kAwaitingNorm,
  kCommitting,
  kAwaitingDecision
};

}  // namespace

// What a Trainer knows, and the waits that its calls share.
class Trainer::Impl {
 public:
  absl::Status Attach(const JobSpec& spec) {
    v1::TrainerMessage message;
    *message.mutable_attach() = client::MakeAttach(options, spec);
    ZEROD_RETURN_IF_ERROR(CheckAttach(message.attach()));
    ZEROD_ASSIGN_OR_RETURN(layout, Layout::Create(message.attach().spec()));
    ZEROD_ASSIGN_OR_RETURN(const Address coordinator,
                           rpc::LocateCoordinator(options.address, kConnectPatience,
                                                  [this] { return CheckInterrupt(); }));
    ZEROD_ASSIGN_OR_RETURN(v1::CoordinatorMessage answer, Knock(coordinator, message));
    if (!answer.has_admitted()) return OutOfTurn();
    admission = client::FromProto(answer.admitted());
    has_weights = !admission.needs_weights;

    v1::Placement& placement = *answer.mutable_admitted()->mutable_placement();
    for (v1::Endpoint& daemon : *placement.mutable_daemons()) {
      if (daemon.is_coordinator()) daemon.set_address(coordinator.ToString());
    }
    const Deadline deadline(absl::Seconds(options.step_timeout_s), [this] { return CheckWait(); });
    auto opened = client::DataPath::Open(layout, placement, options.transport, Header(), deadline);
    ZEROD_RETURN_IF_ERROR(OnLanes(opened.status()));
    data = *std::move(opened);
    message.Clear();
    for (int i = 0; i < placement.daemons_size(); ++i) {
      admission.shards.push_back(
          {placement.daemons(i).address(), data->transport(i), data->ShardBytes(i)});
      message.mutable_connected()->add_transports(data->transport(i) == Transport::kShm ? "shm"
                                                                                        : "grpc");
    }
    session->Send(message);
    return absl::OkStatus();
  }

  absl::Status Usable() const {
    if (getpid() == pid) return failure;
    return Refused("a forked child cannot use its parent's trainer");
  }

  absl::Status Expect(Turn expected, const char* call) const {
    ZEROD_RETURN_IF_ERROR(Usable());
    constexpr std::array kWhen{
        "before Seal",      "during Write",      "before the cancelled Write is repeated",
        "before AwaitNorm", "before SendCommit", "before AwaitDecision"};
    if (turn == expected) return absl::OkStatus();
    return Refused(call, " cannot be called ", kWhen.at(static_cast<size_t>(turn)));
  }

  absl::Status ExpectWeights(const char* call) const {
    ZEROD_RETURN_IF_ERROR(Expect(Turn::kComputing, call));
    if (has_weights) return absl::OkStatus();
    return Refused(call, " cannot be called before a new job's first Write");
  }

  // Ends the membership. The lanes stay, since a call on them may be on the stack.
  absl::Status End(const absl::Status& why) {
    failure.Update(why);
    session.reset();
    return why;
  }

  absl::Status OutOfTurn() { return End(Unavailable("the coordinator answered out of turn")); }

  absl::Status OnLanes(const absl::Status& status) {
    if (status.ok() || absl::IsCancelled(status)) return status;
    const bool may_know =
        absl::IsUnavailable(status) || absl::IsAborted(status) || absl::IsNotFound(status);
    const absl::Status cause = session->Health(may_know ? kCausePatience : absl::ZeroDuration());
    return End(cause.ok() ? status : cause);
  }

  // The coordinator's next word, whose stamp holds from then on.
  absl::StatusOr<v1::CoordinatorMessage> Await() {
    if (unread) return *std::exchange(unread, std::nullopt);
    // The coordinator times each phase, and names the culprit. This only backs it up.
    const absl::Duration backstop = 5 * absl::Seconds(options.step_timeout_s) + kLongWait;
    absl::Duration waited;
    Deadline deadline(backstop, [&] {
      if ((waited += Deadline::kSlice) % kLongWait == absl::ZeroDuration() &&
          options.on_long_wait) {
        options.on_long_wait(session->waiting_for());
      }
      return CheckWait();
    });
    absl::StatusOr<v1::CoordinatorMessage> message = session->Await(deadline);
    if (message.ok()) stamp = message->stamp();
    if (message.ok() || absl::IsCancelled(message.status())) return message;
    return End(message.status());
  }

  void Send(v1::TrainerMessage message) {
    *message.mutable_stamp() = stamp;
    session->Send(message);
  }

  v1::Request Header() const {
    v1::Request header;
    *header.mutable_stamp() = stamp;
    header.set_member_id(admission.member_id);
    return header;
  }

  absl::Status CheckSlotViews(std::span<const ConstView> views, const std::string& slot) const {
    ZEROD_ASSIGN_OR_RETURN(const ArrayId array, FindArray(layout, slot));
    for (const ConstView& view : views) {
      ZEROD_ASSIGN_OR_RETURN(const TensorLayout* tensor, client::CheckView(layout, view));
      ZEROD_RETURN_IF_ERROR(CheckAccess(*tensor, array, view.dtype));
    }
    return absl::OkStatus();
  }

  // Picks up wherever an earlier call was cancelled.
  absl::StatusOr<std::vector<uint32_t>> TakeGrants(
      const std::function<absl::Status(uint32_t)>& produce) {
    while (true) {
      if (!grant) {
        ZEROD_ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, Await());
        if (answer.has_written()) return TensorSet(answer.written().tensors()).Ids();
        if (!answer.has_write_grant()) return OutOfTurn();
        grant = TensorSet(answer.write_grant().tensors());
        produced = 0;
      }
      for (const std::vector<uint32_t> ids = grant->Ids(); produced < ids.size(); ++produced) {
        ZEROD_RETURN_IF_ERROR(produce(ids[produced]));
        ZEROD_RETURN_IF_ERROR(failure);
      }
      ZEROD_RETURN_IF_ERROR(OnLanes(data->Drain()));
      grant.reset();
      v1::TrainerMessage message;
      message.mutable_end_write();
      Send(std::move(message));
    }
  }

  absl::Status Offer(std::span<const uint32_t> tensors) {
    ZEROD_RETURN_IF_ERROR(Expect(Turn::kComputing, "Write"));
    TensorSet offer;
    for (uint32_t tensor : tensors) {
      ZEROD_RETURN_IF_ERROR(layout.Find(tensor).status());
      offer.Add(tensor);
    }
    if (!has_weights && offer.Ids().size() != layout.tensors().size()) {
      return Invalid("a new job's first Write must offer every tensor");
    }
    ZEROD_RETURN_IF_ERROR(OnLanes(data->Drain()));
    v1::TrainerMessage message;
    *message.mutable_begin_write()->mutable_tensors() = offer.ToProto();
    Send(std::move(message));
    return absl::OkStatus();
  }

  TrainerOptions options;
  const pid_t pid = getpid();
  Layout layout;
  Admission admission;
  std::unique_ptr<client::Session> session;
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

 private:
  // Sends Attach, and again for as long as another launch's leases are running out.
  absl::StatusOr<v1::CoordinatorMessage> Knock(const Address& coordinator,
                                               const v1::TrainerMessage& attach) {
    const absl::Time give_up = absl::Now() + absl::Seconds(options.step_timeout_s);
    while (true) {
      ZEROD_ASSIGN_OR_RETURN(session, client::Session::Open(coordinator, attach));
      absl::StatusOr<v1::CoordinatorMessage> answer = Await();
      if (!absl::IsAlreadyExists(answer.status()) || absl::Now() >= give_up) return answer;
      failure = absl::OkStatus();
      absl::SleepFor(absl::Seconds(kHeartbeatPeriodS));
      ZEROD_RETURN_IF_ERROR(CheckInterrupt());
    }
  }

  absl::Status CheckInterrupt() const {
    return options.interrupted && options.interrupted() ? absl::CancelledError("interrupted")
                                                        : absl::OkStatus();
  }

  absl::Status CheckWait() const {
    ZEROD_RETURN_IF_ERROR(CheckInterrupt());
    return session->Health();
  }
};

absl::StatusOr<std::unique_ptr<Trainer>> Trainer::Attach(TrainerOptions options,
                                                         const JobSpec& spec) {
  auto impl = std::make_unique<Impl>();
  impl->options = std::move(options);
  ZEROD_RETURN_IF_ERROR(impl->Attach(spec));
  return std::unique_ptr<Trainer>(new Trainer(std::move(impl)));
}

Trainer::Trainer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Trainer::~Trainer() {
  if (getpid() == impl_->pid) {
    Leave().IgnoreError();
  } else {
    // Its threads did not survive the fork, and its sockets are the parent's.
    [[maybe_unused]] const Impl* const leaked = impl_.release();
  }
}

const Admission& Trainer::admission() const { return impl_->admission; }

absl::Status Trainer::Push(std::span<const ConstView> views, const Contribution& contribution) {
  Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.ExpectWeights("Push"));
  ZEROD_RETURN_IF_ERROR(PushFactor(contribution.weight, contribution.scale).status());
  for (const ConstView& view : views) {
    ZEROD_ASSIGN_OR_RETURN(const TensorLayout* tensor, client::CheckView(self.layout, view));
    ZEROD_RETURN_IF_ERROR(CheckPush(*tensor, view.dtype, view.box.has_value()));
  }
  if (self.last_push != contribution) ZEROD_RETURN_IF_ERROR(Flush());
  self.last_push = contribution;
  v1::Request header = self.Header();
  v1::Push& push = *header.mutable_push();
  push.set_first_micro_batch(contribution.first_micro_batch);
  push.set_micro_batches(contribution.micro_batches);
  push.set_weight(contribution.weight);
  push.set_scale(contribution.scale);
  absl::Status status = self.OnLanes(self.data->Send(header, views));
  if (absl::IsCancelled(status)) Abandon("a push was interrupted");
  return status;
}

absl::Status Trainer::Flush() {
  ZEROD_RETURN_IF_ERROR(impl_->Usable());
  return impl_->OnLanes(impl_->data->Flush());
}

void Trainer::Abandon(const std::string& reason) {
  if (!impl_->abandon.empty()) return;
  impl_->abandon = CheckName("", reason).ok() ? reason : "no reason was given that can be shown";
}

absl::Status Trainer::Seal(double weight, const std::optional<Commit>& commit) {
  Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.ExpectWeights("Seal"));
  ZEROD_RETURN_IF_ERROR(CheckSealedWeight(weight));
  v1::TrainerMessage message;
  v1::Seal& seal = *message.mutable_seal();
  seal.set_weight(weight);
  seal.set_abandon(self.abandon);
  if (commit) {
    *seal.mutable_commit() = client::ToProto(*commit);
    ZEROD_RETURN_IF_ERROR(CheckCommit(self.layout, seal.commit()));
  }
  ZEROD_RETURN_IF_ERROR(self.OnLanes(self.data->Drain()));
  self.Send(std::move(message));
  self.abandon.clear();
  self.turn = commit ? Turn::kAwaitingDecision : Turn::kAwaitingNorm;
  return absl::OkStatus();
}

absl::StatusOr<std::optional<double>> Trainer::AwaitNorm() {
  Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.Expect(Turn::kAwaitingNorm, "AwaitNorm"));
  ZEROD_ASSIGN_OR_RETURN(v1::CoordinatorMessage answer, self.Await());
  if (answer.has_norm()) {
    self.turn = Turn::kCommitting;
    return answer.norm().grad_norm();
  }
  self.unread = std::move(answer);
  self.turn = Turn::kAwaitingDecision;
  return std::nullopt;
}

absl::Status Trainer::SendCommit(const Commit& commit) {
  Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.Expect(Turn::kCommitting, "SendCommit"));
  v1::TrainerMessage message;
  *message.mutable_commit() = client::ToProto(commit);
  ZEROD_RETURN_IF_ERROR(CheckCommit(self.layout, message.commit()));
  self.Send(std::move(message));
  self.turn = Turn::kAwaitingDecision;
  return absl::OkStatus();
}

absl::StatusOr<Decision> Trainer::AwaitDecision() {
  Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.Expect(Turn::kAwaitingDecision, "AwaitDecision"));
  ZEROD_ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, self.Await());
  if (!answer.has_decision()) return self.OutOfTurn();
  self.turn = Turn::kComputing;
  self.last_push.reset();
  return client::FromProto(answer.decision());
}

absl::Status Trainer::Fetch(std::span<const View> views, const std::string& slot) {
  Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.ExpectWeights("Fetch"));
  std::vector<ConstView> targets;
  targets.reserve(views.size());
  for (const View& view : views) targets.push_back({view.tensor, view.dtype, view.bytes, view.box});
  ZEROD_RETURN_IF_ERROR(self.CheckSlotViews(targets, slot));
  v1::Request header = self.Header();
  header.mutable_fetch()->set_slot(slot);
  return self.OnLanes(self.data->Fetch(header, targets));
}

absl::StatusOr<std::vector<uint32_t>> Trainer::Edited(std::span<const ConstView> views) const {
  const Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.Usable());
  ZEROD_RETURN_IF_ERROR(self.CheckSlotViews(views, ""));
  std::vector<uint32_t> edited;
  for (const ConstView& view : views) {
    if (view.box) return Invalid("Edited takes whole tensors");
    bool same = true;
    client::ForEachPart(self.layout, view, [&](const client::Part& part) {
      same = same && self.data->fingerprints().Matches(part);
    });
    if (!same) edited.push_back(view.tensor);
  }
  return edited;
}

absl::StatusOr<std::vector<uint32_t>> Trainer::Write(
    std::span<const uint32_t> tensors, const std::function<absl::Status(uint32_t)>& produce) {
  Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.turn == Turn::kWriteCancelled ? self.Usable() : self.Offer(tensors));
  self.turn = Turn::kWriting;
  absl::StatusOr<std::vector<uint32_t>> written = self.TakeGrants(produce);
  self.turn = Turn::kWriteCancelled;
  if (absl::IsCancelled(written.status())) return written;
  if (!written.ok()) return self.End(written.status());
  self.turn = Turn::kComputing;
  self.has_weights = true;
  return written;
}

absl::Status Trainer::Put(const ConstView& view, const std::string& slot) {
  Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.Usable());
  if (self.turn != Turn::kWriting || !self.grant || !self.grant->Has(view.tensor)) {
    return Refused("Put is only for the tensors that Write asks for");
  }
  ZEROD_RETURN_IF_ERROR(self.CheckSlotViews({&view, 1}, slot));
  if (std::exchange(self.last_put_slot, slot) != slot) ZEROD_RETURN_IF_ERROR(Flush());
  v1::Request header = self.Header();
  header.mutable_write()->set_slot(slot);
  return self.OnLanes(self.data->Send(header, {&view, 1}));
}

absl::StatusOr<bool> Trainer::Leave(const std::string& client_state) {
  Impl& self = *impl_;
  if (getpid() != self.pid || self.turn == Turn::kWriting) {
    ZEROD_RETURN_IF_ERROR(self.Expect(Turn::kComputing, "Leave"));
  }
  ZEROD_RETURN_IF_ERROR(CheckClientState(client_state));
  self.data.reset();
  ZEROD_RETURN_IF_ERROR(self.failure);
  v1::TrainerMessage message;
  message.mutable_leave()->set_pushed(self.last_push.has_value());
  message.mutable_leave()->set_client_state(client_state);
  self.Send(std::move(message));
  Deadline deadline(kLeaveTimeout);
  absl::StatusOr<v1::CoordinatorMessage> answer;
  do {
    answer = self.session->Await(deadline);
  } while (answer.ok() && !answer->has_left());
  self.End(Refused("the trainer has left its job")).IgnoreError();
  if (!answer.ok()) return answer.status();
  return answer->left().job_ended();
}

}  // namespace zerod
