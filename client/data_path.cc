#include "client/data_path.h"

#include <algorithm>

#include "absl/time/clock.h"

namespace zerod::client {
namespace {

absl::Status FlushAll(std::vector<Channel>& channels) {
  for (Channel& channel : channels) ZEROD_RETURN_IF_ERROR(channel.Flush());
  return absl::OkStatus();
}

absl::Status DrainAll(std::vector<Channel>& channels) {
  ZEROD_RETURN_IF_ERROR(FlushAll(channels));
  for (Channel& channel : channels) ZEROD_RETURN_IF_ERROR(channel.Drain());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<DataPath>> DataPath::Open(const Layout& layout,
                                                         const v1::Placement& placement,
                                                         const RouteOptions& options,
                                                         const v1::Request& header,
                                                         const Deadline& deadline) {
  ZEROD_ASSIGN_OR_RETURN(ChunkOwners owners, ChunkOwners::Create(layout, placement));
  std::unique_ptr<DataPath> path(
      new DataPath(layout, std::move(owners), deadline, placement.daemons_size(), options.device));
  const Channel::Sink sink = [self = path.get()](const ChunkView& part, const std::byte* values) {
    const bool is_kept = self->fetching_weights_;
    if (!part.on_device)
      part.CopyIn(values, is_kept && !self->layout_.tensors()[part.tensor].trainable());
    if (self->IsToBeFingerprinted(part) && self->fingerprints_.TakesNotes(part)) {
      self->fingerprints_.Note(part, values);
    }
  };
  RouteOptions routes = options;
  routes.expects_proof = !placement.owner().name().empty();
  for (const v1::Endpoint& endpoint : placement.daemons()) {
    v1::Request open = header;
    open.mutable_open()->set_daemon_id(endpoint.daemon_id());
    for (std::vector<Channel>* channels : {&path->outgoing_.channels, &path->incoming_.channels}) {
      if (channels == &path->outgoing_.channels && header.snapshot() != 0) continue;
      ZEROD_ASSIGN_OR_RETURN(Route route, Route::Open(endpoint, routes, open, deadline));
      channels->emplace_back(std::move(route), deadline, sink);
    }
  }
  return path;
}

void DataPath::Close() {
  for (const Direction* direction : {&outgoing_, &incoming_}) {
    for (const Channel& channel : direction->channels) {
      if (!channel.route().uses_ipc()) channel.route().lane().Close();
    }
  }
}

std::set<std::string> DataPath::Fallbacks() const {
  std::set<std::string> reasons;
  for (const Direction* direction : {&outgoing_, &incoming_}) {
    for (const Channel& channel : direction->channels) reasons.insert(channel.route().fallback());
  }
  reasons.erase("");
  return reasons;
}

bool DataPath::IsToBeFingerprinted(const ChunkView& part) const {
  return fetching_weights_ && part.view_box == nullptr && !outgoing_.channels.empty();
}

void DataPath::Queue(Direction& direction, std::span<const ConstView> views, bool to_all_copies) {
  for (std::vector<ChunkView>& queue : direction.queues) queue.clear();
  for (const ConstView& view : views) {
    ForEachChunkView(layout_, view, [&](ChunkView part) {
      if (to_all_copies) {
        for (const uint32_t backup : owners_.BackupsOf(part.number)) {
          direction.queues[backup].push_back(part);
        }
      }
      std::vector<ChunkView>& queue = direction.queues[owners_.Of(part.number)];
      queue.push_back(std::move(part));
    });
  }
}

// Goes round the daemons, so that all are busy although each holds long stripes.
absl::Status DataPath::Distribute(Direction& direction, const v1::Request& header) {
  size_t longest = 0;
  for (const std::vector<ChunkView>& queue : direction.queues)
    longest = std::max(longest, queue.size());
  absl::Time checked = absl::Now();
  for (size_t round = 0; round < longest; ++round) {
    for (size_t daemon = 0; daemon < direction.queues.size(); ++daemon) {
      if (round >= direction.queues[daemon].size()) continue;
      const ChunkView& part = direction.queues[daemon][round];
      ZEROD_RETURN_IF_ERROR(direction.channels[daemon].Add(header, part));
    }
    if (const absl::Time now = absl::Now(); now - checked > Deadline::kSlice) {
      checked = now;
      ZEROD_RETURN_IF_ERROR(deadline_.Check());
    }
  }
  return absl::OkStatus();
}

absl::Status DataPath::Send(const v1::Request& header, std::span<const ConstView> views) {
  Queue(outgoing_, views, /*to_all_copies=*/header.has_write());
  absl::Status status = Distribute(outgoing_, header);
  for (Channel& channel : outgoing_.channels) {
    if (absl::Status copied = channel.FinishCopies(); !copied.ok()) status = std::move(copied);
  }
  return status;
}

absl::Status DataPath::Flush() { return FlushAll(outgoing_.channels); }

absl::Status DataPath::SendBare(const v1::Request& header) {
  ZEROD_RETURN_IF_ERROR(Flush());
  for (Channel& channel : outgoing_.channels) ZEROD_RETURN_IF_ERROR(channel.SendBare(header));
  return absl::OkStatus();
}

// Replies to a fetch that was given up are taken too, before the stamp that they carry goes stale.
absl::Status DataPath::Drain() {
  ZEROD_RETURN_IF_ERROR(DrainAll(outgoing_.channels));
  return DrainAll(incoming_.channels);
}

absl::Status DataPath::Fetch(const v1::Request& header, std::span<const ConstView> views,
                             bool remember) {
  Queue(incoming_, views);
  return FetchQueued(header, remember);
}

absl::Status DataPath::Fetch(const v1::Request& header, std::span<const ChunkView> parts) {
  Queue(incoming_, {});
  for (const ChunkView& part : parts) incoming_.queues[owners_.Of(part.number)].push_back(part);
  return FetchQueued(header, /*remember=*/true);
}

absl::Status DataPath::FetchQueued(const v1::Request& header, bool remember) {
  fetching_weights_ = remember && header.fetch().slot().empty();
  absl::Status status = Distribute(incoming_, header);
  if (status.ok()) status = DrainAll(incoming_.channels);
  for (Channel& channel : incoming_.channels) channel.Forget();
  ZEROD_RETURN_IF_ERROR(status);
  std::vector<ChunkView> on_gpu;
  for (const std::vector<ChunkView>& queue : incoming_.queues) {
    std::ranges::copy_if(queue, std::back_inserter(on_gpu), [this](const ChunkView& part) {
      return IsToBeFingerprinted(part) && !fingerprints_.TakesNotes(part);
    });
  }
  return fingerprints_.Record(on_gpu);
}

}  // namespace zerod::client
