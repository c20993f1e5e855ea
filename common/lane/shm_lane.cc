// A packet is the payload's size, as four little-endian bytes, and then the header. The packet
// after the reply to Open is one byte, with the buffers' memfd attached.
#include <sys/socket.h>

#include <bit>
#include <cstring>
#include <vector>

#include "absl/time/clock.h"
#include "common/lane/lane.h"
#include "common/os/unix_socket.h"

namespace zerod {
namespace {

static_assert(std::endian::native == std::endian::little, "payloads are little-endian");

class ShmLane final : public Lane {
 public:
  ShmLane(Descriptor socket, LaneEnd end) : socket_(std::move(socket)), end_(end) {}

  // Shutting down reaches the peer even if a forked child has inherited the socket.
  ~ShmLane() override { ShmLane::Close(); }

  absl::Status SetUpBuffers(size_t buffer_bytes, absl::Duration timeout) override {
    Descriptor memory;
    if (end_ == LaneEnd::kDaemon) {
      ZEROD_ASSIGN_OR_RETURN(memory, CreateSharedMemory(kLaneBuffers * buffer_bytes));
    } else {
      for (const absl::Time limit = absl::Now() + timeout; !Poll(socket_, limit - absl::Now());) {
        if (absl::Now() >= limit) return Unavailable("the daemon sent no shared memory");
      }
      ZEROD_RETURN_IF_ERROR(ReceivePacket(socket_, incoming_, &memory).status());
    }
    ZEROD_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Shared(memory, kLaneBuffers * buffer_bytes));
    buffers_ = std::make_shared<Mapping>(std::move(mapping));
    if (end_ == LaneEnd::kTrainer) return absl::OkStatus();
    Prefault(buffers_->bytes());
    return SendPacket(socket_, "m", &memory);
  }

  absl::Status Send(const google::protobuf::MessageLite& header,
                    std::span<const std::byte> payload) override {
    const auto size = static_cast<uint32_t>(payload.size());
    outgoing_.assign(reinterpret_cast<const char*>(&size), sizeof(size));
    header.AppendToString(&outgoing_);
    return SendPacket(socket_, outgoing_);
  }

  absl::StatusOr<std::optional<size_t>> Receive(google::protobuf::MessageLite& header,
                                                std::span<std::byte> buffer,
                                                absl::Duration timeout) override {
    if (!Poll(socket_, timeout)) return std::nullopt;
    ZEROD_ASSIGN_OR_RETURN(const size_t received, ReceivePacket(socket_, incoming_));
    uint32_t size = 0;
    if (received < sizeof(size) ||
        !header.ParseFromArray(incoming_.data() + sizeof(size),
                               static_cast<int>(received - sizeof(size)))) {
      return Invalid("the packet is not a valid frame");
    }
    std::memcpy(&size, incoming_.data(), sizeof(size));
    if (size > buffer.size()) {
      return Invalid("a frame's payload has ", size, " bytes; the limit is ", buffer.size());
    }
    return size;
  }

  void Close() override { shutdown(socket_.get(), SHUT_RDWR); }

 private:
  const Descriptor socket_;
  const LaneEnd end_;
  std::vector<char> incoming_ = std::vector<char>(sizeof(uint32_t) + kFrameHeaderBytes);
  std::string outgoing_;
};

}  // namespace

std::unique_ptr<Lane> MakeShmLane(Descriptor socket, LaneEnd end) {
  return std::make_unique<ShmLane>(std::move(socket), end);
}

}  // namespace zerod
