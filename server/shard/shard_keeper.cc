#include "server/shard/shard_keeper.h"

#include "common/messages.h"
#include "server/shard/shard_file.h"

namespace zerod::server {

absl::Status ShardKeeper::Execute(const v1::DaemonCommand& command) {
  v1::DaemonMessage answer;
  *answer.mutable_stamp() = command.stamp();
  absl::Status loss;
  if (command.has_create_shard()) {
    *answer.mutable_shard_created()->mutable_error() = ToProto(Create(command));
  } else if (command.succession().goes_ahead() && successor_) {
    const absl::Status status = successor_->Inherit(*shard_);
    shard_ = std::exchange(successor_, nullptr);
    *description_.mutable_shard() = std::move(successors_description_);
    hooks_.publish(status.ok() ? shard_ : nullptr);
    *answer.mutable_shard_created()->mutable_error() = ToProto(status);
  } else if (command.has_succession()) {
    successor_.reset();
  } else if (shard_) {
    loss = Apply(command, answer);
    if (!loss.ok()) *answer.mutable_shard_lost() = ToProto(loss);
  }
  if (!loss.ok()) shard_->Shut();
  if (answer.body_case() != v1::DaemonMessage::BODY_NOT_SET) hooks_.tell(answer);
  return loss;
}

absl::Status ShardKeeper::Create(const v1::DaemonCommand& command) {
  v1::CreateShard create = command.create_shard();
  successor_.reset();
  ZEROD_ASSIGN_OR_RETURN(
      std::shared_ptr<Shard> made,
      Shard::Create(command.stamp(), create, resources_, hooks_.tell, shard_.get()));
  if (create.has_donors()) {
    ZEROD_RETURN_IF_ERROR(FetchFromDonors(made->store(), command.stamp(), create, resources_.budget,
                                          hooks_.dial, hooks_.check));
  }
  create.clear_sources();
  create.clear_donors();
  (shard_ ? successors_description_ : *description_.mutable_shard()) = std::move(create);
  (shard_ ? successor_ : shard_) = std::move(made);
  hooks_.publish(shard_);
  return absl::OkStatus();
}

absl::Status ShardKeeper::Apply(const v1::DaemonCommand& command, v1::DaemonMessage& answer) {
  if (command.has_roster()) {
    ZEROD_RETURN_IF_ERROR(ForgetFile());
    description_.clear_stamp();
    return shard_->SetRoster(command.stamp(), command.roster());
  }
  if (command.has_update()) return shard_->Update(command.stamp(), command.update());
  if (command.has_snapshot()) shard_->Execute(command.snapshot());
  if (command.has_measure()) {
    ZEROD_ASSIGN_OR_RETURN(*answer.mutable_measurement(),
                           shard_->Measure(command.stamp().attempt()));
  }
  if (command.has_probe()) {
    ZEROD_ASSIGN_OR_RETURN(*answer.mutable_tensor_norms(), shard_->Probe(command.probe()));
  }
  if (command.has_park()) {
    ZEROD_RETURN_IF_ERROR(ForgetFile());
    ZEROD_RETURN_IF_ERROR(shard_->SetRoster(command.stamp(), {}));
    *description_.mutable_stamp() = command.stamp();
    answer.set_parked(true);
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Stamp> ShardKeeper::Load(const std::string& file) {
  ZEROD_ASSIGN_OR_RETURN(
      shard_, LoadShard(*state_, file, resources_, hooks_.tell, description_, hooks_.check));
  has_file_ = true;
  hooks_.publish(shard_);
  return description_.stamp();
}

absl::Status ShardKeeper::Save(const std::function<absl::Status()>& check) {
  if (!description_.has_stamp() || has_file_) return absl::OkStatus();
  ZEROD_RETURN_IF_ERROR(SaveShard(*state_, description_, shard_->store(), check));
  has_file_ = true;
  return absl::OkStatus();
}

absl::Status ShardKeeper::ForgetFile() {
  if (!std::exchange(has_file_, false)) return absl::OkStatus();
  return state_->RemoveShard(description_.stamp().job_id());
}

}  // namespace zerod::server
