#include "server/coordinator/job/cohort.h"

#include <algorithm>
#include <utility>

#include "common/status.h"

namespace zerod::server {

Cohort::Cohort(const v1::StoredJob& stored) : id_(stored.cohort()) {
  if (stored.has_cohort_settings()) settings_ = stored.cohort_settings();
  if (stored.has_periodic_save()) periodic_save_ = stored.periodic_save();
}

void Cohort::Save(v1::StoredJob& stored) const {
  stored.set_cohort(id_);
  if (settings_) *stored.mutable_cohort_settings() = *settings_;
  if (periodic_save_) *stored.mutable_periodic_save() = *periodic_save_;
}

void Cohort::NoteMembers(const std::vector<Trainer*>& members) {
  if (members.empty()) return;
  const auto found = std::ranges::find_if(
      members, [](const Trainer* member) { return !member->group_settings.empty(); });
  const Trainer& model = found == members.end() ? *members.front() : **found;
  if (settings_ && settings_->settings() == model.settings &&
      settings_->group_settings() == model.group_settings) {
    return;
  }
  settings_.emplace().set_settings(model.settings);
  settings_->set_group_settings(model.group_settings);
  ++changes_;
}

absl::Status Cohort::CheckJoiner(const v1::Attach& attach) const {
  if (!settings_) return absl::OkStatus();
  const std::optional<std::string> difference =
      SettingsDifference(settings_->settings(), settings_->group_settings(), attach);
  if (!difference) return absl::OkStatus();
  return Refused(*difference, "; the job's trainers are away and may yet return, so to take it ",
                 "over, start without zerod.elastic while no other trainer waits for it");
}

bool Cohort::MustFollow(const v1::Attach& attach) const {
  return settings_ && (attach.group_settings().empty() ||
                       attach.group_settings() != settings_->group_settings());
}

void Cohort::SetPeriodicSave(v1::PeriodicSave periodic_save) {
  periodic_save_ = std::move(periodic_save);
  ++changes_;
}

}  // namespace zerod::server
