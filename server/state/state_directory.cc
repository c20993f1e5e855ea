#include "server/state/state_directory.h"

#include <algorithm>
#include <cstdlib>

#include "absl/time/clock.h"
#include "common/status.h"
#include "common/text.h"
#include "server/state/state_file.h"
#include "zerod/v1/state.pb.h"

namespace zerod::server {
namespace {

constexpr char kLockFile[] = "lock";
constexpr char kDaemonFile[] = "daemon";
constexpr char kDamagedShardFile[] = "damaged-shard";
// Another daemon's Inspect holds the lock for a moment.
constexpr int kLockTries = 20;
constexpr absl::Duration kLockPause = absl::Milliseconds(50);

// The key is hashed, since a job's name may hold any characters.
std::string FileName(const std::string& key, const char* suffix) {
  return absl::StrCat(absl::Hex(Hash(key.data(), key.size()), absl::kZeroPad16), suffix);
}

}  // namespace

absl::StatusOr<std::unique_ptr<StateDirectory>> StateDirectory::Open(const std::string& path) {
  ZEROD_ASSIGN_OR_RETURN(io::Directory directory,
                         io::Directory::Open(path, io::Directory::IfMissing::kCreate));
  ZEROD_ASSIGN_OR_RETURN(io::File lock, directory.OpenLockFile(kLockFile));
  absl::StatusOr<bool> is_locked = lock.TryLock(io::File::LockMode::kExclusive);
  for (int tries = 1; tries < kLockTries && !is_locked.value_or(true); ++tries) {
    absl::SleepFor(kLockPause);
    is_locked = lock.TryLock(io::File::LockMode::kExclusive);
  }
  if (!is_locked.ok()) {
    return Refused(is_locked.status().message(),
                   "; the state directory needs a file system with working locks");
  }
  if (!*is_locked) {
    return Refused("another daemon is using ", path, "; each needs a directory of its own");
  }
  std::unique_ptr<StateDirectory> state(new StateDirectory(std::move(directory), std::move(lock)));
  for (const char* kind : {kDaemonFile, kJobSuffix, kShardSuffix}) {
    ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> unfinished,
                           state->FilesEndingIn(absl::StrCat(kind, kUnfinishedSuffix)));
    for (const std::string& file : unfinished) ZEROD_RETURN_IF_ERROR(state->Remove(file));
  }
  v1::Endpoint self;
  self.set_daemon_id(RandomId());
  ZEROD_ASSIGN_OR_RETURN(const bool has_id, state->directory_.Has(kDaemonFile));
  ZEROD_RETURN_IF_ERROR(has_id ? ReadStateFile(state->directory_, kDaemonFile, self)
                               : WriteStateFile(state->directory_, kDaemonFile, self));
  state->daemon_id_ = self.daemon_id();
  return state;
}

StateDirectory::Use StateDirectory::Inspect(const io::Directory& directory) {
  const absl::StatusOr<std::vector<std::string>> files = directory.List();
  if (!files.ok()) return Use::kOther;
  const bool has_shards =
      std::ranges::any_of(*files, [](const auto& file) { return file.ends_with(kShardSuffix); });
  const bool has_nothing = std::ranges::all_of(
      *files, [](const auto& file) { return file == kLockFile || file == kDaemonFile; });
  const absl::StatusOr<io::File> lock = directory.OpenFile(kLockFile);
  if (!lock.ok() || !lock->TryLock(io::File::LockMode::kShared).value_or(false)) return Use::kOther;
  return has_shards ? Use::kHoldsShards : has_nothing ? Use::kHoldsNothing : Use::kOther;
}

absl::StatusOr<std::vector<std::string>> StateDirectory::FilesEndingIn(
    const std::string& suffix) const {
  ZEROD_ASSIGN_OR_RETURN(std::vector<std::string> files, directory_.List());
  std::erase_if(files, [&](const std::string& file) { return !file.ends_with(suffix); });
  return files;
}

absl::Status StateDirectory::Remove(const std::string& file) const {
  ZEROD_ASSIGN_OR_RETURN(const bool exists, directory_.Has(file));
  if (!exists) return absl::OkStatus();
  ZEROD_RETURN_IF_ERROR(directory_.Remove(file));
  return directory_.Sync();
}

std::string StateDirectory::JobFile(const std::string& name) { return FileName(name, kJobSuffix); }

std::string StateDirectory::ShardFile(const std::string& job_id) {
  return FileName(job_id, kShardSuffix);
}

uint64_t StateDirectory::JobHashOf(const std::string& shard_file) {
  return std::strtoull(shard_file.c_str(), nullptr, 16);
}

absl::StatusOr<std::string> StateDirectory::SetAsideDamaged(const std::string& shard_file) const {
  ZEROD_RETURN_IF_ERROR(directory_.Rename(shard_file, kDamagedShardFile));
  return directory_.PathOf(kDamagedShardFile);
}

}  // namespace zerod::server
