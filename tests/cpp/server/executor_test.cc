// An executor and its versions, without a gate. One chunk is on a GPU, and the other on the host.
#include "server/shard/executor.h"

#include <atomic>

#include "tests/cpp/checks.h"
#include "tests/cpp/gpu/fake_machine.h"
#include "tests/cpp/specs.h"

namespace zerod::test {
namespace {

using server::Arithmetic;
using server::Blocks;
using server::Chunk;
using Floats = std::vector<float>;

constexpr size_t kElements = kPieceAlignmentBytes / sizeof(float);  // of a chunk

Floats Both(float on_gpu, float on_host) {
  Floats values(kElements, on_gpu);
  values.resize(2 * kElements, on_host);
  return values;
}

class ExecutorTest : public testing::Test {
 protected:
  void TearDown() override { EXPECT_EQ(machine_.violations(), std::vector<std::string>()); }

  static v1::CreateShard Command() {
    v1::CreateShard create;
    *create.mutable_spec() = Spec({{{2 * kElements}, kElements}});
    create.set_tier(v1::TIER_GPU);
    create.mutable_placement()->add_daemons()->add_gpus();
    for (const uint32_t gpu : {1, 0}) {
      v1::Placement::Range& range = *create.mutable_placement()->add_ranges();
      range.set_chunks(1);
      range.set_gpu(gpu);
    }
    return create;
  }

  // Serves a request for both chunks, and returns the buffer.
  Floats Serve(v1::Request request, Floats values = Both(0, 0)) {
    request.mutable_stamp()->set_attempt(1);
    for (const uint32_t chunk : {0, 1}) {
      v1::Piece& piece = *request.add_pieces();
      piece.set_chunk(chunk);
      piece.set_dtype(v1::DTYPE_FLOAT32);
    }
    const std::span<std::byte> buffer = std::as_writable_bytes(std::span(values));
    std::vector<server::ResolvedPiece> pieces;
    const size_t payload_bytes = request.has_fetch() ? 0 : buffer.size();
    Must(executor_.Serve(
        Must(server::Frame::Resolve(*store_, request, buffer, payload_bytes, pieces, nullptr))));
    return values;
  }

  void Push(const Floats& values) {
    v1::Request request;
    request.mutable_push()->set_weight(1);
    request.mutable_push()->set_scale(1);
    Serve(request, values);
  }

  void Write(const Floats& values) {
    v1::Request request;
    request.mutable_write();
    Serve(request, values);
  }

  Floats Fetch() {
    v1::Request request;
    request.mutable_fetch();
    return Serve(request);
  }

  // Moves the weights by the sums, and returns a bit for each batch that was reported done.
  int Update() {
    server::UpdateInputs inputs{.attempt = 1, .sum_factor = 1, .tensors = TensorSet::All(1)};
    inputs.groups.push_back({Sgd{.lr = 1, .maximize = true}});
    inputs.of_tensor.push_back({.update_count = 1});
    std::atomic<int> done = 0;
    Must(executor_.Change(
        {chunks_[0].AccessToUpdate(), chunks_[1].AccessToUpdate()},
        [&](Chunk& chunk, Arithmetic& on, const Blocks& blocks) {
          chunk.Update(on, blocks, inputs);
        },
        [&](size_t batch) { done += 1 << batch; }));
    return done;
  }

  FakeMachine machine_{1, uint64_t{1} << 28};
  FakeProcess& process_ = machine_.NewProcess();
  const std::unique_ptr<server::Gpus> gpus_ =
      Must(server::Gpus::Open({.devices = {"0"}, .runtime = &process_}));
  server::MemoryBudget budget_{uint64_t{1} << 28};
  kernels::ThreadPool pool_{2};
  const std::unique_ptr<server::Store> store_ = Must(server::Store::Create(
      Command(), {.budget = budget_, .pool = pool_, .gpus = gpus_.get()}, [](const auto&) {}));
  const std::span<Chunk> chunks_ = store_->chunks();
  server::Versions versions_{*store_, budget_, [](uint64_t, const absl::Status&) {}};
  server::Speculation speculation_{
      *store_, versions_.snapshots(), {.budget = budget_, .pool = pool_}};
  server::Executor executor_{*store_, versions_, speculation_, pool_};
};

TEST_F(ExecutorTest, EveryCallReachesBothPlacesAndWaitsForTheGpuOnce) {
  const int64_t before = process_.events_recorded();
  Push(Both(2, 3));
  ASSERT_OK(executor_.Inspect({}, [](Chunk&, Arithmetic&, const Blocks&) { FAIL(); }));
  const auto squares = [&](Chunk& chunk) {
    return executor_.SumOfSquares(chunk, chunk.Squares(1).value_or(Arithmetic::Squares()));
  };
  EXPECT_EQ(squares(chunks_[0]), 4 * kElements);
  EXPECT_EQ(squares(chunks_[1]), 9 * kElements);
  EXPECT_EQ(Update(), 0b11);
  EXPECT_EQ(Fetch(), Both(2, 3));
  EXPECT_EQ(process_.events_recorded() - before, 4);
}

TEST_F(ExecutorTest, ASnapshotKeepsWhatAChangeOverwritesInBothPlaces) {
  Write(Both(5, 6));
  v1::Pin pin;
  pin.set_contents(v1::Pin::CONTENTS_WEIGHTS);
  ASSERT_OK(versions_.snapshots().Pin(1, pin));
  Push(Both(1, 1));
  Update();
  EXPECT_EQ(Fetch(), Both(6, 7));
  Floats kept = Both(0, 0);
  for (const Chunk& chunk : chunks_) {
    auto* const out = reinterpret_cast<std::byte*>(&kept[chunk.index() * kElements]);
    ASSERT_OK(versions_.snapshots().Read(1, chunk, kWeights, std::nullopt, out));
  }
  EXPECT_EQ(kept, Both(5, 6));
}

TEST_F(ExecutorTest, ARevertGoesBackToTheStartOfTheOpenWriteRoundOnly) {
  v1::Roster roster;
  roster.add_members(1);
  for (const float value : {1.0F, 2.0F}) {
    Write(Both(value, value));
    ASSERT_OK(versions_.OnRoster(roster));
  }
  Write(Both(3, 3));
  Write(Both(4, 4));
  *roster.mutable_revert() = SetOf({0});
  ASSERT_OK(versions_.OnRoster(roster));
  EXPECT_EQ(Fetch(), Both(2, 2));
}

}  // namespace
}  // namespace zerod::test
