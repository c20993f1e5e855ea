// Where a gpu-tier job's chunks go when daemons join and are drained.
#include <algorithm>
#include <map>

#include "common/footprint.h"
#include "server/coordinator/placement/gpu_assignment.h"
#include "server/coordinator/placement/plan_builder.h"
#include "server/coordinator/placement/planner.h"
#include "tests/cpp/checks.h"
#include "tests/cpp/specs.h"

namespace zerod::test {
namespace {

constexpr auto kEvenly = server::PlanBuilder::Preference::kEmptiest;

// Daemons with random GPUs, and a job of a random shape that begins on the first of them.
class GpuHosts {
 public:
  static constexpr int64_t kMebibyte = 1 << 20;

  // A daemon, and one of its GPUs as in Placement.Range.
  using Home = std::pair<server::PeerId, uint32_t>;

  explicit GpuHosts(Dice& dice) : dice_(dice) {
    std::vector<Tensor> tensors(dice.Between(1, 6));
    for (Tensor& tensor : tensors) tensor = {{dice.Between(1, 10'000'000)}, 1 << 18};
    job = {.layout = Must(Layout::Create(Spec(tensors))), .tier = v1::TIER_GPU};
    for (const TensorLayout& tensor : job.layout.tensors()) {
      for (int64_t chunk = 0; chunk < tensor.chunks(); ++chunk) {
        const Footprint size = ChunkFootprint(tensor, tensor.ChunkElements(chunk), job.tier);
        state_bytes.push_back(size.memory_bytes - kChunkRecordBytes);
      }
    }
    Add();
    server::PlanBuilder plan(job, budgets, 0, kEvenly);
    EXPECT_FALSE(plan.PlaceNew(1).has_value());
    plan.WriteTo(job);
  }

  // The candidate has its whole budgets.
  server::Candidate& Add() {
    server::Candidate& candidate =
        budgets.emplace_back(server::Candidate{.daemon = ++last_daemon_});
    candidate.free_bytes = uint64_t{1} << 40;
    for (int64_t gpus = dice_.Between(0, 2); gpus > 0; --gpus) {
      candidate.endpoint.add_gpus();
      candidate.gpu_bytes.push_back(dice_.Between(0, dice_.OneIn(2) ? 100 : 1000) * kMebibyte);
    }
    return candidate;
  }

  std::vector<server::Candidate> Candidates() const {
    std::vector<server::Candidate> candidates = budgets;
    for (const server::JobSetup::Shard& shard : job.shards) {
      server::Candidate& candidate =
          *std::ranges::find(candidates, shard.daemon, &server::Candidate::daemon);
      for (int gpu = 0; gpu < shard.size.gpu_bytes_size(); ++gpu) {
        EXPECT_LE(shard.size.gpu_bytes(gpu), candidate.gpu_bytes.at(gpu));
        candidate.gpu_bytes[gpu] -= shard.size.gpu_bytes(gpu);
      }
    }
    return candidates;
  }

  std::vector<Home> Homes() const {
    std::vector<Home> homes;
    for (const v1::Placement::Range& range : job.placement.ranges()) {
      homes.insert(homes.end(), range.chunks(),
                   {job.shards.at(range.daemon()).daemon, range.gpu()});
    }
    return homes;
  }

  // They must be what a daemon will allocate for the placement.
  void CheckSizes() const {
    std::map<Home, uint64_t> bytes;
    const std::vector<Home> homes = Homes();
    for (size_t chunk = 0; chunk < homes.size(); ++chunk) {
      const auto [daemon, gpu] = homes[chunk];
      bytes[{daemon, 0}] += kChunkRecordBytes + (gpu == 0 ? state_bytes[chunk] : 0);
      if (gpu == 0) continue;
      bytes.try_emplace(homes[chunk], kGpuScratchBytes).first->second +=
          state_bytes[chunk] + kGpuChunkRecordBytes;
    }
    for (const server::JobSetup::Shard& shard : job.shards) {
      EXPECT_EQ(shard.size.memory_bytes(), (bytes[{shard.daemon, 0}]));
      for (int gpu = 0; gpu < shard.size.gpu_bytes_size(); ++gpu) {
        EXPECT_EQ(shard.size.gpu_bytes(gpu), (bytes[{shard.daemon, gpu + 1}]));
      }
    }
  }

  server::JobSetup job;
  std::vector<server::Candidate> budgets;
  std::vector<uint64_t> state_bytes;  // by chunk

 private:
  Dice& dice_;
  server::PeerId last_daemon_ = 0;
};

server::Candidate WithGpu(server::PeerId daemon, uint64_t gpu_mebibytes) {
  server::Candidate candidate{
      .daemon = daemon, .free_bytes = uint64_t{1} << 40, .gpu_bytes = {gpu_mebibytes << 20}};
  candidate.endpoint.add_gpus();
  return candidate;
}

TEST(GpuPlacementTest, OnlyTheLastLayersOverflowAndOnlyWhenAllGpusAreFull) {
  server::JobSetup job{.layout = Must(Layout::Create(Spec({{{100 << 18}}}))), .tier = v1::TIER_GPU};
  std::vector candidates{WithGpu(1, 0), WithGpu(2, 40), WithGpu(3, 200)};
  ASSERT_OK(PlaceJob(job, {}, [&](const server::JobSetup&) { return candidates; }));
  for (size_t i = 1; i < candidates.size(); ++i) {
    EXPECT_GE(job.shards.at(i).size.gpu_bytes(0), server::GpuCapacity(candidates[i].gpu_bytes));
  }
  uint64_t leading_chunks = 0;
  for (const v1::Placement::Range& range : job.placement.ranges()) {
    if (range.gpu() == 0) break;
    leading_chunks += range.chunks();
  }
  // Each of the two GPUs may have room for a part of one more chunk.
  constexpr uint64_t kChunkBytes = 3 * kFrameBytes + kGpuChunkRecordBytes;
  EXPECT_GE((leading_chunks + 2) * kChunkBytes, server::GpuCapacity(candidates[1].gpu_bytes) +
                                                    server::GpuCapacity(candidates[2].gpu_bytes));
}

// The daemon that is not in `changed` keeps its shard, so its part of the placement must not
// change.
TEST(GpuRebalanceTest, AMoveLeavesOtherDaemonsAloneThoughTheirChunksMayNoLongerBeOnGpus) {
  server::JobSetup job{.layout = Must(Layout::Create(Spec({{{20 << 18}, 0, kFrozen}}))),
                       .tier = v1::TIER_GPU};
  job.gpu_limits.set_least_released_elements(1);
  std::vector candidates{WithGpu(1, 100), WithGpu(2, 100)};
  ASSERT_OK(PlaceJob(job, {}, [&](const server::JobSetup&) { return candidates; }));
  job.gpu_limits.set_least_released_elements(0);
  candidates[1].is_draining = true;
  candidates[0].free_bytes = 0;
  candidates.push_back(WithGpu(3, 100));
  const server::Relocation plan = Must(RelocateJob(job, candidates, 0));
  EXPECT_EQ(plan.changed, (std::set<server::PeerId>{2, 3}));
  EXPECT_EQ(plan.next.shards[0].size.gpu_bytes(0), job.shards[0].size.gpu_bytes(0));
}

TEST(GpuRebalanceTest, UsesGpusAsFarAsTheyHaveRoomAndLeavesOtherChunksAlone) {
  constexpr uint64_t kChunkBytes = 3 * kFrameBytes + kChunkRecordBytes;
  int spills = 0;
  int rescues = 0;
  int even_joins = 0;
  for (uint64_t seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    GpuHosts hosts(dice);
    const uint64_t total = server::TotalFootprint(hosts.job.layout, v1::TIER_GPU).memory_bytes;
    for (int change = 0; change < 6; ++change) {
      const auto has_shard = [&](const server::Candidate& candidate) {
        return std::ranges::count(hosts.job.shards, candidate.daemon,
                                  &server::JobSetup::Shard::daemon) > 0;
      };
      std::erase_if(hosts.budgets, std::not_fn(has_shard));
      const size_t shards = hosts.budgets.size();
      const bool drains = dice.OneIn(2);
      if (drains) hosts.budgets[dice.Between(0, std::ssize(hosts.budgets) - 1)].is_draining = true;
      const server::PeerId newcomer = hosts.Add().daemon;
      const std::vector<server::Candidate> candidates = hosts.Candidates();
      const std::vector<GpuHosts::Home> before = hosts.Homes();
      const server::Relocation moved =
          Must(server::PlanBuilder(hosts.job, candidates, 0, kEvenly).NextMove());
      if (!moved.changed.empty()) hosts.job = moved.next;
      hosts.CheckSizes();

      const std::vector<GpuHosts::Home> after = hosts.Homes();
      uint64_t onto_gpus = 0;
      uint64_t spilled = 0;
      uint64_t overflow = 0;
      uint64_t left_over = 0;
      for (size_t chunk = 0; chunk < after.size(); ++chunk) {
        const uint64_t bytes = hosts.state_bytes[chunk] + kChunkRecordBytes;
        if (before[chunk].second == 0) overflow += bytes;
        if (after[chunk].second == 0) left_over += bytes;
        if (after[chunk].first == before[chunk].first) {
          EXPECT_EQ(after[chunk].second, before[chunk].second);
          continue;
        }
        (after[chunk].second != 0 ? onto_gpus : spilled) += bytes;
        EXPECT_TRUE(drains || after[chunk].first == newcomer);
      }
      spills += spilled > 0 ? 1 : 0;
      for (const server::Candidate& candidate : hosts.Candidates()) {
        EXPECT_FALSE(candidate.is_draining && has_shard(candidate));
        if (candidate.is_draining || spilled == 0) continue;
        // The plan counts on each GPU for a scratch area and the largest chunk less than it has.
        const uint64_t margin =
            candidate.gpu_bytes.size() * (kGpuScratchBytes + kMaxArrays * kFrameBytes);
        EXPECT_LT(server::GpuCapacity(candidate.gpu_bytes), margin + kChunkBytes);
      }
      if (drains) continue;
      EXPECT_EQ(spilled, 0U);
      const uint64_t room = server::GpuCapacity(candidates.back().gpu_bytes);
      const uint64_t even = total / candidates.size();
      const uint64_t slack = shards * (even / server::kStripesPerDaemon + 2 * kChunkBytes);
      EXPECT_LE(left_over, overflow - std::min(overflow, room) + slack);
      EXPECT_GE(onto_gpus + slack, std::min(room, even));
      if (room >= total) {
        EXPECT_EQ(left_over, 0U);
        rescues += overflow > 0 ? 1 : 0;
      }
      if (overflow == 0 && shards == 1) {
        EXPECT_LE(onto_gpus, even + slack);
        even_joins += onto_gpus > 0 ? 1 : 0;
      }
    }
  }
  for (const int count : {spills, rescues, even_joins}) EXPECT_GT(count, 10);
}

}  // namespace
}  // namespace zerod::test
