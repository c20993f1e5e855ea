#include "client/loader.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "client/cast.h"
#include "client/convert.h"
#include "client/read_ahead.h"
#include "client/storage.h"
#include "common/box_math.h"
#include "common/checkpoint/catalog.h"
#include "common/checkpoint/lineage.h"
#include "common/checkpoint/names.h"
#include "common/checkpoint/reader.h"
#include "common/deadline.h"
#include "common/messages.h"
#include "common/tensor_set.h"

namespace zerod::client {
namespace {

using checkpoint::Reader;
using checkpoint::StoredTensor;

constexpr int kReadTries = 3;
constexpr absl::Duration kReadPause = absl::Milliseconds(500);

// Its own names, and then those that it would have in a model without wrappers.
std::vector<std::string> NamesOf(const v1::TensorSpec& spec) {
  std::vector<std::string> names{spec.name()};
  names.insert(names.end(), spec.aliases().begin(), spec.aliases().end());
  for (size_t i = 0, given = names.size(); i < given; ++i) {
    std::string plain = checkpoint::WithoutWrappers(names[i]);
    if (plain != names[i]) names.push_back(std::move(plain));
  }
  return names;
}

std::string Some(const std::vector<std::string>& names) {
  constexpr size_t kNamed = 3;
  const size_t named = std::min(names.size(), kNamed);
  return absl::StrCat(
      "'", absl::StrJoin(std::span(names).first(named), "', '"), "'",
      names.size() > named ? absl::StrCat(" and ", names.size() - named, " more") : "");
}

absl::Status OtherRule(const v1::Rule& stored, const GroupRule& own) {
  return Refused("its optimizer is ", ToString(stored), ", but the job's is ", own.text,
                 "; load it without optimizer states");
}

absl::Status CheckAnyRuleIsShared(const v1::JobSpec& stored, const StateSchema& own) {
  absl::flat_hash_set<std::string> rules{stored.rule().name()};
  for (const v1::Rule& rule : stored.group_rules()) rules.insert(rule.name());
  for (uint32_t group = 0; group < own.groups(); ++group) {
    if (rules.contains(own.RuleOf(group).name)) return absl::OkStatus();
  }
  return OtherRule(RuleOf(stored, 0), own.RuleOf(0));
}

absl::Status CheckFit(const TensorLayout& tensor, const StoredTensor& stored) {
  const std::vector<int64_t> shape(stored.spec.shape().begin(), stored.spec.shape().end());
  const DType dtype = stored.stored_dtype();
  if (shape == tensor.box().extent && Caster::CanCast(dtype, ArrayDType(tensor, kMaster))) {
    return absl::OkStatus();
  }
  return Refused("'", tensor.name(), "' is ", std::string(Name(dtype)), " [",
                 absl::StrJoin(shape, ", "), "] there, but ", std::string(Name(tensor.dtype())),
                 " [", absl::StrJoin(tensor.box().extent, ", "), "] in the model");
}

// A box of one of the job's arrays that a load replaces.
struct Replacement {
  uint32_t tensor;
  ArrayId array;
  Box box;
  const checkpoint::Piece* piece = nullptr;  // If there is none, the values are zeros.
};

struct LoadPlan {
  std::vector<Replacement> replacements;
  v1::Loaded outcome;  // What to report once every replacement has been written.
};

// Returns stored values. It is called once for each replacement that has a piece, in their order.
using ReadValues = std::function<absl::StatusOr<std::span<const std::byte>>(const Replacement&)>;

// A checkpoint of either kind.
struct Source {
  std::string path;
  const v1::JobSpec& spec;  // for the groups and their rules
  std::span<const StoredTensor> tensors;
};

// Each array is one piece.
std::vector<StoredTensor> TensorsOf(const ForeignCheckpoint::Contents& contents,
                                    const v1::JobSpec& spec) {
  std::vector<StoredTensor> tensors;
  for (const v1::TensorSpec& tensor : spec.tensors()) {
    const size_t id = tensors.size();
    StoredTensor& stored = tensors.emplace_back(StoredTensor{tensor, contents.update_counts[id]});
    if (!contents.has_values[id]) continue;
    const std::vector<int64_t>& shape = contents.spec.tensors[id].shape;
    const checkpoint::Piece whole{.box = {std::vector<int64_t>(shape.size()), shape}};
    stored.slots[kMasterSlot] = {whole};
    if (tensor.kind() != v1::TENSOR_KIND_TRAINABLE) continue;
    for (const std::string& slot : RuleOf(spec, tensor.group()).slots())
      stored.slots[slot] = {whole};
  }
  return tensors;
}

v1::OwnCheckpoint Own(const std::string& run, uint64_t step, int64_t created_us) {
  v1::OwnCheckpoint own;
  own.set_run(run);
  own.set_step(step);
  own.set_created_us(created_us);
  return own;
}

class CheckpointLoader final : public Loader {
 public:
  CheckpointLoader(const LoadOptions& options, const LoadTarget& target)
      : options_(options),
        target_(target),
        layout_(target.job.layout),
        storage_(options.directory, target.step_timeout,
                 [this] { return stopped_ = target_.check(); }) {}

  absl::StatusOr<v1::OwnCheckpoint> Offer() override {
    const absl::Status status = options_.foreign != nullptr
                                    ? Heeded(options_.foreign->Open()).status()
                                    : Patiently([this] { return Choose(); });
    ZEROD_RETURN_IF_ERROR(stopped_);
    offered_ = status;
    if (IsStorageFailure(status)) return Own("unreadable", 0, std::numeric_limits<int64_t>::max());
    if (reader_ == nullptr)
      return absl::IsDataLoss(status) ? Own("damaged", 0, 1) : v1::OwnCheckpoint();
    const checkpoint::Summary& summary = reader_->summary();
    return Own(summary.lineage.run(), summary.progress.step(), summary.created_us);
  }

  absl::StatusOr<v1::Loaded> Run() override {
    absl::Status status = offered_.value_or(absl::OkStatus());
    if (status.ok()) {
      status = options_.foreign != nullptr ? LoadForeign() : Patiently([this] { return Load(); });
    }
    ZEROD_RETURN_IF_ERROR(stopped_);
    if (!status.ok()) *result_.mutable_error() = zerod::ToProto(status);
    return std::exchange(result_, {});
  }

 private:
  // Network file systems fail now and then for a moment.
  absl::Status Patiently(const std::function<absl::Status()>& attempt) {
    absl::Status status = attempt();
    for (int tries = 1; tries < kReadTries && checkpoint::IsReadFailure(status) && !has_put_;
         ++tries) {
      for (Deadline pause(kReadPause); pause.Continue().ok(); absl::SleepFor(Deadline::kSlice)) {
        ZEROD_RETURN_IF_ERROR(stopped_ = target_.check());
      }
      result_.Clear();
      status = attempt();
    }
    return status;
  }

  absl::Status Load() {
    if (!std::exchange(offered_, std::nullopt)) ZEROD_RETURN_IF_ERROR(Choose());
    if (reader_ == nullptr) return absl::OkStatus();
    ZEROD_ASSIGN_OR_RETURN(v1::Ledger ledger,
                           storage_.Call([reader = reader_] { return ReadLedger(*reader); }));
    const LoadPlan plan = Plan(reader_->path(), std::move(ledger));
    std::vector<checkpoint::TypedPiece> pieces;
    for (const Replacement& each : plan.replacements) {
      if (each.piece != nullptr)
        pieces.push_back({each.piece, sources_[each.tensor]->stored_dtype()});
    }
    ReadAhead values(storage_, reader_, std::move(pieces), ReadAhead::Purpose::kLoad);
    return Put(plan, [&](const Replacement&) { return values.Next(); });
  }

  // Leaves `reader_` at the first candidate that is whole, or that does not fit, or else null.
  absl::Status Choose() {
    reader_.reset();
    ZEROD_ASSIGN_OR_RETURN(const checkpoint::Candidates candidates, FindCandidates());
    std::vector<std::string> failures;
    if (!candidates.latest.ok()) failures.emplace_back(candidates.latest.message());
    for (const std::string& path : candidates.paths) {
      absl::Status status = Open(path);
      ZEROD_RETURN_IF_ERROR(stopped_);
      ZEROD_RETURN_IF_ERROR(candidates.ambiguity);
      if (status.ok()) {
        status = Annotate(Match(SourceOfReader()), path + " does not fit the model");
        // An older one that happens to fit is not what the user meant.
        if (target_.rolls_back == nullptr) ZEROD_RETURN_IF_ERROR(status);
        if (status.ok() && target_.rolls_back != nullptr) status = CheckRollback(*reader_);
        if (status.ok()) status = Check();
      }
      ZEROD_RETURN_IF_ERROR(stopped_);
      if (status.ok()) {
        for (const std::string& failure : failures) {
          result_.add_warnings(absl::StrCat(failure, "; the newest good checkpoint is ", path));
        }
        return status;
      }
      reader_.reset();
      // It may well be whole, and an older one would lose its steps.
      if (IsStorageFailure(status)) return status;
      failures.emplace_back(status.message());
    }
    ZEROD_RETURN_IF_ERROR(candidates.listing);
    if (candidates.paths.empty() && absl::IsNotFound(candidates.latest)) return absl::OkStatus();
    constexpr size_t kShown = 4;
    failures.resize(std::min(failures.size(), kShown));
    return Fail(
        absl::StatusCode::kDataLoss,
        options_.tag.empty() ? "no checkpoint in " + options_.directory + " is whole: " : "",
        absl::StrJoin(failures, "; "));
  }

  absl::StatusOr<checkpoint::Candidates> FindCandidates() {
    std::optional<v1::Lineage> lineage;
    if (target_.rolls_back != nullptr) lineage = *target_.rolls_back;
    return storage_.Call([directory = options_.directory, tag = options_.tag, lineage] {
      return lineage ? checkpoint::FindInHistory(directory, tag, *lineage)
                     : checkpoint::FindCandidates(directory, tag);
    });
  }

  absl::Status Open(const std::string& path) {
    ZEROD_ASSIGN_OR_RETURN(Reader reader, storage_.Call([path] { return Reader::Open(path); }));
    reader_ = ShareOpenFiles(std::move(reader));
    return absl::OkStatus();
  }

  Source SourceOfReader() { return {reader_->path(), reader_->summary().spec, reader_->tensors()}; }

  // For the results of a foreign checkpoint.
  template <typename T>
  absl::StatusOr<T> Heeded(absl::StatusOr<T> result) {
    if (absl::IsCancelled(result.status())) stopped_ = result.status();
    return result;
  }

  absl::Status LoadForeign() {
    ZEROD_ASSIGN_OR_RETURN(const ForeignCheckpoint::Contents contents,
                           Heeded(options_.foreign->Open()));
    const v1::JobSpec spec = client::ToProto(contents.spec);
    if (contents.update_counts.size() != contents.spec.tensors.size() ||
        contents.has_values.size() != contents.spec.tensors.size()) {
      return Invalid("the contents of ", contents.path, " do not fit each other");
    }
    const std::vector<StoredTensor> tensors = TensorsOf(contents, spec);
    const auto read = [&](const Replacement& each) {
      const StoredTensor& stored = *sources_[each.tensor];
      const std::string slot = SlotName(layout_.tensors()[each.tensor], each.array);
      auto values = Heeded(options_.foreign->Read(&stored - tensors.data(), slot));
      if (values.ok() && values->size() != Elements(each.box) * SizeBytes(stored.stored_dtype())) {
        values = Invalid("the ", slot, " of '", stored.spec.name(), "' has the wrong size");
      }
      return values;
    };
    const Source source{contents.path, spec, tensors};
    ZEROD_RETURN_IF_ERROR(Annotate(Match(source), source.path + " does not fit the model"));
    v1::Ledger& ledger = *result_.mutable_ledger();
    ledger.mutable_progress()->set_step(contents.progress.step);
    ledger.mutable_progress()->set_skipped_steps(contents.progress.skipped_steps);
    ledger.mutable_progress()->set_client_state(contents.progress.client_state);
    ledger.set_user_state(contents.user_state);
    const absl::Status acceptable = CheckLoaded(layout_, result_);
    v1::Ledger taken = std::exchange(ledger, {});
    ZEROD_RETURN_IF_ERROR(Annotate(acceptable, source.path));
    result_.set_is_foreign(true);
    result_.mutable_warnings()->Add(contents.warnings.begin(), contents.warnings.end());
    return Put(Plan(source.path, std::move(taken)), read);
  }

  absl::Status Match(const Source& source) {
    if (options_.optimizer_state) {
      ZEROD_RETURN_IF_ERROR(CheckAnyRuleIsShared(source.spec, layout_.schema()));
    }
    absl::flat_hash_map<std::string, const StoredTensor*> by_name;
    for (const StoredTensor& stored : source.tensors) {
      for (const std::string& name : NamesOf(stored.spec)) by_name.emplace(name, &stored);
      by_name[stored.spec.name()] = &stored;  // A tensor that has this very name goes first.
    }
    sources_.assign(layout_.tensors().size(), nullptr);
    std::vector<bool> used(source.tensors.size());
    std::vector<std::string> missing;
    absl::Status misfit;
    google::protobuf::RepeatedPtrField<v1::TensorSpec> other_shapes;
    for (size_t id = 0; id < sources_.size(); ++id) {
      for (const std::string& name : NamesOf(target_.job.spec.tensors(static_cast<int>(id)))) {
        const auto found = by_name.find(name);
        if (sources_[id] == nullptr && found != by_name.end()) sources_[id] = found->second;
      }
      const TensorLayout& tensor = layout_.tensors()[id];
      const bool is_state = tensor.kind() == v1::TENSOR_KIND_STATE;
      if (is_state && !options_.optimizer_state) sources_[id] = nullptr;
      if (sources_[id] == nullptr) {
        if (!is_state) missing.push_back(tensor.name());
        continue;
      }
      if (const absl::Status fit = CheckFit(tensor, *sources_[id]); !fit.ok()) {
        if (tensor.trainable() || sources_[id]->shape() == tensor.box().extent) return fit;
        misfit.Update(fit);
        v1::TensorSpec& other = *other_shapes.Add();
        other.set_name(tensor.name());
        *other.mutable_shape() = sources_[id]->spec.shape();
      }
      const v1::TensorSpec& stored = sources_[id]->spec;
      const v1::Rule& rule = RuleOf(source.spec, stored.group());
      if (options_.optimizer_state && tensor.trainable() && stored.kind() == tensor.kind() &&
          (rule.name() != tensor.rule().name || !tensor.rule().LackingSlots(rule).empty())) {
        if (rule.name() == tensor.rule().name) {
          for (std::string& slot : tensor.rule().LackingSlots(rule))
            result_.add_lacking_slots(std::move(slot));
        }
        return Annotate(OtherRule(rule, tensor.rule()), "for '" + tensor.name() + "'");
      }
      used[sources_[id] - source.tensors.data()] = true;
    }
    std::vector<std::string> others;
    for (size_t i = 0; i < used.size(); ++i) {
      const v1::TensorSpec& stored = source.tensors[i].spec;
      if (used[i]) continue;
      if (stored.kind() != v1::TENSOR_KIND_STATE) {
        others.push_back(stored.name());
      } else if (options_.optimizer_state && options_.strict) {
        return Refused("it has the optimizer state '", stored.name(),
                       "', which the job's optimizer lacks; load it without optimizer states");
      }
    }
    differences_.clear();
    if (!missing.empty()) differences_.push_back("it lacks " + Some(missing));
    if (!others.empty()) differences_.push_back("the model lacks " + Some(others));
    if (differences_.empty() || (!options_.strict && std::ranges::count(used, true) > 0)) {
      *result_.mutable_other_shapes() = std::move(other_shapes);
      return misfit;
    }
    return Refused(absl::StrJoin(differences_, ", and "));
  }

  absl::Status CheckRollback(const Reader& reader) const {
    const checkpoint::Summary& summary = reader.summary();
    const std::string& run = summary.lineage.run();
    // The job may have loaded this one. It may then train other tensors than the checkpoint's run
    // did, and a record that names no run does not say whose it was.
    const bool is_named = reader.path().ends_with("/" + options_.tag);
    if (!checkpoint::IsInHistory(*target_.rolls_back, run, summary.progress.step()) &&
        !(is_named && run == checkpoint::RunOfJob(summary.job))) {
      return Refused(reader.path(), " is another run's");
    }
    for (size_t id = 0; id < sources_.size(); ++id) {
      const TensorLayout& tensor = layout_.tensors()[id];
      if (sources_[id] == nullptr) continue;
      if (sources_[id]->has_values() && (is_named || sources_[id]->spec.kind() == tensor.kind()))
        continue;
      return Refused(reader.path(), " does not have '", tensor.name(), "' as the job does");
    }
    return absl::OkStatus();
  }

  absl::Status Check() {
    const bool masters_only = !options_.optimizer_state;
    headway_ = {reader_->path(), 0, reader_->SizeBytes(masters_only)};
    ZEROD_RETURN_IF_ERROR(storage_.Call([reader = reader_] { return reader->VerifyStates(); }));
    const std::vector<checkpoint::TypedPiece> pieces = reader_->Pieces(masters_only);
    ReadAhead checks(storage_, reader_, pieces, ReadAhead::Purpose::kCheck);
    for (const checkpoint::TypedPiece& piece : pieces) {
      ZEROD_RETURN_IF_ERROR(checks.Next().status());
      ZEROD_RETURN_IF_ERROR(Advance(/*checking=*/true, piece.SizeBytes()));
    }
    return absl::OkStatus();
  }

  absl::Status Advance(bool checking, size_t bytes) {
    headway_.done_bytes += bytes;
    if (options_.on_headway) options_.on_headway(checking, headway_);
    return stopped_ = target_.check();
  }

  // Without the update counts.
  static absl::StatusOr<v1::Ledger> ReadLedger(Reader& reader) {
    v1::Ledger ledger;
    *ledger.mutable_progress() = reader.summary().progress;
    *ledger.mutable_lineage() = reader.summary().lineage;
    ZEROD_ASSIGN_OR_RETURN(*ledger.mutable_progress()->mutable_client_state(),
                           reader.ReadState(reader.summary().client_state));
    ZEROD_ASSIGN_OR_RETURN(*ledger.mutable_user_state(),
                           reader.ReadState(reader.summary().user_state));
    return ledger;
  }

  LoadPlan Plan(const std::string& path, v1::Ledger ledger) {
    LoadPlan plan;
    TensorSet taken;
    std::vector<std::string> left_out;
    std::vector<std::string> stateless;
    for (uint32_t id = 0; id < sources_.size(); ++id) {
      const StoredTensor* const stored = sources_[id];
      if (options_.optimizer_state) {
        const bool trained = stored != nullptr && stored->spec.kind() == v1::TENSOR_KIND_TRAINABLE;
        ledger.add_update_counts(trained ? stored->update_count : 0);
      }
      if (options_.optimizer_state && stored == nullptr &&
          layout_.tensors()[id].kind() == v1::TENSOR_KIND_STATE) {
        // The state of a tensor that was frozen when it was saved is empty.
        for (int64_t chunk = 0; chunk < layout_.tensors()[id].chunks(); ++chunk) {
          plan.replacements.push_back({id, kMaster, layout_.tensors()[id].ChunkBox(chunk)});
        }
        taken.Add(id);
      }
      if (stored == nullptr) continue;
      if (!stored->has_values()) {
        // The save left it out on purpose, which is worth a warning only if the job trains it.
        if (layout_.tensors()[id].trainable()) left_out.push_back(stored->spec.name());
        continue;
      }
      taken.Add(id);
      if (options_.optimizer_state && !layout_.tensors()[id].trainable() &&
          stored->spec.kind() == v1::TENSOR_KIND_TRAINABLE && stored->update_count > 0) {
        stateless.push_back(layout_.tensors()[id].name());
      }
      const ArrayId end =
          options_.optimizer_state ? EndOfArrays(layout_.tensors()[id]) : kFirstSlot;
      for (ArrayId array = kMaster; array < end; ++array) {
        // A tensor that was frozen when it was saved starts with slots of zeros.
        const std::string slot = SlotName(layout_.tensors()[id], array);
        const bool is_stored = stored->slots.contains(slot);
        for (const checkpoint::Piece& piece : stored->slots.at(is_stored ? slot : kMasterSlot)) {
          plan.replacements.push_back({id, array, piece.box, is_stored ? &piece : nullptr});
        }
      }
    }
    if (!left_out.empty())
      differences_.push_back("it was saved without the frozen " + Some(left_out));
    if (!stateless.empty()) {
      differences_.push_back("the optimizer state of " + Some(stateless) +
                             " is dropped, as the job has them frozen; to keep it, freeze them "
                             "only after the load");
    }
    if (!differences_.empty()) {
      plan.outcome.add_warnings(
          absl::StrCat(path, " is loaded in part: ", absl::StrJoin(differences_, ", and ")));
    }
    plan.outcome.set_path(path);
    plan.outcome.set_takes_progress(options_.progress);
    *plan.outcome.mutable_tensors() = taken.ToProto();
    *plan.outcome.mutable_ledger() = std::move(ledger);
    return plan;
  }

  absl::Status Put(const LoadPlan& plan, const ReadValues& read) {
    headway_ = {plan.outcome.path()};
    for (const Replacement& each : plan.replacements) {
      if (each.piece == nullptr) continue;
      headway_.total_bytes += Elements(each.box) * SizeBytes(sources_[each.tensor]->stored_dtype());
    }
    for (const Replacement& each : plan.replacements) {
      const TensorLayout& tensor = layout_.tensors()[each.tensor];
      const DType dtype = ArrayDType(tensor, each.array);
      std::span<const std::byte> values;
      if (each.piece != nullptr) {
        ZEROD_ASSIGN_OR_RETURN(values, read(each));
        ZEROD_RETURN_IF_ERROR(Advance(/*checking=*/false, values.size()));
        values = caster_.Cast(values, sources_[each.tensor]->stored_dtype(), dtype);
      } else {
        zeros_.resize(Elements(each.box) * SizeBytes(dtype));
        values = zeros_;
      }
      has_put_ = true;
      const ConstView view{each.tensor, dtype, values, each.box};
      ZEROD_RETURN_IF_ERROR(stopped_ = target_.put(view, SlotName(tensor, each.array)));
    }
    result_.MergeFrom(plan.outcome);
    return absl::OkStatus();
  }

  const LoadOptions& options_;
  const LoadTarget& target_;
  const Layout& layout_;
  Storage storage_;
  std::shared_ptr<Reader> reader_;
  std::optional<absl::Status> offered_;       // the outcome of Offer's choice, until a load uses it
  std::vector<const StoredTensor*> sources_;  // by the job's tensor; null if there is none
  std::vector<std::string> differences_;
  Caster caster_;
  std::vector<std::byte> zeros_;
  Headway headway_;
  bool has_put_ = false;
  absl::Status stopped_;  // by the target
  v1::Loaded result_;
};

}  // namespace

std::unique_ptr<Loader> MakeLoader(const LoadOptions& options, const LoadTarget& target) {
  return std::make_unique<CheckpointLoader>(options, target);
}

bool IsStorageFailure(const absl::Status& error) {
  return checkpoint::IsReadFailure(error) || absl::IsDeadlineExceeded(error);
}

}  // namespace zerod::client
