#include "common/messages.h"

#include <algorithm>
#include <cmath>

#include "common/checkpoint/lineage.h"
#include "common/checkpoint/names.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/tensor_set.h"
#include "common/text.h"
#include "common/version.h"

namespace zerod {
namespace {

absl::Status CheckTrainable(const Layout& layout, const TensorSet& tensors) {
  for (const uint32_t id : tensors.Ids()) {
    ZEROD_ASSIGN_OR_RETURN(const TensorLayout* tensor, layout.Find(id));
    if (!tensor->trainable()) return Invalid("'", tensor->name(), "' has no gradient");
  }
  return absl::OkStatus();
}

}  // namespace

v1::Error ToProto(const absl::Status& status) {
  v1::Error error;
  error.set_code(status.raw_code());
  error.set_message(std::string(status.message()));
  return error;
}

absl::Status FromProto(const v1::Error& error) {
  return {static_cast<absl::StatusCode>(error.code()), error.message()};
}

v1::Box ToProto(const Box& box) {
  v1::Box message;
  message.mutable_offset()->Add(box.offset.begin(), box.offset.end());
  message.mutable_extent()->Add(box.extent.begin(), box.extent.end());
  return message;
}

Box FromProto(const v1::Box& box) {
  return {{box.offset().begin(), box.offset().end()}, {box.extent().begin(), box.extent().end()}};
}

bool SameStamp(const v1::Stamp& a, const v1::Stamp& b) {
  return a.job_id() == b.job_id() && a.term() == b.term() && a.attempt() == b.attempt();
}

bool IsBefore(const v1::Stamp& a, const v1::Stamp& b) {
  return std::pair(a.term(), a.attempt()) < std::pair(b.term(), b.attempt());
}

absl::Status CheckAttach(const v1::Attach& attach) {
  ZEROD_RETURN_IF_ERROR(
      CheckProtocol("the client", attach.protocol_version(), attach.version(), "the daemons"));
  ZEROD_RETURN_IF_ERROR(CheckName("the job's name", attach.job()));
  ZEROD_RETURN_IF_ERROR(CheckDescription(attach.spec().description()));
  ZEROD_RETURN_IF_ERROR(TensorNames::Of(attach.spec()).CheckLimits());
  ZEROD_RETURN_IF_ERROR(CheckName("the host's name", attach.host()));
  for (const std::string& feature : attach.needs()) {
    ZEROD_RETURN_IF_ERROR(CheckName("a feature", feature));
  }
  if (!attach.launch().empty()) ZEROD_RETURN_IF_ERROR(CheckName("the launch", attach.launch()));
  if (!attach.settings().empty()) ZEROD_RETURN_IF_ERROR(CheckName("settings", attach.settings()));
  if (!attach.group_settings().empty()) {
    ZEROD_RETURN_IF_ERROR(CheckName("the groups' settings", attach.group_settings()));
  }
  constexpr size_t kMaxForcedTransportBytes = 1024;
  if (attach.forced_transport().ByteSizeLong() > kMaxForcedTransportBytes) {
    return Invalid("the forced transport has more than ", kMaxForcedTransportBytes, " bytes");
  }
  if (attach.min_trainers() == 0 || attach.min_trainers() > kMaxTrainers) {
    return Invalid("min_trainers is ", attach.min_trainers(), "; it must be 1 to ", kMaxTrainers);
  }
  if (!attach.team().empty()) {
    ZEROD_RETURN_IF_ERROR(CheckName("the team", attach.team()));
    if (attach.team_size() == 0 || attach.team_size() > kMaxTrainers) {
      return Invalid("team_size is ", attach.team_size(), "; it must be 1 to ", kMaxTrainers);
    }
  }
  if (!(attach.step_timeout_s() > 0)) {
    return Invalid("step_timeout_s is ", attach.step_timeout_s(), "; it must be above 0");
  }
  if (attach.replicas() > kMaxReplicas) {
    return Invalid("replicas is ", attach.replicas(), "; the limit is ", kMaxReplicas);
  }
  if (!v1::Tier_IsValid(attach.tier())) return Invalid("the tier is unknown");
  if (static_cast<uint32_t>(attach.gpus_size()) > kMaxTrainers) return Invalid("too many GPUs");
  if (!attach.has_periodic_save()) return absl::OkStatus();
  if (attach.periodic_save().every_steps() == 0) return Invalid("every_steps must be above 0");
  return checkpoint::CheckDirectory(attach.periodic_save().directory());
}

absl::Status CheckShare(const v1::Share& share) {
  if (share.total() == 0 || share.total() > kMaxMicroBatches) {
    return Invalid("a step cannot have ", share.total(), " micro-batches");
  }
  int64_t last = -1;
  for (const v1::Share::MicroBatch& each : share.micro_batches()) {
    if (std::exchange(last, each.index()) >= each.index() || each.index() >= share.total()) {
      return Invalid("a share's micro-batches must ascend, below ", share.total());
    }
    ZEROD_RETURN_IF_ERROR(CheckSealedWeight(each.weight()));
  }
  return absl::OkStatus();
}

absl::Status CheckSealedWeight(double weight) {
  if (weight == 0 || (weight >= kMinWeight && weight <= kMaxWeight * kMaxWeight)) {
    return absl::OkStatus();
  }
  return Invalid("the weights of a step cannot add up to ", weight);
}

absl::Status CheckClientState(const std::string& state) {
  if (state.size() <= kMaxClientStateBytes) return absl::OkStatus();
  return Invalid("the client state has ", state.size(), " bytes; the limit is ",
                 kMaxClientStateBytes);
}

absl::Status CheckRemark(const char* what, const std::string& text) {
  constexpr size_t kMaxRemarkBytes = 4 * kMaxPathBytes;
  if (text.size() <= kMaxRemarkBytes) return absl::OkStatus();
  return Invalid(what, " has ", text.size(), " bytes; the limit is ", kMaxRemarkBytes);
}

absl::Status CheckCommit(const Layout& layout, const v1::Commit& commit) {
  if (!(commit.max_norm() >= 0)) {
    return Invalid("the clip limit is ", commit.max_norm(), "; it must be at least 0");
  }
  ZEROD_RETURN_IF_ERROR(CheckClientState(commit.client_state()));
  ZEROD_RETURN_IF_ERROR(CheckDescription(commit.description()));
  if (!commit.abandon().empty()) {
    ZEROD_RETURN_IF_ERROR(CheckName("the reason to abandon", commit.abandon()));
  }
  if (static_cast<uint32_t>(commit.groups_size()) != layout.schema().groups()) {
    return Invalid("got hyperparameters for ", commit.groups_size(),
                   " parameter groups, but the job has ", layout.schema().groups());
  }
  for (int group = 0; group < commit.groups_size(); ++group) {
    const absl::Status status = layout.schema().RuleOf(group).Read(commit.groups(group)).status();
    if (!status.ok()) return Annotate(status, absl::StrCat("parameter group ", group));
  }
  const v1::GradientUse& use = commit.use();
  if (std::cmp_greater(use.factors_size(), layout.tensors().size())) {
    return Invalid("a commit has more factors than the job has tensors");
  }
  ZEROD_RETURN_IF_ERROR(CheckTrainable(layout, TensorSet(use.ignored())));
  return CheckTrainable(layout, TensorSet(use.kept()));
}

absl::Status CheckRevision(const Layout& layout, const v1::Revision& revision) {
  // It is passed on in a roster, which must fit in a control message too.
  if (revision.ByteSizeLong() > kMaxRevisionBytes ||
      std::cmp_greater(revision.edits_size(), layout.tensors().size())) {
    return Invalid("a revision has too many edits; give more tensors the same factor and bounds");
  }
  TensorSet named(revision.cleared());
  for (const v1::SumEdit& edit : revision.edits()) {
    const TensorSet tensors(edit.tensors());
    if (!named.Intersect(tensors).Empty()) return Invalid("a revision names a tensor twice");
    if (!(std::isfinite(edit.factor()) && edit.low() <= 0 && edit.high() >= 0)) {
      return Invalid("an edit of sums needs a finite factor, and bounds that include 0");
    }
    named.Add(tensors);
  }
  return CheckTrainable(layout, named);
}

absl::StatusOr<Layout> CheckAmend(const v1::JobSpec& present, const v1::Amend& amend) {
  ZEROD_RETURN_IF_ERROR(CheckDescription(amend.spec().description()));
  ZEROD_RETURN_IF_ERROR(TensorNames::Of(amend.spec()).CheckLimits());
  ZEROD_ASSIGN_OR_RETURN(Layout layout, Layout::Create(amend.spec()));
  if (amend.sources_size() != amend.spec().tensors_size()) {
    return Invalid("an amendment needs one source for each tensor");
  }
  std::vector<bool> kept(present.tensors_size());
  for (int id = 0; id < amend.sources_size(); ++id) {
    const int source = amend.sources(id);
    const v1::TensorSpec& now = amend.spec().tensors(id);
    if (source == -1) continue;
    if (source < 0 || source >= present.tensors_size() || kept[source]) {
      return Invalid("the source of '", now.name(), "' does not exist, or is named twice");
    }
    kept[source] = true;
    const v1::TensorSpec& was = present.tensors(source);
    if (now.dtype() != was.dtype() || now.chunk_elements() != was.chunk_elements() ||
        !std::ranges::equal(now.shape(), was.shape()) ||
        (now.kind() == v1::TENSOR_KIND_BUFFER) != (was.kind() == v1::TENSOR_KIND_BUFFER)) {
      return Invalid("'", was.name(),
                     "' cannot change its dtype or shape, or whether it is a buffer");
    }
    if (was.kind() != v1::TENSOR_KIND_TRAINABLE || now.kind() != was.kind()) continue;
    const GroupRule& rule = layout.tensors()[id].rule();
    if (const v1::Rule& old = RuleOf(present, was.group());
        old.name() == rule.name && !rule.LackingSlots(old).empty()) {
      return Invalid("a rule can only gain slots, but '", was.name(), "' would go from ",
                     ToString(old), " to ", rule.text);
    }
  }
  return layout;
}

absl::Status CheckLoaded(const Layout& layout, const v1::Loaded& loaded) {
  const size_t tensors = layout.tensors().size();
  const size_t counts = loaded.ledger().update_counts_size();
  if (!TensorSet(loaded.tensors()).Within(tensors) || (counts != 0 && counts != tensors)) {
    return Invalid("what was loaded does not fit the job");
  }
  ZEROD_RETURN_IF_ERROR(CheckRemark("the checkpoint's path", loaded.path()));
  const v1::Progress& progress = loaded.ledger().progress();
  const auto& updates = loaded.ledger().update_counts();
  if (progress.step() > kMaxCount || progress.skipped_steps() > progress.step() ||
      std::any_of(updates.begin(), updates.end(),
                  [](uint64_t count) { return count > kMaxCount; }) ||
      !v1::Outcome_IsValid(progress.last_outcome()) ||
      progress.last_outcome() == v1::OUTCOME_VOID) {
    return Invalid("no job can have the progress that was loaded");
  }
  ZEROD_RETURN_IF_ERROR(checkpoint::CheckLineage(loaded.ledger().lineage()));
  return CheckStates(progress.client_state(), loaded.ledger().user_state());
}

absl::Status CheckOpenRead(const v1::OpenRead& open) {
  ZEROD_RETURN_IF_ERROR(
      CheckProtocol("the client", open.protocol_version(), open.version(), "the daemons"));
  ZEROD_RETURN_IF_ERROR(CheckName("the job's name", open.job()));
  if (!(open.timeout_s() > 0)) return Invalid("the timeout must be above 0");
  if (open.purpose_case() == v1::OpenRead::PURPOSE_NOT_SET) return Invalid("no purpose is given");
  if (!open.has_save()) return absl::OkStatus();
  const v1::Save& save = open.save();
  ZEROD_RETURN_IF_ERROR(checkpoint::CheckDirectory(save.directory()));
  return save.tag().empty() ? absl::OkStatus() : checkpoint::CheckTag(save.tag());
}

absl::Status CheckStates(const std::string& client_state, const std::string& user_state) {
  if (user_state.size() <= kMaxUserStateBytes) return CheckClientState(client_state);
  return Invalid("the state to save takes ", FormatBytes(user_state.size()), "; the limit is ",
                 FormatBytes(kMaxUserStateBytes),
                 ", so keep large tensors as buffers of the model");
}

absl::Status CheckBuffers(const Layout& layout,
                          const google::protobuf::Map<uint32_t, std::string>& buffers) {
  size_t total_bytes = 0;
  for (const auto& [id, values] : buffers) {
    if (id >= layout.tensors().size() || layout.tensors()[id].kind() != v1::TENSOR_KIND_BUFFER) {
      return Invalid("tensor ", id, " is not a buffer");
    }
    const TensorLayout& tensor = layout.tensors()[id];
    if (values.empty() || values.size() != tensor.elements() * SizeBytes(tensor.dtype())) {
      return Invalid("the values of '", tensor.name(), "' have the wrong size");
    }
    total_bytes += values.size();
  }
  if (total_bytes <= kMaxChangedBuffersBytes) return absl::OkStatus();
  return Invalid("the changed buffers take ", FormatBytes(total_bytes), "; the limit is ",
                 FormatBytes(kMaxChangedBuffersBytes));
}

absl::Status CheckDescription(const std::string& description) {
  if (description.size() <= kMaxDescriptionBytes) return absl::OkStatus();
  return Invalid("the model's description takes ", FormatBytes(description.size()),
                 "; the limit is ", FormatBytes(kMaxDescriptionBytes));
}

bool IsAnotherGpuToNccl(const v1::DeviceInfo& trainer, const std::string& gpu,
                        const std::string& host_id) {
  return gpu != trainer.gpu() || host_id != trainer.nccl_host_id();
}

}  // namespace zerod
