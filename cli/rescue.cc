#include "cli/rescue.h"

#include <vector>

#include "cli/meter.h"
#include "client/convert.h"
#include "client/job_writer.h"
#include "client/reading.h"
#include "common/checkpoint/lineage.h"
#include "common/checkpoint/names.h"
#include "common/checkpoint/publish.h"
#include "common/checkpoint/sizes.h"
#include "common/hash.h"
#include "common/messages.h"
#include "common/rpc/mailbox.h"
#include "common/rpc/methods.h"
#include "common/status.h"
#include "common/tensor_set.h"
#include "zerod/v1/state.pb.h"

namespace zerod::cli {
namespace {

constexpr absl::Duration kPinTimeout = absl::Seconds(5);

// It is pinned for as long as the call lives.
struct PinnedShard {
  std::unique_ptr<rpc::Mailbox> call;
  Address daemon;
  v1::PinShardReply reply;
};

absl::StatusOr<PinnedShard> PinShard(const Address& daemon, const Credentials& credentials,
                                     const v1::PinShardRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(auto stream, rpc::Dial(daemon, rpc::kPinShard, credentials));
  PinnedShard shard{std::make_unique<rpc::Mailbox>(std::move(stream), 1), daemon};
  shard.call->stream().Send(rpc::Message(request));
  Deadline deadline(kPinTimeout);
  const absl::StatusOr<rpc::Message> answer = shard.call->Receive(deadline);
  ZEROD_RETURN_IF_ERROR(Annotate(answer.status(), "daemon " + daemon.ToString()));
  ZEROD_RETURN_IF_ERROR(answer->Parse(shard.reply));
  return shard;
}

absl::StatusOr<PinnedShard> PinAnyShard(const ReaderOptions& reader,
                                        const v1::PinShardRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<Address> daemons, Address::ParseList(reader.address));
  absl::Status failure = absl::NotFoundError("no daemon has a record of the job");
  for (const Address& daemon : daemons) {
    absl::StatusOr<PinnedShard> shard = PinShard(daemon, reader.credentials, request);
    if (shard.ok()) return shard;
    if (absl::IsFailedPrecondition(shard.status())) failure = shard.status();
  }
  return failure;
}

// Pins the job's other shards, in the same state as the first.
absl::StatusOr<std::vector<PinnedShard>> PinOtherShards(const PinnedShard& first,
                                                        const v1::Placement& placement,
                                                        const Credentials& credentials,
                                                        const v1::PinShardRequest& request) {
  const v1::RecordSummary& wanted = first.reply.summary();
  std::vector<PinnedShard> shards;
  for (const v1::Endpoint& daemon : placement.daemons()) {
    if (daemon.daemon_id() == first.reply.daemon_id()) continue;
    ZEROD_ASSIGN_OR_RETURN(const Address address, Address::Parse(daemon.address()));
    ZEROD_ASSIGN_OR_RETURN(PinnedShard shard, PinShard(address, credentials, request));
    const v1::RecordSummary& found = shard.reply.summary();
    if (shard.reply.daemon_id() != daemon.daemon_id() ||
        found.stamp().job_id() != wanted.stamp().job_id() ||
        !SameStamp(found.last_change(), wanted.last_change())) {
      return Refused("daemons ", first.daemon.ToString(), " (step ", wanted.stamp().step(),
                     ") and ", daemon.address(), " (step ", found.stamp().step(),
                     ") hold different states of it");
    }
    shard.reply.clear_record();
    shards.push_back(std::move(shard));
  }
  return shards;
}

v1::Publish PublicationOf(const v1::StoredJob& record, const v1::Save& ask) {
  const v1::StoredJob::Parked& parked = record.parked();
  v1::Publish publish;
  v1::Destination& destination = *publish.mutable_destination();
  destination.set_directory(ask.directory());
  destination.set_tag(ask.tag().empty() ? checkpoint::DefaultTag(parked.progress().step())
                                        : ask.tag());
  destination.set_id(checkpoint::NewSaveId(record.lineage(), RandomId()));
  publish.set_job(record.name());
  publish.set_without_frozen(ask.without_frozen());
  publish.set_latest(ask.latest());
  v1::Ledger& ledger = *publish.mutable_ledger();
  *ledger.mutable_progress() = parked.progress();
  *ledger.mutable_lineage() = record.lineage();
  *ledger.mutable_update_counts() = parked.update_counts();
  ledger.set_description(parked.spec().description());
  return publish;
}

absl::StatusOr<std::string> WriteAndPublish(const client::JobMap& job, client::DataPath& data,
                                            v1::Request header, v1::Publish publish, bool replace) {
  const v1::Destination& destination = publish.destination();
  ZEROD_RETURN_IF_ERROR(checkpoint::CheckDestination(destination));
  ZEROD_ASSIGN_OR_RETURN(
      const io::Directory directory,
      io::Directory::Open(destination.directory(), io::Directory::IfMissing::kCreate));
  v1::WritePart write;
  *write.mutable_destination() = destination;
  write.set_replace(replace);
  write.set_without_frozen(publish.without_frozen());
  const uint64_t total_bytes = checkpoint::CheckpointBytes(job.layout, publish.without_frozen());
  Meter meter("saving");
  absl::StatusOr<v1::Part> part = client::WriteWholeJob(
      directory, job.layout, write,
      [&](const std::string& slot, std::span<const client::Part> parts) {
        header.mutable_fetch()->set_slot(slot);
        return data.Fetch(header, parts);
      },
      [&](uint64_t bytes) { meter.Show(bytes, total_bytes); });
  if (!part.ok()) checkpoint::Discard(directory, destination);
  ZEROD_ASSIGN_OR_RETURN(*publish.add_parts(), std::move(part));
  ZEROD_RETURN_IF_ERROR(
      checkpoint::Publish(directory, job.layout, job.spec, publish, [] { return true; }).status());
  return destination.directory() + "/" + destination.tag();
}

}  // namespace

absl::StatusOr<std::string> SaveFromDaemons(const ReaderOptions& reader,
                                            const SaveOptions& options) {
  ZEROD_ASSIGN_OR_RETURN(const v1::Save ask, client::ToProto(options));
  v1::PinShardRequest request;
  request.set_job(reader.job);
  const std::string id = RandomId();
  request.set_snapshot(kFirstRescueSnapshot | Hash(id.data(), id.size()));
  request.set_without_frozen(ask.without_frozen());
  ZEROD_ASSIGN_OR_RETURN(const PinnedShard first, PinAnyShard(reader, request));

  const v1::StoredJob::Parked& parked = first.reply.record().parked();
  ZEROD_RETURN_IF_ERROR(FromProto(parked.damage()));
  if (!TensorSet(parked.unwritten()).Empty()) return Refused("some of its tensors have no values");
  client::JobMap job{.placement = parked.placement()};
  ZEROD_RETURN_IF_ERROR(job.SetSpec(parked.spec()));
  for (v1::Endpoint& daemon : *job.placement.mutable_daemons()) {
    if (daemon.daemon_id() == first.reply.daemon_id()) daemon.set_address(first.daemon.ToString());
  }
  ZEROD_ASSIGN_OR_RETURN(const std::vector<PinnedShard> others,
                         PinOtherShards(first, job.placement, reader.credentials, request));

  v1::Request header;
  *header.mutable_stamp() = parked.stamp();
  header.set_snapshot(request.snapshot());
  ZEROD_ASSIGN_OR_RETURN(
      const std::unique_ptr<client::DataPath> data,
      client::DataPath::Open(job.layout, job.placement,
                             {.transport = reader.transport, .credentials = reader.credentials},
                             header, Deadline(absl::Seconds(reader.timeout_s))));
  return WriteAndPublish(job, *data, header, PublicationOf(first.reply.record(), ask),
                         ask.replace());
}

}  // namespace zerod::cli
