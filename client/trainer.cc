#include "zerod/trainer.h"

#include <unistd.h>

#include <set>
#include <utility>

#include "client/convert.h"
#include "client/membership.h"
#include "client/save_impl.h"
#include "client/storage.h"
#include "common/access.h"
#include "common/messages.h"

namespace zerod {

using client::Phase;
using client::Session;

// The trainer's parts, and the checks that its calls share.
class Trainer::Impl {
 public:
  explicit Impl(TrainerOptions options) : membership(std::move(options), step) {}

  // Each returns the session if the call is allowed now.
  absl::StatusOr<Session*> Live() const {
    ZEROD_RETURN_IF_ERROR(membership.session().status());
    return &membership.session();
  }
  absl::StatusOr<Session*> In(Phase phase, const char* call) const {
    ZEROD_ASSIGN_OR_RETURN(Session* const session, Live());
    ZEROD_RETURN_IF_ERROR(phase == Phase::kComputing ? step.ExpectWeights(call)
                                                     : step.Expect(phase, call));
    return session;
  }

  absl::StatusOr<Session*> Readable(const char* call) {
    ZEROD_RETURN_IF_ERROR(Live().status());
    ZEROD_RETURN_IF_ERROR(step.ExpectReadable(call));
    ZEROD_RETURN_IF_ERROR(membership.FollowMove());  // A void decision may have announced one.
    return Live();
  }

  absl::Status Push(std::span<const ConstView> views, const Contribution& contribution,
                    bool waits) {
    ZEROD_ASSIGN_OR_RETURN(Session* const session, In(Phase::kComputing, "Push"));
    ZEROD_RETURN_IF_ERROR(PushFactor(contribution.weight, contribution.scale).status());
    ZEROD_RETURN_IF_ERROR(session->CheckPush(views));
    v1::Push push = client::ToProto(contribution);
    if (!step.abandon_reason().empty()) push.set_in_order(false);
    const bool has_new_header = step.NotePush(contribution);
    if (const std::vector<Hyperparameters> groups = step.TakeForecast(); !groups.empty()) {
      ZEROD_RETURN_IF_ERROR(OnPush(session->SendForecast(groups)));
    }
    return OnPush(session->Push(views, push, has_new_header, waits));
  }

  absl::Status OnPush(const absl::Status& outcome) {
    if (absl::IsCancelled(outcome)) step.Abandon("a push was interrupted");
    return outcome;
  }

  const pid_t pid = getpid();
  client::Step step;
  client::Membership membership;
  v1::GpuAllowance gpu_allowance;  // as it was set since the trainer attached
  std::set<std::string> reported_fallbacks;
};

absl::StatusOr<std::unique_ptr<Trainer>> Trainer::Attach(TrainerOptions options,
                                                         const JobSpec& spec) {
  auto impl = std::make_unique<Impl>(std::move(options));
  ZEROD_RETURN_IF_ERROR(impl->membership.Attach(spec));
  std::unique_ptr<Trainer> trainer(new Trainer(std::move(impl)));
  ZEROD_RETURN_IF_ERROR(trainer->impl_->membership.Restore());
  return trainer;
}

Trainer::Trainer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Trainer::~Trainer() {
  if (!client::LeakIfForked(impl_)) Leave().IgnoreError();
}

bool Trainer::MayRejoin() const { return impl_->membership.MayRejoin(); }
absl::Status Trainer::Rejoin() { return impl_->membership.Rejoin(); }
absl::StatusOr<bool> Trainer::Resume() { return impl_->membership.Resume(); }
const Admission& Trainer::admission() const { return impl_->membership.admission(); }
Seat Trainer::seat() const { return impl_->membership.seat(); }
client::Step& Trainer::step() { return impl_->step; }
void Trainer::Abandon(const std::string& reason) { impl_->step.Abandon(reason); }
void Trainer::NoteWait(double seconds) { impl_->step.NoteWait(seconds); }

TrainerState Trainer::state() const {
  const client::Notices& notices = impl_->membership.notices();
  return {impl_->step.has_pushed(), notices.is_cut_off, notices.was_sent_away(),
          notices.team_loss()};
}

absl::StatusOr<std::vector<ChunkPlace>> Trainer::Chunks(uint32_t tensor) const {
  ZEROD_ASSIGN_OR_RETURN(const Session* session, impl_->Live());
  ZEROD_ASSIGN_OR_RETURN(const TensorLayout* layout, session->layout().Find(tensor));
  const ChunkOwners& owners = session->owners();
  std::vector<ChunkPlace> places(layout->chunks());
  for (int64_t i = 0; i < layout->chunks(); ++i) {
    const int64_t chunk = layout->first_chunk() + i;
    places[i] = {layout->ChunkElements(i), owners.Of(chunk), owners.GpuOf(chunk)};
  }
  return places;
}

std::vector<std::string> Trainer::TakeFallbacks() {
  std::vector<std::string> reasons;
  const absl::StatusOr<Session*> session = impl_->Live();
  if (!session.ok()) return reasons;
  for (const std::string& reason : (*session)->Fallbacks()) {
    if (impl_->reported_fallbacks.insert(reason).second) reasons.push_back(reason);
  }
  return reasons;
}

absl::Status Trainer::Hold() {
  ZEROD_RETURN_IF_ERROR(impl_->In(Phase::kComputing, "Hold").status());
  return impl_->membership.Hold();
}

absl::Status Trainer::Push(std::span<const ConstView> views, const Contribution& contribution) {
  return impl_->Push(views, contribution, /*waits=*/true);
}

absl::Status Trainer::StartPush(std::span<const ConstView> views,
                                const Contribution& contribution) {
  return impl_->Push(views, contribution, /*waits=*/false);
}

absl::StatusOr<size_t> Trainer::AwaitPushes(size_t most_unfinished) {
  ZEROD_ASSIGN_OR_RETURN(Session* const session, impl_->Live());
  return session->AwaitPushes(most_unfinished);
}

absl::Status Trainer::Flush() {
  ZEROD_ASSIGN_OR_RETURN(Session* const session, impl_->Live());
  return session->Flush();
}

absl::Status Trainer::EndMicroBatch(uint32_t number) {
  ZEROD_ASSIGN_OR_RETURN(Session* const session, impl_->In(Phase::kComputing, "EndMicroBatch"));
  if (!impl_->step.abandon_reason().empty()) return absl::OkStatus();
  const Contribution none{.first_micro_batch = number, .micro_batches = 0, .in_order = true};
  impl_->step.NotePush(none);
  v1::Request request;
  *request.mutable_push() = client::ToProto(none);
  request.mutable_push()->set_ends_micro_batch(true);
  return impl_->OnPush(session->SendBare(std::move(request)));
}

void Trainer::SetGpuAllowance(uint64_t bytes, const std::string& uuid) {
  impl_->gpu_allowance.set_bytes(bytes);
  impl_->gpu_allowance.set_uuid(uuid);
}

absl::Status Trainer::Seal(double weight, const std::optional<Commit>& commit,
                           const std::optional<Share>& share) {
  ZEROD_ASSIGN_OR_RETURN(Session* const session, impl_->In(Phase::kComputing, "Seal"));
  ZEROD_RETURN_IF_ERROR(CheckSealedWeight(weight));
  v1::TrainerMessage message;
  v1::Seal& seal = *message.mutable_seal();
  seal.set_weight(weight);
  seal.set_abandon(impl_->step.abandon_reason());
  seal.set_waited_s(impl_->step.waited_s());
  *message.mutable_gpu_allowance() = impl_->gpu_allowance;
  if (share) {
    *seal.mutable_share() = client::ToProto(*share);
    ZEROD_RETURN_IF_ERROR(CheckShare(seal.share()));
  }
  if (commit) {
    *seal.mutable_commit() = client::ToProto(*commit);
    ZEROD_RETURN_IF_ERROR(CheckCommit(session->layout(), seal.commit()));
  }
  ZEROD_RETURN_IF_ERROR(session->Quiesce());
  session->Send(std::move(message));
  impl_->step.NoteSeal(commit.has_value());
  return absl::OkStatus();
}

absl::StatusOr<std::optional<double>> Trainer::AwaitNorm(Norms* norms) {
  ZEROD_ASSIGN_OR_RETURN(Session* const session, impl_->In(Phase::kAwaitingNorm, "AwaitNorm"));
  ZEROD_ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, session->Await());
  if (answer.has_norm()) {
    impl_->step.NoteNorm();
    if (norms != nullptr) *norms = client::FromProto(answer.norm(), admission().member_id);
    return answer.norm().grad_norm();
  }
  ZEROD_RETURN_IF_ERROR(impl_->membership.NoteDecision(answer));
  return std::nullopt;
}

absl::Status Trainer::SendCommit(const Commit& commit) {
  ZEROD_ASSIGN_OR_RETURN(Session* const session, impl_->In(Phase::kCommitting, "SendCommit"));
  v1::TrainerMessage message;
  *message.mutable_commit() = client::ToProto(commit);
  message.mutable_commit()->set_abandon(impl_->step.abandon_reason());
  ZEROD_RETURN_IF_ERROR(CheckCommit(session->layout(), message.commit()));
  ZEROD_RETURN_IF_ERROR(session->Quiesce());
  session->Send(std::move(message));
  impl_->step.NoteCommit();
  return absl::OkStatus();
}

absl::StatusOr<bool> Trainer::Reopen(const Reopening& reopening) {
  const bool is_repeated = impl_->step.phase() == Phase::kReopening;
  ZEROD_ASSIGN_OR_RETURN(Session* const session,
                         impl_->In(is_repeated ? Phase::kReopening : Phase::kCommitting, "Reopen"));
  if (!is_repeated) {
    v1::TrainerMessage message;
    *message.mutable_reopen() = client::ToProto(reopening);
    ZEROD_RETURN_IF_ERROR(CheckRevision(session->layout(), message.reopen().revision()));
    ZEROD_RETURN_IF_ERROR(session->Quiesce());
    session->Send(std::move(message));
    impl_->step.NoteReopen();
  }
  const uint64_t attempt = session->attempt();
  ZEROD_ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, session->Await());
  if (answer.has_reopened()) {
    impl_->step.NoteReopened(/*is_new_attempt=*/session->attempt() != attempt);
    return true;
  }
  ZEROD_RETURN_IF_ERROR(impl_->membership.NoteDecision(answer));
  return false;
}

absl::StatusOr<Decision> Trainer::AwaitDecision() {
  ZEROD_ASSIGN_OR_RETURN(Session* const session,
                         impl_->In(Phase::kAwaitingDecision, "AwaitDecision"));
  if (!impl_->step.decision()) {
    ZEROD_ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, session->Await());
    ZEROD_RETURN_IF_ERROR(impl_->membership.NoteDecision(answer));
  }
  // The decision holds even if the session ends now. The next call tells of that.
  if (absl::Status status = impl_->membership.FollowMove(); absl::IsCancelled(status)) {
    return status;
  }
  return impl_->step.TakeDecision();
}

absl::Status Trainer::Restate(const std::string& client_state, bool is_last) {
  ZEROD_ASSIGN_OR_RETURN(Session* const session, impl_->Live());
  ZEROD_RETURN_IF_ERROR(CheckClientState(client_state));
  v1::TrainerMessage message;
  message.mutable_restate()->set_client_state(client_state);
  message.mutable_restate()->set_is_last(is_last);
  session->Send(std::move(message));
  return absl::OkStatus();
}

absl::Status Trainer::Fetch(std::span<const View> views, const std::string& slot) {
  ZEROD_ASSIGN_OR_RETURN(Session* const session, impl_->Readable("Fetch"));
  return session->Fetch(client::AsConst(views), slot);
}

absl::StatusOr<uint64_t> Trainer::StartFetch(std::span<const View> views, bool remember) {
  ZEROD_ASSIGN_OR_RETURN(Session* const session, impl_->Readable("StartFetch"));
  return session->StartFetch(client::AsConst(views), remember);
}

absl::Status Trainer::AwaitFetch(uint64_t ticket) {
  ZEROD_ASSIGN_OR_RETURN(Session* const session, impl_->Live());
  return session->AwaitFetch(ticket);
}

void Trainer::DropFetch(uint64_t ticket) {
  if (const auto session = impl_->Live(); session.ok()) (*session)->DropFetch(ticket);
}

absl::Status Trainer::Remember(std::span<const ConstView> views) {
  ZEROD_ASSIGN_OR_RETURN(Session* const session, impl_->Live());
  return session->Remember(views);
}

absl::StatusOr<std::vector<uint32_t>> Trainer::Edited(std::span<const ConstView> views) const {
  ZEROD_ASSIGN_OR_RETURN(Session* const session, impl_->Live());
  return session->Edited(views);
}

absl::StatusOr<std::vector<uint32_t>> Trainer::Write(
    std::span<const uint32_t> tensors, const std::function<absl::Status(uint32_t)>& produce,
    const WriteOptions& options) {
  return impl_->membership.writer().Write(tensors, produce, options);
}

absl::Status Trainer::Put(const ConstView& view, const std::string& slot) {
  return impl_->membership.writer().Put(view, slot);
}

absl::StatusOr<Loaded> Trainer::Load(const LoadOptions& options) {
  return impl_->membership.writer().Load(options);
}

absl::Status Trainer::Amend(const JobSpec& spec, std::span<const int32_t> sources) {
  ZEROD_RETURN_IF_ERROR(impl_->In(Phase::kComputing, "Amend").status());
  if (HasPushed()) return Refused("Amend cannot be called after a Push");
  v1::TrainerMessage message;
  *message.mutable_amend()->mutable_spec() = client::ToProto(spec);
  message.mutable_amend()->mutable_sources()->Add(sources.begin(), sources.end());
  *message.mutable_gpu_allowance() = impl_->gpu_allowance;
  return impl_->membership.Amend(message);
}

absl::StatusOr<std::unique_ptr<Save>> Trainer::StartSave(const SaveOptions& options) {
  // A save needs no stamp, so it need not wait for the other members' seals.
  const bool is_sealed = impl_->step.phase() == Phase::kAwaitingNorm;
  ZEROD_ASSIGN_OR_RETURN(const Session* session,
                         is_sealed ? impl_->Live() : impl_->Readable("StartSave"));
  v1::OpenRead open;
  ZEROD_ASSIGN_OR_RETURN(*open.mutable_save(), client::ToProto(options));
  open.mutable_save()->set_member_id(admission().member_id);
  // Members' edits are not compared, so each one's states count as its own.
  if (!options.tensors.empty()) {
    open.mutable_save()->set_states_hash(admission().member_id);
    open.mutable_save()->set_has_edits(true);
  }
  if (session->options().node_local_storage) {
    const std::string& directory = open.save().directory();
    client::Storage storage(directory, session->step_timeout(),
                            [&] { return client::CheckInterrupt(session->options().interrupted); });
    ZEROD_ASSIGN_OR_RETURN(const uint64_t disk,
                           storage.Call([directory] { return client::IdentifyDisk(directory); }));
    open.mutable_save()->set_disk(disk);
  }
  return Save::Impl::Start(impl_->membership.AsReader(), open, impl_->membership.job(), options);
}

absl::StatusOr<std::unique_ptr<Save>> Trainer::WatchSaves() {
  ZEROD_RETURN_IF_ERROR(impl_->Live().status());
  v1::OpenRead open;
  open.set_await_saves(true);
  return Save::Impl::Start(impl_->membership.AsReader(), open, impl_->membership.job());
}

absl::StatusOr<bool> Trainer::Leave(const std::string& client_state) {
  if (getpid() != impl_->pid || impl_->step.phase() == Phase::kWriting) {
    return impl_->In(Phase::kComputing, "Leave").status();
  }
  return impl_->membership.Leave(client_state);
}

}  // namespace zerod
