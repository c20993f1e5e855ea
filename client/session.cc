#include "client/session.h"

#include <algorithm>
#include <utility>

#include "common/access.h"
#include "common/gpu/await.h"
#include "common/rules.h"

namespace zerod::client {

Session::Session(const TrainerOptions& options, Notices& notices, Context& context)
    : options_(options),
      notices_(notices),
      context_(context),
      transfers_(options, [this] { return CheckTransfer(); }) {}

absl::StatusOr<v1::CoordinatorMessage> Session::Attach(const v1::TrainerMessage& attach) {
  notices_.is_cut_off = false;
  const StreamHooks hooks{[this](const v1::HeartbeatReply& reply) { notices_.Hear(reply); },
                          &notices_.is_cut_off};
  ZEROD_ASSIGN_OR_RETURN(
      stream_, TrainStream::OpenWithElected(
                   context_.coordinator, options_.address, options_.credentials, attach,
                   step_timeout(), [this] { return CheckInterrupt(options_.interrupted); }, hooks));
  return Await();
}

absl::Status Session::OpenLanes(const v1::Admitted& admitted) {
  member_id_ = admitted.member_id();
  context_.job->SetPlacement(admitted.placement(), context_.coordinator);
  const RouteOptions routes{
      options_.transport,
      options_.device,
      options_.cuda_ipc,
      [this] { return is_ending_ ? Unavailable("the trainer is leaving") : stream_->Health(); },
      std::max(admitted.trainers(), options_.min_trainers),
      options_.credentials};
  // The coordinator times a micro-batch's wait for the earlier ones, and names the culprit.
  const Deadline deadline(step_timeout() + absl::Seconds(options_.deterministic ? 30 : 0),
                          [this] { return CheckTransfer(); });
  ZEROD_ASSIGN_OR_RETURN(
      lanes_, Latch(DataPath::Open(layout(), job().placement, routes, Header(), deadline)));
  if (!context_.fingerprints.empty()) {
    lanes_->fingerprints().hashes() = std::exchange(context_.fingerprints, {});
  }
  return absl::OkStatus();
}

absl::Status Session::CloseLanes(absl::Duration patience) {
  if (lanes_) context_.fingerprints = std::move(lanes_->fingerprints().hashes());
  return transfers_.Release(std::move(lanes_), patience);
}

absl::StatusOr<bool> Session::Leave(const v1::TrainerMessage& leave) {
  is_ending_ = true;
  transfers_.DropAll();
  // The job is to have the state, even from a trainer whose GPU hangs.
  if (lanes_) CloseLanes(std::min(step_timeout(), gpu::kWorkTimeout)).IgnoreError();
  ZEROD_RETURN_IF_ERROR(failure_);
  Send(leave);
  Deadline deadline(absl::Seconds(2));
  absl::StatusOr<v1::CoordinatorMessage> answer;
  do {
    answer = stream_->Await(deadline);
  } while (answer.ok() && !answer->has_left());
  End(Refused("the trainer has left its job")).IgnoreError();
  if (!answer.ok()) return answer.status();
  return answer->left().job_ended();
}

absl::Status Session::status() const {
  if (getpid() == pid_) return failure_;
  return Refused("a forked child cannot use its parent's trainer");
}

absl::Status Session::End(const absl::Status& why) {
  failure_.Update(why);
  is_ending_ = true;
  transfers_.DropAll();
  stream_.reset();
  notices_.is_cut_off = true;
  return why;
}

absl::Status Session::Supersede(const absl::Status& why) { return failure_ = End(why); }

void Session::GiveUp() {
  absl::Status why = stream_->Health(absl::Milliseconds(250));
  why.Update(Unavailable("it gave up its membership"));
  End(why).IgnoreError();
}

absl::Status Session::OutOfOrder() {
  return End(Unavailable("the coordinator answered out of order"));
}

absl::Status Session::Latch(const absl::Status& outcome) {
  if (outcome.ok()) return outcome;
  transfers_.NoteOutcome(outcome);
  return absl::IsCancelled(outcome) ? outcome : End(stream_->CauseOf(outcome));
}

absl::Status Session::CheckWait() const {
  if (const Background* const background = Background::OfThisThread(); !background) {
    ZEROD_RETURN_IF_ERROR(CheckInterrupt(options_.interrupted));
  } else if (background->dropping()) {
    return absl::CancelledError("the transfer was dropped");
  }
  return stream_->Health();
}

absl::Status Session::CheckTransfer() const {
  ZEROD_RETURN_IF_ERROR(CheckWait());
  if (options_.deterministic) stream_->NoteAwaitingTurn();
  return absl::OkStatus();
}

void Session::Send(v1::TrainerMessage message) {
  *message.mutable_stamp() = context_.stamp;
  if (message.has_seal()) context_.last_seal = context_.stamp;
  stream_->Send(message);
}

absl::StatusOr<v1::CoordinatorMessage> Session::Await(bool wants_held) {
  constexpr absl::Duration kLongWait = absl::Seconds(30);
  // The coordinator times each phase, and names the culprit. This only backs it up. A Hold waits
  // for nobody but the coordinator itself.
  const absl::Duration backstop = wants_held ? step_timeout() : 5 * step_timeout() + kLongWait;
  absl::Duration waited;
  Deadline deadline(backstop, [&] {
    if ((waited += Deadline::kSlice) % kLongWait == absl::ZeroDuration() && options_.on_long_wait) {
      options_.on_long_wait(stream_->heartbeat_reply().waiting_for());
    }
    return CheckInterrupt(options_.interrupted);
  });
  absl::StatusOr<v1::CoordinatorMessage> message = stream_->Await(deadline);
  // A Hold that was cancelled has left its answer.
  while (!wants_held && message.ok() && message->has_held()) message = stream_->Await(deadline);
  if (message.ok()) context_.stamp = message->stamp();
  if (message.ok() || absl::IsCancelled(message.status())) return message;
  if (wants_held && absl::IsDeadlineExceeded(message.status()) && !notices_.is_cut_off) {
    return End(Fail(absl::StatusCode::kDeadlineExceeded, "no answer from daemon ",
                    context_.coordinator.ToString(), " within ", absl::FormatDuration(backstop)));
  }
  return End(message.status());
}

absl::Status Session::CheckPush(std::span<const ConstView> views) const {
  for (const ConstView& view : views) {
    ZEROD_ASSIGN_OR_RETURN(const TensorLayout* tensor, CheckView(layout(), view));
    ZEROD_RETURN_IF_ERROR(zerod::CheckPush(*tensor, view.dtype, view.box.has_value()));
  }
  return CheckDevice(views);
}

absl::Status Session::Push(std::span<const ConstView> views, const v1::Push& push,
                           bool has_new_header, bool waits) {
  v1::Request header = Header();
  *header.mutable_push() = push;
  Transfers::Task task = [this, has_new_header, header = std::move(header),
                          views = std::vector(views.begin(), views.end())] {
    if (has_new_header) ZEROD_RETURN_IF_ERROR(lanes_->Flush());
    return lanes_->Send(header, views);
  };
  if (waits) return Latch(transfers_.Push(views, std::move(task)));
  return Latch(transfers_.StartPush(views, std::move(task)));
}

absl::Status Session::SendBare(v1::Request request) {
  request.MergeFrom(Header());
  return Latch(transfers_.AfterPushes([this, request] { return lanes_->SendBare(request); }));
}

absl::Status Session::SendForecast(const std::vector<Hyperparameters>& groups) {
  v1::Request request;
  for (const Hyperparameters& group : groups) {
    *request.mutable_forecast()->add_groups() = zerod::ToProto(group);
  }
  if (request.ByteSizeLong() > kFrameHeaderBytes / 2) return absl::OkStatus();
  return SendBare(std::move(request));
}

absl::Status Session::Put(const ConstView& view, const std::string& slot) {
  ZEROD_RETURN_IF_ERROR(CheckWritable(slot));
  ZEROD_RETURN_IF_ERROR(CheckViews({&view, 1}, slot));
  v1::Request header = Header();
  header.mutable_write()->set_slot(slot);
  return Latch(transfers_.Push({&view, 1}, [&] {
    if (last_put_slot_ != slot) ZEROD_RETURN_IF_ERROR(lanes_->Flush());
    last_put_slot_ = slot;
    return lanes_->Send(header, {&view, 1});
  }));
}

absl::Status Session::Flush() {
  return Latch(transfers_.AfterPushes([this] { return lanes_->Flush(); }));
}

absl::Status Session::Fetch(std::span<const ConstView> views, const std::string& slot) {
  ZEROD_RETURN_IF_ERROR(CheckViews(views, slot));
  v1::Request header = Header();
  header.mutable_fetch()->set_slot(slot);
  return Latch(transfers_.Fetch(views, [&] { return lanes_->Fetch(header, views); }));
}

absl::StatusOr<uint64_t> Session::StartFetch(const std::vector<ConstView>& views, bool remember) {
  ZEROD_RETURN_IF_ERROR(CheckViews(views, ""));
  v1::Request header = Header();
  header.mutable_fetch();
  return Latch(transfers_.StartFetch(
      views, [this, header, views, remember] { return lanes_->Fetch(header, views, remember); }));
}

absl::Status Session::AwaitFetch(uint64_t ticket) {
  const absl::Status status = transfers_.AwaitFetch(ticket);
  return absl::IsInvalidArgument(status) ? status : Latch(status);
}

absl::Status Session::Remember(std::span<const ConstView> views) {
  ZEROD_RETURN_IF_ERROR(CheckViews(views, ""));
  const std::vector<ChunkView> parts = ChunkViewsToHash(layout(), views);
  return Latch(transfers_.Hash(views, [&] { return lanes_->fingerprints().Record(parts); }));
}

absl::StatusOr<std::vector<uint32_t>> Session::Edited(std::span<const ConstView> views) {
  ZEROD_RETURN_IF_ERROR(CheckViews(views, ""));
  const std::vector<ChunkView> parts = ChunkViewsToHash(layout(), views);
  absl::StatusOr<std::vector<uint32_t>> edited;
  ZEROD_RETURN_IF_ERROR(Latch(transfers_.Fetch(
      views, [&] { return (edited = lanes_->fingerprints().Differing(parts)).status(); })));
  return edited;
}

absl::Status Session::Quiesce() {
  transfers_.DropFetches();
  ZEROD_RETURN_IF_ERROR(AwaitPushes(0).status());
  return Latch(lanes_->Drain());
}

v1::Request Session::Header() const {
  v1::Request header;
  *header.mutable_stamp() = context_.stamp;
  header.set_member_id(member_id_);
  return header;
}

absl::Status Session::CheckViews(std::span<const ConstView> views, const std::string& slot) const {
  ZEROD_RETURN_IF_ERROR(client::CheckViews(layout(), views, slot));
  return CheckDevice(views);
}

absl::Status Session::CheckDevice(std::span<const ConstView> views) const {
  if (options_.device || !AnyIsOnDevice(views)) return absl::OkStatus();
  return Invalid("a view is on a device, but the trainer was given none");
}

}  // namespace zerod::client
