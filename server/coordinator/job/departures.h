// The daemons that have asked to stop, while a job finishes the step that its trainers hold.
#pragma once

#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/coordinator/outbox.h"

namespace zerod::server {

struct Departure {
  PeerId daemon = 0;
  absl::Status why;
  // How much longer the daemon can wait for the step.
  absl::Duration patience;
  // The daemon whose return the job must then wait for, unless other copies take over. 0 stands
  // for a coordinator that nobody replaces.
  std::optional<PeerId> awaited;
  // The daemon is the elected coordinator, so trainers should wait for the next one.
  bool resigns = false;
};

class Departures {
 public:
  void Add(Departure departure);
  void Forget(PeerId daemon);
  void Tick(absl::Duration elapsed);
  // Removes and returns a departure that need not wait, or cannot wait any longer.
  std::optional<Departure> TakeDue(bool is_step_held);

  bool empty() const { return waiting_.empty(); }
  bool Has(PeerId daemon) const;
  bool has_resigned() const { return has_resigned_; }

 private:
  std::vector<Departure> waiting_;
  bool has_resigned_ = false;
};

}  // namespace zerod::server
