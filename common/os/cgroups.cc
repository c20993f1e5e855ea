#include "common/os/cgroups.h"

#include <algorithm>
#include <fstream>
#include <optional>

#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"

namespace zerod {
namespace {

struct CgroupMount {
  bool is_version_2 = false;
  std::string options;  // in version 1, these name the controllers
  // The cgroup that is mounted, which in a container need not be the hierarchy's root.
  std::filesystem::path root;
  std::filesystem::path directory;
};

bool Lists(const std::string& commas, const std::string& word) {
  const std::vector<std::string> words = absl::StrSplit(commas, ',');
  return std::ranges::count(words, word) > 0;
}

// The kernel writes a space in a path as \040.
std::filesystem::path UnescapedPath(const std::string& text) {
  std::string path;
  return absl::CUnescape(text, &path) ? path : text;
}

// A line is "ID PARENT DEVICE ROOT DIRECTORY ... - TYPE SOURCE OPTIONS".
std::vector<CgroupMount> ReadCgroupMounts() {
  std::vector<CgroupMount> mounts;
  std::ifstream file("/proc/self/mountinfo");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, ' ');
    const auto dash = std::ranges::find(fields, "-");
    if (dash - fields.begin() < 5 || fields.end() - dash < 4) continue;
    if (dash[1] != "cgroup" && dash[1] != "cgroup2") continue;
    mounts.push_back(
        {dash[1] == "cgroup2", dash[3], UnescapedPath(fields[3]), UnescapedPath(fields[4])});
  }
  return mounts;
}

// A line is "ID:CONTROLLERS:PATH", with no controllers for version 2.
std::optional<std::filesystem::path> OwnCgroupPath(bool version_2, const std::string& controller) {
  std::ifstream file("/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() == 3 && Lists(fields[1], version_2 ? "" : controller)) return fields[2];
  }
  return std::nullopt;
}

}  // namespace

std::vector<std::filesystem::path> OwnCgroups(const std::string& controller) {
  // The mounts are read once, since a host may have thousands. The process's cgroup may change.
  static const auto* const mounts = new std::vector(ReadCgroupMounts());
  std::vector<std::filesystem::path> directories;
  for (const CgroupMount& mount : *mounts) {
    if (!mount.is_version_2 && !Lists(mount.options, controller)) continue;
    const std::optional<std::filesystem::path> own = OwnCgroupPath(mount.is_version_2, controller);
    if (!own) continue;
    const std::filesystem::path below = own->lexically_relative(mount.root);
    // A mount may show another part of the hierarchy, whose limits are not this process's.
    if (!below.empty() && *below.begin() == "..") continue;
    directories.push_back(mount.directory);
    for (const std::filesystem::path& part : below) {
      if (part != ".") directories.push_back(directories.back() / part);
    }
  }
  return directories;
}

}  // namespace zerod
