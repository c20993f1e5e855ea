// The part of NCCL that zerod calls, over a unix socket. It is compiled against NCCL's own header,
// so it checks the declarations in common/gpu/nccl_library.cc.
//
// All is done within ncclCommGetAsyncError, which gives ncclInProgress until an operation has
// ended.
#include <nccl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <span>

#include "tests/emulator/cudart.h"

struct ncclComm {
  int gpu;
  int rank;
  int listener = -1;  // until the peer has connected
  int socket = -1;
  ncclResult_t state = ncclInProgress;
  std::span<std::byte> rest;  // of the operation
  bool sends = false;
};

namespace {

struct Id {
  pid_t maker;
  int listener;
  socklen_t address_bytes;
  sockaddr_un address;
};
static_assert(sizeof(Id) <= sizeof(ncclUniqueId));

int NewSocket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

ncclResult_t Progress(ncclComm& comm) {
  if (comm.listener >= 0) {
    comm.socket = accept4(comm.listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (comm.socket < 0) return ncclInProgress;
    close(comm.listener);
    comm.listener = -1;
  }
  while (!comm.rest.empty()) {
    const ssize_t moved = comm.sends
                              ? send(comm.socket, comm.rest.data(), comm.rest.size(), MSG_NOSIGNAL)
                              : recv(comm.socket, comm.rest.data(), comm.rest.size(), 0);
    if (moved <= 0) return moved < 0 && errno == EAGAIN ? ncclInProgress : ncclRemoteError;
    comm.rest = comm.rest.subspan(moved);
  }
  return ncclSuccess;
}

ncclResult_t Start(ncclComm& comm, void* values, size_t count, ncclDataType_t type, int peer,
                   bool sends) {
  if (type != ncclUint8 || peer != 1 - comm.rank) return ncclInvalidArgument;
  if (comm.state != ncclSuccess || comm.gpu != zerod::emulator::CurrentGpu()) {
    return ncclInvalidUsage;
  }
  comm.rest = {static_cast<std::byte*>(values), count};
  comm.sends = sends;
  return comm.state = ncclInProgress;
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "the peer has gone" : "an error of the emulator";
}

const char* ncclGetLastError(ncclComm_t) { return ""; }

// The kernel picks an abstract name.
ncclResult_t ncclGetUniqueId(ncclUniqueId* unique_id) {
  Id id{getpid(), NewSocket(), sizeof(sockaddr_un), {.sun_family = AF_UNIX}};
  auto* const address = reinterpret_cast<sockaddr*>(&id.address);
  if (bind(id.listener, address, sizeof(sa_family_t)) != 0 || listen(id.listener, 1) != 0 ||
      getsockname(id.listener, address, &id.address_bytes) != 0) {
    return ncclSystemError;
  }
  std::memcpy(unique_id, &id, sizeof(id));
  return ncclSuccess;
}

// Rank 0 must be in the process that made the id.
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId unique_id, int rank,
                                    ncclConfig_t* given) {
  const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
  ncclConfig_t config = defaults;
  if (given->size > sizeof(config)) return ncclInvalidArgument;
  std::memcpy(&config, given, given->size);
  if (config.magic != defaults.magic || config.version > defaults.version || config.blocking != 0 ||
      config.cgaClusterSize != defaults.cgaClusterSize || ranks != 2) {
    return ncclInvalidArgument;
  }
  Id id;
  std::memcpy(&id, &unique_id, sizeof(id));
  const int gpu = zerod::emulator::CurrentGpu();
  if (gpu < 0 || (rank == 0 && id.maker != getpid())) return ncclInvalidUsage;
  *comm = new ncclComm{gpu, rank, rank == 0 ? id.listener : -1, rank == 0 ? -1 : NewSocket()};
  if (rank == 1 &&
      connect((*comm)->socket, reinterpret_cast<sockaddr*>(&id.address), id.address_bytes) != 0) {
    (*comm)->state = ncclRemoteError;
  }
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (comm->state == ncclInProgress) comm->state = Progress(*comm);
  *state = comm->state;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  close(comm->listener >= 0 ? comm->listener : comm->socket);
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* values, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t) {
  return Start(*comm, const_cast<void*>(values), count, type, peer, /*sends=*/true);
}

ncclResult_t ncclRecv(void* values, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t) {
  return Start(*comm, values, count, type, peer, /*sends=*/false);
}
