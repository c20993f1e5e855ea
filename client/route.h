// How one lane reaches its daemon: the choice of transport, and its fall-backs.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "client/device_buffers.h"
#include "common/deadline.h"
#include "common/lane/lane.h"
#include "zerod/device.h"
#include "zerod/job.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::client {

struct RouteOptions {
  Transport transport = Transport::kAuto;
  std::shared_ptr<Device> device = nullptr;
  bool cuda_ipc = true;
  // Why the job is lost, if it is. Unlike a Deadline's check, it never asks to pause.
  std::function<absl::Status()> health = nullptr;
  uint32_t trainers = 0;  // as in Open
  Credentials credentials = {};
  // The job has an owner, so a daemon on a shm socket must prove that it knows the token.
  bool expects_proof = false;
};

// An error of the trainer's own device, in a form that ends the membership.
absl::Status DeviceFailed(const absl::Status& status);
// The same status, marked as that of a device that did not finish its work in time.
absl::Status AsHang(absl::Status status);
bool IsHang(const absl::Status& status);

class Route {
 public:
  // `open` is the Open request.
  static absl::StatusOr<Route> Open(const v1::Endpoint& endpoint, const RouteOptions& options,
                                    v1::Request open, const Deadline& deadline);

  // Returns "daemon ADDRESS".
  const std::string& name() const { return name_; }
  // It is never kAuto.
  Transport transport() const;
  bool uses_ipc() const { return is_shm_ && device_buffers_; }
  // Why it does without shm, CUDA IPC, NCCL or pinned memory, which might have served; or empty.
  const std::string& fallback() const { return fallback_; }

  Lane& lane() const { return *lane_; }
  Device* device() const { return options_.device.get(); }
  // May be null.
  DeviceBuffers* device_buffers() const { return device_buffers_.get(); }

  // Returns the size of the reply's payload, which is then in `buffer`.
  absl::StatusOr<size_t> AwaitReply(v1::Reply& reply, std::span<std::byte> buffer,
                                    Deadline deadline);
  // Turns an error of the lane into one that names the daemon.
  absl::Status Lost(const absl::Status& status) const;

  // Both do nothing unless it is over NCCL. Then no request may be unanswered.
  // Call before each use of the device buffer, which an `auto` transport loses if NCCL cannot
  // connect.
  absl::Status Connect(bool to_daemon);
  absl::Status DeviceCopy(size_t bytes, bool to_daemon);

 private:
  Route(std::string name, RouteOptions options)
      : name_(std::move(name)), options_(std::move(options)) {}

  absl::Status Establish(const v1::Endpoint& endpoint, v1::Request open, const Deadline& deadline);
  absl::Status Dial(const v1::Endpoint& endpoint);
  absl::StatusOr<v1::Opened> Handshake(v1::Request open, const Deadline& deadline);
  // An error means that the daemon is lost, or that the trainer's device has failed.
  absl::StatusOr<gpu::NcclLink::Outcome> CopyOverNccl(size_t bytes, bool to_daemon);
  // Notes why there are no device buffers. Returns OK if the route can do without them.
  absl::Status FallBack(const absl::Status& why);

  std::string name_;
  RouteOptions options_;
  bool is_shm_ = false;
  std::string fallback_;
  // The last two refer to the lane's memory and the daemon's, so they go before the lane.
  std::unique_ptr<Lane> lane_;
  std::shared_ptr<void> pinned_;
  std::unique_ptr<DeviceBuffers> device_buffers_;
};

}  // namespace zerod::client
