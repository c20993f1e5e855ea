#include "server/shard/replicator.h"

#include <algorithm>
#include <vector>

#include "common/status.h"

namespace zerod::server {
namespace {

// The backup may still be at the last step's update. The coordinator ends a wait for a lost one.
constexpr absl::Duration kForwardTimeout = absl::Minutes(10);
// Of masters. A command waits for no more than one slice.
constexpr size_t kSliceBytes = size_t{4} << 20;

}  // namespace

Replicator::Replicator(Store& store, const v1::CreateShard& description, MemoryBudget& budget,
                       DialLane dial, std::function<absl::Status()> check)
    : store_(store),
      daemons_(description.placement().daemons()),
      self_(description.daemon()),
      lease_(absl::Seconds(description.lease_s())),
      budget_(budget),
      dial_(std::move(dial)),
      check_(std::move(check)) {
  SkipWhole();
}

absl::Status Replicator::WithLane(uint32_t daemon, const v1::Stamp& stamp,
                                  absl::FunctionRef<absl::Status(DaemonLane&)> use) {
  // A lane that has been idle may have ended unnoticed, with the shard that it led to.
  if (const auto kept = lanes_.find(daemon); kept != lanes_.end()) {
    if (use(kept->second).ok()) return absl::OkStatus();
    lanes_.erase(kept);
    ZEROD_RETURN_IF_ERROR(check_());
  }
  ZEROD_ASSIGN_OR_RETURN(DaemonLane lane,
                         DaemonLane::Open(dial_, daemons_[static_cast<int>(daemon)], stamp,
                                          /*from_daemon=*/true, budget_, lease_, check_));
  ZEROD_RETURN_IF_ERROR(use(lane));
  lanes_.emplace(daemon, std::move(lane));
  return absl::OkStatus();
}

absl::Status Replicator::Forward(const v1::Stamp& stamp) {
  std::vector<std::vector<Chunk*>> due(daemons_.size());
  for (Chunk& chunk : store_.chunks()) {
    if (!chunk.is_primary() || !chunk.Squares(stamp.attempt())) continue;
    for (const uint32_t backup : store_.owners().BackupsOf(chunk.number())) {
      due[backup].push_back(&chunk);
    }
  }
  // Each begins with its neighbour, so that not all send to the same daemon at once.
  for (size_t distance = 1; distance < due.size(); ++distance) {
    const auto daemon = static_cast<uint32_t>((self_ + distance) % due.size());
    if (due[daemon].empty()) continue;
    const absl::Status status = WithLane(daemon, stamp, [&](DaemonLane& lane) {
      return lane.Forward(stamp, due[daemon], store_, Deadline(kForwardTimeout, check_));
    });
    ZEROD_RETURN_IF_ERROR(Annotate(
        status, "it cannot send its sums to " + daemons_[static_cast<int>(daemon)].address()));
  }
  return absl::OkStatus();
}

absl::Status Replicator::FillSlice(const v1::Stamp& stamp) {
  if (is_filled()) return absl::OkStatus();
  const std::span<Chunk> all = store_.chunks();
  const uint32_t primary = store_.owners().Of(all[next_to_fill_].number());
  std::vector<Chunk*> slice;
  size_t end = next_to_fill_;
  for (size_t bytes = 0; end < all.size() && bytes < kSliceBytes; ++end) {
    if (all[end].role() != Chunk::Role::kFilling) continue;
    if (store_.owners().Of(all[end].number()) != primary) break;
    slice.push_back(&all[end]);
    bytes += all[end].SizeBytes(kMaster);
  }
  const std::vector<Parcel> parcels = CutParcels(store_.layout(), std::move(slice));
  const absl::Status status = WithLane(primary, stamp, [&](DaemonLane& lane) {
    return lane.Fetch(stamp, parcels, store_, Deadline(lease_, check_));
  });
  ZEROD_RETURN_IF_ERROR(Annotate(
      status, "it cannot fetch new copies from " + daemons_[static_cast<int>(primary)].address()));
  next_to_fill_ = end;
  SkipWhole();
  return absl::OkStatus();
}

void Replicator::SkipWhole() {
  while (!is_filled() && store_.chunks()[next_to_fill_].role() != Chunk::Role::kFilling) {
    ++next_to_fill_;
  }
}

}  // namespace zerod::server
