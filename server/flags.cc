#include "server/flags.h"

#include <CLI/CLI.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "common/footprint.h"
#include "common/os/host.h"
#include "common/text.h"

namespace zerod::server {
namespace {

template <typename T>
T OrThrow(const std::string& flag, absl::StatusOr<T> value) {
  if (!value.ok()) throw CLI::ValidationError(flag, std::string(value.status().message()));
  return *std::move(value);
}

// `take` gets the flag's text, and throws CLI::ValidationError if it will not do.
CLI::Option* AddFlag(CLI::App& app, const std::string& flag, const std::string& type,
                     const std::string& help, const std::function<void(const std::string&)>& take) {
  return app.add_option_function<std::string>(flag, take, help)->type_name(type);
}

void AddDuration(CLI::App& app, const std::string& flag, absl::Duration& value,
                 absl::Duration least, const std::string& help) {
  AddFlag(app, flag, "TIME", help + " [" + absl::FormatDuration(value) + "]",
          [flag, &value, least](const std::string& text) {
            if (absl::ParseDuration(text, &value) && value >= least) return;
            throw CLI::ValidationError(flag, "'" + text + "' is not a time of at least " +
                                                 absl::FormatDuration(least) + ", like 30s or 2m");
          });
}

}  // namespace

std::variant<Flags, int> ParseFlags(int argc, char** argv) {
  Flags flags;
  DaemonOptions& options = flags.daemon;
  options.listen = *Address::Parse(kDefaultAddress);
  options.threads = UsableCpus();

  CLI::App app("Holds shards of training state, and updates them for PyTorch trainers.", "zerod");
  app.set_version_flag("--version", "zerod " ZEROD_VERSION);
  AddFlag(
      app, "--listen", "ADDRESS",
      std::string("HOST:PORT or unix:PATH; port 0 picks a free one [") + kDefaultAddress + "]",
      [&](const std::string& text) { options.listen = OrThrow("--listen", Address::Parse(text)); });
  AddFlag(app, "--advertise", "ADDRESS", "Where trainers reach this daemon [from --listen]",
          [&](const std::string& text) {
            options.advertise = OrThrow("--advertise", Address::Parse(text));
          });
  AddFlag(app, "--join", "ADDRESS,...",
          "Daemons of the cluster to join; without it, this is the coordinator",
          [&](const std::string& text) {
            for (absl::string_view part : absl::StrSplit(text, ',')) {
              OrThrow("--join", Address::Parse(std::string(absl::StripAsciiWhitespace(part))));
            }
            options.join = text;
          });
  AddDuration(app, "--join-timeout", options.join_timeout, absl::ZeroDuration(),
              "How long to try at start-up");
  CLI::Option* const state_dir =
      app.add_option("--state-dir", options.state_dir,
                     "Where it saves its shards as it stops, so that a restart loses no step")
          ->type_name("DIR");
  AddDuration(app, "--shutdown-timeout", options.shutdown_timeout, absl::Milliseconds(1),
              "How long that may take");
  app.get_option("--shutdown-timeout")->needs(state_dir);
  AddFlag(app, "--memory", "SIZE",
          "The budget for state, staging and snapshots, like 64GiB [80% of the limit]",
          [&](const std::string& text) {
            options.memory_bytes = OrThrow("--memory", ParseBytes(text));
          });
  app.add_option("--nvme-dir", options.nvme_dirs,
                 "Directories for the nvme tier, one on each disk; state is striped over them")
      ->type_name("DIR");
  CLI::Option* const gpu =
      app.add_option("--gpu", options.gpus.devices,
                     "GPUs for the gpu tier and the nccl transport: ordinals or UUIDs [none]")
          ->delimiter(',')
          ->type_name("GPU,...");
  AddFlag(app, "--gpu-memory", "SIZE,...",
          "The budget on each GPU: one size for all, or one for each [half of its memory]",
          [&](const std::string& text) {
            for (absl::string_view size : absl::StrSplit(text, ',')) {
              options.gpus.budget_bytes.push_back(
                  OrThrow("--gpu-memory", ParseBytes(std::string(size))));
            }
          })
      ->needs(gpu);
  app.add_option("--nccl-library", options.gpus.nccl_library,
                 "libnccl.so.2, of the trainers' version [that of the PyTorch beside this program]")
      ->type_name("PATH")
      ->needs(gpu);
  app.add_option("--checkpoint-root", options.checkpoint_roots,
                 "Directories under which this daemon may write checkpoints")
      ->type_name("DIR");
  app.add_option("--threads", options.threads, "Threads for the update [one for each CPU]")
      ->check(CLI::Range(1, 4096));
  app.add_option("--socket-dir", options.socket_dir,
                 "Put the shm socket here, for trainers in other containers [no file]")
      ->check(CLI::ExistingDirectory);
  AddDuration(app, "--lease", options.lease, absl::Seconds(kMinLeaseS),
              "How long the coordinator bears a silent peer");
  app.add_flag("--insecure", options.insecure, "Allow listening beyond loopback, in plain text");
  app.add_option("--log-level", flags.log_level, "[info]")
      ->check(CLI::IsMember({"info", "warn", "error", "off"}));
  // For zerod.initialize alone.
  app.add_flag("--private", options.is_private)->group("");

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (options.memory_bytes == 0) {
    options.memory_bytes = DefaultBudgetBytes(options.is_private && !options.nvme_dirs.empty());
  }
  return flags;
}

}  // namespace zerod::server
