// The zerod daemon.
#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <future>
#include <thread>

#include "absl/time/clock.h"
#include "common/rpc/stream.h"
#include "common/text.h"
#include "common/version.h"
#include "server/daemon.h"
#include "server/flags.h"
#include "server/log.h"
#include "server/monitoring/http_server.h"
#include "server/monitoring/service_manager.h"
#include "server/transport/rpc_server.h"

namespace zerod::server {
namespace {

constexpr absl::Duration kLeastTimeToExit = absl::Seconds(5);

// Create this before any thread, so that all threads inherit the blocked signals.
class Signals {
 public:
  Signals() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGINT);
    sigaddset(&signals_, SIGTERM);
    sigaddset(&signals_, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  }

  // Returns whether a new SIGINT or SIGTERM comes. It waits for any signal, but at most `timeout`.
  bool TakeStop(absl::Duration timeout) {
    const timespec limit = absl::ToTimespec(timeout);
    const int number = sigtimedwait(&signals_, nullptr, &limit);
    reloads_ |= number == SIGHUP;
    return number > 0 && number != SIGHUP;
  }
  // This is like TakeStop, but stays true once it has been.
  bool AwaitStop(absl::Duration timeout) { return stops_ = stops_ || TakeStop(timeout); }
  bool TakeReload() { return std::exchange(reloads_, false); }

 private:
  sigset_t signals_{};
  bool stops_ = false;
  bool reloads_ = false;
};

// `daemon` is null while it starts, which may take long and is no reason to restart it.
HttpServer::Page Answer(const Daemon* daemon, const std::string& path) {
  if (path == "/healthz") {
    if (daemon != nullptr) daemon->CheckAlive();
    return {200, "alive\n"};
  }
  if (path != "/readyz" && path != "/metrics") return {404, "try /metrics, /healthz or /readyz\n"};
  if (daemon == nullptr) return {503, "starting\n"};
  if (path == "/metrics") return {200, daemon->Metrics()};
  if (daemon->IsReady()) return {200, "ready\n"};
  return {503, "stopping, or without its coordinator\n"};
}

void TuneProcess() {
  std::signal(SIGPIPE, SIG_IGN);
  TuneAllocator();
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

// The parent of a private daemon releases it by writing to its standard input, or by dying. The
// pipe alone would not show the death, since the parent's forked children hold it open.
bool IsReleasedByParent(pid_t parent) {
  pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
  return getppid() != parent || poll(&input, 1, 0) > 0;
}

int CannotStart(const Flags& flags, const absl::Status& status) {
  if (absl::IsCancelled(status)) return 0;
  const std::string text(status.message());
  if (flags.log_format == "json" && flags.log_level != "off") {
    WriteLog(LogLevel::kError, text);
  } else {
    std::fprintf(stderr, "zerod: %s\n", Printable(text).c_str());
  }
  return 1;
}

void ServeUntilStopped(Daemon& daemon, Signals& signals, ServiceManager& manager) {
  while (!signals.AwaitStop(std::min(manager.ping_period(), absl::Hours(1)))) {
    if (signals.TakeReload()) daemon.Reload();
    daemon.CheckAlive();
    manager.Ping();
  }
}

// Saves the daemon's shards, and ends the process if that makes no progress for `timeout`. The time
// is counted in ticks, so a pause of the whole process does not count. Supervisors and people
// repeat their signals, so a second signal does not abort the save.
absl::Status SaveUnlessStuck(Daemon& daemon, absl::Duration timeout, Signals& signals,
                             ServiceManager& manager) {
  constexpr absl::Duration kTick = absl::Milliseconds(100);
  manager.Stopping(timeout);
  std::future<absl::Status> saved = std::async(std::launch::async, [&] { return daemon.Save(); });
  uint64_t progress = daemon.SaveProgress();
  absl::Duration stuck_for;
  while (saved.wait_for(absl::ToChronoMilliseconds(kTick)) != std::future_status::ready) {
    if (signals.TakeStop(absl::ZeroDuration())) {
      Log(LogLevel::kWarning, "it is still saving its jobs; SIGKILL would end that, and lose them");
    }
    if (const uint64_t now = daemon.SaveProgress(); std::exchange(progress, now) != now) {
      stuck_for = absl::ZeroDuration();
      manager.NoteProgress();
    } else if ((stuck_for += kTick) > timeout) {
      Log(LogLevel::kError, "not all shards were saved: the save got no further for ",
          absl::FormatDuration(timeout), ", which is the --shutdown-timeout");
      _exit(1);
    }
  }
  return saved.get();
}

// Freeing the daemon waits for its threads, one of which may hang in a write of a record.
void ExitAtTheLatestAfter(absl::Duration time, int status) {
  std::thread([=] {
    absl::SleepFor(time);
    _exit(status);
  }).detach();
}

int Run(Flags flags) {
  const bool is_private = flags.daemon.is_private;
  Signals signals;
  const pid_t parent = getppid();
  TuneProcess();
  StartLog(flags.log_level, flags.log_format == "json");
  rpc::SilenceGrpcLog();
  // A private daemon must not notify systemd, since the unit is its trainer's.
  ServiceManager manager = is_private ? ServiceManager() : ServiceManager::FromEnvironment();

  absl::StatusOr<std::unique_ptr<Daemon>> daemon;
  std::atomic<const Daemon*> serving = nullptr;
  absl::StatusOr<std::unique_ptr<HttpServer>> http;  // destroyed before the daemon
  if (flags.metrics) {
    http = HttpServer::Start(*flags.metrics,
                             [&](const std::string& path) { return Answer(serving, path); });
    if (!http.ok()) return CannotStart(flags, Annotate(http.status(), "--metrics-listen"));
    flags.daemon.metrics_address = (*http)->address().ToString();
  }
  daemon = Daemon::Start(flags.daemon, [&] {
    manager.NoteProgress();
    return signals.AwaitStop(absl::ZeroDuration()) ? absl::CancelledError("stopped")
                                                   : absl::OkStatus();
  });
  if (!daemon.ok()) return CannotStart(flags, daemon.status());
  serving = daemon->get();
  const std::string role = !flags.daemon.etcd.empty()
                               ? "with etcd at " + flags.daemon.etcd[0].ToString()
                           : flags.daemon.join.empty() ? "coordinator"
                                                       : "joined " + flags.daemon.join;
  Log(LogLevel::kInfo, "version ", Version(), ", ", role, ", ",
      FormatBytes(flags.daemon.memory_bytes), ", ", (*daemon)->threads(), " threads");
  const std::string ready = "ready at " + (*daemon)->address().ToString();
  std::printf("zerod %s\n", ready.c_str());
  std::fflush(stdout);
  manager.Ready(ready + ", " + role);

  if (is_private) {
    // Slurm and systemd signal every process of a job, and its trainers may yet want to save.
    while (!(signals.AwaitStop(absl::ZeroDuration()) || IsReleasedByParent(parent)) ||
           (*daemon)->IsNeeded()) {
      absl::SleepFor(absl::Milliseconds(50));
    }
  } else {
    ServeUntilStopped(**daemon, signals, manager);
  }
  Log(LogLevel::kInfo, "stopping");
  const absl::Status saved =
      SaveUnlessStuck(**daemon, flags.daemon.shutdown_timeout, signals, manager);
  if (!saved.ok()) Log(LogLevel::kError, "not all shards were saved: ", saved.message());
  const int status = saved.ok() ? 0 : 1;
  ExitAtTheLatestAfter(std::max(flags.daemon.shutdown_timeout, kLeastTimeToExit), status);
  return status;
}

}  // namespace
}  // namespace zerod::server

int main(int argc, char** argv) {
  const auto flags = zerod::server::ParseFlags(argc, argv);
  if (const int* status = std::get_if<int>(&flags)) return *status;
  return zerod::server::Run(std::get<zerod::server::Flags>(flags));
}
