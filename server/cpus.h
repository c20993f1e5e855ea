// Which of its host's CPUs a daemon uses.
#pragma once

#include <filesystem>
#include <span>
#include <string>

namespace zerod::server {

// The default of --threads, on so many CPUs and beside the trainers of so many GPUs. Each of those
// needs a core to launch kernels and one for its transfers, or its GPU idles while the daemon
// works.
int ThreadsBeside(int cpus, int gpus);

// Whether the update loses little on only the `near` ones of so many CPUs. A container may have
// been given few or none on its GPU's node.
bool HasEnoughNearCpus(int near, int cpus);

// Keeps the calling thread, those that it starts and the memory that they touch on the NUMA nodes
// of these GPUs, unless `threads` asks for more CPUs than those have, or they are no fair share.
// Returns the number of threads for the update, which is `threads` unless that is 0.
int RunNearGpus(const std::filesystem::path& sysfs, std::span<const std::string> pci_addresses,
                int threads);

}  // namespace zerod::server
