#include "server/coordinator/job/departures.h"

#include <algorithm>
#include <utility>

namespace zerod::server {

void Departures::Add(Departure departure) {
  if (!Has(departure.daemon)) waiting_.push_back(std::move(departure));
}

void Departures::Forget(PeerId daemon) {
  std::erase_if(waiting_, [daemon](const Departure& each) { return each.daemon == daemon; });
}

void Departures::Tick(absl::Duration elapsed) {
  for (Departure& departure : waiting_) departure.patience -= elapsed;
}

std::optional<Departure> Departures::TakeDue(bool is_step_held) {
  const auto found = std::ranges::find_if(waiting_, [is_step_held](const Departure& each) {
    return !is_step_held || each.patience <= absl::ZeroDuration();
  });
  if (found == waiting_.end()) return std::nullopt;
  Departure due = std::move(*found);
  waiting_.erase(found);
  has_resigned_ |= due.resigns;
  return due;
}

bool Departures::Has(PeerId daemon) const {
  return std::ranges::count(waiting_, daemon, &Departure::daemon) > 0;
}

}  // namespace zerod::server
