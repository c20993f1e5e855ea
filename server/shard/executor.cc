#include "server/shard/executor.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "common/gpu/await.h"
#include "common/status.h"
#include "server/shard/host_relay.h"
#include "server/tiers/gpu_queue.h"

namespace zerod::server {
namespace {

// Runs every task, and returns one of the errors, if there are any.
absl::Status TryInParallel(kernels::ThreadPool& pool, size_t count,
                           absl::FunctionRef<absl::Status(size_t)> task) {
  if (count == 1) return task(0);
  absl::Mutex mutex;
  absl::Status failure;
  pool.ParallelFor(count, [&](size_t index) {
    if (absl::Status status = task(index); !status.ok()) {
      absl::MutexLock lock(&mutex);
      failure.Update(std::move(status));
    }
  });
  return failure;
}

// Removes and returns the first piece, with those after it for which `belongs` holds.
template <typename Belongs>
std::span<const ResolvedPiece> TakeWhile(std::span<const ResolvedPiece>& pieces,
                                         const Belongs& belongs) {
  const size_t count = std::find_if_not(pieces.begin() + 1, pieces.end(), belongs) - pieces.begin();
  return std::exchange(pieces, pieces.subspan(count)).first(count);
}

// Whether that GPU's kernels can work on the frame's values where they are.
bool Reaches(const GpuTier::Arena& arena, const Frame& frame) {
  return frame.device != nullptr && arena.card->Reaches(*frame.device->card);
}

}  // namespace

// The work that one call has started on the GPUs.
class Executor::GpuWork {
 public:
  explicit GpuWork(GpuTier* tier) : tier_(tier) {}
  // The work uses the caller's memory, so it must end before the call returns.
  ~GpuWork() { Await().IgnoreError(); }

  void Start(GpuTier::Arena& arena, absl::FunctionRef<void(GpuQueue&)> fill) {
    GpuQueue queue(arena);
    fill(queue);
    std::erase_if(ends_, [&](const auto& end) { return end.first == &arena && end.second.ok(); });
    ends_.emplace_back(&arena, queue.Finish());
  }

  // Waits for what has not been waited for yet. It fails with DATA_LOSS if any of that failed.
  absl::Status Await() {
    absl::Status failure;
    for (const auto& [arena, end] : std::exchange(ends_, {})) {
      if (!end.ok()) gpu::Await(*arena->stream).IgnoreError();
      failure.Update(tier_->Note(*arena, end.ok() ? gpu::Await(*end) : end.status()));
    }
    return failure;
  }

 private:
  GpuTier* const tier_;
  std::vector<std::pair<GpuTier::Arena*, absl::StatusOr<gpu::Event>>> ends_;
};

absl::Status Executor::Run(const std::vector<Access>& pass, Visit visit,
                           const OnBatchDone* on_done) {
  const bool changes = on_done != nullptr;
  if (changes) versions_.snapshots().BeginChange();
  if (!pass.empty() && pass.front().in_pass) store_.tier().BeginPass(pass);
  std::vector<const Access*> on_gpus;
  std::vector<const Access*> on_host;
  for (const Access& access : pass) {
    (ArenaOf(access.batch) != nullptr ? on_gpus : on_host).push_back(&access);
  }
  const auto visit_batch = [&](size_t batch, Arithmetic& on, const Blocks& blocks) {
    for (Chunk& chunk : store_.ChunksOf(batch)) visit(chunk, on, blocks);
  };

  if (changes && !on_gpus.empty() && !versions_.snapshots().IsEmpty()) {
    ZEROD_RETURN_IF_ERROR(TryInParallel(pool_, on_gpus.size(),
                                        [&](size_t i) { return versions_.Preserve(*on_gpus[i]); }));
  }
  GpuWork work(gpu_tier_);
  if (gpu_tier_ != nullptr) {
    for (auto& [gpu, each] : gpu_tier_->arenas()) {
      work.Start(each, [&, arena = &each](GpuQueue& queue) {
        for (const Access* access : on_gpus) {
          const size_t batch = access->batch;
          if (ArenaOf(batch) == arena) visit_batch(batch, queue, gpu_tier_->DeviceBlocks(batch));
        }
        if (!changes) queue.DownloadTiles();
      });
    }
  }

  // Fetches wait for the batches of a change, so its first task reports the GPUs' as soon as they
  // are done. Any other pass gives all threads to the host, and waits for the GPUs at its end.
  const size_t waiters = changes && !on_gpus.empty() ? 1 : 0;
  ZEROD_RETURN_IF_ERROR(TryInParallel(pool_, waiters + on_host.size(), [&](size_t task) {
    if (task < waiters) {
      ZEROD_RETURN_IF_ERROR(work.Await());
      for (const Access* access : on_gpus) (*on_done)(access->batch);
      return absl::OkStatus();
    }
    const Access& access = *on_host[task - waiters];
    ZEROD_RETURN_IF_ERROR(WithBlocksOnHost(
        access, [&](const Blocks& blocks) { visit_batch(access.batch, OnHost(), blocks); }));
    if (changes) (*on_done)(access.batch);
    return absl::OkStatus();
  }));
  return work.Await();
}

absl::Status Executor::WithBlocksOnHost(const Access& access,
                                        absl::FunctionRef<void(const Blocks&)> use) {
  ZEROD_RETURN_IF_ERROR(versions_.Preserve(access));
  ZEROD_ASSIGN_OR_RETURN(const Tier::Loan loan, store_.tier().Acquire(access));
  use(loan.blocks);
  return absl::OkStatus();
}

float Executor::SumOfSquares(const Chunk& chunk, const Arithmetic::Squares& squares) const {
  const GpuTier::Arena* const arena = ArenaOf(chunk.batch());
  if (arena == nullptr) return squares.value;
  return kernels::cuda::AddTiles(arena->downloaded_tiles(squares.index), chunk.elements());
}

kernels::ProbedSquares Executor::ProbedSquares(const Chunk& chunk,
                                               const Arithmetic::Squares& squares) const {
  const GpuTier::Arena* const arena = ArenaOf(chunk.batch());
  if (arena == nullptr) return squares.probed;
  return kernels::cuda::AddProbeTiles(arena->downloaded_tiles(squares.index), chunk.elements());
}

absl::Status Executor::Serve(const Frame& frame) {
  // Writes are rare, and must keep undo copies and masters right, so the host does all of them.
  // It also decodes the masters and slots that are fetched.
  const auto arena_of = [&](const ResolvedPiece& piece) {
    const bool is_encoded =
        ArrayEncoding(piece.chunk->tensor(), piece.array) != kernels::Encoding::kFloat32;
    return frame.request.has_write() || is_encoded ? nullptr : ArenaOf(piece.chunk->batch());
  };
  GpuWork work(gpu_tier_);
  std::vector<ResolvedPiece> relayed;
  for (Pieces rest = frame.pieces; !rest.empty();) {
    GpuTier::Arena* const arena = arena_of(rest.front());
    const size_t start = rest.front().offset_bytes;
    const size_t room = arena == nullptr || Reaches(*arena, frame) ? SIZE_MAX : kGpuScratchBytes;
    const Pieces pieces = TakeWhile(rest, [&](const ResolvedPiece& piece) {
      return arena_of(piece) == arena && piece.end_bytes - start <= room;
    });
    if (arena != nullptr) {
      StartOnGpu(frame, pieces, *arena, work);
    } else if (frame.device != nullptr) {
      relayed.insert(relayed.end(), pieces.begin(), pieces.end());
    } else {
      ZEROD_RETURN_IF_ERROR(ServeOnHost(frame, pieces, frame.buffer.data() + start));
    }
  }
  if (!relayed.empty()) {
    ZEROD_RETURN_IF_ERROR(RelayThroughHost(frame, relayed, [&](Pieces pieces, std::byte* values) {
      return ServeOnHost(frame, pieces, values);
    }));
  }
  return work.Await();
}

void Executor::StartOnGpu(const Frame& frame, Pieces pieces, GpuTier::Arena& arena, GpuWork& work) {
  const v1::Request& request = frame.request;
  const size_t start = pieces.front().offset_bytes;
  const size_t bytes = pieces.back().end_bytes - start;
  std::byte* const in_buffer =
      (frame.device != nullptr ? frame.device->memory : frame.buffer).data() + start;
  std::byte* const values = Reaches(arena, frame) ? in_buffer : arena.scratch();
  work.Start(arena, [&](GpuQueue& queue) {
    if (values != in_buffer && request.has_push()) queue.Transfer(values, in_buffer, bytes);
    absl::flat_hash_set<const Chunk*> in_launch;
    for (const ResolvedPiece& piece : pieces) {
      if (!in_launch.insert(piece.chunk).second) {
        queue.Flush();
        in_launch = {piece.chunk};
      }
      frame.Apply(piece, queue, gpu_tier_->DeviceBlocks(piece.chunk->batch()),
                  values + (piece.offset_bytes - start));
    }
    if (values != in_buffer && request.has_fetch()) queue.Transfer(in_buffer, values, bytes);
  });
}

absl::Status Executor::ServeOnHost(const Frame& frame, Pieces pieces, std::byte* values) {
  const size_t start = pieces.front().offset_bytes;
  const auto batch_of = [](const ResolvedPiece& piece) { return piece.chunk->batch(); };
  const auto take_batch = [&] {
    return TakeWhile(pieces,
                     [&](const auto& each) { return batch_of(each) == batch_of(pieces[0]); });
  };
  const auto serve_batch = [&](Pieces of_batch) {
    return WithBlocksOnHost(frame.AccessFor(of_batch), [&](const Blocks& blocks) {
      for (const ResolvedPiece& piece : of_batch) {
        if (frame.request.has_write()) versions_.SaveForUndo(*piece.chunk, blocks, piece.array);
        std::byte* const own = values + (piece.offset_bytes - start);
        const bool fetches_weights = frame.request.has_fetch() && piece.array == kWeights;
        if (fetches_weights && speculation_.Fetch(piece, own)) continue;
        frame.Apply(piece, OnHost(), blocks, own);
      }
    });
  };
  if (pieces.back().end_bytes - start <= kFrameBytes) {
    while (!pieces.empty()) ZEROD_RETURN_IF_ERROR(serve_batch(take_batch()));
    return absl::OkStatus();
  }
  // One thread could not keep up with a GPU's link, so the batches of a large frame are served in
  // parallel. Each chunk's pieces stay in their order.
  std::vector<std::pair<size_t, size_t>> order;
  order.reserve(pieces.size());
  for (size_t i = 0; i < pieces.size(); ++i) order.emplace_back(batch_of(pieces[i]), i);
  std::ranges::sort(order);
  std::vector<ResolvedPiece> sorted;
  sorted.reserve(pieces.size());
  for (const auto& [batch, i] : order) sorted.push_back(pieces[i]);
  pieces = sorted;
  std::vector<Pieces> batches;
  while (!pieces.empty()) batches.push_back(take_batch());
  return TryInParallel(pool_, batches.size(), [&](size_t i) { return serve_batch(batches[i]); });
}

}  // namespace zerod::server
