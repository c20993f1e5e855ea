#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "cli/status_view.h"
#include "common/step_times.h"
#include "common/text.h"

namespace zerod::cli {
namespace {

using absl::StrCat;
using Rows = std::vector<std::vector<std::string>>;

std::string Align(const Rows& rows, const std::string& indent) {
  std::vector<size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    text += indent;
    for (size_t i = 0; i + 1 < row.size(); ++i) {
      absl::StrAppend(&text, row[i], std::string(widths[i] + 2 - row[i].size(), ' '));
    }
    absl::StrAppend(&text, row.back(), "\n");
  }
  return text;
}

std::string FormatCount(uint64_t count) {
  if (count < 10'000) return StrCat(count);
  constexpr std::array kUnits{"k", "M", "B", "T"};
  double value = static_cast<double>(count) / 1000;
  size_t unit = 0;
  for (; value >= 1000 && unit + 1 < kUnits.size(); ++unit) value /= 1000;
  return absl::StrFormat("%.1f%s", value, kUnits[unit]);
}

std::string FormatSeconds(double seconds) {
  return seconds < 1 ? absl::StrFormat("%.1f ms", seconds * 1e3)
                     : absl::StrFormat("%.2f s", seconds);
}

std::string DescribeTimes(const v1::JobStatus& job) {
  double total_s = 0;
  std::vector<std::string> parts;
  for (const auto& [phase, seconds] : SecondsByPhase(job.last_step())) {
    total_s += seconds;
    if (seconds >= 5e-5) parts.push_back(StrCat(phase, " ", FormatSeconds(seconds)));
  }
  if (parts.empty()) return "";
  std::string text =
      StrCat("  last step ", FormatSeconds(total_s), ": ", absl::StrJoin(parts, ", "), "\n");
  if (job.trainers_size() < 2) return text;
  const auto slowest = std::ranges::max_element(job.trainers(), {}, &v1::TrainerStatus::lateness_s);
  return StrCat(text, "  slowest: rank ", slowest->rank(), " (pid ", slowest->pid(), " on ",
                slowest->host(), "), usually ", FormatSeconds(slowest->lateness_s()),
                " after the first\n");
}

std::string DescribeOwnShards(const v1::ClusterStatus& status) {
  Rows rows{{"JOB", "SHARD ON", "CHUNKS", "PHASE"}};
  for (const v1::JobStatus& job : status.jobs()) {
    for (const v1::ShardStatus& shard : job.shards()) {
      rows.push_back({job.name(), shard.daemon_id(), StrCat(shard.chunks()), job.phase()});
    }
  }
  return StrCat("\nThe coordinator does not answer, so this is not the whole cluster.\n",
                rows.size() > 1 ? "\n" + Align(rows, "") : "");
}

std::string DescribeCopies(const v1::JobStatus& job) {
  if (job.replicas() < 2) return "";
  uint64_t filling = 0;
  for (const v1::ShardStatus& shard : job.shards()) filling += shard.filling_chunks();
  const auto count = [](uint64_t number, const char* one, const char* many) {
    return number == 0 ? "" : StrCat(", ", number, " ", number == 1 ? one : many);
  };
  return StrCat("  copies: ", job.copies(), " of ", job.replicas(),
                count(filling, "chunk filling", "chunks filling"),
                count(job.failovers(), "failover", "failovers"),
                count(job.checksum_mismatches(), "checksum mismatch", "checksum mismatches"), "\n");
}

std::string DescribeJob(const v1::JobStatus& job,
                        const std::map<std::string, std::string>& addresses) {
  if (job.phase() == "lost") {
    return StrCat("\nJob ", job.name(), ": lost; its next trainer takes it back to ",
                  job.last_checkpoint(), "\n");
  }
  std::string text =
      StrCat("\nJob ", job.name(), ": step ", job.step(),
             job.skipped_steps() > 0 ? StrCat(" (", job.skipped_steps(), " skipped)") : "", ", ",
             job.phase(), ", ", FormatCount(job.parameters()), " parameters, ", job.rule(),
             job.owner().empty() ? "" : ", of " + job.owner(), "\n", DescribeTimes(job),
             DescribeCopies(job));
  if (!job.waiting_for().empty()) {
    absl::StrAppendFormat(&text, "  waiting %.1f s for %s\n", job.waited_s(),
                          absl::StrJoin(job.waiting_for(), ", "));
  }
  if (!job.saving().empty()) {
    absl::StrAppend(&text, "  saving ", job.saving(), ": ",
                    FormatProgress(job.saving_written_bytes(), job.saving_total_bytes()), "\n");
  }
  if (!job.last_checkpoint().empty()) {
    absl::StrAppend(&text, "  last checkpoint: ", job.last_checkpoint(), "\n");
  }
  if (!job.last_save_error().empty()) absl::StrAppend(&text, "  ", job.last_save_error(), "\n");
  if (!job.prune_warning().empty()) absl::StrAppend(&text, "  ", job.prune_warning(), "\n");
  Rows shards{{"SHARD ON", "TIER", "CHUNKS", "MEMORY", "DISK", "GPU"}};
  for (const v1::ShardStatus& shard : job.shards()) {
    const auto address = addresses.find(shard.daemon_id());
    shards.push_back(
        {address == addresses.end() ? shard.daemon_id() : address->second, shard.tier(),
         StrCat(shard.chunks(),
                job.replicas() > 1 ? StrCat(" (", shard.backup_chunks(), " backups)") : ""),
         FormatBytes(shard.bytes()), shard.disk_bytes() > 0 ? FormatBytes(shard.disk_bytes()) : "-",
         shard.gpu_bytes() > 0 ? FormatBytes(shard.gpu_bytes()) : "-"});
  }
  text += Align(shards, "  ");
  if (job.trainers().empty()) return text + "  no trainers\n";
  Rows trainers{{"TRAINER", "RANK", "HOST", "PID", "STATE", "TRANSPORT"}};
  for (const v1::TrainerStatus& trainer : job.trainers()) {
    const std::set<std::string> transports(trainer.transports().begin(),
                                           trainer.transports().end());
    trainers.push_back({trainer.member_id() > 0 ? StrCat(trainer.member_id()) : "-",
                        StrCat(trainer.rank()), trainer.host(), StrCat(trainer.pid()),
                        trainer.state(),
                        transports.empty() ? "-" : absl::StrJoin(transports, "+")});
  }
  return text + Align(trainers, "  ");
}

}  // namespace

std::string StatusTable(const v1::ClusterStatus& status) {
  Rows daemons{{"DAEMON", "ADDRESS", "ROLE", "MEMORY", "THREADS", "SIMD", "VERSION"}};
  Rows gpus{{"GPU", "OF DAEMON", "MODEL", "STATE"}};
  std::map<std::string, std::string> addresses;
  for (const v1::DaemonStatus& daemon : status.daemons()) {
    addresses[daemon.id()] = daemon.address();
    daemons.push_back({daemon.id(), daemon.address(),
                       StrCat(daemon.is_coordinator() ? "coordinator" : "shard",
                              daemon.is_draining() ? ", draining" : ""),
                       StrCat(FormatBytes(daemon.memory_used_bytes()), " of ",
                              FormatBytes(daemon.memory_budget_bytes())),
                       StrCat(daemon.threads()), daemon.simd_target(), daemon.version()});
    for (const v1::GpuStatus& gpu : daemon.gpus()) {
      gpus.push_back({gpu.uuid(), daemon.id(), gpu.model(),
                      gpu.has_failed() ? "failed; restart the daemon"
                                       : StrCat(FormatBytes(gpu.used_bytes()), " of ",
                                                FormatBytes(gpu.budget_bytes()))});
    }
  }
  std::string text = Align(daemons, "");
  if (gpus.size() > 1) absl::StrAppend(&text, "\n", Align(gpus, ""));
  if (!status.trouble().empty()) absl::StrAppend(&text, "\nSteps wait: ", status.trouble(), "\n");
  for (const std::string& fault : status.record_faults()) {
    absl::StrAppend(&text, "\nRecord fault: ", fault, "\n");
  }
  if (status.is_partial()) return text + DescribeOwnShards(status);
  for (const v1::JobStatus& job : status.jobs()) text += DescribeJob(job, addresses);
  return status.jobs().empty() ? text + "\nNo jobs.\n" : text;
}

}  // namespace zerod::cli
