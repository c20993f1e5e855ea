// What the tests of the doubles share.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tests/cpp/checks.h"
#include "tests/cpp/gpu/fake_machine.h"

namespace zerod::test {

// Time does not pass in the doubles, so what this many polls do not bring never comes.
template <typename Poll>
absl::StatusOr<bool> Comes(const Poll& poll) {
  for (int polls = 0; polls < 100; ++polls) {
    absl::StatusOr<bool> done = poll();
    if (!done.ok() || *done) return done;
  }
  return false;
}

inline bool Drains(gpu::Stream& stream) { return Must(Comes(Must(stream.Record()))); }

template <typename T>
std::byte* BytesOf(std::vector<T>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

// A new process, with a stream and some memory on one of its GPUs.
struct GpuUser {
  static constexpr size_t kBytes = size_t{4} << 20;

  explicit GpuUser(FakeMachine& machine, const FakeProcessOptions& options = {})
      : process(machine.NewProcess(options)), gpu(*Must(process.Gpus())[0]) {}

  template <typename T = std::byte>
  T* At(size_t offset_bytes = 0) const {
    return reinterpret_cast<T*>(memory.get() + offset_bytes);
  }

  template <typename T>
  void Write(void* to, std::vector<T> values) const {
    Must(stream->Copy(static_cast<std::byte*>(to), BytesOf(values), values.size() * sizeof(T)));
    EXPECT_TRUE(Drains(*stream));
  }

  template <typename T>
  std::vector<T> Read(const void* from, size_t count) const {
    std::vector<T> values(count);
    Must(stream->Copy(BytesOf(values), static_cast<const std::byte*>(from), count * sizeof(T)));
    EXPECT_TRUE(Drains(*stream));
    return values;
  }

  void Put(void* to, int value) const { Write<int>(to, {value}); }
  int Get(const void* from) const { return Read<int>(from, 1)[0]; }

  FakeProcess& process;
  gpu::Gpu& gpu;
  std::unique_ptr<gpu::Stream> stream = Must(gpu.NewStream());
  gpu::Memory memory = Must(gpu.Allocate(kBytes));
};

// Fails on any violation that the test has not claimed.
class DoublesFixture : public testing::Test {
 protected:
  static constexpr uint64_t kGpuBytes = uint64_t{16} << 30;
  static constexpr int kGarbage = -1;

  void TearDown() override { EXPECT_EQ(Unclaimed(), std::vector<std::string>()); }

  // Claims the one violation since the last claim.
  testing::AssertionResult Violated(const std::string& part) {
    const std::vector<std::string> found = Unclaimed();
    claimed_ += found.size();
    if (found.size() == 1) return Mentions(found[0], part);
    return testing::AssertionFailure() << "violations: " << testing::PrintToString(found);
  }

  template <typename Result>
  testing::AssertionResult Refused(const Result& result, const std::string& part) {
    const testing::AssertionResult violated = Violated(part);
    return violated ? Is(result, absl::StatusCode::kInternal, part) : violated;
  }

  FakeMachine machine_{3, kGpuBytes};

 private:
  std::vector<std::string> Unclaimed() const {
    const std::vector<std::string> all = machine_.violations();
    return {all.begin() + static_cast<ptrdiff_t>(claimed_), all.end()};
  }

  size_t claimed_ = 0;
};

}  // namespace zerod::test
