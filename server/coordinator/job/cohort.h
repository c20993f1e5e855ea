// The trainers that train a job together, as far as that outlasts their connections: through a
// restart, an election or a rollback, the job keeps its settings, whoever attaches first.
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

// Whether it begins a new cohort of a job that has no trainers, of which so many may return.
inline bool TakesOver(const v1::Attach& attach, uint32_t returning) {
  return attach.cohort().empty() && !(attach.elastic() && returning > 0);
}

class Cohort {
 public:
  explicit Cohort(std::string id = {}) : id_(std::move(id)) {}
  explicit Cohort(const v1::StoredJob& stored);
  void Save(v1::StoredJob& stored) const;

  const std::string& id() const { return id_; }
  // It changes whenever Save would write something else.
  using Edition = std::pair<std::string, uint64_t>;
  Edition edition() const { return {id_, changes_}; }

  // Keeps their settings, for when they are away.
  void NoteMembers(const std::vector<Trainer*>& members);
  // Both are for a joiner that meets none of the cohort's trainers, since they are away.
  absl::Status CheckJoiner(const v1::Attach& attach) const;
  bool MustFollow(const v1::Attach& attach) const;

  const std::optional<v1::PeriodicSave>& periodic_save() const { return periodic_save_; }
  void SetPeriodicSave(v1::PeriodicSave periodic_save);

 private:
  std::string id_;
  uint64_t changes_ = 0;
  std::optional<v1::StoredJob::Standard> standard_;  // once it has had members
  std::optional<v1::PeriodicSave> periodic_save_;
};

}  // namespace zerod::server
