#include "server/coordinator/placement/reach.h"

#include <algorithm>

#include "common/messages.h"
#include "common/status.h"

namespace zerod::server {

bool Reaches(const v1::ForcedTransport& forced, const Candidate& candidate) {
  if (forced.has_shm()) {
    // Containers have names of their own, and a host that restarts has another boot id.
    const v1::ForcedTransport::Shm& shm = forced.shm();
    return shm.host() == candidate.endpoint.host() || shm.boot_id() == candidate.boot_id ||
           shm.boot_id().empty() || candidate.boot_id.empty();
  }
  if (!forced.has_nccl() || !candidate.nccl) return true;
  const v1::DeviceInfo& own = forced.nccl();
  const auto is_another = [&](const std::string& gpu) {
    return IsAnotherGpuToNccl(own, gpu, candidate.nccl->host_id);
  };
  return candidate.nccl->version == own.nccl_version() &&
         std::ranges::any_of(candidate.nccl->gpus, is_another);
}

absl::Status WithUnreached(const absl::Status& error, const v1::Endpoint& daemon) {
  return Fail(error.code(), error.message(), "; its trainers' zerod.transport cannot reach daemon ",
              daemon.address());
}

}  // namespace zerod::server
