// Checks that the coordinator admits the ranks of a team together, and takes no step with only some
// of them.
#pragma once

#include "tests/cpp/simulator/world.h"

namespace zerod::test::sim {

class TeamChecker {
 public:
  explicit TeamChecker(World& world) : world_(world) {}

  void OnAttach(PeerId peer, const v1::Attach& attach) {
    if (!attach.team().empty()) ranks_[peer] = {attach.team()};
  }

  void OnAdmitted(PeerId peer) {
    const auto found = ranks_.find(peer);
    if (found == ranks_.end() || std::exchange(found->second.is_member, true)) return;
    ++admitted_[found->second.team];
  }

  // The daemons are told to measure once every push is in, so the members of that moment are those
  // who take the step. The command may be repeated later.
  void OnMeasure(const v1::Stamp& stamp) {
    is_measuring_ |= !SameStamp(std::exchange(last_measure_, stamp), stamp);
  }

  void OnEnded(PeerId peer) { ranks_.erase(peer); }
  void OnCoordinatorExit() { ranks_.clear(); }

  // Call this after each outbox has been reported to the functions above.
  void Check() {
    for (const auto& [team, ranks] : std::exchange(admitted_, {})) {
      SIM_REQUIRE(ranks == kTeamSize, "a rank was admitted without the rest of ", team);
      ++world_.coverage["a team is admitted"];
    }
    if (!std::exchange(is_measuring_, false)) return;
    std::map<std::string, uint32_t> members;
    for (const auto& [peer, rank] : ranks_) {
      if (rank.is_member) ++members[rank.team];
    }
    for (const auto& [team, ranks] : members) {
      SIM_REQUIRE(ranks == kTeamSize, "a rank takes a step without the rest of ", team);
      ++world_.coverage["a team takes a step"];
    }
  }

 private:
  struct Rank {
    std::string team;
    bool is_member = false;
  };

  World& world_;
  std::map<PeerId, Rank> ranks_;
  std::map<std::string, uint32_t> admitted_;  // by team, since the last check
  v1::Stamp last_measure_;
  bool is_measuring_ = false;
};

}  // namespace zerod::test::sim
