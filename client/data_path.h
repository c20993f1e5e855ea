// Moves views to and from the daemons that hold their chunks.
#pragma once

#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/channel.h"
#include "client/fingerprints.h"
#include "common/layout.h"

namespace zerod::client {

// Views must have been checked, and those on a device must be ready. A `header` is a request
// without pieces. One thread may Fetch while another calls Send or Flush.
class DataPath {
 public:
  // `layout` must outlive it. Waits use `deadline`, whose check is also asked during long
  // transfers. If the header names a snapshot, the path only fetches.
  static absl::StatusOr<std::unique_ptr<DataPath>> Open(const Layout& layout,
                                                        const v1::Placement& placement,
                                                        const RouteOptions& options,
                                                        const v1::Request& header,
                                                        const Deadline& deadline);

  // Sends a push or a write. Call Flush before the header changes.
  absl::Status Send(const v1::Request& header, std::span<const ConstView> views);
  absl::Status Flush();
  // Sends every daemon a request that has no pieces, after all that was sent before.
  absl::Status SendBare(const v1::Request& header);
  // Returns once the daemons have taken all that was sent.
  absl::Status Drain();

  // Writes through the views. After an error it touches them no more. Weights are
  // fingerprinted if it is to `remember` them.
  absl::Status Fetch(const v1::Request& header, std::span<const ConstView> views,
                     bool remember = true);
  absl::Status Fetch(const v1::Request& header, std::span<const ChunkView> parts);

  // Ends the lanes, and frees nothing. Those with CUDA IPC stay, or the daemon would free what is
  // still mapped here.
  void Close();

  const Route& route(size_t daemon) const { return incoming_.channels[daemon].route(); }
  // Returns the routes' reasons for taking a slower way.
  std::set<std::string> Fallbacks() const;
  const ChunkOwners& owners() const { return owners_; }
  Fingerprints& fingerprints() { return fingerprints_; }

 private:
  // Each vector has an element for every daemon.
  struct Direction {
    explicit Direction(size_t daemons) : queues(daemons) {}

    std::vector<Channel> channels;
    std::vector<std::vector<ChunkView>> queues;
  };

  DataPath(const Layout& layout, ChunkOwners owners, Deadline deadline, size_t daemons,
           std::shared_ptr<Device> device)
      : layout_(layout),
        owners_(std::move(owners)),
        deadline_(std::move(deadline)),
        fingerprints_(layout.chunks(), std::move(device)),
        outgoing_(daemons),
        incoming_(daemons) {}

  void Queue(Direction& direction, std::span<const ConstView> views, bool to_all_copies = false);
  absl::Status Distribute(Direction& direction, const v1::Request& header);
  bool IsToBeFingerprinted(const ChunkView& part) const;
  absl::Status FetchQueued(const v1::Request& header, bool remember);

  const Layout& layout_;
  const ChunkOwners owners_;
  const Deadline deadline_;
  Fingerprints fingerprints_;
  bool fetching_weights_ = false;  // for a caller that keeps them
  Direction outgoing_;
  Direction incoming_;
};

}  // namespace zerod::client
