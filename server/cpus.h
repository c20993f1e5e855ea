// Which of its host's CPUs a daemon uses.
#pragma once

#include <filesystem>
#include <span>
#include <string>

namespace zerod::server {

// Returns the default of --threads for so many CPUs, beside the trainers of so many GPUs. Each
// trainer needs a core to launch kernels and one for transfers, or its GPU idles during an update.
int ThreadsBeside(int cpus, int gpus);

// Whether the update loses little on only the `near` ones of so many CPUs. A container may have
// been given few or none on its GPU's node.
bool HasEnoughNearCpus(int near, int cpus);

// Keeps the calling thread, those that it starts and the memory that they touch on the NUMA nodes
// of these GPUs, unless those have fewer CPUs than `threads`, or too few of the host's. Returns the
// number of threads for the update, which is `threads` unless that is 0.
int RunNearGpus(const std::filesystem::path& sysfs, std::span<const std::string> pci_addresses,
                int threads);

}  // namespace zerod::server
