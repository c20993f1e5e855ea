#include "server/coordinator/job/save.h"

#include "common/checkpoint/names.h"
#include "common/checkpoint/save_plan.h"

namespace zerod::server {

bool SaveRequest::IsSameCheckpoint(const SaveRequest& other) const {
  return term == other.term && admissions == other.admissions && step == other.step &&
         path == other.path && disk == other.disk && without_frozen == other.without_frozen;
}

// A member that asks twice gets a new save, since its state may have changed or the files gone.
bool SaveRequest::Covers(const SaveRequest& other) const {
  if (other.latest && !latest) return false;
  if (other.members.empty()) return true;
  const uint64_t member = *other.members.begin();
  return !members.empty() && !members.contains(member) &&
         (member > *members.begin() || other.states_hash == states_hash);
}

SaveRequest SaveRequest::Of(const v1::Save& ask, const JobState& state) {
  const uint64_t step = state.progress.step();
  SaveRequest request{
      .term = state.stamp.term(),
      .admissions = state.admissions,
      .step = step,
      .path = absl::StrCat(ask.directory(), ask.directory() == "/" ? "" : "/",
                           ask.tag().empty() ? checkpoint::DefaultTag(step) : ask.tag()),
      .disk = ask.disk(),
      .without_frozen = ask.without_frozen(),
      .latest = ask.latest()};
  if (ask.member_id() == 0) return request;
  request.members = {ask.member_id()};
  request.states_hash = ask.states_hash();
  return request;
}

Save Save::Of(const v1::Save& ask, const std::string& job, const JobState& state,
              const std::string& id) {
  v1::Ledger ledger;
  *ledger.mutable_progress() = state.progress;
  *ledger.mutable_lineage() = state.lineage;
  ledger.set_description(state.description);
  ledger.mutable_update_counts()->Add(state.update_counts.begin(), state.update_counts.end());
  Save save{.request = SaveRequest::Of(ask, state),
            .publish = checkpoint::NewPublishCommand(ask, job, std::move(ledger), id),
            .replace = ask.replace()};
  save.request.members.clear();
  return save;
}

void Save::Join(PeerId peer, const v1::Save& ask) {
  std::set<uint64_t>& members = request.members;
  if (ask.member_id() != 0) {
    const bool has_new_states = ask.states_hash() != request.states_hash || states_owner;
    if (members.empty() || (ask.member_id() <= *members.begin() && has_new_states)) {
      states_owner = peer;
      request.states_hash = ask.states_hash();
    }
    members.insert(ask.member_id());
  }
  request.latest |= ask.latest();
  publish.set_latest(request.latest && !latest_was_set);
  publish.set_periodic(false);
}

std::optional<PeerId> Save::NextToAsk() {
  if (states_asked) return std::nullopt;
  return states_asked = states_owner;
}

void Save::TakeStates(PeerId peer, const v1::States& states) {
  states_asked.reset();
  if (states_owner != peer) return;
  states_owner.reset();
  editor = states.publishes() ? std::optional(peer) : std::nullopt;
  publish.set_is_for_editor(states.publishes());
  has_other_tensors = states.has_other_tensors();
  *publish.mutable_buffers() = states.buffers();
  v1::Ledger& ledger = *publish.mutable_ledger();
  ledger.set_user_state(states.user_state());
  if (!states.description().empty()) ledger.set_description(states.description());
  if (states.client_state().empty()) return;
  ledger.mutable_progress()->set_client_state(states.client_state());
  ledger.mutable_progress()->clear_last_outcome();
}

}  // namespace zerod::server
