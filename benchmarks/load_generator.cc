// Steps a job through the C++ client, with no model. scale.py and fixed_costs.py drive it.
//
// Each line of its input is a number of steps, and it answers with the seconds that they took. The
// first member pushes and fetches every tensor; the others only take part in the decisions, and
// open no lanes, whose memory no one machine would have for hundreds.
#include <algorithm>
#include <barrier>
#include <chrono>
#include <cmath>
#include <iostream>
#include <thread>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "client/control_stream.h"
#include "client/convert.h"
#include "common/rpc/locate.h"
#include "common/status.h"
#include "common/tensor_set.h"
#include "zerod/trainer.h"

ABSL_FLAG(std::string, address, "127.0.0.1:7460", "of a daemon");
ABSL_FLAG(uint32_t, tensors, 1, "how many");
ABSL_FLAG(int64_t, elements, 1 << 20, "of each tensor");
ABSL_FLAG(uint32_t, members, 1, "each with a thread and a connection of its own");
ABSL_FLAG(bool, sgd, false, "plain SGD, whose state is half of Adam's");

namespace zerod::benchmarks {
namespace {

// Beyond that the tensors share memory, so that the daemons can have the rest.
constexpr size_t kMostElements = size_t{1} << 26;
constexpr double kTimeoutS = 300;
constexpr float kGradient = 0.5;
constexpr double kLr = 1.0 / 1024;

JobSpec Spec() {
  JobSpec spec;
  if (absl::GetFlag(FLAGS_sgd)) spec.rule = {.name = "sgd", .slots = {}};
  for (uint32_t id = 0; id < absl::GetFlag(FLAGS_tensors); ++id) {
    spec.tensors.push_back(
        {.name = absl::StrCat("t", id), .shape = {absl::GetFlag(FLAGS_elements)}});
  }
  return spec;
}

const Commit& TheCommit() {
  static const Commit commit = absl::GetFlag(FLAGS_sgd) ? Commit{.groups = {Sgd{.lr = kLr}}}
                                                        : Commit{.groups = {Adam{.lr = kLr}}};
  return commit;
}

class FirstMember {
 public:
  absl::Status Attach(const TrainerOptions& options, const JobSpec& spec) {
    ZEROD_ASSIGN_OR_RETURN(trainer_, Trainer::Attach(options, spec));
    members_ = options.min_trainers;
    const size_t elements = spec.tensors[0].shape[0];
    const size_t places = std::clamp<size_t>(kMostElements / elements, 1, spec.tensors.size());
    weights_.resize(places * elements);
    gradients_.assign(places * elements, kGradient);
    for (uint32_t id = 0; id < spec.tensors.size(); ++id) {
      const auto place = [&](auto& all) {
        return std::span(all).subspan(id % places * elements, elements);
      };
      fetched_.push_back({.tensor = id, .bytes = std::as_writable_bytes(place(weights_))});
      pushed_.push_back({.tensor = id, .bytes = std::as_bytes(place(gradients_))});
    }
    norm_ = kGradient * std::sqrt(spec.tensors.size() * elements) / members_;
    // Under a constant gradient, Adam moves each weight by the learning rate.
    move_ = absl::GetFlag(FLAGS_sgd) ? -kLr * kGradient / members_ : -kLr;
    const auto put = [&](uint32_t id) {
      return trainer_->Put({.tensor = id, .bytes = fetched_[id].bytes});
    };
    return trainer_->Write(TensorSet::All(spec.tensors.size()).Ids(), put).status();
  }

  absl::Status Step() {
    ZEROD_RETURN_IF_ERROR(trainer_->Push(pushed_));
    ZEROD_RETURN_IF_ERROR(trainer_->Seal(1, TheCommit()));
    ZEROD_ASSIGN_OR_RETURN(const Decision decision, trainer_->AwaitDecision());
    ZEROD_RETURN_IF_ERROR(trainer_->Fetch(fetched_));
    const auto is_near = [](double a, double b) { return std::abs(a / b - 1) < 1e-3; };
    if (decision.trainers == members_ && is_near(decision.grad_norm, norm_) &&
        is_near(weights_.back(), move_ * static_cast<double>(decision.step))) {
      return absl::OkStatus();
    }
    return absl::DataLossError(absl::StrCat("step ", decision.step, " is wrong ", decision.reason));
  }

 private:
  uint32_t members_ = 0;
  double norm_ = 0;
  double move_ = 0;
  std::vector<float> weights_;
  std::vector<float> gradients_;
  std::vector<View> fetched_;
  std::vector<ConstView> pushed_;
  std::unique_ptr<Trainer> trainer_;
};

class OtherMember {
 public:
  absl::Status Attach(const TrainerOptions& options, const JobSpec& spec) {
    v1::TrainerMessage message;
    ZEROD_ASSIGN_OR_RETURN(*message.mutable_attach(), client::MakeAttach(options, spec));
    ZEROD_ASSIGN_OR_RETURN(const Address coordinator,
                           rpc::LocateCoordinator(options.address, client::kConnectPatience));
    ZEROD_ASSIGN_OR_RETURN(stream_, client::TrainStream::Open(coordinator, {}, message));
    ZEROD_RETURN_IF_ERROR(Await());
    *message.mutable_begin_write()->mutable_tensors() =
        TensorSet::All(spec.tensors.size()).ToProto();
    return Ask(message);
  }

  absl::Status Step() {
    v1::TrainerMessage message;
    message.mutable_seal()->set_weight(1);
    *message.mutable_seal()->mutable_commit() = client::ToProto(TheCommit());
    return Ask(message);
  }

 private:
  absl::Status Ask(v1::TrainerMessage& message) {
    *message.mutable_stamp() = stamp_;
    stream_->Send(message);
    return Await();
  }

  absl::Status Await() {
    Deadline deadline(absl::Seconds(kTimeoutS));
    ZEROD_ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, stream_->Await(deadline));
    stamp_ = answer.stamp();
    return absl::OkStatus();
  }

  std::unique_ptr<client::TrainStream> stream_;
  v1::Stamp stamp_;
};

// The other members would wait for this one.
void ExitUnlessOk(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << '\n';
  std::_Exit(1);
}

void Run() {
  using Clock = std::chrono::steady_clock;
  const uint32_t members = absl::GetFlag(FLAGS_members);
  const std::string job = absl::StrCat("load-", Clock::now().time_since_epoch().count());
  std::barrier<> together(members + 1);
  int steps = 0;
  const auto take_part = [&](auto member, uint32_t rank) {
    const TrainerOptions options{.address = absl::GetFlag(FLAGS_address),
                                 .job = job,
                                 .ephemeral = true,
                                 .launch = job,
                                 .rank = rank,
                                 .min_trainers = members,
                                 .step_timeout_s = kTimeoutS};
    ExitUnlessOk(member.Attach(options, Spec()));
    do {
      for (int step = 0; step < steps; ++step) ExitUnlessOk(member.Step());
      together.arrive_and_wait();
      together.arrive_and_wait();
    } while (steps > 0);
  };
  std::vector<std::jthread> threads;
  threads.emplace_back(take_part, FirstMember(), 0);
  for (uint32_t rank = 1; rank < members; ++rank)
    threads.emplace_back(take_part, OtherMember(), rank);
  do {
    const Clock::time_point began = Clock::now();
    together.arrive_and_wait();
    std::cout << std::chrono::duration<double>(Clock::now() - began).count() << '\n' << std::flush;
    if (!(std::cin >> steps)) steps = 0;
    together.arrive_and_wait();
  } while (steps > 0);
}

}  // namespace
}  // namespace zerod::benchmarks

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  zerod::benchmarks::Run();
  return 0;
}
