#include "common/os/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <thread>

#include "common/os/cgroups.h"

namespace zerod {
namespace {

// Returns the number after `key` in a file of "key number" lines.
std::optional<uint64_t> Statistic(const std::filesystem::path& path, const std::string& key) {
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    if (uint64_t value = 0; word == key && file >> value) return value;
  }
  return std::nullopt;
}

std::optional<int64_t> Number(const std::filesystem::path& path) {
  if (int64_t value = 0; std::ifstream(path) >> value) return value;
  return std::nullopt;
}

// The tightest of one cgroup's limits, in either version. Above memory.high a process is throttled
// until it all but stops, so that is a limit too.
uint64_t MemoryLimitOf(const std::filesystem::path& cgroup) {
  uint64_t limit = std::numeric_limits<uint64_t>::max();
  for (const char* file : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
    limit = std::min<uint64_t>(limit, Number(cgroup / file).value_or(-1));
  }
  // Version 1 also tells of the ancestors that a container cannot see.
  return std::min(limit,
                  Statistic(cgroup / "memory.stat", "hierarchical_memory_limit").value_or(limit));
}

// Returns what the kernel cannot reclaim without swap. Version 1 calls the subtree's sums "total".
uint64_t MemoryUsedBy(const std::filesystem::path& cgroup) {
  const auto used = [&](const char* key) { return Statistic(cgroup / "memory.stat", key); };
  if (const auto rss = used("total_rss")) return *rss + used("total_shmem").value_or(0);
  return used("anon").value_or(0) + used("shmem").value_or(0);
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
  for (const auto& cgroup : OwnCgroups("memory")) limit = std::min(limit, MemoryLimitOf(cgroup));
  return limit;
}

bool HasMemoryToSpare() {
  const std::optional<uint64_t> total = Statistic("/proc/meminfo", "MemTotal:");
  const std::optional<uint64_t> available = Statistic("/proc/meminfo", "MemAvailable:");
  if (total && available && *available < *total / 10) return false;
  return std::ranges::all_of(OwnCgroups("memory"), [](const std::filesystem::path& cgroup) {
    return MemoryUsedBy(cgroup) <= MemoryLimitOf(cgroup) / 10 * 9;
  });
}

int UsableCpus() {
  cpu_set_t mask;
  int64_t cpus = sched_getaffinity(0, sizeof(mask), &mask) == 0
                     ? CPU_COUNT(&mask)
                     : std::thread::hardware_concurrency();
  for (const auto& cgroup : OwnCgroups("cpu")) {
    int64_t quota = 0;
    int64_t period = 0;
    if (!(std::ifstream(cgroup / "cpu.max") >> quota >> period)) {
      quota = Number(cgroup / "cpu.cfs_quota_us").value_or(0);
      period = Number(cgroup / "cpu.cfs_period_us").value_or(0);
    }
    if (quota > 0 && period > 0) cpus = std::min(cpus, (quota + period - 1) / period);
  }
  return static_cast<int>(std::max<int64_t>(cpus, 1));
}

}  // namespace zerod
