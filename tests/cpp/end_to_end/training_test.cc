// Training through real daemons and transports, when nothing goes wrong.
#include <cmath>
#include <limits>

#include "kernels/reference.h"
#include "tests/cpp/end_to_end/local_cluster.h"
#include "tests/cpp/specs.h"

namespace zerod::test {
namespace {

namespace reference = kernels::reference;

// Small multiples of 1/8, whose sums are exact in any order.
Tensors RandomTensors(const JobSpec& spec, Dice& dice) {
  Tensors tensors = Filled(spec, 0);
  for (Floats& tensor : tensors) {
    Floats period(251);
    for (float& value : period) value = static_cast<float>(dice.Between(-16, 16)) / 8;
    for (size_t i = 0; i < tensor.size(); i += period.size()) {
      std::copy_n(period.begin(), std::min(period.size(), tensor.size() - i), &tensor[i]);
    }
  }
  return tensors;
}

// The whole job in one piece, on the scalar kernels.
struct Model {
  Model(const JobSpec& job, Tensors initial)
      : spec(job),
        masters(std::move(initial)),
        exp_avg(Filled(job, 0)),
        exp_avg_sq(exp_avg),
        counts(masters.size()) {}

  // Returns the norm.
  double Step(const std::array<Tensors, 2>& gradients, const std::array<float, 2>& weights,
              const Commit& commit) {
    Tensors sums(masters.size());
    double squares = 0;
    for (size_t id = 0; id < sums.size(); ++id) {
      for (size_t rank = 0; rank < 2; ++rank) {
        const Floats& gradient = gradients.at(rank)[id];
        if (gradient.empty()) continue;
        sums[id].resize(gradient.size());
        reference::Accumulate(kernels::SumMode::kAdd, DType::kFloat32, gradient.data(),
                              weights.at(rank), sums[id].data(), gradient.size());
      }
      squares += reference::SumOfSquares(sums[id].data(), sums[id].size());
    }
    const double weight = weights[0] + weights[1];
    const double norm = std::sqrt(squares) / weight;
    const double clip = std::min(1.0, commit.max_norm / (norm + 1e-6));
    for (size_t id = 0; id < sums.size(); ++id) {
      if (sums[id].empty()) continue;
      reference::Update(commit.groups[spec.tensors[id].group],
                        {.sum = sums[id].data(),
                         .sum_factor = static_cast<float>(clip / weight),
                         .master = masters[id].data(),
                         .slots = {exp_avg[id].data(), exp_avg_sq[id].data()},
                         .update_count = ++counts[id],
                         .count = sums[id].size()});
    }
    return norm;
  }

  JobSpec spec;
  Tensors masters;
  Tensors exp_avg;
  Tensors exp_avg_sq;
  std::vector<int64_t> counts;
};

// Relative to the largest expected value. The norm's rounding is all that may differ.
float Distance(const Tensors& actual, const Tensors& expected) {
  float distance = 0;
  float size = 0;
  for (size_t id = 0; id < expected.size(); ++id) {
    for (size_t i = 0; i < expected[id].size(); ++i) {
      const float difference = std::abs(actual[id][i] - expected[id][i]);
      if (std::isnan(difference)) return difference;
      distance = std::max(distance, difference);
      size = std::max(size, std::abs(expected[id][i]));
    }
  }
  return distance / size;
}

class ClusterSizeTest : public testing::TestWithParam<std::tuple<Transport, int>> {};

TEST_P(ClusterSizeTest, TwoTrainersMatchTheScalarReference) {
  const auto [transport, daemons] = GetParam();
  const JobSpec spec{.tensors = {{.name = "embedding", .shape = {600, 501}},
                                 {.name = "scalar", .shape = {}},
                                 {.name = "empty", .shape = {0, 4}},
                                 {.name = "narrow", .shape = {70, 99}, .dtype = DType::kBFloat16},
                                 {.name = "rare", .shape = {33}, .group = 1}},
                     .groups = 2};
  constexpr uint32_t kNarrow = 3;
  constexpr uint32_t kRare = 4;
  const Commit commit{{Adam{.lr = 0.1, .weight_decay = 0.1}, Adam{.lr = 0.5}}, /*max_norm=*/1};
  constexpr std::array<float, 2> kWeights{1, 3};
  Dice dice(7);
  const std::array<Tensors, 2> initial{RandomTensors(spec, dice), Filled(spec, 9)};
  Model model(spec, initial[0]);
  std::array<std::array<Tensors, 2>, 3> gradients;
  std::vector<double> norms;
  for (size_t step = 0; step < gradients.size(); ++step) {
    gradients.at(step) = {RandomTensors(spec, dice), RandomTensors(spec, dice)};
    gradients.at(step)[0][kRare].clear();
    if (step == 1) gradients.at(step)[1][kRare].clear();
    norms.push_back(model.Step(gradients.at(step), kWeights, commit));
  }

  const LocalCluster cluster(daemons);
  OnTwoThreads([&, transport = transport, daemons = daemons](uint32_t rank) {
    const Client client(cluster.Options(transport, rank, 2), spec, initial.at(rank));
    EXPECT_EQ(client->admission().member_id, rank + 1);
    EXPECT_EQ(std::ssize(client->admission().shards), daemons);
    for (const auto& shard : client->admission().shards) EXPECT_EQ(shard.transport, transport);
    for (size_t step = 0; step < gradients.size(); ++step) {
      client.Push(gradients.at(step).at(rank), {.weight = kWeights.at(rank)});
      const Decision decision = client.Finish(kWeights.at(rank), commit);
      EXPECT_EQ(decision.outcome, Outcome::kApplied);
      EXPECT_EQ(decision.step, step + 1);
      EXPECT_NEAR(decision.grad_norm / norms[step], 1, 1e-6);
      EXPECT_EQ(decision.changed, (step == 1 ? Ids{0, 1, 3} : Ids{0, 1, 3, 4}));
    }
    const Tensors masters = client.Fetch("master");
    EXPECT_LT(Distance(masters, model.masters), 1e-6);
    EXPECT_LT(Distance(client.Fetch("exp_avg"), model.exp_avg), 1e-6);
    EXPECT_LT(Distance(client.Fetch("exp_avg_sq"), model.exp_avg_sq), 1e-6);

    std::vector<uint16_t> weights(masters[kNarrow].size());
    std::vector<uint16_t> rounded = weights;
    reference::Narrow(masters[kNarrow].data(), DType::kBFloat16, rounded.data(), rounded.size());
    EXPECT_OK(client->Fetch(
        {{View{kNarrow, DType::kBFloat16, std::as_writable_bytes(std::span(weights))}}}));
    EXPECT_EQ(weights, rounded);
  });
}

INSTANTIATE_TEST_SUITE_P(All, ClusterSizeTest,
                         testing::Combine(testing::Values(Transport::kShm, Transport::kGrpc),
                                          testing::Values(1, 2, 3)));

class TrainingTest : public testing::TestWithParam<Transport> {
 protected:
  TrainerOptions Options(uint32_t rank = 0, uint32_t trainers = 1) const {
    return cluster_.Options(GetParam(), rank, trainers);
  }

  const JobSpec pair_ = SgdJob({{"a", {2}}, {"b", {2}}});
  LocalCluster cluster_{2};
};

TEST_P(TrainingTest, BoxesCrossChunksAndDaemons) {
  // Each plane is cut into chunks of 524 and 76 rows.
  constexpr int64_t kRows = 600;
  constexpr int64_t kColumns = 500;
  const JobSpec spec = SgdJob({{"w", {2, kRows, kColumns}}});
  const auto indices = [](const Box& box) {
    std::vector<int64_t> flat;
    for (int64_t p = box.offset[0]; p < box.offset[0] + box.extent[0]; ++p) {
      for (int64_t r = box.offset[1]; r < box.offset[1] + box.extent[1]; ++r) {
        for (int64_t c = box.offset[2]; c < box.offset[2] + box.extent[2]; ++c) {
          flat.push_back((p * kRows + r) * kColumns + c);
        }
      }
    }
    return flat;
  };
  const std::vector<Box> boxes{{{0, 520, 7}, {2, 10, 3}},
                               {{0, 0, 499}, {2, kRows, 1}},
                               {{1, 523, 0}, {1, 77, kColumns}},
                               {{1, 5, 5}, {1, 0, 9}},
                               {{0, 524, 8}, {1, 1, 1}}};
  const Client client(Options(), spec);
  Tensors expected = Filled(spec, 0);
  for (const Box& box : boxes) {
    Floats values;
    for (int64_t index : indices(box)) {
      expected[0][index] += values.emplace_back(static_cast<float>(values.size() + 1));
    }
    ASSERT_OK(client->Push({{Source(0, values, box)}}));
  }
  client.Finish();
  EXPECT_TRUE(client.Fetch() == expected);
  for (const Box& box : boxes) {
    Floats wanted;
    for (int64_t index : indices(box)) wanted.push_back(expected[0][index]);
    Floats values(wanted.size(), -1);
    ASSERT_OK(client->Fetch({{Target(0, values, box)}}));
    EXPECT_EQ(values, wanted);
  }
}

TEST_P(TrainingTest, ManyTinyTensorsFillHeadersBeforePayloads) {
  JobSpec spec = SgdJob({});
  Tensors values;
  for (int id = 0; id < 8000; ++id) {
    spec.tensors.push_back({"t" + std::to_string(id), {id % 3 + 1}});
    values.emplace_back(id % 3 + 1, static_cast<float>(id));
  }
  const Client client(Options(), spec, values);
  client.Push(values);
  EXPECT_EQ(client.Finish().changed.size(), values.size());
  for (Floats& tensor : values) tensor.assign(tensor.size(), 2 * tensor[0]);
  EXPECT_TRUE(client.Fetch() == values);
}

TEST_P(TrainingTest, SmallPushesKeepTheirOwnWeightAndScale) {
  const Client client(Options(), pair_);
  client.Push({{8, 8}, {8, 0}}, {.first_micro_batch = 0, .weight = 1, .scale = 2});
  client.Push({{4, 0}}, {.first_micro_batch = 1, .weight = 3, .scale = 1});
  client.Finish(4);
  EXPECT_EQ(client.Fetch(), (Tensors{{4, 1}, {1, 0}}));
}

TEST_P(TrainingTest, TheCommitMayDependOnTheNorm) {
  OnTwoThreads([&](uint32_t rank) {
    const Client client(Options(rank, 2), pair_);
    client.Push(rank == 0 ? Tensors{{6, 0}} : Tensors{{}, {0, 8}});
    ASSERT_OK(client->Seal(1, std::nullopt));
    EXPECT_FAILS(client->AwaitDecision(), kFailedPrecondition, "before AwaitNorm");
    const double norm = Must(client->AwaitNorm()).value_or(0);
    EXPECT_EQ(norm, 5);
    EXPECT_FAILS(client->SendCommit({}), kInvalidArgument, "0 parameter groups");
    ASSERT_OK(client->SendCommit({.groups = {Sgd{.lr = norm}}}));
    EXPECT_EQ(Must(client->AwaitDecision()).outcome, Outcome::kApplied);
    EXPECT_EQ(client.Fetch(), (Tensors{{-15, 0}, {0, -20}}));
  });
}

TEST_P(TrainingTest, ASkippedStepTakesOnlyTheLowestMembersBuffers) {
  const JobSpec spec = SgdJob({{"w", {1}}, {"mean", {1}, DType::kFloat32, TensorKind::kBuffer}});
  OnTwoThreads([&](uint32_t rank) {
    const Client client(Options(rank, 2), spec);
    client.Push(rank == 0 ? Tensors{{1}, {5}}
                          : Tensors{{std::numeric_limits<float>::infinity()}, {6}});
    const Decision decision = client.Finish();
    EXPECT_EQ(decision.outcome, Outcome::kSkipped);
    EXPECT_EQ(decision.reason, "w");
    EXPECT_EQ(client.Fetch(), (Tensors{{0}, {5}}));
  });
}

TEST_P(TrainingTest, EditsAreNoticedAndWrittenForAll) {
  OnTwoThreads([&](uint32_t rank) {
    const Client client(Options(rank, 2), pair_);
    Tensors weights = client.Fetch();
    weights[1][1] = 7.0F + static_cast<float>(rank);
    if (rank == 1) weights[0][0] = 3;
    const Ids edited = Must(client->Edited({{Source(0, weights[0]), Source(1, weights[1])}}));
    EXPECT_EQ(edited, (rank == 0 ? Ids{1} : Ids{0, 1}));
    client.Push({{1, 1}});
    const auto put = [&](uint32_t id) { return client->Put(Source(id, weights[id])); };
    EXPECT_EQ(Must(client->Write(edited, put)), (Ids{0, 1}));
    EXPECT_EQ(client.Fetch(), (Tensors{{3, 0}, {0, 7}}));
    client.Finish();
    EXPECT_EQ(client.Fetch(), (Tensors{{4, 1}, {0, 7}}));
  });
}

TEST_P(TrainingTest, AnEditIsNoticedInAnyChunkOfATensorThatSeveralThreadsHash) {
  constexpr int64_t kChunk = 1 << 18;
  const Client client(Options(), SgdJob({{"w", {33 * kChunk}}}));
  Tensors weights = client.Fetch();
  const auto edited = [&] { return Must(client->Edited({{Source(0, weights[0])}})); };
  for (size_t i = 7; i < weights[0].size(); i += kChunk) {
    ASSERT_EQ(edited(), Ids{});
    weights[0][i] = 1;
    ASSERT_EQ(edited(), Ids{0}) << i;
    weights[0][i] = 0;
  }
}

TEST_P(TrainingTest, ANamedJobResumesWithItsSlotsAndClientState) {
  const JobSpec spec{{{"w", {1}}}, {"sgd", {"momentum_buffer"}}};
  const Commit commit{{Sgd{.lr = 1, .momentum = 0.5}}, 0, std::string("state\0\xff", 7)};
  {
    const Client first(Options(), spec);
    first.Push({{4}});
    first.Finish(1, commit);
    first.Push({{100}});
    ASSERT_OK(first->Flush());
    EXPECT_FALSE(Must(first->Leave()));
  }
  const Client second(Options(), spec);
  EXPECT_EQ(second->admission().progress.step, 1U);
  EXPECT_EQ(second->admission().progress.last_outcome, Outcome::kApplied);
  EXPECT_EQ(second->admission().progress.client_state, commit.client_state);
  second.Push({{1}});
  second.Finish(1, commit);
  EXPECT_EQ(second.Fetch("momentum_buffer"), Tensors{{3}});
  EXPECT_EQ(second.Fetch(), Tensors{{-7}});
}

TEST_P(TrainingTest, AnEphemeralJobGivesBackItsMemoryAndLanes) {
  TrainerOptions options = Options();
  options.ephemeral = true;
  const Client client(options, pair_);
  EXPECT_TRUE(Eventually([&] { return cluster_.UsedBytes() > 2 * kLanesPerTrainer * kLaneBytes; }));
  EXPECT_TRUE(Must(client->Leave()));
  EXPECT_EQ(cluster_.Status().jobs_size(), 0);
  EXPECT_TRUE(Eventually([&] { return cluster_.UsedBytes() == 0; }));
  EXPECT_FAILS(client->Flush(), kFailedPrecondition, "has left");
}

INSTANTIATE_TEST_SUITE_P(All, TrainingTest, testing::Values(Transport::kShm, Transport::kGrpc));

TEST(PrefetchTest, ChunksArriveBesidePushesUnlessTheyAreDropped) {
  const JobSpec spec = SgdJob({{"large", {10, 200'000}}});
  Tensors initial = Filled(spec, 0);
  std::iota(initial[0].begin(), initial[0].end(), 0.0F);
  const LocalCluster cluster(2);
  const Client client(cluster.Options(Transport::kShm), spec, initial);
  ASSERT_EQ(Must(client->Chunks(0)).size(), 10U);
  Floats whole = client.shapes[0];
  Floats part(600'000);
  View some = Target(0, part);
  some.chunks = {8, 3};
  EXPECT_FAILS(client->StartFetch({{some}}), kOutOfRange, "has 10 chunks");
  some.chunks = {7, 3};
  for (int round = 0; round < 20; ++round) {
    const uint64_t dropped = Must(client->StartFetch({{Target(0, whole)}}));
    const uint64_t kept = Must(client->StartFetch({{some}}));
    if (round % 2 == 0) client.Push(Filled(spec, 0));
    client->DropFetch(dropped);
    ASSERT_OK(client->AwaitFetch(kept));
    ASSERT_EQ(std::exchange(part, Floats(part.size())),
              Floats(initial[0].end() - 600'000, initial[0].end()));
    some.bytes = Target(0, part).bytes;
    EXPECT_FAILS(client->AwaitFetch(dropped), kInvalidArgument, "was dropped");
    Must(client->StartFetch({{Target(0, whole)}}));
    ASSERT_EQ(client.Finish().outcome, Outcome::kApplied);
  }
}

}  // namespace
}  // namespace zerod::test
