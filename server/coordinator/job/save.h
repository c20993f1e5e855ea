// One checkpoint that is being saved, and the requests that share it.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/coordinator/job/record.h"
#include "zerod/v1/reader.pb.h"

namespace zerod::server {

// What decides whether two requests are for the same save.
struct SaveRequest {
  static SaveRequest Of(const v1::Save& ask, const JobState& state);
  bool IsSameCheckpoint(const SaveRequest& other) const;
  // Whether this save provides all that `other` asks for.
  bool Covers(const SaveRequest& other) const;

  uint64_t term = 0;
  uint64_t admissions = 0;  // A trainer that has joined since is no late rank of an earlier save.
  uint64_t step = 0;
  std::string path;
  uint64_t disk = 0;
  bool without_frozen = false;
  bool latest = false;
  std::set<uint64_t> members;
  uint64_t states_hash = 0;  // the hash of the lowest member's states
};

struct Save {
  // The new save has no members until they join. `id` must be unique.
  static Save Of(const v1::Save& ask, const std::string& job, const JobState& state,
                 const std::string& id);
  // Adds a request for the same checkpoint. The lowest member's states are the ones to be saved.
  void Join(PeerId peer, const v1::Save& ask);
  // Returns the member that should now be asked for its states, if any. Only one is asked at a
  // time, since each may have large ones.
  std::optional<PeerId> NextToAsk();
  void TakeStates(PeerId peer, const v1::States& states);

  // Returns the reader that is to publish it, unless a daemon is.
  std::optional<PeerId> publisher() const { return editor ? editor : client; }

  SaveRequest request;
  v1::Publish publish;
  bool replace = true;
  bool has_other_tensors = false;  // They are not the job's, so no rollback can go to it.
  bool was_periodic = false;  // It began as a periodic save, though a request may have joined it.
  // The reader that writes it, if the daemons may not.
  std::optional<PeerId> client;
  // The member whose edited tensors it has. Only that one can write the manifest.
  std::optional<PeerId> editor;
  bool latest_was_set = false;  // The save that this one repeats has set `latest` already.
  // The member whose states are still to come, and the one that has been asked for its own.
  std::optional<PeerId> states_owner;
  std::optional<PeerId> states_asked;
  // How much longer a periodic save waits for a Restate of its step, unless it does not wait.
  std::optional<absl::Duration> awaits_state_for;
  std::vector<uint64_t> written_bytes;  // by part
  absl::Duration stalled;
};

}  // namespace zerod::server
