#include "client/convert.h"

#include <unistd.h>

#include "common/messages.h"
#include "common/os/host.h"
#include "common/protocol.h"
#include "common/rules.h"
#include "common/tensor_set.h"

namespace zerod::client {

v1::Attach MakeAttach(const TrainerOptions& options, const JobSpec& spec) {
  v1::Attach attach;
  attach.set_protocol_version(kProtocolVersion);
  attach.set_job(options.job);
  attach.set_ephemeral(options.ephemeral);
  attach.set_launch(options.launch);
  attach.set_elastic(options.elastic);
  attach.set_min_trainers(options.min_trainers);
  attach.set_step_timeout_s(options.step_timeout_s);
  attach.set_settings(options.settings);
  attach.set_rank(options.rank);
  attach.set_host(HostName());
  attach.set_pid(getpid());
  v1::JobSpec& job = *attach.mutable_spec();
  job.set_groups(spec.groups);
  job.mutable_rule()->set_name(spec.rule.name);
  job.mutable_rule()->mutable_slots()->Add(spec.rule.slots.begin(), spec.rule.slots.end());
  for (const TensorSpec& tensor : spec.tensors) {
    v1::TensorSpec& out = *job.add_tensors();
    out.set_name(tensor.name);
    out.mutable_aliases()->Add(tensor.aliases.begin(), tensor.aliases.end());
    out.set_kind(static_cast<v1::TensorKind>(tensor.kind));
    out.set_dtype(static_cast<v1::DType>(tensor.dtype));
    out.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
    out.set_group(tensor.group);
  }
  return attach;
}

v1::Commit ToProto(const Commit& commit) {
  v1::Commit message;
  message.set_max_norm(commit.max_norm);
  for (const Hyperparameters& group : commit.groups) *message.add_groups() = zerod::ToProto(group);
  message.set_client_state(commit.client_state);
  return message;
}

Admission FromProto(const v1::Admitted& admitted) {
  const v1::Progress& progress = admitted.progress();
  Admission admission{.member_id = admitted.member_id(),
                      .trainers = admitted.trainers(),
                      .needs_weights = admitted.needs_weights(),
                      .step = progress.step(),
                      .skipped_steps = progress.skipped_steps(),
                      .client_state = progress.client_state()};
  if (progress.last_outcome() != v1::OUTCOME_UNSPECIFIED)
    admission.last_outcome = static_cast<Outcome>(progress.last_outcome());
  return admission;
}

Decision FromProto(const v1::Decision& decision) {
  return {.outcome = static_cast<Outcome>(decision.outcome()),
          .step = decision.step(),
          .grad_norm = decision.grad_norm(),
          .trainers = decision.trainers(),
          .changed = TensorSet(decision.changed()).Ids(),
          .reason = decision.reason(),
          .error = zerod::FromProto(decision.error())};
}

}  // namespace zerod::client
