// Conversions and checks of protocol messages that both ends need.
#pragma once

#include "absl/status/status.h"
#include "common/layout.h"
#include "zerod/box.h"
#include "zerod/v1/coordinator.pb.h"
#include "zerod/v1/reader.pb.h"

namespace zerod {

v1::Error ToProto(const absl::Status& status);
absl::Status FromProto(const v1::Error& error);

v1::Box ToProto(const Box& box);
Box FromProto(const v1::Box& box);

bool SameStamp(const v1::Stamp& a, const v1::Stamp& b);
// Returns whether `a` is earlier than `b`. Both must be stamps of the same job.
bool IsBefore(const v1::Stamp& a, const v1::Stamp& b);

// Checks every field but the spec.
absl::Status CheckAttach(const v1::Attach& attach);

// Checks the summed weight of a member's micro-batches, which is 0 if it had none.
absl::Status CheckSealedWeight(double weight);

absl::Status CheckShare(const v1::Share& share);

absl::Status CheckClientState(const std::string& state);
// Bounds free text from a client that the coordinator keeps, and repeats in every status.
absl::Status CheckRemark(const char* what, const std::string& text);
absl::Status CheckCommit(const Layout& layout, const v1::Commit& commit);
inline float FactorOf(const v1::GradientUse& use, uint32_t tensor) {
  return tensor < static_cast<uint32_t>(use.factors_size()) ? use.factors(static_cast<int>(tensor))
                                                            : 1;
}
absl::Status CheckRevision(const Layout& layout, const v1::Revision& revision);
// Returns the amended layout.
absl::StatusOr<Layout> CheckAmend(const v1::JobSpec& present, const v1::Amend& amend);
absl::Status CheckLoaded(const Layout& layout, const v1::Loaded& loaded);

absl::Status CheckStates(const std::string& client_state, const std::string& user_state);
absl::Status CheckBuffers(const Layout& layout,
                          const google::protobuf::Map<uint32_t, std::string>& buffers);
absl::Status CheckDescription(const std::string& description);
absl::Status CheckOpenRead(const v1::OpenRead& open);

// Returns whether NCCL sees a daemon's GPU, with its NCCL_HOSTID, as distinct from the trainer's.
bool IsAnotherGpuToNccl(const v1::DeviceInfo& trainer, const std::string& gpu,
                        const std::string& host_id);

}  // namespace zerod
