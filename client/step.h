// The phase of a trainer's step, and what the trainer has contributed to the open attempt.
#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "zerod/trainer.h"

namespace zerod::client {

// A step goes from kComputing through kAwaitingDecision to kDecided. One that is sealed without a
// commit passes kAwaitingNorm first, and then kCommitting or kVoid. From kCommitting it may go back
// to kComputing, by way of kReopening.
enum class Phase {
  kComputing,
  // A write round interrupts the phase in which it begins.
  kWriting,
  kWriteCancelled,
  kLoadCancelled,
  kAwaitingNorm,
  kCommitting,
  kReopening,
  kVoid,  // The decision came in place of the norm, so no commit is owed.
  kAwaitingDecision,
  kDecided,  // The caller has the decision, and may make every call that kComputing allows.
};

// This is the only place on the trainer's side that knows the phase. It does no I/O. One thread at
// a time may use it, but any thread may read its atomic members.
//
// A Python script cannot be told in the middle of a step that its session has failed. It computes
// on, and its step skips from phase to phase without a message to the coordinator. If it has to
// rejoin meanwhile, the step is *behind* the job until the script has caught up.
class Step {
 public:
  Phase phase() const { return phase_; }
  // Returns FAILED_PRECONDITION, which names `call`, unless the phase allows what `wanted` does.
  absl::Status Expect(Phase wanted, const char* call) const;
  // Like Expect(kComputing), but a new job must also have been given its weights.
  absl::Status ExpectWeights(const char* call) const;
  // Like ExpectWeights, but a step that has been measured may read too.
  absl::Status ExpectReadable(const char* call) const;
  bool has_weights() const { return has_weights_; }
  void set_has_weights(bool has_weights) { has_weights_ = has_weights; }

  // Returns whether the push needs another header than the one before it.
  bool NotePush(const Contribution& contribution);
  bool has_pushed() const { return has_pushed_; }
  // The first reason goes with the next seal or commit. A step that is behind is void already.
  void Abandon(const std::string& reason);
  const std::string& abandon_reason() const { return abandon_reason_; }
  void NoteWait(double seconds) { waited_s_ += seconds; }
  // Says which hyperparameters the commit will probably have. They go ahead of the next push, so
  // that the daemons may compute the next weights during backward.
  void Forecast(std::vector<Hyperparameters> groups) { forecast_ = std::move(groups); }
  std::vector<Hyperparameters> TakeForecast() { return std::exchange(forecast_, {}); }
  double waited_s() const { return waited_s_; }

  void BeginWrite();
  void CancelWrite(Phase cancelled) { phase_ = cancelled; }
  // If the round has made the coordinator open a new attempt, nothing has been pushed to that.
  void EndWrite(bool is_new_attempt);

  // Each of these records a message that has been sent or received.
  void NoteSeal(bool has_commit);
  void NoteNorm() { phase_ = Phase::kCommitting; }
  void NoteReopen() { phase_ = Phase::kReopening; }
  void NoteReopened(bool is_new_attempt);
  void NoteCommit();
  void NoteDecision(Decision decision);
  // It is set from NoteDecision until TakeDecision, which enters kDecided.
  const std::optional<Decision>& decision() const { return decision_; }
  Decision TakeDecision();
  // Removes the error from that decision, for a caller that reports it early.
  absl::Status TakeError();

  // Forgets the attempt, for a new session. A step that is behind keeps its phase. One that
  // `resumes` keeps kDecided and its reason for being abandoned.
  void Restart(bool resumes);

  // The rest is for a caller that computes on after a failure.
  void SkipTo(Phase phase) { phase_ = phase; }
  // Call it before a rejoin. `was_sent_away` says that a daemon's orderly stop was the cause.
  void FallBehind(bool was_sent_away);
  bool is_behind() const { return is_behind_; }
  bool fell_behind_at_stop() const { return fell_behind_at_stop_; }
  void CatchUp();
  // Whether an exception has cut one of the caller's calls short, so that its next must finish it.
  bool is_interrupted() const { return is_interrupted_; }
  void set_is_interrupted(bool is_interrupted) { is_interrupted_ = is_interrupted; }

 private:
  std::atomic<Phase> phase_ = Phase::kComputing;
  Phase before_write_ = Phase::kComputing;
  bool has_weights_ = false;
  std::atomic<bool> is_behind_ = false;
  bool fell_behind_at_stop_ = false;
  std::atomic<bool> is_interrupted_ = false;
  std::atomic<bool> has_pushed_ = false;
  Contribution last_push_;
  std::string abandon_reason_;
  double waited_s_ = 0;
  std::vector<Hyperparameters> forecast_;
  std::optional<Decision> decision_;
};

}  // namespace zerod::client
