#include "benchmarks/optimizer_step_bandwidth.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "benchmarks/optimizer_step_bandwidth.cc"
#include "hwy/foreach_target.h"  // must precede highway.h

#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace zerod::benchmarks::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr size_t kLineWords = 16;
constexpr size_t kPrefetchWords = 256;

template <Traffic kTraffic>
size_t Move(size_t streams, bool prefetch, uint32_t* words, size_t count) {
  const hn::CappedTag<uint32_t, kLineWords> tag;
  const size_t loaded = kTraffic == Traffic::kCopy ? count / 2 : count;
  const size_t part = loaded / streams;
  auto seen = hn::Zero(tag);
  for (size_t i = 0; i < part; i += kLineWords) {
    for (size_t line = i; line < loaded; line += part) {
      if (prefetch && i + kPrefetchWords < part) hwy::Prefetch(words + line + kPrefetchWords);
      for (size_t j = 0; j < kLineWords; j += hn::Lanes(tag)) {
        uint32_t* const at = words + line + j;
        const auto value = hn::Load(tag, at);
        if constexpr (kTraffic == Traffic::kRead) seen = hn::Xor(seen, value);
        if constexpr (kTraffic == Traffic::kCopy) hn::Stream(value, tag, at + loaded);
        if constexpr (kTraffic == Traffic::kInPlace) hn::Store(hn::Not(value), tag, at);
      }
    }
  }
  if constexpr (kTraffic == Traffic::kRead) hn::Store(seen, tag, words);  // keeps the loads alive
  hwy::FlushStream();
  return (kTraffic == Traffic::kRead ? 1 : 2) * loaded * sizeof(uint32_t);
}

size_t MoveMemory(Traffic traffic, size_t streams, bool prefetch, uint32_t* words, size_t count) {
  if (traffic == Traffic::kRead) return Move<Traffic::kRead>(streams, prefetch, words, count);
  if (traffic == Traffic::kCopy) return Move<Traffic::kCopy>(streams, prefetch, words, count);
  return Move<Traffic::kInPlace>(streams, prefetch, words, count);
}

}  // namespace
}  // namespace zerod::benchmarks::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zerod::benchmarks {

HWY_EXPORT(MoveMemory);

size_t MoveMemory(Traffic traffic, size_t streams, bool prefetch, uint32_t* words, size_t count) {
  return HWY_DYNAMIC_DISPATCH(MoveMemory)(traffic, streams, prefetch, words, count);
}

}  // namespace zerod::benchmarks
#endif
