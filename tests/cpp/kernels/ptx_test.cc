// What nvcc makes of the kernels, which running their source on the host cannot show.
#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <set>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace zerod::kernels::cuda {
namespace {

// By kernel. Like "add.rn.f32".
std::map<std::string, std::set<std::string>> Instructions() {
  std::map<std::string, std::set<std::string>> found;
  std::ifstream ptx(ZEROD_KERNELS_PTX);
  std::string kernel;
  for (std::string line; std::getline(ptx, line);) {
    if (absl::StrContains(line, ".entry ")) kernel = line;
    for (const absl::string_view word : absl::StrSplit(line, absl::ByAnyChar(" \t"))) {
      if (word.empty() || word[0] == '@' || word[0] == '{') continue;
      if (!kernel.empty() && word[0] != '.') found[kernel].emplace(word);
      break;
    }
  }
  EXPECT_GT(found.size(), 5) << ZEROD_KERNELS_PTX;
  return found;
}

// The assembler may fuse an add or a multiply that names no rounding.
TEST(Ptx, EveryOperationOnFloatsRoundsOnceAndKeepsSubnormals) {
  const std::set<std::string> exact{
      "abs.f32",    "add.rn.f32",  "copysign.f32",      "cvt.f32.f16",      "cvt.f64.f32",
      "div.rn.f32", "mov.f32",     "cvt.rn.bf16x2.f32", "cvt.rn.f16x2.f32", "mul.rn.f32",
      "neg.f32",    "sqrt.rn.f32", "selp.f32",          "sub.rn.f32"};
  for (const auto& [kernel, instructions] : Instructions()) {
    for (const std::string& each : instructions) {
      if (!absl::StrContains(each, ".f32")) continue;
      const bool moves = each.starts_with("ld.") || each.starts_with("st.");
      const bool compares = each.starts_with("setp.") && !absl::StrContains(each, ".ftz");
      EXPECT_TRUE(moves || compares || exact.contains(each)) << each << " in " << kernel;
    }
  }
}

TEST(Ptx, EveryKernelAccessesSixteenBytesAtOnce) {
  for (const auto& [kernel, instructions] : Instructions()) {
    const auto has_wide = [&own = instructions](const std::string& access) {
      return std::ranges::any_of(own, [&](const std::string& each) {
        return each.starts_with(access) &&
               ((absl::StrContains(each, ".v4.") && each.ends_with("32")) ||
                (absl::StrContains(each, ".v2.") && each.ends_with("64")));
      });
    };
    EXPECT_TRUE(has_wide("ld.global")) << kernel;
    for (const char* writer : {"Accumulate", "Update", "Copy"}) {
      EXPECT_TRUE(!absl::StrContains(kernel, writer) || has_wide("st.global")) << kernel;
    }
  }
}

}  // namespace
}  // namespace zerod::kernels::cuda
