#include "server/state/default_directory.h"

#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>

#include "absl/strings/str_replace.h"
#include "common/hash.h"
#include "common/os/host.h"
#include "common/status.h"
#include "server/log.h"
#include "server/state/state_directory.h"

namespace zerod::server {
namespace {

constexpr std::chrono::days kLongUnused{30};

// Returns the variable's value, or an empty string unless that is an absolute path.
std::string PathFrom(const char* variable) {
  const char* const value = std::getenv(variable);
  return value != nullptr && value[0] == '/' ? value : "";
}

bool IsOwnDirectory(const std::string& path) {
  struct stat info {};
  return stat(path.c_str(), &info) == 0 && info.st_uid == geteuid();
}

std::string NameFor(const Address& listen) {
  const std::string text = listen.ToString();
  if (listen.kind == Address::Kind::kTcp) return absl::StrReplaceAll(text, {{"/", "_"}});
  return absl::StrCat("unix-", absl::Hex(Hash(text.data(), text.size()), absl::kZeroPad16));
}

void Tidy(const io::Directory& parent, const std::string& name) {
  const std::string path = parent.PathOf(name);
  std::error_code error;
  const auto written = std::filesystem::last_write_time(path, error);
  const absl::StatusOr<io::Directory> directory = parent.Child(name);
  if (error || !directory.ok()) return;
  const StateDirectory::Use use = StateDirectory::Inspect(*directory);
  if (use == StateDirectory::Use::kHoldsShards) {
    Log(LogLevel::kWarning, path, " holds jobs that a daemon with another --listen has saved; ",
        "start that daemon again, or remove the directory");
  } else if (use == StateDirectory::Use::kHoldsNothing &&
             std::chrono::file_clock::now() - written >= kLongUnused) {
    std::filesystem::remove_all(path, error);
  }
}

}  // namespace

std::string StateHome() {
  if (std::string path = PathFrom("XDG_STATE_HOME"); !path.empty()) return path;
  // Both of these may have been inherited from another user, as under sudo.
  const std::string units = PathFrom("STATE_DIRECTORY");
  if (std::string first = units.substr(0, units.find(':')); IsOwnDirectory(first)) return first;
  std::string home = PathFrom("HOME");
  if (!IsOwnDirectory(home)) {
    const passwd* const user = getpwuid(geteuid());
    if (user == nullptr || access(user->pw_dir, F_OK) != 0) return "";
    home = user->pw_dir;
  }
  return home + "/.local/state";
}

absl::StatusOr<std::string> MakeDefaultDirectory(const std::string& state_home,
                                                 const Address& listen) {
  if (state_home.empty()) return Refused("its user has no home directory");
  const std::string host = absl::StrCat(state_home, "/zerod/", HostName());
  const std::string own = NameFor(listen);
  std::string path = absl::StrCat(host, "/", own);
  absl::Status made = io::Directory::Open(path, io::Directory::IfMissing::kCreate).status();
  // A directory that exists may hold jobs, so the daemon must open it or fail.
  if (!made.ok() && access(path.c_str(), F_OK) != 0) return made;
  chmod(host.c_str(), S_IRWXU);  // No other user may replace a job's files.
  if (const absl::StatusOr<io::Directory> parent = io::Directory::Open(host); parent.ok()) {
    for (const std::string& name : parent->List().value_or(std::vector<std::string>())) {
      if (name != own) Tidy(*parent, name);
    }
  }
  return path;
}

}  // namespace zerod::server
