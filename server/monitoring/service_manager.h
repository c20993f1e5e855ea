// Tells systemd how the daemon is, as sd_notify(3) describes. That takes one datagram, so the
// daemon does not link libsystemd, which containers and wheels would then have to carry.
#pragma once

#include <string>

#include "absl/time/time.h"
#include "common/os/descriptor.h"

namespace zerod::server {

// Without a socket, every call does nothing. None blocks.
class ServiceManager {
 public:
  ServiceManager() = default;
  // Reads NOTIFY_SOCKET, WATCHDOG_USEC and WATCHDOG_PID.
  static ServiceManager FromEnvironment();

  // Asks for more time to start or stop, so that no fixed limit cuts a long restore or save short.
  void NoteProgress();
  void Ready(const std::string& status);
  // The period is infinite without a watchdog.
  absl::Duration ping_period() const { return ping_period_; }
  void Ping();
  // `timeout` is how long the daemon itself waits for its save to make progress.
  void Stopping(absl::Duration timeout);

 private:
  void Send(const std::string& text);

  std::string address_;
  Descriptor socket_;
  absl::Duration ping_period_ = absl::InfiniteDuration();
  absl::Duration extension_ = absl::Seconds(30);
  absl::Time extended_;
};

}  // namespace zerod::server
