// Reservations of a daemon's memory.
#include "server/tiers/memory_budget.h"

#include <future>

#include "tests/cpp/checks.h"

namespace zerod::test {
namespace {

using server::MemoryBudget;

TEST(MemoryBudgetTest, RefusesWithTheNumbersOrWaitsForARelease) {
  MemoryBudget budget(1000);
  MemoryBudget::Reservation held = Must(budget.Reserve(600, absl::ZeroDuration()));
  EXPECT_OK(budget.Reserve(400, absl::ZeroDuration()));
  EXPECT_FAILS(budget.Reserve(401, absl::ZeroDuration()), kResourceExhausted,
               "401 B more, but 600 B of its --memory of 1000 B");
  EXPECT_FAILS(budget.Reserve(~uint64_t{0}, absl::ZeroDuration()), kResourceExhausted);
  auto all = std::async(std::launch::async, [&] { return budget.Reserve(1000, absl::Minutes(1)); });
  held.reset();
  EXPECT_OK(all.get());
}

}  // namespace
}  // namespace zerod::test
