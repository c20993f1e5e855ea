// What a job is made of, and how its values are addressed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "zerod/box.h"
#include "zerod/dtype.h"

namespace zerod {

// The numbers are those of zerod.v1.TensorKind.
enum class TensorKind {
  kTrainable = 1,  // has an fp32 master and the rule's slots
  kFrozen,         // only a write changes it
  kBuffer,         // each step takes its value from the member with the lowest id
  kState,          // optimizer state; an applied step takes the value that a member has pushed
};

// The numbers are those of zerod.v1.Tier.
enum class Tier { kCpu, kNvme, kGpu };

// How exactly the daemons keep masters and slots, which always travel as floats. All but the first
// lose precision. The numbers are those of zerod.v1.StatePrecision.
enum class StatePrecision { kFp32, kBf16, kInt8 };

enum class Transport { kAuto, kShm, kGrpc, kNccl };

// The numbers are those of zerod.v1.Outcome.
enum class Outcome {
  kApplied = 1,
  kSkipped,  // the gradient was not finite; the step counts, but no trainable tensor changed
  kVoid,     // nothing changed, and the step does not count
};

// How far a job has come.
struct Progress {
  uint64_t step = 0;
  uint64_t skipped_steps = 0;
  // Set if `client_state` came with the last counted step's commit, before this outcome was known.
  std::optional<Outcome> last_outcome;
  std::string client_state;
};

struct TensorSpec {
  std::string name;
  std::vector<int64_t> shape;
  DType dtype = DType::kFloat32;
  TensorKind kind = TensorKind::kTrainable;
  uint32_t group = 0;
  std::vector<std::string> aliases = {};  // the other names of a tied tensor
};

// A rule and its slots, as zerod/optimizer.h describes them.
struct RuleSpec {
  bool operator==(const RuleSpec&) const = default;

  std::string name = "adam";
  std::vector<std::string> slots = {"exp_avg", "exp_avg_sq"};
};

// A tensor's id is its index in `tensors`. List them in the order that forward uses them.
struct JobSpec {
  std::vector<TensorSpec> tensors;
  RuleSpec rule = {};
  uint32_t groups = 1;
  // Up to 8 MiB that go into every checkpoint, and tell `zeroctl export` what model this is.
  // docs/checkpoint-format.md has the format. It may be empty.
  std::string description = {};
  // Unless it is empty, each group has its own rule in place of `rule`.
  std::vector<RuleSpec> group_rules = {};
  StatePrecision state_precision = StatePrecision::kFp32;
};

// Consecutive chunks of a tensor, which are a stretch of its flattened values.
struct ChunkRange {
  int64_t first = 0;
  int64_t count = 0;
};

// The values of a tensor, or of a box or some chunks of it, contiguous and row-major in the
// caller's memory.
template <typename Byte>
struct BasicView {
  uint32_t tensor = 0;
  DType dtype = DType::kFloat32;
  std::span<Byte> bytes;
  std::optional<Box> box = std::nullopt;
  std::optional<ChunkRange> chunks = std::nullopt;
  // The memory is that of TrainerOptions::device.
  bool on_device = false;
};
using View = BasicView<std::byte>;
using ConstView = BasicView<const std::byte>;

}  // namespace zerod
