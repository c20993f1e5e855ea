#include "server/tiers/gpu_queue.h"

#include <algorithm>

#include "common/status.h"

namespace zerod::server {
namespace {

// The GPU starts on this many tasks while the rest are collected.
constexpr size_t kMostWaitingTasks = 1024;

kernels::cuda::UpdateTask TaskOf(const kernels::UpdateArgs& args) {
  return {.sum = static_cast<const float*>(args.sum),
          .master = args.master,
          .slots = args.slots,
          .model = args.model,
          .count = static_cast<uint32_t>(args.count),
          .trust_ratio = args.trust_ratio,
          .encodings = args.encodings,
          .noise = args.noise};
}

}  // namespace

template <typename Task>
void GpuQueue::Add(std::vector<Task>& tasks, const Task& task) {
  tasks.push_back(task);
  if (++waiting_tasks_ == kMostWaitingTasks) Flush();
}

template <typename Task>
void GpuQueue::Launch(std::vector<Task>& tasks) {
  if (!tasks.empty()) failure_.Update(arena_.stream->Launch(tasks));
  tasks.clear();
}

void GpuQueue::Zero(void* start, size_t bytes) {
  failure_.Update(arena_.stream->Zero(static_cast<std::byte*>(start), bytes));
}

void GpuQueue::Copy(std::byte* to, const std::byte* from, size_t bytes) {
  Add(copies_, {to, from, static_cast<uint32_t>(bytes)});
}

void GpuQueue::Accumulate(kernels::SumMode mode, DType dtype, const void* gradient, float factor,
                          float* sum, size_t count, Squares* squares) {
  double* const tiles = squares != nullptr ? arena_.tiles(squares->index) : nullptr;
  Add(sums_, {gradient, sum, tiles, factor, static_cast<uint32_t>(count), dtype, mode});
}

void GpuQueue::SumOfSquares(const float* values, size_t count, Squares& squares) {
  Add(norms_, {values, arena_.tiles(squares.index), static_cast<uint32_t>(count)});
}

GpuQueue::UpdateGroup& GpuQueue::FindGroup(const Hyperparameters& hyperparameters,
                                           const kernels::UpdateArgs& args) {
  const auto found = std::ranges::find_if(updates_, [&](const UpdateGroup& each) {
    return each.hyperparameters == &hyperparameters && each.sum_factor == args.sum_factor &&
           each.update_count == args.update_count && each.model_dtype == args.model_dtype;
  });
  if (found != updates_.end()) return *found;
  return updates_.emplace_back(
      UpdateGroup{&hyperparameters, args.sum_factor, args.update_count, args.model_dtype, {}, {}});
}

void GpuQueue::Update(const Hyperparameters& hyperparameters, const kernels::UpdateArgs& args) {
  Add(FindGroup(hyperparameters, args).tasks, TaskOf(args));
}

void GpuQueue::Probe(const Hyperparameters& hyperparameters, const kernels::UpdateArgs& args,
                     Squares& squares) {
  Add(FindGroup(hyperparameters, args).probes, {TaskOf(args), arena_.tiles(squares.index)});
}

void GpuQueue::Flush() {
  Launch(copies_);
  Launch(sums_);
  Launch(norms_);
  for (const UpdateGroup& each : std::exchange(updates_, {})) {
    const kernels::Rule rule =
        kernels::PrepareRule(*each.hyperparameters, each.sum_factor, each.update_count);
    if (!each.probes.empty()) {
      failure_.Update(arena_.stream->Launch(std::get<kernels::LambRule>(rule), each.probes));
    }
    if (!each.tasks.empty()) {
      failure_.Update(arena_.stream->Launch(rule, each.model_dtype, each.tasks));
    }
  }
  waiting_tasks_ = 0;
}

void GpuQueue::Transfer(std::byte* to, const std::byte* from, size_t bytes) {
  Flush();
  failure_.Update(arena_.stream->Copy(to, from, bytes));
}

void GpuQueue::DownloadTiles() {
  const std::span<std::byte> tiles = std::as_writable_bytes(arena_.host_tiles);
  Transfer(tiles.data(), reinterpret_cast<std::byte*>(arena_.tiles(0)), tiles.size());
}

absl::StatusOr<gpu::Event> GpuQueue::Finish() {
  Flush();
  ZEROD_RETURN_IF_ERROR(failure_);
  return arena_.stream->Record();
}

}  // namespace zerod::server
