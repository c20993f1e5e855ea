#include "client/data_path.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/footprint.h"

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
                                                         Transport transport,
                                                         const v1::Request& header,
                                                         const Deadline& deadline) {
  ZEROD_ASSIGN_OR_RETURN(ChunkOwners owners, ChunkOwners::Create(layout, placement));
  std::unique_ptr<DataPath> path(new DataPath(layout, std::move(owners), deadline));
  const Channel::Sink sink = [self = path.get()](const Part& part, const std::byte* values) {
    part.CopyIn(values,
                self->fetching_weights_ && !self->layout_.tensors()[part.tensor].trainable());
    if (self->fetching_weights_ && part.view_box == nullptr)
      self->fingerprints_.Record(part, values);
  };
  for (const v1::Endpoint& endpoint : placement.daemons()) {
    v1::Request open = header;
    open.mutable_open()->set_daemon_id(endpoint.daemon_id());
    for (std::vector<Channel>* channels : {&path->outgoing_, &path->incoming_}) {
      ZEROD_ASSIGN_OR_RETURN(Channel channel,
                             Channel::Open(endpoint, transport, open, deadline, sink));
      channels->push_back(std::move(channel));
    }
  }
  path->queues_.resize(placement.daemons_size());
  return path;
}

// Takes the daemons in turn, so that all are busy although each holds long stripes.
absl::Status DataPath::Deal(std::vector<Channel>& channels, const v1::Request& header,
                            std::span<const ConstView> views) {
  size_t longest = 0;
  for (std::vector<Part>& queue : queues_) queue.clear();
  for (const ConstView& view : views) {
    ForEachPart(layout_, view, [&](Part part) {
      std::vector<Part>& queue = queues_[owners_.Of(part.number)];
      queue.push_back(std::move(part));
      longest = std::max(longest, queue.size());
    });
  }
  absl::Time checked = absl::Now();
  for (size_t turn = 0; turn < longest; ++turn) {
    for (size_t daemon = 0; daemon < queues_.size(); ++daemon) {
      if (turn >= queues_[daemon].size()) continue;
      ZEROD_RETURN_IF_ERROR(channels[daemon].Add(header, queues_[daemon][turn]));
    }
    if (const absl::Time now = absl::Now(); now - checked > Deadline::kSlice) {
      checked = now;
      ZEROD_RETURN_IF_ERROR(deadline_.Check());
    }
  }
  return absl::OkStatus();
}

absl::Status DataPath::Send(const v1::Request& header, std::span<const ConstView> views) {
  return Deal(outgoing_, header, views);
}

absl::Status DataPath::Flush() { return FlushAll(outgoing_); }

// Replies to a fetch that was given up are taken too, before the stamp that they carry goes stale.
absl::Status DataPath::Drain() {
  ZEROD_RETURN_IF_ERROR(DrainAll(outgoing_));
  return DrainAll(incoming_);
}

absl::Status DataPath::Fetch(const v1::Request& header, std::span<const ConstView> views) {
  fetching_weights_ = header.fetch().slot().empty();
  absl::Status status = Deal(incoming_, header, views);
  if (status.ok()) status = DrainAll(incoming_);
  for (Channel& channel : incoming_) channel.Forget();
  return status;
}

uint64_t DataPath::ShardBytes(size_t daemon) const {
  uint64_t bytes = 0;
  for (const TensorLayout& tensor : layout_.tensors()) {
    for (int64_t chunk = 0; chunk < tensor.chunks(); ++chunk) {
      if (owners_.Of(tensor.first_chunk() + chunk) != daemon) continue;
      bytes += ChunkFootprint(layout_, tensor, tensor.ChunkElements(chunk)).TotalBytes();
    }
  }
  return bytes;
}

}  // namespace zerod::client
