#include "server/monitoring/http_server.h"

#include <poll.h>
#include <sys/socket.h>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "server/transport/listen_check.h"
#include "server/transport/sockets.h"

namespace zerod::server {
namespace {

constexpr size_t kMaxHttpClients = 64;
constexpr size_t kMaxHttpRequestBytes = size_t{16} << 10;
constexpr absl::Duration kHttpTimeout = absl::Seconds(10);

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(Address address, Answer answer) {
  if (address.kind != Address::Kind::kTcp) return Invalid("expected HOST:PORT");
  ZEROD_RETURN_IF_ERROR(CheckListenAddress(address).status());
  ZEROD_ASSIGN_OR_RETURN(std::vector<Descriptor> sockets, ListenTcp(address));
  return std::unique_ptr<HttpServer>(
      new HttpServer(std::move(address), std::move(sockets), std::move(answer)));
}

HttpServer::HttpServer(Address address, std::vector<Descriptor> sockets, Answer answer)
    : address_(std::move(address)),
      sockets_(std::move(sockets)),
      answer_(std::move(answer)),
      thread_([this] { Run(); }) {}

HttpServer::~HttpServer() {
  stopped_ = true;
  for (const Descriptor& socket : sockets_) shutdown(socket.get(), SHUT_RDWR);
  thread_.join();
}

void HttpServer::Run() {
  std::list<Client> clients;  // the oldest first
  std::vector<pollfd> waits;
  while (!stopped_) {
    waits.clear();
    for (const Client& client : clients) {
      waits.push_back(
          {client.socket.get(), static_cast<int16_t>(client.reply.empty() ? POLLIN : POLLOUT)});
    }
    for (const Descriptor& socket : sockets_) waits.push_back({socket.get(), POLLIN});
    if (poll(waits.data(), waits.size(), clients.empty() ? -1 : 1000) < 0 || stopped_) continue;
    auto wait = waits.begin();
    for (auto client = clients.begin(); client != clients.end(); ++wait) {
      const bool stays = (wait->revents == 0 || Serve(*client)) && absl::Now() < client->deadline;
      client = stays ? std::next(client) : clients.erase(client);
    }
    for (; wait != waits.end(); ++wait) {
      if (wait->revents == 0) continue;
      if (clients.size() == kMaxHttpClients) clients.pop_front();
      Descriptor peer(AcceptPeer(wait->fd));
      if (peer.valid()) clients.push_back({std::move(peer), absl::Now() + kHttpTimeout});
    }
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
