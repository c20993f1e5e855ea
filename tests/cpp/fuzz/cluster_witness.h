// Sees all that a Cluster tells its peers, and holds it to what must be so whatever they send.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "common/layout.h"
#include "common/security/tokens.h"
#include "server/coordinator/outbox.h"
#include "tests/cpp/fuzz/inputs.pb.h"
#include "zerod/v1/admin.pb.h"

namespace zerod::fuzz {

// In the order of ClusterInput.Token. No input has these names, so they mark their holders' data.
const std::array<Caller, 3>& Callers();

class Witness {
 public:
  void OnOpened(server::PeerId peer, ClusterInput::Role role, const Caller& caller);
  // Before an Attach. `status` is an admin's.
  void NoteJobs(const v1::ClusterStatus& status);
  // `actor` caused it.
  void See(const server::Outbox& outbox, const Caller& actor);
  void See(const v1::ClusterStatus& status, const Caller& caller) const;

 private:
  struct Stream {
    ClusterInput::Role role;
    Caller caller;
  };
  struct Job {
    std::string owner;
    std::optional<Layout> successor;
    Layout layout;
    // By the stamp's attempt.
    std::map<uint64_t, std::tuple<v1::Outcome, uint64_t>> decisions;
  };

  void SeeCommand(server::PeerId daemon, const v1::DaemonCommand& command, const Caller& actor);
  void SeeCreation(const v1::Stamp& stamp, const v1::CreateShard& create, const Caller& actor);
  void SeeMessage(server::PeerId trainer, const v1::CoordinatorMessage& message);
  void SeeEvent(server::PeerId reader, const v1::ReaderEvent& event) const;
  void CheckDelivery(server::PeerId peer, ClusterInput::Role role,
                     const google::protobuf::Message& message, const v1::Stamp& stamp) const;

  std::map<server::PeerId, Stream> streams_;
  std::map<std::string, std::string> owner_by_name_;
  std::map<server::PeerId, uint64_t> attempt_of_;  // as each trainer last heard it
  std::map<std::string, Job> jobs_;                // by id
  std::map<std::pair<server::PeerId, std::string>, v1::Stamp> shard_stamps_;
};

}  // namespace zerod::fuzz
