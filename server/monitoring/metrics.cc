#include "server/monitoring/metrics.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <vector>

#include "common/protocol.h"
#include "common/step_times.h"

namespace zerod::server {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;

class Families {
 public:
  // A name that ends in "_total" is a counter's, and any other a gauge's.
  template <typename Number>
  void Add(const std::string& name, const char* help, Labels labels, Number value) {
    auto family = std::ranges::find(families_, name, &prometheus::MetricFamily::name);
    if (family == families_.end()) {
      using enum prometheus::MetricType;
      family = families_.insert(family, {name, help, name.ends_with("_total") ? Counter : Gauge});
    }
    prometheus::ClientMetric& metric = family->metric.emplace_back();
    metric.label = std::move(labels);
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
  }

  std::string Render() const { return prometheus::TextSerializer().Serialize(families_); }

 private:
  std::vector<prometheus::MetricFamily> families_;
};

void AddMemory(const Readings& readings, Families& out) {
  const auto add = [&](const char* tier, uint64_t used_bytes, uint64_t budget_bytes) {
    out.Add("zerod_memory_used_bytes", "Memory, or for nvme disk space, in use.", {{"tier", tier}},
            used_bytes);
    if (budget_bytes == 0) return;
    out.Add("zerod_memory_budget_bytes", "--memory, and --gpu-memory over all GPUs.",
            {{"tier", tier}}, budget_bytes);
  };
  add("cpu", readings.daemon.memory_used_bytes(), readings.daemon.memory_budget_bytes());
  uint64_t used_bytes = 0;
  uint64_t budget_bytes = 0;
  for (const v1::GpuStatus& gpu : readings.daemon.gpus()) {
    used_bytes += gpu.used_bytes();
    budget_bytes += gpu.budget_bytes();
  }
  add("gpu", used_bytes, budget_bytes);
  out.Add("zerod_failed_gpus", "GPUs that get no jobs until this daemon is restarted.", {},
          std::ranges::count_if(readings.daemon.gpus(), &v1::GpuStatus::has_failed));
  const Disks::Meters& disks = readings.disks;
  add("nvme", disks.reserved_bytes, 0);
  for (const auto& [direction, bytes] : {std::pair{"read", disks.read_bytes.load()},
                                         std::pair{"written", disks.written_bytes.load()}}) {
    out.Add("zerod_nvme_bytes_total", "State moved to and from --nvme-dir.",
            {{"direction", direction}}, bytes);
  }
}

void AddDaemon(const Readings& readings, Families& out) {
  out.Add("zerod_info", "The daemon's release and role; always 1.",
          {{"version", readings.daemon.version()},
           {"protocol", absl::StrCat(kProtocolVersion)},
           {"role", readings.daemon.is_coordinator() ? "coordinator" : "shard"}},
          1);
  out.Add("zerod_ready", "Whether it is in a cluster, and not stopping.", {}, readings.is_ready);
  AddMemory(readings, out);
  for (const LaneServer::Traffic& traffic : readings.traffic) {
    for (const auto& [direction, bytes] : {std::pair{"received", traffic.received_bytes.load()},
                                           std::pair{"sent", traffic.sent_bytes.load()}}) {
      out.Add("zerod_transfer_bytes_total", "Tensor bytes on lanes.",
              {{"transport", traffic.transport}, {"direction", direction}}, bytes);
    }
  }
  out.Add("zerod_speculated_bytes_total", "Weights that were ready before their step was decided.",
          {}, readings.speculated_bytes);
  for (const auto& [reason, count] :
       {std::pair{"user", readings.access.refused_users()},
        std::pair{"token", readings.access.refused_tokens()},
        std::pair{"connections", readings.access.refused_connections()}}) {
    out.Add("zerod_refused_total",
            "Callers turned away, for their user or token, or by the limit on connections.",
            {{"reason", reason}}, count);
  }
  for (const auto& [flag, expiry] : readings.certificate_expiries) {
    out.Add("zerod_certificate_expiry_timestamp_seconds",
            "When the first of the certificates that were loaded from a file expires.",
            {{"file", flag}}, absl::ToUnixSeconds(expiry));
  }
}

void AddJob(const v1::JobStatus& job, Families& out) {
  // Prometheus keeps the label "job" for itself.
  const auto add = [&](const char* name, const char* help, auto value, Labels more = {}) {
    more.insert(more.begin(), {"job_name", job.name()});
    out.Add(name, help, std::move(more), value);
  };
  add("zerod_job_info", "The job's owner and phase; always 1.", 1,
      {{"owner", job.owner()}, {"phase", job.phase()}});
  if (job.phase() == "lost") return;  // Nothing else is known of it.
  add("zerod_job_step", "Applied and skipped steps, over the job's whole life.", job.step());
  for (const auto& [outcome, count] :
       {std::pair{"applied", job.applied_attempts()}, std::pair{"skipped", job.skipped_attempts()},
        std::pair{"void", job.void_attempts()}}) {
    add("zerod_job_attempts_total", "Attempts at a step, by how they ended.", count,
        {{"outcome", outcome}});
  }
  for (const auto& [phase, seconds] : SecondsByPhase(job.all_steps())) {
    add("zerod_job_step_seconds_total", "Time of attempts that have ended, by phase.", seconds,
        {{"phase", phase}});
  }
  add("zerod_job_trainers", "Members, and those that wait to join.", job.trainers_size());
  add("zerod_job_waiting_seconds", "The longest that a trainer has now been held up.",
      job.waited_s());
  add("zerod_job_checkpoint_age_seconds",
      "Since the last checkpoint, or else since the coordinator took up the job.",
      job.checkpoint_age_s());
  add("zerod_job_last_save_failed", "Whether the last save failed.",
      !job.last_save_error().empty());
  add("zerod_job_replicas", "How many copies each chunk should have.", job.replicas());
  add("zerod_job_copies", "The fewest whole copies that any chunk has.", job.copies());
  add("zerod_job_failovers_total", "Shards that were lost, and made up for by other copies.",
      job.failovers());
  add("zerod_job_checksum_mismatches_total", "Times that copies of a chunk were found to differ.",
      job.checksum_mismatches());
  for (const v1::TrainerStatus& trainer : job.trainers()) {
    if (trainer.member_id() == 0) continue;
    add("zerod_trainer_lateness_seconds",
        "How long after the first it seals; a mean over about ten steps.", trainer.lateness_s(),
        {{"member", absl::StrCat(trainer.member_id())},
         {"rank", absl::StrCat(trainer.rank())},
         {"host", trainer.host()}});
  }
}

}  // namespace

std::string RenderMetrics(const Readings& readings) {
  Families families;
  AddDaemon(readings, families);
  if (readings.cluster != nullptr) {
    families.Add("zerod_cluster_daemons", "Daemons that have joined.", {},
                 readings.cluster->daemons_size());
    families.Add("zerod_cluster_stalled", "Whether steps wait because records cannot be kept.", {},
                 !readings.cluster->trouble().empty());
    families.Add("zerod_cluster_record_faults",
                 "Records that are damaged, or out of date because they cannot be written.", {},
                 readings.cluster->record_faults_size());
    for (const v1::JobStatus& job : readings.cluster->jobs()) AddJob(job, families);
  }
  return families.Render();
}

}  // namespace zerod::server
