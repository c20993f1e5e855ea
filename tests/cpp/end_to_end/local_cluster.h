// Real daemons in this process, and a trainer with float32 weights of its own.
#pragma once

#include <functional>
#include <future>
#include <memory>
#include <numeric>
#include <vector>

#include "absl/time/clock.h"
#include "common/rpc/methods.h"
#include "common/rpc/unary.h"
#include "common/text.h"
#include "server/daemon.h"
#include "server/log.h"
#include "tests/cpp/checks.h"
#include "zerod/trainer.h"
#include "zerod/v1/admin.pb.h"

namespace zerod::test {

using Floats = std::vector<float>;
using Tensors = std::vector<Floats>;

// Only a test that fails waits this long.
inline constexpr absl::Duration kPatience = absl::Seconds(30);

// For what daemons do in their own time and announce to nobody.
inline bool Eventually(const std::function<bool()>& holds) {
  for (Deadline deadline(kPatience); !holds(); absl::SleepFor(Deadline::kSlice)) {
    if (!deadline.Continue().ok()) return false;
  }
  return true;
}

inline Address FreshSocket() { return Must(Address::Parse("unix-abstract:zerod-" + RandomId())); }

class LocalCluster {
 public:
  explicit LocalCluster(int count, const Address& listen = Must(Address::Parse("127.0.0.1:0")),
                        uint64_t memory_bytes = uint64_t{256} << 20)
      : LocalCluster(count, {.memory_bytes = memory_bytes}, listen) {}
  LocalCluster(int count, server::DaemonOptions options, const Address& listen = FreshSocket()) {
    [[maybe_unused]] static const bool started = (server::StartLog("error"), true);
    options.threads = 2;
    options.listen = listen;
    address_ = daemons.emplace_back(Must(server::Daemon::Start(options)))->address();
    for (int i = 1; i < count; ++i) Add(options);
  }
  ~LocalCluster() {
    while (!daemons.empty()) daemons.pop_back();
  }

  void Add(server::DaemonOptions options) {
    options.listen = FreshSocket();
    options.join = address_.ToString();
    daemons.push_back(Must(server::Daemon::Start(options)));
  }

  // They name the last daemon, which has to point to the coordinator.
  TrainerOptions Options(Transport transport, uint32_t rank = 0, uint32_t trainers = 1) const {
    return {.address = daemons.back()->address().ToString(),
            .job = "job",
            .rank = rank,
            .min_trainers = trainers,
            .step_timeout_s = absl::ToDoubleSeconds(kPatience),
            .transport = transport};
  }

  v1::ClusterStatus Status() const {
    v1::ClusterStatus status;
    Must(rpc::CallUnary(address_, rpc::kGetStatus, v1::GetStatusRequest(), status,
                        Deadline(kPatience)));
    return status;
  }

  absl::Status Delete(const std::string& job) const {
    v1::DeleteJobRequest request;
    request.set_name(job);
    request.set_force(true);
    v1::DeleteJobReply reply;
    return rpc::CallUnary(address_, rpc::kDeleteJob, request, reply, Deadline(kPatience));
  }

  // Asks once. If it was asked before, this gives the error of a move that failed meanwhile.
  absl::Status Drain(size_t daemon) const {
    v1::DrainRequest request;
    request.set_daemon(daemons[daemon]->address().ToString());
    v1::DrainReply reply;
    return rpc::CallUnary(address_, rpc::kDrain, request, reply, Deadline(kPatience));
  }

  uint64_t UsedBytes() const {
    const v1::ClusterStatus status = Status();
    uint64_t bytes = 0;
    for (const v1::DaemonStatus& daemon : status.daemons()) bytes += daemon.memory_used_bytes();
    return bytes;
  }

  std::vector<std::unique_ptr<server::Daemon>> daemons;

 private:
  Address address_;
};

inline ConstView Source(uint32_t tensor, const Floats& values, std::optional<Box> box = {}) {
  return {tensor, DType::kFloat32, std::as_bytes(std::span(values)), std::move(box)};
}

inline View Target(uint32_t tensor, Floats& values, std::optional<Box> box = {}) {
  return {tensor, DType::kFloat32, std::as_writable_bytes(std::span(values)), std::move(box)};
}

inline Tensors Filled(const JobSpec& spec, float value) {
  Tensors tensors;
  for (const TensorSpec& tensor : spec.tensors) {
    tensors.emplace_back(
        std::accumulate(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies()),
        value);
  }
  return tensors;
}

// The weights move by the mean gradient.
inline Commit Ascend() { return {.groups = {Sgd{.lr = 1, .maximize = true}}}; }

inline JobSpec SgdJob(std::vector<TensorSpec> tensors) { return {std::move(tensors), {"sgd", {}}}; }

// Its methods throw what the trainer refuses.
struct Client {
  // Writes `initial` as the masters if the job is new.
  Client(const TrainerOptions& options, const JobSpec& spec, const Tensors& initial)
      : shapes(Filled(spec, -1)), trainer(Must(Trainer::Attach(options, spec))) {
    if (!trainer->admission().needs_weights) return;
    std::vector<uint32_t> all(initial.size());
    std::iota(all.begin(), all.end(), 0);
    Must(trainer->Write(
        all, [&](uint32_t id) { return trainer->Put(Source(id, initial[id]), "master"); }));
  }
  Client(const TrainerOptions& options, const JobSpec& spec)
      : Client(options, spec, Filled(spec, 0)) {}

  Trainer* operator->() const { return trainer.get(); }

  Tensors Fetch(const std::string& slot = "") const {
    Tensors tensors = shapes;
    std::vector<View> views;
    views.reserve(tensors.size());
    for (uint32_t id = 0; id < tensors.size(); ++id) views.push_back(Target(id, tensors[id]));
    Must(trainer->Fetch(views, slot));
    return tensors;
  }

  // An empty gradient is absent.
  void Push(const Tensors& gradients, const Contribution& contribution = {}) const {
    for (uint32_t id = gradients.size(); id-- > 0;) {
      if (gradients[id].empty()) continue;
      Must(trainer->Push({{Source(id, gradients[id])}}, contribution));
    }
  }

  Decision Finish(double weight = 1, const Commit& commit = Ascend()) const {
    Must(trainer->Seal(weight, commit));
    return Must(trainer->AwaitDecision());
  }

  Tensors shapes;
  std::unique_ptr<Trainer> trainer;
};

// Runs ranks 0 and 1 side by side.
inline void OnTwoThreads(const std::function<void(uint32_t)>& run) {
  std::future<void> other = std::async(std::launch::async, run, 1);
  run(0);
  other.get();
}

}  // namespace zerod::test

namespace zerod {

// For the names of parameterized tests.
inline void PrintTo(Transport transport, std::ostream* out) {
  *out << (transport == Transport::kShm ? "shm" : "grpc");
}

}  // namespace zerod
