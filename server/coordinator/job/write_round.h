// How weights change other than by a step, and how a checkpoint is loaded.
//
// Members offer tensors. Once all have offered or sealed, each tensor is granted to the lowest
// member that offered it. If that writer is lost, the tensor goes to the next one, or returns to
// its old values.
#pragma once

#include <map>
#include <optional>

#include "absl/status/status.h"
#include "common/tensor_set.h"
#include "server/coordinator/job/attempt.h"

namespace zerod::server {

class WriteRound : private JobComponent {
 public:
  WriteRound(const JobComponent& job, Attempt& attempt) : JobComponent(job), attempt_(attempt) {}

  absl::Status OnBeginWrite(Trainer& member, const v1::BeginWrite& begin) const;
  absl::Status OnEndWrite(Trainer& member, const v1::EndWrite& end);

  // No member may be computing, at least one must have offered, and the journal must not be busy.
  void Begin();
  // Grants the tensors that are still to be written, or ends the round if there are none. Returns
  // whether the round goes on. No member may be writing.
  bool Grant();

 private:
  void Finish();
  void NoteLoad();

  Attempt& attempt_;
  TensorSet offered_;
  TensorSet pending_;  // offered, but neither written nor given up
  TensorSet written_;
  std::map<uint32_t, uint64_t> update_counts_;
  std::optional<v1::Loaded> loaded_;
  bool proposals_differ_ = false;
};

}  // namespace zerod::server
