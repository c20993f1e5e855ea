// Where chunks go, and that the norm does not depend on it.
#include "server/coordinator/placement/placement.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

#include "common/footprint.h"
#include "server/coordinator/placement/rebalance.h"
#include "server/exact_sum.h"
#include "tests/cpp/checks.h"
#include "tests/cpp/specs.h"

namespace zerod::test {
namespace {

using server::ExactSum;
using server::Place;
using server::Plan;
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

// What each daemon holds by the plan's ranges, which must agree with its shares.
Bytes Held(const Layout& layout, const Plan& plan, size_t daemons) {
  const Bytes chunks = ChunkBytes(layout);
  Bytes held(daemons);
  Bytes counts(daemons);
  size_t next = 0;
  for (const v1::Placement::Range& range : plan.ranges) {
    const size_t daemon = plan.shares.at(range.daemon()).daemon;
    counts.at(daemon) += range.chunks();
    for (uint64_t i = 0; i < range.chunks(); ++i) held[daemon] += chunks.at(next++);
  }
  EXPECT_EQ(next, chunks.size());
  for (const Plan::Share& share : plan.shares) {
    EXPECT_GT(share.chunks, 0U);
    EXPECT_EQ(share.chunks, counts[share.daemon]);
    EXPECT_EQ(share.size.memory_bytes, held[share.daemon]);
  }
  return held;
}

TEST(PlacementTest, CountsEveryArrayOfAChunk) {
  const Layout layout = Must(Layout::Create(Spec({{{64}},
                                                  {{64}, 0, kTrainable, v1::DTYPE_BFLOAT16},
                                                  {{64}, 0, kFrozen, v1::DTYPE_INT8},
                                                  {{64}, 0, kBuffer, v1::DTYPE_INT64}})));
  Bytes per_element;
  for (uint64_t bytes : ChunkBytes(layout)) per_element.push_back((bytes - kChunkRecordBytes) / 64);
  EXPECT_EQ(per_element, (Bytes{12, 14, 1, 16}));
}

TEST(PlacementTest, SharesAreEvenAndRunsFew) {
  std::vector<Tensor> tensors{{{50257, 768}}};
  for (int block = 0; block < 12; ++block) {
    tensors.insert(tensors.end(), {{{768}}, {{768, 2304}}, {{2304}}, {{768, 3072}}, {{3072, 768}}});
  }
  const Layout layout = Must(Layout::Create(Spec(tensors)));
  for (const size_t daemons : {1, 2, 3, 7}) {
    const Plan plan = Must(Place(layout, v1::TIER_CPU, Bytes(daemons, kPlenty), 0));
    const Bytes held = Held(layout, plan, daemons);
    const auto [least, most] = std::minmax_element(held.begin(), held.end());
    EXPECT_LT(*most - *least, *most / 20) << daemons;
    EXPECT_LE(plan.ranges.size(), daemons == 1 ? 1 : 65 * daemons);
    EXPECT_GE(plan.ranges.size(), daemons == 1 ? 1 : 16 * daemons);
  }
}

TEST(PlacementTest, RespectsFreeMemoryAndRefusesOnlyWhenItIsShort) {
  constexpr uint64_t kStaging = 1000;
  Dice dice(6);
  int refusals = 0;
  for (int round = 0; round < 300; ++round) {
    std::vector<Tensor> tensors(dice.Between(1, 6));
    for (Tensor& tensor : tensors) tensor = {{dice.Between(1, 900)}, dice.Between(20, 100)};
    const Layout layout = Must(Layout::Create(Spec(tensors)));
    const Bytes chunks = ChunkBytes(layout);
    const uint64_t spare = kStaging + *std::max_element(chunks.begin(), chunks.end());
    int64_t shortfall = 0;
    for (uint64_t bytes : chunks) shortfall += static_cast<int64_t>(bytes);
    Bytes free(dice.Between(1, 4));
    for (uint64_t& bytes : free) {
      bytes = dice.Between(0, 25'000);
      shortfall -= static_cast<int64_t>(bytes - std::min(bytes, spare));
    }
    const absl::StatusOr<Plan> plan = Place(layout, v1::TIER_CPU, free, kStaging);
    if (!plan.ok()) {
      ++refusals;
      EXPECT_GT(shortfall, 0) << round;
      continue;
    }
    const Bytes held = Held(layout, *plan, free.size());
    for (const Plan::Share& share : plan->shares) {
      EXPECT_LE(held[share.daemon] + kStaging, free[share.daemon]) << round;
    }
  }
  EXPECT_GT(refusals, 30);
  EXPECT_LT(refusals, 270);
}

TEST(PlacementTest, FitsToTheByteAndOtherwiseGivesTheNumbers) {
  const Layout layout = Must(Layout::Create(Spec({{{1 << 18}}})));
  const uint64_t needed = ChunkBytes(layout)[0] + 2048;
  const Plan plan = Must(Place(layout, v1::TIER_CPU, Bytes{0, needed, 0}, 2048));
  ASSERT_EQ(plan.shares.size(), 1U);
  EXPECT_EQ(plan.shares[0].daemon, 1U);
  EXPECT_FAILS(Place(layout, v1::TIER_CPU, Bytes{needed - 1}, 2048), kResourceExhausted,
               "needs 3.0 MiB for its state and 2.0 KiB on each daemon for transfers, but 1 daemon "
               "has 3.0 MiB free");
}

// The daemon of each chunk.
std::vector<server::PeerId> Owners(const server::JobSetup& job) {
  std::vector<server::PeerId> owners;
  for (const v1::Placement::Range& range : job.placement.ranges()) {
    owners.insert(owners.end(), range.chunks(), job.shards.at(range.daemon()).daemon);
  }
  return owners;
}

// Daemons join and are drained, one change after another, under jobs of random shapes.
TEST(RebalanceTest, KeepsSharesEvenAndWithinBudgetsAndMovesNoMoreThanItMust) {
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
      std::vector<server::Candidate> offers;
      offers.reserve(job.shards.size() + 2);
      for (const server::JobSetup::Shard& shard : job.shards) offers.push_back({shard.daemon});
      if (drains) offers[dice.Between(0, std::ssize(offers) - 1)].is_draining = true;
      for (int64_t i = dice.Between(drains ? 0 : 1, 2); i > 0; --i)
        offers.push_back({++last_daemon});
      for (server::Candidate& offer : offers) {
        offer.overhead_bytes = kOverhead;
        offer.free_bytes = is_tight ? dice.Between(0, static_cast<int64_t>(total / 2)) : kPlenty;
      }
      const auto moved = server::Rebalance(job, offers, kStaging);
      if (!moved.ok()) {
        EXPECT_FAILS(moved, kResourceExhausted);
        EXPECT_TRUE(drains && (is_tight || offers.size() == 1));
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
      const uint64_t even = total / offers.size();
      const uint64_t stripe = even / server::kStripesPerDaemon + largest;
      uint64_t least = total;
      for (const server::Candidate& offer : offers) {
        const bool may_take = drains ? !offer.is_draining : had[offer.daemon] == 0;
        if (may_take) least = std::min(least, held(offer.daemon));
      }
      for (const server::Candidate& offer : offers) {
        const server::PeerId id = offer.daemon;
        EXPECT_EQ(moved->changed.contains(id), given[id] + taken[id] > 0);
        if (taken[id] > 0) {
          EXPECT_LE(taken[id] + kOverhead + (had[id] == 0 ? kStaging : 0), offer.free_bytes);
          // A stripe from each donor may be under way to it.
          EXPECT_TRUE(is_tight || held(id) <= least + stripe * job.shards.size());
        }
        if (drains) {
          EXPECT_EQ(given[id], offer.is_draining ? had[id] : 0);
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
