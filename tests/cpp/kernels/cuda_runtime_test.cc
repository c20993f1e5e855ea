// The real runtime behind the seam, with a GPU and without.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include "absl/strings/match.h"
#include "common/gpu/nccl_library.h"
#include "tests/cpp/kernels/gpu_arena.h"

namespace zerod::kernels::cuda {
namespace {

using CudaSeam = GpuTest;

testing::AssertionResult Says(const absl::Status& status, absl::StatusCode code,
                              const std::string& words) {
  if (status.code() == code && absl::StrContains(status.message(), words)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << status;
}

testing::AssertionResult Refuses(const absl::Status& status, const std::string& words) {
  return Says(status, absl::StatusCode::kFailedPrecondition, words);
}

std::string IfBuilt(const std::string& words) {
  return ZEROD_HAS_CUDA ? words : "built without CUDA";
}

TEST(CudaRuntime, SaysThatThereIsNoDriver) {
  if (ZEROD_HAS_CUDA && dlopen("libcuda.so.1", RTLD_LAZY) != nullptr) {
    GTEST_SKIP() << "this machine has a driver";
  }
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_TRUE(Refuses(gpu::CudaRuntime().Gpus().status(), IfBuilt("no NVIDIA driver")));
  }
}

TEST(NcclLibrary, NamesAPathThatCannotBeLoaded) {
  const std::string path = testing::TempDir() + "absent/libnccl.so.2";
  EXPECT_TRUE(Refuses(gpu::CudaRuntime().LoadNccl(path).status(), IfBuilt(path)));
}

TEST(NcclLibrary, RefusesAnotherLibrary) {
  EXPECT_TRUE(Refuses(gpu::LoadNcclLibrary("libm.so.6", nullptr).status(), "ncclGetVersion"));
}

TEST(NcclLibrary, RefusesToBlock) {
  setenv("NCCL_COMM_BLOCKING", "1", /*replace=*/1);
  EXPECT_TRUE(Refuses(gpu::LoadNcclLibrary("", nullptr).status(), "NCCL_COMM_BLOCKING=1"));
  unsetenv("NCCL_COMM_BLOCKING");
}

TEST_F(CudaSeam, IdentifiesTheGpu) {
  EXPECT_TRUE(gpu_->identity().uuid.starts_with("GPU-"));
  EXPECT_EQ(gpu_->identity().uuid.size(), 40);
  EXPECT_GT(gpu_->identity().total_bytes, 0);
}

// compute-sanitizer counts the failed call as an error, unless given --report-api-errors no.
TEST_F(CudaSeam, StaysUsableWhenOutOfMemory) {
  const absl::Status status = gpu_->Allocate(2 * gpu_->identity().total_bytes).status();
  EXPECT_TRUE(Says(status, absl::StatusCode::kResourceExhausted, gpu_->Name()));
  EXPECT_TRUE(Says(status, absl::StatusCode::kResourceExhausted, "are free"));
  const gpu::Memory memory = gpu_->Allocate(64).value();
  const CopyTask task{memory.get(), memory.get() + 32, 32};
  EXPECT_TRUE(Ok(stream_->Zero(memory.get(), 64)));
  EXPECT_TRUE(Ok(stream_->Launch({&task, 1})));
  EXPECT_TRUE(Ok(Finish(*stream_)));
}

TEST_F(CudaSeam, CopiesPinnedMemoryOnBorrowedStreams) {
  constexpr size_t kBytes = 1 << 20;
  const gpu::Memory memory = gpu_->Allocate(kBytes).value();
  for (void* native : {stream_->native(), static_cast<void*>(nullptr)}) {
    std::vector<std::byte> host(kBytes, std::byte{1});
    const gpu::Memory pinned = gpu_->Pin(host).value();
    const std::unique_ptr<gpu::Stream> stream = gpu_->Borrow(native);
    EXPECT_TRUE(Ok(stream->Copy(memory.get(), host.data(), kBytes)));
    EXPECT_TRUE(Ok(stream->Zero(memory.get() + 1, 100)));
    EXPECT_TRUE(Ok(stream->Copy(host.data(), memory.get(), kBytes)));
    EXPECT_TRUE(Ok(Finish(*stream)));
    EXPECT_EQ(std::count(host.begin(), host.end(), std::byte{0}), 100);
  }
  EXPECT_TRUE(Ok(Finish(*stream_)));
}

TEST_F(CudaSeam, ExportsAHandleAndRefusesAShortOne) {
  const gpu::Memory memory = gpu_->Allocate(size_t{2} << 20).value();
  const absl::StatusOr<std::string> handle = gpu_->Export(memory.get());
  ASSERT_TRUE(Ok(handle.status()));
  EXPECT_TRUE(absl::IsInvalidArgument(gpu_->Import(handle->substr(1)).status()));
}

TEST_F(CudaSeam, LeavesAThreadWithoutAContext) {
  const auto get_context = reinterpret_cast<int (*)(void**)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuCtxGetCurrent"));
  ASSERT_NE(get_context, nullptr);
  std::thread([&] {
    EXPECT_TRUE(Ok(gpu_->Allocate(1).status()));
    EXPECT_TRUE(Ok(Finish(*stream_)));
    void* context = this;
    EXPECT_EQ(get_context(&context), 0);
    EXPECT_EQ(context, nullptr);
  }).join();
}

}  // namespace
}  // namespace zerod::kernels::cuda
