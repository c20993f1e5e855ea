#include "server/metadata/etcd_metadata.h"

#include <set>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "common/status.h"
#include "common/text.h"

namespace zerod::server {
namespace {

constexpr uint32_t kPlainFormat = 1;
constexpr uint32_t kAbridgedFormat = 2;
constexpr char kHistoryPrefix[] = "history/";
constexpr size_t kCoordinatorsInHistory = 256;

// Returns what the ids of all a job's pieces begin with.
std::string IdPrefixOf(const std::string& job) { return absl::BytesToHexString(job) + "."; }

}  // namespace

EtcdMetadata::EtcdMetadata(EtcdClient& etcd, int64_t election) : etcd_(etcd), election_(election) {
  // An etcd that was restored from a snapshot may use an election's number again.
  origin_.set_coordinator(absl::StrCat(absl::Hex(election, absl::kZeroPad16), RandomId()));
}

std::string EtcdMetadata::Sequence(uint64_t write) const {
  return absl::StrCat(absl::Hex(election_, absl::kZeroPad16), absl::Hex(write, absl::kZeroPad16));
}

absl::Status EtcdMetadata::Commit(EtcdTransaction transaction) {
  const std::string key = etcd_.Key(kSequenceKey);
  const std::string sequence = Sequence(++writes_);
  if (origin_.writes() > 0) {
    transaction.IfValue(key, etcd::Compare::GREATER, Sequence(origin_.writes() - 1));
  }
  transaction.IfCreatedAt(etcd_.Key(kLeaderKey), election_)
      .IfValue(key, etcd::Compare::LESS, sequence)
      .Put(key, sequence)
      .Put(etcd_.Key(kHistoryPrefix + origin_.coordinator()), absl::StrCat(writes_));
  ZEROD_ASSIGN_OR_RETURN(const bool is_leader, etcd_.Commit(transaction));
  if (!is_leader) return absl::AbortedError("it is no longer the coordinator");
  origin_.set_writes(writes_);
  return absl::OkStatus();
}

absl::StatusOr<v1::EtcdJob::Bytes> EtcdMetadata::WritePieces(const std::string& id_prefix,
                                                             const std::string& bytes) {
  v1::EtcdJob::Bytes written;
  written.set_id(id_prefix + Sequence(++writes_));
  for (size_t start = 0; start < bytes.size(); start += kPieceBytes) {
    const std::string key = PiecesKey(absl::StrCat(written.id(), "/", written.pieces()));
    ZEROD_RETURN_IF_ERROR(Commit(EtcdTransaction().Put(key, bytes.substr(start, kPieceBytes))));
    written.set_pieces(written.pieces() + 1);
  }
  return written;
}

absl::Status EtcdMetadata::WriteJob(const v1::StoredJob& job) {
  const std::string id_prefix = IdPrefixOf(job.name());
  const std::string bytes = job.SerializeAsString();
  v1::EtcdJob head;
  head.set_format(job.parked().is_abridged() ? kAbridgedFormat : kPlainFormat);
  if (IsDelta(job)) {
    const auto last = heads_.find(job.name());
    if (last == heads_.end()) return Invalid("a delta has no record to apply to");
    *head.mutable_base() = last->second.base();
    head.mutable_delta()->set_whole(bytes);
    if (bytes.size() > kPieceBytes) {
      ZEROD_ASSIGN_OR_RETURN(*head.mutable_delta(), WritePieces(id_prefix + "news.", bytes));
    }
  } else {
    // A full record gets keys of its own, so that a step's delta need not rewrite it.
    ZEROD_ASSIGN_OR_RETURN(*head.mutable_base(), WritePieces(id_prefix + "base.", bytes));
  }
  EtcdTransaction transaction;
  transaction.Put(etcd_.Key("jobs/" + job.name()), head.SerializeAsString());
  for (const auto& [kind, kept] : {std::pair{"base.", &head.base()}, {"news.", &head.delta()}}) {
    const std::string first = PiecesKey(id_prefix + kind);
    transaction.Delete(first, kept->id().empty() ? PrefixEnd(first) : PiecesKey(kept->id()));
  }
  ZEROD_RETURN_IF_ERROR(Commit(std::move(transaction)));
  heads_[job.name()] = std::move(head);
  return absl::OkStatus();
}

absl::Status EtcdMetadata::RemoveJob(const std::string& name) {
  heads_.erase(name);
  const std::string pieces = PiecesKey(IdPrefixOf(name));
  return Commit(
      EtcdTransaction().Delete(etcd_.Key("jobs/" + name)).Delete(pieces, PrefixEnd(pieces)));
}

absl::StatusOr<v1::StoredJob> EtcdMetadata::ReadBytes(const v1::EtcdJob::Bytes& bytes) {
  std::string whole = bytes.whole();
  for (uint32_t index = 0; index < bytes.pieces(); ++index) {
    const std::string key = PiecesKey(absl::StrCat(bytes.id(), "/", index));
    ZEROD_ASSIGN_OR_RETURN(const EtcdClient::Reading piece, etcd_.Get(key));
    if (!piece.found) return absl::DataLossError(key + " is missing");
    whole += piece.found->value();
  }
  v1::StoredJob job;
  if (!job.ParseFromString(whole)) return absl::DataLossError("it is damaged");
  return job;
}

absl::StatusOr<v1::StoredJob> EtcdMetadata::ReadJob(const std::string& name) {
  ZEROD_ASSIGN_OR_RETURN(const EtcdClient::Reading reading, etcd_.Get(etcd_.Key("jobs/" + name)));
  v1::EtcdJob& head = heads_[name];
  if (!reading.found || !head.ParseFromString(reading.found->value()) || head.format() == 0) {
    return absl::DataLossError("it is damaged");
  }
  if (head.format() > kAbridgedFormat) {
    return Refused("it has format ", head.format(), ", and this release knows up to ",
                   kAbridgedFormat, "; upgrade this daemon");
  }
  ZEROD_ASSIGN_OR_RETURN(v1::StoredJob job, ReadBytes(head.base()));
  if (head.has_delta()) {
    ZEROD_ASSIGN_OR_RETURN(v1::StoredJob delta, ReadBytes(head.delta()));
    Supersede(job, std::move(delta));
  }
  if (job.name() != name || IsDelta(job)) return absl::DataLossError("it is damaged");
  return job;
}

absl::Status EtcdMetadata::SweepPieces(const std::vector<std::string>& damaged_jobs) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> keys, etcd_.List(PiecesKey("")));
  std::set<std::string> stray;
  for (const std::string& key : keys) stray.insert(key.substr(0, key.find('/')));
  for (const auto& [name, head] : heads_) {
    stray.erase(head.base().id());
    stray.erase(head.delta().id());
  }
  for (const std::string& name : damaged_jobs) {
    const std::string id_prefix = IdPrefixOf(name);
    stray.erase(stray.lower_bound(id_prefix), stray.lower_bound(PrefixEnd(id_prefix)));
  }
  for (const std::string& id : stray) {
    const std::string pieces = PiecesKey(id + "/");
    ZEROD_RETURN_IF_ERROR(Commit(EtcdTransaction().Delete(pieces, PrefixEnd(pieces))));
  }
  return absl::OkStatus();
}

absl::StatusOr<StoreHistory> EtcdMetadata::ReadHistory() {
  const std::string prefix = etcd_.Key(kHistoryPrefix);
  ZEROD_ASSIGN_OR_RETURN(const auto entries, etcd_.GetAll(prefix));
  StoreHistory history{.present = origin_.coordinator()};
  for (const auto& [coordinator, text] : entries) {
    if (uint64_t writes = 0; absl::SimpleAtoi(text, &writes)) history.writes[coordinator] = writes;
  }
  if (entries.size() > kCoordinatorsInHistory) {
    const std::string& oldest_kept = std::prev(entries.end(), kCoordinatorsInHistory)->first;
    ZEROD_RETURN_IF_ERROR(Commit(EtcdTransaction().Delete(prefix, prefix + oldest_kept)));
  }
  return history;
}

absl::StatusOr<StoreContents> EtcdMetadata::Read() {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> names, etcd_.List(etcd_.Key("jobs/")));
  StoreContents contents;
  std::vector<std::string> damaged_jobs;
  for (const std::string& name : names) {
    absl::StatusOr<v1::StoredJob> job = ReadJob(name);
    const absl::Status status = Annotate(job.status(), "the record " + etcd_.Key("jobs/" + name));
    if (absl::IsDataLoss(status)) {
      damaged_jobs.push_back(name);
      contents.damaged.push_back({[name](const std::string& other) { return other == name; },
                                  std::string(status.message())});
      continue;
    }
    ZEROD_RETURN_IF_ERROR(status);
    contents.jobs.push_back(*std::move(job));
  }
  ZEROD_ASSIGN_OR_RETURN(contents.history, ReadHistory());
  ZEROD_RETURN_IF_ERROR(SweepPieces(damaged_jobs));
  return contents;
}

}  // namespace zerod::server
