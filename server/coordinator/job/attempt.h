// The open attempt at a step: its seals, its measurement and its decision.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "server/coordinator/job/context.h"
#include "server/coordinator/job/scrubber.h"
#include "server/coordinator/job/verdict.h"

namespace zerod::server {

// Once every member has sealed, the job calls Measure, AnnounceNorm, Judge and Conclude in this
// order, each when the answers to the last are in. It may go straight to Conclude at any point.
// In place of Judge it calls Reopen if a member asks for that, and the members then seal again.
class Attempt : private JobComponent {
 public:
  explicit Attempt(const JobComponent& job) : JobComponent(job) {}

  // Ends the attempt without telling anyone, and opens the next. It also opens the first.
  void Next();
  // Makes the attempt void. Only the first reason is kept. An `error` is one that the user must
  // fix. The members will have to fetch the `changed` tensors again.
  void MarkVoid(const std::string& reason, const absl::Status& error = absl::OkStatus(),
                const TensorSet& changed = {});
  void MarkFailed(const absl::Status& error) { MarkVoid(std::string(error.message()), error); }
  // Undoes MarkVoid after a change that drops what was pushed. The attempt stays void if its pushes
  // take turns, since the micro-batches that were dealt to a lost member remain missing.
  void ClearVoid();
  // Returns the verdict that MarkVoid has prepared, or a void one without a reason.
  Verdict VoidVerdict() const { return void_.value_or(Verdict()); }

  // Returns the command that tells a shard whose frames it is to accept.
  v1::DaemonCommand RosterCommand() const;
  void SendRoster() { shards_.Tell(RosterCommand()); }
  // Once the attempt is void, tells the shards that no push need wait for its turn.
  void ReleaseTurns();

  // `since_first` is how long after the attempt's first seal this one has come.
  absl::Status OnSeal(Trainer& member, const v1::Seal& seal, absl::Duration since_first);
  absl::Status OnCommit(Trainer& member, const v1::Commit& commit);
  absl::Status OnReopen(Trainer& member, const v1::Reopen& reopen) const;
  // Asks the shards for their sums' squares, unless the attempt is void. Returns true if it did.
  bool Measure();
  absl::Status OnMeasurement(size_t shard, const v1::Measurement& measurement);
  // Sends Measure again to each shard that could not forward its sums to its backups.
  void RetryMeasure();
  // Returns the reason if that shard could not forward its sums.
  std::optional<std::string> ForwardingError(size_t shard) const;
  // Returns false, having marked the attempt void, if the sums are no gradient any more.
  bool AnnounceNorm();
  bool IsAskedToReopen() const;
  // Lets the members that asked push again. Returns false, having marked the attempt void, if the
  // members disagree.
  bool Reopen();
  // Whether the members go on from an earlier measurement, which a newcomer would know nothing of.
  bool is_continued() const { return is_continued_; }
  // Sets `verdict`. Returns true if it has asked the shards for tensor norms, which the rule needs.
  bool Judge();
  absl::Status OnTensorNorms(const v1::TensorNorms& norms);
  const Verdict& verdict() const { return verdict_; }

  // Puts the verdict in the ledger, tells the shards, and opens the next attempt. Returns the
  // decision for the attempt's `members`, without their seats.
  v1::Decision Conclude(const Verdict& verdict, size_t members);
  // Answers the seal of one member whose team is broken. The attempt stays open, and is void.
  void RejectSeal(Trainer& member);

  uint64_t checksum_mismatches() const { return scrubber_.mismatches(); }

 private:
  struct Unforwarded {
    std::string why;
    bool is_due = true;  // RetryMeasure has yet to ask it again.
  };

  // Returns the weight of all micro-batches, or nothing if the members' shares lack one.
  std::optional<double> SealedWeight() const;
  // Makes the attempt void if it has sums from an earlier measurement that `weight` does not fit.
  void CheckEarlierSums(double weight);
  Verdict CompareCommits() const;
  // Returns the lowest member with a weight, or else the lowest.
  const Trainer& FirstContributor() const;
  // Returns the member whose client state counts, or null if that one has gone.
  const Trainer* StateOwner() const;
  // The result has no roster and no trust ratios yet.
  v1::Update UpdateOf(const Verdict& verdict) const;
  v1::Decision DecisionOf(const Verdict& verdict, uint32_t trainers) const;

  Scrubber scrubber_;
  std::optional<Verdict> void_;
  bool has_released_turns_ = false;
  bool is_continued_ = false;
  // The remaining fields are set by Measure and the calls that follow it.
  uint64_t sums_attempt_ = 0;  // the attempt in which the sums that were last measured count
  TensorSet kept_;             // the tensors whose sums an earlier step has left to that attempt
  v1::Measure measure_;
  Tally tally_;
  std::map<size_t, Unforwarded> unforwarded_;  // by shard
  uint64_t buffer_source_ = 0;
  uint64_t first_with_norm_ = 0;  // the lowest member that was sent its last Norm, if any
  uint32_t contributors_ = 0;
  Verdict verdict_;
};

}  // namespace zerod::server
