// An outbox's commands as the daemons would parse them.
#pragma once

#include <utility>
#include <vector>

#include "server/coordinator/outbox.h"

namespace zerod::test {

inline std::vector<std::pair<server::PeerId, v1::DaemonCommand>> CommandsOf(
    const server::Outbox& outbox) {
  std::vector<std::pair<server::PeerId, v1::DaemonCommand>> commands;
  commands.reserve(outbox.to_daemons.size());
  for (const auto& [peer, command] : outbox.to_daemons) {
    commands.emplace_back(peer, command.shared ? *command.shared : v1::DaemonCommand())
        .second.MergeFrom(command.own);
  }
  return commands;
}

}  // namespace zerod::test
