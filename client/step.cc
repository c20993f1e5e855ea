#include "client/step.h"

#include <array>
#include <utility>

#include "common/status.h"
#include "common/text.h"

namespace zerod::client {
namespace {

bool IsInWrite(Phase phase) { return phase >= Phase::kWriting && phase <= Phase::kLoadCancelled; }

}  // namespace

absl::Status Step::Expect(Phase wanted, const char* call) const {
  constexpr std::array kWhen{"before Seal",
                             "during Write",
                             "before the cancelled Write is repeated",
                             "before the cancelled Load is repeated",
                             "before AwaitNorm",
                             "before SendCommit",
                             "before the cancelled Reopen is repeated",
                             "before AwaitDecision",
                             "before AwaitDecision"};
  Phase phase = phase_;
  // A step that is behind has sealed nothing in its present session.
  if (phase == Phase::kDecided || (is_behind_ && !IsInWrite(phase))) phase = Phase::kComputing;
  if (phase == Phase::kVoid) phase = Phase::kAwaitingDecision;
  if (phase == wanted) return absl::OkStatus();
  return Refused(call, " cannot be called ", kWhen.at(static_cast<size_t>(phase)));
}

absl::Status Step::ExpectWeights(const char* call) const {
  ZEROD_RETURN_IF_ERROR(Expect(Phase::kComputing, call));
  if (has_weights_) return absl::OkStatus();
  return Refused(call, " cannot be called before a new job's first Write");
}

absl::Status Step::ExpectReadable(const char* call) const {
  const bool is_measured = phase_ == Phase::kCommitting || phase_ == Phase::kVoid;
  return is_measured ? absl::OkStatus() : ExpectWeights(call);
}

bool Step::NotePush(const Contribution& contribution) {
  const bool is_first = !has_pushed_.exchange(true);
  return std::exchange(last_push_, contribution) != contribution || is_first ||
         !abandon_reason_.empty();
}

void Step::Abandon(const std::string& reason) {
  if (is_behind_ || !abandon_reason_.empty()) return;
  abandon_reason_ = CheckName("", reason).ok() ? reason : "no reason was given that can be shown";
}

void Step::BeginWrite() {
  if (!IsInWrite(phase_)) before_write_ = phase_;
  phase_ = Phase::kWriting;
}

void Step::EndWrite(bool is_new_attempt) {
  phase_ = before_write_;
  has_weights_ = true;
  if (!is_new_attempt) return;
  has_pushed_ = false;
  abandon_reason_.clear();
}

void Step::NoteSeal(bool has_commit) {
  waited_s_ = 0;
  abandon_reason_.clear();
  phase_ = has_commit ? Phase::kAwaitingDecision : Phase::kAwaitingNorm;
}

void Step::NoteReopened(bool is_new_attempt) {
  phase_ = Phase::kComputing;
  // Whatever the trainer does next depends on the sums, even if it has added nothing to them.
  has_pushed_ = !is_new_attempt;
  if (is_new_attempt) abandon_reason_.clear();
}

void Step::NoteCommit() {
  abandon_reason_.clear();
  phase_ = Phase::kAwaitingDecision;
}

void Step::NoteDecision(Decision decision) {
  decision_ = std::move(decision);
  if (phase_ == Phase::kAwaitingNorm || phase_ == Phase::kReopening) phase_ = Phase::kVoid;
}

Decision Step::TakeDecision() {
  if (phase_ == Phase::kVoid) abandon_reason_.clear();  // It must not void the next attempt too.
  phase_ = Phase::kDecided;
  has_pushed_ = decision_->keeps_sums;
  return *std::exchange(decision_, std::nullopt);
}

absl::Status Step::TakeError() {
  return decision_ ? std::exchange(decision_->error, absl::OkStatus()) : absl::OkStatus();
}

void Step::Restart(bool resumes) {
  if (IsInWrite(phase_)) phase_ = before_write_;
  if (!is_behind_ && !(resumes && phase_ == Phase::kDecided)) phase_ = Phase::kComputing;
  has_pushed_ = false;
  decision_.reset();
  if (!resumes) abandon_reason_.clear();
}

void Step::FallBehind(bool was_sent_away) {
  is_behind_ = true;
  fell_behind_at_stop_ |= was_sent_away;
}

void Step::CatchUp() {
  is_behind_ = fell_behind_at_stop_ = false;
  phase_ = Phase::kComputing;
}

}  // namespace zerod::client
