#include "server/monitoring/http_server.h"

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"

namespace zerod::server {
namespace {

constexpr size_t kMaxHttpClients = 64;
constexpr size_t kMaxHttpRequestBytes = size_t{16} << 10;
constexpr absl::Duration kHttpTimeout = absl::Seconds(10);

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Address& address,
                                                              Answer answer) {
  if (address.kind != Address::Kind::kTcp) return Invalid("expected HOST:PORT");
  ZEROD_RETURN_IF_ERROR(CheckListenAddress(address).status());
  std::unique_ptr<HttpServer> self(new HttpServer(std::move(answer)));
  ZEROD_ASSIGN_OR_RETURN(self->listener_, Listener::Bind(address));
  self->listener_->Start({std::bind_front(&HttpServer::Accept, self.get()),
                          std::bind_front(&HttpServer::Watch, self.get()),
                          std::bind_front(&HttpServer::ServeAll, self.get())});
  return self;
}

void HttpServer::Accept(Descriptor socket) {
  if (clients_.size() == kMaxHttpClients) clients_.pop_front();
  clients_.push_back({std::move(socket), absl::Now() + kHttpTimeout});
}

std::vector<pollfd> HttpServer::Watch() const {
  std::vector<pollfd> waits;
  waits.reserve(clients_.size());
  for (const Client& client : clients_) {
    waits.push_back(
        {client.socket.get(), static_cast<int16_t>(client.reply.empty() ? POLLIN : POLLOUT)});
  }
  return waits;
}

void HttpServer::ServeAll(std::span<const pollfd> results) {
  auto client = clients_.begin();
  for (const pollfd& result : results) {
    const bool stays = (result.revents == 0 || Serve(*client)) && absl::Now() < client->deadline;
    client = stays ? std::next(client) : clients_.erase(client);
  }
}

bool HttpServer::Serve(Client& client) const {
  if (client.reply.empty()) {
    char buffer[4096];
    const ssize_t size = recv(client.socket.get(), buffer, sizeof(buffer), 0);
    if (size <= 0) return size < 0 && errno == EAGAIN;
    if (client.request.append(buffer, size).size() > kMaxHttpRequestBytes) return false;
    if (!absl::StrContains(client.request, "\r\n\r\n")) return true;
    client.reply = ReplyTo(client.request);
  }
  const ssize_t sent =
      send(client.socket.get(), client.reply.data(), client.reply.size(), MSG_NOSIGNAL);
  return sent < 0 ? errno == EAGAIN : !client.reply.erase(0, sent).empty();
}

std::string HttpServer::ReplyTo(const std::string& request) const {
  const std::vector<std::string> words = absl::StrSplit(request, absl::MaxSplits(' ', 2));
  const Page page = words.size() == 3 && words[0] == "GET"
                        ? answer_(words[1].substr(0, words[1].find('?')))
                        : Page{405, "only GET\n"};
  return absl::StrCat(
      "HTTP/1.1 ", page.status, page.status == 200 ? " OK" : " Error",
      "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: ",
      page.text.size(), "\r\nConnection: close\r\n\r\n", page.text);
}

}  // namespace zerod::server
