// What the coordinator's state machines want done. They do no I/O and read no clock themselves.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "server/log.h"
#include "zerod/v1/coordinator.pb.h"
#include "zerod/v1/reader.pb.h"
#include "zerod/v1/state.pb.h"

namespace zerod::server {

// Names one Train, Read or Join stream. An id is never reused.
using PeerId = uint64_t;

// A DaemonCommand in two parts. The part that many daemons share is stored and serialized only
// once, since it may hold a whole job's spec.
struct Command {
  v1::DaemonCommand own;  // It is merged into `shared`.
  std::shared_ptr<const v1::DaemonCommand> shared = nullptr;
};

// An order to send a copy of a job's record to its daemons.
struct CopyOrder {
  std::vector<PeerId> daemons;
  v1::StoredJob record;
  // The record's index in Outbox::records, if it is a step's delta and no daemon of the job is
  // absent. That record may be abridged once all daemons have a draft.
  std::optional<size_t> step_record = std::nullopt;
};

// The caller must act on the fields in their order.
struct Outbox {
  template <typename... Parts>
  void Note(LogLevel level, const Parts&... parts) {
    log.emplace_back(level, absl::StrCat(parts...));
  }

  v1::DaemonCommand& To(PeerId daemon) {
    return to_daemons.emplace_back(daemon, Command()).second.own;
  }

  v1::CoordinatorMessage& ToTrainer(PeerId trainer) {
    return to_trainers.emplace_back(trainer, v1::CoordinatorMessage()).second;
  }

  v1::CoordinatorMessage& ToTrainer(PeerId trainer, const v1::Stamp& stamp) {
    v1::CoordinatorMessage& message = ToTrainer(trainer);
    *message.mutable_stamp() = stamp;
    return message;
  }

  // Whether the outbox holds nothing besides records.
  bool IsSilent() const {
    return copies.empty() && to_daemons.empty() && to_trainers.empty() &&
           to_many_trainers.empty() && to_readers.empty() && ended.empty() && log.empty();
  }

  // The records to make durable, by job name. An entry without a value removes the job's record.
  std::vector<std::pair<std::string, std::optional<v1::StoredJob>>> records;
  std::vector<CopyOrder> copies;
  std::vector<std::pair<PeerId, Command>> to_daemons;
  std::vector<std::pair<PeerId, v1::CoordinatorMessage>> to_trainers;
  // These messages are too large to copy for each trainer.
  std::vector<std::pair<std::vector<PeerId>, v1::CoordinatorMessage>> to_many_trainers;
  std::vector<std::pair<PeerId, v1::ReaderEvent>> to_readers;
  // Streams to end. Nothing more from these peers may be passed on.
  std::vector<std::pair<PeerId, absl::Status>> ended;
  std::vector<std::pair<LogLevel, std::string>> log;
};

}  // namespace zerod::server
