// Each CUDA kernel against the scalar reference, bit for bit.
#include <gtest/gtest.h>

#include <limits>
#include <optional>

#include "tests/cpp/kernels/gpu_arena.h"
#include "tests/cpp/kernels/inputs.h"

namespace zerod::kernels::cuda {
namespace {

using Array = Arena::Array;
using Limits = std::numeric_limits<float>;
using CudaKernels = GpuTest;

constexpr size_t kMaxArrays = 3 + kMaxSlots;

// The length of a task, and how many elements off alignment each of its arrays starts.
struct Case {
  uint32_t count = 0;
  std::array<size_t, kMaxArrays> offsets{};
  bool special = false;
};

// Round each boundary of a vector, a strip, a block and a tile; and more than two launches take.
std::vector<Case> Cases() {
  std::vector<Case> cases{{0}, {kMaxTaskElements}, {3 * kTileElements - 5, {1, 2, 3, 1, 7}}};
  for (const uint32_t boundary : {8, 32, 128, 256, 512, 2048, 4096, 8192}) {
    for (const uint32_t count : {boundary - 1, boundary, boundary + 1}) cases.push_back({count});
  }
  for (size_t array = 0; array < kMaxArrays; ++array) {
    for (const size_t offset : {1, 2, 3, 4}) {
      cases.push_back({1030});
      cases.back().offsets[array] = offset;
    }
  }
  cases.push_back({.count = 9001, .special = true});
  cases.push_back({.count = 9001, .offsets = {1, 1, 1, 1, 1}, .special = true});
  for (uint32_t i = 0; i < 520; ++i) cases.push_back({i % 40, {i % 3, i % 5, i % 2, i % 7, i % 8}});
  return cases;
}

// Different for each call. Special values are among them if the case asks.
std::vector<float> Values(const Case& of) {
  static const std::vector<float> normal = Normal(2 * kMaxTaskElements, 1);
  static std::mt19937 random(2);
  const auto first = normal.begin() + random() % kMaxTaskElements;
  std::vector<float> values(first, first + of.count);
  if (!of.special) return values;
  constexpr std::array kSpecial{
      0.0F,  Limits::denorm_min(), 1e-40F,        Limits::min(),     1e-20F, 6e-8F, 65520.0F,
      1e19F, Limits::quiet_NaN(),  Limits::max(), Limits::infinity()};
  for (float& value : values) {
    if (random() % 2 == 0) value = std::copysign(kSpecial[random() % kSpecial.size()], value);
  }
  return values;
}

bool IsClose(float got, float expected) {
  if (std::isfinite(expected)) return std::abs(int64_t{Bits(got)} - int64_t{Bits(expected)}) <= 1;
  return got == expected || (std::isnan(got) && std::isnan(expected));
}

// The arena's host side takes over the tiles that a run reaches into, so the rest count as guards.
testing::AssertionResult TilesGive(float expected, const Arena& arena, const Array& tiles,
                                   size_t count) {
  std::copy_n(arena.Result<double>(tiles), (count + kTileElements - 1) / kTileElements,
              tiles.OnHost<double>());
  const float got = AddTiles(tiles.OnHost<double>(), count);
  if (IsClose(got, expected)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << count << " squares give " << got << ", not " << expected;
}

// Tasks of any types and modes, for one launch.
class Accumulations {
 public:
  explicit Accumulations(Arena& arena) : arena_(arena) {}

  void Add(SumMode mode, float factor, const Array& gradient, const Array& sum, bool squares) {
    const Array tiles = squares ? arena_.Add(DType::kFloat64, kTiles, 0) : Array{};
    arrays_.push_back({gradient, sum, tiles});
    tasks_.push_back({gradient.gpu, sum.OnGpu<float>(), tiles.OnGpu<double>(), factor,
                      static_cast<uint32_t>(sum.count), gradient.dtype, mode});
  }

  void Check(gpu::Stream& stream) {
    ASSERT_TRUE(Ok(arena_.Upload()));
    ASSERT_TRUE(Ok(stream.Launch(tasks_)));
    ASSERT_TRUE(Ok(arena_.Download()));
    for (size_t i = 0; i < tasks_.size(); ++i) {
      const AccumulateTask& task = tasks_[i];
      const auto& [gradient, sum, tiles] = arrays_[i];
      const float squares = reference::Accumulate(task.mode, task.dtype, gradient.host, task.factor,
                                                  sum.OnHost<float>(), task.count);
      if (task.tiles == nullptr) continue;
      EXPECT_TRUE(TilesGive(squares, arena_, tiles, task.count));
    }
    EXPECT_TRUE(arena_.Matches());
  }

 private:
  Arena& arena_;
  std::vector<AccumulateTask> tasks_;
  std::vector<std::array<Array, 3>> arrays_;
};

TEST_F(CudaKernels, Accumulate) {
  for (const bool squares : {true, false}) {
    Arena arena(*gpu_, *stream_);
    Accumulations accumulations(arena);
    for (const Case& c : Cases()) {
      for (const DType dtype : kTrainableTypes) {
        for (const SumMode mode : {SumMode::kStart, SumMode::kAdd}) {
          const Array gradient = arena.AddNarrowed(dtype, Values(c), c.offsets[0]);
          const Array sum = arena.AddNarrowed(DType::kFloat32, Values(c), c.offsets[1]);
          accumulations.Add(mode, 0.3F, gradient, sum, squares);
        }
      }
    }
    accumulations.Check(*stream_);
  }
}

TEST_F(CudaKernels, AccumulateWidensEveryHalf) {
  const std::vector<uint16_t> halves = EveryHalf();
  Arena arena(*gpu_, *stream_);
  Accumulations accumulations(arena);
  for (const DType dtype : kHalfTypes) {
    for (const size_t offset : {0, 1}) {
      const Array gradient = arena.Add(dtype, halves.size(), offset, halves.data());
      accumulations.Add(SumMode::kStart, 1, gradient, arena.Add(DType::kFloat32, halves.size(), 0),
                        true);
    }
  }
  accumulations.Check(*stream_);
}

TEST_F(CudaKernels, Norm) {
  Arena arena(*gpu_, *stream_);
  std::vector<std::array<Array, 2>> arrays;
  std::vector<NormTask> tasks;
  const auto add = [&](const std::vector<float>& values, size_t offset) {
    const auto& [run, tiles] = arrays.emplace_back(std::array{
        arena.AddNarrowed(DType::kFloat32, values, offset), arena.Add(DType::kFloat64, kTiles, 0)});
    tasks.push_back({run.OnGpu<float>(), tiles.OnGpu<double>(), static_cast<uint32_t>(run.count)});
  };
  for (const Case& c : Cases()) add(Values(c), c.offsets[0]);
  for (const float outlier : {1e18F, 1e20F, -Limits::infinity(), Limits::quiet_NaN()}) {
    for (const size_t at : {0, 8191, 9000}) {
      std::vector<float> values = Values({9001});
      values[at] = outlier;
      add(values, 0);
    }
  }
  add(std::vector<float>(9001, 1e-23F), 0);  // each square is too small for a float
  ASSERT_TRUE(Ok(arena.Upload()));
  ASSERT_TRUE(Ok(stream_->Launch(tasks)));
  ASSERT_TRUE(Ok(arena.Download()));
  for (const auto& [run, tiles] : arrays) {
    const float expected = reference::SumOfSquares(run.OnHost<float>(), run.count);
    EXPECT_TRUE(TilesGive(expected, arena, tiles, run.count));
  }
  EXPECT_TRUE(arena.Matches());
}

TEST_F(CudaKernels, TilesDependOnTheValuesAlone) {
  constexpr uint32_t kCount = kMaxTaskElements - 3;
  const std::vector<float> values = Values({kCount});
  Arena arena(*gpu_, *stream_);
  std::vector<Array> tiles;
  std::vector<AccumulateTask> accumulations;
  std::vector<NormTask> norms;
  const auto new_tiles = [&] {
    return tiles.emplace_back(arena.Add(DType::kFloat64, kTiles, 0)).OnGpu<double>();
  };
  for (const size_t offset : {0, 1}) {
    const auto* run = arena.AddNarrowed(DType::kFloat32, values, offset).OnGpu<float>();
    auto* sum = arena.Add(DType::kFloat32, kCount, 0).OnGpu<float>();
    norms.push_back({run, new_tiles(), kCount});
    accumulations.push_back({run, sum, new_tiles(), 1, kCount, DType::kFloat32, SumMode::kStart});
  }
  ASSERT_TRUE(Ok(arena.Upload()));
  ASSERT_TRUE(Ok(stream_->Launch(norms)));
  ASSERT_TRUE(Ok(stream_->Launch(accumulations)));
  ASSERT_TRUE(Ok(arena.Download()));
  const auto* first = arena.Result<double>(tiles[0]);
  for (const Array& other : tiles) {
    EXPECT_TRUE(std::equal(first, first + kTiles, arena.Result<double>(other)));
  }
}

// Tasks for one launch. Arrays that the rule or the type has no use for are null.
class Updates {
 public:
  Updates(Arena& arena, const Rule& rule, DType dtype, Encodings encodings = {})
      : arena_(arena), rule_(rule), dtype_(dtype), encodings_(encodings) {}

  // Without `weights`, the sums are the masters too.
  void Add(const Case& c, std::span<const float> sums,
           std::optional<std::span<const float>> weights) {
    const Array sum = arena_.AddNarrowed(DType::kFloat32, sums, c.offsets[0]);
    const Array model =
        dtype_ == DType::kFloat32 ? Array{} : arena_.Add(dtype_, c.count, c.offsets[2]);
    const Array master =
        weights ? AddEncoded(encodings_.master, *weights, c.offsets[1], model.host) : sum;
    std::array<Array, kMaxSlots> slots;
    for (size_t s = 0; s < std::visit([](auto rule) { return rule.kSlots; }, rule_); ++s) {
      std::vector<float> values = Values(c);
      if (HasRootTaken(rule_, s))
        std::ranges::for_each(values, [](float& value) { value = std::abs(value); });
      slots[s] = AddEncoded(encodings_.slots, values, c.offsets[3 + s], nullptr);
    }
    const Noise noise = Noise::OfUpdate(3).From(tasks_.size());
    const float trust_ratio = 0.1F * static_cast<float>(tasks_.size() % 17);
    tasks_.push_back({.sum = sum.OnGpu<float>(),
                      .master = master.OnGpu<float>(),
                      .model = model.gpu,
                      .count = c.count,
                      .trust_ratio = trust_ratio,
                      .encodings = encodings_,
                      .noise = noise});
    on_host_.push_back({.sum = sum.OnHost<float>(),
                        .master = master.OnHost<float>(),
                        .model_dtype = dtype_,
                        .model = model.host,
                        .count = c.count,
                        .trust_ratio = trust_ratio,
                        .encodings = encodings_,
                        .noise = noise});
    for (size_t s = 0; s < kMaxSlots; ++s) {
      tasks_.back().slots[s] = slots[s].OnGpu<float>();
      on_host_.back().slots[s] = slots[s].OnHost<float>();
    }
  }

  void Check(gpu::Stream& stream) {
    ASSERT_TRUE(Ok(arena_.Upload()));
    ASSERT_TRUE(Ok(stream.Launch(rule_, dtype_, tasks_)));
    for (const UpdateArgs& args : on_host_) reference::UpdateBy(rule_, args);
    ASSERT_TRUE(Ok(arena_.Download()));
    EXPECT_TRUE(arena_.Matches()) << Name(dtype_);
  }

  // `lamb` is what the rule was prepared from, for a factor and an update count of 1.
  void CheckProbe(gpu::Stream& stream, const Lamb& lamb) {
    std::vector<Array> tiles;
    std::vector<ProbeTask> probes;
    for (const UpdateTask& task : tasks_) {
      auto* const own = tiles.emplace_back(arena_.Add(DType::kFloat64, kTiles, 0)).OnGpu<double>();
      probes.push_back({task, own});
    }
    ASSERT_TRUE(Ok(arena_.Upload()));
    ASSERT_TRUE(Ok(stream.Launch(std::get<LambRule>(rule_), probes)));
    ASSERT_TRUE(Ok(arena_.Download()));
    for (size_t i = 0; i < tiles.size(); ++i) {
      const size_t count = on_host_[i].count;
      const size_t used = (count + kProbeTileElements - 1) / kProbeTileElements * 2;
      std::copy_n(arena_.Result<double>(tiles[i]), used, tiles[i].OnHost<double>());
      const ProbedSquares got = AddProbeTiles(tiles[i].OnHost<double>(), count);
      const ProbedSquares expected = reference::Probe(lamb, on_host_[i]);
      EXPECT_PRED2(IsClose, got.weights, expected.weights) << count;
      EXPECT_PRED2(IsClose, got.direction, expected.direction) << count;
    }
    EXPECT_TRUE(arena_.Matches());
  }

 private:
  Array AddEncoded(Encoding encoding, std::span<const float> values, size_t offset, void* weights) {
    if (encoding == Encoding::kFloat32) return arena_.AddNarrowed(DType::kFloat32, values, offset);
    const Array array =
        arena_.Add(DType::kInt16, EncodedBytes(encoding, values.size()) / 2, offset);
    Encode({encoding, array.host, weights, values.size()}, 0, values.size(), values.data());
    return array;
  }

  Arena& arena_;
  const Rule rule_;
  const DType dtype_;
  const Encodings encodings_;
  std::vector<UpdateTask> tasks_;
  std::vector<UpdateArgs> on_host_;
};

TEST_F(CudaKernels, Update) {
  const std::vector<Hyperparameters> rules = EveryRule();
  for (size_t index = 0; index < rules.size(); ++index) {
    for (const int64_t update_count : {1, 7}) {
      SCOPED_TRACE(absl::StrCat("rule ", index, ", update ", update_count));
      for (const DType dtype : kTrainableTypes) {
        Arena arena(*gpu_, *stream_);
        Updates updates(arena, PrepareRule(rules[index], 0.7F, update_count), dtype);
        for (const Case& c : Cases()) {
          if (update_count > 1 || c.special) updates.Add(c, Values(c), Values(c));
        }
        updates.Check(*stream_);
      }
    }
  }
}

// A NaN's sign may differ between backends, and codes do not show which they are, so these have
// none.
TEST_F(CudaKernels, UpdateAndProbeEncodedState) {
  const std::vector<Hyperparameters> rules{Adam{.lr = 0.02, .weight_decay = 0.1}, AmsGrad{}, Lion{},
                                           Lamb{.weight_decay = 0.1}, Sgd{.lr = 0.1}};
  for (const Encodings encodings : kEveryEncodings) {
    const DType dtype = IsRemainder(encodings.master) ? DType::kBFloat16 : DType::kFloat16;
    for (const Hyperparameters& rule : rules) {
      Arena arena(*gpu_, *stream_);
      Updates updates(arena, PrepareRule(rule, 1, 1), dtype, encodings);
      for (const Case& c : Cases()) {
        if (!c.special && c.count < kMaxTaskElements) {
          updates.Add(c, Values(c), Values(c));
        }
      }
      if (const Lamb* const lamb = std::get_if<Lamb>(&rule)) updates.CheckProbe(*stream_, *lamb);
      updates.Check(*stream_);
    }
  }
}

TEST_F(CudaKernels, UpdateSplitsEveryTie) {
  std::vector<float> masters = RoundingCases();
  std::erase_if(masters, [](float each) { return std::isnan(each) || Bits(each) >> 16 & 0x78; });
  for (size_t i = 0; i < masters.size(); i += 5) {
    if (std::isfinite(masters[i])) masters[i] = std::bit_cast<float>(0x3F804321 + uint32_t(i % 3));
  }
  for (const Encoding encoding : {Encoding::kRemainder16, Encoding::kRemainder8}) {
    Arena arena(*gpu_, *stream_);
    Updates updates(arena, PrepareRule(Assign{}, 1, 1), DType::kBFloat16, {encoding});
    updates.Add({static_cast<uint32_t>(masters.size())}, masters, masters);
    updates.Check(*stream_);
  }
}

TEST_F(CudaKernels, UpdateEditsSumsInPlace) {
  Arena arena(*gpu_, *stream_);
  Updates updates(arena, PrepareRule(Assign{-0.75, -0.5, 1}, 1, 1), DType::kFloat32);
  for (const Case& c : Cases()) updates.Add(c, Values(c), std::nullopt);
  updates.Check(*stream_);
}

TEST_F(CudaKernels, Probe) {
  for (const Lamb& lamb : {Lamb{.weight_decay = 0.1}, Lamb{.eps = 0}}) {
    Arena arena(*gpu_, *stream_);
    Updates updates(arena, PrepareRule(lamb, 1, 1), DType::kFloat32);
    for (const Case& c : Cases()) updates.Add(c, Values(c), Values(c));
    updates.CheckProbe(*stream_, lamb);
  }
}

TEST_F(CudaKernels, UpdateNarrowsEveryTie) {
  const std::vector<float> weights = RoundingCases();
  const std::vector<float> zeros(kMaxTaskElements);
  for (const DType dtype : kHalfTypes) {
    for (const size_t offset : {0, 1}) {
      Arena arena(*gpu_, *stream_);
      Updates updates(arena, PrepareRule(Sgd{}, 1, 1), dtype);
      for (size_t at = 0; at < weights.size(); at += kMaxTaskElements) {
        updates.Add({kMaxTaskElements, {0, 0, 0, 0, offset}}, zeros,
                    std::span(weights).subspan(at, kMaxTaskElements));
      }
      updates.Check(*stream_);
    }
  }
}

// Counts and offsets in bytes.
std::vector<Case> ByteCases() {
  std::vector<Case> cases = Cases();
  cases.push_back({kMaxTaskBytes});
  cases.push_back({kMaxTaskBytes - 1, {1, 0}});
  for (const uint32_t count : {16383, 16384, 16385, 40007}) {
    for (const size_t first : {0, 1, 2, 4, 8}) {
      for (const size_t second : {0, 4, 7}) cases.push_back({count, {first, second}});
    }
  }
  return cases;
}

Array AddBytes(Arena& arena, const Case& c) {
  return arena.Add(DType::kUInt8, c.count, c.offsets[0], Values({c.count / 4 + 1}).data());
}

TEST_F(CudaKernels, Copy) {
  Arena arena(*gpu_, *stream_);
  std::vector<std::array<Array, 2>> arrays;
  std::vector<CopyTask> tasks;
  for (const Case& c : ByteCases()) {
    const auto& [from, to] = arrays.emplace_back(
        std::array{AddBytes(arena, c), arena.Add(DType::kUInt8, c.count, c.offsets[1])});
    tasks.push_back({to.gpu, from.gpu, c.count});
  }
  ASSERT_TRUE(Ok(arena.Upload()));
  ASSERT_TRUE(Ok(stream_->Launch(tasks)));
  for (const auto& [from, to] : arrays) std::copy_n(from.host, from.count, to.host);
  ASSERT_TRUE(Ok(arena.Download()));
  EXPECT_TRUE(arena.Matches());
}

TEST_F(CudaKernels, Hash) {
  Arena arena(*gpu_, *stream_);
  std::vector<std::array<Array, 2>> arrays;
  std::vector<HashTask> tasks;
  Array hash;  // starts as guard bytes, and is shared by three tasks
  for (const Case& c : ByteCases()) {
    if (tasks.size() % 3 == 0) hash = arena.Add(DType::kInt64, 1, 0);
    const Array values = arrays.emplace_back(std::array{AddBytes(arena, c), hash})[0];
    tasks.push_back({values.gpu, hash.OnGpu<uint64_t>(), tasks.size() * 0xFFFFFFF1, c.count});
  }
  ASSERT_TRUE(Ok(arena.Upload()));
  ASSERT_TRUE(Ok(stream_->Launch(tasks)));
  for (size_t i = 0; i < tasks.size(); ++i) {
    const auto& [values, total] = arrays[i];
    for (size_t at = 0; at < values.count; at += 8) {
      uint64_t word = 0;
      std::memcpy(&word, values.host + at, std::min<size_t>(8, values.count - at));
      *total.OnHost<uint64_t>() += HashWord(word, tasks[i].first_word + at / 8);
    }
  }
  ASSERT_TRUE(Ok(arena.Download()));
  EXPECT_TRUE(arena.Matches());
}

// Guard bytes cannot show a stray load. At the end of an allocation compute-sanitizer does, and so
// does the emulator if the size is a multiple of 256 bytes.
TEST_F(CudaKernels, StayWithinExactAllocations) {
  std::vector<gpu::Memory> memory;
  size_t multiple = 0;
  const auto allocate = [&]<typename T>(T, size_t count) {
    const size_t bytes = (count * sizeof(T) + multiple - 1) / multiple * multiple;
    std::byte* start = memory.emplace_back(gpu_->Allocate(bytes).value()).get();
    EXPECT_TRUE(Ok(stream_->Zero(start, bytes)));
    return reinterpret_cast<T*>(start + bytes) - count;
  };
  const auto launch_all = [&](uint32_t count) {
    const auto floats = [&] { return allocate(0.0F, count); };
    auto* model = reinterpret_cast<std::byte*>(allocate(BFloat16{}, count));
    double* tiles = allocate(0.0, (count - 1) / kTileElements + 1);
    float* sum = floats();
    const AccumulateTask add{model, sum, tiles, 1, count, DType::kBFloat16, SumMode::kAdd};
    const NormTask norm{sum, tiles, count};
    const UpdateTask update{sum, floats(), {floats(), floats()}, model, count};
    const ProbeTask probe{update, allocate(0.0, 2)};
    const CopyTask copy{allocate(std::byte{}, size_t{2} * count), model, 2 * count};
    const HashTask hash{model, allocate(uint64_t{}, 1), 0, 2 * count};
    EXPECT_TRUE(Ok(stream_->Launch({&add, 1})));
    EXPECT_TRUE(Ok(stream_->Launch({&norm, 1})));
    EXPECT_TRUE(Ok(stream_->Launch(PrepareRule(Adam{}, 1, 1), DType::kBFloat16, {&update, 1})));
    EXPECT_TRUE(Ok(stream_->Launch(std::get<LambRule>(PrepareRule(Lamb{}, 1, 1)), {&probe, 1})));
    EXPECT_TRUE(Ok(stream_->Launch({&copy, 1})));
    EXPECT_TRUE(Ok(stream_->Launch({&hash, 1})));
  };
  for (const size_t each : {1, 256}) {
    multiple = each;
    for (const uint32_t count : {1, 504, 511, 512, 8184, 8193}) launch_all(count);
  }
  EXPECT_TRUE(Ok(stream_->Launch(std::span<const NormTask>())));
  EXPECT_TRUE(Ok(Finish(*stream_)));
}

}  // namespace
}  // namespace zerod::kernels::cuda
