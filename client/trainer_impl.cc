#include "client/trainer_impl.h"

#include <array>

#include "absl/time/clock.h"
#include "client/convert.h"
#include "common/messages.h"
#include "common/rpc/unary.h"

namespace zerod {
namespace {

constexpr absl::Duration kLongWait = absl::Seconds(30);

}  // namespace

absl::Status Trainer::Impl::Attach(const JobSpec& spec) {
  v1::TrainerMessage message;
  ZEROD_ASSIGN_OR_RETURN(*message.mutable_attach(), client::MakeAttach(options, spec));
  ZEROD_RETURN_IF_ERROR(CheckAttach(message.attach()));
  ZEROD_RETURN_IF_ERROR(job->SetSpec(message.attach().spec()));
  ZEROD_ASSIGN_OR_RETURN(coordinator,
                         rpc::LocateCoordinator(options.address, client::kConnectPatience, [this] {
                           return client::CheckInterrupt(options.interrupted);
                         }));
  ZEROD_ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, Knock(message));
  return answer.has_admitted() ? OpenLanes(answer.admitted()) : OutOfTurn();
}

absl::Status Trainer::Impl::Amend(const v1::Amend& amend) {
  ZEROD_RETURN_IF_ERROR(CheckAmend(job->spec, amend).status());
  ZEROD_RETURN_IF_ERROR(Quiesce());
  v1::TrainerMessage message;
  *message.mutable_amend() = amend;
  Send(std::move(message));
  const absl::StatusOr<v1::CoordinatorMessage> answer = Await();
  if (!answer.ok()) {
    End(Unavailable("a change of the job's tensors was interrupted")).IgnoreError();
    return answer.status();
  }
  if (!answer->has_amended()) return OutOfTurn();
  ZEROD_RETURN_IF_ERROR(FromProto(answer->amended().error()));
  data.reset();
  job = std::make_shared<client::JobMap>();
  absl::Status status = job->SetSpec(amend.spec());
  if (status.ok()) status = OpenLanes(answer->amended().admitted());
  if (!status.ok()) End(Unavailable("it lost its lanes: ", status.message())).IgnoreError();
  return status;
}

absl::Status Trainer::Impl::OpenLanes(const v1::Admitted& admitted) {
  if (admitted.shards_size() != admitted.placement().daemons_size()) return OutOfTurn();
  admission = client::FromProto(admitted);
  has_weights = !admission.needs_weights;

  job->SetPlacement(admitted.placement(), coordinator);
  const Deadline deadline(absl::Seconds(options.step_timeout_s), [this] { return CheckWait(); });
  auto opened =
      client::DataPath::Open(layout(), job->placement, options.transport, Header(), deadline);
  ZEROD_RETURN_IF_ERROR(OnLanes(opened.status()));
  data = *std::move(opened);

  v1::TrainerMessage message;
  for (int i = 0; i < admitted.shards_size(); ++i) {
    const Transport transport = data->transport(i);
    admission.shards.push_back({job->placement.daemons(i).address(), transport,
                                admitted.shards(i).memory_bytes(), admitted.shards(i).disk_bytes(),
                                job->placement.daemons(i).host()});
    message.mutable_connected()->add_transports(transport == Transport::kShm ? "shm" : "grpc");
  }
  session->Send(message);
  return absl::OkStatus();
}

absl::StatusOr<v1::CoordinatorMessage> Trainer::Impl::Knock(const v1::TrainerMessage& attach) {
  const absl::Time give_up = absl::Now() + absl::Seconds(options.step_timeout_s);
  while (true) {
    ZEROD_ASSIGN_OR_RETURN(session, client::TrainSession::Open(coordinator, attach));
    absl::StatusOr<v1::CoordinatorMessage> answer = Await();
    if (!absl::IsAlreadyExists(answer.status()) || absl::Now() >= give_up) return answer;
    failure = absl::OkStatus();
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
  if (!client::Prefetcher::IsThisThread()) {
    ZEROD_RETURN_IF_ERROR(client::CheckInterrupt(options.interrupted));
  } else if (prefetcher.dropping()) {
    return absl::CancelledError("the fetch was dropped");
  }
  return session->Health();
}

absl::Status Trainer::Impl::End(const absl::Status& why) {
  failure.Update(why);
  prefetcher.DropAll();
  session.reset();
  return why;
}

absl::Status Trainer::Impl::OutOfTurn() {
  return End(Unavailable("the coordinator answered out of turn"));
}

absl::Status Trainer::Impl::OnLanes(const absl::Status& status) {
  return status.ok() || absl::IsCancelled(status) ? status : End(session->CauseOf(status));
}

absl::Status Trainer::Impl::Quiesce() {
  prefetcher.DropAll();
  return OnLanes(data->Drain());
}

absl::StatusOr<v1::CoordinatorMessage> Trainer::Impl::Await() {
  if (unread) return *std::exchange(unread, std::nullopt);
  // The coordinator times each phase, and names the culprit. This only backs it up.
  const absl::Duration backstop = 5 * absl::Seconds(options.step_timeout_s) + kLongWait;
  absl::Duration waited;
  Deadline deadline(backstop, [&] {
    if ((waited += Deadline::kSlice) % kLongWait == absl::ZeroDuration() && options.on_long_wait) {
      options.on_long_wait(session->pulse().waiting_for());
    }
    return client::CheckInterrupt(options.interrupted);
  });
  absl::StatusOr<v1::CoordinatorMessage> message = session->Await(deadline);
  if (message.ok()) stamp = message->stamp();
  if (message.ok() || absl::IsCancelled(message.status())) return message;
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
  return {coordinator.ToString(), options.job, options.transport, options.step_timeout_s,
          options.interrupted};
}

absl::StatusOr<v1::Written> Trainer::Impl::WriteRound(
    const TensorSet& offer, const std::optional<std::string>& load_settings,
    const std::function<absl::Status(v1::EndWrite&)>& write) {
  const bool load = load_settings.has_value();
  const Turn cancelled = load ? Turn::kLoadCancelled : Turn::kWriteCancelled;
  if (turn != cancelled) {
    ZEROD_RETURN_IF_ERROR(load ? ExpectWeights("Load") : Expect(Turn::kComputing, "Write"));
    if (!has_weights && offer.Ids().size() != layout().tensors().size()) {
      return Invalid("a new job's first Write must offer every tensor");
    }
    ZEROD_RETURN_IF_ERROR(Quiesce());
    v1::TrainerMessage message;
    *message.mutable_begin_write()->mutable_tensors() = offer.ToProto();
    message.mutable_begin_write()->set_load(load);
    message.mutable_begin_write()->set_load_settings(load_settings.value_or(""));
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
