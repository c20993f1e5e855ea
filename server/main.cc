// The zerod daemon.
#include <malloc.h>
#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "absl/time/clock.h"
#include "common/rpc/stream.h"
#include "common/text.h"
#include "server/daemon.h"
#include "server/flags.h"
#include "server/log.h"

namespace zerod::server {
namespace {

// Must be made before any thread, so that all inherit the blocked signals.
class StopSignals {
 public:
  StopSignals() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGINT);
    sigaddset(&signals_, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  }

  // Whether one has come, by the end of `timeout`.
  bool Await(absl::Duration timeout) {
    const timespec limit = absl::ToTimespec(timeout);
    return received_ = received_ || sigtimedwait(&signals_, nullptr, &limit) > 0;
  }

 private:
  sigset_t signals_{};
  bool received_ = false;
};

void TuneProcess() {
  std::signal(SIGPIPE, SIG_IGN);
  // gRPC allocates and frees its receive buffers frame by frame. Returning them to the kernel each
  // time halves its throughput.
  mallopt(M_MMAP_THRESHOLD, 4 << 20);
  mallopt(M_TRIM_THRESHOLD, 16 << 20);
  // Each arena would keep that much, beyond what --memory counts.
  mallopt(M_ARENA_MAX, 1);
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

// The parent of a private daemon lets go by writing to its standard input, or by dying. The pipe
// alone would not tell, since the parent's forked children hold it open.
bool ParentLetGo(pid_t parent) {
  pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
  return getppid() != parent || poll(&input, 1, 0) > 0;
}

int Run(const Flags& flags) {
  StopSignals stop;
  const pid_t parent = getppid();
  TuneProcess();
  StartLog(flags.log_level);
  rpc::SilenceGrpcLog();

  const auto daemon = Daemon::Start(flags.daemon, [&] {
    return stop.Await(absl::ZeroDuration()) ? absl::CancelledError("stopped") : absl::OkStatus();
  });
  if (absl::IsCancelled(daemon.status())) return 0;
  if (!daemon.ok()) {
    std::fprintf(stderr, "zerod: %s\n", std::string(daemon.status().message()).c_str());
    return 1;
  }
  Log(LogLevel::kInfo, "version " ZEROD_VERSION ", ",
      flags.daemon.join.empty() ? "coordinator" : "joined " + flags.daemon.join, ", ",
      FormatBytes(flags.daemon.memory_bytes), ", ", flags.daemon.threads, " threads");
  std::printf("zerod ready at %s\n", (*daemon)->address().ToString().c_str());
  std::fflush(stdout);

  if (flags.daemon.is_private) {
    // Slurm and systemd signal every process of a job, and its trainers may yet want to save.
    while (!(stop.Await(absl::ZeroDuration()) || ParentLetGo(parent)) || (*daemon)->IsNeeded()) {
      absl::SleepFor(absl::Milliseconds(50));
    }
  } else {
    while (!stop.Await(absl::Hours(1))) {
    }
  }
  Log(LogLevel::kInfo, "stopping");
  const absl::Status saved = (*daemon)->Save();
  if (saved.ok()) return 0;
  Log(LogLevel::kError, "not all shards were saved: ", saved.message());
  return 1;
}

}  // namespace
}  // namespace zerod::server

int main(int argc, char** argv) {
  const auto flags = zerod::server::ParseFlags(argc, argv);
  if (const int* status = std::get_if<int>(&flags)) return *status;
  return zerod::server::Run(std::get<zerod::server::Flags>(flags));
}
