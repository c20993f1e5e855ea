// Accepts the connections of the shm transport.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "common/os/descriptor.h"

namespace zerod::server {

class ShmListener {
 public:
  using Acceptor = std::function<void(Descriptor)>;

  static absl::StatusOr<std::unique_ptr<ShmListener>> Start(const Address& address,
                                                            Acceptor accept);
  // Removes the socket's file, if it has one.
  ~ShmListener();

 private:
  ShmListener(Address address, Descriptor socket, Acceptor accept);

  const Address address_;
  const Descriptor socket_;
  std::atomic<bool> stopped_ = false;
  std::thread thread_;
};

}  // namespace zerod::server
