#include "common/checkpoint/lineage.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "common/checkpoint/names.h"
#include "common/hash.h"
#include "common/protocol.h"
#include "common/status.h"

namespace zerod::checkpoint {
namespace {

constexpr int kMostAncestors = 16;
constexpr size_t kShortDigits = 8;

bool IsRun(const std::string& run) {
  return run.empty() ||
         (run.size() == 2 * kShortDigits && std::ranges::all_of(run, absl::ascii_isxdigit));
}

// Returns the eight digits with which the ids of a run's saves begin.
std::string ShortRun(const std::string& run) {
  return run.substr(run.size() - std::min(run.size(), kShortDigits));
}

}  // namespace

absl::Status CheckLineage(const v1::Lineage& lineage) {
  const auto is_valid = [](const v1::Lineage::Ancestor& ancestor) {
    return IsRun(ancestor.run()) && ancestor.step() <= kMaxCount;
  };
  if (lineage.ancestors_size() > kMostAncestors) return Invalid("a run has too many ancestors");
  if (IsRun(lineage.run()) && std::ranges::all_of(lineage.ancestors(), is_valid)) {
    return absl::OkStatus();
  }
  return Invalid("a run's id is not 16 hexadecimal digits, or its step is absurd");
}

std::string RunOfJob(const std::string& job) {
  return absl::StrCat(absl::Hex(Hash(job.data(), job.size()), absl::kZeroPad16));
}

v1::Lineage Descend(const v1::Lineage& parent, uint64_t step, std::string run) {
  v1::Lineage lineage;
  lineage.set_run(std::move(run));
  const auto add = [&](const std::string& ancestor, uint64_t its_step) {
    if (lineage.ancestors_size() == kMostAncestors) return;
    v1::Lineage::Ancestor& added = *lineage.add_ancestors();
    added.set_run(ancestor);
    added.set_step(std::min(its_step, step));
  };
  add(parent.run(), step);
  for (const auto& ancestor : parent.ancestors()) add(ancestor.run(), ancestor.step());
  return lineage;
}

bool IsInHistory(const v1::Lineage& lineage, const std::string& run, uint64_t step) {
  return run == lineage.run() || std::ranges::any_of(lineage.ancestors(), [&](const auto& each) {
           return each.run() == run && step <= each.step();
         });
}

std::string NewSaveId(const v1::Lineage& lineage, const std::string& unique) {
  const std::string prefix = ShortRun(lineage.run());
  return prefix + unique.substr(prefix.size());
}

Relation RelationOfSave(const v1::Lineage& lineage, const std::string& id) {
  const auto is_of = [&](const std::string& run) {
    return !run.empty() && id.starts_with(ShortRun(run));
  };
  if (is_of(lineage.run())) return Relation::kOwn;
  return std::ranges::any_of(lineage.ancestors(), is_of, &v1::Lineage::Ancestor::run)
             ? Relation::kAncestor
             : Relation::kUnrelated;
}

std::string TagOfRun(const std::string& run, uint64_t step) {
  return DefaultTag(step) + "-" + ShortRun(run);
}

}  // namespace zerod::checkpoint
