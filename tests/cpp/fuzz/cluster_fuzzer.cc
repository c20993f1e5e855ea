// The request handlers: plays a ClusterInput into a Cluster, as CoordinatorService would.
#include <array>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/strings/str_format.h"
#include "server/coordinator/cluster.h"
#include "server/exact_sum.h"
#include "server/metadata/metadata.h"
#include "tests/cpp/commands.h"
#include "tests/cpp/fuzz/cluster_seeds.h"
#include "tests/cpp/fuzz/cluster_witness.h"
#include "tests/cpp/fuzz/fuzzer.h"

namespace zerod::fuzz {
namespace {

using server::Cluster;
using server::PeerId;
using Event = ClusterInput::Event;

constexpr size_t kPeersOfEachRole = 4;
constexpr uint32_t kMostTicks = 25;
// Peers that only answer soon have nothing more to say.
constexpr int kMostRoundsOfAnswers = 100;

const Caller& Admin() { return Callers()[ClusterInput::TOKEN_ADMIN]; }

template <typename List>
auto& At(List& list, uint32_t index) {
  return list[index % list.size()];
}

// A process, with one stream after another.
template <typename Message>
struct Peer {
  PeerId id = 0;  // while it has no stream
  Caller caller;
  bool is_frozen = false;
  v1::Stamp stamp;
  std::deque<Message> owed;
  Message greeting;  // with which it would begin its next stream
};
using Trainer = Peer<v1::TrainerMessage>;
using Reader = Peer<v1::ReaderMessage>;
using Daemon = Peer<v1::DaemonMessage>;

std::optional<v1::SnapshotReport> ReportOn(const v1::SnapshotCommand& command) {
  if (command.has_release()) return std::nullopt;
  v1::SnapshotReport report;
  report.set_snapshot(command.snapshot());
  if (command.has_pin()) report.set_pinned(true);
  if (command.has_write_part()) report.mutable_part()->set_part(command.write_part().part());
  if (command.has_publish()) report.set_published(true);
  return report;
}

void Hear(Daemon& daemon, const v1::DaemonCommand& command) {
  if (command.has_stamp()) daemon.stamp = command.stamp();
  server::ExactSum one;
  one.Add(1);
  v1::DaemonMessage answer;
  if (command.has_ping()) answer.mutable_usage();
  if (command.has_create_shard() || command.replace_shard().commit()) {
    answer.mutable_shard_created();
  }
  if (command.has_measure()) {
    answer.mutable_measurement()->mutable_sum_of_squares()->Add(one.limbs.begin(), one.limbs.end());
    answer.mutable_measurement()->mutable_pushed()->set_bits("\1");
  }
  if (command.has_probe()) {
    v1::TensorNorms::Part& part = *answer.mutable_tensor_norms()->add_parts();
    part.mutable_weight_squares()->Add(one.limbs.begin(), one.limbs.end());
    *part.mutable_direction_squares() = part.weight_squares();
  }
  if (command.has_park()) {
    answer.set_parked(true);
    *daemon.greeting.mutable_hello()->add_parked() = command.stamp();
  }
  if (const auto report = command.has_snapshot() ? ReportOn(command.snapshot()) : std::nullopt) {
    *answer.mutable_snapshot() = *report;
  }
  if (command.has_assign_roles()) answer.set_filled(true);
  *answer.mutable_stamp() = command.stamp();
  if (answer.body_case() != v1::DaemonMessage::BODY_NOT_SET) daemon.owed.push_back(answer);
  answer.set_confirmed(true);
  if (command.confirm()) daemon.owed.push_back(std::move(answer));
}

void Hear(Trainer& trainer, const v1::CoordinatorMessage& message) {
  if (message.has_stamp()) trainer.stamp = message.stamp();
  if (message.has_write_grant()) trainer.owed.emplace_back().mutable_end_write();
  if (!message.has_admitted() && !message.amended().has_admitted()) return;
  const auto& admitted = message.has_admitted() ? message.admitted() : message.amended().admitted();
  v1::Attach& attach = *trainer.greeting.mutable_attach();
  attach.set_cohort(admitted.cohort());
  TensorSet unwritten(admitted.unwritten());
  for (int id = 0; admitted.needs_weights() && id < attach.spec().tensors_size(); ++id) {
    unwritten.Add(id);
  }
  if (unwritten.Empty()) return;
  *trainer.owed.emplace_back().mutable_begin_write()->mutable_tensors() = unwritten.ToProto();
}

void Hear(Reader& reader, const v1::ReaderEvent& event) {
  if (event.has_wants_states()) reader.owed.emplace_back().mutable_states()->set_user_state("u");
  if (const auto report = event.has_command() ? ReportOn(event.command()) : std::nullopt) {
    *reader.owed.emplace_back().mutable_report() = *report;
  }
}

v1::DaemonMessage FirstHello(size_t index) {
  v1::DaemonMessage message;
  v1::Hello& hello = *message.mutable_hello();
  hello.set_protocol_version(kProtocolVersion);
  hello.mutable_endpoint()->set_daemon_id(absl::StrCat("d", index));
  hello.mutable_endpoint()->set_address(absl::StrCat("unix:d", index));
  hello.mutable_endpoint()->set_is_coordinator(index == 0);
  hello.set_memory_budget_bytes(uint64_t{1} << 30);
  hello.set_host("host");
  hello.set_simd_target("none");
  hello.add_checkpoint_roots("/saves");
  hello.set_has_state_directory(true);
  return message;
}

void ExpandHome(const Caller& caller, std::string& directory) {
  if (directory.starts_with('~')) directory.replace(0, 1, "/saves/" + caller.name);
}

class Play {
 public:
  explicit Play(const ClusterInput& input)
      : leases_{input.has_long_leases() ? absl::Hours(1) : absl::Seconds(8), input.expires_idle()} {
    for (size_t i = 0; i < daemons_.size(); ++i) daemons_[i].greeting = FirstHello(i);
    Restart();
  }

  void Perform(const Event& event) {
    const Caller& caller = At(Callers(), event.token());
    switch (event.action_case()) {
      case Event::kTrainer:
        Say(At(trainers_, event.peer()), event.trainer(), event.answers(), caller);
        break;
      case Event::kReader:
        Say(At(readers_, event.peer()), event.reader(), event.answers(), caller);
        break;
      case Event::kDaemon:
        Say(At(daemons_, event.peer()), event.daemon(), event.answers(), Admin());
        break;
      case Event::kLose:
        WithPeer(event.lose(), event.peer(), [&](auto& peer) { Lose(peer); });
        break;
      case Event::kFreeze:
        WithPeer(event.freeze(), event.peer(), [](auto& peer) { peer.is_frozen ^= true; });
        break;
      case Event::kTicks:
        for (uint32_t tick = 0; tick < std::min(event.ticks(), kMostTicks); ++tick) Tick();
        break;
      case Event::kDeleteJob:
        DeleteJob(event.delete_job(), caller);
        break;
      case Event::kDrain:
        cluster_->Drain(event.drain()).IgnoreError();
        Flush(Admin());
        break;
      case Event::kRestart:
        Restart();
        break;
      case Event::ACTION_NOT_SET:
        break;
    }
    if (!event.holds_answers()) GiveAnswers();
    witness_.See(cluster_->Describe(caller), caller);
  }

  // Whatever has happened, an admin can clear it all away.
  void Finish() {
    for (const Caller& caller : Callers()) witness_.See(cluster_->Describe(caller), caller);
    for (Trainer& trainer : trainers_) Lose(trainer);
    for (Reader& reader : readers_) Lose(reader);
    const v1::ClusterStatus status = cluster_->Describe();
    for (const v1::JobStatus& job : status.jobs()) {
      Require(job.trainers().empty(), "job ", job.name(), " keeps a trainer that was lost");
      v1::DeleteJobRequest request;
      request.set_name(job.name());
      DeleteJob(request, Admin());
    }
    Require(cluster_->Describe().jobs().empty(), "a job cannot be deleted");
    Require(!cluster_->IsNeeded(), "a cluster without jobs is needed");
    Require(records_.empty(), "a restart would bring back a job that is gone");
  }

 private:
  template <typename Visit>
  void WithPeer(ClusterInput::Role role, uint32_t index, const Visit& visit) {
    if (role == ClusterInput::ROLE_TRAINER) visit(At(trainers_, index));
    if (role == ClusterInput::ROLE_READER) visit(At(readers_, index));
    if (role == ClusterInput::ROLE_DAEMON) visit(At(daemons_, index));
  }

  template <typename Visit>
  void ForEachPeer(const Visit& visit) {
    for (Daemon& daemon : daemons_) visit(daemon);
    for (Trainer& trainer : trainers_) visit(trainer);
    for (Reader& reader : readers_) visit(reader);
  }

  template <typename Message>
  void Say(Peer<Message>& peer, const Message& given, bool answers, const Caller& caller) {
    Message message;
    if (answers && peer.id == 0) message = peer.greeting;
    if (answers && !peer.owed.empty()) {
      message = std::move(peer.owed.front());
      peer.owed.pop_front();
    }
    message.MergeFrom(given);
    // A greeting that is kept bears its first caller's name, so it goes with that token.
    if (peer.id == 0 && !(answers && peer.greeting.ByteSizeLong() > 0)) peer.caller = caller;
    Send(peer, std::move(message));
  }

  // Returns whether it had no stream.
  template <typename Message>
  bool Connect(Peer<Message>& peer, ClusterInput::Role role) {
    if (peer.id != 0) return false;
    peer.id = ++last_peer_;
    witness_.OnOpened(peer.id, role, peer.caller);
    cluster_->OnOpened(peer.id, peer.caller);
    return true;
  }

  void Send(Trainer& trainer, v1::TrainerMessage message) {
    if (message.has_attach()) {
      v1::Attach& attach = *message.mutable_attach();
      attach.set_host(trainer.caller.name);
      if (attach.has_periodic_save()) {
        ExpandHome(trainer.caller, *attach.mutable_periodic_save()->mutable_directory());
      }
      witness_.NoteJobs(cluster_->Describe());
    }
    if (Connect(trainer, ClusterInput::ROLE_TRAINER)) trainer.greeting = message;
    if (!message.has_stamp()) *message.mutable_stamp() = trainer.stamp;
    cluster_->OnTrainer(trainer.id, message);
    Flush(trainer.caller);
  }

  void Send(Reader& reader, v1::ReaderMessage message) {
    if (message.open().has_save()) {
      ExpandHome(reader.caller, *message.mutable_open()->mutable_save()->mutable_directory());
    }
    Connect(reader, ClusterInput::ROLE_READER);
    cluster_->OnReader(reader.id, message);
    Flush(reader.caller);
  }

  void Send(Daemon& daemon, v1::DaemonMessage message) {
    daemon.caller = Admin();
    if (Connect(daemon, ClusterInput::ROLE_DAEMON)) daemon.greeting.mutable_hello()->clear_parked();
    if (!message.has_stamp()) *message.mutable_stamp() = daemon.stamp;
    cluster_->OnDaemon(daemon.id, message);
    Flush(daemon.caller);
  }

  template <typename Message>
  void Lose(Peer<Message>& peer) {
    if (peer.id == 0) return;
    cluster_->Lose(peer.id, absl::UnavailableError("its connection closed"));
    Flush(peer.caller);
    Require(peer.id == 0, "a stream that was lost is not ended");
  }

  void GiveAnswers() {
    for (int round = 0; round < kMostRoundsOfAnswers; ++round) {
      bool is_quiet = true;
      ForEachPeer([&](auto& peer) {
        if (peer.is_frozen || peer.owed.empty()) return;
        is_quiet = false;
        Say(peer, {}, /*answers=*/true, peer.caller);
      });
      if (is_quiet) return;
    }
    Violate("the coordinator and its peers never come to rest");
  }

  void Tick() {
    now_ += leases_.lease / 4;
    cluster_->Tick(leases_.lease / 4);
    Flush(Admin());
    for (Trainer& trainer : trainers_) {
      if (trainer.id != 0 && !trainer.is_frozen) trainer.owed.emplace_back().mutable_heartbeat();
    }
    for (Reader& reader : readers_) {
      if (reader.id != 0 && !reader.is_frozen) reader.owed.emplace_back().mutable_heartbeat();
    }
    GiveAnswers();
  }

  void DeleteJob(const v1::DeleteJobRequest& request, const Caller& caller) {
    const v1::ClusterStatus own = cluster_->Describe(caller);
    const bool is_deleted = cluster_->DeleteJob(request, caller).ok();
    Require(!is_deleted || std::ranges::count(own.jobs(), request.name(), &v1::JobStatus::name) > 0,
            caller.name, " deletes a job that it cannot see");
    Flush(caller);
  }

  void Restart() {
    ForEachPeer([](auto& peer) { HangUp(peer); });
    cluster_ = std::make_unique<Cluster>(
        leases_, [this] { return absl::StrFormat("%016x", ++last_id_); }, /*is_durable=*/true, "0",
        server::ClusterOptions{.max_jobs = 3, .now = [this] { return now_; }});
    for (const auto& [name, record] : records_) RequireOk(cluster_->Restore(record));
    Flush(Admin());
  }

  template <typename Message>
  static void HangUp(Peer<Message>& peer) {
    peer.id = 0;
    peer.owed.clear();
  }

  void Flush(const Caller& actor) {
    const server::Outbox outbox = cluster_->Flush();
    witness_.See(outbox, actor);
    for (const auto& [name, record] : outbox.records) {
      record ? server::Supersede(records_[name], *record) : void(records_.erase(name));
    }
    const auto tell = [](auto& peers, PeerId id, const auto& message) {
      for (auto& peer : peers) {
        if (id != 0 && peer.id == id) Hear(peer, message);
      }
    };
    for (const auto& [id, command] : test::CommandsOf(outbox)) tell(daemons_, id, command);
    for (const auto& [id, message] : outbox.to_trainers) tell(trainers_, id, message);
    for (const auto& [ids, message] : outbox.to_many_trainers) {
      for (const PeerId id : ids) tell(trainers_, id, message);
    }
    for (const auto& [id, event] : outbox.to_readers) tell(readers_, id, event);
    for (const auto& end : outbox.ended) {
      ForEachPeer([&](auto& peer) {
        if (peer.id == end.first) HangUp(peer);
      });
    }
  }

  const server::Leases leases_;
  absl::Duration now_;
  uint64_t last_id_ = 0;
  PeerId last_peer_ = 0;
  std::map<std::string, v1::StoredJob> records_;
  std::unique_ptr<Cluster> cluster_;
  Witness witness_;
  std::array<Trainer, kPeersOfEachRole> trainers_;
  std::array<Reader, kPeersOfEachRole> readers_;
  std::array<Daemon, kPeersOfEachRole> daemons_;
};

}  // namespace

Target MakeTarget() {
  return {ClusterSeeds(), [](const google::protobuf::Message& message) {
            const auto& input = static_cast<const ClusterInput&>(message);
            Play play(input);
            for (const Event& event : input.events()) play.Perform(event);
            play.Finish();
          }};
}

}  // namespace zerod::fuzz
