// A lane from this daemon to another that has a shard of the same job.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/lane/lane.h"
#include "server/shard/block_slice.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::server {

// Returns a new lane to that daemon, on which nothing has been sent yet.
using DialLane = std::function<absl::StatusOr<std::unique_ptr<Lane>>(const v1::Endpoint&)>;

// After any error the lane is of no more use.
class DaemonLane {
 public:
  // What a daemon needs to open lanes. Their memory is charged to the budget, and an error from
  // `check` ends any wait.
  struct Dialer {
    DialLane dial;
    MemoryBudget& budget;
    std::function<absl::Status()> check;
  };

  // With `from_daemon` the lane's requests are a daemon's, and otherwise those of member 0.
  static absl::StatusOr<DaemonLane> Open(const Dialer& dialer, const v1::Endpoint& daemon,
                                         const v1::Stamp& stamp, bool from_daemon,
                                         absl::Duration timeout);

  // In both, `deadline` bounds the wait for each reply.
  // Gives these chunks of the store the values that they have on the other daemon.
  absl::Status Fetch(const v1::Stamp& stamp, const std::vector<Chunk*>& chunks, Store& store,
                     const Deadline& deadline);
  // Sends the sums of these chunks, which all have one in this attempt.
  absl::Status Forward(const v1::Stamp& stamp, std::span<Chunk* const> chunks, const Store& store,
                       const Deadline& deadline);

 private:
  // Fills in a request and its buffer, and returns the size of its payload.
  using Prepare =
      absl::FunctionRef<absl::StatusOr<size_t>(size_t index, v1::Request&, std::span<std::byte>)>;
  using Take = absl::FunctionRef<absl::Status(size_t index, std::span<const std::byte> payload)>;

  DaemonLane() = default;
  // Sends the requests and takes their replies, with one request in flight for each buffer.
  absl::Status Exchange(const v1::Stamp& stamp, size_t requests, Prepare prepare, Take take,
                        const Deadline& deadline);

  MemoryBudget::Reservation buffers_;
  std::unique_ptr<Lane> lane_;
  bool from_daemon_ = false;
  uint64_t answered_ = 0;
};

}  // namespace zerod::server
