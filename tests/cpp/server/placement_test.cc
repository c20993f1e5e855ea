// Where chunks go, and that the norm does not depend on it.
#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <ranges>

#include "common/footprint.h"
#include "common/status.h"
#include "common/text.h"
#include "server/coordinator/placement/plan_builder.h"
#include "server/coordinator/placement/planner.h"
#include "server/exact_sum.h"
#include "tests/cpp/checks.h"
#include "tests/cpp/specs.h"

namespace zerod::test {
namespace {

using server::ExactSum;
using server::JobSetup;
using Bytes = std::vector<uint64_t>;

constexpr uint64_t kPlenty = uint64_t{1} << 50;

TEST(ExactSumTest, HoldsAnyFloatExactly) {
  using Limits = std::numeric_limits<float>;
  std::vector<float> values{0, Limits::denorm_min(), Limits::min(), Limits::max()};
  for (uint32_t exponent = 0; exponent < 255; ++exponent) {
    values.push_back(std::bit_cast<float>(exponent << 23 | 0x7abcdf));
  }
  for (const float value : values) {
    ExactSum sum;
    sum.Add(value);
    EXPECT_EQ(sum.Value(), static_cast<double>(value));
  }
}

TEST(ExactSumTest, KeepsWhatAFloatWouldLose) {
  ExactSum sum;
  sum.Add(0x1p30F);
  for (int i = 0; i < 1 << 16; ++i) sum.Add(0x1p-16F);
  EXPECT_EQ(sum.Value(), 0x1p30 + 1);
}

TEST(ExactSumTest, DependsOnNeitherOrderNorGrouping) {
  Dice dice(5);
  std::vector<float> values(2000);
  ExactSum whole;
  for (float& value : values) {
    value = std::bit_cast<float>(static_cast<uint32_t>(dice.Between(0, 0x7f7fffff)));
    whole.Add(value);
  }
  std::sort(values.begin(), values.end());
  std::vector<ExactSum> parts(3);
  long double model = 0;
  for (const float value : values) {
    parts[dice.Between(0, 2)].Add(value);
    model += value;
  }
  ExactSum merged;
  for (const ExactSum& part : parts) {
    for (size_t i = 0; i < part.limbs.size(); ++i) merged.limbs.at(i) += part.limbs.at(i);
  }
  EXPECT_EQ(merged.limbs, whole.limbs);
  EXPECT_DOUBLE_EQ(whole.Value(), static_cast<double>(model));
}

Bytes ChunkBytes(const Layout& layout) {
  Bytes bytes;
  for (const TensorLayout& tensor : layout.tensors()) {
    for (int64_t chunk = 0; chunk < tensor.chunks(); ++chunk) {
      bytes.push_back(
          ChunkFootprint(tensor, tensor.ChunkElements(chunk), v1::TIER_CPU).memory_bytes);
    }
  }
  return bytes;
}

// Daemons 1, 2 and so on have so much free besides what they keep for transfers.
absl::StatusOr<JobSetup> Place(const Layout& layout, const Bytes& free) {
  std::vector<server::Candidate> candidates;
  for (const uint64_t bytes : free) {
    candidates.push_back({.daemon = candidates.size() + 1, .free_bytes = bytes + StagingBytes(0)});
  }
  JobSetup job{.layout = layout};
  ZEROD_RETURN_IF_ERROR(PlaceJob(job, {}, [&](const JobSetup&) { return candidates; }));
  return job;
}

// The daemon of each chunk.
std::vector<server::PeerId> Owners(const JobSetup& job) {
  std::vector<server::PeerId> owners;
  for (const v1::Placement::Range& range : job.placement.ranges()) {
    owners.insert(owners.end(), range.chunks(), job.shards.at(range.daemon()).daemon);
  }
  return owners;
}

// What each daemon holds by the job's ranges, which must agree with its shards.
Bytes Held(const JobSetup& job, size_t daemons, uint64_t overhead_bytes = 0) {
  const Bytes chunks = ChunkBytes(job.layout);
  const std::vector<server::PeerId> owners = Owners(job);
  EXPECT_EQ(owners.size(), chunks.size());
  Bytes held(daemons);
  for (size_t chunk = 0; chunk < chunks.size(); ++chunk)
    held.at(owners.at(chunk) - 1) += chunks[chunk];
  for (const JobSetup::Shard& shard : job.shards) {
    EXPECT_GT(shard.chunks, 0U);
    EXPECT_EQ(shard.chunks, static_cast<uint64_t>(std::ranges::count(owners, shard.daemon)));
    EXPECT_EQ(shard.size.memory_bytes(), held[shard.daemon - 1] + overhead_bytes);
  }
  return held;
}

Layout Transformer(int blocks) {
  std::vector<Tensor> tensors{{{50257, 768}}};
  for (int block = 0; block < blocks; ++block) {
    tensors.insert(tensors.end(), {{{768}}, {{768, 2304}}, {{2304}}, {{768, 3072}}, {{3072, 768}}});
  }
  return Must(Layout::Create(Spec(tensors)));
}

TEST(PlacementTest, CountsEveryArrayOfAChunk) {
  const Layout layout = Must(Layout::Create(Spec({{{64}},
                                                  {{64}, 0, kTrainable, v1::DTYPE_BFLOAT16},
                                                  {{64}, 0, kFrozen, v1::DTYPE_INT8},
                                                  {{64}, 0, kBuffer, v1::DTYPE_INT64}})));
  Bytes per_element;
  for (uint64_t bytes : ChunkBytes(layout)) per_element.push_back((bytes - kChunkRecordBytes) / 64);
  // The second has half a master, and a cache line for its row's header.
  EXPECT_EQ(per_element, (Bytes{12, 13, 1, 16}));
}

TEST(PlacementTest, ShardsAreEvenAndRangesFew) {
  const Layout layout = Transformer(12);
  for (const int daemons : {1, 2, 3, 7}) {
    const JobSetup job = Must(Place(layout, Bytes(daemons, kPlenty)));
    const Bytes held = Held(job, daemons);
    const auto [least, most] = std::minmax_element(held.begin(), held.end());
    EXPECT_LT(*most - *least, *most / 20) << daemons;
    EXPECT_LE(job.placement.ranges_size(), daemons == 1 ? 1 : 65 * daemons);
    EXPECT_GE(job.placement.ranges_size(), daemons == 1 ? 1 : 16 * daemons);
  }
}

TEST(PlacementTest, RespectsFreeMemoryAndRefusesOnlyWhenItIsShort) {
  Dice dice(6);
  int refusals = 0;
  for (int round = 0; round < 300; ++round) {
    std::vector<Tensor> tensors(dice.Between(1, 6));
    for (Tensor& tensor : tensors) tensor = {{dice.Between(1, 900)}, dice.Between(20, 100)};
    const Layout layout = Must(Layout::Create(Spec(tensors)));
    const Bytes chunks = ChunkBytes(layout);
    const uint64_t spare = *std::max_element(chunks.begin(), chunks.end());
    int64_t shortfall = 0;
    for (uint64_t bytes : chunks) shortfall += static_cast<int64_t>(bytes);
    Bytes free(dice.Between(1, 4));
    for (uint64_t& bytes : free) {
      bytes = dice.Between(0, 25'000);
      shortfall -= static_cast<int64_t>(bytes - std::min(bytes, spare));
    }
    const absl::StatusOr<JobSetup> job = Place(layout, free);
    if (!job.ok()) {
      ++refusals;
      EXPECT_GT(shortfall, 0) << round;
      continue;
    }
    const Bytes held = Held(*job, free.size());
    for (size_t i = 0; i < free.size(); ++i) EXPECT_LE(held[i], free[i]) << round;
  }
  EXPECT_GT(refusals, 30);
  EXPECT_LT(refusals, 270);
}

TEST(PlacementTest, FitsToTheByteAndOtherwiseGivesTheNumbers) {
  const Layout layout = Must(Layout::Create(Spec({{{1 << 18}}})));
  const uint64_t needed = ChunkBytes(layout)[0];
  const JobSetup job = Must(Place(layout, {0, needed, 0}));
  ASSERT_EQ(job.shards.size(), 1U);
  EXPECT_EQ(job.shards[0].daemon, 2U);
  EXPECT_FAILS(Place(layout, {needed - 1}), kResourceExhausted,
               "needs 3.0 MiB for its state and " + FormatBytes(StagingBytes(0)) +
                   " on each daemon for transfers, but 1 daemon has " +
                   FormatBytes(needed + StagingBytes(0)) + " free");
}

// The ranges are not ones that this planner would cut, as in a job that an older version placed.
TEST(PlacementTest, AnAmendmentMovesNoChunkAndFillsTheEmptiestShardsThatHaveRoom) {
  const Tensor tensor{{6400}, 64};
  JobSetup job{.layout = Must(Layout::Create(Spec({tensor})))};
  const uint64_t chunk_bytes = ChunkBytes(job.layout)[0];
  for (const uint64_t chunks : {83, 17}) {
    v1::Placement::Range& range = *job.placement.add_ranges();
    range.set_daemon(job.shards.size());
    range.set_chunks(chunks);
    job.placement.add_daemons()->set_address(std::to_string(chunks));
    job.shards.push_back({.daemon = job.shards.size() + 1, .chunks = chunks});
    job.shards.back().size.set_memory_bytes(chunks * chunk_bytes);
  }
  v1::Amend amend;
  *amend.mutable_spec() = Spec({tensor, tensor});
  amend.add_sources(-1);
  amend.add_sources(0);
  const auto extend = [&](uint64_t first_chunks, uint64_t second_chunks) {
    return ExtendJob(job, {}, amend, Must(Layout::Create(amend.spec())),
                     {{first_chunks * chunk_bytes + kTensorRecordBytes},
                      {second_chunks * chunk_bytes + kTensorRecordBytes}});
  };
  const JobSetup even = Must(extend(100, 100));
  EXPECT_TRUE(std::ranges::equal(Owners(even) | std::views::drop(100), Owners(job)));
  EXPECT_NEAR(Held(even, 2, kTensorRecordBytes)[0], 100 * chunk_bytes, 2 * chunk_bytes);
  EXPECT_EQ(Held(Must(extend(91, 9)), 2, kTensorRecordBytes)[1], 26 * chunk_bytes);
  EXPECT_FAILS(extend(90, 9), kResourceExhausted,
               "needs " + FormatBytes(10 * chunk_bytes + kTensorRecordBytes) +
                   " more on daemon 17, which has " +
                   FormatBytes(9 * chunk_bytes + kTensorRecordBytes) + " free");
}

TEST(RebalanceTest, DaemonsThatJoinOneByOneGetWorkThroughoutAndLeaveThePlacementSmall) {
  JobSetup job = Must(Place(Transformer(96), {kPlenty}));
  std::vector<server::Candidate> candidates{{.daemon = 1, .free_bytes = kPlenty}};
  while (candidates.size() < 12) {
    const server::PeerId newcomer = candidates.size() + 1;
    candidates.push_back({.daemon = newcomer, .free_bytes = kPlenty});
    job = Must(RelocateJob(job, candidates, 1)).next;
    const Bytes held = Held(job, newcomer);
    EXPECT_LT(std::ranges::max(held) - std::ranges::min(held), held[0] / 20) << newcomer;
    EXPECT_LT(job.placement.ranges().size(), 2 * server::kStripesPerDaemon * newcomer);
    const std::vector<server::PeerId> owners = Owners(job);
    const size_t eighth = owners.size() / 8;
    for (size_t part = 0; part < 8; ++part) {
      EXPECT_GT(std::ranges::count(std::span(owners).subspan(part * eighth, eighth), newcomer), 0);
    }
    EXPECT_TRUE(Must(RelocateJob(job, candidates, 1)).IsEmpty());
  }
}

// Daemons join and are drained, one change after another, under jobs of random shapes.
TEST(RebalanceTest, KeepsShardsEvenAndWithinBudgetsAndMovesNoMoreThanItMust) {
  constexpr uint64_t kStaging = 1000;
  constexpr uint64_t kOverhead = 100;
  int refusals = 0;
  for (uint64_t seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    std::vector<Tensor> tensors(dice.Between(1, 6));
    for (Tensor& tensor : tensors) tensor = {{dice.Between(1, 20000)}, dice.Between(20, 200)};
    server::JobSetup job{.layout = Must(Layout::Create(Spec(tensors)))};
    const Bytes chunks = ChunkBytes(job.layout);
    const uint64_t total = std::accumulate(chunks.begin(), chunks.end(), uint64_t{0});
    const uint64_t largest = std::ranges::max(chunks);
    job.placement.add_daemons();
    job.placement.add_ranges()->set_chunks(chunks.size());
    job.shards.push_back({.daemon = 1, .chunks = chunks.size()});
    job.shards[0].size.set_memory_bytes(total + kOverhead);
    const bool is_tight = dice.OneIn(2);
    server::PeerId last_daemon = 1;

    for (int change = 0; change < 6; ++change) {
      const bool drains = dice.OneIn(3);
      std::vector<server::Candidate> candidates;
      candidates.reserve(job.shards.size() + 2);
      for (const server::JobSetup::Shard& shard : job.shards) candidates.push_back({shard.daemon});
      if (drains) candidates[dice.Between(0, std::ssize(candidates) - 1)].is_draining = true;
      for (int64_t i = dice.Between(drains ? 0 : 1, 2); i > 0; --i)
        candidates.push_back({++last_daemon});
      for (server::Candidate& candidate : candidates) {
        candidate.overhead_bytes = kOverhead;
        candidate.free_bytes =
            is_tight ? dice.Between(0, static_cast<int64_t>(total / 2)) : kPlenty;
      }
      const auto moved =
          server::PlanBuilder(job, candidates, kStaging, server::PlanBuilder::Preference::kEmptiest)
              .NextMove();
      if (!moved.ok()) {
        EXPECT_FAILS(moved, kResourceExhausted);
        EXPECT_TRUE(drains && (is_tight || candidates.size() == 1));
        ++refusals;
        continue;
      }
      const server::JobSetup next = moved->changed.empty() ? job : moved->next;
      const std::vector<server::PeerId> before = Owners(job);
      const std::vector<server::PeerId> after = Owners(next);
      ASSERT_EQ(after.size(), chunks.size());
      Bytes had(last_daemon + 1);
      Bytes given = had;
      Bytes taken = had;
      for (size_t chunk = 0; chunk < chunks.size(); ++chunk) {
        had[before[chunk]] += chunks[chunk];
        if (before[chunk] == after[chunk]) continue;
        given[before[chunk]] += chunks[chunk];
        taken[after[chunk]] += chunks[chunk];
      }
      const auto held = [&](server::PeerId id) { return had[id] + taken[id] - given[id]; };
      for (const server::JobSetup::Shard& shard : next.shards) {
        EXPECT_GT(shard.chunks, 0U);
        EXPECT_EQ(shard.chunks, static_cast<uint64_t>(std::ranges::count(after, shard.daemon)));
        EXPECT_EQ(shard.size.memory_bytes(), held(shard.daemon) + kOverhead);
      }
      const uint64_t even = total / candidates.size();
      const uint64_t stripe = even / server::kStripesPerDaemon + largest;
      uint64_t least = total;
      for (const server::Candidate& candidate : candidates) {
        const bool may_take = drains ? !candidate.is_draining : had[candidate.daemon] == 0;
        if (may_take) least = std::min(least, held(candidate.daemon));
      }
      for (const server::Candidate& candidate : candidates) {
        const server::PeerId id = candidate.daemon;
        EXPECT_EQ(moved->changed.contains(id), given[id] + taken[id] > 0);
        if (taken[id] > 0) {
          EXPECT_LE(taken[id] + kOverhead + (had[id] == 0 ? kStaging : 0), candidate.free_bytes);
          // A stripe from each donor may be under way to it.
          EXPECT_TRUE(is_tight || held(id) <= least + stripe * job.shards.size());
        }
        if (drains) {
          EXPECT_EQ(given[id], candidate.is_draining ? had[id] : 0);
          continue;
        }
        EXPECT_TRUE(had[id] == 0 || taken[id] == 0);
        EXPECT_LE(given[id], had[id] - std::min(had[id], even) + largest);
        EXPECT_TRUE(is_tight || had[id] == 0 || held(id) <= even + stripe);
      }
      job = next;
    }
  }
  EXPECT_GT(refusals, 10);
}

}  // namespace
}  // namespace zerod::test
