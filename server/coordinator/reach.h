// Which daemons can serve a trainer that has forced its transport, and so has no fall-back.
#pragma once

#include <optional>
#include <string>

#include "server/coordinator/job_setup.h"
#include "zerod/v1/coordinator.pb.h"

namespace zerod::server {

class Reach {
 public:
  // Includes every daemon.
  Reach() = default;
  explicit Reach(const v1::Attach& attach);

  // The trainer is taken to reach the daemons that `placement` has already.
  bool Includes(const Offer& offer, const v1::Placement& placement) const;

 private:
  std::optional<std::string> shm_host_;
  std::optional<v1::DeviceOffer> nccl_;
};

}  // namespace zerod::server
