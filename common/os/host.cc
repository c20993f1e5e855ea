#include "common/os/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <optional>
#include <thread>
#include <vector>

namespace zerod {
namespace {

// The directories of this process's version-2 cgroup and of its ancestors.
std::vector<std::filesystem::path> Cgroups() {
  std::vector<std::filesystem::path> directories{"/sys/fs/cgroup"};
  std::ifstream file("/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with("0::/")) continue;
    for (const auto& part : std::filesystem::path(line.substr(4))) {
      directories.push_back(directories.back() / part);
    }
  }
  return directories;
}

// The number after `key` in a file of "key number" lines.
std::optional<uint64_t> Statistic(const std::filesystem::path& path, const std::string& key) {
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    if (uint64_t value = 0; word == key && file >> value) return value;
  }
  return std::nullopt;
}

}  // namespace

std::string BootId() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

std::string HostName() {
  std::array<char, 256> name{};
  return gethostname(name.data(), name.size() - 1) == 0 && name[0] != 0 ? name.data() : "unknown";
}

uint64_t MemoryLimitBytes() {
  uint64_t limit = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  const auto obey = [&](const std::filesystem::path& path) {
    if (uint64_t bytes = 0; std::ifstream(path) >> bytes) limit = std::min(limit, bytes);
  };
  for (const auto& directory : Cgroups()) obey(directory / "memory.max");
  obey("/sys/fs/cgroup/memory/memory.limit_in_bytes");  // version 1, as a container sees it
  return limit;
}

bool HasMemoryToSpare() {
  const std::optional<uint64_t> total = Statistic("/proc/meminfo", "MemTotal:");
  const std::optional<uint64_t> available = Statistic("/proc/meminfo", "MemAvailable:");
  if (total && available && *available < *total / 10) return false;
  for (const auto& directory : Cgroups()) {
    if (uint64_t limit = 0; std::ifstream(directory / "memory.max") >> limit) {
      const uint64_t used = Statistic(directory / "memory.stat", "anon").value_or(0) +
                            Statistic(directory / "memory.stat", "shmem").value_or(0);
      if (used > limit / 10 * 9) return false;
    }
  }
  return true;
}

int UsableCpus() {
  cpu_set_t mask;
  int64_t cpus = sched_getaffinity(0, sizeof(mask), &mask) == 0
                     ? CPU_COUNT(&mask)
                     : std::thread::hardware_concurrency();
  for (const auto& directory : Cgroups()) {
    int64_t quota = 0;
    int64_t period = 0;
    if (std::ifstream(directory / "cpu.max") >> quota >> period && period > 0) {
      cpus = std::min(cpus, (quota + period - 1) / period);
    }
  }
  return static_cast<int>(std::max<int64_t>(cpus, 1));
}

}  // namespace zerod
