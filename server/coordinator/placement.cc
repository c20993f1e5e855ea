#include "server/coordinator/placement.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "common/status.h"
#include "common/text.h"

namespace zerod::server {
namespace {

// Enough for even shares; few enough that a placement is small whatever the model's size.
constexpr uint64_t kStripesPerDaemon = 64;

// Stops when `visit` returns false, and then returns false.
template <typename Visit>
bool ForEachChunk(const Layout& layout, v1::Tier tier, const Visit& visit) {
  for (const TensorLayout& tensor : layout.tensors()) {
    for (int64_t chunk = 0; chunk < tensor.chunks(); ++chunk) {
      if (!visit(ChunkFootprint(layout, tensor, tensor.ChunkElements(chunk), tier))) return false;
    }
  }
  return true;
}

// What shares are kept even in.
uint64_t Bulk(const Footprint& size) { return size.memory_bytes + size.disk_bytes; }

absl::Status DoesNotFit(const Footprint& state, std::span<const uint64_t> free_bytes,
                        uint64_t staging_bytes) {
  const uint64_t free = std::accumulate(free_bytes.begin(), free_bytes.end(), uint64_t{0});
  return Fail(absl::StatusCode::kResourceExhausted, "the job needs ",
              FormatBytes(state.memory_bytes), " for its state and ", FormatBytes(staging_bytes),
              " on each daemon for transfers, ", "but ", free_bytes.size(),
              free_bytes.size() == 1 ? " daemon has " : " daemons have ", FormatBytes(free),
              " free; raise --memory, ",
              state.disk_bytes > 0 ? "use fewer trainers"
                                   : "add a daemon, set offload_optimizer.device to \"nvme\"",
              " or delete a job");
}

}  // namespace

absl::StatusOr<Plan> Place(const Layout& layout, v1::Tier tier,
                           std::span<const uint64_t> free_bytes, uint64_t staging_bytes) {
  Footprint total;
  ForEachChunk(layout, tier, [&](const Footprint& size) {
    total += size;
    return true;
  });
  const uint64_t stripe_bytes =
      Bulk(total) / (kStripesPerDaemon * std::max<size_t>(free_bytes.size(), 1));

  std::vector<Plan::Share> shares(free_bytes.size());
  const auto fits = [&](size_t daemon, uint64_t bytes) {
    return staging_bytes + shares[daemon].size.memory_bytes + bytes <= free_bytes[daemon];
  };
  const auto emptiest = [&](uint64_t bytes) {
    std::optional<size_t> best;
    for (size_t daemon = 0; daemon < shares.size(); ++daemon) {
      if (fits(daemon, bytes) && (!best || Bulk(shares[daemon].size) < Bulk(shares[*best].size))) {
        best = daemon;
      }
    }
    return best;
  };

  Plan plan;
  std::optional<size_t> daemon;
  uint64_t in_stripe = 0;
  const bool placed = ForEachChunk(layout, tier, [&](const Footprint& size) {
    if (!daemon || in_stripe >= stripe_bytes || !fits(*daemon, size.memory_bytes)) {
      daemon = emptiest(size.memory_bytes);
      if (!daemon) return false;
      in_stripe = 0;
      if (plan.runs.empty() || plan.runs.back().daemon() != *daemon) {
        plan.runs.emplace_back().set_daemon(*daemon);
      }
    }
    plan.runs.back().set_chunks(plan.runs.back().chunks() + 1);
    in_stripe += Bulk(size);
    shares[*daemon].size += size;
    ++shares[*daemon].chunks;
    return true;
  });
  if (!placed) return DoesNotFit(total, free_bytes, staging_bytes);

  std::vector<uint32_t> index_of(shares.size());
  for (size_t i = 0; i < shares.size(); ++i) {
    shares[i].daemon = i;
    index_of[i] = plan.shares.size();
    if (shares[i].chunks > 0) plan.shares.push_back(shares[i]);
  }
  for (v1::Placement::Run& run : plan.runs) run.set_daemon(index_of[run.daemon()]);
  return plan;
}

}  // namespace zerod::server
