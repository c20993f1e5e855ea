#include "server/monitoring/http_server.h"

#include <civetweb.h>

#include <array>

#include "common/status.h"
#include "server/transport/listen_check.h"

namespace zerod::server {

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Address& address,
                                                              Answer answer) {
  if (address.kind != Address::Kind::kTcp) return Invalid("expected HOST:PORT");
  ZEROD_RETURN_IF_ERROR(CheckListenAddress(address).status());
  std::unique_ptr<HttpServer> server(new HttpServer(address, std::move(answer)));
  // In civetweb's words, "+PORT" is every address of both versions of IP.
  const std::string where =
      address.name == "::" ? absl::StrCat("+", address.port) : address.ToString();
  std::array<const char*, 7> options{"listening_ports",    where.c_str(), "num_threads", "8",
                                     "request_timeout_ms", "2000",        nullptr};
  mg_callbacks callbacks{};
  callbacks.begin_request = Handle;
  server->context_ = mg_start(&callbacks, server.get(), options.data());
  mg_server_port port{};
  if (server->context_ == nullptr || mg_get_server_ports(server->context_, 1, &port) != 1) {
    return Unavailable("cannot listen on ", address.ToString());
  }
  server->address_.port = port.port;
  return server;
}

HttpServer::~HttpServer() {
  if (context_ != nullptr) mg_stop(context_);
}

// It takes every request, so civetweb serves nothing by itself.
int HttpServer::Handle(mg_connection* connection) {
  const mg_request_info& request = *mg_get_request_info(connection);
  const Page page =
      std::string_view(request.request_method) == "GET" && request.local_uri != nullptr
          ? static_cast<HttpServer*>(request.user_data)->answer_(request.local_uri)
          : Page{405, "only GET\n"};
  const std::string reply = absl::StrCat(
      "HTTP/1.1 ", page.status, " ", mg_get_response_code_text(connection, page.status),
      "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: ",
      page.text.size(), "\r\nConnection: close\r\n\r\n", page.text);
  mg_write(connection, reply.data(), reply.size());
  return page.status;
}

}  // namespace zerod::server
