// What each encoding promises, on this CPU's kernels. simd_test.cc holds every target to one
// result.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "kernels/elements.h"
#include "kernels/kernels.h"
#include "tests/cpp/kernels/inputs.h"

namespace zerod::kernels {
namespace {

constexpr std::array kEncodings{Encoding::kBFloat16, Encoding::kBlock8, Encoding::kRemainder16,
                                Encoding::kRemainder8};

std::vector<uint32_t> BitsOf(const std::vector<float>& values) {
  std::vector<uint32_t> bits(values.size());
  std::ranges::transform(values, bits.begin(), Bits);
  return bits;
}

std::vector<uint16_t> Narrowed(const std::vector<float>& values) {
  std::vector<uint16_t> weights(values.size());
  Narrow(values.data(), DType::kBFloat16, weights.data(), values.size());
  return weights;
}

TEST(Encodings, SixteenBitsOfRemainderKeepEveryMasterAndPyTorchsWeight) {
  std::vector<float> values = RoundingCases();
  // These rows are full of ties, beside the codes that a tie would borrow first.
  for (uint32_t i = 0; i < 3 * kRowElements - 7; ++i) {
    const uint32_t low = i % 3 == 0 ? 0x8000 : 0x4321 + i % kRowElements * 2 / 3;
    values.push_back(std::bit_cast<float>((0x3F80 + i / 3) << 16 | low));
  }
  StoredArray stored(Encoding::kRemainder16, values);
  ASSERT_EQ(stored.weights, Narrowed(values));
  const std::vector<float> decoded = stored.Values();
  for (size_t i = 0; i < values.size(); ++i) {
    ASSERT_TRUE(std::isnan(values[i]) ? std::isnan(decoded[i])
                                      : Bits(decoded[i]) == Bits(values[i]))
        << std::hex << Bits(values[i]) << " became " << Bits(decoded[i]);
  }
}

TEST(Encodings, EightBitsOfRemainderKeepTheWeightAndSixteenBitsOfTheMaster) {
  std::vector<float> values;
  for (const uint32_t high : {0x0000, 0x3F80, 0x3F81, 0xBFFF}) {
    for (const uint32_t low : EveryHalf()) values.push_back(std::bit_cast<float>(high << 16 | low));
  }
  StoredArray stored(Encoding::kRemainder8, values);
  const std::vector<float> decoded = stored.Values();
  EXPECT_EQ(stored.weights, Narrowed(values));
  EXPECT_EQ(stored.weights, Narrowed(decoded));
  for (size_t i = 0; i < values.size(); ++i) {
    ASSERT_LE(std::abs(int64_t{Bits(decoded[i])} - int64_t{Bits(values[i])}), 129) << i;
  }
}

TEST(Encodings, BlocksKeepFourBitsAndNeverTakeASquareToZero) {
  for (const bool is_signed : {false, true}) {
    std::vector<float> values = Normal(kRowElements, 1);
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] =
          std::ldexp(is_signed ? values[i] : std::abs(values[i]), -static_cast<int>(i % 45));
    }
    values[0] = 4;
    values[1] = 0;
    const std::vector<float> decoded = StoredArray(Encoding::kBlock8, values).Values();
    const float span_end = is_signed ? 0x1.4p-14F : 0x1.4p-30F;
    for (size_t i = 0; i < values.size(); ++i) {
      if (values[i] == 0 || std::abs(values[i]) >= span_end) {
        EXPECT_LE(std::abs(decoded[i] - values[i]), std::abs(values[i]) / 16) << i;
      } else {
        EXPECT_LE(std::abs(decoded[i]), span_end) << i;
        EXPECT_TRUE(is_signed || decoded[i] > 0) << i;
      }
    }
  }
}

TEST(Encodings, ZerosDecodeToZerosAndDecodedValuesStayAsTheyAre) {
  std::vector<float> values = RoundingCases();
  std::erase_if(values, [i = 0](float) mutable { return ++i % 7 != 0; });
  std::ranges::copy(Normal(5001, 2), std::back_inserter(values));
  std::shuffle(values.end() - 20000, values.end(), std::mt19937(3));
  for (const Encoding encoding : kEncodings) {
    EXPECT_EQ(StoredArray(encoding, 300).Values(), std::vector<float>(300));
    const std::vector<float> once = StoredArray(encoding, values).Values();
    EXPECT_EQ(BitsOf(StoredArray(encoding, once).Values()), BitsOf(once));
    for (size_t i = 0; i < values.size(); ++i)
      ASSERT_TRUE(!std::isnan(values[i]) || !std::isfinite(once[i]));
  }
}

TEST(Encodings, ASpanIsReadAndWrittenWithoutItsNeighbours) {
  for (const Encoding encoding : kEncodings) {
    const std::vector<float> other = StoredArray(encoding, std::vector<float>(700, 0.3F)).Values();
    std::vector<float> expected(700);
    for (size_t i = 0; i < expected.size(); ++i) expected[i] = 1 + static_cast<float>(i) / 99;
    StoredArray stored(encoding, expected);
    expected = stored.Values();
    for (const auto& [begin, count] : {std::pair{3, 2}, {250, 300}, {699, 1}, {256, 256}, {9, 0}}) {
      Encode(stored.array(), begin, count, other.data());
      std::copy_n(other.begin(), count, expected.begin() + begin);
      ASSERT_EQ(stored.Values(), expected);
      std::vector<float> part(count + 2);
      Decode(stored.array(), begin - 2, part.size(), part.data());
      ASSERT_TRUE(std::equal(part.begin(), part.end(), expected.begin() + begin - 2));
    }
  }
}

// Each step's change is far below the gap between two codes, so rounding to nearest would lose all.
TEST(Encodings, SmallChangesAddUpAndNoChangeMovesNothing) {
  constexpr size_t kCount = 1000;
  constexpr int kSteps = 600;
  for (const Encoding slots : {Encoding::kBFloat16, Encoding::kBlock8}) {
    for (const float gradient : {1.0F, 0.0F}) {
      StoredArray master(Encoding::kRemainder8, std::vector<float>(kCount, 1.0035F));
      StoredArray total(slots, std::vector<float>(kCount, 1500));
      const float first_master = master.Values()[0];
      const float first_total = total.Values()[0];
      const std::vector<float> sums(kCount, gradient);
      double exact_master = first_master;
      for (int step = 1; step <= kSteps; ++step) {
        Update(Adagrad{.lr = 1e-4}, {.sum = sums.data(),
                                     .sum_factor = -1,
                                     .master = master.codes.data(),
                                     .slots = {total.codes.data()},
                                     .model_dtype = DType::kBFloat16,
                                     .model = master.weights.data(),
                                     .update_count = step,
                                     .count = kCount,
                                     .encodings = {Encoding::kRemainder8, slots},
                                     .noise = Noise::OfUpdate(step)});
        exact_master += 1e-4 * gradient / std::sqrt(first_total + static_cast<float>(step));
      }
      const auto mean = [](const std::vector<float>& values) {
        return std::accumulate(values.begin(), values.end(), 0.0) / kCount;
      };
      EXPECT_NEAR(mean(total.Values()), first_total + gradient * kSteps, gradient * kSteps / 50);
      EXPECT_NEAR(mean(master.Values()), exact_master, (exact_master - first_master) / 20);
    }
  }
}

}  // namespace
}  // namespace zerod::kernels
