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
#include "server/shard/parcels.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::server {

// A lane to that daemon, on which nothing has been sent yet.
using DialLane = std::function<absl::StatusOr<std::unique_ptr<Lane>>(const v1::Endpoint&)>;

// Of no more use after an error.
class DaemonLane {
 public:
  // It is `from_daemon` as in Request, or else member 0's. Its memory is charged to the budget.
  static absl::StatusOr<DaemonLane> Open(const DialLane& dial, const v1::Endpoint& daemon,
                                         const v1::Stamp& stamp, bool from_daemon,
                                         MemoryBudget& budget, absl::Duration timeout,
                                         const std::function<absl::Status()>& check);

  // In both, each reply has all of `deadline`.
  // Gives the store's chunks the values that they have on the other daemon.
  absl::Status Fetch(const v1::Stamp& stamp, std::span<const Parcel> parcels, Store& store,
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
  // Keeps every buffer busy.
  absl::Status Exchange(const v1::Stamp& stamp, size_t requests, Prepare prepare, Take take,
                        const Deadline& deadline);

  MemoryBudget::Reservation buffers_;
  std::unique_ptr<Lane> lane_;
  bool from_daemon_ = false;
  uint64_t answered_ = 0;
};

}  // namespace zerod::server
