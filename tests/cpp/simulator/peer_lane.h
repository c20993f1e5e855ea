// Serves one daemon's fetches and forwards straight from another's shard.
#pragma once

#include <deque>
#include <functional>

#include "common/lane/lane.h"
#include "tests/cpp/simulator/mutant.h"

namespace zerod::test::sim {

class PeerLane final : public Lane {
 public:
  // `find` gives the peer's shard, or null while that cannot be reached.
  PeerLane(std::function<std::shared_ptr<server::Shard>()> find, Mutation mutation)
      : find_(std::move(find)), bound_(find_()), mutation_(mutation) {}

  absl::Status SetUpBuffers(size_t buffer_bytes, absl::Duration) override {
    buffers_ = std::make_shared<Mapping>(Must(Mapping::Private(buffer_bytes * kLaneBuffers)));
    return absl::OkStatus();
  }

  absl::Status Send(const google::protobuf::MessageLite& header,
                    std::span<const std::byte> payload) override {
    requests_.emplace_back(v1::Request(), payload.size()).first.CheckTypeAndMergeFrom(header);
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<size_t>> Receive(google::protobuf::MessageLite&,
                                                std::span<std::byte> buffer,
                                                absl::Duration) override {
    const auto [request, payload_bytes] = std::move(requests_.front());
    requests_.pop_front();
    const std::shared_ptr<server::Shard> shard = find_();
    if (!shard || shard != bound_.lock()) return absl::UnavailableError("the peer does not answer");
    if (request.has_open()) return size_t{0};
    if (request.has_forward() && mutation_ == Mutation::kDropsForwards) return size_t{0};
    std::vector<server::ResolvedPiece> scratch;
    return shard->Serve(request, buffer, payload_bytes, scratch, NeverWait);
  }

  void Close() override {}

 private:
  const std::function<std::shared_ptr<server::Shard>()> find_;
  const std::weak_ptr<server::Shard> bound_;
  const Mutation mutation_;
  std::deque<std::pair<v1::Request, size_t>> requests_;
};

}  // namespace zerod::test::sim
