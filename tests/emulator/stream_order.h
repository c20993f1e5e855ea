// Finds work that nothing orders, by vector clocks. So the work itself may run at once.
// Everything is thread-safe. What one thread has seen to be finished counts for all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <vector>

namespace zerod::emulator {

class StreamOrder {
 public:
  using Stream = int64_t;
  // For each stream, how much of its work has ended by then.
  using Moment = std::map<Stream, uint64_t>;
  struct Access {
    const std::byte* start;
    size_t bytes;
    bool writes;
  };

  // Throws if it races with earlier work, or if a block was freed too soon since the last call.
  void Queue(Stream stream, const std::string& work, std::span<const Access> accesses);

  Moment Record(Stream stream);
  void StreamWaits(Stream stream, const Moment& moment);
  void HostWaits(const Moment& moment);

  // As in PyTorch's caching allocator: the stream that took a block may reuse it once it is freed,
  // and waits only for the streams that were recorded for it.
  void Allocate(const std::byte* start, size_t bytes, Stream stream);
  void RecordStream(const std::byte* start, Stream stream);
  void Free(const std::byte* start);

 private:
  struct Use {
    Access access;
    Stream stream;
    uint64_t number;
    std::string work;
  };
  struct Block {
    size_t bytes;
    Stream stream;
    std::set<Stream> recorded;
    std::vector<Use> uses;
  };

  Block* Find(const std::byte* address);
  bool Precedes(const Use& use, Stream stream);

  std::mutex mutex_;
  std::map<Stream, Moment> streams_;
  Moment host_;
  std::map<const std::byte*, Block> blocks_;
  std::string fault_;
};

}  // namespace zerod::emulator
