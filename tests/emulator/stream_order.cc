#include "tests/emulator/stream_order.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace zerod::emulator {
namespace {

void Advance(StreamOrder::Moment& moment, const StreamOrder::Moment& to) {
  for (const auto& [stream, ended] : to) moment[stream] = std::max(moment[stream], ended);
}

bool Conflict(const StreamOrder::Access& a, const StreamOrder::Access& b) {
  return (a.writes || b.writes) && a.start < b.start + b.bytes && b.start < a.start + a.bytes;
}

std::string Name(const std::string& work, StreamOrder::Stream stream) {
  return work + " on stream " + std::to_string(stream);
}

}  // namespace

StreamOrder::Block* StreamOrder::Find(const std::byte* address) {
  const auto after = blocks_.upper_bound(address);
  if (after == blocks_.begin()) return nullptr;
  auto& [start, block] = *std::prev(after);
  return address < start + block.bytes ? &block : nullptr;
}

bool StreamOrder::Precedes(const Use& use, Stream stream) {
  return use.number <= std::max(streams_[stream][use.stream], host_[use.stream]);
}

void StreamOrder::Queue(Stream stream, const std::string& work, std::span<const Access> accesses) {
  const std::lock_guard lock(mutex_);
  const uint64_t number = ++streams_[stream][stream];
  for (const Access& access : accesses) {
    Block* const block = Find(access.start);
    if (block == nullptr) continue;
    for (const Use& use : block->uses) {
      if (!Conflict(use.access, access) || Precedes(use, stream)) continue;
      fault_ = Name(work, stream) + " races with " + Name(use.work, use.stream);
    }
    std::erase_if(block->uses, [&](const Use& use) { return use.number <= host_[use.stream]; });
    block->uses.push_back({access, stream, number, work});
  }
  if (!fault_.empty()) throw std::runtime_error(std::exchange(fault_, ""));
}

StreamOrder::Moment StreamOrder::Record(Stream stream) {
  const std::lock_guard lock(mutex_);
  return streams_[stream];
}

void StreamOrder::StreamWaits(Stream stream, const Moment& moment) {
  const std::lock_guard lock(mutex_);
  Advance(streams_[stream], moment);
}

void StreamOrder::HostWaits(const Moment& moment) {
  const std::lock_guard lock(mutex_);
  Advance(host_, moment);
}

void StreamOrder::Allocate(const std::byte* start, size_t bytes, Stream stream) {
  const std::lock_guard lock(mutex_);
  blocks_[start] = {bytes, stream};
}

void StreamOrder::RecordStream(const std::byte* start, Stream stream) {
  const std::lock_guard lock(mutex_);
  if (Block* const block = Find(start)) block->recorded.insert(stream);
}

void StreamOrder::Free(const std::byte* start) {
  const std::lock_guard lock(mutex_);
  const Block block = std::move(blocks_.extract(start).mapped());
  for (const Use& use : block.uses) {
    const auto follows = [&](Stream stream) { return Precedes(use, stream); };
    if (follows(block.stream) || std::ranges::any_of(block.recorded, follows)) continue;
    fault_ =
        Name("memory was freed for reuse", block.stream) + " under " + Name(use.work, use.stream);
  }
}

}  // namespace zerod::emulator
