// One end of the NCCL communicator between a trainer's lane and its daemon.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/gpu/await.h"
#include "common/gpu/nccl.h"
#include "common/gpu/nccl_lock.h"

namespace zerod::gpu {

// NCCL finds its routes and opens its connections within a communicator's first transfer.
inline constexpr absl::Duration kConnectTimeout = absl::Seconds(60);
inline constexpr absl::Duration kTransferTimeout = absl::Seconds(20);
inline constexpr absl::Duration kNcclLockTimeout = absl::Seconds(180);

// For one thread at a time. A communicator is for one pair, so a lost peer disturbs no other.
class NcclLink {
 public:
  // The lane, over which the two ends tell each other how their side of a transfer ended.
  struct Peer {
    std::function<absl::Status(const absl::Status&)> tell;
    // Returns nothing if the time ran out, and an error if the peer is lost.
    std::function<absl::StatusOr<std::optional<absl::Status>>(absl::Duration)> hear;
  };
  struct Transfer {
    std::span<std::byte> values;
    bool sends = false;
    std::string id;  // if not empty, a new communicator is made first
  };
  // Both ends get the same outcome. After a failure, neither has a communicator.
  struct Outcome {
    absl::Status failure;
  };

  NcclLink(Nccl& nccl, Gpu& gpu, Stream& stream, int rank,
           absl::Duration abort_timeout = kWorkTimeout)
      : nccl_(nccl), gpu_(gpu), stream_(stream), rank_(rank), abort_timeout_(abort_timeout) {}
  ~NcclLink() { Abort(); }

  bool connected() const { return communicator_ != nullptr; }

  // Call it as soon as both ends have agreed. An error means that the peer is lost. The stream is
  // idle afterwards, unless it has failed.
  absl::StatusOr<Outcome> Run(NcclLock lock, const Transfer& transfer, const Peer& peer);
  // Ends the communicator, if there is one. If that takes too long, the stream has failed.
  void Abort();
  const absl::Status& stream_failure() const { return stream_failure_; }

 private:
  absl::Status Issue(const Transfer& transfer, absl::Duration timeout,
                     const std::function<absl::Status()>& check);
  void AbortLocked();

  Nccl& nccl_;
  Gpu& gpu_;
  Stream& stream_;
  const int rank_;
  const absl::Duration abort_timeout_;
  std::unique_ptr<Communicator> communicator_;
  std::shared_ptr<void> lock_;  // An abort, which may outlive the link, holds it too.
  bool is_idle_ = false;        // NCCL has no call in progress.
  absl::Status stream_failure_;
};

}  // namespace zerod::gpu
