// The runs that ended without a checkpoint, until a new job takes their name. That job's saves then
// remove what theirs have left.
#pragma once

#include <algorithm>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "zerod/v1/state.pb.h"

namespace zerod::server {

class FailedRuns {
 public:
  // For the last record of a job that has ended.
  void Note(const v1::StoredJob& record) {
    if (record.ephemeral() || !record.checkpoint().empty()) return;
    const v1::Lineage& lineage = record.lineage();
    for (const std::string& run : lineage.failed_runs()) runs_.emplace_back(record.name(), run);
    runs_.emplace_back(record.name(), lineage.run());
    while (runs_.size() > kRemembered) runs_.pop_front();
  }

  // The latest ones, in the order in which they ended.
  std::vector<std::string> Take(const std::string& job) {
    std::vector<std::string> taken;
    for (const auto& [name, run] : runs_) {
      if (name == job) taken.push_back(run);
    }
    std::erase_if(runs_, [&](const auto& entry) { return entry.first == job; });
    taken.erase(taken.begin(), taken.end() - std::min(std::ssize(taken), kForOneJob));
    return taken;
  }

 private:
  static constexpr size_t kRemembered = 4096;
  static constexpr std::ptrdiff_t kForOneJob = 8;

  std::deque<std::pair<std::string, std::string>> runs_;  // each after its job's name
};

}  // namespace zerod::server
