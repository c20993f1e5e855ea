#include "server/coordinator/job/readers.h"

#include <algorithm>
#include <numeric>

#include "common/checkpoint/names.h"
#include "common/checkpoint/save_plan.h"
#include "common/messages.h"
#include "common/protocol.h"
#include "common/status.h"

namespace zerod::server {
namespace {

constexpr absl::StatusCode kAborted = absl::StatusCode::kAborted;
// A reader holds up no step for long, so it may be silent for longer than a trainer.
constexpr int kLeasesOfSilence = 6;
// Syncing a large file shows no progress.
constexpr absl::Duration kSaveStall = absl::Minutes(10);
// A writer is slowed by its disk, where a reader that reads nothing has likely stopped.
constexpr absl::Duration kWriterStall = absl::Minutes(1);

}  // namespace

absl::Status Readers::Open(PeerId peer, const v1::OpenRead& open) {
  if (readers_.size() >= 2 * size_t{kMaxTrainers}) {
    return Fail(absl::StatusCode::kResourceExhausted, "the job has too many readers");
  }
  readers_[peer].open = open;
  return absl::OkStatus();
}

void Readers::Advance(bool is_readable) {
  for (PeerId peer : ReadersOf(0)) {
    Reader& reader = readers_.at(peer);
    if (!is_readable || reader.open.has_await_saves()) continue;
    // Saves to nodes' own disks queue up, since they may exceed the limit on a job's saves. One
    // place is left for a periodic save.
    if (reader.open.save().disk() != 0 && CountSaves() + 1 >= kMaxSaves) continue;
    if (const absl::Status status = Begin(peer, reader); !status.ok()) Dismiss(peer, status);
  }
  for (auto& [id, snapshot] : snapshots_) {
    const std::optional<PeerId> member = snapshot.save ? snapshot.save->NextToAsk() : std::nullopt;
    if (member) To(*member).set_wants_states(true);
  }
  if (const std::optional<uint64_t> id = FirstSave()) {
    for (PeerId peer : ReadersOf(*id)) {
      if (readers_.at(peer).awaits_turn) SendPinned(peer, *id);
    }
    return AdvanceSave(*id, snapshots_.at(*id));
  }
  for (PeerId peer : ReadersOf(0)) {
    if (readers_.at(peer).open.has_await_saves())
      SendSaved(peer, history_.last_checkpoint(), history_.last_periodic());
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
  const size_t alike = for_save ? CountSaves() : snapshots_.size() - CountSaves();
  if (alike >= (for_save ? kMaxSaves : kMaxSnapshots)) {
    return Fail(absl::StatusCode::kResourceExhausted, "job '", setup_.name, "' has ", alike,
                for_save ? " saves" : " snapshots", " under way, which is the limit");
  }
  // A coordinator raises the term before the shards that it has taken over serve again. An id that
  // includes the term is therefore new, and no late fetch from an earlier snapshot can match it.
  last_id_ = std::max(last_id_, state_.stamp.term() << 32) + 1;
  Snapshot& snapshot = snapshots_[last_id_];
  snapshot.stamp = state_.stamp;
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
    return status.ok() ? save->TakeStates(peer, message.states()) : Lose(peer, status);
  }
  if (!message.has_report() || save == nullptr || found->second.worker() != peer) {
    return Lose(peer, Invalid("the message is empty, unknown, or out of order"));
  }
  const absl::Status status = CheckRemark("the error", message.report().error().message());
  status.ok() ? OnReport(reader.snapshot, 0, message.report()) : Lose(peer, status);
}

void Readers::OnShard(size_t shard, const v1::SnapshotReport& report) {
  const auto found = snapshots_.find(report.snapshot());
  if (found == snapshots_.end()) return;  // It was released meanwhile.
  if (!report.has_error()) return OnReport(report.snapshot(), shard, report);
  // Once it is being published, only the publisher knows whether it succeeds.
  if (found->second.phase == Phase::kPublishing && (shard != 0 || found->second.worker())) return;
  Finish(report.snapshot(), Annotate(FromProto(report.error()), setup_.DaemonName(shard)));
}

void Readers::OnReport(uint64_t id, size_t part, const v1::SnapshotReport& report) {
  Snapshot& snapshot = snapshots_.at(id);
  const absl::Status out_of_order = Fail(absl::StatusCode::kInternal, "a report came out of order");
  if (report.has_error()) {
    const absl::Status error = FromProto(report.error());
    return Finish(id, error.ok() ? out_of_order : error);
  }
  const Phase expected = report.has_pinned()      ? Phase::kPinning
                         : report.has_published() ? Phase::kPublishing
                                                  : Phase::kWriting;
  if (snapshot.phase != expected || !snapshot.awaited.contains(part))
    return Finish(id, out_of_order);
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
    if (snapshot.save->publish.keep() > 0) history_.NotePruning(report.warning());
    return Finish(id, absl::OkStatus());
  }
  if (report.has_part()) *snapshot.save->publish.add_parts() = report.part();
  if (report.has_pinned() && snapshot.awaited.empty()) {
    snapshot.phase = Phase::kPinned;
    for (PeerId peer : ReadersOf(id)) SendPinned(peer, id);
  }
}

void Readers::SendPinned(PeerId peer, uint64_t id) {
  Reader& reader = readers_.at(peer);
  reader.awaits_turn = reader.open.save().has_edits() && FirstSave() != id;
  if (reader.awaits_turn) return;
  const Snapshot& snapshot = snapshots_.at(id);
  v1::Pinned& pinned = *To(peer).mutable_pinned();
  pinned.set_snapshot(id);
  *pinned.mutable_stamp() = snapshot.stamp;
  pinned.set_step(snapshot.stamp.step());
  if (snapshot.save && reader.open.save().member_id() != 0) {
    *pinned.mutable_destination() = snapshot.save->publish.destination();
    return pinned.set_awaits_states(snapshot.save->states_owner == peer);
  }
  *pinned.mutable_spec() = setup_.spec;
  *pinned.mutable_placement() = setup_.placement;
}

void Readers::Lose(PeerId peer, const absl::Status& why) {
  const uint64_t id = readers_.at(peer).snapshot;
  Dismiss(peer, why);
  const auto found = snapshots_.find(id);
  if (found == snapshots_.end()) return;
  std::optional<Save>& save = found->second.save;
  if (!save || save->client == peer || save->editor == peer || save->states_owner == peer) {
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
  if (snapshot.save) history_.Add(*snapshot.save, status);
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
  *message.mutable_stamp() = state_.stamp;
  *message.mutable_snapshot() = command;
}

void Readers::Describe(v1::JobStatus& status) const {
  status.set_snapshots(snapshots_.size());
  const std::optional<uint64_t> id = FirstSave();
  if (!id) return;
  v1::HeartbeatReply progress;
  FillProgress(progress);
  status.set_saving(snapshots_.at(*id).save->request.path);
  status.set_saving_written_bytes(progress.written_bytes());
  status.set_saving_total_bytes(progress.total_bytes());
}

size_t Readers::CountSaves() const {
  return std::ranges::count_if(snapshots_,
                               [](const auto& entry) { return entry.second.save.has_value(); });
}

absl::Status Readers::BeginSave(PeerId peer, Reader& reader) {
  const v1::Save& ask = reader.open.save();
  bool latest_was_set = false;
  const SaveRequest request = SaveRequest::Of(ask, state_);
  const auto same = std::find_if(snapshots_.rbegin(), snapshots_.rend(), [&](const auto& entry) {
    return entry.second.save && entry.second.save->request.IsSameCheckpoint(request);
  });
  if (same != snapshots_.rend()) {
    auto& [id, snapshot] = *same;
    Save& save = *snapshot.save;
    if (snapshot.phase < Phase::kWriting) save.replace |= ask.replace();
    const bool suits = snapshot.phase < Phase::kPublishing ||
                       (save.request.Covers(request) && !save.publish.periodic());
    // A periodic save that a request joins would replace any checkpoint that has its tag.
    const bool would_replace = save.publish.periodic() && !ask.replace();
    if (suits && (save.replace || !ask.replace()) && !would_replace) {
      save.Join(peer, ask);
      reader.snapshot = id;
      if (snapshot.phase != Phase::kPinning) SendPinned(peer, id);
      return absl::OkStatus();
    }
  } else if (SaveHistory::Entry* const done = history_.Find(request);
             done != nullptr && !request.members.empty()) {
    if (done->request.Covers(request)) {
      done->request.members.insert(ask.member_id());
      SendSaved(peer, request.path, done->status);
      return absl::OkStatus();
    }
    latest_was_set = done->status.ok() && done->request.latest &&
                     !done->request.members.contains(ask.member_id());
  }
  ZEROD_ASSIGN_OR_RETURN(reader.snapshot, NewSave(ask));
  Save& save = *snapshots_.at(reader.snapshot).save;
  save.latest_was_set = latest_was_set;
  save.Join(peer, ask);
  if (ask.disk() != 0 || ShardWithoutRoot(ask.directory())) save.client = peer;
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> Readers::NewSave(const v1::Save& ask) {
  ZEROD_ASSIGN_OR_RETURN(
      const uint64_t id,
      Pin(ask.without_frozen() ? v1::Pin::CONTENTS_STATE_WITHOUT_FROZEN : v1::Pin::CONTENTS_STATE));
  snapshots_.at(id).save = Save::Of(ask, setup_.name, state_, new_id_());
  return id;
}

absl::Status Readers::CheckPeriodic(const v1::PeriodicSave& periodic) const {
  const std::optional<size_t> shard = ShardWithoutRoot(periodic.directory());
  if (!shard) return absl::OkStatus();
  const v1::Owner& owner = setup_.placement.owner();
  return Refused("periodic checkpoints are written by the daemons, but ", periodic.directory(),
                 " is not under ",
                 owner.is_confined() ? "the folder '" + owner.name() + "' of " : "",
                 "a --checkpoint-root of ", setup_.DaemonName(*shard));
}

void Readers::SaveIfDue(const std::optional<v1::PeriodicSave>& periodic, bool has_lost_checkpoint,
                        bool awaits_state) {
  if (!periodic || (!has_lost_checkpoint && state_.progress.step() % periodic->every_steps() != 0))
    return;
  v1::Save ask;
  ask.set_directory(periodic->directory());
  ask.set_latest(true);
  ask.set_replace(true);
  const absl::StatusOr<uint64_t> id = NewSave(ask);
  if (!id.ok())
    return history_.Add({.request = SaveRequest::Of(ask, state_), .was_periodic = true},
                        id.status());
  Save& save = *snapshots_.at(*id).save;
  save.was_periodic = true;
  save.publish.set_periodic(true);
  save.publish.set_keep(periodic->keep());
  if (awaits_state) save.awaits_state_for = step_timeout_ / 2;
}

void Readers::StopAwaitingState() {
  for (auto& [id, snapshot] : snapshots_) {
    if (!snapshot.save || !std::exchange(snapshot.save->awaits_state_for, std::nullopt)) continue;
    Save& save = *snapshot.save;
    // A member that has joined the save brings its own state, and a load brings another step's.
    if (!save.request.members.empty() || state_.progress.step() != save.request.step) continue;
    *save.publish.mutable_ledger()->mutable_progress() = state_.progress;
  }
}

void Readers::AdvanceSave(uint64_t id, Snapshot& snapshot) {
  Save& save = *snapshot.save;
  if (!snapshot.awaited.empty()) return;
  v1::SnapshotCommand command;
  command.set_snapshot(id);
  if (snapshot.phase == Phase::kWriting) {
    if (save.states_owner || save.awaits_state_for) return;
    snapshot.phase = Phase::kPublishing;
    ++publications_;
    *command.mutable_publish() = save.publish;
    return Command(snapshot, 0, command);
  }
  snapshot.phase = Phase::kWriting;
  save.written_bytes.resize(save.client ? 1 : setup_.shards.size());
  v1::WritePart& write = *command.mutable_write_part();
  *write.mutable_destination() = save.publish.destination();
  write.set_replace(save.replace);
  write.set_without_frozen(save.publish.without_frozen());
  for (size_t part = 0; part < save.written_bytes.size(); ++part) {
    write.set_part(part);
    Command(snapshot, part, command);
  }
}

void Readers::Command(Snapshot& snapshot, size_t part, const v1::SnapshotCommand& command) {
  snapshot.awaited.insert(part);
  const std::optional<PeerId> worker = snapshot.worker();
  if (!worker) return ToShard(part, command);
  *To(*worker).mutable_command() = command;
}

absl::Status Readers::StallOf(const Snapshot& snapshot) const {
  const Save& save = *snapshot.save;
  return Fail(absl::StatusCode::kDeadlineExceeded,
              snapshot.worker() || snapshot.awaited.empty()
                  ? "its writer"
                  : setup_.DaemonName(*snapshot.awaited.begin()),
              " got no further with ", save.request.path, " for ",
              absl::FormatDuration(absl::Trunc(save.stalled, absl::Milliseconds(100))));
}

void Readers::TickSaves(absl::Duration elapsed) {
  blocking_for_ =
      std::exchange(is_blocking_, false) ? blocking_for_ + elapsed : absl::ZeroDuration();
  const std::optional<uint64_t> id = FirstSave();
  if (!id) return;
  Snapshot& first = snapshots_.at(*id);
  if (std::optional<absl::Duration>& left = first.save->awaits_state_for) {
    // Whoever now waits for this save may be the member that would restate. If it has done so, its
    // message is about to arrive on another stream.
    const bool is_awaited = std::ranges::any_of(readers_, [](const auto& entry) {
      return entry.second.open.has_save() || entry.second.open.has_await_saves();
    });
    if (*left <= absl::ZeroDuration()) return StopAwaitingState();
    *left = std::min(*left - elapsed, is_awaited ? absl::Seconds(1) : *left);
    if (first.awaited.empty()) return;
  }
  if (first.phase < Phase::kWriting || (first.save->stalled += elapsed) < kWriterStall) return;
  // Queued saves hold up the next step, so the periodic ones, which nobody awaits, are aborted.
  for (auto next = snapshots_.upper_bound(*id); next != snapshots_.end();) {
    const auto& [later, snapshot] = *next++;
    if (snapshot.save && snapshot.save->publish.periodic()) Finish(later, StallOf(first));
  }
  if (first.save->stalled >= kSaveStall) Finish(*id, StallOf(first));
}

bool Readers::TryEndSaves() {
  const std::optional<uint64_t> first = FirstSave();
  if (!first) return true;
  StopAwaitingState();
  const Snapshot& snapshot = snapshots_.at(*first);
  const absl::Duration patience = step_timeout_ / 2;
  const bool has_stalled = snapshot.save->stalled >= std::min(kWriterStall, patience);
  is_blocking_ = !has_stalled && blocking_for_ < patience;
  if (is_blocking_) return false;
  const absl::Status why = Annotate(
      has_stalled ? StallOf(snapshot)
                  : absl::DeadlineExceededError("it had held up a step for half of step_timeout_s"),
      "it was given up, so that the job could move or change its tensors");
  while (const std::optional<uint64_t> id = FirstSave()) Finish(*id, why);
  return true;
}

void Readers::SendSaved(PeerId peer, const std::string& path, const absl::Status& status) {
  v1::Saved& saved = *To(peer).mutable_saved();
  saved.set_path(path);
  if (!status.ok()) *saved.mutable_error() = ToProto(status);
  Dismiss(peer, absl::OkStatus());
}

std::optional<size_t> Readers::ShardWithoutRoot(const std::string& directory) const {
  for (size_t shard = 0; shard < setup_.shards.size(); ++shard) {
    if (setup_.shards[shard].daemon == 0) continue;  // An absent daemon's roots are unknown.
    if (!setup_.MayWrite(setup_.shards[shard].checkpoint_roots, directory)) return shard;
  }
  return std::nullopt;
}

std::optional<uint64_t> Readers::FirstSave() const {
  for (const auto& [id, snapshot] : snapshots_) {
    if (snapshot.save) return id;
  }
  return std::nullopt;
}

void Readers::FillProgress(v1::HeartbeatReply& reply) const {
  const std::optional<uint64_t> id = FirstSave();
  if (!id) return;
  const Save& save = *snapshots_.at(*id).save;
  reply.set_waiting_for(save.request.path);
  reply.set_written_bytes(
      std::accumulate(save.written_bytes.begin(), save.written_bytes.end(), uint64_t{0}));
  reply.set_total_bytes(checkpoint::CheckpointBytes(setup_.layout, save.request.without_frozen));
}

}  // namespace zerod::server
