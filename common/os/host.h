// What this process may use of its machine.
#pragma once

#include <cstdint>
#include <string>

namespace zerod {

std::string HostName();

// Returns an id that all containers on one kernel share, or an empty string if it is unknown.
std::string BootId();

// Returns the physical memory, or the tightest limit on this process's cgroup and its ancestors, of
// version 1 or 2. memory.high counts as a limit.
uint64_t MemoryLimitBytes();

// Whether the host, and each of those cgroups, has a tenth of its memory still available.
bool HasMemoryToSpare();

// Counts the CPUs of this process's affinity mask, or fewer under a cgroup quota.
int UsableCpus();

}  // namespace zerod
