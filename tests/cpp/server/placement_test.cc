// Where chunks go, and that the norm does not depend on it.
#include "server/coordinator/placement.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "common/footprint.h"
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
          ChunkFootprint(layout, tensor, tensor.ChunkElements(chunk), v1::TIER_CPU).memory_bytes);
    }
  }
  return bytes;
}

// What each daemon holds by the plan's runs, which must agree with its shares.
Bytes Held(const Layout& layout, const Plan& plan, size_t daemons) {
  const Bytes chunks = ChunkBytes(layout);
  Bytes held(daemons);
  Bytes counts(daemons);
  size_t next = 0;
  for (const v1::Placement::Run& run : plan.runs) {
    const size_t daemon = plan.shares.at(run.daemon()).daemon;
    counts.at(daemon) += run.chunks();
    for (uint64_t i = 0; i < run.chunks(); ++i) held[daemon] += chunks.at(next++);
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
    EXPECT_LE(plan.runs.size(), daemons == 1 ? 1 : 65 * daemons);
    EXPECT_GE(plan.runs.size(), daemons == 1 ? 1 : 16 * daemons);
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

}  // namespace
}  // namespace zerod::test
