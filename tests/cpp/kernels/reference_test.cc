// The scalar reference against plain double-precision models.
#include "kernels/reference.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <variant>
#include <vector>

#include "tests/cpp/kernels/inputs.h"

namespace zerod::kernels {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A 16-bit IEEE 754 format.
struct Format {
  explicit Format(DType dtype) : fraction_bits(dtype == DType::kFloat16 ? 10 : 7) {}

  int Infinity() const { return 0x7FFF >> fraction_bits << fraction_bits; }

  // Reads Infinity() as the power of two after the largest finite value, as rounding does.
  double Magnitude(int pattern) const {
    const int one = 1 << fraction_bits;
    const int bias = Infinity() / one / 2;
    const int exponent = pattern / one;
    return std::ldexp(pattern % one + (exponent == 0 ? 0 : one),
                      std::max(exponent, 1) - bias - fraction_bits);
  }

  int fraction_bits;
};

TEST(ReferenceTest, WidensEveryPattern) {
  const std::vector<uint16_t> patterns = EveryHalf();
  for (const DType dtype : kHalfTypes) {
    const Format format(dtype);
    std::vector<float> wide(patterns.size());
    reference::Widen(dtype, patterns.data(), wide.data(), wide.size());
    for (const uint16_t pattern : patterns) {
      const int magnitude = pattern & 0x7FFF;
      ASSERT_EQ(std::signbit(wide[pattern]), pattern >= 0x8000) << pattern;
      ASSERT_EQ(std::isnan(wide[pattern]), magnitude > format.Infinity()) << pattern;
      ASSERT_EQ(std::isinf(wide[pattern]), magnitude == format.Infinity()) << pattern;
      if (magnitude >= format.Infinity()) continue;
      ASSERT_EQ(std::abs(wide[pattern]), format.Magnitude(magnitude)) << pattern;
    }
  }
}

TEST(ReferenceTest, NarrowsToNearestWithTiesToEven) {
  const std::vector<float> values = RoundingCases();
  for (const DType dtype : kHalfTypes) {
    const Format format(dtype);
    std::vector<uint16_t> narrow(values.size());
    reference::Narrow(values.data(), dtype, narrow.data(), values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      const int got = narrow[i] & 0x7FFF;
      const double value = std::abs(values[i]);
      // Whether the pattern `a` suits the value better than its neighbour `b` does.
      const auto beats = [&](int a, int b) {
        const double middle = (format.Magnitude(a) + format.Magnitude(b)) / 2;
        return value == middle ? a % 2 == 0 : (value < middle) == (a < b);
      };
      const bool right = std::isnan(value)
                             ? got > format.Infinity()
                             : got <= format.Infinity() && (got == 0 || beats(got, got - 1)) &&
                                   (got == format.Infinity() || beats(got, got + 1));
      if (!right || (narrow[i] >= 0x8000) != std::signbit(values[i])) {
        FAIL() << Name(dtype) << std::hex << ": " << Bits(values[i]) << " gave " << narrow[i];
      }
    }
  }
}

TEST(ReferenceTest, SumsSquaresAccurately) {
  constexpr size_t kCount = 1 << 20;
  for (const auto& values : {Normal(kCount, 1), std::vector<float>(kCount, 0.1F)}) {
    long double exact = 0;
    for (const long double value : values) exact += value * value;
    EXPECT_NEAR(reference::SumOfSquares(values.data(), kCount) / exact, 1, 1e-7);
  }
}

TEST(ReferenceTest, SumOfSquaresShowsOverflow) {
  for (const float value : {kInfinity, -kInfinity, std::nanf(""), 2e19F}) {
    const std::array values{1.0F, value, 1.0F};
    EXPECT_FALSE(std::isfinite(reference::SumOfSquares(values.data(), values.size()))) << value;
  }
}

TEST(ReferenceTest, AccumulatesScaledGradients) {
  const std::array<uint16_t, 2> gradient{0x3F80, 0xC000};  // 1 and -2
  std::array sum{std::nanf(""), kInfinity};
  EXPECT_EQ(
      reference::Accumulate(SumMode::kStart, DType::kBFloat16, gradient.data(), 2, sum.data(), 2),
      20);
  EXPECT_EQ(
      reference::Accumulate(SumMode::kAdd, DType::kBFloat16, gradient.data(), 1, sum.data(), 2),
      45);
  EXPECT_EQ(sum, (std::array{3.0F, -6.0F}));
}

// One element under the algorithms that torch.optim and zerod/optimizer.h document.
struct Model {
  static constexpr float kSumFactor = 0.37F;
  static constexpr float kTrustRatio = 0.5;

  void Step(const AmsGrad& amsgrad, double gradient, int step) {
    Step(amsgrad, gradient, step, true);
  }

  void Step(const Adam& adam, double gradient, int step, bool keeps_largest = false) {
    if (adam.maximize) gradient = -gradient;
    if (adam.decoupled_weight_decay) {
      weight -= adam.lr * adam.weight_decay * weight;
    } else {
      gradient += adam.weight_decay * weight;
    }
    double first = slots[0] = std::lerp(gradient, slots[0], adam.beta1);
    double second = slots[1] = std::lerp(gradient * gradient, slots[1], adam.beta2);
    if (keeps_largest) second = slots[2] = std::max(slots[2], second);
    if (adam.bias_correction) {
      first /= 1 - std::pow(adam.beta1, step);
      second /= 1 - std::pow(adam.beta2, step);
    }
    weight -= adam.lr * first / (std::sqrt(second) + adam.eps);
  }

  void Step(const Sgd& sgd, double gradient, int step) {
    gradient = (sgd.maximize ? -gradient : gradient) + sgd.weight_decay * weight;
    if (sgd.momentum != 0) {
      slots[0] = step == 1 ? gradient : sgd.momentum * slots[0] + (1 - sgd.dampening) * gradient;
      gradient = sgd.nesterov ? gradient + sgd.momentum * slots[0] : slots[0];
    }
    weight -= sgd.lr * gradient;
  }

  void Step(const Lion& lion, double gradient, int /*step*/) {
    const double blend = std::lerp(gradient, slots[0], lion.beta1);
    weight -= lion.lr * (lion.weight_decay * weight + (blend > 0 ? 1 : -1));
    slots[0] = std::lerp(gradient, slots[0], lion.beta2);
  }

  void Step(const Adagrad& adagrad, double gradient, int step) {
    gradient = (adagrad.maximize ? -gradient : gradient) + adagrad.weight_decay * weight;
    slots[0] = (step == 1 ? adagrad.initial_accumulator_value : slots[0]) + gradient * gradient;
    const double lr = adagrad.lr / (1 + (step - 1) * adagrad.lr_decay);
    weight -= lr * gradient / (std::sqrt(slots[0]) + adagrad.eps);
  }

  void Step(const Lamb& lamb, double gradient, int step) {
    slots[0] = std::lerp(gradient, slots[0], lamb.beta1);
    slots[1] = std::lerp(gradient * gradient, slots[1], lamb.beta2);
    direction = slots[0] / (std::sqrt(slots[1]) + lamb.eps) + lamb.weight_decay * weight;
    const double correction =
        std::sqrt(1 - std::pow(lamb.beta2, step)) / (1 - std::pow(lamb.beta1, step));
    weight -= lamb.lr * (lamb.bias_correction ? correction : 1) * kTrustRatio * direction;
  }

  void Step(const RmsProp& rmsprop, double gradient, int /*step*/) {
    gradient = (rmsprop.maximize ? -gradient : gradient) + rmsprop.weight_decay * weight;
    double variance = slots[0] = std::lerp(gradient * gradient, slots[0], rmsprop.alpha);
    if (rmsprop.centered) {
      double& mean = slots[rmsprop.momentum != 0 ? 2 : 1];
      mean = std::lerp(gradient, mean, rmsprop.alpha);
      variance -= mean * mean;
    }
    double move = gradient / (std::sqrt(variance) + rmsprop.eps);
    if (rmsprop.momentum != 0) move = slots[1] = rmsprop.momentum * slots[1] + move;
    weight -= rmsprop.lr * move;
  }

  // It takes the sum itself, and not the gradient.
  void Step(const Assign& assign, double gradient, int /*step*/) {
    weight = std::clamp<double>(assign.factor * gradient / kSumFactor, assign.low, assign.high);
  }

  double weight;
  double direction = 0;
  std::array<double, kMaxSlots> slots{};
};

TEST(ReferenceTest, RulesFollowTheModel) {
  constexpr size_t kCount = 100;
  constexpr float kFactor = Model::kSumFactor;
  int rule_index = 0;
  for (const Hyperparameters& rule : EveryRule()) {
    SCOPED_TRACE(rule_index++);
    std::vector<float> master = Normal(kCount, 0);
    std::vector slots(kMaxSlots, std::vector<float>(kCount));
    std::vector<Model> models(kCount);
    for (size_t i = 0; i < kCount; ++i) models[i].weight = master[i];
    for (int step = 1; step <= 20; ++step) {
      const std::vector<float> sum = Normal(kCount, step);
      const UpdateArgs args{.sum = sum.data(),
                            .sum_factor = kFactor,
                            .master = master.data(),
                            .slots = {slots[0].data(), slots[1].data(), slots[2].data()},
                            .update_count = step,
                            .count = kCount,
                            .trust_ratio = Model::kTrustRatio};
      const Lamb* const lamb = std::get_if<Lamb>(&rule);
      const ProbedSquares probed = lamb ? reference::Probe(*lamb, args) : ProbedSquares();
      reference::Update(rule, args);
      double weights = 0;
      double directions = 0;
      for (size_t i = 0; i < kCount; ++i) {
        Model& model = models[i];
        weights += lamb ? model.weight * model.weight : 0;
        std::visit([&](const auto& r) { model.Step(r, double{kFactor} * sum[i], step); }, rule);
        ASSERT_NEAR(master[i], model.weight, 3e-6);
        ASSERT_NEAR(slots[0][i], model.slots[0], 1e-6 * std::max(1.0, model.slots[0]));
        for (size_t s = 1; s < kMaxSlots; ++s) {
          // A sum of terms of both signs may come near zero, where its relative error is large.
          const double scale = HasRootTaken(PrepareRule(rule, 1, 1), s) ? model.slots[s] : 1;
          ASSERT_NEAR(slots[s][i], model.slots[s], 1e-5 * scale);
        }
        directions += model.direction * model.direction;
      }
      ASSERT_NEAR(probed.weights, weights, 1e-5 * weights);
      ASSERT_NEAR(probed.direction, directions, 1e-5 * directions);
    }
  }
}

TEST(ReferenceTest, LionLeavesAWeightWhoseDirectionIsZero) {
  const std::array sum{0.0F, -0.0F, 1e-30F};
  std::array master{1.0F, 1.0F, 1.0F};
  std::array<float, 3> exp_avg{};
  reference::Update(
      Lion{.lr = 0.25},
      {.sum = sum.data(), .master = master.data(), .slots = {exp_avg.data()}, .count = 3});
  EXPECT_EQ(master, (std::array{1.0F, 1.0F, 0.75F}));
}

}  // namespace
}  // namespace zerod::kernels
