// Unix sockets. No call blocks, other than Poll.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/address.h"
#include "common/os/descriptor.h"

namespace zerod {

// `type` is SOCK_STREAM or SOCK_SEQPACKET.
absl::StatusOr<Descriptor> ConnectUnix(const Address& address, int type);

// It replaces a socket file that nobody listens on.
absl::StatusOr<Descriptor> ListenUnix(const Address& address, int type);

// Whether `fd` became readable, or was closed, in time. A signal ends the wait early.
bool Poll(const Descriptor& fd, absl::Duration timeout);

// Fails if the peer has left so much unread that the packet does not fit.
absl::Status SendPacket(const Descriptor& socket, std::string_view packet,
                        const Descriptor* attached = nullptr);

// Returns the packet's size. Descriptors that come with it are closed unless `attached` is given.
absl::StatusOr<size_t> ReceivePacket(const Descriptor& socket, std::span<char> packet,
                                     Descriptor* attached = nullptr);

}  // namespace zerod
