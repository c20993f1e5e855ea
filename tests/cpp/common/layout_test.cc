// Boxes and chunks, against a model that looks at one element at a time.
#include "common/layout.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>

#include "common/box_math.h"
#include "common/protocol.h"
#include "tests/cpp/checks.h"
#include "tests/cpp/specs.h"

namespace zerod::test {
namespace {

using Indices = std::vector<int64_t>;

constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

// The row-major indices in `outer` of the elements that are also in `inner`.
Indices IndicesIn(const Box& outer, const Box& inner) {
  Indices indices;
  for (int64_t index = 0; index < Elements(outer); ++index) {
    bool inside = true;
    int64_t rest = index;
    for (size_t d = outer.extent.size(); d-- > 0; rest /= outer.extent[d]) {
      const int64_t position = outer.offset[d] + rest % outer.extent[d];
      inside &= position >= inner.offset[d] && position < inner.offset[d] + inner.extent[d];
    }
    if (inside) indices.push_back(index);
  }
  return indices;
}

Box RandomBox(Dice& dice, int64_t rank) {
  Box box;
  for (int64_t d = 0; d < rank; ++d) {
    box.offset.push_back(dice.Between(0, 2));
    box.extent.push_back(dice.Between(1, 5));
  }
  return box;
}

TEST(BoxTest, IntersectionContainmentAndRunsMatchTheModel) {
  Dice dice(1);
  for (int round = 0; round < 2000; ++round) {
    const Box outer = RandomBox(dice, round % 5);
    const Box other = RandomBox(dice, round % 5);
    SCOPED_TRACE(ToString(outer) + " and " + ToString(other));
    const Indices expected = IndicesIn(outer, other);
    ASSERT_EQ(Contains(outer, other), std::ssize(expected) == Elements(other));
    const std::optional<Box> shared = Intersect(outer, other);
    ASSERT_EQ(shared.has_value(), !expected.empty());
    if (!shared) continue;
    Indices visited;
    ForEachSpan(outer, *shared, [&](int64_t start, int64_t done, int64_t count) {
      EXPECT_EQ(done, std::ssize(visited));
      for (int64_t i = 0; i < count; ++i) visited.push_back(start + i);
    });
    ASSERT_EQ(visited, expected);
  }
}

TEST(BoxTest, WholeRowsMakeOneRunAndAnEmptyBoxNone) {
  const auto ranges = [](const Box& inner) {
    int count = 0;
    ForEachSpan({{0, 0, 0}, {4, 5, 6}}, inner, [&](int64_t, int64_t, int64_t) { ++count; });
    return count;
  };
  EXPECT_EQ(ranges({{1, 0, 0}, {2, 5, 6}}), 1);
  EXPECT_EQ(ranges({{1, 1, 0}, {2, 3, 6}}), 2);
  EXPECT_EQ(ranges({{1, 1, 6}, {2, 3, 0}}), 0);
}

TEST(BoxTest, ContainsRefusesAnyRankAndValue) {
  const Box outer{{2, 0}, {4, 8}};
  for (const Box& inner : std::vector<Box>{{{}, {}},
                                           {{2}, {1}},
                                           {{2, 0}, {1}},
                                           {{2, 0, 0}, {1, 1, 1}},
                                           {{2, 0}, {-1, -1}},
                                           {{2, 9}, {1, 0}},
                                           {{2, kHuge}, {1, kHuge}},
                                           {{3, 1}, {kHuge, kHuge}},
                                           {{-kHuge - 1, 0}, {kHuge, 1}}}) {
    EXPECT_FALSE(Contains(outer, inner)) << ToString(inner);
  }
  EXPECT_EQ(ToString(outer), "[2:6, 0:8]");
}

TEST(LayoutTest, ChunksAreContiguousBoxesThatTileTheTensor) {
  Dice dice(2);
  for (int round = 0; round < 400; ++round) {
    const int64_t limit = dice.Between(1, 40);
    const Layout layout =
        Must(Layout::Create(Spec({{{7}, 2}, {RandomBox(dice, round % 5).extent, limit}})));
    const TensorLayout& tensor = layout.tensors()[1];
    SCOPED_TRACE(ToString(tensor.box()) + " in chunks of " + std::to_string(limit));
    ASSERT_EQ(tensor.first_chunk(), 4);
    ASSERT_EQ(layout.chunks(), 4 + tensor.chunks());
    ASSERT_EQ(tensor.chunks() == 1, tensor.elements() <= limit);
    int64_t next = 0;
    for (int64_t chunk = 0; chunk < tensor.chunks(); ++chunk) {
      ASSERT_EQ(tensor.ChunkStart(chunk), next);
      ASSERT_GT(tensor.ChunkElements(chunk), 0);
      ASSERT_LE(tensor.ChunkElements(chunk), limit);
      ASSERT_TRUE(Contains(tensor.box(), tensor.ChunkBox(chunk)));
      Indices expected(tensor.ChunkElements(chunk));
      std::iota(expected.begin(), expected.end(), next);
      ASSERT_EQ(IndicesIn(tensor.box(), tensor.ChunkBox(chunk)), expected);
      next += tensor.ChunkElements(chunk);
    }
    ASSERT_EQ(next, tensor.elements());
  }
}

TEST(LayoutTest, ADefaultChunkFillsAFrameWithItsWidestValues) {
  for (int dtype = v1::DTYPE_FLOAT32; dtype <= v1::DType_MAX; ++dtype) {
    const Layout layout =
        Must(Layout::Create(Spec({{{1 << 22}, 0, kFrozen, static_cast<v1::DType>(dtype)}})));
    const TensorLayout& tensor = layout.tensors()[0];
    EXPECT_EQ(tensor.ChunkElements(0) * std::max(SizeBytes(tensor.dtype()), sizeof(float)),
              kFrameBytes);
  }
}

TEST(LayoutTest, CountsScalarsButNotEmptyOrUntrainedTensors) {
  const Layout layout = Must(
      Layout::Create(Spec({{{}}, {{3, 0, 5}}, {{10}, 0, kFrozen}, {{10}, 0, kBuffer}, {{2, 3}}})));
  EXPECT_EQ(layout.tensors()[1].chunks(), 0);
  EXPECT_EQ(layout.chunks(), 4);
  EXPECT_EQ(layout.trainable_elements(), 7);
  EXPECT_OK(layout.Find(4));
  EXPECT_FAILS(layout.Find(5), kOutOfRange);
}

TEST(LayoutTest, TakesTheLargestTensor) {
  const Layout layout = Must(Layout::Create(Spec({{{1 << 21, 1 << 21}}})));
  const TensorLayout& tensor = layout.tensors()[0];
  ASSERT_EQ(tensor.chunks(), kMaxChunks);
  EXPECT_EQ(tensor.ChunkStart(kMaxChunks - 1) + tensor.ChunkElements(kMaxChunks - 1),
            kMaxTensorElements);
}

TEST(LayoutTest, RefusesBadTensors) {
  const std::vector<std::pair<Tensor, std::string>> cases{
      {{{4, -1}}, "'t0': it has a dimension of -1"},
      {{Indices(kMaxDimensions + 1, 1)}, "17 dimensions"},
      {{{kMaxTensorElements + 1}}, "elements"},
      {{{kHuge, kHuge}}, "elements"},
      {{{int64_t{1} << 32, int64_t{1} << 32}}, "elements"},
      {{{0, int64_t{1} << 40, int64_t{1} << 40}}, "elements"},
      {{{kMaxChunks + 1}, 1}, "chunks"},
      {{{4}, -1}, "chunk_elements"},
      {{{4}, (1 << 18) + 1}, "chunk_elements"},
      {{{0}}, "empty"},
      {{{4}, 0, v1::TENSOR_KIND_UNSPECIFIED}, "kind"},
      {{{4}, 0, static_cast<v1::TensorKind>(99)}, "kind"},
      {{{4}, 0, kFrozen, v1::DTYPE_UNSPECIFIED}, "dtype"},
      {{{4}, 0, kFrozen, static_cast<v1::DType>(99)}, "dtype"},
      {{{4}, 0, kTrainable, v1::DTYPE_FLOAT64}, "float64"}};
  for (const auto& [tensor, text] : cases) {
    EXPECT_FAILS(Layout::Create(Spec({tensor})), kInvalidArgument, text);
  }
}

TEST(LayoutTest, RefusesBadJobs) {
  const auto refuses = [](const std::string& text, const std::function<void(v1::JobSpec&)>& spoil) {
    v1::JobSpec spec = Spec({{{4}}, {{4}}});
    spoil(spec);
    EXPECT_FAILS(Layout::Create(spec), kInvalidArgument, text);
  };
  refuses("tensors, not 0", [](auto& spec) { spec.clear_tensors(); });
  refuses("groups, not 0", [](auto& spec) { spec.set_groups(0); });
  refuses("groups, not 65537", [](auto& spec) { spec.set_groups(kMaxGroups + 1); });
  refuses("group 1 of 1", [](auto& spec) { spec.mutable_tensors(1)->set_group(1); });
  refuses("named 't0'", [](auto& spec) { spec.mutable_tensors(1)->add_aliases("t0"); });
  refuses("name is empty", [](auto& spec) { spec.mutable_tensors(1)->clear_name(); });
  refuses("rule 'muon'", [](auto& spec) { spec.mutable_rule()->set_name("muon"); });
  refuses("slots of adam", [](auto& spec) { spec.mutable_rule()->set_name("adam"); });
  refuses("slot of sgd", [](auto& spec) { spec.mutable_rule()->add_slots("more"); });
  refuses("elementwise",
          [](auto& spec) { spec.mutable_rule()->set_scope(v1::Rule::SCOPE_TENSOR_NORMS); });
}

TEST(ChunkOwnersTest, FollowsRunsThatCoverTheLayoutExactly) {
  const Layout layout = Must(Layout::Create(Spec({{{5}, 1}})));
  const auto create = [&](const std::vector<std::pair<uint32_t, uint64_t>>& ranges) {
    v1::Placement placement;
    placement.add_daemons();
    placement.add_daemons();
    for (const auto& [daemon, chunks] : ranges) {
      v1::Placement::Range& range = *placement.add_ranges();
      range.set_daemon(daemon);
      range.set_chunks(chunks);
    }
    return ChunkOwners::Create(layout, placement);
  };
  const ChunkOwners owners = Must(create({{1, 2}, {1, 0}, {0, 2}, {1, 1}}));
  Ids found;
  for (int64_t chunk = 0; chunk < 5; ++chunk) found.push_back(owners.Of(chunk));
  EXPECT_EQ(found, (Ids{1, 1, 0, 0, 1}));
  EXPECT_FAILS(create({{0, 4}}), kInvalidArgument);
  EXPECT_FAILS(create({{0, 6}}), kInvalidArgument);
  EXPECT_FAILS(create({{2, 5}}), kInvalidArgument);
  EXPECT_FAILS(create({{0, ~uint64_t{0}}, {1, 6}}), kInvalidArgument);
}

}  // namespace
}  // namespace zerod::test
