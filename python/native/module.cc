// zerod._native: zerod::Trainer for Python. _native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>

#include "client/step.h"
#include "common/gpu/runtime.h"
#include "common/hash.h"
#include "common/status.h"
#include "python/native/caller.h"
#include "python/native/device.h"
#include "python/native/foreign.h"
#include "python/native/parts.h"
#include "python/native/values.h"
#include "python/native/views.h"
#include "zerod/trainer.h"

namespace zerod::python {
namespace {

using namespace nb::literals;
using client::Phase;

constexpr const char* kReadingHint =
    "; after engine.backward or within no_sync(), every trainer must read the gradient if one does";

// It keeps arrays for as long as the client may use them, and results until Python has them safe,
// since KeyboardInterrupt can drop a call's return value.
class PyTrainer : public Caller {
 public:
  PyTrainer(TrainerOptions options, const JobSpec& spec, nb::handle accelerator)
      : Caller("the engine") {
    if (!accelerator.is_none()) {
      place_ = nb::cast<Place>(accelerator.attr("dlpack_device"));
      options.device = MakeDevice(accelerator, *place_, *this);
    }
    options.interrupted = SignalCheck();
    options.on_long_wait = [this](const std::string& whom) {
      InPython([&] {
        const nb::object log = nb::module_::import_("logging").attr("getLogger")("zerod");
        const bool is_reading = trainer_ != nullptr && step().phase() == Phase::kAwaitingNorm;
        log.attr("warning")("still waiting for %s%s", whom, is_reading ? kReadingHint : "");
      }).IgnoreError();
    };
    trainer_ = Get([&] { return Trainer::Attach(std::move(options), spec); });
  }

  // The client's threads may be waiting for the GIL.
  ~PyTrainer() {
    const nb::gil_scoped_release unlocked;
    trainer_.reset();
  }

  Trainer* operator->() const { return trainer_.get(); }
  client::Step& step() const { return trainer_->step(); }

  std::vector<View> Targets(const Arrays& arrays) const { return Views(arrays, place_); }
  std::vector<ConstView> Sources(const Arrays& arrays) const { return ConstViews(arrays, place_); }

  // The arrays are kept until they have been copied. It waits while too much is kept so.
  void StartPush(Arrays arrays, const Contribution& contribution) {
    constexpr size_t kMostKeptBytes = size_t{256} << 20;
    const std::vector<ConstView> views = Sources(arrays);
    size_t kept_bytes = 0;
    size_t most_unfinished = SIZE_MAX;
    for (size_t newer = 0; newer < pushing_.size() && most_unfinished == SIZE_MAX; ++newer) {
      for (const auto& [target, array] : pushing_[pushing_.size() - 1 - newer])
        kept_bytes += array.nbytes();
      if (kept_bytes > kMostKeptBytes && newer > 0) most_unfinished = newer;
    }
    const size_t unfinished = Get([&] { return trainer_->AwaitPushes(most_unfinished); });
    while (pushing_.size() > unfinished) pushing_.pop_front();
    // Only a push that has started may be counted, and its arrays must be kept whatever is raised.
    Run([&] {
      ZEROD_RETURN_IF_ERROR(trainer_->StartPush(views, contribution));
      pushing_.push_back(std::move(arrays));
      return absl::OkStatus();
    });
  }

  void AwaitPushes() {
    Get([&] { return trainer_->AwaitPushes(); });
    pushing_.clear();
  }

  void Rejoin() {
    Run([&] {
      step().FallBehind(trainer_->state().was_sent_away);
      decision_.reset();
      written_.reset();
      loaded_.reset();
      return trainer_->Rejoin();
    });
    ReleaseArrays();
  }

  bool Resume() {
    const bool has_resumed = Get([&] { return trainer_->Resume(); });
    if (has_resumed) ReleaseArrays();
    return has_resumed;
  }

  void Seal(double weight, const std::optional<Commit>& commit, const std::optional<Share>& share) {
    Advance(commit ? Phase::kAwaitingDecision : Phase::kAwaitingNorm,
            [&] { return trainer_->Seal(weight, commit, share); });
    pushing_.clear();
  }

  std::optional<Norms> AwaitNorms() {
    Run([&] { return ReceiveNorm(); });
    return step().phase() == Phase::kCommitting ? std::optional(norms_) : std::nullopt;
  }

  // It does nothing unless the step is measured. A step that is lost is reopened without a message.
  void Reopen(const Reopening& reopening = {}) {
    const auto is_due = [&] {
      return step().phase() >= Phase::kAwaitingNorm && step().phase() <= Phase::kReopening;
    };
    if (!is_due()) return;
    Run([&] {
      absl::Status status = step().is_behind() ? absl::OkStatus() : ReceiveNorm();
      if (status.ok() && is_due() && !step().is_behind()) {
        status = trainer_->Reopen(reopening).status();
      }
      if (step().is_behind() || trainer_->MayRejoin()) step().SkipTo(Phase::kComputing);
      return status;
    });
  }

  // A step that is sealed may read from the job only once it has the norm.
  void BeforeReading() {
    if (step().phase() != Phase::kAwaitingNorm || step().is_behind()) return;
    Run([&] { return ReceiveNorm(); });
  }

  // Reopens the step for a call that needs that. Returns false if the attempt is void.
  bool MayPush() {
    Reopen();
    return step().phase() != Phase::kVoid;
  }

  void SendCommit(const Commit& commit) {
    Advance(Phase::kAwaitingDecision, [&] {
      ZEROD_RETURN_IF_ERROR(ReceiveNorm());
      return step().phase() == Phase::kCommitting ? trainer_->SendCommit(commit) : absl::OkStatus();
    });
  }

  std::optional<Decision> AwaitDecision() {
    Run([&] {
      if (step().is_behind() || step().phase() != Phase::kAwaitingDecision) return absl::OkStatus();
      ZEROD_ASSIGN_OR_RETURN(decision_, trainer_->AwaitDecision());
      return absl::OkStatus();
    });
    return decision_;
  }

  void FinishStep() {
    decision_.reset();
    step().SkipTo(Phase::kComputing);
  }

  uint64_t StartFetch(Arrays arrays, bool remember) {
    const std::vector<View> views = Targets(arrays);
    BeforeReading();
    const uint64_t ticket = Get([&] { return trainer_->StartFetch(views, remember); });
    fetching_[ticket] = std::move(arrays);
    return ticket;
  }

  // It may be repeated, since KeyboardInterrupt can come just after it.
  void AwaitFetch(uint64_t ticket) {
    if (!fetching_.contains(ticket)) return;
    Run([&] { return trainer_->AwaitFetch(ticket); });
    fetching_.erase(ticket);
  }

  void DropFetch(uint64_t ticket) {
    Run([&] {
      trainer_->DropFetch(ticket);
      return absl::OkStatus();
    });
    fetching_.erase(ticket);
  }

  // `produce` returns some of a tensor's arrays, each with the name of its slot.
  std::vector<uint32_t> Write(const std::vector<uint32_t>& tensors, const nb::callable& produce,
                              const std::map<uint32_t, uint64_t>& update_counts, bool is_negligible,
                              uint64_t proposal) {
    Arrays current;  // let go of only under the GIL
    std::vector<ConstView> views;
    std::vector<std::string> slots;
    const auto put = [&](uint32_t tensor) {
      ZEROD_RETURN_IF_ERROR(InPython([&] {
        current.clear();
        slots.clear();
        for (const nb::handle made : produce(tensor)) {
          slots.push_back(nb::cast<std::string>(made[0]));
          current.emplace_back(tensor, nb::cast<Array>(made[1], /*convert=*/false));
        }
        views = Sources(current);
      }));
      for (size_t i = 0; i < views.size(); ++i) {
        ZEROD_RETURN_IF_ERROR(trainer_->Put(views[i], slots[i]));
      }
      return absl::OkStatus();
    };
    Reopen();
    Run([&] {
      if (written_) return absl::OkStatus();
      proposal_ = {proposal};
      ZEROD_ASSIGN_OR_RETURN(
          written_, trainer_->Write(tensors, put, {is_negligible, &proposal_, update_counts}));
      return absl::OkStatus();
    });
    return *written_;
  }

  bool is_proposal_shared() const { return proposal_.is_shared; }
  void ForgetWritten() { written_.reset(); }

  // `on_headway` gets whether it is checking, the path, and the bytes done and in all.
  Loaded Load(const std::string& directory, const std::string& tag, bool strict,
              bool optimizer_state, bool progress, const std::string& settings,
              const nb::callable& on_headway, nb::handle foreign) {
    Reopen();
    PyForeign reader(foreign, *this);
    const auto tell = [&](bool checking, const Headway& headway) {
      InPython([&] {
        on_headway(checking, headway.path, headway.done_bytes, headway.total_bytes);
      }).IgnoreError();
    };
    Run([&] {
      if (loaded_) return absl::OkStatus();
      ZEROD_ASSIGN_OR_RETURN(
          loaded_, trainer_->Load({directory, tag, strict, optimizer_state, progress, settings,
                                   tell, foreign.is_none() ? nullptr : &reader}));
      return absl::OkStatus();
    });
    return *loaded_;
  }
  void ForgetLoaded() { loaded_.reset(); }

 private:
  // Makes the call that leads to `next`. A step that is lost goes there without it.
  template <typename Call>
  void Advance(Phase next, const Call& call) {
    Run([&] {
      absl::Status status = step().is_behind() ? absl::OkStatus() : call();
      if (status.ok() || trainer_->MayRejoin()) step().SkipTo(next);
      return status;
    });
  }

  absl::Status ReceiveNorm() {
    if (step().phase() != Phase::kAwaitingNorm) return absl::OkStatus();
    return trainer_->AwaitNorm(&norms_).status();
  }

  void ReleaseArrays() {
    pushing_.clear();
    fetching_.clear();
  }

  Norms norms_;
  std::optional<Decision> decision_;
  Proposal proposal_;
  std::optional<std::vector<uint32_t>> written_;
  std::optional<Loaded> loaded_;
  std::optional<Place> place_;
  std::map<uint64_t, Arrays> fetching_;
  std::deque<Arrays> pushing_;
  std::unique_ptr<Trainer> trainer_;
};

void Construct(PyTrainer* self, const std::vector<TensorTuple>& tensors,
               const std::vector<RuleTuple>& rules, const std::string& address,
               const std::string& job, bool ephemeral, const std::string& launch, bool elastic,
               uint32_t rank, uint32_t min_trainers, double step_timeout_s, Transport transport,
               const std::string& settings, const std::string& group_settings, Tier tier,
               const std::optional<std::tuple<std::string, uint64_t, uint32_t>>& periodic_save,
               const std::string& team, uint32_t team_size, nb::handle accelerator,
               const std::vector<std::string>& gpus, bool cuda_ipc, bool deterministic,
               const Credentials& credentials, uint32_t replicas, uint64_t gpu_allowance_bytes,
               uint64_t least_released_elements, bool node_local_storage, bool always_resumes,
               const nb::bytes& description, StatePrecision state) {
  TrainerOptions options{address,   job,      ephemeral,      launch,
                         elastic,   rank,     min_trainers,   step_timeout_s,
                         transport, settings, group_settings, tier};
  if (periodic_save) {
    const auto& [directory, every_steps, keep] = *periodic_save;
    options.periodic_save = {directory, every_steps, keep};
  }
  options.credentials = credentials;
  options.team = team;
  options.team_size = team_size;
  options.gpus = gpus;
  options.cuda_ipc = cuda_ipc;
  options.deterministic = deterministic;
  options.replicas = replicas;
  options.gpu_allowance_bytes = gpu_allowance_bytes;
  options.least_released_elements = least_released_elements;
  options.node_local_storage = node_local_storage;
  options.always_resumes = always_resumes;
  new (self) PyTrainer(std::move(options), ToSpec(tensors, rules, FromBytes(description), state),
                       accelerator);
}

// Python ignores what its own exit handlers raise, and gives them no way to set the status.
void FailAtExit() {
  static const pid_t pid = getpid();
  const auto fail = [](int status, void*) {
    if (status != 0 || getpid() != pid) return;
    std::fflush(nullptr);
    _exit(1);
  };
  on_exit(fail, nullptr);
}

// Python needs to tell fewer phases apart.
const char* NameOf(Phase phase) {
  if (phase < Phase::kAwaitingNorm) return "computing";
  if (phase < Phase::kReopening) return "measured";
  return phase == Phase::kReopening ? "reopening" : phase == Phase::kVoid ? "void" : "committed";
}

void BindTrainer(nb::module_& module) {
  nb::class_<PyTrainer>(module, "Trainer")
      .def("__init__", Construct, "tensors"_a, "rules"_a, "address"_a, "job"_a, "ephemeral"_a,
           "launch"_a, "elastic"_a, "rank"_a, "min_trainers"_a, "step_timeout_s"_a, "transport"_a,
           "settings"_a, "group_settings"_a, "tier"_a, "periodic_save"_a.none(), "team"_a,
           "team_size"_a, "accelerator"_a.none() = nb::none(),
           "gpus"_a = std::vector<std::string>(), "cuda_ipc"_a = true, "deterministic"_a = false,
           "credentials"_a = Credentials(), "replicas"_a = 1, "gpu_allowance_bytes"_a = 0,
           "least_released_elements"_a = 0, "node_local_storage"_a = false,
           "always_resumes"_a = false, "description"_a = nb::bytes(""),
           "state"_a = StatePrecision::kFp32)
      .def_prop_ro("admission", [](const PyTrainer& self) { return self->admission(); })
      .def(
          "push",
          [](PyTrainer& self, Arrays arrays, uint32_t first_micro_batch, uint32_t micro_batches,
             double weight, double scale, bool in_order, bool waits, bool replaces) {
            if (!self.MayPush()) return;
            const Contribution contribution{first_micro_batch, micro_batches, weight, scale,
                                            in_order,          replaces};
            if (!waits) return self.StartPush(std::move(arrays), contribution);
            const std::vector<ConstView> views = self.Sources(arrays);
            self.Run([&] { return self->Push(views, contribution); });
          },
          "arrays"_a.noconvert(), "first_micro_batch"_a, "micro_batches"_a, "weight"_a, "scale"_a,
          "in_order"_a, "waits"_a, "replaces"_a = false)
      .def_prop_ro("phase", [](const PyTrainer& self) { return NameOf(self.step().phase()); })
      .def("note_interrupt", [](PyTrainer& self) { self.step().set_is_interrupted(true); })
      .def("is_interrupted", [](const PyTrainer& self) { return self.step().is_interrupted(); })
      .def("end_interrupt", [](PyTrainer& self) { self.step().set_is_interrupted(false); })
      .def("is_behind", [](const PyTrainer& self) { return self.step().is_behind(); })
      .def("is_step_lost",
           [](const PyTrainer& self) { return self.step().is_behind() || self->MayRejoin(); })
      .def("lost_step_to_stop",
           [](const PyTrainer& self) {
             return self.step().fell_behind_at_stop() || self->state().was_sent_away;
           })
      .def("begin_catch_up", [](PyTrainer& self) { self.step().SkipTo(Phase::kDecided); })
      .def("end_catch_up", [](PyTrainer& self) { self.step().CatchUp(); })
      .def("await_pushes", &PyTrainer::AwaitPushes)
      .def("take_fallbacks", [](PyTrainer& self) { return self->TakeFallbacks(); })
      .def("is_cut_off", [](const PyTrainer& self) { return self->IsCutOff(); })
      .def("may_rejoin", [](const PyTrainer& self) { return self->MayRejoin(); })
      .def("rejoin", &PyTrainer::Rejoin)
      .def("hold",
           [](PyTrainer& self) {
             if (self.MayPush()) self.Run([&] { return self->Hold(); });
           })
      .def("has_pushed", [](const PyTrainer& self) { return self->HasPushed(); })
      .def("was_sent_away", [](const PyTrainer& self) { return self->state().was_sent_away; })
      .def("team_loss", [](const PyTrainer& self) { return self->state().team_loss; })
      .def("resume", &PyTrainer::Resume)
      .def_prop_ro(
          "seat",
          [](const PyTrainer& self) { return std::pair(self->seat().index, self->seat().count); })
      .def("end_micro_batch",
           [](PyTrainer& self, uint32_t number) {
             if (self.MayPush()) self.Run([&] { return self->EndMicroBatch(number); });
           })
      .def("flush", [](PyTrainer& self) { self.Run([&] { return self->Flush(); }); })
      .def("forecast", [](PyTrainer& self,
                          const GroupTuples& groups) { self.step().Forecast(ToGroups(groups)); })
      .def("note_wait", [](PyTrainer& self, double seconds) { self->NoteWait(seconds); })
      .def("set_gpu_allowance", [](PyTrainer& self, uint64_t bytes,
                                   const std::string& uuid) { self->SetGpuAllowance(bytes, uuid); })
      .def("abandon", [](PyTrainer& self, const std::string& reason) { self->Abandon(reason); })
      .def(
          "seal",
          [](PyTrainer& self, double weight, const std::optional<CommitTuple>& commit,
             uint32_t total, const std::vector<std::pair<uint32_t, double>>& dealt) {
            self.Seal(weight, commit ? std::optional(ToCommit(*commit)) : std::nullopt,
                      total > 0 ? std::optional(Share{total, dealt}) : std::nullopt);
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("norms", &PyTrainer::AwaitNorms)
      .def("reopen",
           [](PyTrainer& self, bool continues, bool restarts, std::vector<uint32_t> cleared,
              const std::vector<EditTuple>& edits) {
             Reopening reopening{continues, restarts, std::move(cleared)};
             for (const auto& [tensors, factor, low, high] : edits) {
               reopening.edits.push_back({tensors, factor, low, high});
             }
             self.Reopen(reopening);
           })
      .def("raise_void_error",
           [](const PyTrainer& self) {
             if (const absl::Status error = self.step().TakeError(); !error.ok()) Raise(error);
           })
      .def("update_count",
           [](const PyTrainer& self, uint32_t tensor) {
             return self->admission().update_counts.at(tensor);
           })
      .def("commit",
           [](PyTrainer& self, const CommitTuple& commit) { self.SendCommit(ToCommit(commit)); })
      .def("decision", &PyTrainer::AwaitDecision)
      .def("restate",
           [](PyTrainer& self, const nb::bytes& state, bool is_last) {
             const std::string copy = FromBytes(state);
             self.Run([&] { return self->Restate(copy, is_last); });
           })
      .def("finish_step", &PyTrainer::FinishStep)
      .def(
          "fetch",
          [](PyTrainer& self, const Arrays& arrays, const std::string& slot) {
            const std::vector<View> views = self.Targets(arrays);
            self.BeforeReading();
            self.Run([&] { return self->Fetch(views, slot); });
          },
          "arrays"_a.noconvert(), "slot"_a = "")
      .def(
          "edited",
          [](PyTrainer& self, const Arrays& arrays) {
            const std::vector<ConstView> views = self.Sources(arrays);
            return self.Get([&] { return self->Edited(views); });
          },
          "arrays"_a.noconvert())
      .def("start_fetch", &PyTrainer::StartFetch, "arrays"_a.noconvert(), "remember"_a)
      .def("await_fetch", &PyTrainer::AwaitFetch)
      .def("drop_fetch", &PyTrainer::DropFetch)
      .def(
          "remember",
          [](PyTrainer& self, const Arrays& arrays) {
            const std::vector<ConstView> views = self.Sources(arrays);
            self.Run([&] { return self->Remember(views); });
          },
          "arrays"_a.noconvert())
      .def("chunks", [](PyTrainer& self,
                        uint32_t tensor) { return self.Get([&] { return self->Chunks(tensor); }); })
      .def("amend",
           [](PyTrainer& self, const std::vector<TensorTuple>& tensors,
              const std::vector<RuleTuple>& rules, const std::vector<int32_t>& sources,
              const nb::bytes& description, StatePrecision state) {
             const JobSpec spec = ToSpec(tensors, rules, FromBytes(description), state);
             self.Reopen();
             self.Run([&] { return self->Amend(spec, sources); });
           })
      .def("write", &PyTrainer::Write, nb::arg(), nb::arg(), nb::arg(), "is_negligible"_a = false,
           "proposal"_a = 0)
      .def("is_proposal_shared", &PyTrainer::is_proposal_shared)
      .def("forget_written", &PyTrainer::ForgetWritten)
      .def("start_save",
           [](PyTrainer& self, const std::string& directory, const std::string& tag, bool latest,
              bool without_frozen, const nb::bytes& client_state, const nb::bytes& user_state,
              const nb::bytes& description,
              const std::vector<std::pair<uint32_t, nb::bytes>>& buffers,
              const std::vector<TensorTuple>& tensors,
              const std::vector<std::pair<int32_t, bool>>& origins) {
             SaveOptions options{.directory = directory,
                                 .tag = tag,
                                 .latest = latest,
                                 .without_frozen = without_frozen,
                                 .client_state = FromBytes(client_state),
                                 .user_state = FromBytes(user_state),
                                 .description = FromBytes(description)};
             for (const auto& [tensor, values] : buffers) {
               options.buffers[tensor] = FromBytes(values);
             }
             for (TensorSpec& spec : ToSpec(tensors, {}).tensors) {
               const auto [source, is_edited] = origins.at(options.tensors.size());
               options.tensors.push_back({std::move(spec), source, is_edited});
             }
             return self.Get([&] { return self->StartSave(options); }, kCheckpointError);
           })
      .def("watch_saves",
           [](PyTrainer& self) { return self.Get([&] { return self->WatchSaves(); }); })
      .def("load", &PyTrainer::Load, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg().none())
      .def("forget_loaded", &PyTrainer::ForgetLoaded)
      .def("leave", [](PyTrainer& self, const nb::bytes& state) {
        const std::string copy = FromBytes(state);
        return self.Get([&] { return self->Leave(copy); });
      });
  module.def(
      "fingerprint", [](const HostArray& array) { return Hash(array.data(), array.nbytes()); },
      "array"_a.noconvert(), nb::call_guard<nb::gil_scoped_release>());
  module.def("cuda_uuid", [](int ordinal) { return OrRaise(CudaUuid({ordinal})); });
  module.def("cuda_gpus", [] {
    std::vector<std::pair<std::string, std::string>> gpus;
    for (const gpu::Gpu* each : OrRaise(gpu::CudaRuntime().Gpus())) {
      gpus.emplace_back(each->identity().uuid, each->identity().pci_address);
    }
    return gpus;
  });
}

}  // namespace
}  // namespace zerod::python

NB_MODULE(_native, module) {
  // An engine that a script never closes lives until the interpreter ends.
  nanobind::set_leak_warnings(false);
  zerod::python::BindValues(module);
  zerod::python::BindReaders(module);
  zerod::python::BindSizes(module);
  zerod::python::BindStorage(module);
  zerod::python::BindCredentials(module);
  zerod::python::BindTrainer(module);
  module.def("fail_at_exit", &zerod::python::FailAtExit);
}
