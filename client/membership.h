// Keeps a trainer in its job: through moves of chunks, restarts of daemons, and rollbacks.
#pragma once

#include <memory>
#include <optional>

#include "client/session.h"
#include "client/step.h"
#include "client/writer.h"

namespace zerod::client {

// It owns the present Session, replaces it at a rejoin, and keeps what the coordinator has said
// about the trainer's place in the job. zerod::Trainer has the contracts of the calls that it
// shares with this class.
class Membership {
 public:
  // `step` must outlive it.
  Membership(TrainerOptions options, Step& step);

  absl::Status Attach(const JobSpec& spec);
  // Loads the job's last checkpoint, if the admission has asked for that.
  absl::Status Restore();
  bool MayRejoin() const;
  absl::Status Rejoin() { return Return(/*resumes=*/false); }
  absl::StatusOr<bool> Resume();
  absl::StatusOr<bool> Leave(const std::string& client_state);

  absl::Status Hold();
  // Gives the step the decision in `answer`.
  absl::Status NoteDecision(const v1::CoordinatorMessage& answer);
  // If the last decision moves chunks, waits for the new placement and opens lanes to it, once.
  absl::Status FollowMove();
  // `message` has an Amend.
  absl::Status Amend(const v1::TrainerMessage& message);

  Session& session() const { return *session_; }
  Writer& writer() { return *writer_; }
  const Notices& notices() const { return notices_; }
  const Admission& admission() const { return admission_; }
  Seat seat() const { return seat_; }
  // A save reads the job with these, beside the session.
  ReaderOptions AsReader() const;
  std::shared_ptr<const JobMap> job() const { return context_.job; }

 private:
  bool MayResume() const;
  // The last session must have ended, and have no lanes.
  void BeginSession();
  // Attaches in a new session, and again for as long as another launch's leases are running out or
  // a new coordinator's daemons are joining.
  absl::Status Enter(const v1::TrainerMessage& attach);
  // Replaces the spec's rules with the job's, unless the coordinator is too old to send them.
  absl::Status TakeRules(const v1::Admitted& admitted);
  // Takes up the admission, and opens the lanes.
  absl::Status Admit(const v1::Admitted& admitted);
  // Takes the outcome of replacing the lanes. Any error ends the session.
  absl::Status OnNewLanes(const absl::Status& status);
  // Tries to attach again until it succeeds, or cannot.
  absl::Status Return(bool resumes);
  absl::Status TryToReturn(bool resumes);

  TrainerOptions options_;
  Step& step_;
  Notices notices_;
  Session::Context context_;
  v1::Admitted admitted_;
  Admission admission_;
  Seat seat_;
  bool has_stepped_ = false;
  bool is_move_due_ = false;
  bool cannot_resume_ = false;  // The job has gone on, or back.
  bool has_given_up_ = false;   // It will not rejoin.
  std::unique_ptr<Session> session_;
  std::optional<Writer> writer_;
};

}  // namespace zerod::client
