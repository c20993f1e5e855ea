#include "common/checkpoint/part_writer.h"

#include <algorithm>
#include <vector>

#include "common/checkpoint/publish.h"
#include "common/checkpoint/reader.h"
#include "common/protocol.h"
#include "common/rules.h"
#include "tests/cpp/checks.h"
#include "tests/cpp/scratch_directory.h"

namespace zerod::test {
namespace {

// Returns a job with a group and a tensor for each rule, with all of that rule's slots.
v1::JobSpec JobOfEveryRule() {
  v1::JobSpec spec;
  for (Hyperparameters& values : KnownRules()) {
    const RuleDescription rule = DescribeRule(values);
    std::vector<std::string> slots;
    slots.reserve(rule.slots.size());
    for (const RuleDescription::Slot& slot : rule.slots) slots.emplace_back(slot.name);
    *spec.add_group_rules() = MakeRule(std::string(rule.name), slots);
    v1::TensorSpec& tensor = *spec.add_tensors();
    tensor.set_name(std::string(rule.name));
    tensor.set_kind(v1::TENSOR_KIND_TRAINABLE);
    tensor.set_dtype(static_cast<v1::DType>(DType::kFloat32));
    tensor.add_shape(200'000);
    tensor.set_group(spec.groups());
    spec.set_groups(spec.groups() + 1);
  }
  return spec;
}

TEST(PartWriterTest, TheFewestBuffersAreEnoughForEverySlotOfEveryRule) {
  const v1::JobSpec spec = JobOfEveryRule();
  const Layout layout = Must(Layout::Create(spec));
  const ScratchDirectory scratch;
  const io::Directory directory =
      Must(io::Directory::Open(scratch / "saved", io::Directory::IfMissing::kCreate));
  v1::WritePart write;
  write.mutable_destination()->set_tag("tag");
  write.mutable_destination()->set_id("0123456789abcdef");
  v1::Publish publish;
  publish.set_job("job");
  *publish.mutable_destination() = write.destination();
  std::vector<checkpoint::ChunkName> chunks;
  for (uint32_t tensor = 0; tensor < layout.tensors().size(); ++tensor) {
    chunks.push_back({tensor, 0});
    publish.mutable_ledger()->add_update_counts(0);
  }
  int reads = 0;
  const auto read = [&](const std::string&,
                        std::span<const checkpoint::PartSource::Target> targets) {
    for (const auto& target : targets) std::ranges::fill(target.bytes, std::byte(++reads));
    return absl::OkStatus();
  };

  checkpoint::WrittenPart written = Must(checkpoint::WritePart(
      directory, layout, write,
      {chunks, kFrameBytes, read, [](uint64_t) {}, /*has_spare_memory=*/false}));
  *publish.add_parts() = written.part;
  ASSERT_OK(checkpoint::Publish(directory, layout, spec, publish, std::move(written.mark),
                                [] { return true; }));
  int pieces = 0;
  EXPECT_OK(
      Must(checkpoint::Reader::Open(directory.PathOf("tag"))).Verify([&](size_t) { ++pieces; }));
  EXPECT_EQ(pieces, reads);
}

}  // namespace
}  // namespace zerod::test
