#include "server/shard/replicator.h"

#include <algorithm>
#include <vector>

#include "common/status.h"

namespace zerod::server {
namespace {

// A backup or a donor may still be at the last step's update. The coordinator ends a wait for one
// that is lost.
constexpr absl::Duration kPeerTimeout = absl::Minutes(10);
// One call of FillSome fetches about so many bytes of masters. A command may wait for that call.
constexpr size_t kFillBytes = size_t{4} << 20;

}  // namespace

absl::Status FetchFromDonors(Store& store, const v1::Stamp& stamp, const v1::CreateShard& create,
                             const DaemonLane::Dialer& dialer) {
  ZEROD_ASSIGN_OR_RETURN(const ChunkOwners owners,
                         ChunkOwners::Create(store.layout(), create.donors()));
  const v1::Endpoint& self = create.placement().daemons(static_cast<int>(create.daemon()));
  std::map<uint32_t, std::vector<Chunk*>> by_donor;
  for (Chunk& chunk : store.chunks()) by_donor[owners.Of(chunk.number())].push_back(&chunk);
  for (const auto& [index, chunks] : by_donor) {
    const v1::Endpoint& donor = create.donors().daemons(static_cast<int>(index));
    if (donor.daemon_id() == self.daemon_id()) continue;
    absl::StatusOr<DaemonLane> lane = DaemonLane::Open(dialer, donor, stamp, /*from_daemon=*/false,
                                                       absl::Seconds(create.lease_s()));
    const absl::Status status =
        lane.ok() ? lane->Fetch(stamp, chunks, store, Deadline(kPeerTimeout, dialer.check))
                  : lane.status();
    ZEROD_RETURN_IF_ERROR(Annotate(status, "it cannot fetch from " + donor.address()));
  }
  return absl::OkStatus();
}

Replicator::Replicator(Store& store, const v1::CreateShard& description, DaemonLane::Dialer dialer)
    : store_(store),
      daemons_(description.placement().daemons()),
      self_(description.daemon()),
      lease_(absl::Seconds(description.lease_s())),
      dialer_(std::move(dialer)) {
  SkipFilled();
}

absl::Status Replicator::WithLane(uint32_t daemon, const v1::Stamp& stamp,
                                  absl::FunctionRef<absl::Status(DaemonLane&)> use) {
  // A lane that has been idle may have ended unnoticed, with the shard that it led to.
  if (const auto kept = lanes_.find(daemon); kept != lanes_.end()) {
    if (use(kept->second).ok()) return absl::OkStatus();
    lanes_.erase(kept);
    ZEROD_RETURN_IF_ERROR(dialer_.check());
  }
  ZEROD_ASSIGN_OR_RETURN(DaemonLane lane,
                         DaemonLane::Open(dialer_, daemons_[static_cast<int>(daemon)], stamp,
                                          /*from_daemon=*/true, lease_));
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
  // Each daemon begins with its neighbour, so that not all send to the same one at once.
  for (size_t distance = 1; distance < due.size(); ++distance) {
    const auto daemon = static_cast<uint32_t>((self_ + distance) % due.size());
    if (due[daemon].empty()) continue;
    const absl::Status status = WithLane(daemon, stamp, [&](DaemonLane& lane) {
      return lane.Forward(stamp, due[daemon], store_, Deadline(kPeerTimeout, dialer_.check));
    });
    ZEROD_RETURN_IF_ERROR(Annotate(
        status, "it cannot send its sums to " + daemons_[static_cast<int>(daemon)].address()));
  }
  return absl::OkStatus();
}

absl::Status Replicator::FillSome(const v1::Stamp& stamp) {
  if (is_filled()) return absl::OkStatus();
  const std::span<Chunk> all = store_.chunks();
  const uint32_t primary = store_.owners().Of(all[next_to_fill_].number());
  std::vector<Chunk*> chunks;
  size_t end = next_to_fill_;
  for (size_t bytes = 0; end < all.size() && bytes < kFillBytes; ++end) {
    if (all[end].role() != Chunk::Role::kFilling) continue;
    if (store_.owners().Of(all[end].number()) != primary) break;
    chunks.push_back(&all[end]);
    bytes += all[end].SizeBytes(kMaster);
  }
  const absl::Status status = WithLane(primary, stamp, [&](DaemonLane& lane) {
    return lane.Fetch(stamp, chunks, store_, Deadline(lease_, dialer_.check));
  });
  ZEROD_RETURN_IF_ERROR(Annotate(
      status, "it cannot fetch new copies from " + daemons_[static_cast<int>(primary)].address()));
  next_to_fill_ = end;
  SkipFilled();
  return absl::OkStatus();
}

void Replicator::SkipFilled() {
  while (!is_filled() && store_.chunks()[next_to_fill_].role() != Chunk::Role::kFilling) {
    ++next_to_fill_;
  }
}

}  // namespace zerod::server
