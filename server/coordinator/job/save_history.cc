#include "server/coordinator/job/save_history.h"

#include <algorithm>

#include "common/status.h"
#include "common/text.h"

namespace zerod::server {
namespace {

// This is enough for the late ranks of many nodes that each save to their own disk.
constexpr size_t kRecentSaves = 64;

}  // namespace

void SaveHistory::NotePruning(const std::string& error) {
  const std::string warning =
      error.empty() ? "" : "not all old checkpoints could be pruned: " + Printable(error);
  if (std::exchange(prune_warning_, warning) == warning || warning.empty()) return;
  outbox_.Note(LogLevel::kWarning, "job '", job_, "': ", warning);
  warning_ = warning;
}

void SaveHistory::Add(const Save& save, const absl::Status& status) {
  const std::string& path = save.request.path;
  last_save_ = Annotate(status, "cannot save " + path);
  if (status.ok()) {
    last_checkpoint_ = path;
    ++published_;
    if (!save.request.without_frozen && !save.has_other_tensors) restorable_ = path;
    outbox_.Note(LogLevel::kInfo, "job '", job_, "': saved ", path);
  } else {
    outbox_.Note(LogLevel::kWarning, "job '", job_, "': ", last_save_.message());
  }
  if (save.was_periodic) last_periodic_ = last_save_;
  if (save.was_periodic && !status.ok()) warning_ = std::string(last_save_.message());
  if (save.request.members.empty()) return;
  if (recent_.size() == kRecentSaves) recent_.pop_front();
  recent_.push_back({save.request, status});
}

SaveHistory::Entry* SaveHistory::Find(const SaveRequest& request) {
  const auto found = std::find_if(recent_.rbegin(), recent_.rend(), [&](const Entry& entry) {
    return entry.request.IsSameCheckpoint(request);
  });
  return found == recent_.rend() ? nullptr : &*found;
}

void SaveHistory::Describe(v1::JobStatus& status) const {
  status.set_last_checkpoint(last_checkpoint_);
  status.set_last_save_error(std::string(last_save_.message()));
  status.set_prune_warning(prune_warning_);
}

}  // namespace zerod::server
