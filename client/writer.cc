#include "client/writer.h"

#include "client/convert.h"
#include "client/loader.h"
#include "common/messages.h"
#include "common/text.h"

namespace zerod::client {

absl::StatusOr<std::vector<uint32_t>> Writer::Write(
    std::span<const uint32_t> tensors, const std::function<absl::Status(uint32_t)>& produce,
    const WriteOptions& options) {
  TensorSet offer;
  for (uint32_t tensor : tensors) {
    ZEROD_RETURN_IF_ERROR(session_.layout().Find(tensor).status());
    offer.Add(tensor);
  }
  ZEROD_RETURN_IF_ERROR(session_.status());
  const auto put = [&](v1::EndWrite& end) {
    for (const auto& [tensor, count] : options.update_counts) {
      if (grant_->Has(tensor)) (*end.mutable_update_counts())[tensor] = count;
    }
    for (const auto ids = grant_->Ids(); produced_ < ids.size(); ++produced_) {
      ZEROD_RETURN_IF_ERROR(produce(ids[produced_]));
      ZEROD_RETURN_IF_ERROR(session_.status());
    }
    return absl::OkStatus();
  };
  v1::BeginWrite begin;
  begin.set_is_negligible(options.is_negligible);
  if (options.proposal != nullptr) begin.set_proposal(options.proposal->digest);
  ZEROD_ASSIGN_OR_RETURN(const v1::Written written, Round(offer, std::move(begin), put));
  if (options.proposal != nullptr) options.proposal->is_shared = !written.proposals_differ();
  return TensorSet(written.tensors()).Ids();
}

absl::Status Writer::Put(const ConstView& view, const std::string& slot) {
  ZEROD_RETURN_IF_ERROR(session_.status());
  if (step_.phase() != Phase::kWriting || !grant_ || !grant_->Has(view.tensor)) {
    return Refused("Put is only for the tensors that Write asks for");
  }
  return session_.Put(view, slot);
}

absl::StatusOr<Loaded> Writer::Load(const LoadOptions& options, const v1::Lineage* rolls_back) {
  const std::string settings = absl::StrCat(
      options.tag.empty() ? "the latest" : "'" + options.tag + "'",
      options.strict ? "" : " loosely", options.optimizer_state ? "" : " without optimizer states",
      options.progress ? "" : " without progress", options.settings.empty() ? "" : " ",
      options.settings);
  if (const absl::Status status = CheckName("the tag", settings); !status.ok()) {
    return Loaded{.error = status};
  }
  const bool is_repeated = step_.phase() == Phase::kLoadCancelled;
  ZEROD_RETURN_IF_ERROR(session_.status());
  if (!is_repeated) ZEROD_RETURN_IF_ERROR(step_.ExpectWeights("Load"));
  const LoadTarget target{
      .job = session_.job(),
      .put = [this](const ConstView& view, const std::string& slot) { return Put(view, slot); },
      .check = [this] { return session_.CheckWait(); },
      .step_timeout = session_.step_timeout(),
      .rolls_back = rolls_back};
  const std::unique_ptr<Loader> loader = MakeLoader(options, target);
  const auto put = [&](v1::EndWrite& end) {
    ZEROD_ASSIGN_OR_RETURN(*end.mutable_loaded(), loader->Run());
    return absl::OkStatus();
  };
  v1::BeginWrite begin;
  begin.set_load(true);
  begin.set_load_settings(settings);
  if (session_.options().node_local_storage && !is_repeated) {
    const absl::StatusOr<v1::OwnCheckpoint> own = loader->Offer();
    if (!own.ok())
      return absl::IsCancelled(own.status()) ? own.status() : session_.End(own.status());
    *begin.mutable_own_checkpoint() = *own;
  }
  const TensorSet all = TensorSet::All(session_.layout().tensors().size());
  ZEROD_ASSIGN_OR_RETURN(const v1::Written written, Round(all, std::move(begin), put));
  return FromProto(written.loaded());
}

absl::StatusOr<v1::Written> Writer::Round(const TensorSet& offer, v1::BeginWrite begin,
                                          const PutGrant& put) {
  const Phase cancelled = begin.load() ? Phase::kLoadCancelled : Phase::kWriteCancelled;
  if (step_.phase() != cancelled) {
    ZEROD_RETURN_IF_ERROR(step_.Expect(Phase::kComputing, "Write"));
    if (!step_.has_weights() && offer.Ids().size() != session_.layout().tensors().size()) {
      return Invalid("a new job's first Write must offer every tensor");
    }
    ZEROD_RETURN_IF_ERROR(session_.Quiesce());
    *begin.mutable_tensors() = offer.ToProto();
    v1::TrainerMessage message;
    *message.mutable_begin_write() = std::move(begin);
    session_.Send(std::move(message));
  }
  const uint64_t attempt = session_.attempt();
  step_.BeginWrite();
  absl::StatusOr<v1::Written> written = TakeGrants(put);
  if (written.ok()) {
    const auto& counts = written->update_counts();
    if (!counts.empty()) update_counts_.assign(counts.begin(), counts.end());
    step_.EndWrite(/*is_new_attempt=*/session_.attempt() != attempt);
    return written;
  }
  step_.CancelWrite(cancelled);
  return absl::IsCancelled(written.status()) ? written.status() : session_.End(written.status());
}

absl::StatusOr<v1::Written> Writer::TakeGrants(const PutGrant& put) {
  while (true) {
    if (!grant_) {
      ZEROD_ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, session_.Await());
      if (answer.has_written()) return answer.written();
      if (!answer.has_write_grant()) return session_.OutOfOrder();
      grant_ = TensorSet(answer.write_grant().tensors());
      produced_ = 0;
    }
    v1::TrainerMessage message;
    ZEROD_RETURN_IF_ERROR(put(*message.mutable_end_write()));
    ZEROD_RETURN_IF_ERROR(session_.Quiesce());
    grant_.reset();
    session_.Send(std::move(message));
  }
}

}  // namespace zerod::client
