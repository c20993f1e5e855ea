#include "server/shard/command_handler.h"

#include "common/messages.h"
#include "server/shard/shard_file.h"

namespace zerod::server {
namespace {

bool PreparesChange(const v1::DaemonCommand& command) {
  return command.has_measure() || command.has_create_shard() || !command.roster().writers().empty();
}

}  // namespace

bool OutdatesSavedState(const v1::DaemonCommand& command, bool is_journaled) {
  // Without a journal, trainers may hear of a change that no shard gets. A shard that outlasted the
  // coordinator would then roll the job back without their knowing.
  if (!is_journaled && PreparesChange(command)) return true;
  return command.has_update() || command.replace_shard().commit() ||
         ((command.has_roster() || command.has_park()) && !command.is_unchanged());
}

bool CommandHandler::Outdates(const v1::DaemonCommand& command) const {
  // A sealed file's shard is sent the pending command, so the file must go before the next one.
  return OutdatesSavedState(command, is_journaled()) ||
         (file_ == File::kSealed && PreparesChange(command));
}

absl::Status CommandHandler::Execute(const v1::DaemonCommand& command) {
  v1::DaemonMessage answer;
  *answer.mutable_stamp() = command.stamp();
  absl::Status loss = Outdates(command) ? ForgetFile() : absl::OkStatus();
  if (loss.ok() && command.has_create_shard()) {
    *answer.mutable_shard_created()->mutable_error() = ToProto(Create(command));
  } else if (loss.ok() && shard_) {
    loss = Apply(command, answer);
  }
  if (!loss.ok()) *answer.mutable_shard_lost() = ToProto(loss);
  if (!command.has_snapshot()) {
    is_sealed_ = command.has_measure() || (is_sealed_ && SameStamp(stamp_, command.stamp()));
    stamp_ = command.stamp();
  }
  const bool may_resize =
      command.has_create_shard() || command.has_replace_shard() || command.has_park();
  if (may_resize && !successor_) ResetClaim();
  if (!loss.ok()) shard_->Shut();
  if (answer.body_case() != v1::DaemonMessage::BODY_NOT_SET) hooks_.tell(answer);
  if (command.confirm() && loss.ok()) {
    answer.set_confirmed(true);
    hooks_.tell(answer);
  }
  return loss;
}

absl::Status CommandHandler::Create(const v1::DaemonCommand& command) {
  v1::CreateShard create = command.create_shard();
  successor_.reset();
  const v1::Stamp& stamp = command.stamp();
  ZEROD_ASSIGN_OR_RETURN(auto made,
                         Shard::Create(stamp, create, resources_, hooks_.tell, shard_.get()));
  if (!create.ephemeral()) {
    ZEROD_RETURN_IF_ERROR(claim_.Raise(stamp.job_id(), MostSavedBytes(create, made->store())));
  }
  if (create.has_donors() && create.placement().replicas() <= 1) {
    ZEROD_RETURN_IF_ERROR(FetchFromDonors(made->store(), stamp, create, Dialer()));
  }
  create.clear_sources();
  create.clear_donors();
  (shard_ ? successors_description_ : *description_.mutable_shard()) = std::move(create);
  (shard_ ? successor_ : shard_) = std::move(made);
  if (!successor_) ResetReplicator();
  hooks_.publish(shard_);
  return absl::OkStatus();
}

absl::Status CommandHandler::Apply(const v1::DaemonCommand& command, v1::DaemonMessage& answer) {
  switch (command.body_case()) {
    case v1::DaemonCommand::kRoster:
      description_.clear_stamp();
      is_computing_ = command.roster().writers().empty();
      return shard_->SetRoster(command.stamp(), command.roster());
    case v1::DaemonCommand::kUpdate:
      is_computing_ = true;
      return shard_->Update(command.stamp(), command.update());
    case v1::DaemonCommand::kMeasure:
      return Measure(command, answer);
    case v1::DaemonCommand::kProbe: {
      ZEROD_ASSIGN_OR_RETURN(*answer.mutable_tensor_norms(), shard_->Probe(command.probe()));
      return absl::OkStatus();
    }
    case v1::DaemonCommand::kReplaceShard:
      if (successor_ && command.replace_shard().commit()) return ReplaceShard(answer);
      successor_.reset();
      return absl::OkStatus();
    case v1::DaemonCommand::kAssignRoles:
      return AssignRoles(command);
    case v1::DaemonCommand::kPark:
      answer.set_parked(true);
      return Park(command.stamp());
    case v1::DaemonCommand::kSnapshot:
      shard_->Execute(command.snapshot());
      return absl::OkStatus();
    default:
      return absl::OkStatus();
  }
}

absl::Status CommandHandler::ReplaceShard(v1::DaemonMessage& answer) {
  replicator_.reset();
  filling_for_.reset();
  is_computing_ = false;
  absl::Status status = successor_->Inherit(*shard_);
  shard_ = std::exchange(successor_, nullptr);
  *description_.mutable_shard() = std::move(successors_description_);
  hooks_.publish(status.ok() ? shard_ : nullptr);
  ResetReplicator();
  answer.mutable_shard_created();
  return status;
}

absl::Status CommandHandler::Measure(const v1::DaemonCommand& command, v1::DaemonMessage& answer) {
  is_computing_ = false;
  ZEROD_ASSIGN_OR_RETURN(v1::Measurement measurement,
                         shard_->Measure(command.stamp().attempt(), command.measure()));
  const absl::Status sent = replicator_ ? replicator_->Forward(command.stamp()) : absl::OkStatus();
  if (!sent.ok()) {
    measurement.Clear();
    *measurement.mutable_unforwarded() = ToProto(sent);
  }
  *answer.mutable_measurement() = std::move(measurement);
  return absl::OkStatus();
}

absl::Status CommandHandler::AssignRoles(const v1::DaemonCommand& command) {
  const v1::AssignRoles& assign_roles = command.assign_roles();
  ZEROD_RETURN_IF_ERROR(
      shard_->store().AssignRoles(assign_roles.placement(), assign_roles.daemon()));
  *description_.mutable_shard()->mutable_placement() = assign_roles.placement();
  description_.mutable_shard()->set_daemon(assign_roles.daemon());
  ResetReplicator();
  // Under a new stamp, the fill waits for the Roster.
  is_computing_ &= SameStamp(command.stamp(), stamp_);
  filling_for_.reset();
  if (replicator_ && !replicator_->is_filled()) filling_for_ = command.stamp();
  return absl::OkStatus();
}

absl::Status CommandHandler::Park(const v1::Stamp& stamp) {
  successor_.reset();
  replicator_.reset();
  filling_for_.reset();
  is_computing_ = false;
  ZEROD_RETURN_IF_ERROR(shard_->Park(stamp));
  *description_.mutable_stamp() = stamp;
  return absl::OkStatus();
}

void CommandHandler::ResetReplicator() {
  if (description_.shard().placement().replicas() <= 1) return;
  replicator_.emplace(shard_->store(), description_.shard(), Dialer());
}

void CommandHandler::ResetClaim() {
  const bool is_kept = shard_ && !is_ephemeral();
  claim_.Set(stamp_.job_id(), is_kept ? MostSavedBytes(description_.shard(), shard_->store()) : 0);
}

bool CommandHandler::WantsToFill() const { return filling_for_ && is_computing_ && !successor_; }

absl::Status CommandHandler::Fill() {
  ZEROD_RETURN_IF_ERROR(replicator_->FillSome(stamp_));
  if (!replicator_->is_filled()) return absl::OkStatus();
  ZEROD_RETURN_IF_ERROR(ForgetFile());  // The file lacks the copies that are now whole.
  v1::DaemonMessage message;
  *message.mutable_stamp() = *std::exchange(filling_for_, std::nullopt);
  message.set_filled(true);
  hooks_.tell(message);
  return absl::OkStatus();
}

absl::StatusOr<v1::StoredShard> CommandHandler::Load(const std::string& file,
                                                     const std::function<absl::Status()>& check) {
  v1::StoredShard header;
  ZEROD_ASSIGN_OR_RETURN(shard_, LoadShard(file, resources_, hooks_.tell, header, check));
  hooks_.publish(shard_);
  stamp_ = header.stamp();
  is_sealed_ = header.is_sealed();
  file_ = is_sealed_ ? File::kSealed : File::kParked;
  *description_.mutable_shard() = header.shard();
  if (!is_sealed_) *description_.mutable_stamp() = stamp_;
  ResetClaim();
  return header;
}

absl::Status CommandHandler::Save(const std::vector<v1::RecordCopy>& record,
                                  const std::function<absl::Status()>& check) {
  const bool needs_sums = is_sealed_ && is_journaled();
  if (!shard_ || file_ == File::kSealed || (file_ == File::kParked && !needs_sums)) {
    return absl::OkStatus();
  }
  if (is_ephemeral()) {  // It must not take the room of the named jobs.
    ZEROD_RETURN_IF_ERROR(
        claim_.Raise(stamp_.job_id(), MostSavedBytes(description_.shard(), shard_->store())));
  }
  if (!description_.has_stamp() && !needs_sums) ZEROD_RETURN_IF_ERROR(Park(stamp_));
  v1::StoredShard header = description_;
  *header.mutable_stamp() = description_.has_stamp() ? description_.stamp() : stamp_;
  header.mutable_records()->Add(record.begin(), record.end());
  if (needs_sums) ListSums(shard_->store(), header);
  ZEROD_RETURN_IF_ERROR(SaveShard(*resources_.state, header, shard_->store(), check));
  file_ = needs_sums ? File::kSealed : File::kParked;
  return absl::OkStatus();
}

absl::Status CommandHandler::ForgetFile() {
  if (!has_file()) return absl::OkStatus();
  ZEROD_RETURN_IF_ERROR(resources_.state->Remove(StateDirectory::ShardFile(stamp_.job_id())));
  file_ = File::kNone;
  return absl::OkStatus();
}

}  // namespace zerod::server
