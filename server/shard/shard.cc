#include "server/shard/shard.h"

#include <algorithm>

#include "absl/container/inlined_vector.h"
#include "common/messages.h"
#include "common/status.h"
#include "common/tensor_set.h"
#include "server/shard/passes.h"

namespace zerod::server {
namespace {

v1::SnapshotReport ReportOf(uint64_t snapshot, const absl::Status& error) {
  v1::SnapshotReport report;
  report.set_snapshot(snapshot);
  if (!error.ok()) *report.mutable_error() = ToProto(error);
  return report;
}

// Whether sums or state may change under this roster, other than by pushes.
bool ChangesValues(const v1::Roster& roster) {
  const v1::Revision& revision = roster.revision();
  return !roster.writers().empty() || !TensorSet(roster.revert()).Empty() ||
         !revision.edits().empty() || !TensorSet(revision.cleared()).Empty();
}

}  // namespace

absl::StatusOr<std::shared_ptr<Shard>> Shard::Create(const v1::Stamp& stamp,
                                                     const v1::CreateShard& create,
                                                     const Resources& resources, const Tell& tell,
                                                     const Shard* predecessor) {
  v1::DaemonMessage blank;
  *blank.mutable_stamp() = stamp;
  const auto lose = [tell, blank](const absl::Status& why) {
    v1::DaemonMessage message = blank;
    *message.mutable_shard_lost() = ToProto(why);
    tell(message);
  };
  const auto report = [tell, blank](const v1::SnapshotReport& snapshot) {
    v1::DaemonMessage message = blank;
    *message.mutable_snapshot() = snapshot;
    tell(message);
  };
  ZEROD_ASSIGN_OR_RETURN(
      std::unique_ptr<Store> store,
      Store::Create(create, resources, lose,
                    predecessor != nullptr ? predecessor->store_.get() : nullptr));
  return std::shared_ptr<Shard>(new Shard(stamp, create, resources, report, std::move(store)));
}

Shard::Shard(const v1::Stamp& stamp, const v1::CreateShard& create, const Resources& resources,
             Saver::Report report, std::unique_ptr<Store> store)
    : job_(create.job()),
      owner_(create.placement().owner().name()),
      report_(std::move(report)),
      store_(std::move(store)),
      gate_(stamp, store_->batches(), absl::Seconds(create.lease_s())),
      versions_(*store_, resources.budget,
                [this](uint64_t id, const absl::Status& why) { report_(ReportOf(id, why)); }),
      speculation_(*store_, snapshots(), resources),
      executor_(*store_, versions_, speculation_, resources.pool),
      saver_(*store_, snapshots(), resources, report_) {}

absl::StatusOr<size_t> Shard::Serve(const v1::Request& request, std::span<std::byte> buffer,
                                    size_t payload_bytes, std::vector<ResolvedPiece>& scratch,
                                    Gate::Check check, const DeviceBuffer* device) {
  ZEROD_ASSIGN_OR_RETURN(const Frame frame,
                         Frame::Resolve(*store_, request, buffer, payload_bytes, scratch, device));
  if (request.snapshot() != 0) {
    ZEROD_RETURN_IF_ERROR(frame.CheckRoles());
    for (const ResolvedPiece& piece : frame.pieces) {
      ZEROD_RETURN_IF_ERROR(snapshots().Read(request.snapshot(), *piece.chunk, piece.array,
                                             piece.region, buffer.data() + piece.offset_bytes));
    }
    return frame.reply_bytes();
  }
  size_t last_batch = 0;
  absl::InlinedVector<uint32_t, 64> chunks;  // at which the push needs its turn
  for (const ResolvedPiece& piece : frame.pieces) {
    last_batch = std::max(last_batch, piece.chunk->batch());
    if (request.push().in_order()) chunks.push_back(piece.chunk - store_->chunks().data());
  }
  ZEROD_ASSIGN_OR_RETURN(const Gate::Ticket ticket,
                         gate_.Enter(request, last_batch, chunks, check));
  ZEROD_RETURN_IF_ERROR(frame.CheckRoles());  // The roles are known only once the stamp is.
  ZEROD_RETURN_IF_ERROR(executor_.Serve(frame));
  if (request.has_forecast())
    speculation_.OnForecast(request.stamp().attempt(), request.forecast());
  if (request.has_push()) speculation_.OnPush(frame.pieces);
  if (request.push().in_order()) gate_.EndTurn(request.push(), chunks);
  return frame.reply_bytes();
}

size_t Shard::UsefulBufferBytes(size_t most_bytes) const {
  const size_t enough = AlignUp(store_->weights_bytes() / kLaneBuffers, kFrameBytes) + kFrameBytes;
  return std::max(std::min(enough, most_bytes / kFrameBytes * kFrameBytes), kFrameBytes);
}

void Shard::Shut() {
  gate_.Shut();
  saver_.GiveUp();
  snapshots().Shut();
}

void Shard::ReleaseSnapshots() {
  saver_.GiveUp();
  snapshots().ReleaseCoordinated();
}

bool Shard::IsLaneObsolete(const v1::Request& open) {
  if (open.snapshot() != 0) return !snapshots().Has(open.snapshot());
  return gate_.WasRemoved(open.from_daemon() ? std::nullopt : std::optional(open.member_id()));
}

absl::Status Shard::Inherit(Shard& predecessor) {
  predecessor.Shut();
  predecessor.saver_.Close();
  predecessor.gate_.ClosePushes();
  predecessor.speculation_.Abandon();
  return store_->Inherit(*predecessor.store_);
}

absl::Status Shard::SetRoster(const v1::Stamp& stamp, const v1::Roster& roster) {
  gate_.Advance(stamp, roster);
  if (stamp.attempt() != attempt_ || ChangesValues(roster)) speculation_.Abandon();
  if (std::exchange(attempt_, stamp.attempt()) != stamp.attempt()) {
    for (size_t batch = 0; batch < store_->batches(); ++batch) {
      store_->tier().Discard(batch, kSum);
    }
  }
  absl::Status status = versions_.OnRoster(roster);
  if (status.ok() && roster.has_revision()) {
    status = ReviseSums(*store_, executor_, attempt_, roster.revision());
  }
  if (!status.ok()) Shut();
  gate_.FinishAll();
  return status;
}

absl::Status Shard::Park(const v1::Stamp& stamp) {
  ReleaseSnapshots();
  v1::Roster nobody;
  *nobody.mutable_revert() = TensorSet::All(store_->layout().tensors().size()).ToProto();
  return SetRoster(stamp, nobody);
}

absl::StatusOr<v1::Measurement> Shard::Measure(uint64_t attempt, const v1::Measure& command) {
  gate_.ClosePushes();
  return MeasureSums(*store_, executor_, attempt, command);
}

absl::StatusOr<v1::TensorNorms> Shard::Probe(const v1::Update& update) {
  ZEROD_ASSIGN_OR_RETURN(const UpdateInputs inputs,
                         UpdateInputs::Create(store_->layout(), update, /*is_probe=*/true));
  return ProbeNorms(*store_, executor_, inputs);
}

absl::Status Shard::Update(const v1::Stamp& stamp, const v1::Update& update) {
  ZEROD_ASSIGN_OR_RETURN(const UpdateInputs inputs,
                         UpdateInputs::Create(store_->layout(), update, /*is_probe=*/false));
  gate_.Advance(stamp, update.roster());
  attempt_ = stamp.attempt();
  const std::vector<bool> published = speculation_.Publish(update);
  const auto apply = [&](bool to_published) {
    const auto is_chosen = [&](size_t batch) { return published[batch] == to_published; };
    return ApplyUpdate(*store_, executor_, inputs, attempt_, is_chosen, [&](size_t batch) {
      speculation_.Withdraw(batch);
      gate_.FinishBatch(batch);
    });
  };
  for (size_t batch = 0; batch < published.size(); ++batch) {
    if (published[batch]) gate_.PublishBatch(batch);
  }
  ZEROD_RETURN_IF_ERROR(apply(/*to_published=*/false));
  if (std::ranges::count(published, true) == 0) return absl::OkStatus();
  speculation_.AwaitFetches();
  return apply(/*to_published=*/true);
}

void Shard::Execute(v1::SnapshotCommand command) {
  if (command.has_pin()) {
    v1::SnapshotReport answer =
        ReportOf(command.snapshot(), snapshots().Pin(command.snapshot(), command.pin()));
    speculation_.GiveWay();
    if (!answer.has_error()) answer.set_pinned(true);
    return report_(answer);
  }
  if (command.has_release()) snapshots().Release(command.snapshot());
  saver_.Queue(std::move(command));
}

}  // namespace zerod::server
