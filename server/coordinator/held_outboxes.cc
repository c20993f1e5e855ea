#include "server/coordinator/held_outboxes.h"

#include <algorithm>

#include "common/messages.h"
#include "common/protocol.h"
#include "server/metadata/records.h"

namespace zerod::server {
namespace {

// The wait for a draft is short, since every job's steps wait with it.
constexpr absl::Duration kDraftPatience = absl::Seconds(1);

}  // namespace

void HeldOutboxes::Add(Outbox outbox) {
  Held& held = held_.emplace_back(Held{.outbox = std::move(outbox)});
  for (const CopyOrder& copy : held.outbox.copies) {
    if (!hooks_.send_draft || !copy.step_record) continue;
    if (copy.record.ByteSizeLong() <= kMaxStepRecordBytes) continue;
    hooks_.send_draft(copy);
    const auto is_slow = [&](PeerId daemon) { return slow_daemons_.contains(daemon); };
    if (std::ranges::any_of(copy.daemons, is_slow)) continue;
    held.drafts.push_back({*copy.step_record,
                           Summarize(copy.record).last_change(),
                           {copy.daemons.begin(), copy.daemons.end()}});
  }
  Advance();
}

void HeldOutboxes::OnDraftKept(PeerId daemon, const v1::Stamp& last_change) {
  slow_daemons_.erase(daemon);
  for (Held& held : held_) {
    for (Draft& draft : held.drafts) {
      if (!SameStamp(draft.last_change, last_change) || draft.awaited.erase(daemon) == 0) continue;
      if (draft.awaited.empty()) Abridge(*held.outbox.records[draft.record].second);
    }
    std::erase_if(held.drafts, [](const Draft& draft) { return draft.awaited.empty(); });
  }
  Advance();
}

void HeldOutboxes::OnWritten(uint64_t ticket) {
  written_ = ticket;
  Advance();
}

void HeldOutboxes::Tick(absl::Duration elapsed) {
  for (Held& held : held_) {
    if ((held.waited += elapsed) < kDraftPatience) continue;
    for (Draft& draft : std::exchange(held.drafts, {})) slow_daemons_.merge(draft.awaited);
  }
  // Lost daemons never answer, so the oldest are forgotten. They have the lowest ids.
  while (slow_daemons_.size() > kMaxDaemons) slow_daemons_.erase(slow_daemons_.begin());
  Advance();
}

void HeldOutboxes::Advance() {
  for (Held& held : held_) {
    if (!held.drafts.empty()) break;
    if (held.ticket) continue;
    Records& records = held.outbox.records;
    if (!records.empty()) submitted_ = hooks_.submit(std::exchange(records, {}));
    held.ticket = submitted_;
  }
  while (!held_.empty() && held_.front().ticket && held_.front().ticket <= written_) {
    hooks_.deliver(held_.front().outbox);
    held_.pop_front();
    ++delivered_;
  }
}

}  // namespace zerod::server
