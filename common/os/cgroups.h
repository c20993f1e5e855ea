// Where the kernel shows this process's cgroups.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace zerod {

// Returns the directories of this process's cgroup and of its visible ancestors: those of version
// 2, and those of the version-1 hierarchy that has `controller`, such as "memory".
std::vector<std::filesystem::path> OwnCgroups(const std::string& controller);

}  // namespace zerod
