// Which CPUs are near a PCI device. Memory needs no call of its own: the kernel takes a page from
// the NUMA node of the thread that first touches it.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace zerod {

// Whether it has the form that sysfs uses, such as "0000:3b:00.0".
bool IsPciAddress(const std::string& text);

// Returns the CPUs on these devices' NUMA nodes that the calling thread may use, or none if the
// node of any device is unknown. `sysfs` is where that file system is mounted.
std::vector<int> CpusNear(const std::filesystem::path& sysfs,
                          std::span<const std::string> pci_addresses);

// Sets the affinity of the calling thread and of its later children, unless `cpus` is empty.
void RunOnlyOn(std::span<const int> cpus);

}  // namespace zerod
