#include "server/metadata/etcd_metadata.h"

#include <set>

#include "absl/strings/escaping.h"
#include "common/status.h"

namespace zerod::server {
namespace {

constexpr uint32_t kEtcdFormat = 1;

// What the ids of all a job's pieces begin with.
std::string FamilyOf(const std::string& job) { return absl::BytesToHexString(job) + "."; }

}  // namespace

std::string EtcdMetadata::NextSequence() {
  return absl::StrCat(absl::Hex(election_, absl::kZeroPad16),
                      absl::Hex(++writes_, absl::kZeroPad16));
}

absl::Status EtcdMetadata::Commit(EtcdTransaction transaction) {
  const std::string sequence = NextSequence();
  transaction.IfCreatedAt(etcd_.Key(kLeaderKey), election_)
      .IfLess(etcd_.Key(kSequenceKey), sequence)
      .Put(etcd_.Key(kSequenceKey), sequence);
  ZEROD_ASSIGN_OR_RETURN(const bool is_leader, etcd_.Commit(transaction));
  return is_leader ? absl::OkStatus() : absl::AbortedError("it is no longer the coordinator");
}

absl::StatusOr<v1::EtcdJob::Bytes> EtcdMetadata::WritePieces(const std::string& family,
                                                             const std::string& bytes) {
  v1::EtcdJob::Bytes written;
  written.set_id(family + NextSequence());
  for (size_t start = 0; start < bytes.size(); start += kPieceBytes) {
    const std::string key = PiecesKey(absl::StrCat(written.id(), "/", written.pieces()));
    ZEROD_RETURN_IF_ERROR(Commit(EtcdTransaction().Put(key, bytes.substr(start, kPieceBytes))));
    written.set_pieces(written.pieces() + 1);
  }
  return written;
}

absl::Status EtcdMetadata::WriteJob(const v1::StoredJob& job) {
  const std::string family = FamilyOf(job.name());
  const std::string bytes = job.SerializeAsString();
  v1::EtcdJob head;
  head.set_format(kEtcdFormat);
  if (IsNews(job)) {
    const auto last = heads_.find(job.name());
    if (last == heads_.end()) return Invalid("there is news of a job that has no record");
    *head.mutable_base() = last->second.base();
    head.mutable_news()->set_whole(bytes);
    if (bytes.size() > kPieceBytes) {
      ZEROD_ASSIGN_OR_RETURN(*head.mutable_news(), WritePieces(family + "news.", bytes));
    }
  } else {
    // In keys of its own, so that a step's news does not carry it along.
    ZEROD_ASSIGN_OR_RETURN(*head.mutable_base(), WritePieces(family + "base.", bytes));
  }
  EtcdTransaction transaction;
  transaction.Put(etcd_.Key("jobs/" + job.name()), head.SerializeAsString());
  for (const auto& [kind, kept] : {std::pair{"base.", &head.base()}, {"news.", &head.news()}}) {
    const std::string first = PiecesKey(family + kind);
    transaction.Delete(first, kept->id().empty() ? PrefixEnd(first) : PiecesKey(kept->id()));
  }
  ZEROD_RETURN_IF_ERROR(Commit(std::move(transaction)));
  heads_[job.name()] = std::move(head);
  return absl::OkStatus();
}

absl::Status EtcdMetadata::RemoveJob(const std::string& name) {
  heads_.erase(name);
  const std::string pieces = PiecesKey(FamilyOf(name));
  return Commit(
      EtcdTransaction().Delete(etcd_.Key("jobs/" + name)).Delete(pieces, PrefixEnd(pieces)));
}

absl::StatusOr<v1::StoredJob> EtcdMetadata::Read(const v1::EtcdJob::Bytes& bytes) {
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
  if (head.format() > kEtcdFormat) {
    return Refused("it has format ", head.format(), ", and this release knows up to ", kEtcdFormat,
                   "; upgrade this daemon");
  }
  ZEROD_ASSIGN_OR_RETURN(v1::StoredJob job, Read(head.base()));
  if (head.has_news()) {
    ZEROD_ASSIGN_OR_RETURN(v1::StoredJob news, Read(head.news()));
    Supersede(job, std::move(news));
  }
  if (job.name() != name || IsNews(job)) return absl::DataLossError("it is damaged");
  return job;
}

absl::Status EtcdMetadata::SweepPieces() {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> keys, etcd_.List(PiecesKey("")));
  std::set<std::string> stray;
  for (const std::string& key : keys) stray.insert(key.substr(0, key.find('/')));
  for (const auto& [name, head] : heads_) {
    stray.erase(head.base().id());
    stray.erase(head.news().id());
  }
  for (const std::string& id : stray) {
    const std::string pieces = PiecesKey(id + "/");
    ZEROD_RETURN_IF_ERROR(Commit(EtcdTransaction().Delete(pieces, PrefixEnd(pieces))));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<v1::StoredJob>> EtcdMetadata::ReadJobs() {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> names, etcd_.List(etcd_.Key("jobs/")));
  std::vector<v1::StoredJob> jobs;
  for (const std::string& name : names) {
    absl::StatusOr<v1::StoredJob> job = ReadJob(name);
    ZEROD_RETURN_IF_ERROR(Annotate(job.status(), "the record " + etcd_.Key("jobs/" + name)));
    jobs.push_back(*std::move(job));
  }
  ZEROD_RETURN_IF_ERROR(SweepPieces());
  return jobs;
}

}  // namespace zerod::server
