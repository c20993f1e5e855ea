// A shard's creation, and the coordinator's commands but those for norms.
#include "server/shard/shard.h"

#include "common/messages.h"
#include "common/status.h"
#include "common/tensor_set.h"
#include "server/shard/parallel.h"

namespace zerod::server {
namespace {

v1::SnapshotReport ReportOf(uint64_t snapshot, const absl::Status& error) {
  v1::SnapshotReport report;
  report.set_snapshot(snapshot);
  if (!error.ok()) *report.mutable_error() = ToProto(error);
  return report;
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
  const auto report = [tell, blank](const v1::SnapshotReport& news) {
    v1::DaemonMessage message = blank;
    *message.mutable_snapshot() = news;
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
      pool_(resources.pool),
      report_(std::move(report)),
      store_(std::move(store)),
      gate_(stamp, store_->batches(), absl::Seconds(create.lease_s())),
      undo_(resources.budget),
      snapshots_(*store_, resources.budget,
                 [this](uint64_t id, const absl::Status& why) { report_(ReportOf(id, why)); }),
      saver_(*store_, snapshots_, resources, report_) {}

void Shard::Shut() {
  gate_.Shut();
  saver_.GiveUp();
  snapshots_.Shut();
}

void Shard::ReleaseSnapshots() {
  saver_.GiveUp();
  snapshots_.ReleaseCoordinated();
}

bool Shard::Outlived(const v1::Request& open) {
  if (open.snapshot() != 0) return !snapshots_.Has(open.snapshot());
  return gate_.Expelled(open.from_daemon() ? std::nullopt : std::optional(open.member_id()));
}

Card* Shard::AnyCard() const {
  if (!UsesGpus()) return nullptr;
  for (const auto& share : store_->gpu_tier()->shares()) {
    if (share && !share->card->has_failed) return share->card;
  }
  return nullptr;
}

absl::Status Shard::Inherit(Shard& predecessor) {
  predecessor.Shut();
  predecessor.saver_.Close();
  return store_->Inherit(*predecessor.store_);
}

absl::Status Shard::SetRoster(const v1::Stamp& stamp, const v1::Roster& roster) {
  gate_.Advance(stamp, roster);
  snapshots_.BeginChange();
  if (std::exchange(attempt_, stamp.attempt()) != stamp.attempt()) {
    for (size_t batch = 0; batch < store_->batches(); ++batch) {
      store_->tier().Discard(batch, kSumPlane);
    }
  }
  absl::Status status = undo_.Revert(store_->tier(), TensorSet(roster.revert()));
  if (!status.ok()) Shut();
  if (roster.writers().empty()) {
    undo_.Clear();
    if (!roster.members().empty()) has_weights_ = true;
  }
  gate_.FinishAll();
  return status;
}

absl::Status Shard::Park(const v1::Stamp& stamp) {
  ReleaseSnapshots();
  v1::Roster nobody;
  *nobody.mutable_revert() = TensorSet::All(store_->layout().tensors().size()).ToProto();
  return SetRoster(stamp, nobody);
}

std::vector<Access> Shard::PassToUpdate(const TensorSet& tensors) const {
  std::vector<Access> pass;
  pass.reserve(store_->batches());
  for (size_t batch = 0; batch < store_->batches(); ++batch) {
    Access& access = pass.emplace_back(Access{.batch = batch, .in_pass = true});
    bool leaves_some = false;
    for (const Chunk& chunk : store_->ChunksOf(batch)) {
      if (!tensors.Has(chunk.tensor_id())) {
        leaves_some = true;
        continue;
      }
      const Access own = chunk.AccessToUpdate();
      access.read |= own.read;
      access.written |= own.written;
    }
    if (leaves_some) access.read |= access.written;
  }
  return pass;
}

void Shard::StartOnGpus(GpuWork& work, VisitBatch visit, bool downloads) {
  if (!UsesGpus()) return;
  GpuTier& tier = *store_->gpu_tier();
  for (const std::unique_ptr<GpuTier::Share>& share : tier.shares()) {
    if (!share) continue;
    work.Start(*share, [&](GpuQueue& queue) {
      for (size_t batch = 0; batch < store_->batches(); ++batch) {
        if (tier.ShareOf(batch) == share.get()) visit(queue, batch, tier.DeviceBlocks(batch));
      }
      if (downloads) queue.DownloadTiles();
    });
  }
}

absl::Status Shard::Update(const v1::Stamp& stamp, const v1::Update& update) {
  ZEROD_ASSIGN_OR_RETURN(const UpdateInputs inputs,
                         UpdateInputs::Create(store_->layout(), update, /*is_probe=*/false));
  const std::vector<Access> pass = PassToUpdate(inputs.tensors);

  gate_.Advance(stamp, update.roster());
  attempt_ = stamp.attempt();
  snapshots_.BeginChange();
  Tier& tier = store_->tier();
  tier.BeginPass(pass);
  const auto apply = [&](Arithmetic& on, size_t batch, const Blocks& blocks) {
    for (Chunk& chunk : store_->ChunksOf(batch)) {
      if (!inputs.tensors.Has(chunk.tensor_id())) continue;
      if (chunk.tensor().trainable()) {
        chunk.Update(on, blocks, inputs);
      } else if (chunk.tensor().kind() == v1::TENSOR_KIND_BUFFER) {
        chunk.CommitBuffer(on, blocks, update.attempt(), update.buffer_source());
      }
    }
  };
  std::vector<size_t> on_gpus;
  std::vector<size_t> on_host;
  for (size_t batch = 0; batch < pass.size(); ++batch) {
    (store_->GpuShareOf(batch) != nullptr ? on_gpus : on_host).push_back(batch);
  }
  if (!on_gpus.empty() && !snapshots_.IsEmpty()) {
    ZEROD_RETURN_IF_ERROR(TryInParallel(pool_, on_gpus.size(), [&](size_t i) {
      return snapshots_.Preserve(on_gpus[i], pass[on_gpus[i]].written);
    }));
  }
  GpuWork work(store_->gpu_tier());
  StartOnGpus(work, apply, /*downloads=*/false);
  const auto await_gpus = [&] {
    ZEROD_RETURN_IF_ERROR(work.Await());
    for (const size_t batch : on_gpus) gate_.FinishTask(batch);
    return absl::OkStatus();
  };
  const auto update_on_host = [&](size_t batch) {
    ZEROD_RETURN_IF_ERROR(snapshots_.Preserve(batch, pass[batch].written));
    {
      ZEROD_ASSIGN_OR_RETURN(const Tier::Hold hold, tier.Acquire(pass[batch]));
      apply(OnHost(), batch, hold.blocks);
    }
    tier.Discard(batch, kSumPlane);
    gate_.FinishTask(batch);
    return absl::OkStatus();
  };
  return TryInParallel(pool_, 1 + on_host.size(), [&](size_t task) {
    return task == 0 ? await_gpus() : update_on_host(on_host[task - 1]);
  });
}

void Shard::Execute(v1::SnapshotCommand command) {
  if (command.has_pin()) {
    v1::SnapshotReport answer =
        ReportOf(command.snapshot(), snapshots_.Pin(command.snapshot(), command.pin()));
    if (!answer.has_error()) answer.set_pinned(true);
    return report_(answer);
  }
  if (command.has_release()) snapshots_.Release(command.snapshot());
  saver_.Queue(std::move(command));
}

}  // namespace zerod::server
