// A grpc lane beside a bare TCP connection, both on loopback, with no shard behind them.
//
// Both move frames of kFrameBytes between buffers that they reuse, and take turns. It prints the
// median bytes a second of each as JSON.
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <iostream>
#include <thread>

#include "common/lane/lane.h"
#include "common/os/unix_socket.h"
#include "common/rpc/methods.h"
#include "common/status.h"
#include "server/transport/rpc_server.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::benchmarks {
namespace {

constexpr size_t kFrames = 512;
constexpr int kRounds = 15;
constexpr absl::Duration kTimeout = absl::Seconds(30);

absl::Status Answer(Lane& lane) {
  ZEROD_RETURN_IF_ERROR(lane.SetUpBuffers(kFrameBytes, kTimeout));
  v1::Request request;
  for (uint64_t served = 0;; ++served) {
    Deadline deadline(kTimeout);
    const std::span<std::byte> buffer = lane.Buffer(served);
    ZEROD_RETURN_IF_ERROR(lane.Receive(request, buffer, deadline).status());
    ZEROD_RETURN_IF_ERROR(
        lane.Send(v1::Reply(), buffer.first(request.has_fetch() ? buffer.size() : 0)));
  }
}

absl::Status OverLane(Lane& lane, bool fetches) {
  v1::Request request;
  fetches ? void(request.mutable_fetch()) : void(request.mutable_push());
  v1::Reply reply;
  for (size_t sent = 0, answered = 0; answered < kFrames; ++answered) {
    for (; sent < std::min(answered + kLaneBuffers, kFrames); ++sent) {
      ZEROD_RETURN_IF_ERROR(lane.Send(request, lane.Buffer(sent).first(fetches ? 0 : kFrameBytes)));
    }
    Deadline deadline(kTimeout);
    ZEROD_ASSIGN_OR_RETURN(const size_t bytes,
                           lane.Receive(reply, lane.Buffer(answered), deadline));
    if (bytes != (fetches ? kFrameBytes : 0)) return absl::DataLossError("a frame is short");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::pair<Descriptor, Descriptor>> ConnectedSockets() {
  const Descriptor listener(socket(AF_INET, SOCK_STREAM, 0));
  Descriptor near(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  if (bind(listener.get(), generic, size) != 0 || listen(listener.get(), 1) != 0 ||
      getsockname(listener.get(), generic, &size) != 0 || connect(near.get(), generic, size) != 0) {
    return absl::ErrnoToStatus(errno, "cannot connect on loopback");
  }
  return std::pair(std::move(near), Descriptor(accept(listener.get(), nullptr, nullptr)));
}

absl::Status OverTcp(int from, int to, std::span<std::byte> buffers) {
  const auto move = [&](size_t first_buffer, const auto& call) {
    for (size_t frame = 0; frame < kFrames; ++frame) {
      std::byte* const buffer = &buffers[(first_buffer + frame % kLaneBuffers) * kFrameBytes];
      if (call(buffer) != static_cast<ssize_t>(kFrameBytes)) return false;
    }
    return true;
  };
  auto sent = std::async(std::launch::async, [&] {
    return move(0,
                [&](std::byte* buffer) { return send(from, buffer, kFrameBytes, MSG_NOSIGNAL); });
  });
  const bool received = move(
      kLaneBuffers, [&](std::byte* buffer) { return recv(to, buffer, kFrameBytes, MSG_WAITALL); });
  if (!received) shutdown(from, SHUT_RDWR);
  return sent.get() && received ? absl::OkStatus() : Unavailable("the TCP connection broke");
}

absl::Status Compare(Lane& lane) {
  ZEROD_RETURN_IF_ERROR(lane.SetUpBuffers(kFrameBytes, kTimeout));
  std::ranges::fill(lane.buffers(), std::byte{1});
  ZEROD_ASSIGN_OR_RETURN(const auto sockets, ConnectedSockets());
  ZEROD_ASSIGN_OR_RETURN(const Mapping buffers, Mapping::Private(2 * kLaneBytes));
  std::ranges::fill(buffers.bytes(), std::byte{1});
  const std::map<std::string, std::function<absl::Status()>> ways{
      {"tcp", [&] { return OverTcp(sockets.first.get(), sockets.second.get(), buffers.bytes()); }},
      {"push", [&] { return OverLane(lane, /*fetches=*/false); }},
      {"fetch", [&] { return OverLane(lane, /*fetches=*/true); }}};
  std::map<std::string, std::vector<double>> rates;
  for (int round = 0; round < kRounds; ++round) {
    for (const auto& [name, run] : ways) {
      const auto began = std::chrono::steady_clock::now();
      ZEROD_RETURN_IF_ERROR(run());
      const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
      rates[name].push_back(kFrames * kFrameBytes / took.count());
    }
  }
  for (const char* separator = "{"; auto& [name, each] : rates) {
    std::ranges::sort(each);
    std::cout << std::exchange(separator, ", ") << '"' << name << "\": " << each[kRounds / 2];
  }
  std::cout << "}\n";
  return absl::OkStatus();
}

// It tells its address on `line`, and ends when that closes.
absl::Status BeDaemon(const Descriptor& line) {
  server::TuneAllocator();
  server::AccessControl access(std::nullopt);
  std::unique_ptr<server::RpcServer> server;
  std::jthread answering;
  const auto accept = [&](std::unique_ptr<rpc::Stream> stream, const Caller&) {
    answering = std::jthread([lane = MakeGrpcLane(std::move(stream), LaneEnd::kDaemon)] {
      Answer(*lane).IgnoreError();
    });
  };
  ZEROD_ASSIGN_OR_RETURN(const Address any_port, Address::Parse("127.0.0.1:0"));
  ZEROD_ASSIGN_OR_RETURN(
      server, server::RpcServer::Start(any_port, {}, 1, access, {{rpc::kTransfer, accept}}));
  ZEROD_RETURN_IF_ERROR(SendPacket(line, server->address().ToString()));
  Poll(line, absl::Minutes(10));
  return absl::OkStatus();
}

// In one process the two ends would share gRPC's one poller.
absl::Status Run() {
  ZEROD_ASSIGN_OR_RETURN(auto line, ConnectedSockets());
  const bool is_child = fork() == 0;
  (is_child ? line.first : line.second) = Descriptor();
  if (is_child) return BeDaemon(line.second);
  std::string address(kMaxNameBytes, '\0');
  Poll(line.first, kTimeout);
  ZEROD_ASSIGN_OR_RETURN(const size_t size, ReceivePacket(line.first, address));
  ZEROD_ASSIGN_OR_RETURN(const auto lane, DialGrpcLane(address.substr(0, size), {}));
  return Compare(*lane);
}

}  // namespace
}  // namespace zerod::benchmarks

int main() {
  const absl::Status status = zerod::benchmarks::Run();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
