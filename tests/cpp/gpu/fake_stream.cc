#include "tests/cpp/gpu/fake_stream.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>
#include <variant>

#include "kernels/reference.h"
#include "tests/cpp/gpu/fake_queues.h"

namespace zerod::test::fake {
namespace {

namespace cuda = kernels::cuda;
namespace reference = kernels::reference;

constexpr char kTooLong[] = "a task beyond the limit";

template <typename T>
void Resolve(Footprint& footprint, T*& values, size_t count, Access::Mode mode) {
  values = reinterpret_cast<T*>(footprint.OnGpu(values, count * sizeof(T), mode, alignof(T)).start);
}

template <typename Void>
void Resolve(Footprint& footprint, Void*& values, size_t count, Access::Mode mode, DType dtype) {
  footprint.Require(IsTrainable(dtype), "a dtype that is not trainable");
  if (!IsTrainable(dtype)) return;
  values = footprint.OnGpu(values, count * SizeBytes(dtype), mode, SizeBytes(dtype)).start;
}

void ResolveArrays(Footprint& footprint, cuda::UpdateTask& task, size_t slots, DType model_dtype,
                   Access::Mode mode) {
  const auto resolve = [&](void*& array, kernels::Encoding encoding) {
    const size_t alignment = std::max(kernels::CodeBytes(encoding), sizeof(kernels::RowHeader));
    array = footprint.OnGpu(array, EncodedBytes(encoding, task.count), mode, alignment).start;
  };
  footprint.Require(task.count <= cuda::kMaxTaskElements, kTooLong);
  const bool is_in_place = task.sum == task.master;
  if (!is_in_place) Resolve(footprint, task.sum, task.count, Access::kRead);
  resolve(task.master, task.encodings.master);
  if (is_in_place) task.sum = static_cast<float*>(task.master);
  for (size_t slot = 0; slot < slots; ++slot) resolve(task.slots[slot], task.encodings.slots);
  if (model_dtype != DType::kFloat32) Resolve(footprint, task.model, task.count, mode, model_dtype);
}

kernels::UpdateArgs ArgsOf(const cuda::UpdateTask& task, DType model_dtype) {
  return {.sum = task.sum,
          .master = task.master,
          .slots = task.slots,
          .model_dtype = model_dtype,
          .model = task.model,
          .count = task.count,
          .trust_ratio = task.trust_ratio,
          .encodings = task.encodings,
          .noise = task.noise};
}

size_t TilesOf(size_t count) { return (count + cuda::kTileElements - 1) / cuda::kTileElements; }

void SumTiles(const float* values, size_t count, double* tiles, size_t width = 1) {
  const size_t length = width * cuda::kTileElements;
  for (size_t begin = 0; begin < count; begin += length, tiles += width) {
    reference::Squares squares;
    squares.Add(values + begin, std::min(length, count - begin));
    *tiles = std::accumulate(squares.lanes.begin(), squares.lanes.end(), 0.0);
  }
}

// CUDA refuses a copy that crosses the edge of a pinned range, even into another.
bool IsPinned(Footprint& footprint, const Process& process, const Access& host) {
  for (const std::span<std::byte> pin : process.pins) {
    if (!host.Overlaps(pin)) continue;
    footprint.Require(
        host.start >= pin.data() && host.start + host.bytes <= pin.data() + pin.size(),
        "a range that is only partly pinned");
    return true;
  }
  return false;
}

}  // namespace

absl::Status FakeStream::Copy(std::byte* to, const std::byte* from, size_t bytes) {
  absl::MutexLock lock(&world_.mutex);
  const Context& context = queue_.context;
  if (bytes == 0) return context.health;
  Footprint footprint(world_.state, context, "Copy");
  const Access target = footprint.Anywhere(to, bytes, Access::kWrite);
  const Access source = footprint.Anywhere(from, bytes, Access::kRead);
  const auto is_here = [&](const Access& end) {
    return end.mapping != nullptr && end.mapping->context == &context;
  };
  footprint.Require(target.mapping != nullptr || source.mapping != nullptr,
                    "both ends on the host");
  footprint.Require(is_here(target) || is_here(source), "no end on the stream's GPU");
  const Access& host = target.mapping == nullptr ? target : source;
  const bool pageable = host.mapping == nullptr && !IsPinned(footprint, context.process, host);
  absl::StatusOr<Work> work = footprint.Admit(queue_);
  if (!work.ok()) return work.status();

  work->run = [target, source] { std::memcpy(target.start, source.start, source.bytes); };
  queue_.pending.push_back(*std::move(work));
  FakeCounters& counters = world_.state.counters;
  if (pageable) ++counters.pageable_copies;
  if (source.mapping == nullptr) counters.host_to_device_bytes += bytes;
  if (target.mapping == nullptr) counters.device_to_host_bytes += bytes;
  for (const Access& end : {target, source}) {
    if (end.mapping == nullptr || is_here(end)) continue;
    if (!context.peers.contains(end.mapping->context->gpu)) {
      counters.bytes_between_gpus_by_host += bytes;
    }
  }
  return absl::OkStatus();
}

absl::Status FakeStream::Zero(std::byte* start, size_t bytes) {
  absl::MutexLock lock(&world_.mutex);
  if (bytes == 0) return queue_.context.health;
  Footprint footprint(world_.state, queue_.context, "Zero");
  const Access range = footprint.OnGpu(start, bytes, Access::kWrite);
  absl::StatusOr<Work> work = footprint.Admit(queue_);
  if (!work.ok()) return work.status();

  work->run = [range] { range.mapping->allocation->Fill(range.start, range.bytes, std::byte{0}); };
  work->touches = false;
  queue_.pending.push_back(*std::move(work));
  return absl::OkStatus();
}

template <typename Task, typename ResolveTask, typename RunTask>
absl::Status FakeStream::LaunchEach(const char* name, int64_t FakeCounters::*launches,
                                    std::span<const Task> tasks, ResolveTask resolve, RunTask run) {
  absl::MutexLock lock(&world_.mutex);
  if (tasks.empty()) return queue_.context.health;
  State& state = world_.state;
  Footprint footprint(state, queue_.context, name);
  std::vector<Task> resolved(tasks.begin(), tasks.end());
  for (Task& task : resolved) resolve(footprint, task);
  absl::StatusOr<Work> work = footprint.Admit(queue_);
  if (!work.ok()) return work.status();

  std::shuffle(resolved.begin(), resolved.end(), state.random);
  work->run = [resolved = std::move(resolved), run] {
    for (const Task& task : resolved) run(task);
  };
  queue_.pending.push_back(*std::move(work));
  ++(state.counters.*launches);
  state.counters.tasks += std::ssize(tasks);
  return absl::OkStatus();
}

absl::Status FakeStream::Launch(std::span<const cuda::AccumulateTask> tasks) {
  return LaunchEach(
      "accumulate kernel", &FakeCounters::accumulate_launches, tasks,
      [](Footprint& footprint, cuda::AccumulateTask& task) {
        footprint.Require(task.count <= cuda::kMaxTaskElements, kTooLong);
        Resolve(footprint, task.gradient, task.count, Access::kRead, task.dtype);
        Resolve(footprint, task.sum, task.count, Access::kWrite);
        if (task.tiles == nullptr) return;
        Resolve(footprint, task.tiles, TilesOf(task.count), Access::kWrite);
      },
      [](const cuda::AccumulateTask& task) {
        reference::Accumulate(task.mode, task.dtype, task.gradient, task.factor, task.sum,
                              task.count);
        if (task.tiles != nullptr) SumTiles(task.sum, task.count, task.tiles);
      });
}

absl::Status FakeStream::Launch(std::span<const cuda::NormTask> tasks) {
  return LaunchEach(
      "norm kernel", &FakeCounters::norm_launches, tasks,
      [](Footprint& footprint, cuda::NormTask& task) {
        footprint.Require(task.count <= cuda::kMaxTaskElements, kTooLong);
        Resolve(footprint, task.values, task.count, Access::kRead);
        Resolve(footprint, task.tiles, TilesOf(task.count), Access::kWrite);
      },
      [](const cuda::NormTask& task) { SumTiles(task.values, task.count, task.tiles); });
}

absl::Status FakeStream::Launch(std::span<const cuda::CopyTask> tasks) {
  return LaunchEach(
      "copy kernel", &FakeCounters::copy_launches, tasks,
      [&context = queue_.context](Footprint& footprint, cuda::CopyTask& task) {
        footprint.Require(task.bytes <= cuda::kMaxTaskBytes, kTooLong);
        const Access to = footprint.OnGpu(task.to, task.bytes, Access::kWrite);
        const Access from = footprint.OnGpu(task.from, task.bytes, Access::kRead);
        const bool is_lost = context.process.options.loses_peer_traffic && to.mapping != nullptr &&
                             to.mapping->context != &context;
        task = {to.start, from.start, is_lost ? 0 : task.bytes};
      },
      [](const cuda::CopyTask& task) { std::copy_n(task.from, task.bytes, task.to); });
}

absl::Status FakeStream::Launch(std::span<const cuda::HashTask> tasks) {
  return LaunchEach(
      "hash kernel", &FakeCounters::hash_launches, tasks,
      [](Footprint& footprint, cuda::HashTask& task) {
        footprint.Require(task.bytes <= cuda::kMaxTaskBytes, kTooLong);
        Resolve(footprint, task.values, task.bytes, Access::kRead);
        Resolve(footprint, task.hash, 1, Access::kAtomicAdd);
      },
      [](const cuda::HashTask& task) {
        for (size_t at = 0; at < task.bytes; at += 8) {
          uint64_t word = 0;
          std::memcpy(&word, task.values + at, task.bytes - at < 8 ? task.bytes - at : 8);
          *task.hash += cuda::HashWord(word, task.first_word + at / 8);
        }
      });
}

absl::Status FakeStream::Launch(const kernels::Rule& rule, DType model_dtype,
                                std::span<const cuda::UpdateTask> tasks) {
  return LaunchEach(
      "update kernel", &FakeCounters::update_launches, tasks,
      [&](Footprint& footprint, cuda::UpdateTask& task) {
        ResolveArrays(footprint, task, kernels::SlotsOf(rule), model_dtype, Access::kWrite);
      },
      [rule, model_dtype](const cuda::UpdateTask& task) {
        reference::UpdateBy(rule, ArgsOf(task, model_dtype));
      });
}

absl::Status FakeStream::Launch(const kernels::LambRule& rule,
                                std::span<const cuda::ProbeTask> tasks) {
  return LaunchEach(
      "probe kernel", &FakeCounters::norm_launches, tasks,
      [](Footprint& footprint, cuda::ProbeTask& task) {
        const bool reads_weights = kernels::IsRemainder(task.arrays.encodings.master);
        ResolveArrays(footprint, task.arrays, kernels::LambRule::kSlots,
                      reads_weights ? DType::kBFloat16 : DType::kFloat32, Access::kRead);
        Resolve(footprint, task.tiles, (TilesOf(task.arrays.count) + 1) / 2 * 2, Access::kWrite);
      },
      [rule](const cuda::ProbeTask& task) {
        const auto [weights, directions] =
            reference::ValuesToProbe(rule, ArgsOf(task.arrays, DType::kFloat32));
        SumTiles(weights.data(), weights.size(), task.tiles, 2);
        SumTiles(directions.data(), directions.size(), task.tiles + 1, 2);
      });
}

absl::StatusOr<gpu::Event> FakeStream::Record() {
  absl::MutexLock lock(&world_.mutex);
  if (!queue_.context.health.ok()) return queue_.context.health;
  Process& process = queue_.context.process;
  ++world_.state.counters.event_records;
  ++process.events_recorded;
  if (process.skip_all_waits || process.skipped_waits.contains(process.events_recorded)) {
    return gpu::Event([] { return true; });
  }
  if (queue_.events_seen < queue_.events_recorded) ++process.overlapped_events;
  return gpu::Event(
      [&world = world_, &queue = queue_, count = queue_.queued(), number = ++queue_.events_recorded,
       polls_left = std::make_shared<int>(world_.state.PollsToWait(0))]() -> absl::StatusOr<bool> {
        absl::MutexLock lock(&world.mutex);
        if (!queue.context.health.ok()) return queue.context.health;
        if (number <= queue.events_seen) return true;
        if (queue.context.hangs) return absl::DeadlineExceededError("the GPU did not finish");
        if (*polls_left > 0) {
          --*polls_left;
          return false;
        }
        if (!RunUntil(world.state, queue, count)) return false;
        queue.events_seen = number;
        return true;
      });
}

}  // namespace zerod::test::fake
