// The trainers that train a job together. Their id and settings outlast their connections, so the
// job keeps them through a restart, an election or a rollback, whoever attaches first.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "server/coordinator/job/membership.h"
#include "zerod/v1/state.pb.h"

namespace zerod::server {

// Whether the trainer begins a new cohort in a job that has none but `returning` absent ones.
inline bool TakesOver(const v1::Attach& attach, uint32_t returning) {
  return attach.cohort().empty() && !(attach.elastic() && returning > 0);
}

class Cohort {
 public:
  explicit Cohort(std::string id = {}) : id_(std::move(id)) {}
  explicit Cohort(const v1::StoredJob& stored);
  void Save(v1::StoredJob& stored) const;

  const std::string& id() const { return id_; }
  // The generation changes whenever Save would write something else.
  using Generation = std::pair<std::string, uint64_t>;
  Generation generation() const { return {id_, changes_}; }

  // Remembers the members' settings, to check joiners against while the members are away.
  void NoteMembers(const std::vector<Trainer*>& members);
  // These two compare a joiner with the remembered settings, while the cohort's trainers are away.
  absl::Status CheckJoiner(const v1::Attach& attach) const;
  bool MustFollow(const v1::Attach& attach) const;

  const std::optional<v1::PeriodicSave>& periodic_save() const { return periodic_save_; }
  void SetPeriodicSave(v1::PeriodicSave periodic_save);

 private:
  std::string id_;
  uint64_t changes_ = 0;
  std::optional<v1::StoredJob::CohortSettings> settings_;  // once it has had members
  std::optional<v1::PeriodicSave> periodic_save_;
};

}  // namespace zerod::server
