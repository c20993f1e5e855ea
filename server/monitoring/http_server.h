// Serves metrics and probes, in plain HTTP.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/address.h"

struct mg_connection;
struct mg_context;

namespace zerod::server {

class HttpServer {
 public:
  struct Page {
    int status = 200;
    std::string text;
  };
  // Of a path. It runs on several threads.
  using Answer = std::function<Page(const std::string&)>;

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Address& address, Answer answer);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  // Waits for the answers under way.
  ~HttpServer();

  // With the port that was chosen for port 0.
  const Address& address() const { return address_; }

 private:
  HttpServer(Address address, Answer answer)
      : address_(std::move(address)), answer_(std::move(answer)) {}
  static int Handle(mg_connection* connection);

  Address address_;
  const Answer answer_;
  mg_context* context_ = nullptr;
};

}  // namespace zerod::server
