// Each end has buffers of its own, and gRPC sends straight from them.
#include <cstdlib>

#include "common/lane/lane.h"
#include "common/rpc/mailbox.h"
#include "common/rpc/methods.h"

namespace zerod {
namespace {

// gRPC allocates and frees its receive buffers frame by frame, and glibc would hand them back to
// the kernel each time, which halves the throughput. It keeps twice the largest block that it has
// unmapped, unless the program has set limits of its own; so this respects those.
void KeepReceiveBuffers() {
  void* volatile block = std::malloc(2 * kLaneBytes);
  std::free(block);
}

class GrpcLane final : public Lane {
 public:
  GrpcLane(std::unique_ptr<rpc::Stream> stream, LaneEnd end)
      : mailbox_(std::move(stream), kLaneBuffers), end_(end) {}

  // The daemon's last reply says why the lane ends, so it must not be cancelled.
  ~GrpcLane() override {
    if (end_ == LaneEnd::kDaemon) mailbox_.stream().Finish(absl::OkStatus());
  }

  absl::Status SetUpBuffers(size_t buffer_bytes, absl::Duration /*timeout*/) override {
    ZEROD_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Private(kLaneBuffers * buffer_bytes));
    buffers_ = std::make_shared<Mapping>(std::move(mapping));
    return absl::OkStatus();
  }

  absl::Status Send(const google::protobuf::MessageLite& header,
                    std::span<const std::byte> payload) override {
    mailbox_.stream().Send(rpc::Message::Frame(header, payload, buffers_));
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<size_t>> Receive(google::protobuf::MessageLite& header,
                                                std::span<std::byte> buffer,
                                                absl::Duration timeout) override {
    ZEROD_ASSIGN_OR_RETURN(const std::optional<rpc::Message> frame, mailbox_.Receive(timeout));
    if (!frame) return std::nullopt;
    return frame->ParseFrame(header, buffer);
  }

  void Close() override { mailbox_.Close(); }

 private:
  rpc::Mailbox mailbox_;
  const LaneEnd end_;
};

}  // namespace

std::unique_ptr<Lane> MakeGrpcLane(std::unique_ptr<rpc::Stream> stream, LaneEnd end) {
  return std::make_unique<GrpcLane>(std::move(stream), end);
}

absl::StatusOr<std::unique_ptr<Lane>> DialGrpcLane(const std::string& address,
                                                   const Credentials& credentials) {
  ZEROD_ASSIGN_OR_RETURN(const Address daemon, Address::Parse(address));
  ZEROD_ASSIGN_OR_RETURN(std::unique_ptr<rpc::Stream> stream,
                         rpc::Dial(daemon, rpc::kTransfer, credentials));
  KeepReceiveBuffers();
  return MakeGrpcLane(std::move(stream), LaneEnd::kTrainer);
}

}  // namespace zerod
