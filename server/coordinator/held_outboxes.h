// Holds each outbox back until its records, and those of all earlier ones, are durable.
//
// A step's record that is too large for etcd first goes to the job's daemons as a draft. When all
// have answered, it is abridged. If one does not answer soon it is written in full, and so are the
// later ones until that daemon has answered.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <set>
#include <vector>

#include "absl/time/time.h"
#include "server/coordinator/outbox.h"

namespace zerod::server {

class HeldOutboxes {
 public:
  using Records = decltype(Outbox::records);
  struct Hooks {
    // Starts to write the records, and returns a ticket that is higher than any before.
    std::function<uint64_t(Records)> submit;
    // This hook is null if the store takes records of any size.
    std::function<void(const CopyOrder&)> send_draft;
    std::function<void(const Outbox&)> deliver;
  };

  explicit HeldOutboxes(Hooks hooks) : hooks_(std::move(hooks)) {}

  void Add(Outbox outbox);
  void OnDraftKept(PeerId daemon, const v1::Stamp& last_change);
  // Reports that all records up to that ticket are durable.
  void OnWritten(uint64_t ticket);
  void Tick(absl::Duration elapsed);

  bool empty() const { return held_.empty(); }
  // These count the outboxes that were added, and those of them that were delivered.
  uint64_t added() const { return delivered_ + held_.size(); }
  uint64_t delivered() const { return delivered_; }

 private:
  struct Draft {
    size_t record = 0;
    v1::Stamp last_change;
    std::set<PeerId> awaited;
  };
  struct Held {
    Outbox outbox;
    std::vector<Draft> drafts;
    absl::Duration waited;
    std::optional<uint64_t> ticket;  // once it is submitted
  };

  // Submits and delivers all that it can, in order.
  void Advance();

  const Hooks hooks_;
  std::deque<Held> held_;
  std::set<PeerId> slow_daemons_;
  uint64_t submitted_ = 0;  // the last ticket that was submitted
  uint64_t written_ = 0;    // the last ticket that is durable
  uint64_t delivered_ = 0;
};

}  // namespace zerod::server
