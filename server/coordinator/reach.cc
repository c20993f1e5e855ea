#include "server/coordinator/reach.h"

#include <algorithm>

namespace zerod::server {

Reach::Reach(const v1::Attach& attach) {
  if (attach.has_forces_shm()) shm_host_ = attach.host();
  if (attach.has_forces_nccl()) nccl_ = attach.forces_nccl();
}

bool Reach::Includes(const Offer& offer, const v1::Placement& placement) const {
  if (shm_host_) {
    // In a container, the trainer has another name for the host than its daemons have.
    const std::string& host = offer.endpoint.host();
    return host == *shm_host_ ||
           std::ranges::count(placement.daemons(), host, &v1::Endpoint::host) > 0;
  }
  if (!nccl_) return true;
  const auto is_another = [&](const std::string& gpu) {
    return gpu != nccl_->gpu() || offer.nccl.host_id != nccl_->nccl_host_id();
  };
  return offer.nccl.version == nccl_->nccl_version() &&
         std::ranges::any_of(offer.nccl.gpus, is_another);
}

}  // namespace zerod::server
