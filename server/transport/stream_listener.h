// Accepts connections for gRPC, whose own listener has no bound on them, and which stops for
// good once the process is out of descriptors.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/address.h"
#include "common/os/descriptor.h"

namespace zerod::server {

class StreamListener {
 public:
  struct Handlers {
    // It owns the descriptor.
    std::function<void(int)> accept;
    // One was closed at once, since `max_connections` are open.
    std::function<void()> refused;
  };

  static absl::StatusOr<std::unique_ptr<StreamListener>> Bind(const Address& address);
  // Removes the socket's file, if it has one.
  ~StreamListener();

  // With the port that was chosen.
  const Address& address() const { return address_; }
  // Call once. The handlers run on its own thread.
  void Start(size_t max_connections, Handlers handlers);

 private:
  StreamListener() = default;
  void AcceptOne(const Descriptor& socket, size_t max_connections, const Handlers& handlers);
  bool HasRoom(size_t max_connections);

  std::vector<Descriptor> sockets_;
  Address address_;
  // By descriptor. gRPC does not tell when it closes one, but then the inode differs.
  absl::flat_hash_map<int, ino_t> connections_;
  absl::Time swept_;
  std::atomic<bool> stopped_ = false;
  std::thread thread_;
};

}  // namespace zerod::server
