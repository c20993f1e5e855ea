#include "tests/cpp/fuzz/cluster_witness.h"

#include <algorithm>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/messages.h"
#include "server/shard/update_inputs.h"
#include "tests/cpp/commands.h"
#include "tests/cpp/fuzz/fuzzer.h"

namespace zerod::fuzz {
namespace {

using server::PeerId;

bool IsOtherTenant(const Caller& one, const Caller& other) {
  return !one.is_admin && !other.is_admin && one.name != other.name;
}

void RequireNoTrace(const Caller& caller, absl::string_view bytes) {
  for (const Caller& other : Callers()) {
    Require(!IsOtherTenant(caller, other) || !absl::StrContains(bytes, other.name), caller.name,
            " is told of ", other.name, ": ", bytes);
  }
}

// Returns its bytes.
std::string RequireReadable(const google::protobuf::Message& message) {
  std::string bytes = message.SerializeAsString();
  if (!std::unique_ptr<google::protobuf::Message>(message.New())->ParseFromString(bytes)) {
    Violate("its receiver cannot parse " + message.DebugString());
  }
  return bytes;
}

// Operators print a status on their terminals.
void RequirePlainText(const google::protobuf::Message& message) {
  using Field = google::protobuf::FieldDescriptor;
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const Field*> fields;
  reflection.ListFields(message, &fields);
  for (const Field* field : fields) {
    const bool is_list = field->is_repeated();
    for (int i = 0; i < (is_list ? reflection.FieldSize(message, field) : 1); ++i) {
      if (field->type() == Field::TYPE_MESSAGE) {
        RequirePlainText(is_list ? reflection.GetRepeatedMessage(message, field, i)
                                 : reflection.GetMessage(message, field));
      } else if (field->type() == Field::TYPE_STRING) {
        const std::string text = is_list ? reflection.GetRepeatedString(message, field, i)
                                         : reflection.GetString(message, field);
        Require(std::ranges::none_of(text, absl::ascii_iscntrl), field->full_name(),
                " has control characters");
      }
    }
  }
}

}  // namespace

const std::array<Caller, 3>& Callers() {
  static const std::array<Caller, 3> callers{
      {{"Operator", true}, {"Alice", false}, {"Roberta", false}}};
  return callers;
}

void Witness::OnOpened(PeerId peer, ClusterInput::Role role, const Caller& caller) {
  streams_[peer] = {role, caller};
}

void Witness::NoteJobs(const v1::ClusterStatus& status) {
  std::erase_if(owner_by_name_, [&](const auto& entry) {
    return std::ranges::count(status.jobs(), entry.first, &v1::JobStatus::name) == 0;
  });
}

void Witness::See(const server::Outbox& outbox, const Caller& actor) {
  for (const auto& [peer, command] : test::CommandsOf(outbox)) SeeCommand(peer, command, actor);
  for (const auto& [peer, message] : outbox.to_trainers) SeeMessage(peer, message);
  for (const auto& [peers, message] : outbox.to_many_trainers) {
    for (const PeerId peer : peers) SeeMessage(peer, message);
  }
  for (const auto& [peer, event] : outbox.to_readers) SeeEvent(peer, event);
  // A stopping daemon goes when its last job lets it, and that may end anyone's stream.
  const bool daemon_goes = std::ranges::any_of(outbox.ended, [&](const auto& end) {
    return streams_.at(end.first).role == ClusterInput::ROLE_DAEMON;
  });
  for (const auto& [peer, why] : outbox.ended) {
    const Caller& caller = streams_.at(peer).caller;
    RequireNoTrace(caller, why.message());
    Require(daemon_goes || !IsOtherTenant(actor, caller), actor.name, " ends a stream of ",
            caller.name, "'s");
    if (absl::IsPermissionDenied(why)) Reach("a tenant is kept out");
  }
}

void Witness::See(const v1::ClusterStatus& status, const Caller& caller) const {
  RequireNoTrace(caller, RequireReadable(status));
  RequirePlainText(status);
  for (const v1::JobStatus& job : status.jobs()) {
    Require(caller.MayReach(owner_by_name_.at(job.name())), caller.name, " sees job ", job.name());
  }
}

void Witness::CheckDelivery(PeerId peer, ClusterInput::Role role,
                            const google::protobuf::Message& message,
                            const v1::Stamp& stamp) const {
  const Stream& stream = streams_.at(peer);
  Require(stream.role == role, "a message goes to a stream of another kind");
  RequireNoTrace(stream.caller, RequireReadable(message));
  if (const auto job = jobs_.find(stamp.job_id()); job != jobs_.end()) {
    Require(stream.caller.MayReach(job->second.owner), stream.caller.name, " hears of a job of ",
            job->second.owner, "'s");
  }
}

// A daemon gives up a shard whose command it refuses, so no client may cause such a one.
void Witness::SeeCommand(PeerId daemon, const v1::DaemonCommand& command, const Caller& actor) {
  if (daemon == 0) return;  // stands for one that is away
  const v1::Stamp& stamp = command.stamp();
  CheckDelivery(daemon, ClusterInput::ROLE_DAEMON, command, stamp);
  if (command.has_create_shard()) SeeCreation(stamp, command.create_shard(), actor);
  if (stamp.job_id().empty() || command.has_drop_shard()) return;

  Job& job = jobs_.at(stamp.job_id());
  Require(actor.MayReach(job.owner) || !command.has_update(), actor.name, " updates a job of ",
          job.owner, "'s");
  v1::Stamp& last = shard_stamps_[{daemon, stamp.job_id()}];
  Require(stamp.term() >= last.term() && stamp.attempt() >= last.attempt(), "a stamp goes back");
  Require(!command.has_update() || command.update().attempt() < stamp.attempt(),
          "an update leaves its attempt open");
  last = stamp;
  if (command.has_replace_shard() && job.successor) {
    if (command.replace_shard().commit()) job.layout = *job.successor;
    job.successor.reset();
  }
  if (command.has_update() || command.has_probe()) {
    RequireOk(server::UpdateInputs::Create(
        job.layout, command.has_probe() ? command.probe() : command.update(), command.has_probe()));
  }
  if (command.roster().has_revision()) {
    RequireOk(CheckRevision(job.layout, command.roster().revision()));
    Reach("sums are revised");
  }
  if (command.update().has_kept()) Reach("sums are kept");
  if (command.has_assign_roles()) {
    RequireOk(ChunkOwners::Create(job.layout, command.assign_roles().placement()));
    Reach("copies get new roles");
  }
  if (command.has_probe()) Reach("shards are probed");
  if (command.has_park()) Reach("shards are parked");
}

void Witness::SeeCreation(const v1::Stamp& stamp, const v1::CreateShard& create,
                          const Caller& actor) {
  const Layout layout = RequireOk(Layout::Create(create.spec()));
  RequireOk(ChunkOwners::Create(layout, create.placement()));
  // After a rollback a job has a new id, but its old name and owner.
  const std::string& owner = owner_by_name_.try_emplace(create.job(), actor.name).first->second;
  Require(create.placement().owner().name() == owner, "shards are told of another owner");
  Job& job = jobs_.try_emplace(stamp.job_id(), Job{.owner = owner, .layout = layout}).first->second;
  if (!create.sources().empty()) job.successor = layout;
  if (create.has_donors()) Reach("chunks move");
  if (create.tier() != v1::TIER_CPU) Reach("a job is on " + v1::Tier_Name(create.tier()));
}

void Witness::SeeMessage(PeerId trainer, const v1::CoordinatorMessage& message) {
  CheckDelivery(trainer, ClusterInput::ROLE_TRAINER, message, message.stamp());
  const uint64_t attempt = message.stamp().attempt();
  const bool keeps_attempt =
      message.has_stamp() && std::exchange(attempt_of_[trainer], attempt) == attempt;
  if (message.has_decision()) {
    const std::tuple told{message.decision().outcome(), message.decision().step()};
    auto& decisions = jobs_.at(message.stamp().job_id()).decisions;
    // A decision carries the next stamp. Only a broken team hears one before the attempt ends.
    const uint64_t next_attempt = attempt + (keeps_attempt ? 1 : 0);
    Require(!keeps_attempt || message.decision().outcome() == v1::OUTCOME_VOID,
            "an attempt counts, but does not end");
    Require(decisions.try_emplace(next_attempt, told).first->second == told,
            "an attempt is decided in two ways");
    Reach("an attempt ends " + v1::Outcome_Name(message.decision().outcome()));
  }
  if (message.has_reopened()) Reach("an attempt is reopened");
  if (message.has_written()) Reach("tensors are written");
  if (!message.written().loaded().path().empty()) Reach("a checkpoint is loaded");
  if (message.amended().has_admitted()) Reach("a job is amended");
  if (!message.admitted().restore_from().empty()) Reach("a job is rolled back");
}

void Witness::SeeEvent(PeerId reader, const v1::ReaderEvent& event) const {
  CheckDelivery(reader, ClusterInput::ROLE_READER, event, event.pinned().stamp());
  if (event.has_pinned()) Reach("a snapshot is pinned");
  if (event.command().has_publish()) Reach("a client publishes");
  if (!event.saved().path().empty() && !event.saved().has_error()) Reach("a checkpoint is saved");
  if (event.saved().has_error()) Reach("a save fails");
}

}  // namespace zerod::fuzz
