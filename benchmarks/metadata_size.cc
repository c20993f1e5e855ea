// What the coordinator keeps in etcd for a job of 1T parameters. It prints JSON.
//
// The coordinator's state machine and its writes to etcd are the real ones. No machine here holds
// such a job, so this program answers for the daemons and for one trainer.
#include <chrono>
#include <iostream>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "client/convert.h"
#include "common/os/host.h"
#include "common/status.h"
#include "common/tensor_set.h"
#include "common/text.h"
#include "common/version.h"
#include "server/coordinator/cluster.h"
#include "server/coordinator/held_outboxes.h"
#include "server/exact_sum.h"
#include "server/metadata/etcd_metadata.h"

ABSL_FLAG(std::string, etcd, "", "HOST:PORT of an etcd that nothing else uses");
ABSL_FLAG(uint32_t, daemons, 256, "how many");
ABSL_FLAG(uint32_t, steps, 20, "how many");

namespace zerod::benchmarks {
namespace {

using server::PeerId;

constexpr PeerId kTrainer = 1 << 20;

// A mixture of experts, since that has the most tensors.
JobSpec TrillionParameters() {
  constexpr int64_t kWidth = 7168;
  JobSpec spec;
  const auto add = [&](const std::string& name, int64_t rows) {
    spec.tensors.push_back({name + ".weight", {rows, kWidth}, DType::kBFloat16});
  };
  add("model.embed_tokens", 163840);
  for (int layer = 0; layer < 60; ++layer) {
    const std::string prefix = absl::StrCat("model.layers.", layer, ".");
    for (const char* part : {"q", "k", "v", "o"})
      add(absl::StrCat(prefix, "self_attn.", part, "_proj"), kWidth);
    for (int expert = 0; expert < 384; ++expert) {
      for (const char* part : {"gate", "up", "down"})
        add(absl::StrCat(prefix, "mlp.experts.", expert, ".", part, "_proj"), 2048);
    }
  }
  return spec;
}

class Rehearsal {
 public:
  Rehearsal(server::EtcdClient& etcd, int64_t election, const JobSpec& spec)
      : metadata_(etcd, election),
        cluster_({absl::Seconds(kDefaultLeaseS), true}, RandomId, /*is_durable=*/true, "cluster",
                 {.election = static_cast<uint64_t>(election)}),
        all_(TensorSet::All(spec.tensors.size()).ToProto()) {
    for (PeerId peer = 1; peer <= absl::GetFlag(FLAGS_daemons); ++peer) {
      v1::DaemonMessage message;
      v1::Hello& hello = *message.mutable_hello();
      hello.set_protocol_version(kProtocolVersion);
      hello.set_host(absl::StrCat("zerod-", peer, ".zerod.training.svc.cluster.local"));
      hello.mutable_endpoint()->set_daemon_id(RandomId());
      hello.mutable_endpoint()->set_host(hello.host());
      hello.mutable_endpoint()->set_address(hello.host() + ":7460");
      hello.set_memory_budget_bytes(uint64_t{1} << 40);
      hello.set_simd_target("none");
      hello.set_election(election);
      for (const std::string& feature : Features()) hello.add_features(feature);
      cluster_.OnOpened(peer);
      cluster_.OnDaemon(peer, message);
    }
    cluster_.OnOpened(kTrainer);
  }

  absl::Status Create(const JobSpec& spec) {
    v1::TrainerMessage message;
    ZEROD_ASSIGN_OR_RETURN(*message.mutable_attach(),
                           client::MakeAttach({.job = "trillion", .replicas = 2}, spec));
    ZEROD_RETURN_IF_ERROR(Say(message));
    *message.mutable_begin_write()->mutable_tensors() = all_;
    ZEROD_RETURN_IF_ERROR(Say(message));
    message.mutable_end_write();
    return Say(message);
  }

  absl::Status Step() {
    v1::TrainerMessage message;
    message.mutable_seal()->set_weight(1);
    *message.mutable_seal()->mutable_commit() = client::ToProto(Commit{.groups = {Adam{}}});
    return Say(message);
  }

  // This counts from the last call.
  uint64_t TakeWrittenBytes() { return std::exchange(written_bytes_, 0); }

 private:
  absl::Status Say(v1::TrainerMessage message) {
    *message.mutable_stamp() = stamp_;
    cluster_.OnTrainer(kTrainer, message);
    for (server::Outbox outbox; outbox = cluster_.Flush(), !outbox.IsSilent();) {
      if (!outbox.ended.empty()) return outbox.ended.front().second;
      held_.Add(outbox);
      for (const auto& [daemon, stamp] : std::exchange(drafts_, {}))
        held_.OnDraftKept(daemon, stamp);
      held_.OnWritten(ticket_);
      ZEROD_RETURN_IF_ERROR(failure_);
      for (const auto& [peer, told] : outbox.to_trainers) stamp_ = told.stamp();
      for (const auto& [peers, told] : outbox.to_many_trainers) stamp_ = told.stamp();
      for (const auto& [peer, command] : outbox.to_daemons)
        Answer(peer, command.shared ? *command.shared : command.own);
    }
    return absl::OkStatus();
  }

  uint64_t Write(const server::HeldOutboxes::Records& records) {
    for (const auto& [name, record] : records) {
      if (record) written_bytes_ += record->ByteSizeLong();
      failure_.Update(record ? metadata_.WriteJob(*record) : Unavailable("the job has ended"));
    }
    return ++ticket_;
  }

  void SendDraft(const server::CopyOrder& order) {
    const v1::RecordCopy draft = server::CopyOf(order.record, /*is_draft=*/true);
    for (const PeerId daemon : order.daemons) {
      drafts_.emplace_back(daemon, draft.summary().last_change());
    }
  }

  void Answer(PeerId daemon, const v1::DaemonCommand& command) {
    v1::DaemonMessage answer;
    *answer.mutable_stamp() = command.stamp();
    if (command.has_create_shard()) {
      answer.mutable_shard_created();
    } else if (command.has_measure()) {
      server::ExactSum squares;
      squares.Add(1);
      v1::Measurement& measurement = *answer.mutable_measurement();
      measurement.mutable_sum_of_squares()->Add(squares.limbs.begin(), squares.limbs.end());
      *measurement.mutable_pushed() = all_;
    } else if (command.confirm()) {
      answer.set_confirmed(true);
    } else {
      return;
    }
    cluster_.OnDaemon(daemon, answer);
  }

  server::EtcdMetadata metadata_;
  server::Cluster cluster_;
  server::HeldOutboxes held_{{.submit = [this](const auto& records) { return Write(records); },
                              .send_draft = [this](const auto& order) { SendDraft(order); },
                              .deliver = [](const server::Outbox&) {}}};
  std::vector<std::pair<PeerId, v1::Stamp>> drafts_;
  uint64_t ticket_ = 0;
  absl::Status failure_;
  const v1::TensorSet all_;
  v1::Stamp stamp_;
  uint64_t written_bytes_ = 0;
};

absl::Status Run() {
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;
  ZEROD_ASSIGN_OR_RETURN(const Address address, Address::Parse(absl::GetFlag(FLAGS_etcd)));
  server::EtcdClient etcd({.members = {address}}, absl::Seconds(10));
  const std::string leader = etcd.Key(server::kLeaderKey);
  server::EtcdTransaction win;
  ZEROD_RETURN_IF_ERROR(
      etcd.Commit(win.Put(leader, "").Put(etcd.Key(server::kSequenceKey), "")).status());
  ZEROD_ASSIGN_OR_RETURN(const server::EtcdClient::Reading won, etcd.Get(leader));

  const JobSpec spec = TrillionParameters();
  Rehearsal rehearsal(etcd, won.revision, spec);
  const Clock::time_point began = Clock::now();
  ZEROD_RETURN_IF_ERROR(rehearsal.Create(spec));
  const Clock::time_point created = Clock::now();
  const uint64_t creation_bytes = rehearsal.TakeWrittenBytes();
  const uint32_t steps = absl::GetFlag(FLAGS_steps);
  for (uint32_t step = 0; step < steps; ++step) ZEROD_RETURN_IF_ERROR(rehearsal.Step());
  const Seconds stepping = Clock::now() - created;

  ZEROD_ASSIGN_OR_RETURN(const auto contents, server::EtcdMetadata(etcd, won.revision).Read());
  const std::vector<v1::StoredJob>& jobs = contents.jobs;
  if (jobs.size() != 1 || jobs[0].parked().progress().step() != steps) {
    return absl::DataLossError("etcd does not have the job's last step");
  }
  int64_t parameters = 0;
  for (const TensorSpec& tensor : spec.tensors) parameters += tensor.shape[0] * tensor.shape[1];
  std::cout << R"({"parameters": )" << parameters << R"(, "tensors": )" << spec.tensors.size()
            << R"(, "shards": )" << jobs[0].parked().shards_size() << R"(, "creation_bytes": )"
            << creation_bytes << R"(, "creation_s": )" << Seconds(created - began).count()
            << R"(, "step_bytes": )" << rehearsal.TakeWrittenBytes() / steps << R"(, "step_s": )"
            << stepping.count() / steps << "}\n";
  return absl::OkStatus();
}

}  // namespace
}  // namespace zerod::benchmarks

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  const absl::Status status = zerod::benchmarks::Run();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
