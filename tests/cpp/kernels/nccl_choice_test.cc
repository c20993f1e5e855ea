// Which copy of NCCL is loaded. PyTorch's, beside this program, is 2.99.1, and another is 2.99.2.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>

#include "common/gpu/nccl_library.h"

namespace zerod::gpu {
namespace {

// A library stays loaded, so each test has a child process.
void TellVersionAndExit(const std::string& path, const char* loaded_before = nullptr) {
  if (loaded_before != nullptr) dlopen(loaded_before, RTLD_NOW);
  std::cerr << LoadNcclLibrary(path, nullptr).value()->Version();
  std::_Exit(0);
}

TEST(NcclChoiceDeathTest, PyTorchsComesBeforeTheSystems) {
  EXPECT_EXIT(TellVersionAndExit(""), testing::ExitedWithCode(0), "^2\\.99\\.1$");
}

TEST(NcclChoiceDeathTest, OneThatTheProcessHasLoadedComesBeforeThat) {
  EXPECT_EXIT(TellVersionAndExit("", ZEROD_OTHER_NCCL), testing::ExitedWithCode(0), "^2\\.99\\.2$");
}

TEST(NcclChoiceDeathTest, AndSoDoesOneThatIsNamed) {
  EXPECT_EXIT(TellVersionAndExit(ZEROD_OTHER_NCCL), testing::ExitedWithCode(0), "^2\\.99\\.2$");
}

}  // namespace
}  // namespace zerod::gpu
