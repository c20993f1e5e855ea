#include "server/coordinator/readers.h"

#include <algorithm>

#include "common/checkpoint/names.h"
#include "common/messages.h"
#include "common/protocol.h"
#include "common/status.h"

namespace zerod::server {
namespace {

constexpr absl::StatusCode kAborted = absl::StatusCode::kAborted;
// A reader holds up no step for long, so it may be silent for longer than a trainer.
constexpr int kLeasesOfSilence = 6;

}  // namespace

absl::Status Readers::Open(PeerId peer, const v1::OpenRead& open) {
  if (readers_.size() >= 2 * size_t{kMaxTrainers}) {
    return Fail(absl::StatusCode::kResourceExhausted, "the job has too many readers");
  }
  readers_[peer].open = open;
  return absl::OkStatus();
}

void Readers::Advance(bool whole) {
  for (PeerId peer : ReadersOf(0)) {
    Reader& reader = readers_.at(peer);
    if (!whole || reader.open.has_await_saves() || MustAwaitRoom(reader.open.save())) continue;
    if (const absl::Status status = Begin(peer, reader); !status.ok()) Dismiss(peer, status);
  }
  for (auto& [id, snapshot] : snapshots_) {
    if (snapshot.save) AskForStates(*snapshot.save);
  }
  if (const std::optional<uint64_t> id = FirstSave()) return AdvanceSave(*id, snapshots_.at(*id));
  for (PeerId peer : ReadersOf(0)) {
    if (readers_.at(peer).open.has_await_saves()) SendSaved(peer, last_checkpoint_, last_periodic_);
  }
}

absl::Status Readers::Begin(PeerId peer, Reader& reader) {
  if (reader.open.has_save()) return BeginSave(peer, reader);
  ZEROD_ASSIGN_OR_RETURN(
      reader.snapshot,
      Pin(reader.open.read_masters() ? v1::Pin::CONTENTS_MASTERS : v1::Pin::CONTENTS_WEIGHTS));
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> Readers::Pin(v1::Pin::Contents contents) {
  const bool for_save = contents >= v1::Pin::CONTENTS_STATE;
  const size_t alike = std::count_if(snapshots_.begin(), snapshots_.end(), [&](const auto& entry) {
    return entry.second.save.has_value() == for_save;
  });
  if (alike >= (for_save ? kMaxSaves : kMaxSnapshots)) {
    return Fail(absl::StatusCode::kResourceExhausted, "job '", setup_.name, "' has ", alike,
                for_save ? " saves" : " snapshots", " under way, which is the limit");
  }
  Snapshot& snapshot = snapshots_[++last_id_];
  snapshot.stamp = record_.stamp;
  snapshot.step = record_.progress.step();
  v1::SnapshotCommand command;
  command.set_snapshot(last_id_);
  v1::Pin& pin = *command.mutable_pin();
  pin.set_contents(contents);
  pin.set_hold_s(absl::ToDoubleSeconds(step_timeout_ / 2));
  pin.set_stall_s(absl::ToDoubleSeconds(for_save ? kWriterStall : setup_.leases.lease));
  for (size_t shard = 0; shard < setup_.shards.size(); ++shard) {
    snapshot.awaited.insert(shard);
    ToShard(shard, command);
  }
  return last_id_;
}

void Readers::OnReader(PeerId peer, const v1::ReaderMessage& message) {
  Reader& reader = readers_.at(peer);
  reader.silent = absl::ZeroDuration();
  if (message.has_heartbeat()) {
    v1::HeartbeatReply& reply = *To(peer).mutable_heartbeat_reply();
    reply.set_lease_s(absl::ToDoubleSeconds(setup_.leases.lease));
    return FillProgress(reply);
  }
  const auto found = snapshots_.find(reader.snapshot);
  Save* const save =
      found != snapshots_.end() && found->second.save ? &*found->second.save : nullptr;
  if (message.has_states() && save != nullptr && save->states_asked == peer) {
    absl::Status status =
        CheckStates(message.states().client_state(), message.states().user_state());
    status.Update(CheckDescription(message.states().description()));
    status.Update(CheckBuffers(setup_.layout, message.states().buffers()));
    return status.ok() ? TakeStates(*save, peer, message.states()) : Lose(peer, status);
  }
  if (!message.has_report() || save == nullptr || save->client != peer) {
    return Lose(peer, Invalid("the message is empty, unknown, or out of turn"));
  }
  const absl::Status status = CheckRemark("the error", message.report().error().message());
  status.ok() ? OnReport(reader.snapshot, 0, message.report()) : Lose(peer, status);
}

void Readers::OnShard(size_t shard, const v1::SnapshotReport& report) {
  const auto found = snapshots_.find(report.snapshot());
  if (found == snapshots_.end()) return;  // it was released meanwhile
  if (!report.has_error()) return OnReport(report.snapshot(), shard, report);
  // Once it is being published, only the publisher knows whether it succeeds.
  if (found->second.phase == Phase::kPublishing && (shard != 0 || found->second.save->client))
    return;
  Finish(report.snapshot(), Annotate(FromProto(report.error()), setup_.DaemonName(shard)));
}

void Readers::OnReport(uint64_t id, size_t part, const v1::SnapshotReport& report) {
  Snapshot& snapshot = snapshots_.at(id);
  const absl::Status out_of_turn = Fail(absl::StatusCode::kInternal, "a report came out of turn");
  if (report.has_error()) {
    const absl::Status error = FromProto(report.error());
    return Finish(id, error.ok() ? out_of_turn : error);
  }
  const Phase expected = report.has_pinned()      ? Phase::kPinning
                         : report.has_published() ? Phase::kPublishing
                                                  : Phase::kWriting;
  if (snapshot.phase != expected || !snapshot.awaited.contains(part))
    return Finish(id, out_of_turn);
  if (snapshot.save) snapshot.save->stalled = absl::ZeroDuration();
  if (report.has_written_bytes()) {
    snapshot.save->written_bytes[part] = report.written_bytes();
    return;
  }
  snapshot.awaited.erase(part);
  if (report.has_published()) {
    std::string& path = snapshot.save->request.path;
    if (checkpoint::CheckTag(report.tag()).ok())
      path.replace(path.rfind('/') + 1, path.size(), report.tag());
    if (snapshot.save->publish.keep() > 0) RecordPruning(report.warning());
    return Finish(id, absl::OkStatus());
  }
  if (report.has_part()) *snapshot.save->publish.add_parts() = report.part();
  if (report.has_pinned() && snapshot.awaited.empty()) {
    snapshot.phase = Phase::kPinned;
    for (PeerId peer : ReadersOf(id)) SendPinned(peer, id);
  }
}

void Readers::SendPinned(PeerId peer, uint64_t id) {
  const Snapshot& snapshot = snapshots_.at(id);
  v1::Pinned& pinned = *To(peer).mutable_pinned();
  pinned.set_snapshot(id);
  *pinned.mutable_stamp() = snapshot.stamp;
  pinned.set_step(snapshot.step);
  if (readers_.at(peer).open.save().member_id() != 0) return;
  *pinned.mutable_spec() = setup_.spec;
  *pinned.mutable_placement() = setup_.placement;
}

void Readers::Lose(PeerId peer, const absl::Status& why) {
  const uint64_t id = readers_.at(peer).snapshot;
  Dismiss(peer, why);
  const auto found = snapshots_.find(id);
  if (found == snapshots_.end()) return;
  std::optional<Save>& save = found->second.save;
  if (!save || save->client == peer || save->states_owner == peer) {
    return Finish(id, Fail(kAborted, "the process that was writing it was lost: ", why.message()));
  }
  if (save->states_asked == peer) save->states_asked.reset();
}

void Readers::Finish(uint64_t id, const absl::Status& status) {
  const Snapshot snapshot = std::move(snapshots_.extract(id).mapped());
  v1::SnapshotCommand command;
  command.set_snapshot(id);
  command.mutable_release()->set_discard(snapshot.phase == Phase::kWriting &&
                                         !snapshot.save->client);
  for (size_t shard = 0; shard < setup_.shards.size(); ++shard) ToShard(shard, command);
  if (snapshot.save) RecordSave(*snapshot.save, status);
  for (PeerId peer : ReadersOf(id)) {
    snapshot.save ? SendSaved(peer, snapshot.save->request.path, status) : Dismiss(peer, status);
  }
}

void Readers::Tick(absl::Duration elapsed) {
  std::vector<std::pair<PeerId, absl::Status>> lost;
  for (auto& [peer, reader] : readers_) {
    const absl::Duration timeout = absl::Seconds(reader.open.timeout_s());
    if ((reader.silent += elapsed) >= kLeasesOfSilence * setup_.leases.lease) {
      lost.emplace_back(peer,
                        Fail(kAborted, "it was silent for ", absl::FormatDuration(reader.silent)));
    } else if (reader.snapshot == 0 && !reader.open.has_await_saves() &&
               (reader.waited += elapsed) >= timeout) {
      lost.emplace_back(
          peer, Fail(absl::StatusCode::kDeadlineExceeded, "the weights of job '", setup_.name,
                     "' were still being written, moved or awaited after ",
                     absl::FormatDuration(timeout)));
    }
  }
  for (const auto& [peer, why] : lost) {
    if (Has(peer)) Lose(peer, why);
  }
  TickSaves(elapsed);
}

void Readers::EndSnapshots(const absl::Status& why) {
  while (!snapshots_.empty()) Finish(snapshots_.begin()->first, why);
}

void Readers::End(const absl::Status& why) {
  const absl::Status status = why.ok() ? Fail(kAborted, "job '", setup_.name, "' has ended") : why;
  while (!readers_.empty()) Dismiss(readers_.begin()->first, status);
  while (const std::optional<uint64_t> id = FirstSave()) Finish(*id, status);
  snapshots_.clear();
}

void Readers::Dismiss(PeerId peer, const absl::Status& why) {
  readers_.erase(peer);
  outbox_.ended.emplace_back(peer, why);
}

std::vector<PeerId> Readers::ReadersOf(uint64_t id) const {
  std::vector<PeerId> peers;
  for (const auto& [peer, reader] : readers_) {
    if (reader.snapshot == id) peers.push_back(peer);
  }
  return peers;
}

v1::ReaderEvent& Readers::To(PeerId peer) {
  return outbox_.to_readers.emplace_back(peer, v1::ReaderEvent()).second;
}

void Readers::ToShard(size_t shard, const v1::SnapshotCommand& command) {
  v1::DaemonCommand& message = outbox_.To(setup_.shards[shard].daemon);
  *message.mutable_stamp() = record_.stamp;
  *message.mutable_snapshot() = command;
}

void Readers::Describe(v1::JobStatus& status) const {
  status.set_snapshots(snapshots_.size());
  status.set_last_checkpoint(last_checkpoint_);
  status.set_last_save_error(std::string(last_save_.message()));
  status.set_prune_warning(prune_warning_);
  const std::optional<uint64_t> id = FirstSave();
  if (!id) return;
  v1::HeartbeatReply progress;
  FillProgress(progress);
  status.set_saving(snapshots_.at(*id).save->request.path);
  status.set_saving_written_bytes(progress.written_bytes());
  status.set_saving_total_bytes(progress.total_bytes());
}

}  // namespace zerod::server
