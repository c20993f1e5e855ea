#include "client/trainer_impl.h"

#include <array>
#include <numeric>

#include "absl/time/clock.h"
#include "client/convert.h"
#include "common/access.h"
#include "common/gpu/await.h"
#include "common/messages.h"
#include "common/rpc/locate.h"

namespace zerod {
namespace {

constexpr absl::Duration kLongWait = absl::Seconds(30);

}  // namespace

absl::Status Trainer::Impl::Attach(const JobSpec& spec) {
  v1::TrainerMessage message;
  ZEROD_ASSIGN_OR_RETURN(*message.mutable_attach(), client::MakeAttach(options, spec));
  ZEROD_RETURN_IF_ERROR(CheckAttach(message.attach()));
  ZEROD_RETURN_IF_ERROR(job->SetSpec(message.attach().spec()));
  ZEROD_ASSIGN_OR_RETURN(
      coordinator,
      rpc::LocateCoordinator(
          options.address, client::kConnectPatience,
          [this] { return client::CheckInterrupt(options.interrupted); }, options.credentials));
  ZEROD_ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, Knock(message));
  return answer.has_admitted() ? OpenLanes(answer.admitted()) : OutOfTurn();
}

absl::Status Trainer::Impl::Amend(const v1::Amend& amend) {
  ZEROD_RETURN_IF_ERROR(CheckAmend(job->spec, amend).status());
  ZEROD_RETURN_IF_ERROR(Quiesce());
  v1::TrainerMessage message;
  *message.mutable_amend() = amend;
  *message.mutable_gpu_allowance() = gpu_allowance;
  Send(std::move(message));
  const absl::StatusOr<v1::CoordinatorMessage> answer = Await();
  if (!answer.ok()) {
    has_given_up = true;  // it cannot know which tensors the job has
    End(Unavailable("a change of the job's tensors was interrupted")).IgnoreError();
    return answer.status();
  }
  if (!answer->has_amended()) return OutOfTurn();
  ZEROD_RETURN_IF_ERROR(FromProto(answer->amended().error()));
  if (amend.spec().groups() != job->spec.groups()) options.group_settings.clear();
  absl::Status status = CloseLanes(step_timeout());
  old_fingerprints.clear();
  job = std::make_shared<client::JobMap>();
  status.Update(job->SetSpec(amend.spec()));
  const Seat dealt_by = seat;
  if (status.ok()) status = OpenLanes(answer->amended().admitted());
  seat = dealt_by;
  return OnNewLanes(status);
}

absl::Status Trainer::Impl::OpenLanes(const v1::Admitted& admitted) {
  if (admitted.shards_size() != admitted.placement().daemons_size()) return OutOfTurn();
  admission = client::FromProto(admitted);
  admission.job_id = stamp.job_id();
  if (admission.must_follow) options.group_settings.clear();
  if (const v1::LastStep& last = admitted.last_step();
      sealed.job_id() == stamp.job_id() && sealed.attempt() == last.attempt()) {
    admission.own_step = {last.grad_norm(), last.trainers()};
    has_stepped = true;
  }
  seat = {admitted.seat().index(), std::max(admitted.seat().count(), 1U)};
  cohort = admitted.cohort();
  restore_from = admitted.restore_from();
  lineage = admitted.lineage();
  is_durable = admitted.is_durable();
  takes_holds = admitted.takes_holds();
  has_weights = !admission.needs_weights;

  job->SetPlacement(admitted.placement(), coordinator);
  // The coordinator times a wait for a turn, and names the culprit.
  const absl::Duration margin = options.deterministic ? kLongWait : absl::ZeroDuration();
  const Deadline deadline(step_timeout() + margin, [this] { return CheckWait(); });
  const client::RouteOptions routes{
      options.transport,
      options.device,
      options.cuda_ipc,
      [this] { return is_ending ? Unavailable("the trainer is leaving") : session->Health(); },
      std::max(admission.trainers, options.min_trainers),
      options.credentials};
  auto opened = client::DataPath::Open(layout(), job->placement, routes, Header(), deadline);
  ZEROD_RETURN_IF_ERROR(OnLanes(opened.status()));
  data = *std::move(opened);
  if (!old_fingerprints.empty())
    data->fingerprints().hashes() = std::exchange(old_fingerprints, {});

  v1::TrainerMessage message;
  for (int i = 0; i < admitted.shards_size(); ++i) {
    const client::Route& route = data->route(i);
    const v1::Endpoint& daemon = job->placement.daemons(i);
    const v1::ShardSize& size = admitted.shards(i);
    Admission::Shard& shard = admission.shards.emplace_back(Admission::Shard{
        daemon.address(), route.transport(), size.memory_bytes(), size.disk_bytes(), daemon.host(),
        std::accumulate(size.gpu_bytes().begin(), size.gpu_bytes().end(), uint64_t{0})});
    for (const v1::Gpu& gpu : daemon.gpus()) shard.gpus.push_back(gpu.uuid());
    shard.uses_ipc = route.uses_ipc();
    shard.bytes_on_gpus.assign(size.gpu_bytes().begin(), size.gpu_bytes().end());
    shard.bytes_on_gpus.resize(shard.gpus.size());
    shard.overflow_bytes = size.overflow_bytes();
    constexpr std::array kNames{"", "shm", "grpc", "nccl"};
    message.mutable_connected()->add_transports(
        shard.uses_ipc ? "shm+ipc" : kNames.at(static_cast<size_t>(shard.transport)));
  }
  session->Send(message);
  return absl::OkStatus();
}

absl::StatusOr<v1::CoordinatorMessage> Trainer::Impl::Knock(const v1::TrainerMessage& attach) {
  const absl::Time give_up = absl::Now() + step_timeout();
  const auto hear = [this](const v1::HeartbeatReply& reply) {
    tidings.Hear(reply);
    if (reply.is_sent_away()) is_cut_off = true;
  };
  const client::SessionHooks hooks{hear, &is_cut_off};
  while (true) {
    session.reset();
    is_cut_off = false;
    ZEROD_ASSIGN_OR_RETURN(
        session, (client::OpenWithElected<v1::TrainerMessage, v1::CoordinatorMessage>(
                     coordinator, options.address, options.credentials, attach, step_timeout(),
                     [this] { return client::CheckInterrupt(options.interrupted); }, hooks)));
    absl::StatusOr<v1::CoordinatorMessage> answer = Await();
    if (!absl::IsAlreadyExists(answer.status()) || absl::Now() >= give_up) return answer;
    failure = absl::OkStatus();
    is_ending = is_cut_off = false;
    absl::SleepFor(absl::Seconds(kHeartbeatPeriodS));
    ZEROD_RETURN_IF_ERROR(client::CheckInterrupt(options.interrupted));
  }
}

absl::Status Trainer::Impl::Usable() const {
  if (getpid() == pid) return failure;
  return Refused("a forked child cannot use its parent's trainer");
}

absl::Status Trainer::Impl::Expect(Turn expected, const char* call) const {
  ZEROD_RETURN_IF_ERROR(Usable());
  constexpr std::array kWhen{"before Seal",
                             "during Write",
                             "before the cancelled Write is repeated",
                             "before the cancelled Load is repeated",
                             "before AwaitNorm",
                             "before SendCommit",
                             "before AwaitDecision"};
  if (turn == expected) return absl::OkStatus();
  return Refused(call, " cannot be called ", kWhen.at(static_cast<size_t>(turn)));
}

absl::Status Trainer::Impl::ExpectWeights(const char* call) const {
  ZEROD_RETURN_IF_ERROR(Expect(Turn::kComputing, call));
  if (has_weights) return absl::OkStatus();
  return Refused(call, " cannot be called before a new job's first Write");
}

absl::Status Trainer::Impl::CheckWait() const {
  if (const client::Background* const background = client::Background::OfThisThread();
      !background) {
    ZEROD_RETURN_IF_ERROR(client::CheckInterrupt(options.interrupted));
  } else if (background->dropping()) {
    return absl::CancelledError("the transfer was dropped");
  }
  if (options.deterministic) session->NoteAwaitingTurn();
  return session->Health();
}

absl::Status Trainer::Impl::End(const absl::Status& why) {
  failure.Update(why);
  DropTransfers();
  session.reset();
  is_cut_off = true;
  return why;
}

absl::Status Trainer::Impl::OutOfTurn() {
  return End(Unavailable("the coordinator answered out of turn"));
}

absl::Status Trainer::Impl::OnLanes(const absl::Status& status) {
  device_hangs |= client::IsHang(status);
  return status.ok() || absl::IsCancelled(status) ? status : End(session->CauseOf(status));
}

absl::Status Trainer::Impl::Quiesce() {
  fetcher.DropAll();
  ZEROD_RETURN_IF_ERROR(AwaitPushes(0).status());
  return OnLanes(data->Drain());
}

absl::StatusOr<size_t> Trainer::Impl::AwaitPushes(size_t most_unfinished) {
  const auto unfinished = pusher.AwaitAllBut(most_unfinished, [this] { return CheckWait(); });
  return unfinished.ok() ? unfinished : OnLanes(unfinished.status());
}

void Trainer::Impl::StartOnPusher(Task task) {
  pusher.Start([this, task = std::move(task)] {
    if (push_failure.ok()) push_failure = task();
    return push_failure;
  });
}

void Trainer::Impl::DropTransfers() {
  is_ending = true;
  fetcher.DropAll();
  pusher.DropAll();
}

absl::StatusOr<Trainer::Impl::Task> Trainer::Impl::WhenReady(std::span<const ConstView> views,
                                                             Task task) {
  if (!client::AnyIsOnDevice(views)) return task;
  if (!options.device) return Invalid("a view is on a device, but the trainer was given none");
  absl::StatusOr<Device::Event> ready = options.device->Mark();
  if (absl::IsCancelled(ready.status())) return ready.status();
  if (!ready.ok()) return End(client::DeviceFailed(ready.status()));
  return [this, ready = *std::move(ready), task = std::move(task)] {
    absl::Status checked;
    absl::Status status = gpu::Await(ready, step_timeout(), [&] { return checked = CheckWait(); });
    if (status.ok()) return task();
    if (!checked.ok()) return status;
    return absl::IsDeadlineExceeded(status) ? client::AsHang(status) : client::DeviceFailed(status);
  };
}

absl::Status Trainer::Impl::Transfer(client::Background& background,
                                     std::span<const ConstView> views, Task task) {
  const auto check = [this] { return CheckWait(); };
  ZEROD_RETURN_IF_ERROR(&background == &pusher ? AwaitPushes(0).status()
                                               : OnLanes(background.AwaitIdle(check)));
  if (!client::AnyIsOnDevice(views)) return OnLanes(task());
  // A Device may be Python code, which on the caller's thread a signal could stop half way.
  ZEROD_ASSIGN_OR_RETURN(task, WhenReady(views, std::move(task)));
  const uint64_t ticket = background.Start(std::move(task));
  const absl::Status status = background.Await(ticket, check);
  background.Drop(ticket);
  return OnLanes(status);
}

absl::StatusOr<Trainer::Impl::Task> Trainer::Impl::PreparePush(std::span<const ConstView> views,
                                                               const Contribution& contribution) {
  ZEROD_RETURN_IF_ERROR(ExpectWeights("Push"));
  ZEROD_RETURN_IF_ERROR(PushFactor(contribution.weight, contribution.scale).status());
  for (const ConstView& view : views) {
    ZEROD_ASSIGN_OR_RETURN(const TensorLayout* tensor, client::CheckView(layout(), view));
    ZEROD_RETURN_IF_ERROR(CheckPush(*tensor, view.dtype, view.box.has_value()));
  }
  if (client::AnyIsOnDevice(views) && !options.device) return WhenReady(views, nullptr);
  const bool new_header =
      std::exchange(last_push, contribution) != contribution || !abandon.empty();
  v1::Request header = Header();
  v1::Push& push = *header.mutable_push();
  push.set_first_micro_batch(contribution.first_micro_batch);
  push.set_micro_batches(contribution.micro_batches);
  push.set_weight(contribution.weight);
  push.set_scale(contribution.scale);
  push.set_in_order(contribution.in_order && abandon.empty());
  return [this, new_header, header, views = std::vector(views.begin(), views.end())] {
    if (new_header) ZEROD_RETURN_IF_ERROR(data->Flush());
    return data->Send(header, views);
  };
}

absl::StatusOr<std::vector<client::Part>> Trainer::Impl::PartsToHash(
    std::span<const ConstView> views) const {
  ZEROD_RETURN_IF_ERROR(Usable());
  ZEROD_RETURN_IF_ERROR(client::CheckViews(layout(), views, ""));
  std::vector<client::Part> parts;
  for (ConstView view : views) {
    // A box's values are taken for the start of the tensor's.
    view.box.reset();
    size_t rest_bytes = view.bytes.size();
    client::ForEachPart(layout(), view, [&](client::Part part) {
      part.size_bytes = std::min(part.size_bytes, rest_bytes);
      rest_bytes -= part.size_bytes;
      if (part.size_bytes > 0) parts.push_back(std::move(part));
    });
  }
  return parts;
}

absl::StatusOr<v1::CoordinatorMessage> Trainer::Impl::Await(bool wants_held) {
  if (unread) return *std::exchange(unread, std::nullopt);
  // The coordinator times each phase, and names the culprit. This only backs it up. A Hold waits
  // for nobody but the coordinator itself.
  const absl::Duration backstop = wants_held ? step_timeout() : 5 * step_timeout() + kLongWait;
  absl::Duration waited;
  Deadline deadline(backstop, [&] {
    if ((waited += Deadline::kSlice) % kLongWait == absl::ZeroDuration() && options.on_long_wait) {
      options.on_long_wait(session->heartbeat_reply().waiting_for());
    }
    return client::CheckInterrupt(options.interrupted);
  });
  absl::StatusOr<v1::CoordinatorMessage> message = session->Await(deadline);
  // A Hold that was cancelled has left its answer.
  while (!wants_held && message.ok() && message->has_held()) message = session->Await(deadline);
  if (message.ok()) stamp = message->stamp();
  if (message.ok() || absl::IsCancelled(message.status())) return message;
  if (wants_held && absl::IsDeadlineExceeded(message.status()) && !is_cut_off) {
    return End(Fail(absl::StatusCode::kDeadlineExceeded, "no answer from daemon ",
                    coordinator.ToString(), " within ", absl::FormatDuration(backstop)));
  }
  return End(message.status());
}

void Trainer::Impl::Send(v1::TrainerMessage message) {
  *message.mutable_stamp() = stamp;
  session->Send(message);
}

v1::Request Trainer::Impl::Header() const {
  v1::Request header;
  *header.mutable_stamp() = stamp;
  header.set_member_id(admission.member_id);
  return header;
}

ReaderOptions Trainer::Impl::AsReader() const {
  const Transport transport =
      options.transport == Transport::kNccl ? Transport::kAuto : options.transport;
  return {coordinator.ToString(), options.job,         transport,
          options.step_timeout_s, options.interrupted, options.credentials};
}

absl::StatusOr<v1::Written> Trainer::Impl::WriteRound(
    const TensorSet& offer, std::optional<v1::BeginWrite> load,
    const std::function<absl::Status(v1::EndWrite&)>& write) {
  const Turn cancelled = load ? Turn::kLoadCancelled : Turn::kWriteCancelled;
  if (turn != cancelled) {
    ZEROD_RETURN_IF_ERROR(load ? ExpectWeights("Load") : Expect(Turn::kComputing, "Write"));
    if (!has_weights && offer.Ids().size() != layout().tensors().size()) {
      return Invalid("a new job's first Write must offer every tensor");
    }
    ZEROD_RETURN_IF_ERROR(Quiesce());
    v1::TrainerMessage message;
    if (load) *message.mutable_begin_write() = *std::move(load);
    *message.mutable_begin_write()->mutable_tensors() = offer.ToProto();
    Send(std::move(message));
  }
  ZEROD_RETURN_IF_ERROR(Usable());
  const uint64_t attempt = stamp.attempt();
  turn = Turn::kWriting;
  absl::StatusOr<v1::Written> written = TakeGrants(write);
  turn = cancelled;
  if (absl::IsCancelled(written.status())) return written;
  if (!written.ok()) return End(written.status());
  turn = Turn::kComputing;
  has_weights = true;
  if (stamp.attempt() != attempt) {
    last_push.reset();
    abandon.clear();
  }
  return written;
}

absl::StatusOr<v1::Written> Trainer::Impl::TakeGrants(
    const std::function<absl::Status(v1::EndWrite&)>& write) {
  while (true) {
    if (!grant) {
      ZEROD_ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, Await());
      if (answer.has_written()) return answer.written();
      if (!answer.has_write_grant()) return OutOfTurn();
      grant = TensorSet(answer.write_grant().tensors());
      produced = 0;
    }
    v1::TrainerMessage message;
    ZEROD_RETURN_IF_ERROR(write(*message.mutable_end_write()));
    ZEROD_RETURN_IF_ERROR(OnLanes(data->Drain()));
    grant.reset();
    Send(std::move(message));
  }
}

}  // namespace zerod
