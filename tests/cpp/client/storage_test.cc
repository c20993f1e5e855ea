// A trainer's calls to storage that hangs.
#include "client/storage.h"

#include <vector>

#include "absl/synchronization/notification.h"
#include "common/checkpoint/hung_threads.h"
#include "tests/cpp/checks.h"

namespace zerod::test {
namespace {

TEST(StorageTest, WorkThatIsAbandonedTogetherCountsOnceUntilItEnds) {
  const std::string directory = "/abandoned/run";
  const auto mended = std::make_shared<absl::Notification>();
  const auto hang = [mended] {
    mended->WaitForNotificationWithTimeout(absl::Minutes(1));
    return absl::OkStatus();
  };
  client::Storage storage(directory, absl::Minutes(1), [] { return absl::OkStatus(); });
  for (int load = 0; load < checkpoint::HungThreads::kMostInOnePlace; ++load) {
    storage.Abandon(std::vector{Must(storage.Start(hang)), Must(storage.Start(hang))});
  }
  EXPECT_FAILS(client::AdmitToStorage(directory), kDeadlineExceeded, "4 earlier saves or loads");
  mended->Notify();
  EXPECT_OK(client::AdmitToStorage(directory));
}

}  // namespace
}  // namespace zerod::test
