#include "zerod/snapshot.h"

#include <unistd.h>

#include "client/convert.h"
#include "client/reading.h"

namespace zerod {

struct Snapshot::Impl {
  const pid_t pid = getpid();
  std::string slot;
  JobSpec spec;
  std::unique_ptr<client::Reading> reading;
};

absl::StatusOr<std::unique_ptr<Snapshot>> Snapshot::Open(const ReaderOptions& options,
                                                         bool masters) {
  auto impl = std::make_unique<Impl>();
  v1::OpenRead open;
  open.set_read_masters(masters);
  ZEROD_ASSIGN_OR_RETURN(impl->reading, client::Reading::Open(options, open));
  ZEROD_ASSIGN_OR_RETURN(const v1::ReaderEvent event, impl->reading->Await());
  if (!event.has_pinned()) return Unavailable("the coordinator answered out of order");
  impl->slot = masters ? "master" : "";
  impl->spec = client::FromProto(impl->reading->job().spec);
  return std::unique_ptr<Snapshot>(new Snapshot(std::move(impl)));
}

Snapshot::Snapshot(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Snapshot::~Snapshot() { client::LeakIfForked(impl_); }

uint64_t Snapshot::step() const { return impl_->reading->step(); }

const JobSpec& Snapshot::spec() const { return impl_->spec; }

absl::Status Snapshot::Fetch(std::span<const View> views) {
  if (getpid() != impl_->pid) return Refused("a forked child cannot use its parent's snapshot");
  const std::vector<ConstView> targets = client::AsConst(views);
  ZEROD_RETURN_IF_ERROR(client::CheckViews(impl_->reading->job().layout, targets, impl_->slot));
  if (client::AnyIsOnDevice(targets)) return Invalid("a snapshot is fetched into main memory");
  return impl_->reading->Fetch(impl_->slot, targets);
}

}  // namespace zerod
