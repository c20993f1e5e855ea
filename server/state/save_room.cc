#include "server/state/save_room.h"

#include <filesystem>

#include "common/status.h"
#include "common/text.h"

namespace zerod::server {

SaveRoom::Claim::~Claim() {
  if (room_ == nullptr) return;
  absl::MutexLock lock(&room_->mutex_);
  room_->claims_.erase(this);
}

absl::Status SaveRoom::Claim::Raise(const std::string& job_id, uint64_t size_bytes) {
  if (room_ == nullptr || size_bytes <= size_bytes_) return absl::OkStatus();
  if (!room_->state_.ok()) {
    return Refused("it has nowhere to save a named job when it stops (",
                   room_->state_.status().message(),
                   "); start it with --state-dir, or with --no-state-dir to accept that loss");
  }
  const io::Directory& directory = (*room_->state_)->directory();
  // A file that is there already will be kept or replaced.
  const auto saved_bytes = [&](const std::string& id) -> uint64_t {
    std::error_code error;
    const uint64_t bytes =
        std::filesystem::file_size(directory.PathOf(StateDirectory::ShardFile(id)), error);
    return error ? 0 : bytes;
  };
  std::set<std::string> job_ids{job_id};
  room_->mutex_.Lock();
  for (const Claim* other : room_->claims_) {
    if (other->size_bytes_ > 0) job_ids.insert(other->job_id_);
  }
  room_->mutex_.Unlock();  // A hung file system must not hold up the other jobs.
  std::error_code error;
  uint64_t room_bytes = std::filesystem::space(directory.path(), error).available;
  if (error) return Refused("cannot examine ", directory.path(), ": ", error.message());
  for (const std::string& id : job_ids) room_bytes += saved_bytes(id);

  absl::MutexLock lock(&room_->mutex_);
  uint64_t others_bytes = 0;
  for (const Claim* other : room_->claims_) {
    if (other->job_id_ != job_id) others_bytes += other->size_bytes_;
  }
  if (size_bytes + others_bytes > room_bytes) {
    return Fail(absl::StatusCode::kResourceExhausted, "saving the job when the daemon stops takes ",
                FormatBytes(size_bytes),
                others_bytes > 0 ? ", and its other named jobs " + FormatBytes(others_bytes) : "",
                ", but its state directory ", directory.path(), " has room for ",
                FormatBytes(room_bytes),
                "; make room there, delete a job, or give the daemon a larger --state-dir");
  }
  room_->claims_.insert(this);
  job_id_ = job_id;
  size_bytes_ = size_bytes;
  return absl::OkStatus();
}

void SaveRoom::Claim::Set(const std::string& job_id, uint64_t size_bytes) {
  if (room_ == nullptr) return;
  absl::MutexLock lock(&room_->mutex_);
  room_->claims_.insert(this);
  job_id_ = job_id;
  size_bytes_ = size_bytes;
}

}  // namespace zerod::server
