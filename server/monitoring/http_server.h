// Serves metrics and probes, in plain HTTP. The small libraries for this either give each client a
// thread or bound no connections, so that a few idle ones would fail a liveness probe.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/address.h"
#include "common/os/descriptor.h"

namespace zerod::server {

// One GET for each connection. When there are too many, the oldest makes way.
class HttpServer {
 public:
  struct Page {
    int status = 200;
    std::string text;
  };
  // Of a path. It runs on the server's own thread.
  using Answer = std::function<Page(const std::string&)>;

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(Address address, Answer answer);
  // Waits for an answer under way.
  ~HttpServer();

  // With the port that was chosen for port 0.
  const Address& address() const { return address_; }

 private:
  struct Client {
    Descriptor socket;
    absl::Time deadline;
    std::string request;
    std::string reply;  // what is yet to be sent
  };

  HttpServer(Address address, std::vector<Descriptor> sockets, Answer answer);
  void Run();
  // Returns whether there is more to do.
  bool Serve(Client& client) const;
  std::string ReplyTo(const std::string& request) const;

  const Address address_;
  const std::vector<Descriptor> sockets_;
  const Answer answer_;
  std::atomic<bool> stopped_ = false;
  std::thread thread_;
};

}  // namespace zerod::server
