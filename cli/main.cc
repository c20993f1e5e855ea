// zeroctl, the operators' command line.
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <string>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "cli/checkpoints.h"
#include "cli/status_view.h"
#include "common/rpc/locate.h"
#include "common/rpc/methods.h"
#include "common/rpc/stream.h"
#include "common/rpc/unary.h"
#include "common/text.h"
#include "common/version.h"

namespace zerod::cli {
namespace {

constexpr absl::Duration kTimeout = absl::Seconds(5);
constexpr absl::Duration kOwnTimeout = absl::Seconds(2);
constexpr absl::Duration kWatchPeriod = absl::Seconds(1);

absl::Status Ask(const ReaderOptions& target, const char* method,
                 const google::protobuf::MessageLite& request, google::protobuf::MessageLite& reply,
                 absl::Duration patience = Deadline::kSlice) {
  ZEROD_ASSIGN_OR_RETURN(
      const Address coordinator,
      rpc::LocateCoordinator(target.address, patience, nullptr, target.credentials));
  absl::Status status =
      rpc::CallUnary(coordinator, method, request, reply, Deadline(kTimeout), target.credentials);
  if (!absl::IsUnavailable(status) && !absl::IsDeadlineExceeded(status)) return status;
  return Fail(status.code(), "the coordinator at ", coordinator.ToString(), ": ",
              rpc::Cause(status));
}

void Complain(const absl::Status& status) {
  std::fprintf(stderr, "zeroctl: %s\n", Printable(std::string(status.message())).c_str());
}

// Without a coordinator, this merges what each of the named daemons reports of itself.
absl::StatusOr<v1::ClusterStatus> GetStatus(const ReaderOptions& target) {
  v1::ClusterStatus cluster;
  absl::Status status =
      Ask(target, rpc::kGetStatus, v1::GetStatusRequest(), cluster, absl::ZeroDuration());
  if (status.ok()) return cluster;
  if (!absl::IsUnavailable(status) && !absl::IsDeadlineExceeded(status)) return status;
  ZEROD_ASSIGN_OR_RETURN(const auto daemons, Address::ParseList(target.address));
  for (const Address& daemon : daemons) {
    v1::ClusterStatus own;
    const absl::Status asked = rpc::CallUnary(daemon, rpc::kGetStatus, v1::GetStatusRequest(), own,
                                              Deadline(kOwnTimeout), target.credentials);
    if (asked.ok() && own.is_partial()) cluster.MergeFrom(own);
  }
  if (!cluster.is_partial()) return status;
  Complain(status);
  return cluster;
}

// A watch goes on while the cluster is unreachable, but only if its first request succeeded.
absl::Status ShowStatus(const ReaderOptions& target, bool json, bool watch) {
  const bool redraw = watch && !json && isatty(STDOUT_FILENO) != 0;
  for (bool first = true;; first = false) {
    const absl::StatusOr<v1::ClusterStatus> cluster = GetStatus(target);
    absl::Status status = cluster.status();
    if (first && !status.ok()) return status;
    std::fputs(redraw ? "\033[H\033[2J" : first || json ? "" : "\n", stdout);
    if (status.ok()) {
      std::fputs((json ? StatusJson(*cluster, watch) : StatusTable(*cluster)).c_str(), stdout);
    }
    if (std::fflush(stdout) != 0) return Unavailable("cannot write to standard output");
    if (!status.ok()) Complain(status);
    if (!watch) return status;
    absl::SleepFor(kWatchPeriod);
  }
}

absl::Status Delete(const ReaderOptions& target, bool force) {
  v1::DeleteJobRequest request;
  request.set_name(target.job);
  request.set_force(force);
  v1::DeleteJobReply reply;
  ZEROD_RETURN_IF_ERROR(Ask(target, rpc::kDeleteJob, request, reply));
  std::printf("deleted job '%s'\n", target.job.c_str());
  return absl::OkStatus();
}

absl::Status Drain(const ReaderOptions& target, const std::string& daemon) {
  v1::DrainRequest request;
  request.set_daemon(daemon);
  for (std::string shown;; absl::SleepFor(2 * Deadline::kSlice)) {
    v1::DrainReply reply;
    ZEROD_RETURN_IF_ERROR(Ask(target, rpc::kDrain, request, reply));
    if (reply.jobs().empty()) break;
    const std::string jobs = absl::StrJoin(reply.jobs(), "', '");
    if (std::exchange(shown, jobs) == jobs) continue;
    std::printf("waiting for '%s' to move, between two steps\n", jobs.c_str());
    std::fflush(stdout);
  }
  std::printf("daemon %s holds no chunks, and gets no more\n", daemon.c_str());
  return absl::OkStatus();
}

void AddExportOptions(CLI::App& command, ExportOptions& options) {
  command.add_option("out", options.directory, "A directory; an earlier export there is replaced")
      ->required();
  command
      .add_option_function<std::string>(
          "--dtype", [&](const std::string& name) { options.dtype = DTypeNamed(name); },
          "For the parameters [as stored: float32 if trained]")
      ->check(CLI::IsMember({"float32", "bfloat16", "float16"}));
  CLI::Option* const merge = command.add_flag_callback(
      "--merge", [&] { options.form = ExportOptions::Form::kMerged; },
      "Write the whole model with its LoRA adapter added in, instead of the adapter");
  command
      .add_flag_callback(
          "--raw", [&] { options.form = ExportOptions::Form::kRaw; },
          "Write every tensor under its name in the trained model, and no configuration")
      ->excludes(merge);
  const auto take_size = [&](const std::string& text) {
    const absl::StatusOr<uint64_t> bytes = ParseBytes(text);
    if (!bytes.ok())
      throw CLI::ValidationError("--max-shard-size", std::string(bytes.status().message()));
    options.max_shard_bytes = *bytes;
  };
  command.add_option_function<std::string>("--max-shard-size", take_size, "Of one file [5GB]")
      ->type_name("SIZE");
}

void AddCredentialOptions(CLI::App& app, CredentialFiles& files) {
  const auto add = [&](const char* flag, std::string& value, const char* type, const char* variable,
                       const char* help) {
    app.add_option(flag, value, help)->type_name(type)->envname(variable);
  };
  add("--token-file", files.token_file, "FILE", "ZEROD_TOKEN_FILE",
      "Its first token is shown to the daemons");
  add("--tls-ca", files.tls_ca, "FILE", "ZEROD_TLS_CA", "Use TLS, and trust daemons of this CA");
  add("--tls-cert", files.tls_cert, "FILE", "ZEROD_TLS_CERT", "For daemons that have a --tls-ca");
  add("--tls-key", files.tls_key, "FILE", "ZEROD_TLS_KEY", "The key of --tls-cert");
  add("--tls-name", files.tls_name, "NAME", "ZEROD_TLS_NAME",
      "In the daemons' certificates [each one's host]");
  add("--daemon-user", files.daemon_user, "USER", "ZEROD_DAEMON_USER",
      "Without a token or TLS, also trust a local daemon of this user, or * [own user and root]");
}

int Run(int argc, char** argv) {
  CLI::App app("Inspects and manages a zerod cluster, and its checkpoints.", "zeroctl");
  app.set_version_flag("--version", DescribeRelease("zeroctl"));
  app.require_subcommand(1);
  app.fallthrough();
  app.footer("Exit status: 0 on success, 1 on failure, 2 for a wrong command line.");
  ReaderOptions target{.address = kDefaultAddress};
  CredentialFiles files;
  AddCredentialOptions(app, files);
  app.add_option("--address", target.address, "Any daemons of the cluster, separated by commas")
      ->envname("ZEROD_ADDRESS")
      ->capture_default_str();

  bool json = false;
  bool watch = false;
  CLI::App* const show =
      app.add_subcommand("status", "Daemons, jobs, where their time goes, and who is awaited");
  show->add_flag("--json", json, "For programs; with --watch, one object a line");
  show->add_flag("--watch", watch, "Refresh every second");

  bool force = false;
  CLI::App* const remove = app.add_subcommand("delete", "Free a job's state, for good");
  remove->add_option("job", target.job, "Its name")->required();
  remove->add_flag("--force", force, "Even if it has trainers");

  std::string daemon;
  CLI::App* const drain =
      app.add_subcommand("drain", "Move a daemon's chunks to the others; training goes on");
  drain->add_option("daemon", daemon, "Its address or id")->required();

  SaveOptions saving;
  saving.replace = false;
  CLI::App* const save =
      app.add_subcommand("checkpoint", "Save a job's last step; training goes on");
  save->add_option("job", target.job, "Its name")->required();
  save->add_option("dir", saving.directory, "The checkpoint will be DIR/TAG")->required();
  save->add_option("--tag", saving.tag, "The checkpoint's name [global_stepN]");
  save->add_flag("--force", saving.replace, "Replace a checkpoint that has this tag");

  std::string path;
  const char* const path_help = "DIR/TAG, or DIR for its latest";
  CLI::App* const verify = app.add_subcommand("verify", "Check every byte of a checkpoint");
  verify->add_option("checkpoint", path, path_help)->required();

  ExportOptions exporting;
  CLI::App* const convert =
      app.add_subcommand("export", "Write a checkpoint's weights as safetensors");
  convert->add_option("checkpoint", path, path_help)->required();
  AddExportOptions(*convert, exporting);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  rpc::SilenceGrpcLog();
  absl::Status status;
  if (!verify->parsed() && !convert->parsed()) {
    absl::StatusOr<Credentials> credentials = ReadCredentials(files);
    if (!credentials.ok()) return Complain(credentials.status()), 1;
    target.credentials = *std::move(credentials);
  }
  if (show->parsed()) status = ShowStatus(target, json, watch);
  if (remove->parsed()) status = Delete(target, force);
  if (drain->parsed()) status = Drain(target, daemon);
  if (save->parsed()) status = SaveJob(target, saving);
  if (verify->parsed()) status = Verify(path);
  if (convert->parsed()) status = Export(path, exporting);
  if (!status.ok()) Complain(status);
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace zerod::cli

int main(int argc, char** argv) { return zerod::cli::Run(argc, argv); }
