#include "server/shard/speculation.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "common/os/host.h"

namespace zerod::server {
namespace {

v1::Update PartsThatDecideWeights(v1::Update update) {
  update.clear_attempt();
  update.clear_buffer_source();
  update.clear_roster();
  update.clear_kept();
  return update;
}

// The weights of an fp32 model would take twice the memory, and a disk would be read twice.
bool MayComputeAhead(const Chunk& chunk) {
  const TensorLayout& tensor = chunk.tensor();
  return chunk.is_in_main_memory() && chunk.is_primary() && tensor.trainable() &&
         tensor.dtype() != DType::kFloat32 && !tensor.rule().needs_tensor_norms &&
         !tensor.rule().takes_results;
}

}  // namespace

Speculation::Speculation(const Store& store, Snapshots& snapshots, const Resources& resources)
    : store_(store),
      snapshots_(snapshots),
      resources_(resources),
      memory_(resources.budget),
      batches_(store.batches()) {
  resources_.budget.AddDisposable(this);
}

Speculation::~Speculation() {
  resources_.budget.RemoveDisposable(this);
  Stop();
  {
    absl::MutexLock lock(&mutex_);
    is_ending_ = true;
  }
  if (thread_.joinable()) thread_.join();
}

void Speculation::OnForecast(uint64_t attempt, const v1::Forecast& forecast) {
  absl::MutexLock lock(&mutex_);
  if (std::exchange(has_forecast_, true) || !last_) return;
  guess_ = std::exchange(last_, std::nullopt);
  *guess_->mutable_groups() = forecast.groups();
  for (uint64_t& count : *guess_->mutable_update_counts()) ++count;
  if (!was_right_ || !snapshots_.IsEmpty() || !HasMemoryToSpare()) return;
  absl::StatusOr<UpdateInputs> inputs =
      UpdateInputs::Create(store_.layout(), *guess_, /*is_probe=*/false);
  if (!inputs.ok()) return;  // The commit will be refused for the same reason.
  inputs->attempt = attempt;
  inputs_ = std::make_shared<const UpdateInputs>(*std::move(inputs));
  is_active_ = true;
  if (!thread_.joinable()) thread_ = std::thread([this] { Run(); });
}

void Speculation::OnPush(std::span<const ResolvedPiece> pieces) {
  for (const ResolvedPiece& piece : pieces) {
    Batch& batch = batches_[piece.chunk->batch()];
    if (++batch.pushes != batch.last_pushes || !is_active_) continue;
    absl::MutexLock lock(&mutex_);
    due_.push_back(piece.chunk->batch());
  }
}

void Speculation::Run() {
  const auto has_work = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return is_ending_ || !due_.empty();
  };
  absl::MutexLock lock(&mutex_);
  for (mutex_.Await(absl::Condition(&has_work)); !is_ending_;
       mutex_.Await(absl::Condition(&has_work))) {
    const std::vector<size_t> due = std::exchange(due_, {});
    const std::shared_ptr<const UpdateInputs> inputs = inputs_;
    is_computing_ = true;
    mutex_.Unlock();
    resources_.pool.ParallelFor(due.size(), [&](size_t i) {
      if (is_active_ && inputs) Compute(due[i], *inputs);
    });
    mutex_.Lock();
    is_computing_ = false;
  }
}

void Speculation::Compute(size_t index, const UpdateInputs& inputs) {
  const std::span<Chunk> chunks = store_.ChunksOf(index);
  const auto is_updated = [&](const Chunk& chunk) { return inputs.tensors.Has(chunk.tensor_id()); };
  const auto is_obstacle = [&](const Chunk& each) {
    return is_updated(each) && !MayComputeAhead(each);
  };
  if (std::ranges::any_of(chunks, is_obstacle) || std::ranges::none_of(chunks, is_updated)) return;
  Batch& batch = batches_[index];
  absl::MutexLock lock(&batch.mutex);
  if (!batch.weights) batch.weights = memory_.Allocate(store_.BlockBytes(index, kWeights));
  if (!batch.weights) return;
  has_unpublished_memory_ = true;
  const absl::StatusOr<Tier::Loan> loan = store_.tier().Acquire({index, ArraySet().set()});
  if (!loan.ok()) return;
  for (Chunk& chunk : chunks) {
    chunk.Preview(loan->blocks, is_updated(chunk) ? &inputs : nullptr, batch.weights.get());
  }
  batch.is_computed = true;
}

void Speculation::Stop() {
  absl::MutexLock lock(&mutex_);
  is_active_ = false;
  due_.clear();
  mutex_.Await(absl::Condition(
      +[](bool* is_computing) { return !*is_computing; }, &is_computing_));
  inputs_.reset();
}

void Speculation::GiveWay() {
  Stop();
  Shed(0);
}

void Speculation::Abandon() {
  GiveWay();
  for (Batch& batch : batches_) {
    absl::MutexLock lock(&batch.mutex);
    batch.pushes = 0;
    batch.is_computed = false;
  }
  absl::MutexLock lock(&mutex_);
  guess_.reset();
  has_forecast_ = false;
}

std::vector<bool> Speculation::Publish(const v1::Update& update) {
  const bool was_active = is_active_;
  Stop();
  bool publishes = false;
  {
    absl::MutexLock lock(&mutex_);
    last_.reset();
    if (std::exchange(has_forecast_, false)) last_ = PartsThatDecideWeights(update);
    was_right_ = guess_ && last_ && guess_->SerializeAsString() == last_->SerializeAsString();
    guess_.reset();
    publishes = was_active && was_right_;
  }
  std::vector<bool> published(batches_.size());
  published_bytes_ = 0;
  for (size_t index = 0; index < batches_.size(); ++index) {
    Batch& batch = batches_[index];
    const uint32_t expected = std::exchange(batch.last_pushes, batch.pushes.exchange(0));
    absl::MutexLock lock(&batch.mutex);
    batch.is_published =
        std::exchange(batch.is_computed, false) && publishes && batch.last_pushes == expected;
    published[index] = batch.is_published;
    if (batch.is_published) published_bytes_ += store_.BlockBytes(index, kWeights);
    if (!publishes) batch.weights.reset();
  }
  has_published_ = published_bytes_ > 0;
  *resources_.speculated_bytes += published_bytes_;
  return published;
}

bool Speculation::Fetch(const ResolvedPiece& piece, std::byte* out) {
  if (!has_published_) return false;
  ++fetches_;
  Batch& batch = batches_[piece.chunk->batch()];
  absl::ReaderMutexLock lock(&batch.mutex);
  if (!batch.is_published) return false;
  Blocks blocks{};
  blocks[kWeights] = batch.weights.get();
  piece.chunk->Read(OnHost(), blocks, kWeights, piece.region, out);
  return true;
}

void Speculation::AwaitFetches() {
  constexpr absl::Duration kQuiet = absl::Milliseconds(2);
  // Slower fetches than this leave the memory and the cores to the update.
  constexpr double kLeastBytesPerS = 2e9;
  const absl::Time end =
      absl::Now() + absl::Seconds(static_cast<double>(published_bytes_) / kLeastBytesPerS);
  for (uint64_t seen = UINT64_MAX; absl::Now() + kQuiet < end; absl::SleepFor(kQuiet)) {
    if (const uint64_t count = fetches_; std::exchange(seen, count) == count) return;
  }
}

void Speculation::Withdraw(size_t batch) {
  absl::MutexLock lock(&batches_[batch].mutex);
  if (std::exchange(batches_[batch].is_published, false)) has_unpublished_memory_ = true;
}

// It gives back all that it can, since a part of the weights would hide little.
void Speculation::Shed(uint64_t /*bytes*/) {
  if (!has_unpublished_memory_.exchange(false)) return;
  for (Batch& batch : batches_) {
    absl::MutexLock lock(&batch.mutex);
    if (batch.is_published) continue;
    batch.weights.reset();
    batch.is_computed = false;
  }
}

}  // namespace zerod::server
