#include "cli/rescue.h"

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "cli/meter.h"
#include "client/convert.h"
#include "client/job_writer.h"
#include "client/reading.h"
#include "common/checkpoint/names.h"
#include "common/checkpoint/publish.h"
#include "common/checkpoint/save_plan.h"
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

// The shard is pinned for as long as the call lives.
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

// The shards of one job that could be pinned. They may be in different states, since a daemon that
// the job has left behind does not know that.
class PinnedShards {
 public:
  PinnedShards(const Credentials& credentials, v1::PinShardRequest request)
      : credentials_(credentials), request_(std::move(request)) {}

  // Asks these daemons, and all that the newest record names.
  absl::Status Gather(const std::vector<Address>& daemons) {
    absl::Status failure = absl::NotFoundError("no daemon has a record of the job");
    for (const Address& daemon : daemons) {
      const absl::Status status = Add(daemon);
      if (absl::IsFailedPrecondition(status)) failure = status;
    }
    if (shards_.empty()) return failure;
    while (const std::optional<v1::Endpoint> daemon = NextToAsk()) {
      ZEROD_ASSIGN_OR_RETURN(const Address address, Address::Parse(daemon->address()));
      const absl::Status status = Add(address);
      asked_[daemon->daemon_id()] =
          status.ok() ? Refused("another daemon has the address ", daemon->address()) : status;
    }
    for (const PinnedShard& shard : shards_) {
      if (shard.reply.summary().stamp().job_id() == record().parked().stamp().job_id()) continue;
      return Refused("daemons ", shards_[newest_].daemon.ToString(), " and ",
                     shard.daemon.ToString(), " hold different jobs of that name");
    }
    return absl::OkStatus();
  }

  const v1::StoredJob& record() const { return shards_[newest_].reply.record(); }

  // Returns a placement that reads each chunk from its primary, or else from a whole backup.
  absl::StatusOr<v1::Placement> ChooseCopies() const {
    const v1::Placement& all = record().parked().placement();
    v1::Placement chosen;
    *chosen.mutable_owner() = all.owner();
    std::map<uint32_t, uint32_t> places;  // from indexes in `all` to those in `chosen`
    for (const v1::Placement::Range& range : all.ranges()) {
      uint32_t holder = range.daemon();
      absl::StatusOr<Address> address = AddressOf(all.daemons(static_cast<int>(holder)));
      absl::Status why_not_primary = address.status();
      for (int backup = 0; !address.ok() && backup < range.backups_size(); ++backup) {
        holder = range.backups(backup);
        address = AddressOf(all.daemons(static_cast<int>(holder)));
      }
      if (!address.ok()) return why_not_primary;
      const auto [place, is_new] = places.try_emplace(holder, chosen.daemons_size());
      if (is_new) {
        v1::Endpoint& daemon = *chosen.add_daemons() = all.daemons(static_cast<int>(holder));
        daemon.set_address(address->ToString());
      }
      v1::Placement::Range& copy = *chosen.add_ranges();
      copy.set_daemon(place->second);
      copy.set_chunks(range.chunks());
    }
    return chosen;
  }

 private:
  absl::Status Add(const Address& daemon) {
    ZEROD_ASSIGN_OR_RETURN(PinnedShard shard, PinShard(daemon, credentials_, request_));
    if (shards_.empty() || IsBefore(last_change(), shard.reply.summary().last_change())) {
      newest_ = shards_.size();
    } else {
      shard.reply.clear_record();
    }
    shards_.push_back(std::move(shard));
    return absl::OkStatus();
  }

  const v1::Stamp& last_change() const { return shards_[newest_].reply.summary().last_change(); }

  const PinnedShard* ShardOf(const v1::Endpoint& daemon) const {
    const auto found = std::ranges::find_if(shards_, [&](const PinnedShard& shard) {
      return shard.reply.daemon_id() == daemon.daemon_id();
    });
    return found == shards_.end() ? nullptr : &*found;
  }

  std::optional<v1::Endpoint> NextToAsk() const {
    for (const v1::Endpoint& daemon : record().parked().placement().daemons()) {
      if (ShardOf(daemon) == nullptr && !asked_.contains(daemon.daemon_id())) return daemon;
    }
    return std::nullopt;
  }

  // Returns the address at which the daemon answered, if its shard is in the newest state.
  absl::StatusOr<Address> AddressOf(const v1::Endpoint& daemon) const {
    const PinnedShard* const shard = ShardOf(daemon);
    if (shard == nullptr) return Unavailable(asked_.at(daemon.daemon_id()).message());
    const v1::RecordSummary& found = shard->reply.summary();
    if (SameStamp(found.last_change(), last_change())) return shard->daemon;
    return Refused("daemons ", shards_[newest_].daemon.ToString(), " (step ",
                   record().parked().stamp().step(), ") and ", daemon.address(), " (step ",
                   found.stamp().step(), ") hold different states of it");
  }

  const Credentials& credentials_;
  const v1::PinShardRequest request_;
  std::vector<PinnedShard> shards_;
  size_t newest_ = 0;
  std::map<std::string, absl::Status> asked_;  // by id, why a daemon gave no shard
};

v1::Ledger LedgerOf(const v1::StoredJob& record) {
  const v1::StoredJob::Parked& parked = record.parked();
  v1::Ledger ledger;
  *ledger.mutable_progress() = parked.progress();
  *ledger.mutable_lineage() = record.lineage();
  *ledger.mutable_update_counts() = parked.update_counts();
  ledger.set_description(parked.spec().description());
  return ledger;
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
  absl::StatusOr<checkpoint::WrittenPart> written = client::WriteWholeJob(
      directory, job.layout, write,
      [&](const std::string& slot, std::span<const client::ChunkView> parts) {
        header.mutable_fetch()->set_slot(slot);
        return data.Fetch(header, parts);
      },
      [&](uint64_t bytes) { meter.Show(bytes, total_bytes); });
  if (!written.ok()) checkpoint::Discard(directory, destination);
  ZEROD_RETURN_IF_ERROR(written.status());
  *publish.add_parts() = std::move(written->part);
  ZEROD_RETURN_IF_ERROR(
      checkpoint::Publish(directory, job.layout, job.spec, publish, std::move(written->mark), [] {
        return true;
      }).status());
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
  ZEROD_ASSIGN_OR_RETURN(const std::vector<Address> daemons, Address::ParseList(reader.address));
  PinnedShards shards(reader.credentials, request);
  ZEROD_RETURN_IF_ERROR(shards.Gather(daemons));

  const v1::StoredJob::Parked& parked = shards.record().parked();
  ZEROD_RETURN_IF_ERROR(FromProto(parked.damage()));
  if (!TensorSet(parked.unwritten()).Empty()) return Refused("some of its tensors have no values");
  client::JobMap job;
  ZEROD_RETURN_IF_ERROR(job.SetSpec(parked.spec()));
  ZEROD_RETURN_IF_ERROR(ChunkOwners::Create(job.layout, parked.placement()).status());
  ZEROD_ASSIGN_OR_RETURN(job.placement, shards.ChooseCopies());

  v1::Request header;
  *header.mutable_stamp() = parked.stamp();
  header.set_snapshot(request.snapshot());
  ZEROD_ASSIGN_OR_RETURN(
      const std::unique_ptr<client::DataPath> data,
      client::DataPath::Open(job.layout, job.placement,
                             {.transport = reader.transport, .credentials = reader.credentials},
                             header, Deadline(absl::Seconds(reader.timeout_s))));
  return WriteAndPublish(job, *data, header,
                         checkpoint::NewPublishCommand(ask, shards.record().name(),
                                                       LedgerOf(shards.record()), RandomId()),
                         ask.replace());
}

}  // namespace zerod::cli
