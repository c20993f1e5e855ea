// The daemon's one accept loop, which serves gRPC, the shm transport and HTTP. gRPC's own listener
// is not used, since it has no bound on connections and stops for good once the process is out of
// descriptors.
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "common/os/descriptor.h"

namespace zerod::server {

struct ListenCheck {
  bool local_only = true;  // no other host can connect
  bool wildcard = false;
  // Hold this until the address is bound, so that no other daemon passes the check for that file.
  Descriptor lock;
};

// Finds out whether an address is free, and whether other hosts could reach it.
absl::StatusOr<ListenCheck> CheckListenAddress(const Address& address);

// Whether a connection to `address` stays on this host. A name that does not resolve does not.
bool StaysOnHost(const Address& address);

class Listener {
 public:
  // All of them run on the listener's thread, and only `accept` is required.
  struct Handlers {
    // Takes a new connection, whose socket does not block.
    std::function<void(Descriptor)> accept;
    // These two are for a server that has no thread of its own. The loop also polls the sockets
    // that `watch` returns, and passes the results to `serve` at least once a second.
    std::function<std::vector<pollfd>()> watch = nullptr;
    std::function<void(std::span<const pollfd>)> serve = nullptr;
  };

  // Listens at every address of a TCP host; either wildcard means both versions of IP. A unix
  // socket gets the given type. Connections wait in the backlog until Start.
  static absl::StatusOr<std::unique_ptr<Listener>> Bind(Address address,
                                                        int unix_type = SOCK_STREAM);
  // Waits for a handler that is running, and removes the socket's file, if it has one.
  ~Listener();

  // Returns the address that was bound. It has the port that was chosen in place of port 0.
  const Address& address() const { return address_; }
  // Returns the address of each listening socket, with a numeric host.
  std::vector<Address> SocketAddresses() const;
  // Starts the loop. Call it once.
  void Start(Handlers handlers);

 private:
  Listener(Address address, std::vector<Descriptor> sockets)
      : address_(std::move(address)), sockets_(std::move(sockets)) {}
  void Run(const Handlers& handlers);

  const Address address_;
  const std::vector<Descriptor> sockets_;
  std::atomic<bool> stopped_ = false;
  std::thread thread_;
};

}  // namespace zerod::server
