#include "server/coordinator/placement/reach.h"

#include <algorithm>

#include "common/messages.h"
#include "common/status.h"

namespace zerod::server {

bool Reaches(const v1::ForcedTransport& forced, const Candidate& offer) {
  if (forced.has_shm()) {
    // Containers have names of their own, and a host that restarts has another boot id.
    const v1::ForcedTransport::Shm& shm = forced.shm();
    return shm.host() == offer.endpoint.host() || shm.boot_id() == offer.boot_id ||
           shm.boot_id().empty() || offer.boot_id.empty();
  }
  if (!forced.has_nccl() || !offer.nccl) return true;
  const v1::DeviceInfo& own = forced.nccl();
  const auto is_another = [&](const std::string& gpu) {
    return IsAnotherGpuToNccl(own, gpu, offer.nccl->host_id);
  };
  return offer.nccl->version == own.nccl_version() &&
         std::ranges::any_of(offer.nccl->gpus, is_another);
}

absl::Status WithUnreached(const absl::Status& error, const v1::Endpoint& daemon) {
  return Fail(error.code(), error.message(), "; its trainers' zerod.transport cannot reach daemon ",
              daemon.address());
}

}  // namespace zerod::server
