// The calls into NCCL, between the emulator's two GPUs.
#include <gtest/gtest.h>
#include <nccl.h>

#include <array>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/gpu/await.h"
#include "common/gpu/nccl.h"

namespace zerod::gpu {
namespace {

class EmulatedNccl : public testing::Test {
 protected:
  EmulatedNccl() {
    const std::string id = nccl_.NewId().value();
    for (const int rank : {0, 1}) {
      Gpu& gpu = *CudaRuntime().Gpus().value()[rank];
      streams_[rank] = gpu.NewStream().value();
      ends_[rank] = nccl_.Connect(gpu, id, rank).value();
    }
    EXPECT_EQ(Settle(), absl::OkStatus());
  }

  absl::Status Settle() {
    return Await([this]() -> absl::StatusOr<bool> {
      bool settled = true;
      for (const auto& end : ends_) {
        const absl::StatusOr<bool> polled = end ? end->Poll() : true;
        if (!polled.ok()) return polled;
        settled &= *polled;
      }
      return settled;
    });
  }

  Nccl& nccl_ = *CudaRuntime().LoadNccl("").value();
  std::array<std::unique_ptr<Stream>, 2> streams_;
  std::array<std::unique_ptr<Communicator>, 2> ends_;
};

TEST_F(EmulatedNccl, HasTheHeadersVersion) {
  EXPECT_EQ(nccl_.Version(), absl::StrCat(NCCL_MAJOR, ".", NCCL_MINOR, ".", NCCL_PATCH));
}

TEST_F(EmulatedNccl, MovesBytesBothWays) {
  for (const int from : {0, 1}) {
    std::vector<int> sent(1'000'003);
    std::iota(sent.begin(), sent.end(), from);
    std::vector<int> received(sent.size());
    EXPECT_TRUE(ends_[from]->Send(std::as_bytes(std::span(sent)), *streams_[from]).ok());
    const std::span<std::byte> target = std::as_writable_bytes(std::span(received));
    EXPECT_TRUE(ends_[1 - from]->Receive(target, *streams_[1 - from]).ok());
    EXPECT_EQ(Settle(), absl::OkStatus());
    EXPECT_TRUE(received == sent);
  }
}

TEST_F(EmulatedNccl, TellsMisuseFromALostPeer) {
  std::array<std::byte, 8> values{};
  EXPECT_TRUE(ends_[0]->Receive(values, *streams_[0]).ok());
  EXPECT_FALSE(ends_[0]->Poll().value());
  EXPECT_TRUE(absl::IsFailedPrecondition(ends_[0]->Receive(values, *streams_[0])));
  ends_[1].reset();
  const absl::Status lost = Settle();
  EXPECT_TRUE(absl::IsUnavailable(lost));
  EXPECT_TRUE(absl::StrContains(lost.message(), "the peer has gone")) << lost;
}

}  // namespace
}  // namespace zerod::gpu
