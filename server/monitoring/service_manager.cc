#include "server/monitoring/service_manager.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "server/log.h"

namespace zerod::server {
namespace {

constexpr absl::Duration kBetweenExtensions = absl::Seconds(1);
// This time is added for the work that follows the save.
constexpr absl::Duration kExitMargin = absl::Seconds(10);

std::string Variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string Extend(absl::Duration time) {
  return absl::StrCat("EXTEND_TIMEOUT_USEC=", absl::ToInt64Microseconds(time));
}

}  // namespace

ServiceManager ServiceManager::FromEnvironment() {
  ServiceManager manager;
  manager.address_ = Variable("NOTIFY_SOCKET");
  if (manager.address_.empty() || manager.address_.size() >= sizeof(sockaddr_un::sun_path))
    return {};
  if (manager.address_.front() == '@') manager.address_.front() = '\0';
  manager.socket_ = Descriptor(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const std::string pid = Variable("WATCHDOG_PID");
  int64_t watchdog_us = 0;
  if (absl::SimpleAtoi(Variable("WATCHDOG_USEC"), &watchdog_us) && watchdog_us > 0 &&
      (pid.empty() || pid == absl::StrCat(getpid()))) {
    manager.ping_period_ = absl::Microseconds(watchdog_us) / 3;
  }
  return manager;
}

void ServiceManager::NoteProgress() {
  if (absl::Now() - extended_ < kBetweenExtensions) return;
  extended_ = absl::Now();
  Send(Extend(extension_));
}

void ServiceManager::Ready(const std::string& status) { Send("READY=1\nSTATUS=" + status); }

void ServiceManager::Ping() {
  if (ping_period_ != absl::InfiniteDuration()) Send("WATCHDOG=1");
}

void ServiceManager::Stopping(absl::Duration timeout) {
  extension_ = timeout + kExitMargin;
  Send("STOPPING=1\nSTATUS=stopping\n" + Extend(extension_));
}

void ServiceManager::Send(const std::string& text) {
  if (!socket_.valid()) return;
  sockaddr_un target{.sun_family = AF_UNIX};
  const socklen_t size =
      offsetof(sockaddr_un, sun_path) + address_.copy(target.sun_path, sizeof(target.sun_path));
  if (sendto(socket_.get(), text.data(), text.size(), MSG_NOSIGNAL,
             reinterpret_cast<const sockaddr*>(&target), size) < 0) {
    Log(LogLevel::kWarning, Errno("cannot write to NOTIFY_SOCKET").message());
  }
}

}  // namespace zerod::server
