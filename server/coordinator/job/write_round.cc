#include "server/coordinator/job/write_round.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/messages.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace zerod::server {
namespace {

// The loader is the lowest member that loads or, where nodes have their own disks, the lowest that
// has the newest checkpoint.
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

absl::Status WriteRound::OnBeginWrite(Trainer& member, const v1::BeginWrite& begin) const {
  const size_t tensors = setup_.layout.tensors().size();
  member.offer = TensorSet(begin.tensors());
  if (!member.offer.Within(tensors)) return Invalid("BeginWrite names tensors that do not exist");
  const bool offers_all = member.offer.Ids().size() == tensors;
  if (!state_.has_weights && !offers_all) {
    return Refused("the job has no weights yet, so a write must offer every tensor");
  }
  const bool rolls_back = !state_.has_weights && !state_.checkpoint.empty();
  if (rolls_back && !begin.load()) return Refused("the job must first load ", state_.checkpoint);
  if (begin.load() && !(offers_all && (state_.HasAllValues() || rolls_back))) {
    return Refused("a load must offer every tensor, after the job's first write");
  }
  if (!begin.load_settings().empty()) {
    ZEROD_RETURN_IF_ERROR(CheckName("a load's settings", begin.load_settings()));
  }
  member.is_offer_negligible = begin.is_negligible() && !begin.load();
  member.proposal = begin.proposal();
  member.loads = begin.load();
  member.load_settings = begin.load_settings();
  member.own_checkpoint = begin.own_checkpoint();
  member.Become(Trainer::State::kOffering);
  return absl::OkStatus();
}

absl::Status WriteRound::OnEndWrite(Trainer& member, const v1::EndWrite& end) {
  for (const auto& [tensor, count] : end.update_counts()) {
    if (!member.grant.Has(tensor) || count > kMaxCount) return Invalid("an update count is wrong");
  }
  if (member.loads) {
    ZEROD_RETURN_IF_ERROR(CheckLoaded(setup_.layout, end.loaded()));
    const absl::Status error = FromProto(end.loaded().error());
    if (absl::IsDataLoss(error) && HasOtherDisk(member, membership_.members())) {
      outbox_.Note(LogLevel::kWarning, "job '", setup_.name,
                   "': another node's disk is tried, since ", member.Name(),
                   " cannot load: ", Printable(std::string(error.message())));
      member.own_checkpoint.Clear();
    } else {
      loaded_ = end.loaded();
    }
  }
  // What a failed load has written is undone, like the work of a lost writer.
  if (!member.loads || !end.loaded().path().empty()) {
    pending_.Remove(member.grant);
    update_counts_.insert(end.update_counts().begin(), end.update_counts().end());
  }
  written_.Add(member.grant);
  member.Become(Trainer::State::kWritten);
  return absl::OkStatus();
}

void WriteRound::Begin() {
  const std::vector<Trainer*>& members = membership_.members();
  const auto is_offering = [](const Trainer* member) {
    return member->state == Trainer::State::kOffering;
  };
  proposals_differ_ = !std::ranges::all_of(members, [&](const Trainer* member) {
    return is_offering(member) && member->proposal == members.front()->proposal;
  });
  const bool is_negligible = std::ranges::all_of(members, [&](const Trainer* member) {
    return !is_offering(member) || member->is_offer_negligible;
  });
  offered_ = written_ = {};
  update_counts_.clear();
  const Trainer* loader = nullptr;
  for (Trainer* member : membership_.members()) {
    if (member->state != Trainer::State::kOffering) continue;
    offered_.Add(member->offer);
    member->Become(Trainer::State::kWritten);
    if (!member->loads) continue;
    if (loader == nullptr) loader = member;
    if (member->load_settings == loader->load_settings) continue;
    *loaded_.emplace().mutable_error() =
        ToProto(Refused(loader->Name(), " asked to load ", loader->load_settings, ", but ",
                        member->Name(), " ", member->load_settings));
  }
  pending_ = offered_;
  for (Trainer* member : members) {
    if (member->state == Trainer::State::kSealed) member->written_since_seal.Add(offered_);
  }
  const auto sealed = std::ranges::find(members, Trainer::State::kSealed, &Trainer::state);
  if (sealed == members.end() || is_negligible) return;
  const std::vector<uint32_t> ids = offered_.Ids();
  attempt_.MarkVoid(
      absl::StrCat(ids.empty() ? "a tensor" : "'" + setup_.layout.tensors()[ids[0]].name() + "'",
                   " was changed by some trainers, but not by ", (*sealed)->Name(),
                   ", which computed on the old weights"),
      absl::OkStatus(), offered_);
}

bool WriteRound::Grant() {
  ledger_.RaiseTerm();  // This fences off a writer that was lost, and may yet wake.
  // A first upload is discarded with its last uploader, and the joiners start afresh.
  if (!state_.has_weights && !pending_.Empty() && membership_.members().empty()) return false;
  // A load goes first, and so gets every tensor. After it, nothing more is granted.
  std::vector<Trainer*> writers = membership_.members();
  std::erase_if(writers, [&](const Trainer* member) {
    return loaded_ || member->state != Trainer::State::kWritten;
  });
  PutLoaderFirst(writers);
  TensorSet ungranted = pending_;
  for (Trainer* writer : writers) {
    writer->grant = writer->offer.Intersect(ungranted);
    ungranted.Remove(writer->grant);
    if (writer->grant.Empty()) continue;
    writer->Become(Trainer::State::kWriting);
    *To(*writer).mutable_write_grant()->mutable_tensors() = writer->grant.ToProto();
  }
  pending_.Remove(ungranted);
  const bool goes_on = !pending_.Empty();
  if (!goes_on) Finish();
  // The next loader may not write all that a lost one did.
  const TensorSet& revert = goes_on && writers.front()->loads ? pending_ : ungranted;
  v1::DaemonCommand command = attempt_.RosterCommand();
  if (!revert.Empty()) *command.mutable_roster()->mutable_revert() = revert.ToProto();
  goes_on ? shards_.Tell(std::move(command)) : shards_.Announce(std::move(command));
  return goes_on;
}

void WriteRound::Finish() {
  const bool is_first = !state_.has_weights;
  if (is_first) attempt_.ClearVoid();  // Nobody can have pushed yet.
  ledger_.SetUpdateCounts(update_counts_);
  ledger_.FinishWrite(written_, loaded_);
  v1::Written written;
  if (loaded_ || !update_counts_.empty()) {
    written.mutable_update_counts()->Add(state_.update_counts.begin(), state_.update_counts.end());
  }
  *written.mutable_tensors() = offered_.ToProto();
  written.set_proposals_differ(proposals_differ_);
  if (loaded_ && !loaded_->path().empty()) {
    for (const std::string& warning : loaded_->warnings()) {
      if (is_first) outbox_.Note(LogLevel::kWarning, "job '", setup_.name, "': ", warning);
    }
    NoteLoad();
  }
  std::vector<PeerId> loaders;
  for (Trainer* member : membership_.members()) {
    if (member->state != Trainer::State::kWritten) continue;
    member->Become(Trainer::State::kComputing);
    if (member->loads && loaded_) {
      loaders.push_back(member->peer);
    } else {
      *To(*member).mutable_written() = written;
    }
  }
  if (!loaded_) return;
  v1::CoordinatorMessage& message =
      outbox_.to_many_trainers.emplace_back(loaders, v1::CoordinatorMessage()).second;
  *message.mutable_stamp() = state_.stamp;
  *message.mutable_written() = std::move(written);
  *message.mutable_written()->mutable_tensors() = loaded_->tensors();
  *message.mutable_written()->mutable_loaded() = *std::exchange(loaded_, std::nullopt);
}

void WriteRound::NoteLoad() {
  outbox_.Note(LogLevel::kInfo, "job '", setup_.name, "': loaded a checkpoint, and is at step ",
               state_.progress.step());
  const auto loads = [](const Trainer* member) {
    return member->state == Trainer::State::kWritten && member->loads;
  };
  if (!std::ranges::all_of(membership_.members(), loads)) {
    return attempt_.MarkVoid("a checkpoint was loaded by some trainers, but not by all");
  }
  ledger_.RaiseAttempt();
  attempt_.ClearVoid();
}

}  // namespace zerod::server
