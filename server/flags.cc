#include "server/flags.h"

#include <sys/resource.h>

#include <CLI/CLI.hpp>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/footprint.h"
#include "common/os/host.h"
#include "common/os/numa.h"
#include "common/text.h"
#include "common/version.h"
#include "server/state/default_directory.h"

namespace zerod::server {
namespace {

template <typename T>
T OrThrow(const std::string& flag, absl::StatusOr<T> value) {
  if (!value.ok()) throw CLI::ValidationError(flag, std::string(value.status().message()));
  return *std::move(value);
}

// `take` gets the flag's text, and throws CLI::ValidationError if that is invalid.
CLI::Option* AddFlag(CLI::App& app, const std::string& flag, const std::string& type,
                     const std::string& help, const std::function<void(const std::string&)>& take) {
  return app.add_option_function<std::string>(flag, take, help)->type_name(type);
}

// Sets `value` to what `parse` makes of the flag's text.
template <typename T, typename Parse>
void AddParsed(CLI::App& app, const std::string& flag, T& value, Parse parse,
               const std::string& type, const std::string& help) {
  AddFlag(app, flag, type, help,
          [=, &value](const std::string& text) { value = OrThrow(flag, parse(text)); });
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

// An unset variable in a unit or a manifest must not turn a guard off.
std::string IsGiven(const std::string& text) { return text.empty() ? "it is empty" : ""; }

void AddSecurityFlags(CLI::App& app, DaemonOptions& options) {
  app.option_defaults()->group("Security");
  CredentialFiles& files = options.credentials;
  const auto add = [&](const char* flag, std::string& value, const char* type, const char* help) {
    return app.add_option(flag, value, help)->type_name(type)->check(IsGiven);
  };
  add("--token-file", files.token_file, "FILE",
      "Lines of TOKEN [NAME [admin]]; the first is an admin's, and this daemon's own "
      "[serve only this user and root]");
  CLI::Option* const cert =
      add("--tls-cert", files.tls_cert, "FILE", "Use TLS over TCP, with this chain in PEM");
  cert->needs(add("--tls-key", files.tls_key, "FILE", "Its key")->needs(cert));
  add("--tls-ca", files.tls_ca, "FILE",
      "Trust only peers with a certificate of this CA, clients too")
      ->needs(cert);
  add("--tls-name", files.tls_name, "NAME", "In other daemons' certificates [each one's host]")
      ->needs(cert);
  app.add_flag(
      "--insecure", options.insecure,
      "Beyond loopback, do without tokens or TLS, for etcd too; without tokens, trust anyone");
}

// Sets `wants_tls` by the URLs' scheme, if they have one.
void AddEtcdFlags(CLI::App& app, DaemonOptions& options, std::optional<bool>& wants_tls) {
  const auto take = [&](const std::string& text) {
    for (absl::string_view url : absl::StrSplit(text, ',')) {
      url = absl::StripSuffix(absl::StripAsciiWhitespace(url), "/");
      const bool is_https = absl::ConsumePrefix(&url, "https://");
      if (is_https || absl::ConsumePrefix(&url, "http://")) {
        if (wants_tls == !is_https) throw CLI::ValidationError("--etcd", "it mixes http and https");
        wants_tls = is_https;
      }
      options.etcd.push_back(OrThrow("--etcd", Address::Parse(std::string(url))));
    }
  };
  app.option_defaults()->group("etcd");
  CLI::Option* const etcd = AddFlag(app, "--etcd", "URL,...",
                                    "Its members; the daemons then elect their coordinator", take)
                                ->excludes("--join");
  const auto add = [&](const char* flag, std::string& value, const char* type, const char* help) {
    return app.add_option(flag, value, help)->type_name(type)->check(IsGiven)->needs(etcd);
  };
  add("--etcd-prefix", options.etcd_prefix, "KEY", "Of this cluster's keys [/zerod]");
  CredentialFiles& files = options.etcd_credentials;
  CLI::Option* const ca = add("--etcd-ca", files.tls_ca, "FILE", "Use TLS, and trust this CA");
  CLI::Option* const cert =
      add("--etcd-cert", files.tls_cert, "FILE", "For an etcd that asks for clients' certificates");
  cert->needs(ca)->needs(add("--etcd-key", files.tls_key, "FILE", "Its key")->needs(cert));
}

void AddMonitoringFlags(CLI::App& app, Flags& flags) {
  app.option_defaults()->group("Monitoring");
  AddParsed(app, "--metrics-listen", flags.metrics, Address::Parse, "HOST:PORT",
            "Serve /metrics, /healthz and /readyz, in plain HTTP [none]");
  app.add_option("--log-level", flags.log_level, "The least that is logged [info]")
      ->check(CLI::IsMember({"info", "warn", "error", "off"}));
  app.add_option("--log-format", flags.log_format, "Of the lines on standard error [text]")
      ->check(CLI::IsMember({"text", "json"}));
}

// Whether --join is the address at which this daemon will be reached.
bool JoinsItself(const DaemonOptions& options) {
  const absl::StatusOr<std::vector<Address>> join = Address::ParseList(options.join);
  if (!join.ok() || join->size() != 1) return false;
  Address own = options.advertise.value_or(options.listen);
  if (own.ToString() == join->front().ToString()) return true;
  const bool is_wildcard =
      own.kind == Address::Kind::kTcp && (own.name == "0.0.0.0" || own.name == "::");
  if (options.advertise || !is_wildcard) return false;
  own.name = HostName();
  return own.ToString() == join->front().ToString();
}

size_t DefaultMaxConnections() {
  rlimit files{};
  return getrlimit(RLIMIT_NOFILE, &files) == 0
             ? std::min<size_t>(kDefaultMaxConnections, files.rlim_max / 2)
             : kDefaultMaxConnections;
}

}  // namespace

std::variant<Flags, int> ParseFlags(int argc, char** argv) {
  Flags flags;
  DaemonOptions& options = flags.daemon;
  options.listen = *Address::Parse(kDefaultAddress);
  options.max_connections = DefaultMaxConnections();

  CLI::App app("Holds shards of training state, and updates them for PyTorch trainers.", "zerod");
  app.set_version_flag("--version", DescribeRelease("zerod"));
  app.footer(
      "SIGTERM and SIGINT stop it, once it has saved; only SIGKILL cuts that short.\n"
      "SIGHUP reloads its tokens and certificates.\n"
      "Exit status: 0 after a clean stop, 1 on failure, 2 for a wrong command line.");
  AddParsed(
      app, "--listen", options.listen, Address::Parse, "ADDRESS",
      std::string("HOST:PORT or unix:PATH; port 0 picks a free one [") + kDefaultAddress + "]");
  AddParsed(app, "--advertise", options.advertise, Address::Parse, "ADDRESS",
            "Where trainers reach this daemon [from --listen]");
  AddFlag(app, "--join", "ADDRESS,...",
          "Daemons of the cluster; without it, or if it is --advertise, this is the coordinator",
          [&](const std::string& text) {
            OrThrow("--join", Address::ParseList(text));
            options.join = text;
          });
  AddDuration(app, "--join-timeout", options.join_timeout, absl::ZeroDuration(),
              "How long to try at start-up");
  CLI::Option* const state_dir =
      app.add_option("--state-dir", options.state_dir,
                     "Where it saves its shards as it stops, so that a restart loses no step "
                     "[~/.local/state/zerod/HOST/ADDRESS; none with port 0]")
          ->type_name("DIR");
  bool wants_no_state = false;
  app.add_flag("--no-state-dir", wants_no_state, "Save nothing, so that a stop ends its jobs")
      ->excludes(state_dir);
  AddDuration(app, "--shutdown-timeout", options.shutdown_timeout, absl::Milliseconds(1),
              "How long that save may go without getting further; an open step gets half");
  AddParsed(app, "--memory", options.memory_bytes, ParseBytes, "SIZE",
            "The budget for state, staging and snapshots, like 64GiB [80% of the limit]");
  app.add_option("--nvme-dir", options.nvme_dirs,
                 "Directories for the nvme tier, one on each disk; state is striped over them")
      ->type_name("DIR");
  CLI::Option* const gpu =
      app.add_option("--gpu", options.gpus.devices,
                     "GPUs for the gpu tier and the nccl transport: ordinals or UUIDs [none]")
          ->delimiter(',')
          ->type_name("GPU,...");
  AddFlag(app, "--gpu-memory", "SIZE,...",
          "The budget on each GPU: one size for all, or one for each [what trainers leave]",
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
  AddFlag(app, "--near-gpu", "BUS_ID,...",
          "Stay on these GPUs' NUMA nodes, and leave their trainers some CPUs [those of --gpu]",
          [&](const std::string& text) {
            for (absl::string_view each : absl::StrSplit(text, ',')) {
              std::string address = absl::AsciiStrToLower(each);
              // nvidia-smi gives the domain eight digits.
              while (address.starts_with('0') && IsPciAddress(address.substr(1)))
                address.erase(0, 1);
              if (!IsPciAddress(address)) {
                throw CLI::ValidationError(
                    "--near-gpu",
                    absl::StrCat("'", each, "' is not a PCI address like 0000:3b:00.0"));
              }
              options.near_gpus.push_back(address);
            }
          });
  app.add_option("--threads", options.threads,
                 "Threads for the update [one for each CPU, less two for each GPU]")
      ->check(CLI::Range(1, 4096));
  app.add_option("--socket-dir", options.socket_dir,
                 "Put the shm socket here, for trainers in other containers [no file]")
      ->check(CLI::ExistingDirectory);
  AddDuration(app, "--lease", options.lease, absl::Seconds(kMinLeaseS),
              "How long the coordinator bears a silent peer, and etcd a silent coordinator");
  app.add_option("--max-jobs", options.max_jobs,
                 absl::StrCat("The coordinator's limit [", kDefaultMaxJobs, "]"))
      ->type_name("N")
      ->check(CLI::Range(1, 1 << 20).description(""));
  app.add_option("--max-connections", options.max_connections,
                 absl::StrCat("To --listen [", kDefaultMaxConnections,
                              ", or half the limit on open files]"))
      ->type_name("N")
      ->check(CLI::Range(4, 1 << 24).description(""));
  std::optional<bool> wants_etcd_tls;
  AddEtcdFlags(app, options, wants_etcd_tls);
  AddSecurityFlags(app, options);
  AddMonitoringFlags(app, flags);
  // Only zerod.initialize passes this flag.
  app.add_flag("--private", options.is_private)->group("");

  try {
    app.parse(argc, argv);
    if (wants_etcd_tls == options.etcd_credentials.tls_ca.empty()) {
      throw CLI::ValidationError("--etcd", "https needs --etcd-ca, and http goes without");
    }
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  // This lets all of a StatefulSet's pods have the same flags.
  if (JoinsItself(options)) options.join.clear();
  if (options.insecure) options.credentials.daemon_user = kAnyUser;
  // A daemon on a port that it picked has no address to come back to.
  const bool picks_port = options.listen.kind == Address::Kind::kTcp && options.listen.port == 0;
  if (!wants_no_state && !options.is_private && !picks_port) options.state_home = StateHome();
  options.gpus.skips_unusable = options.is_private;
  if (options.memory_bytes == 0) {
    options.memory_bytes = DefaultBudgetBytes(options.is_private && !options.nvme_dirs.empty());
  }
  return flags;
}

}  // namespace zerod::server
