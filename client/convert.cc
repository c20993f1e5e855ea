#include "client/convert.h"

#include <unistd.h>

#include <numeric>

#include "client/device_buffers.h"
#include "common/checkpoint/names.h"
#include "common/hash.h"
#include "common/messages.h"
#include "common/os/host.h"
#include "common/protocol.h"
#include "common/rules.h"
#include "common/state_schema.h"
#include "common/status.h"
#include "common/tensor_set.h"
#include "common/version.h"

namespace zerod::client {

namespace {

Progress FromProto(const v1::Progress& message) {
  Progress progress{.step = message.step(),
                    .skipped_steps = message.skipped_steps(),
                    .client_state = message.client_state()};
  if (message.last_outcome() != v1::OUTCOME_UNSPECIFIED) {
    progress.last_outcome = static_cast<Outcome>(message.last_outcome());
  }
  return progress;
}

v1::TensorSet SetOf(const std::vector<uint32_t>& tensors) {
  TensorSet set;
  // An id past the limit stays past it, and takes no memory.
  for (const uint32_t tensor : tensors) set.Add(std::min<uint32_t>(tensor, kMaxTensors));
  return set.ToProto();
}

}  // namespace

absl::StatusOr<v1::Attach> MakeAttach(const TrainerOptions& options, const JobSpec& spec) {
  v1::Attach attach;
  attach.set_protocol_version(kProtocolVersion);
  attach.set_version(Version());
  attach.add_needs("gradient_access");
  if (options.deterministic) attach.add_needs("deterministic");
  if (options.replicas > 1) attach.add_needs("replicas");
  if (!options.team.empty()) attach.add_needs("teams");
  attach.set_job(options.job);
  attach.set_ephemeral(options.ephemeral);
  attach.set_launch(options.launch);
  attach.set_elastic(options.elastic);
  attach.set_always_resumes(options.always_resumes);
  attach.set_min_trainers(options.min_trainers);
  attach.set_step_timeout_s(options.step_timeout_s);
  attach.set_settings(options.settings);
  attach.set_group_settings(options.group_settings);
  attach.set_deterministic(options.deterministic);
  attach.set_replicas(options.replicas);
  attach.set_rank(options.rank);
  attach.set_team(options.team);
  attach.set_team_size(options.team_size);
  attach.set_host(HostName());
  attach.set_pid(getpid());
  attach.set_tier(static_cast<v1::Tier>(options.tier));
  attach.mutable_gpus()->Add(options.gpus.begin(), options.gpus.end());
  attach.mutable_gpu_limits()->set_allowance_bytes(options.gpu_allowance_bytes);
  attach.mutable_gpu_limits()->set_least_released_elements(options.least_released_elements);
  if (options.transport == Transport::kShm) {
    v1::ForcedTransport::Shm& shm = *attach.mutable_forced_transport()->mutable_shm();
    shm.set_host(attach.host());
    shm.set_boot_id(BootId());
  }
  const std::optional<Device::Cuda> cuda = options.device ? options.device->cuda() : std::nullopt;
  if (options.transport == Transport::kNccl && cuda) {
    // Without one, opening the lanes fails and says why.
    const absl::StatusOr<v1::DeviceInfo> info = DeviceBuffers::Describe(*cuda, /*over_nccl=*/true);
    if (info.ok()) *attach.mutable_forced_transport()->mutable_nccl() = *info;
  }
  if (options.periodic_save) {
    v1::PeriodicSave& periodic = *attach.mutable_periodic_save();
    ZEROD_ASSIGN_OR_RETURN(*periodic.mutable_directory(),
                           checkpoint::ResolveDirectory(options.periodic_save->directory));
    periodic.set_every_steps(options.periodic_save->every_steps);
    periodic.set_keep(options.periodic_save->keep);
  }
  const v1::JobSpec& job = *attach.mutable_spec() = ToProto(spec);
  if (std::ranges::any_of(spec.tensors, IsFloat8, &TensorSpec::dtype)) attach.add_needs("float8");
  if (!job.group_rules().empty()) attach.add_needs("group_rules");
  if (spec.state_precision != StatePrecision::kFp32) attach.add_needs("lean_state");
  for (const std::string_view rule : KnownRuleNames()) {
    if (job.rule().name() == rule ||
        std::ranges::count(job.group_rules(), rule, &v1::Rule::name) > 0) {
      attach.add_needs(std::string(rule));
    }
  }
  return attach;
}

v1::JobSpec ToProto(const JobSpec& spec) {
  v1::JobSpec job;
  job.set_groups(spec.groups);
  job.set_description(spec.description);
  job.set_state_precision(static_cast<v1::StatePrecision>(spec.state_precision));
  const std::vector<RuleSpec>& rules = spec.group_rules;
  if (rules.empty() ||
      (rules.size() == spec.groups && std::equal(rules.begin() + 1, rules.end(), rules.begin()))) {
    const RuleSpec& rule = rules.empty() ? spec.rule : rules.front();
    *job.mutable_rule() = MakeRule(rule.name, rule.slots);
  } else {
    for (const RuleSpec& rule : rules) *job.add_group_rules() = MakeRule(rule.name, rule.slots);
  }
  for (const TensorSpec& tensor : spec.tensors) {
    v1::TensorSpec& out = *job.add_tensors();
    out.set_name(tensor.name);
    out.mutable_aliases()->Add(tensor.aliases.begin(), tensor.aliases.end());
    out.set_kind(static_cast<v1::TensorKind>(tensor.kind));
    out.set_dtype(static_cast<v1::DType>(tensor.dtype));
    out.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
    out.set_group(tensor.group);
  }
  return job;
}

v1::Commit ToProto(const Commit& commit) {
  v1::Commit message;
  message.set_max_norm(commit.max_norm);
  for (const Hyperparameters& group : commit.groups) *message.add_groups() = zerod::ToProto(group);
  message.set_client_state(commit.client_state);
  message.set_description(commit.description);
  message.set_restates(commit.restates);
  if (commit.factors.empty() && commit.ignored.empty() && commit.kept.empty()) return message;
  v1::GradientUse& use = *message.mutable_use();
  use.mutable_factors()->Add(commit.factors.begin(), commit.factors.end());
  *use.mutable_ignored() = SetOf(commit.ignored);
  *use.mutable_kept() = SetOf(commit.kept);
  return message;
}

v1::Reopen ToProto(const Reopening& reopening) {
  v1::Reopen message;
  message.set_continues(reopening.continues);
  message.set_restarts(reopening.restarts);
  if (!reopening.cleared.empty()) {
    *message.mutable_revision()->mutable_cleared() = SetOf(reopening.cleared);
  }
  for (const Reopening::Edit& edit : reopening.edits) {
    v1::SumEdit& added = *message.mutable_revision()->add_edits();
    *added.mutable_tensors() = SetOf(edit.tensors);
    added.set_factor(edit.factor);
    added.set_low(edit.low);
    added.set_high(edit.high);
  }
  return message;
}

Norms FromProto(const v1::Norm& norm, uint64_t member_id) {
  Norms norms{norm.grad_norm(), norm.weight()};
  norms.seat.index = std::ranges::find(norm.members(), member_id) - norm.members().begin();
  norms.seat.count = norm.members_size();
  const std::vector<uint32_t> tensors = TensorSet(norm.tensors()).Ids();
  for (int i = 0; i < std::min<int64_t>(std::ssize(tensors), norm.tensor_norms_size()); ++i) {
    norms.of_tensor.emplace_hint(norms.of_tensor.end(), tensors[i], norm.tensor_norms(i));
  }
  return norms;
}

v1::Share ToProto(const Share& share) {
  v1::Share message;
  message.set_total(share.total);
  for (const auto& [index, weight] : share.micro_batches) {
    v1::Share::MicroBatch& each = *message.add_micro_batches();
    each.set_index(index);
    each.set_weight(weight);
  }
  return message;
}

v1::Push ToProto(const Contribution& contribution) {
  v1::Push push;
  push.set_first_micro_batch(contribution.first_micro_batch);
  push.set_micro_batches(contribution.micro_batches);
  push.set_weight(contribution.weight);
  push.set_scale(contribution.scale);
  push.set_in_order(contribution.in_order);
  push.set_replaces(contribution.replaces);
  return push;
}

absl::StatusOr<v1::Save> ToProto(const SaveOptions& options) {
  v1::Save save;
  ZEROD_ASSIGN_OR_RETURN(*save.mutable_directory(),
                         checkpoint::ResolveDirectory(options.directory));
  save.set_tag(options.tag);
  save.set_latest(options.latest);
  save.set_replace(options.replace);
  save.set_without_frozen(options.without_frozen);
  ZEROD_RETURN_IF_ERROR(CheckStates(options.client_state, options.user_state));
  ZEROD_RETURN_IF_ERROR(CheckDescription(options.description));
  Hasher hasher;
  for (const std::string* state : {&options.client_state, &options.user_state}) {
    hasher.Add(state->data(), state->size());
  }
  for (const auto& [tensor, values] : options.buffers) {
    hasher.Add(&tensor, sizeof(tensor));
    hasher.Add(values.data(), values.size());
  }
  save.set_states_hash(hasher.Finish());
  return save;
}

Admission FromProto(const v1::Admitted& admitted) {
  return {.member_id = admitted.member_id(),
          .trainers = admitted.trainers(),
          .needs_weights = admitted.needs_weights(),
          .is_resumed = admitted.is_resumed(),
          .must_follow = admitted.must_follow(),
          .unwritten = TensorSet(admitted.unwritten()).Ids(),
          .progress = FromProto(admitted.progress()),
          .update_counts = {admitted.update_counts().begin(), admitted.update_counts().end()},
          .last_grad_norm = admitted.last_step().grad_norm(),
          .tier = static_cast<Tier>(admitted.tier()),
          .replicas = std::max(admitted.placement().replicas(), 1U)};
}

Admission::Shard FromProto(const v1::Endpoint& daemon, const v1::ShardSize& size) {
  const auto& on_gpus = size.gpu_bytes();
  Admission::Shard shard{.address = daemon.address(),
                         .memory_bytes = size.memory_bytes(),
                         .disk_bytes = size.disk_bytes(),
                         .host = daemon.host(),
                         .gpu_bytes = std::accumulate(on_gpus.begin(), on_gpus.end(), uint64_t{0}),
                         .bytes_on_gpus = {on_gpus.begin(), on_gpus.end()},
                         .overflow_bytes = size.overflow_bytes()};
  for (const v1::Gpu& gpu : daemon.gpus()) shard.gpus.push_back(gpu.uuid());
  shard.bytes_on_gpus.resize(shard.gpus.size());
  return shard;
}

JobSpec FromProto(const v1::JobSpec& spec) {
  const auto rule_of = [](const v1::Rule& rule) {
    return RuleSpec{rule.name(), {rule.slots().begin(), rule.slots().end()}};
  };
  JobSpec job{.rule = rule_of(RuleOf(spec, 0)),
              .groups = spec.groups(),
              .state_precision = static_cast<StatePrecision>(spec.state_precision())};
  for (const v1::Rule& rule : spec.group_rules()) job.group_rules.push_back(rule_of(rule));
  for (const v1::TensorSpec& tensor : spec.tensors()) {
    job.tensors.push_back({.name = tensor.name(),
                           .shape = {tensor.shape().begin(), tensor.shape().end()},
                           .dtype = static_cast<DType>(tensor.dtype()),
                           .kind = static_cast<TensorKind>(tensor.kind()),
                           .group = tensor.group(),
                           .aliases = {tensor.aliases().begin(), tensor.aliases().end()}});
  }
  return job;
}

Loaded FromProto(const v1::Loaded& loaded) {
  std::map<std::string, std::vector<int64_t>> other_shapes;
  for (const v1::TensorSpec& other : loaded.other_shapes()) {
    other_shapes[other.name()] = {other.shape().begin(), other.shape().end()};
  }
  return {.path = loaded.path(),
          .error = zerod::FromProto(loaded.error()),
          .tensors = TensorSet(loaded.tensors()).Ids(),
          .progress = FromProto(loaded.ledger().progress()),
          .user_state = loaded.ledger().user_state(),
          .warnings = {loaded.warnings().begin(), loaded.warnings().end()},
          .lacking_slots = {loaded.lacking_slots().begin(), loaded.lacking_slots().end()},
          .other_shapes = std::move(other_shapes)};
}

Decision FromProto(const v1::Decision& decision) {
  return {.outcome = static_cast<Outcome>(decision.outcome()),
          .step = decision.step(),
          .grad_norm = decision.grad_norm(),
          .trainers = decision.trainers(),
          .changed = TensorSet(decision.changed()).Ids(),
          .reason = decision.reason(),
          .error = zerod::FromProto(decision.error()),
          .warning = decision.warning(),
          .moved = decision.moves(),
          .keeps_sums = decision.keeps_sums()};
}

}  // namespace zerod::client
