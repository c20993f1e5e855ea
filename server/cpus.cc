#include "server/cpus.h"

#include <algorithm>
#include <vector>

#include "common/os/host.h"
#include "common/os/numa.h"

namespace zerod::server {

int ThreadsBeside(int cpus, int gpus) { return cpus - std::min(2 * gpus, cpus / 2); }

bool HasEnoughNearCpus(int near, int cpus) {
  constexpr int kEnough = 16;  // to use all of a node's memory bandwidth
  return near >= kEnough || 2 * near >= cpus;
}

int RunNearGpus(const std::filesystem::path& sysfs, std::span<const std::string> pci_addresses,
                int threads) {
  const std::vector<int> near = CpusNear(sysfs, pci_addresses);
  const int count = static_cast<int>(near.size());
  if (threads > 0 ? threads <= count : HasEnoughNearCpus(count, UsableCpus())) RunOnlyOn(near);
  return threads > 0 ? threads
                     : ThreadsBeside(UsableCpus(), static_cast<int>(pci_addresses.size()));
}

}  // namespace zerod::server
