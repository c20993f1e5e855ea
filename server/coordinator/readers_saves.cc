// Which requests share a save, who writes it, and how it ends.
#include <algorithm>
#include <numeric>

#include "common/checkpoint/lineage.h"
#include "common/checkpoint/names.h"
#include "common/checkpoint/sizes.h"
#include "common/messages.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"
#include "server/coordinator/readers.h"

namespace zerod::server {
namespace {

// Syncing a large file shows no progress.
constexpr absl::Duration kSaveStall = absl::Minutes(10);
// Enough for the late ranks of many nodes that each save to their own disk.
constexpr size_t kRecentSaves = 64;

}  // namespace

bool Readers::Request::SameCheckpoint(const Request& other) const {
  return term == other.term && admissions == other.admissions && step == other.step &&
         path == other.path && disk == other.disk && without_frozen == other.without_frozen;
}

// A member that asks again means it: its state may have changed, or the files may be gone.
bool Readers::Request::Covers(const Request& other) const {
  if (other.latest && !latest) return false;
  if (other.members.empty()) return true;
  const uint64_t member = *other.members.begin();
  return !members.empty() && !members.contains(member) &&
         (member > *members.begin() || other.states_hash == states_hash);
}

Readers::Request Readers::RequestOf(const v1::Save& ask) const {
  const uint64_t step = record_.progress.step();
  Request request{
      .term = record_.stamp.term(),
      .admissions = record_.admissions,
      .step = step,
      .path = absl::StrCat(ask.directory(), ask.directory() == "/" ? "" : "/",
                           ask.tag().empty() ? checkpoint::DefaultTag(step) : ask.tag()),
      .disk = ask.disk(),
      .without_frozen = ask.without_frozen(),
      .latest = ask.latest()};
  if (ask.member_id() == 0) return request;
  request.members = {ask.member_id()};
  request.states_hash = ask.states_hash();
  return request;
}

void Readers::Join(Save& save, PeerId peer, const v1::Save& ask) {
  std::set<uint64_t>& members = save.request.members;
  if (ask.member_id() != 0) {
    const bool is_news = ask.states_hash() != save.request.states_hash || save.states_owner;
    if (members.empty() || (ask.member_id() <= *members.begin() && is_news)) {
      save.states_owner = peer;
      save.request.states_hash = ask.states_hash();
    }
    members.insert(ask.member_id());
  }
  save.request.latest |= ask.latest();
  save.publish.set_latest(save.request.latest && !save.latest_was_set);
  save.publish.set_periodic(false);
}

// One at a time, since every member may have a large one.
void Readers::AskForStates(Save& save) {
  if (!save.states_owner || save.states_asked) return;
  save.states_asked = save.states_owner;
  To(*save.states_owner).set_wants_states(true);
}

void Readers::TakeStates(Save& save, PeerId peer, const v1::States& states) {
  save.states_asked.reset();
  if (save.states_owner != peer) return;
  save.states_owner.reset();
  *save.publish.mutable_buffers() = states.buffers();
  v1::Ledger& ledger = *save.publish.mutable_ledger();
  ledger.set_user_state(states.user_state());
  if (!states.description().empty()) ledger.set_description(states.description());
  if (states.client_state().empty()) return;
  ledger.mutable_progress()->set_client_state(states.client_state());
  ledger.mutable_progress()->clear_last_outcome();
}

bool Readers::MustAwaitRoom(const v1::Save& ask) const {
  if (ask.disk() == 0) return false;
  const auto is_save = [](const auto& entry) { return entry.second.save.has_value(); };
  // One place is left for a periodic save.
  return static_cast<size_t>(std::ranges::count_if(snapshots_, is_save)) + 1 >= kMaxSaves;
}

absl::Status Readers::BeginSave(PeerId peer, Reader& reader) {
  const v1::Save& ask = reader.open.save();
  bool latest_was_set = false;
  const Request request = RequestOf(ask);
  const auto same = std::find_if(snapshots_.rbegin(), snapshots_.rend(), [&](const auto& entry) {
    return entry.second.save && entry.second.save->request.SameCheckpoint(request);
  });
  if (same != snapshots_.rend()) {
    auto& [id, snapshot] = *same;
    Save& save = *snapshot.save;
    if (snapshot.phase < Phase::kWriting) save.replace |= ask.replace();
    const bool suits = snapshot.phase < Phase::kPublishing ||
                       (save.request.Covers(request) && !save.publish.periodic());
    // Once it is asked for, a periodic save would replace whatever has its tag.
    const bool would_replace = save.publish.periodic() && !ask.replace();
    if (suits && (save.replace || !ask.replace()) && !would_replace) {
      Join(save, peer, ask);
      reader.snapshot = id;
      if (snapshot.phase != Phase::kPinning) SendPinned(peer, id);
      return absl::OkStatus();
    }
  } else if (!request.members.empty()) {
    const auto done = std::find_if(recent_.rbegin(), recent_.rend(), [&](const auto& entry) {
      return entry.first.SameCheckpoint(request);
    });
    if (done != recent_.rend() && done->first.Covers(request)) {
      done->first.members.insert(ask.member_id());
      SendSaved(peer, request.path, done->second);
      return absl::OkStatus();
    }
    latest_was_set = done != recent_.rend() && done->second.ok() && done->first.latest &&
                     !done->first.members.contains(ask.member_id());
  }
  ZEROD_ASSIGN_OR_RETURN(reader.snapshot, NewSave(ask));
  Save& save = *snapshots_.at(reader.snapshot).save;
  save.latest_was_set = latest_was_set;
  Join(save, peer, ask);
  if (ask.disk() != 0 || ShardWithoutRoot(ask.directory())) save.client = peer;
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> Readers::NewSave(const v1::Save& ask) {
  ZEROD_ASSIGN_OR_RETURN(
      const uint64_t id,
      Pin(ask.without_frozen() ? v1::Pin::CONTENTS_STATE_WITHOUT_FROZEN : v1::Pin::CONTENTS_STATE));
  Save& save = snapshots_.at(id).save.emplace(Save{.request = RequestOf(ask)});
  save.request.members.clear();  // Until they join, which is what asks for their states.
  save.replace = ask.replace();
  v1::Publish& publish = save.publish;
  publish.mutable_destination()->set_directory(ask.directory());
  publish.mutable_destination()->set_tag(
      save.request.path.substr(save.request.path.rfind('/') + 1));
  publish.mutable_destination()->set_id(checkpoint::NewSaveId(record_.lineage, new_id_()));
  publish.set_job(setup_.name);
  publish.set_without_frozen(ask.without_frozen());
  publish.set_latest(ask.latest());
  *publish.mutable_ledger()->mutable_progress() = record_.progress;
  *publish.mutable_ledger()->mutable_lineage() = record_.lineage;
  publish.mutable_ledger()->set_description(record_.description);
  publish.mutable_ledger()->mutable_update_counts()->Add(record_.update_counts.begin(),
                                                         record_.update_counts.end());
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

void Readers::SavePeriodic(const v1::PeriodicSave& periodic) {
  v1::Save ask;
  ask.set_directory(periodic.directory());
  ask.set_latest(true);
  ask.set_replace(true);
  const absl::StatusOr<uint64_t> id = NewSave(ask);
  if (!id.ok()) return RecordSave({.request = RequestOf(ask), .was_due = true}, id.status());
  Save& save = *snapshots_.at(*id).save;
  save.was_due = true;
  save.publish.set_periodic(true);
  save.publish.set_keep(periodic.keep());
}

void Readers::AdvanceSave(uint64_t id, Snapshot& snapshot) {
  Save& save = *snapshot.save;
  if (!snapshot.awaited.empty()) return;
  v1::SnapshotCommand command;
  command.set_snapshot(id);
  if (snapshot.phase == Phase::kWriting) {
    if (save.states_owner) return;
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
  if (!snapshot.save->client) return ToShard(part, command);
  *To(*snapshot.save->client).mutable_command() = command;
}

absl::Status Readers::StallOf(const Snapshot& snapshot) const {
  const Save& save = *snapshot.save;
  return Fail(absl::StatusCode::kDeadlineExceeded,
              save.client || snapshot.awaited.empty()
                  ? "its writer"
                  : setup_.DaemonName(*snapshot.awaited.begin()),
              " got no further with ", save.request.path, " for ",
              absl::FormatDuration(absl::Trunc(save.stalled, absl::Milliseconds(100))));
}

void Readers::TickSaves(absl::Duration elapsed) {
  in_the_way_for_ =
      std::exchange(is_in_the_way_, false) ? in_the_way_for_ + elapsed : absl::ZeroDuration();
  const std::optional<uint64_t> id = FirstSave();
  if (!id) return;
  Snapshot& first = snapshots_.at(*id);
  if (first.phase < Phase::kWriting || (first.save->stalled += elapsed) < kWriterStall) return;
  // Saves that wait their turn hold up the next step, and nobody has asked for these.
  for (auto next = snapshots_.upper_bound(*id); next != snapshots_.end();) {
    const auto& [later, snapshot] = *next++;
    if (snapshot.save && snapshot.save->publish.periodic()) Finish(later, StallOf(first));
  }
  if (first.save->stalled >= kSaveStall) Finish(*id, StallOf(first));
}

bool Readers::MakeWay() {
  const std::optional<uint64_t> first = FirstSave();
  if (!first) return true;
  const Snapshot& snapshot = snapshots_.at(*first);
  const absl::Duration patience = step_timeout_ / 2;
  const bool has_stalled = snapshot.save->stalled >= std::min(kWriterStall, patience);
  is_in_the_way_ = !has_stalled && in_the_way_for_ < patience;
  if (is_in_the_way_) return false;
  const absl::Status why = Annotate(
      has_stalled ? StallOf(snapshot)
                  : absl::DeadlineExceededError("it had held up a step for half of step_timeout_s"),
      "it was given up, so that the job could move or change its tensors");
  while (const std::optional<uint64_t> id = FirstSave()) Finish(*id, why);
  return true;
}

void Readers::RecordPruning(const std::string& trouble) {
  const std::string warning =
      trouble.empty() ? "" : "not all old checkpoints could be pruned: " + Printable(trouble);
  if (std::exchange(prune_warning_, warning) == warning || warning.empty()) return;
  outbox_.Note(LogLevel::kWarning, "job '", setup_.name, "': ", warning);
  warning_ = warning;
}

void Readers::RecordSave(const Save& save, const absl::Status& status) {
  const std::string& path = save.request.path;
  last_save_ = Annotate(status, "cannot save " + path);
  if (status.ok()) {
    last_checkpoint_ = path;
    ++published_;
    if (!save.request.without_frozen) restorable_ = path;
    outbox_.Note(LogLevel::kInfo, "job '", setup_.name, "': saved ", path);
  } else {
    outbox_.Note(LogLevel::kWarning, "job '", setup_.name, "': ", last_save_.message());
  }
  if (save.was_due) last_periodic_ = last_save_;
  if (save.was_due && !status.ok()) warning_ = std::string(last_save_.message());
  if (save.request.members.empty()) return;
  if (recent_.size() == kRecentSaves) recent_.pop_front();
  recent_.emplace_back(save.request, status);
}

void Readers::SendSaved(PeerId peer, const std::string& path, const absl::Status& status) {
  v1::Saved& saved = *To(peer).mutable_saved();
  saved.set_path(path);
  if (!status.ok()) *saved.mutable_error() = ToProto(status);
  Dismiss(peer, absl::OkStatus());
}

std::optional<size_t> Readers::ShardWithoutRoot(const std::string& directory) const {
  for (size_t shard = 0; shard < setup_.shards.size(); ++shard) {
    if (setup_.shards[shard].daemon == 0) continue;  // it will tell when it is back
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

bool Readers::saving() const { return FirstSave().has_value(); }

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
