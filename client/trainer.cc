#include "zerod/trainer.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "client/convert.h"
#include "client/loader.h"
#include "client/save_impl.h"
#include "client/storage.h"
#include "client/trainer_impl.h"
#include "common/gpu/await.h"
#include "common/messages.h"
#include "common/text.h"

namespace zerod {

absl::StatusOr<std::unique_ptr<Trainer>> Trainer::Attach(TrainerOptions options,
                                                         const JobSpec& spec) {
  auto impl = std::make_unique<Impl>();
  impl->options = std::move(options);
  ZEROD_RETURN_IF_ERROR(impl->Attach(spec));
  std::unique_ptr<Trainer> trainer(new Trainer(std::move(impl)));
  ZEROD_RETURN_IF_ERROR(trainer->Restore());
  return trainer;
}

Trainer::Trainer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Trainer::~Trainer() {
  if (!client::LeakIfForked(impl_)) Leave().IgnoreError();
}

const Admission& Trainer::admission() const { return impl_->admission; }

Seat Trainer::seat() const { return impl_->seat; }

absl::StatusOr<std::vector<ChunkPlace>> Trainer::Chunks(uint32_t tensor) const {
  ZEROD_RETURN_IF_ERROR(impl_->Usable());
  ZEROD_ASSIGN_OR_RETURN(const TensorLayout* layout, impl_->layout().Find(tensor));
  std::vector<ChunkPlace> places(layout->chunks());
  for (int64_t i = 0; i < layout->chunks(); ++i) {
    const ChunkOwners& owners = impl_->data->owners();
    const int64_t chunk = layout->first_chunk() + i;
    places[i] = {layout->ChunkElements(i), owners.Of(chunk), owners.GpuOf(chunk)};
  }
  return places;
}

absl::StatusOr<std::vector<Traffic>> Trainer::CountTraffic() const {
  ZEROD_RETURN_IF_ERROR(impl_->Usable());
  std::vector<Traffic> traffic(impl_->admission.shards.size());
  for (size_t i = 0; i < traffic.size(); ++i) traffic[i] = impl_->data->traffic(i);
  return traffic;
}

std::vector<std::string> Trainer::TakeFallbacks() {
  std::vector<std::string> news;
  if (!impl_->Usable().ok()) return news;
  for (const std::string& reason : impl_->data->Fallbacks()) {
    if (impl_->told_fallbacks.insert(reason).second) news.push_back(reason);
  }
  return news;
}

bool Trainer::IsCutOff() const { return impl_->is_cut_off; }

bool Trainer::WasSentAway() const { return impl_->tidings.is_sent_away(); }

std::string Trainer::TeamLoss() const { return impl_->tidings.team_loss(); }

absl::Status Trainer::Hold() {
  Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.ExpectWeights("Hold"));
  if (!self.takes_holds) return absl::OkStatus();
  v1::TrainerMessage message;
  message.mutable_hold();
  self.Send(std::move(message));
  ZEROD_ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, self.Await(/*wants_held=*/true));
  if (!answer.has_held()) return self.OutOfTurn();
  self.seat.count = std::max(answer.held().trainers(), 1U);
  return absl::OkStatus();
}

bool Trainer::HasPushed() const { return impl_->last_push.has_value(); }

absl::Status Trainer::Push(std::span<const ConstView> views, const Contribution& contribution) {
  Impl& self = *impl_;
  ZEROD_ASSIGN_OR_RETURN(Impl::Task push, self.PreparePush(views, contribution));
  absl::Status status = self.Transfer(self.pusher, views, std::move(push));
  if (absl::IsCancelled(status)) Abandon("a push was interrupted");
  return status;
}

absl::Status Trainer::StartPush(std::span<const ConstView> views,
                                const Contribution& contribution) {
  Impl& self = *impl_;
  ZEROD_ASSIGN_OR_RETURN(Impl::Task push, self.PreparePush(views, contribution));
  absl::StatusOr<Impl::Task> task = self.WhenReady(views, std::move(push));
  if (absl::IsCancelled(task.status())) Abandon("a push was interrupted");
  ZEROD_RETURN_IF_ERROR(task.status());
  self.StartOnPusher(*std::move(task));
  return absl::OkStatus();
}

absl::StatusOr<size_t> Trainer::AwaitPushes(size_t most_unfinished) {
  ZEROD_RETURN_IF_ERROR(impl_->Usable());
  return impl_->AwaitPushes(most_unfinished);
}

absl::Status Trainer::Flush() {
  Impl& self = *impl_;
  ZEROD_ASSIGN_OR_RETURN(const size_t unfinished, AwaitPushes(SIZE_MAX));
  if (unfinished == 0) return self.OnLanes(self.data->Flush());
  self.StartOnPusher([&self] { return self.data->Flush(); });
  return absl::OkStatus();
}

absl::Status Trainer::EndMicroBatch(uint32_t number) {
  Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.ExpectWeights("EndMicroBatch"));
  if (!self.abandon.empty()) return absl::OkStatus();
  self.last_push = Contribution{.first_micro_batch = number, .micro_batches = 0};
  v1::Request header = self.Header();
  v1::Push& push = *header.mutable_push();
  push.set_first_micro_batch(number);
  push.set_weight(1);
  push.set_scale(1);
  push.set_in_order(true);
  push.set_ends_micro_batch(true);
  const auto send = [&self, header] { return self.data->SendBare(header); };
  absl::StatusOr<size_t> unfinished = AwaitPushes(SIZE_MAX);
  if (unfinished.ok() && *unfinished > 0) return self.StartOnPusher(send), absl::OkStatus();
  absl::Status status = unfinished.ok() ? self.OnLanes(send()) : unfinished.status();
  if (absl::IsCancelled(status)) Abandon("a push was interrupted");
  return status;
}

void Trainer::Abandon(const std::string& reason) {
  if (!impl_->abandon.empty()) return;
  impl_->abandon = CheckName("", reason).ok() ? reason : "no reason was given that can be shown";
}

void Trainer::SetGpuAllowance(uint64_t bytes, const std::string& uuid) {
  impl_->gpu_allowance.set_bytes(bytes);
  impl_->gpu_allowance.set_uuid(uuid);
}

void Trainer::NoteWait(double seconds) { impl_->waited_s += seconds; }

absl::Status Trainer::Seal(double weight, const std::optional<Commit>& commit,
                           const std::optional<Share>& share) {
  Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.ExpectWeights("Seal"));
  ZEROD_RETURN_IF_ERROR(CheckSealedWeight(weight));
  v1::TrainerMessage message;
  v1::Seal& seal = *message.mutable_seal();
  seal.set_weight(weight);
  seal.set_abandon(self.abandon);
  seal.set_waited_s(self.waited_s);
  *message.mutable_gpu_allowance() = self.gpu_allowance;
  if (share) {
    seal.mutable_share()->set_total(share->total);
    for (const auto& [index, its_weight] : share->micro_batches) {
      v1::Share::MicroBatch& each = *seal.mutable_share()->add_micro_batches();
      each.set_index(index);
      each.set_weight(its_weight);
    }
    ZEROD_RETURN_IF_ERROR(CheckShare(seal.share()));
  }
  if (commit) {
    *seal.mutable_commit() = client::ToProto(*commit);
    ZEROD_RETURN_IF_ERROR(CheckCommit(self.layout(), seal.commit()));
  }
  ZEROD_RETURN_IF_ERROR(self.Quiesce());
  self.Send(std::move(message));
  self.sealed = self.stamp;
  self.waited_s = 0;
  self.abandon.clear();
  self.turn = commit ? Impl::Turn::kAwaitingDecision : Impl::Turn::kAwaitingNorm;
  return absl::OkStatus();
}

absl::StatusOr<std::optional<double>> Trainer::AwaitNorm() {
  Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.Expect(Impl::Turn::kAwaitingNorm, "AwaitNorm"));
  ZEROD_ASSIGN_OR_RETURN(v1::CoordinatorMessage answer, self.Await());
  if (answer.has_norm()) {
    self.turn = Impl::Turn::kCommitting;
    return answer.norm().grad_norm();
  }
  self.unread = std::move(answer);
  self.turn = Impl::Turn::kAwaitingDecision;
  return std::nullopt;
}

absl::Status Trainer::SendCommit(const Commit& commit) {
  Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.Expect(Impl::Turn::kCommitting, "SendCommit"));
  v1::TrainerMessage message;
  *message.mutable_commit() = client::ToProto(commit);
  message.mutable_commit()->set_abandon(self.abandon);
  ZEROD_RETURN_IF_ERROR(CheckCommit(self.layout(), message.commit()));
  self.Send(std::move(message));
  self.abandon.clear();
  self.turn = Impl::Turn::kAwaitingDecision;
  return absl::OkStatus();
}

absl::StatusOr<Decision> Trainer::AwaitDecision() {
  Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.Expect(Impl::Turn::kAwaitingDecision, "AwaitDecision"));
  if (!self.decided) {
    ZEROD_ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, self.Await());
    if (!answer.has_decision()) return self.OutOfTurn();
    self.decided = answer.decision();
    self.has_stepped |= answer.decision().outcome() != v1::OUTCOME_VOID;
    self.seat = {self.decided->seat().index(), std::max(self.decided->seat().count(), 1U)};
  }
  if (self.decided->moves()) {
    // The decision holds even if the membership ends now. The next call tells of that.
    if (absl::Status status = self.FollowMove(); absl::IsCancelled(status)) return status;
  }
  self.turn = Impl::Turn::kComputing;
  self.last_push.reset();
  return client::FromProto(*std::exchange(self.decided, std::nullopt));
}

absl::Status Trainer::Fetch(std::span<const View> views, const std::string& slot) {
  Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.ExpectWeights("Fetch"));
  const std::vector<ConstView> targets = client::AsConst(views);
  ZEROD_RETURN_IF_ERROR(client::CheckViews(self.layout(), targets, slot));
  v1::Request header = self.Header();
  header.mutable_fetch()->set_slot(slot);
  return self.Transfer(self.fetcher, targets, [&] { return self.data->Fetch(header, targets); });
}

absl::StatusOr<uint64_t> Trainer::StartFetch(std::span<const View> views, bool remember) {
  Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.ExpectWeights("StartFetch"));
  const std::vector<ConstView> targets = client::AsConst(views);
  ZEROD_RETURN_IF_ERROR(client::CheckViews(self.layout(), targets, ""));
  v1::Request header = self.Header();
  header.mutable_fetch();
  const auto fetch = [data = self.data.get(), header, targets, remember] {
    return data->Fetch(header, targets, /*fleeting=*/!remember);
  };
  ZEROD_ASSIGN_OR_RETURN(Impl::Task task, self.WhenReady(targets, fetch));
  return self.fetcher.Start(std::move(task));
}

absl::Status Trainer::AwaitFetch(uint64_t ticket) {
  Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.Usable());
  const absl::Status status = self.fetcher.Await(ticket, [&self] { return self.CheckWait(); });
  return absl::IsInvalidArgument(status) ? status : self.OnLanes(status);
}

void Trainer::DropFetch(uint64_t ticket) {
  if (impl_->Usable().ok()) impl_->fetcher.Drop(ticket);
}

absl::Status Trainer::Remember(std::span<const ConstView> views) {
  Impl& self = *impl_;
  ZEROD_ASSIGN_OR_RETURN(const std::vector<client::Part> parts, self.PartsToHash(views));
  return self.Transfer(self.hasher, views, [&] { return self.data->fingerprints().Record(parts); });
}

absl::StatusOr<std::vector<uint32_t>> Trainer::Edited(std::span<const ConstView> views) const {
  Impl& self = *impl_;
  ZEROD_ASSIGN_OR_RETURN(const std::vector<client::Part> parts, self.PartsToHash(views));
  absl::StatusOr<std::vector<uint32_t>> edited;
  ZEROD_RETURN_IF_ERROR(self.Transfer(self.fetcher, views, [&] {
    return (edited = self.data->fingerprints().Differing(parts)).status();
  }));
  return edited;
}

absl::StatusOr<std::vector<uint32_t>> Trainer::Write(
    std::span<const uint32_t> tensors, const std::function<absl::Status(uint32_t)>& produce) {
  Impl& self = *impl_;
  TensorSet offer;
  for (uint32_t tensor : tensors) {
    ZEROD_RETURN_IF_ERROR(self.layout().Find(tensor).status());
    offer.Add(tensor);
  }
  const auto write = [&](v1::EndWrite&) {
    for (const auto ids = self.grant->Ids(); self.produced < ids.size(); ++self.produced) {
      ZEROD_RETURN_IF_ERROR(produce(ids[self.produced]));
      ZEROD_RETURN_IF_ERROR(self.failure);
    }
    return absl::OkStatus();
  };
  ZEROD_ASSIGN_OR_RETURN(const v1::Written written, self.WriteRound(offer, std::nullopt, write));
  return TensorSet(written.tensors()).Ids();
}

absl::Status Trainer::Put(const ConstView& view, const std::string& slot) {
  Impl& self = *impl_;
  ZEROD_RETURN_IF_ERROR(self.Usable());
  if (self.turn != Impl::Turn::kWriting || !self.grant || !self.grant->Has(view.tensor)) {
    return Refused("Put is only for the tensors that Write asks for");
  }
  ZEROD_RETURN_IF_ERROR(client::CheckViews(self.layout(), {&view, 1}, slot));
  if (std::exchange(self.last_put_buffer, slot) != slot) ZEROD_RETURN_IF_ERROR(Flush());
  v1::Request header = self.Header();
  header.mutable_write()->set_slot(slot);
  return self.Transfer(self.pusher, {&view, 1}, [&] {
    return self.data->Send(header, {&view, 1});
  });
}

absl::Status Trainer::Amend(const JobSpec& spec, std::span<const int32_t> sources) {
  ZEROD_RETURN_IF_ERROR(impl_->ExpectWeights("Amend"));
  if (impl_->last_push) return Refused("Amend cannot be called after a Push");
  v1::Amend amend;
  *amend.mutable_spec() = client::ToProto(spec);
  amend.mutable_sources()->Add(sources.begin(), sources.end());
  return impl_->Amend(amend);
}

absl::StatusOr<std::unique_ptr<Save>> Trainer::StartSave(const SaveOptions& options) {
  ZEROD_RETURN_IF_ERROR(impl_->ExpectWeights("StartSave"));
  v1::OpenRead open;
  ZEROD_ASSIGN_OR_RETURN(*open.mutable_save(), client::ToProto(options));
  open.mutable_save()->set_member_id(impl_->admission.member_id);
  if (impl_->options.node_local_storage) {
    const std::string& directory = open.save().directory();
    client::Storage storage(directory, impl_->step_timeout(),
                            [this] { return client::CheckInterrupt(impl_->options.interrupted); });
    ZEROD_ASSIGN_OR_RETURN(const uint64_t disk,
                           storage.Call([directory] { return client::IdentifyDisk(directory); }));
    open.mutable_save()->set_disk(disk);
  }
  return Save::Impl::Start(impl_->AsReader(), open, impl_->job, options);
}

absl::StatusOr<std::unique_ptr<Save>> Trainer::WatchSaves() {
  ZEROD_RETURN_IF_ERROR(impl_->Usable());
  v1::OpenRead open;
  open.set_await_saves(true);
  return Save::Impl::Start(impl_->AsReader(), open, impl_->job);
}

absl::StatusOr<Loaded> Trainer::Load(const LoadOptions& options) {
  Impl& self = *impl_;
  const std::string settings = absl::StrCat(
      options.tag.empty() ? "the latest" : "'" + options.tag + "'",
      options.strict ? "" : " loosely", options.optimizer_state ? "" : " without optimizer states",
      options.progress ? "" : " without progress", options.settings.empty() ? "" : " ",
      options.settings);
  if (const absl::Status status = CheckName("the tag", settings); !status.ok())
    return Loaded{.error = status};
  ZEROD_RETURN_IF_ERROR(self.turn == Impl::Turn::kLoadCancelled ? self.Usable()
                                                                : self.ExpectWeights("Load"));
  const TensorSet all = TensorSet::All(self.layout().tensors().size());
  const auto check = [&self] {
    ZEROD_RETURN_IF_ERROR(client::CheckInterrupt(self.options.interrupted));
    return self.session->Health();
  };
  const client::LoadTarget target{
      .job = *self.job,
      .put = [this](const ConstView& view, const std::string& slot) { return Put(view, slot); },
      .check = check,
      .step_timeout = self.step_timeout(),
      .rolls_back = self.is_restoring ? &self.lineage : nullptr};
  const std::unique_ptr<client::Loader> loader = client::MakeLoader(options, target);
  const auto write = [&](v1::EndWrite& end) {
    ZEROD_ASSIGN_OR_RETURN(*end.mutable_loaded(), loader->Run());
    return absl::OkStatus();
  };
  v1::BeginWrite begin;
  begin.set_load(true);
  begin.set_load_settings(settings);
  if (self.options.node_local_storage && self.turn != Impl::Turn::kLoadCancelled) {
    const absl::StatusOr<v1::OwnCheckpoint> own = loader->Offer();
    if (!own.ok()) return absl::IsCancelled(own.status()) ? own.status() : self.End(own.status());
    *begin.mutable_own_checkpoint() = *own;
  }
  ZEROD_ASSIGN_OR_RETURN(const v1::Written written, self.WriteRound(all, begin, write));
  return client::FromProto(written.loaded());
}

absl::StatusOr<bool> Trainer::Leave(const std::string& client_state) {
  constexpr absl::Duration kLeaveTimeout = absl::Seconds(2);
  Impl& self = *impl_;
  if (getpid() != self.pid || self.turn == Impl::Turn::kWriting) {
    ZEROD_RETURN_IF_ERROR(self.Expect(Impl::Turn::kComputing, "Leave"));
  }
  ZEROD_RETURN_IF_ERROR(CheckClientState(client_state));
  self.has_given_up = true;
  self.DropTransfers();
  // The job is to have the state, even from a trainer whose GPU hangs.
  if (self.data) self.CloseLanes(std::min(self.step_timeout(), gpu::kWorkTimeout)).IgnoreError();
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
