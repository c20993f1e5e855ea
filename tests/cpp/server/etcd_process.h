// A real etcd, which lasts as long as a test.
#pragma once

#include <arpa/inet.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "common/os/descriptor.h"
#include "server/metadata/etcd_client.h"
#include "tests/cpp/checks.h"
#include "tests/cpp/scratch_directory.h"

namespace zerod::test {

class EtcdProcess {
 public:
  EtcdProcess() {
    const std::string client = absl::StrCat("127.0.0.1:", ReservePort());
    std::vector<std::string> words{ZEROD_TEST_ETCD,
                                   "--data-dir=" + directory_ / "data",
                                   "--listen-client-urls=http://" + client,
                                   "--advertise-client-urls=http://" + client,
                                   "--listen-peer-urls=http://127.0.0.1:0",
                                   "--heartbeat-interval=10",
                                   "--election-timeout=100",
                                   "--logger=zap",
                                   "--log-outputs=" + directory_ / "log"};
    std::vector<char*> arguments;
    arguments.reserve(words.size() + 1);
    for (std::string& word : words) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    if (posix_spawn(&pid_, arguments[0], nullptr, nullptr, arguments.data(), environ) != 0) {
      throw std::runtime_error("etcd is missing: run scripts/install-deploy-tools");
    }
    options_.members = {Must(Address::Parse(client))};
    server::EtcdClient probe(options_, absl::Seconds(1));
    for (int tries = 0; tries < 1000 && !probe.Get("/").ok(); ++tries) {
      absl::SleepFor(absl::Milliseconds(20));
    }
  }
  EtcdProcess(const EtcdProcess&) = delete;
  EtcdProcess& operator=(const EtcdProcess&) = delete;
  ~EtcdProcess() {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  const server::EtcdOptions& options() const { return options_; }

 private:
  // etcd may listen on it, but the kernel picks it for no other socket.
  int ReservePort() {
    const int on = 1;
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(address);
    auto* const generic = reinterpret_cast<sockaddr*>(&address);
    if (setsockopt(port_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
        bind(port_.get(), generic, size) != 0 || getsockname(port_.get(), generic, &size) != 0) {
      throw std::runtime_error("no port is free");
    }
    return ntohs(address.sin_port);
  }

  const Descriptor port_{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  ScratchDirectory directory_;
  server::EtcdOptions options_;
  pid_t pid_ = 0;
};

}  // namespace zerod::test
