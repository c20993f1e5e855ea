#include "server/shard/migration.h"

namespace zerod::server {
namespace {

// The donor may still be at the last step's update.
constexpr absl::Duration kFetchTimeout = absl::Minutes(10);

}  // namespace

absl::Status FetchFromDonors(Store& store, const v1::Stamp& stamp, const v1::CreateShard& create,
                             MemoryBudget& budget, const DialLane& dial,
                             const std::function<absl::Status()>& check) {
  ZEROD_ASSIGN_OR_RETURN(const ChunkOwners owners,
                         ChunkOwners::Create(store.layout(), create.donors()));
  const v1::Endpoint& self = create.placement().daemons(static_cast<int>(create.daemon()));
  for (int index = 0; index < create.donors().daemons_size(); ++index) {
    const v1::Endpoint& donor = create.donors().daemons(index);
    if (donor.daemon_id() == self.daemon_id()) continue;
    const std::vector<Parcel> parcels =
        CutParcels(store.layout(), Select(store.chunks(), [&](const Chunk& chunk) {
                     return owners.Of(chunk.number()) == static_cast<uint32_t>(index);
                   }));
    if (parcels.empty()) continue;
    absl::StatusOr<DaemonLane> lane = DaemonLane::Open(
        dial, donor, stamp, /*from_daemon=*/false, budget, absl::Seconds(create.lease_s()), check);
    const absl::Status status =
        lane.ok() ? lane->Fetch(stamp, parcels, store, Deadline(kFetchTimeout, check))
                  : lane.status();
    ZEROD_RETURN_IF_ERROR(Annotate(
        status, absl::StrCat("daemon ", self.address(), " cannot fetch from ", donor.address())));
  }
  return absl::OkStatus();
}

}  // namespace zerod::server
