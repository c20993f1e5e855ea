#include "common/os/numa.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace zerod {

bool IsPciAddress(const std::string& text) {
  // The domain has four digits, or more on some virtual machines.
  constexpr std::string_view kForm = "xxxxxxxx:xx:xx.x";
  constexpr size_t kShortest = 12;
  if (text.size() < kShortest || text.size() > kForm.size()) return false;
  return std::ranges::equal(text, kForm.substr(kForm.size() - text.size()), [](char is, char form) {
    return form == 'x' ? (is >= '0' && is <= '9') || (is >= 'a' && is <= 'f') : is == form;
  });
}

std::vector<int> CpusNear(const std::filesystem::path& sysfs,
                          std::span<const std::string> pci_addresses) {
  std::set<int> nodes;
  for (const std::string& address : pci_addresses) {
    int node = -1;
    if (!IsPciAddress(address) ||
        !(std::ifstream(sysfs / "bus/pci/devices" / address / "numa_node") >> node) || node < 0) {
      return {};
    }
    nodes.insert(node);
  }
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return {};
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    const auto has_it = [&](int node) {
      std::error_code unreadable;
      return std::filesystem::exists(
          sysfs / absl::StrCat("devices/system/node/node", node, "/cpu", cpu), unreadable);
    };
    if (CPU_ISSET(cpu, &allowed) && std::ranges::any_of(nodes, has_it)) cpus.push_back(cpu);
  }
  return cpus;
}

void RunOnlyOn(std::span<const int> cpus) {
  if (cpus.empty()) return;
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int cpu : cpus) CPU_SET(cpu, &mask);
  sched_setaffinity(0, sizeof(mask), &mask);  // A refusal only makes the thread slower.
}

}  // namespace zerod
