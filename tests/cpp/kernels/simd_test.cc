// Each SIMD target that this CPU runs against the scalar reference, bit for bit.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <string>
#include <vector>

#include "hwy/targets.h"
#include "kernels/kernels.h"
#include "kernels/reference.h"
#include "tests/cpp/kernels/inputs.h"

namespace zerod::kernels {
namespace {

std::vector<int64_t> Targets() {
  std::vector<int64_t> targets;
  for (int64_t rest = hwy::SupportedTargets(); rest != 0; rest &= rest - 1) {
    const int64_t target = rest & -rest;
    hwy::SetSupportedTargetsForTest(target);
    if (SimdTarget() == hwy::TargetName(target)) targets.push_back(target);
  }
  hwy::SetSupportedTargetsForTest(0);
  return targets;
}

// Elements that start `offset` elements into a cache line, between guard bytes.
class Array {
 public:
  Array(DType dtype, const std::vector<float>& values, size_t offset)
      : dtype_(dtype),
        count_(values.size()),
        begin_bytes_(kLineBytes + offset * SizeBytes(dtype)),
        end_bytes_(begin_bytes_ + count_ * SizeBytes(dtype)),
        lines_(end_bytes_ / kLineBytes + 2) {
    std::memset(lines_.data(), kGuard, lines_.size() * kLineBytes);
    reference::Narrow(values.data(), dtype, data(), count_);
  }

  void* data() { return bytes() + begin_bytes_; }
  float* floats() { return static_cast<float*>(data()); }

  // Whether the guards are whole and the elements have the bits of `other`'s, NaN equalling NaN.
  testing::AssertionResult Matches(Array& other) {
    const auto is_guard = [](uint8_t byte) { return byte == kGuard; };
    if (!std::all_of(bytes(), bytes() + begin_bytes_, is_guard) ||
        !std::all_of(bytes() + end_bytes_, bytes() + lines_.size() * kLineBytes, is_guard)) {
      return testing::AssertionFailure() << "wrote outside the range";
    }
    const std::vector<float> got = Values();
    const std::vector<float> expected = other.Values();
    for (size_t i = 0; i < count_; ++i) {
      if (!Same(got[i], expected[i])) {
        return testing::AssertionFailure() << i << ": " << got[i] << " is not " << expected[i];
      }
    }
    return testing::AssertionSuccess();
  }

  static bool Same(float a, float b) {
    return Bits(a) == Bits(b) || (std::isnan(a) && std::isnan(b));
  }

 private:
  static constexpr size_t kLineBytes = 64;
  static constexpr uint8_t kGuard = 0x3C;  // an ordinary number in every type
  struct alignas(kLineBytes) Line {
    uint8_t bytes[kLineBytes];
  };

  uint8_t* bytes() { return reinterpret_cast<uint8_t*>(lines_.data()); }

  std::vector<float> Values() {
    std::vector<float> values(count_);
    reference::Widen(dtype_, data(), values.data(), count_);
    return values;
  }

  DType dtype_;
  size_t count_;
  size_t begin_bytes_;
  size_t end_bytes_;
  std::vector<Line> lines_;
};

struct Case {
  // The case's `index`-th array. Unless all are aligned, each has a misalignment of its own.
  Array Make(DType dtype, uint32_t index) const {
    using Limits = std::numeric_limits<float>;
    static constexpr std::array kSpecial{0.0F,   Limits::denorm_min(), Limits::min(),
                                         1e-20F, Limits::max(),        Limits::infinity(),
                                         6e-8F,  Limits::quiet_NaN(),  65520.0F};
    std::vector<float> values = Normal(count, index);
    std::minstd_rand random(index + 1);
    for (float& value : values) {
      if (special && random() % 3 == 0) {
        value = std::copysign(kSpecial[random() % kSpecial.size()], value);
      }
    }
    return {dtype, values, offset * (index + 1)};
  }

  size_t count;
  size_t offset;
  bool special;
};

// Lengths around each vector width, and one long enough for streaming stores and prefetching.
template <typename Check>
void ForEachCase(const Check& check) {
  for (const DType dtype : kTrainableTypes) {
    for (const size_t count : {0, 1, 3, 15, 16, 17, 31, 32, 33, 64, 100, 4096 + 53}) {
      for (const size_t offset : {0, 1, 4}) {
        for (const bool special : {false, true}) {
          SCOPED_TRACE(testing::Message() << Name(dtype) << ", count " << count << ", offset "
                                          << offset << ", special " << special);
          ASSERT_NO_FATAL_FAILURE(check(dtype, Case{count, offset, special}));
        }
      }
    }
  }
}

class SimdTest : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

INSTANTIATE_TEST_SUITE_P(, SimdTest, testing::ValuesIn(Targets()), [](const auto& target) {
  return std::string(hwy::TargetName(target.param));
});

TEST_P(SimdTest, WidensEveryPattern) {
  const std::vector<uint16_t> patterns = EveryHalf();
  for (const DType dtype : kHalfTypes) {
    std::vector<float> got(patterns.size());
    std::vector<float> expected(patterns.size());
    Widen(dtype, patterns.data(), got.data(), got.size());
    reference::Widen(dtype, patterns.data(), expected.data(), got.size());
    for (const uint16_t i : patterns) ASSERT_EQ(Bits(got[i]), Bits(expected[i])) << i;
  }
}

TEST_P(SimdTest, NarrowsEveryTie) {
  const std::vector<float> values = RoundingCases();
  for (const DType dtype : kHalfTypes) {
    std::vector<uint16_t> got(values.size());
    std::vector<uint16_t> expected(values.size());
    Narrow(values.data(), dtype, got.data(), got.size());
    reference::Narrow(values.data(), dtype, expected.data(), got.size());
    const size_t i = std::mismatch(got.begin(), got.end(), expected.begin()).first - got.begin();
    EXPECT_EQ(i, got.size()) << Name(dtype) << " of " << std::hex << Bits(values[i]);
  }
}

TEST_P(SimdTest, Converts) {
  ForEachCase([](DType dtype, const Case& c) {
    Array wide = c.Make(DType::kFloat32, 0);
    Array narrow = c.Make(dtype, 1);
    Array got = narrow;
    Array expected = narrow;
    Narrow(wide.floats(), dtype, got.data(), c.count);
    reference::Narrow(wide.floats(), dtype, expected.data(), c.count);
    ASSERT_TRUE(got.Matches(expected));

    got = expected = wide;
    Widen(dtype, narrow.data(), got.floats(), c.count);
    reference::Widen(dtype, narrow.data(), expected.floats(), c.count);
    ASSERT_TRUE(got.Matches(expected));
  });
}

TEST_P(SimdTest, AccumulatesAndSumsSquares) {
  ForEachCase([](DType dtype, const Case& c) {
    for (const SumMode mode : {SumMode::kStart, SumMode::kAdd}) {
      Array gradient = c.Make(dtype, 1);
      Array got = c.Make(DType::kFloat32, 0);
      Array expected = got;
      const float squares =
          reference::Accumulate(mode, dtype, gradient.data(), 0.3F, expected.floats(), c.count);
      ASSERT_PRED2(Array::Same, squares,
                   Accumulate(mode, dtype, gradient.data(), 0.3F, got.floats(), c.count));
      ASSERT_TRUE(got.Matches(expected));
      ASSERT_PRED2(Array::Same, squares, SumOfSquares(got.floats(), c.count));
    }
  });
}

// The large squares add up to a tie between two floats. Each small one is lost if it meets them
// alone, but three together break the tie: so the result shows which lane each went to.
TEST_P(SimdTest, SumsSquaresInTheReferencesOrder) {
  std::minstd_rand random(1);
  std::array<int, 2> outcomes{};
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<float> values(100);
    values[0] = 1;
    values[1] = 0x1p-12F;
    for (int i = 0; i < 16; ++i) values[2 + random() % 98] = 0x1p-27F;
    const float expected = reference::SumOfSquares(values.data(), values.size());
    ++outcomes[expected == 1 ? 0 : 1];
    Array sum(DType::kFloat32, values, trial % 16);
    ASSERT_EQ(Bits(expected), Bits(SumOfSquares(sum.floats(), values.size())));
    ASSERT_EQ(Bits(expected), Bits(Accumulate(SumMode::kStart, DType::kFloat32, values.data(), 1,
                                              sum.floats(), values.size())));
  }
  EXPECT_GT(std::min(outcomes[0], outcomes[1]), 20);
}

struct State {
  State(DType model_dtype, const Case& c)
      : dtype(model_dtype),
        count(c.count),
        model(c.Make(dtype, 0)),
        sum(c.Make(DType::kFloat32, 1)),
        master(c.Make(DType::kFloat32, 2)) {
    for (size_t s = 0; s < kMaxSlots; ++s) slots.push_back(c.Make(DType::kFloat32, 3 + s));
  }

  void MakeValidFor(const Hyperparameters& rule) {
    for (size_t s = 0; s < kMaxSlots; ++s) {
      if (!HasRootTaken(PrepareRule(rule, 1, 1), s)) continue;
      for (size_t i = 0; i < count; ++i) slots[s].floats()[i] = std::abs(slots[s].floats()[i]);
    }
  }

  // Whatever the rule and dtype do not need is null.
  UpdateArgs Args(const Hyperparameters& rule, int64_t update_count) {
    const size_t used = std::visit([](auto own) { return own.kSlots; }, PrepareRule(rule, 1, 1));
    std::array<void*, kMaxSlots> pointers{};
    for (size_t s = 0; s < used; ++s) pointers[s] = slots[s].floats();
    return {.sum = sum.floats(),
            .sum_factor = 0.7F,
            .master = master.floats(),
            .slots = pointers,
            .model_dtype = dtype,
            .model = dtype == DType::kFloat32 ? nullptr : model.data(),
            .update_count = update_count,
            .count = count,
            .trust_ratio = 0.3F};
  }

  DType dtype;
  size_t count;
  Array model;
  Array sum;
  Array master;
  std::vector<Array> slots;
};

TEST_P(SimdTest, Updates) {
  ForEachCase([](DType dtype, const Case& c) {
    const State initial(dtype, c);
    for (const Hyperparameters& rule : EveryRule()) {
      State got = initial;
      got.MakeValidFor(rule);
      State expected = got;
      for (const int64_t update_count : {1, 2}) {
        if (const Lamb* const lamb = std::get_if<Lamb>(&rule)) {
          const ProbedSquares probed = Probe(*lamb, got.Args(rule, update_count));
          const ProbedSquares right = reference::Probe(*lamb, expected.Args(rule, update_count));
          ASSERT_PRED2(Array::Same, probed.weights, right.weights);
          ASSERT_PRED2(Array::Same, probed.direction, right.direction);
        }
        Update(rule, got.Args(rule, update_count));
        reference::Update(rule, expected.Args(rule, update_count));
        ASSERT_TRUE(got.master.Matches(expected.master));
        for (size_t s = 0; s < kMaxSlots; ++s) ASSERT_TRUE(got.slots[s].Matches(expected.slots[s]));
        ASSERT_TRUE(got.model.Matches(expected.model));
        ASSERT_TRUE(got.sum.Matches(expected.sum));
      }
    }
  });
}

TEST_P(SimdTest, EncodesEveryTie) {
  std::vector<float> values = RoundingCases();
  std::shuffle(values.end() - 50000, values.end(), std::mt19937(1));
  values.resize(values.size() - 3);
  for (const Encoding encoding :
       {Encoding::kBFloat16, Encoding::kBlock8, Encoding::kRemainder16, Encoding::kRemainder8}) {
    StoredArray got(encoding, values);
    StoredArray expected(encoding, values.size());
    EncodeSpan(reference::kCodec, expected.array(), 0, values.size(), values.data());
    ASSERT_TRUE(got == expected);
    std::vector<float> decoded(values.size());
    DecodeSpan(reference::kCodec, expected.array(), 0, decoded.size(), decoded.data());
    ASSERT_TRUE(std::ranges::equal(got.Values(), decoded, {}, Bits, Bits));
  }
}

TEST_P(SimdTest, KeepsAGradientAsIfItWereSummed) {
  ForEachCase([](DType /*dtype*/, const Case& c) {
    Array gradient = c.Make(DType::kBFloat16, 1);
    Array got = c.Make(DType::kFloat32, 0);
    Array expected = got;
    ASSERT_PRED2(Array::Same, Keep(gradient.data(), 0.3F, got.data(), c.count),
                 reference::Accumulate(SumMode::kStart, DType::kBFloat16, gradient.data(), 0.3F,
                                       expected.floats(), c.count));
    WidenKept(0.3F, got.data(), c.count);
    ASSERT_TRUE(got.Matches(expected));
  });
}

// The reference gets a sum of floats, and the target the gradient that it was made from.
TEST_P(SimdTest, UpdatesEncodedState) {
  constexpr size_t kCount = 4 * kRowElements + 37;
  Array gradient(DType::kBFloat16, Normal(kCount, 1), 0);
  std::vector<float> sum(kCount);
  reference::Accumulate(SumMode::kStart, DType::kBFloat16, gradient.data(), 0.3F, sum.data(),
                        kCount);
  for (const Encodings encodings : kEveryEncodings) {
    for (const Hyperparameters& rule : EveryRule()) {
      std::vector got(1 + kMaxSlots, StoredArray(encodings.slots, kCount));
      got[0] = StoredArray(encodings.master, Normal(kCount, 2));
      std::vector expected = got;
      for (const int64_t update_count : {1, 2, 3}) {
        const auto args_of = [&](std::vector<StoredArray>& state, bool is_kept) {
          return UpdateArgs{
              .sum = is_kept ? gradient.data() : sum.data(),
              .master = state[0].codes.data(),
              .slots = {state[1].codes.data(), state[2].codes.data(), state[3].codes.data()},
              .model_dtype = IsRemainder(encodings.master) ? DType::kBFloat16 : DType::kFloat16,
              .model = state[0].weights.data(),
              .update_count = update_count,
              .count = kCount,
              .encodings = encodings,
              .noise = Noise::OfUpdate(update_count).From(77),
              .kept_factor = is_kept ? std::optional(0.3F) : std::nullopt};
        };
        if (std::holds_alternative<Lamb>(rule)) {
          const ProbedSquares probed = Probe(rule, args_of(got, true));
          const ProbedSquares right = reference::Probe(rule, args_of(expected, false));
          ASSERT_EQ(probed.weights, right.weights);
          ASSERT_EQ(probed.direction, right.direction);
        }
        Update(rule, args_of(got, true));
        reference::Update(rule, args_of(expected, false));
        ASSERT_TRUE(got == expected);
      }
    }
  }
}

TEST_P(SimdTest, SplittingTheMastersChangesNoBitOfAnUpdate) {
  constexpr size_t kCount = 40 * kRowElements + 5;
  for (const Hyperparameters& rule : EveryRule()) {
    std::vector<float> whole = Normal(kCount, 0);
    std::vector<uint16_t> weights(kCount);
    StoredArray split(Encoding::kRemainder16, whole);
    std::vector slots(2 * kMaxSlots, std::vector<float>(kCount));
    for (const int64_t update_count : {1, 2}) {
      const std::vector<float> sum = Normal(kCount, update_count);
      UpdateArgs args{.sum = sum.data(),
                      .master = whole.data(),
                      .slots = {slots[0].data(), slots[1].data(), slots[2].data()},
                      .model_dtype = DType::kBFloat16,
                      .model = weights.data(),
                      .update_count = update_count,
                      .count = kCount};
      Update(rule, args);
      args.master = split.codes.data();
      args.slots = {slots[3].data(), slots[4].data(), slots[5].data()};
      args.model = split.weights.data();
      args.encodings.master = Encoding::kRemainder16;
      Update(rule, args);
      ASSERT_EQ(split.Values(), whole);
      ASSERT_EQ(split.weights, weights);
    }
  }
}

TEST_P(SimdTest, AssignEditsASumInPlaceAndKeepsItsNans) {
  constexpr float kHuge = std::numeric_limits<float>::infinity();
  const std::array values{-kHuge, -3.0F, 1.0F, 9.0F, std::nanf("")};
  const std::array edited{-1.0F, -1.0F, 0.5F, 2.0F, std::nanf("")};
  std::vector<float> sum(131);
  for (size_t i = 0; i < sum.size(); ++i) sum[i] = values[i % values.size()];
  Update(Assign{0.5, -1, 2}, {.sum = sum.data(), .master = sum.data(), .count = sum.size()});
  for (size_t i = 0; i < sum.size(); ++i) {
    ASSERT_PRED2(Array::Same, sum[i], edited[i % edited.size()]);
  }
}

}  // namespace
}  // namespace zerod::kernels
