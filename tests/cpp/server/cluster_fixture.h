// Plays the peers of a Cluster by hand, and keeps what it tells them.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>

#include "common/protocol.h"
#include "server/coordinator/cluster.h"
#include "tests/cpp/checks.h"
#include "tests/cpp/commands.h"
#include "tests/cpp/specs.h"

namespace zerod::test {

using server::PeerId;

inline constexpr absl::Duration kLease = absl::Seconds(8);
inline constexpr absl::Duration kStepTimeout = absl::Seconds(60);
inline constexpr absl::Duration kTick = absl::Milliseconds(500);

// Its job has the trainable tensors t0 and t1, and the buffer t2.
inline v1::Attach AttachOf(uint32_t rank, uint32_t min_trainers, const std::string& launch = "a") {
  v1::Attach attach;
  attach.set_protocol_version(kProtocolVersion);
  attach.set_job("job");
  *attach.mutable_spec() = Spec({{{8}, 2}, {{8}, 2}, {{2}, 0, kBuffer}});
  attach.set_launch(launch);
  attach.set_min_trainers(min_trainers);
  attach.set_step_timeout_s(absl::ToDoubleSeconds(kStepTimeout));
  attach.set_rank(rank);
  attach.set_host("host");
  attach.set_pid(100 + rank);
  return attach;
}

inline v1::Commit CommitOf(double lr = 1, double max_norm = 0, const std::string& state = "") {
  v1::Commit commit;
  commit.add_groups()->mutable_sgd()->set_lr(lr);
  commit.set_max_norm(max_norm);
  commit.set_client_state(state);
  return commit;
}

inline v1::DaemonMessage HelloOf(PeerId peer, uint64_t memory_bytes = uint64_t{1} << 30) {
  v1::DaemonMessage message;
  v1::Hello& hello = *message.mutable_hello();
  hello.set_protocol_version(kProtocolVersion);
  hello.mutable_endpoint()->set_daemon_id(absl::StrCat("id", peer));
  hello.mutable_endpoint()->set_address(absl::StrCat("unix:d", peer));
  hello.set_memory_budget_bytes(memory_bytes);
  hello.set_host("host");
  hello.add_checkpoint_roots("/root");
  hello.set_simd_target("none");
  return message;
}

inline v1::Measurement MeasurementOf(float squares, const Ids& pushed, const Ids& not_finite = {}) {
  server::ExactSum sum;
  sum.Add(squares);
  v1::Measurement measurement;
  measurement.mutable_sum_of_squares()->Add(sum.limbs.begin(), sum.limbs.end());
  *measurement.mutable_pushed() = SetOf(pushed);
  *measurement.mutable_not_finite() = SetOf(not_finite);
  return measurement;
}

// Two daemons have joined. They create shards at once, and measure when told to.
class ClusterFixture : public testing::Test {
 protected:
  struct Peer {
    bool is_daemon = false;
    bool frozen = false;
    v1::Stamp stamp;
    std::deque<v1::CoordinatorMessage> inbox;  // without replies to heartbeats
    v1::HeartbeatReply heartbeat_reply;
    std::vector<v1::DaemonCommand> commands;  // without pings
    std::vector<v1::ReaderEvent> events;
    std::optional<absl::Status> end;
  };

  explicit ClusterFixture(bool expire_idle = true)
      : cluster_({kLease, expire_idle}, new_id_), daemons_{Join(), Join()} {}

  // The coordinator crashes, and one that keeps records takes its place. It has no jobs or daemons.
  void Restart(const server::ClusterOptions& options = {}) {
    for (auto& [id, peer] : peers_) peer.end = absl::UnavailableError("the coordinator has gone");
    daemons_.clear();
    std::destroy_at(&cluster_);
    std::construct_at(&cluster_, server::Leases{kLease}, new_id_, /*is_durable=*/true, "", options);
  }

  PeerId Open(const Caller& caller = {}) {
    const PeerId peer = peers_.size() + 1;
    peers_[peer];
    cluster_.OnOpened(peer, caller);
    return peer;
  }

  PeerId Join() {
    const PeerId peer = Open();
    peers_[peer].is_daemon = true;
    Say(peer, HelloOf(peer));
    return peer;
  }

  void Say(PeerId daemon, const v1::DaemonMessage& message) {
    cluster_.OnDaemon(daemon, message);
    Deliver();
  }

  void Say(PeerId reader, const v1::ReaderMessage& message) {
    cluster_.OnReader(reader, message);
    Deliver();
  }

  // Adds the stamp that the trainer last got, unless the message has one.
  void Say(PeerId trainer, v1::TrainerMessage message) {
    Must(End(trainer));
    if (!message.has_stamp()) *message.mutable_stamp() = peers_[trainer].stamp;
    cluster_.OnTrainer(trainer, message);
    Deliver();
  }

  PeerId Attach(const v1::Attach& attach, const Caller& caller = {}) {
    const PeerId peer = Open(caller);
    v1::TrainerMessage message;
    *message.mutable_attach() = attach;
    Say(peer, message);
    return peer;
  }

  // A launch that has been admitted, with its inboxes read.
  std::vector<PeerId> Gather(uint32_t count) {
    std::vector<PeerId> trainers;
    trainers.reserve(count);
    for (uint32_t rank = 0; rank < count; ++rank) trainers.push_back(Attach(AttachOf(rank, count)));
    for (PeerId trainer : trainers) EXPECT_TRUE(Next(trainer).has_admitted());
    return trainers;
  }

  // The same, after the first weights were written.
  std::vector<PeerId> Start(uint32_t count) {
    std::vector<PeerId> trainers = Gather(count);
    for (PeerId trainer : trainers) Offer(trainer, {0, 1, 2});
    EXPECT_TRUE(Next(trainers[0]).has_write_grant());
    EndWrite(trainers[0]);
    for (PeerId trainer : trainers) EXPECT_TRUE(Next(trainer).has_written());
    return trainers;
  }

  void Offer(PeerId trainer, const Ids& tensors) {
    v1::TrainerMessage message;
    *message.mutable_begin_write()->mutable_tensors() = SetOf(tensors);
    Say(trainer, message);
  }

  void EndWrite(PeerId trainer) {
    v1::TrainerMessage message;
    message.mutable_end_write();
    Say(trainer, message);
  }

  void Seal(PeerId trainer, const std::optional<v1::Commit>& commit = CommitOf(),
            double weight = 1) {
    v1::TrainerMessage message;
    message.mutable_seal()->set_weight(weight);
    if (commit) *message.mutable_seal()->mutable_commit() = *commit;
    Say(trainer, message);
  }

  void Commit(PeerId trainer, const v1::Commit& commit = CommitOf()) {
    v1::TrainerMessage message;
    *message.mutable_commit() = commit;
    Say(trainer, message);
  }

  void Leave(PeerId trainer, bool pushed = false) {
    v1::TrainerMessage message;
    message.mutable_leave()->set_pushed(pushed);
    Say(trainer, message);
  }

  void Lose(PeerId peer) {
    cluster_.Lose(peer, absl::UnavailableError("it crashed"));
    Deliver();
  }

  absl::Status Delete(const std::string& name, bool force) {
    v1::DeleteJobRequest request;
    request.set_name(name);
    request.set_force(force);
    absl::Status status = cluster_.DeleteJob(request);
    Deliver();
    return status;
  }

  v1::DaemonMessage AnswerToMeasure(const v1::Measurement& measurement) {
    EXPECT_TRUE(LastCommand().has_measure());
    v1::DaemonMessage message;
    *message.mutable_stamp() = LastCommand().stamp();
    *message.mutable_measurement() = measurement;
    return message;
  }

  // Both daemons answer. By default the sum has the norm 10.
  void Measure(const v1::Measurement& first = MeasurementOf(36, {0}),
               const v1::Measurement& second = MeasurementOf(64, {0, 1})) {
    Say(daemons_[0], AnswerToMeasure(first));
    Say(daemons_[1], AnswerToMeasure(second));
  }

  // Time passes, and the peers that are not frozen keep their leases.
  void Pass(absl::Duration time) {
    for (; time > absl::ZeroDuration(); time -= kTick) {
      cluster_.Tick(kTick);
      Deliver();
      for (const auto& [id, peer] : peers_) {
        if (peer.frozen || peer.end || peer.is_daemon) continue;
        v1::TrainerMessage heartbeat;
        heartbeat.mutable_heartbeat();
        Say(id, heartbeat);
      }
    }
  }

  // An empty message if there is none.
  v1::CoordinatorMessage Next(PeerId trainer) {
    if (Quiet(trainer)) return {};
    v1::CoordinatorMessage message = peers_[trainer].inbox.front();
    peers_[trainer].inbox.pop_front();
    return message;
  }

  bool Quiet(PeerId trainer) { return peers_[trainer].inbox.empty(); }
  // OK while the stream is open.
  absl::Status End(PeerId peer) { return peers_[peer].end.value_or(absl::OkStatus()); }
  const v1::DaemonCommand& LastCommand() { return peers_[daemons_[0]].commands.back(); }
  v1::JobStatus Job() const { return cluster_.Describe().jobs().at(0); }
  int Jobs() const { return cluster_.Describe().jobs_size(); }

  int last_id_ = 0;
  const server::NewId new_id_ = [this] { return std::to_string(++last_id_); };
  server::Cluster cluster_;
  v1::StoredJob whole_record_;  // the last one that had the shards' spec and placement
  std::map<PeerId, Peer> peers_;
  std::vector<PeerId> daemons_;

 private:
  void Deliver() {
    const server::Outbox outbox = cluster_.Flush();
    for (const auto& [name, record] : outbox.records) {
      if (record && record->parked().has_spec()) whole_record_ = *record;
    }
    for (const auto& [id, message] : outbox.to_trainers) {
      Peer& peer = peers_.at(id);
      if (message.has_stamp()) peer.stamp = message.stamp();
      if (message.has_heartbeat_reply()) {
        peer.heartbeat_reply = message.heartbeat_reply();
      } else {
        peer.inbox.push_back(message);
      }
    }
    for (const auto& [ids, message] : outbox.to_many_trainers) {
      for (PeerId id : ids) {
        peers_.at(id).stamp = message.stamp();
        peers_.at(id).inbox.push_back(message);
      }
    }
    for (const auto& [id, event] : outbox.to_readers) peers_.at(id).events.push_back(event);
    for (const auto& [id, status] : outbox.ended) peers_.at(id).end = status;
    for (const auto& [id, command] : CommandsOf(outbox)) {
      if (!command.has_ping()) peers_.at(id).commands.push_back(command);
    }
    for (const auto& [id, command] : CommandsOf(outbox)) {
      if (peers_.at(id).frozen || peers_.at(id).end) continue;
      v1::DaemonMessage answer;
      *answer.mutable_stamp() = command.stamp();
      if (command.has_ping()) answer.mutable_usage();
      if (command.has_create_shard()) answer.mutable_shard_created();
      if (command.confirm()) answer.set_confirmed(true);
      if (answer.body_case() != v1::DaemonMessage::BODY_NOT_SET) Say(id, answer);
    }
  }
};

}  // namespace zerod::test
