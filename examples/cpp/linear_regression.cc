// Fits a linear model, with Adam running on the daemons.
//
//   zerod &
//   linear_regression [ADDRESS]
#include <zerod/trainer.h>

#include <array>
#include <cstdio>
#include <numeric>
#include <random>
#include <span>

namespace {

constexpr int kSteps = 300;
constexpr int kBatch = 32;
using Vector = std::array<float, 4>;
constexpr Vector kTruth{2, -3, 0.5, 1};

float Dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0F);
}

// The mean squared error on a fresh batch, and its gradient.
float Backward(const Vector& weights, std::mt19937& random, Vector& gradient) {
  std::normal_distribution<float> normal;
  float loss = 0;
  gradient = {};
  for (int sample = 0; sample < kBatch; ++sample) {
    Vector x;
    for (float& value : x) value = normal(random);
    const float error = Dot(weights, x) - Dot(kTruth, x);
    loss += error * error / kBatch;
    for (size_t i = 0; i < x.size(); ++i) gradient[i] += 2 * error * x[i] / kBatch;
  }
  return loss;
}

absl::Status Train(const char* address) {
  const zerod::JobSpec spec{.tensors = {{.name = "weights", .shape = {kTruth.size()}}}};
  auto attached =
      zerod::Trainer::Attach({.address = address, .job = "regression", .ephemeral = true}, spec);
  if (!attached.ok()) return attached.status();
  zerod::Trainer& trainer = **attached;

  Vector weights{};
  Vector gradient{};
  const std::array fetched{zerod::View{.bytes = std::as_writable_bytes(std::span(weights))}};
  const std::array pushed{zerod::ConstView{.bytes = std::as_bytes(std::span(gradient))}};
  absl::Status status;
  if (trainer.admission().needs_weights) {
    const auto put = [&](uint32_t) {
      return trainer.Put({.bytes = std::as_bytes(std::span(weights))});
    };
    status = trainer.Write(std::array{0U}, put).status();
  }
  if (status.ok()) status = trainer.Fetch(fetched);

  std::mt19937 random(trainer.admission().member_id);
  for (int step = 1; status.ok() && step <= kSteps; ++step) {
    const float loss = Backward(weights, random, gradient);
    status = trainer.Push(pushed);
    if (status.ok()) status = trainer.Seal(1, zerod::Commit{.groups = {zerod::Adam{.lr = 0.05}}});
    if (status.ok()) {
      const absl::StatusOr<zerod::Decision> decision = trainer.AwaitDecision();
      status = decision.ok() ? decision->error : decision.status();
    }
    if (status.ok()) status = trainer.Fetch(fetched);
    if (status.ok() && step % 50 == 0) std::printf("step %3d  loss %.2e\n", step, loss);
  }
  if (status.ok()) {
    std::printf("weights %.2f %.2f %.2f %.2f\n", weights[0], weights[1], weights[2], weights[3]);
  }
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status = Train(argc > 1 ? argv[1] : "127.0.0.1:7460");
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
