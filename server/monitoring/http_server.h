// Serves metrics and probes, in plain HTTP. The small libraries for this either give each client a
// thread or bound no connections, so that a few idle ones would fail a liveness probe.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/transport/listener.h"

namespace zerod::server {

// It answers one GET on each connection. When there are too many, it closes the oldest.
class HttpServer {
 public:
  struct Page {
    int status = 200;
    std::string text;
  };
  // Returns the page at a path. It runs on the server's own thread.
  using Answer = std::function<Page(const std::string&)>;

  // Destroying the server waits for an answer that is under way.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Address& address, Answer answer);

  // The address has the port that was chosen in place of port 0.
  const Address& address() const { return listener_->address(); }

 private:
  struct Client {
    Descriptor socket;
    absl::Time deadline;
    std::string request;
    std::string reply;  // what is yet to be sent
  };

  explicit HttpServer(Answer answer) : answer_(std::move(answer)) {}
  void Accept(Descriptor socket);
  std::vector<pollfd> Watch() const;
  void ServeAll(std::span<const pollfd> results);
  // Returns whether there is more to do.
  bool Serve(Client& client) const;
  std::string ReplyTo(const std::string& request) const;

  const Answer answer_;
  std::list<Client> clients_;  // the oldest first
  // It comes last, so that its thread ends before the other members go.
  std::unique_ptr<Listener> listener_;
};

}  // namespace zerod::server
