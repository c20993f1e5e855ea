#include "tests/cpp/gpu/fake_nccl.h"

#include <thread>
#include <utility>

#include "tests/cpp/gpu/fake_queues.h"
#include "tests/cpp/gpu/fake_stream.h"

namespace zerod::test::fake {
namespace {

constexpr size_t kIdBytes = 128;

// A thread's stay inside NCCL. It begins before the lock is taken, which would hide a second one.
class Visit {
 public:
  Visit(World& world, Context& context) : context_(context) {
    if (context.threads_in_nccl++ > 0) {
      absl::MutexLock lock(&world.mutex);
      ++world.state.counters.overlapping_nccl_operations;
    }
    std::this_thread::yield();
  }
  ~Visit() { --context_.threads_in_nccl; }

 private:
  Context& context_;
};

absl::Status Refusal(const Context& first, const Context& second) {
  const FakeProcessOptions& a = first.process.options;
  const FakeProcessOptions& b = second.process.options;
  if (a.nccl_version != b.nccl_version) {
    return absl::FailedPreconditionError(
        absl::StrCat("NCCL: invalid usage: Mismatched NCCL version detected : rank 0 version ",
                     a.nccl_version, " rank 1 version ", b.nccl_version));
  }
  if (first.gpu == second.gpu && a.nccl_host_id == b.nccl_host_id) {
    return absl::FailedPreconditionError(absl::StrCat(
        "NCCL: invalid usage: Duplicate GPU detected : rank 0 and rank 1 both on CUDA device ",
        first.gpu));
  }
  return absl::OkStatus();
}

// Only ranks that are there at the same time meet, and only while the id's maker listens.
void Join(Link& link) {
  if (link.listener->dead) return;
  for (const Link::End& end : link.ends) {
    if (end.context == nullptr || end.aborted) return;
    if (end.context->process.dead || !end.context->health.ok()) return;
  }
  link.joined = true;
  for (Link::End& end : link.ends)
    end.error = Refusal(*link.ends[0].context, *link.ends[1].context);
}

class FakeCommunicator final : public gpu::Communicator {
 public:
  FakeCommunicator(World& world, State& state, Link& link, int rank)
      : world_(world),
        link_(link),
        rank_(rank),
        end_(link.ends[rank]),
        context_(*end_.context),
        issued_(state.queues.emplace_back(Queue{.context = context_})),
        polls_left_(state.PollsToWait(1)) {}

  ~FakeCommunicator() override {
    const Visit visit(world_, context_);
    absl::MutexLock lock(&world_.mutex, absl::Condition(&context_.aborts));
    ++world_.state.counters.nccl_communicators_aborted;
    end_.aborted = true;
    issued_.pending.clear();
    for (const auto& transfer : std::vector(context_.transfers.begin(), context_.transfers.end())) {
      if (&transfer->link != &link_) continue;
      const Access& buffer = transfer->buffer;
      if (buffer.mode == Access::kWrite && buffer.bytes > 0 && !transfer->lost) {
        buffer.mapping->allocation->Fill(buffer.start, buffer.bytes, kGarbage);
      }
      EndTransfer(*transfer);
    }
  }

  absl::Status Send(std::span<const std::byte> values, gpu::Stream& stream) override {
    return Issue("Send", values, Access::kRead, stream);
  }

  absl::Status Receive(std::span<std::byte> values, gpu::Stream& stream) override {
    return Issue("Receive", values, Access::kWrite, stream);
  }

  absl::StatusOr<bool> Poll() override {
    const Visit visit(world_, context_);
    absl::MutexLock lock(&world_.mutex);
    absl::StatusOr<bool> done = Progress();
    failed_ = !done.ok();
    return done;
  }

 private:
  absl::Status Issue(const std::string& call, std::span<const std::byte> values, Access::Mode mode,
                     gpu::Stream& stream) {
    const Visit visit(world_, context_);
    absl::MutexLock lock(&world_.mutex);
    State& state = world_.state;
    if (!context_.health.ok()) return context_.health;
    if (failed_) return state.Misuse(context_, call + " after an error");
    if (in_progress_) return state.Misuse(context_, call + " before Poll gave true");
    Queue& queue = dynamic_cast<FakeStream&>(stream).queue();
    Footprint footprint(state, context_, call);
    footprint.Require(&queue.context == &context_, "a stream of another GPU");
    const Access buffer = footprint.OnGpu(values.data(), values.size(), mode);
    absl::StatusOr<Work> work = footprint.Admit(queue);
    if (!work.ok()) return work.status();

    if (!context_.transfers.empty()) ++state.counters.overlapping_nccl_operations;
    work->transfer =
        std::make_shared<Transfer>(Transfer{.link = link_, .rank = rank_, .buffer = buffer});
    context_.transfers.push_back(work->transfer);
    issued_.pending.push_back(*std::move(work));
    target_ = &queue;
    in_progress_ = true;
    polls_left_ = state.PollsToWait(1);
    if (std::exchange(context_.process.fail_next_transfer, false)) {
      end_.error =
          absl::UnavailableError("NCCL: remote process exited or there was a network error");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<bool> Progress() {
    if (!context_.health.ok()) return context_.health;
    if (!link_.joined) return false;
    if (polls_left_ > 0) {
      --polls_left_;
      return false;
    }
    if (!end_.error.ok()) return end_.error;
    if (!issued_.pending.empty()) {
      Work& work = issued_.pending.front();
      work.transfer->queue = target_;
      work.transfer->position = target_->queued();
      target_->pending.push_back(std::move(work));
      issued_.pending.clear();
    }
    in_progress_ = false;
    return true;
  }

  World& world_;
  Link& link_;
  const int rank_;
  Link::End& end_;
  Context& context_;
  // Holds the operation that is on its way to `target_`. Nothing orders it there, so it races with
  // later work even of that stream.
  Queue& issued_;
  Queue* target_ = nullptr;
  int polls_left_;
  bool in_progress_ = true;
  bool failed_ = false;
};

class FakeNccl final : public gpu::Nccl {
 public:
  FakeNccl(World& world, const Process& process, std::map<const gpu::Gpu*, Context*> contexts)
      : world_(world), process_(process), contexts_(std::move(contexts)) {}

  std::string Version() const override { return process_.options.nccl_version; }
  std::string HostId() const override { return process_.options.nccl_host_id; }

  absl::StatusOr<std::string> NewId() override {
    absl::MutexLock lock(&world_.mutex);
    std::string id = world_.state.NewToken(kIdBytes);
    world_.state.links[id].listener = &process_;
    return id;
  }

  absl::StatusOr<std::unique_ptr<gpu::Communicator>> Connect(gpu::Gpu& gpu, const std::string& id,
                                                             int rank) override {
    const auto own = contexts_.find(&gpu);
    if (own == contexts_.end()) {
      absl::MutexLock lock(&world_.mutex);
      return world_.state.Misuse(*contexts_.begin()->second,
                                 "Connect was given a GPU of another process");
    }
    Context& context = *own->second;
    const Visit visit(world_, context);
    absl::MutexLock lock(&world_.mutex);
    State& state = world_.state;
    if (!context.health.ok()) return context.health;
    if (rank != 0 && rank != 1) return state.Misuse(context, "Connect was given no rank of two");
    // An id comes from a peer, so a bad one is no misuse.
    const auto found = state.links.find(id);
    if (found == state.links.end()) return absl::InvalidArgumentError("NCCL: not an id");
    Link& link = found->second;
    if (link.ends[rank].context != nullptr) {
      return state.Misuse(context, "Connect was given an id that this rank has used already");
    }
    link.ends[rank].context = &context;
    Join(link);
    ++state.counters.nccl_communicators_made;
    return std::make_unique<FakeCommunicator>(world_, state, link, rank);
  }

 private:
  World& world_;
  const Process& process_;
  const std::map<const gpu::Gpu*, Context*> contexts_;
};

}  // namespace

std::unique_ptr<gpu::Nccl> NewFakeNccl(World& world, const Process& process,
                                       std::map<const gpu::Gpu*, Context*> contexts) {
  return std::make_unique<FakeNccl>(world, process, std::move(contexts));
}

}  // namespace zerod::test::fake
