// The state that a job's parts share, so that a test can build any of them without a Job.
#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "server/coordinator/job/context.h"
#include "server/coordinator/placement/planner.h"
#include "tests/cpp/checks.h"
#include "tests/cpp/commands.h"
#include "tests/cpp/server/cluster_fixture.h"

namespace zerod::test {

// The job has the tensors of AttachOf, and a shard on each daemon, but its chunks are not placed.
inline server::JobSetup SetupOn(std::initializer_list<PeerId> daemons) {
  server::JobSetup setup{
      .name = "job", .id = "id", .spec = AttachOf(0, 1).spec(), .leases = {kLease}};
  setup.layout = Must(Layout::Create(setup.spec));
  for (const PeerId daemon : daemons) {
    setup.shards.push_back({.daemon = daemon});
    *setup.placement.add_daemons() = HelloOf(daemon).hello().endpoint();
  }
  return setup;
}

// The job begins on the daemons 1 and 2, in the phase kComputing, without trainers or weights.
class JobComponentsTest : public testing::Test {
 protected:
  using Lines = std::vector<std::string>;
  using Peers = std::vector<PeerId>;
  using TrainerState = server::Trainer::State;

  static constexpr uint64_t kAmpleBytes = uint64_t{1} << 34;

  // Makes this daemon one of those that the planner may choose from.
  void AddCandidate(PeerId daemon) {
    candidates_.push_back({.daemon = daemon,
                           .endpoint = HelloOf(daemon).hello().endpoint(),
                           .free_bytes = kAmpleBytes});
  }

  // Places the job's chunks on the daemons 1 and 2, and ends its first write round.
  void PlaceAndWrite(uint32_t replicas = 1, bool is_journaled = false) {
    AddCandidate(1);
    AddCandidate(2);
    server::JobSetup setup = SetupOn({});
    setup.placement.set_replicas(replicas);
    setup.is_durable = setup.is_journaled = is_journaled;
    Must(server::PlaceJob(setup, {.trainers = 1}, context_.candidates_for));
    shards_.Replace(std::move(setup));
    ledger_.FinishWrite({}, std::nullopt);
  }

  server::Trainer& AddMember(PeerId peer) {
    Must(membership_.Arrive(peer, AttachOf(peer, 1)));
    return *membership_.Admit().at(0);
  }

  // Returns "DAEMON BODY" for each command in the outbox, and empties it.
  Lines Commands() {
    Lines lines;
    for (const auto& [daemon, command] : CommandsOf(std::exchange(outbox_, {}))) {
      const auto* const body =
          v1::DaemonCommand::descriptor()->FindFieldByNumber(command.body_case());
      lines.push_back(absl::StrCat(daemon, " ", body->name(),
                                   command.replace_shard().commit() ? " commit" : ""));
    }
    return lines;
  }

  // Returns the last message in the outbox for this trainer, or an empty one.
  v1::CoordinatorMessage LastTo(PeerId trainer) const {
    v1::CoordinatorMessage last;
    for (const auto& [peer, message] : outbox_.to_trainers) {
      if (peer == trainer) last = message;
    }
    return last;
  }

  // Returns the status with which the outbox ends this peer's stream, or OK if it does not.
  absl::Status EndOf(PeerId peer) const {
    for (const auto& [ended, why] : outbox_.ended) {
      if (ended == peer) return why;
    }
    return absl::OkStatus();
  }

  static Peers PeersOf(const std::vector<server::Trainer*>& trainers) {
    Peers peers;
    peers.reserve(trainers.size());
    for (const server::Trainer* trainer : trainers) peers.push_back(trainer->peer);
    return peers;
  }

  int last_id_ = 0;
  const server::NewId new_id_ = [this] { return std::to_string(++last_id_); };
  server::Outbox outbox_;
  server::FailedLaunches failed_launches_;
  std::vector<server::Candidate> candidates_;
  const server::JobContext context_{
      .failed_launches = failed_launches_,
      .outbox = outbox_,
      .new_id = new_id_,
      .room_on = [](PeerId) { return server::Room{.memory_bytes = kAmpleBytes}; },
      .candidates_for = [this](const server::JobSetup&) { return candidates_; },
      .is_registered = [](const std::string&) { return std::nullopt; }};
  server::JobPhase phase_ = server::JobPhase::kComputing;
  server::Membership membership_{kLease, outbox_};
  server::Ledger ledger_{SetupOn({1, 2}), {}, new_id_, outbox_};
  server::ShardSet shards_{SetupOn({1, 2}), server::Journal(), ledger_.state(), outbox_};
  server::SaveHistory saves_{"job", outbox_};
  server::Readers readers_{shards_.setup(), ledger_.state(), saves_, new_id_, outbox_};
  const server::JobComponent common_{context_, phase_, ledger_, shards_, membership_, readers_};
};

}  // namespace zerod::test
