#include "client/reading.h"

#include "common/messages.h"
#include "common/rpc/locate.h"
#include "common/version.h"

namespace zerod::client {

absl::Status JobMap::SetSpec(const v1::JobSpec& job_spec) {
  spec = job_spec;
  ZEROD_ASSIGN_OR_RETURN(layout, Layout::Create(spec));
  return absl::OkStatus();
}

void JobMap::SetPlacement(const v1::Placement& daemons, const Address& coordinator) {
  placement = daemons;
  for (v1::Endpoint& daemon : *placement.mutable_daemons()) {
    if (daemon.is_coordinator()) daemon.set_address(coordinator.ToString());
  }
}

absl::Status CheckInterrupt(const std::function<bool()>& interrupted) {
  return interrupted && interrupted() ? absl::CancelledError("interrupted") : absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Reading>> Reading::Open(ReaderOptions options, v1::OpenRead open,
                                                       std::shared_ptr<const JobMap> job) {
  open.set_protocol_version(kProtocolVersion);
  open.set_version(Version());
  open.set_job(options.job);
  open.set_timeout_s(options.timeout_s);
  ZEROD_RETURN_IF_ERROR(CheckOpenRead(open));
  std::unique_ptr<Reading> reading(new Reading());
  ZEROD_ASSIGN_OR_RETURN(
      reading->coordinator_,
      job ? Address::Parse(options.address)
          : rpc::LocateCoordinator(
                options.address, kConnectPatience,
                [&] { return CheckInterrupt(options.interrupted); }, options.credentials));
  v1::ReaderMessage message;
  *message.mutable_open() = std::move(open);
  ZEROD_ASSIGN_OR_RETURN(
      reading->stream_,
      ReadStream::OpenWithElected(reading->coordinator_, options.address, options.credentials,
                                  message, absl::Seconds(options.timeout_s),
                                  [&] { return CheckInterrupt(options.interrupted); }));
  reading->options_ = std::move(options);
  reading->job_ = std::move(job);
  return reading;
}

absl::Status Reading::CheckWait() const {
  ZEROD_RETURN_IF_ERROR(CheckInterrupt(options_.interrupted));
  return stream_->Health();
}

absl::StatusOr<v1::ReaderEvent> Reading::Await() {
  // The coordinator times each phase, and names the culprit. This only backs it up.
  const absl::Duration backstop = absl::Seconds(options_.timeout_s) + absl::Minutes(15);
  absl::Duration stalled;
  uint64_t written_bytes = 0;
  Deadline deadline(absl::InfiniteDuration(), [&] {
    const uint64_t now_written = stream_->heartbeat_reply().written_bytes();
    if (std::exchange(written_bytes, now_written) != now_written) stalled = absl::ZeroDuration();
    if ((stalled += Deadline::kSlice) < backstop) return CheckInterrupt(options_.interrupted);
    return Fail(absl::StatusCode::kDeadlineExceeded, "the coordinator gave no answer within ",
                absl::FormatDuration(backstop));
  });
  ZEROD_ASSIGN_OR_RETURN(v1::ReaderEvent event, stream_->Await(deadline));
  if (!event.has_pinned()) return event;
  const v1::Pinned& pinned = event.pinned();
  step_ = pinned.step();
  *header_.mutable_stamp() = pinned.stamp();
  header_.set_snapshot(pinned.snapshot());
  if (job_) return event;
  auto job = std::make_shared<JobMap>();
  ZEROD_RETURN_IF_ERROR(job->SetSpec(pinned.spec()));
  job->SetPlacement(pinned.placement(), coordinator_);
  job_ = std::move(job);
  return event;
}

absl::Status Reading::OpenLanes() {
  if (data_) return absl::OkStatus();
  const Deadline deadline(absl::Seconds(options_.timeout_s), [this] { return CheckWait(); });
  const RouteOptions routes{.transport = options_.transport, .credentials = options_.credentials};
  ZEROD_ASSIGN_OR_RETURN(data_,
                         DataPath::Open(job_->layout, job_->placement, routes, header_, deadline));
  return absl::OkStatus();
}

}  // namespace zerod::client
