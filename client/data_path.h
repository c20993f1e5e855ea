// Moves views to and from the daemons that hold their chunks.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "client/channel.h"
#include "client/fingerprints.h"
#include "common/layout.h"

namespace zerod::client {

// Views must have been checked. A `header` is a request without pieces.
class DataPath {
 public:
  // `layout` must outlive it. Waits use `deadline`, whose check is also asked during long
  // transfers. If the header names a snapshot, the path only fetches.
  static absl::StatusOr<std::unique_ptr<DataPath>> Open(const Layout& layout,
                                                        const v1::Placement& placement,
                                                        Transport transport,
                                                        const v1::Request& header,
                                                        const Deadline& deadline);

  // For pushes and writes. Flush before the header changes.
  absl::Status Send(const v1::Request& header, std::span<const ConstView> views);
  absl::Status Flush();
  // Returns once the daemons have taken all that was sent.
  absl::Status Drain();

  // Writes through the views. After an error it touches them no more.
  absl::Status Fetch(const v1::Request& header, std::span<const ConstView> views);
  absl::Status Fetch(const v1::Request& header, std::span<const Part> parts);

  Transport transport(size_t daemon) const { return incoming_[daemon].transport(); }
  const Fingerprints& fingerprints() const { return fingerprints_; }

 private:
  DataPath(const Layout& layout, ChunkOwners owners, Deadline deadline)
      : layout_(layout),
        owners_(std::move(owners)),
        deadline_(std::move(deadline)),
        fingerprints_(layout.chunks()) {}

  void Queue(std::span<const ConstView> views);
  absl::Status Deal(std::vector<Channel>& channels, const v1::Request& header);
  absl::Status FetchQueued(const v1::Request& header);

  const Layout& layout_;
  const ChunkOwners owners_;
  const Deadline deadline_;
  Fingerprints fingerprints_;
  bool fetching_weights_ = false;
  // One of each for every daemon.
  std::vector<Channel> outgoing_;
  std::vector<Channel> incoming_;
  std::vector<std::vector<Part>> queues_;
};

}  // namespace zerod::client
