// Write rounds: how weights change other than by a step, and how a checkpoint is loaded.
#include <algorithm>

#include "common/checkpoint/lineage.h"
#include "common/messages.h"
#include "common/status.h"
#include "common/text.h"
#include "server/coordinator/job.h"

namespace zerod::server {
namespace {

// That is the lowest one that loads; where nodes have their own disks, the lowest that has the
// newest checkpoint.
void PutLoaderFirst(std::vector<Trainer*>& writers) {
  const auto others = std::ranges::stable_partition(writers, &Trainer::loads);
  const std::ranges::subrange loaders(writers.begin(), others.begin());
  if (loaders.empty()) return;
  const auto created = [](const Trainer* loader) { return loader->own_checkpoint.created_us(); };
  const std::string& run = std::ranges::max(loaders, {}, created)->own_checkpoint.run();
  // Within a run the step decides, since the nodes' clocks may differ.
  std::ranges::stable_sort(loaders, std::greater(), [&](const Trainer* loader) {
    const v1::OwnCheckpoint& own = loader->own_checkpoint;
    return own.run() == run ? std::optional(own.step()) : std::nullopt;
  });
}

// Whether a load that found only damage on its node's disk may yet succeed from another.
bool HasOtherDisk(const Trainer& loader, const std::vector<Trainer*>& members) {
  const auto has_checkpoint = [](const Trainer* member) {
    return member->loads && member->own_checkpoint.created_us() > 0;
  };
  return has_checkpoint(&loader) && std::ranges::any_of(members, [&](const Trainer* member) {
           return member->state == Trainer::State::kWritten && has_checkpoint(member);
         });
}

}  // namespace

absl::Status Job::OnBeginWrite(Trainer& trainer, const v1::BeginWrite& begin) {
  const size_t tensors = setup_.layout.tensors().size();
  trainer.offer = TensorSet(begin.tensors());
  if (!trainer.offer.Within(tensors)) return Invalid("BeginWrite names tensors that do not exist");
  if (!has_weights_ && trainer.offer.Ids().size() != tensors) {
    return Refused("the job has no weights yet, so a write must offer every tensor");
  }
  const bool restores = !has_weights_ && !checkpoint_.empty();
  if (restores && !begin.load()) return Refused("the job must first load ", checkpoint_);
  if (begin.load() &&
      ((!has_weights_ && !restores) || !added_.Empty() || trainer.offer.Ids().size() != tensors)) {
    return Refused("a load must offer every tensor, after the job's first write");
  }
  if (!begin.load_settings().empty()) {
    ZEROD_RETURN_IF_ERROR(CheckName("a load's settings", begin.load_settings()));
  }
  trainer.loads = begin.load();
  trainer.load_settings = begin.load_settings();
  trainer.own_checkpoint = begin.own_checkpoint();
  trainer.Become(State::kOffering);
  return absl::OkStatus();
}

absl::Status Job::OnEndWrite(Trainer& trainer, const v1::EndWrite& end) {
  if (trainer.loads) {
    ZEROD_RETURN_IF_ERROR(CheckLoaded(setup_.layout, end.loaded()));
    const absl::Status error = FromProto(end.loaded().error());
    if (absl::IsDataLoss(error) && HasOtherDisk(trainer, membership_.members())) {
      outbox_.Note(LogLevel::kWarning, "job '", name(), "': another node's disk is tried, since ",
                   trainer.Name(), " cannot load: ", Printable(std::string(error.message())));
      trainer.own_checkpoint.Clear();
    } else {
      loaded_ = end.loaded();
    }
  }
  // What a failed load has written is undone, like the work of a lost writer.
  if (!trainer.loads || !end.loaded().path().empty()) unwritten_.Remove(trainer.grant);
  added_.Remove(trainer.grant);
  trainer.Become(State::kWritten);
  return absl::OkStatus();
}

void Job::BeginWrite() {
  offered_ = {};
  added_before_round_ = added_;
  const Trainer* loader = nullptr;
  for (Trainer* member : membership_.members()) {
    if (member->state != State::kOffering) continue;
    offered_.Add(member->offer);
    member->Become(State::kWritten);
    if (!member->loads) continue;
    if (loader == nullptr) loader = member;
    if (member->load_settings == loader->load_settings) continue;
    *loaded_.emplace().mutable_error() =
        ToProto(Refused(loader->Name(), " asked to load ", loader->load_settings, ", but ",
                        member->Name(), " ", member->load_settings));
  }
  unwritten_ = offered_;
  for (const Trainer* member : membership_.members()) {
    if (member->state != State::kSealed) continue;
    const std::vector<uint32_t> ids = offered_.Ids();
    Doom(absl::StrCat(ids.empty() ? "a tensor" : "'" + setup_.layout.tensors()[ids[0]].name() + "'",
                      " was changed by some trainers, but not by ", member->Name(),
                      ", which computed on the old weights"));
    doom_->changed.Add(offered_);
    break;
  }
  Enter(Phase::kWriting);
}

void Job::GrantOrFinishWrite() {
  // A new term fences off a writer that was lost, and may yet wake.
  record_.stamp.set_term(record_.stamp.term() + 1);
  // A first upload is discarded with its last uploader, and the joiners start afresh.
  if (!has_weights_ && !unwritten_.Empty() && membership_.members().empty()) {
    return Enter(Phase::kComputing);
  }
  // A load goes first, and so gets every tensor. After it, nothing more is granted.
  std::vector<Trainer*> writers = membership_.members();
  std::erase_if(writers,
                [&](Trainer* member) { return loaded_ || member->state != State::kWritten; });
  PutLoaderFirst(writers);
  TensorSet orphans = unwritten_;
  for (Trainer* writer : writers) {
    writer->grant = writer->offer.Intersect(orphans);
    orphans.Remove(writer->grant);
    if (writer->grant.Empty()) continue;
    writer->Become(State::kWriting);
    *To(*writer).mutable_write_grant()->mutable_tensors() = writer->grant.ToProto();
  }
  unwritten_.Remove(orphans);
  const bool finished = unwritten_.Empty();
  if (finished) FinishWrite();
  // The next loader may not write all that a lost one did.
  const bool reloads = !finished && writers.front()->loads;
  v1::DaemonCommand command = RosterCommand(reloads ? unwritten_ : orphans);
  finished ? Announce(std::move(command)) : ToShards(std::move(command));
  Enter(finished ? Phase::kComputing : Phase::kWriting);
}

void Job::FinishWrite() {
  record_.written_term = record_.stamp.term();
  if (!has_weights_) Forgive();  // nobody can have pushed yet
  if (loaded_ && !loaded_->path().empty()) TakeLoaded();
  has_weights_ |= !loaded_ || !loaded_->path().empty();
  std::vector<PeerId> loaders;
  for (Trainer* member : membership_.members()) {
    if (member->state != State::kWritten) continue;
    member->Become(State::kComputing);
    if (member->loads && loaded_) {
      loaders.push_back(member->peer);
    } else {
      *To(*member).mutable_written()->mutable_tensors() = offered_.ToProto();
    }
  }
  if (!loaded_) return;
  v1::CoordinatorMessage& message =
      outbox_.to_many_trainers.emplace_back(loaders, v1::CoordinatorMessage()).second;
  *message.mutable_stamp() = record_.stamp;
  *message.mutable_written()->mutable_tensors() = loaded_->tensors();
  *message.mutable_written()->mutable_loaded() = *std::move(loaded_);
  loaded_.reset();
}

void Job::TakeLoaded() {
  const v1::Ledger& ledger = loaded_->ledger();
  if (loaded_->takes_progress()) record_.progress = ledger.progress();
  record_.stamp.set_step(record_.progress.step());
  if (!ledger.update_counts().empty()) {
    for (uint32_t tensor : TensorSet(loaded_->tensors()).Ids()) {
      record_.update_counts[tensor] = ledger.update_counts(static_cast<int>(tensor));
    }
  }
  const size_t tensors = TensorSet(loaded_->tensors()).Ids().size();
  if (!ledger.update_counts().empty() && tensors == setup_.layout.tensors().size()) {
    record_.damage = absl::OkStatus();
  }
  record_.has_loaded = true;
  if (!has_weights_) {
    for (const std::string& warning : loaded_->warnings()) {
      outbox_.Note(LogLevel::kWarning, "job '", name(), "': ", warning);
    }
  }
  if (loaded_->is_foreign()) {
    readers_.NoteCheckpointLost();
    checkpoint_.clear();
    record_.lineage.Clear();
    record_.lineage.set_run(context_.new_id());
  } else if (loaded_->takes_progress() && !ledger.update_counts().empty() &&
             tensors == setup_.layout.tensors().size()) {
    checkpoint_ = loaded_->path();
    if (has_weights_) {  // otherwise it is a rollback, after which the same run goes on
      record_.lineage =
          checkpoint::Descend(ledger.lineage(), record_.progress.step(), context_.new_id());
    }
  }
  outbox_.Note(LogLevel::kInfo, "job '", name(), "': loaded a checkpoint, and is at step ",
               record_.progress.step());
  const std::vector<Trainer*>& members = membership_.members();
  const auto loads = [](const Trainer* member) {
    return member->state == State::kWritten && member->loads;
  };
  if (!std::all_of(members.begin(), members.end(), loads)) {
    return Doom("a checkpoint was loaded by some trainers, but not by all");
  }
  record_.stamp.set_attempt(record_.stamp.attempt() + 1);  // drops what was pushed
  Forgive();
}

}  // namespace zerod::server
