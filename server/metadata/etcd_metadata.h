// Records in etcd. docs/availability.md lists the keys.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "server/metadata/etcd_client.h"
#include "server/metadata/metadata.h"

namespace zerod::server {

// The holder of this key is the coordinator. The revision that created it numbers the election.
inline constexpr char kLeaderKey[] = "leader";
// This key's value rises with every write, so a write that arrives after a later one fails.
inline constexpr char kSequenceKey[] = "sequence";

// Every write is conditional on the leader key being the one that `election` created, and on etcd
// still having the write before.
class EtcdMetadata final : public Metadata {
 public:
  // A piece fits within etcd's default limit of 1.5 MiB on a request.
  static constexpr size_t kPieceBytes = size_t{768} << 10;

  // `etcd` must outlive this object.
  EtcdMetadata(EtcdClient& etcd, int64_t election);

  absl::StatusOr<StoreContents> Read() override;
  absl::Status WriteJob(const v1::StoredJob& job) override;
  absl::Status RemoveJob(const std::string& name) override;
  v1::RecordOrigin origin() const override { return origin_; }

 private:
  std::string Sequence(uint64_t write) const;
  absl::Status Commit(EtcdTransaction transaction);
  std::string PiecesKey(const std::string& id) const { return etcd_.Key("pieces/" + id); }
  // The pieces get an id that begins with `id_prefix`, and sorts after all earlier such ids.
  absl::StatusOr<v1::EtcdJob::Bytes> WritePieces(const std::string& id_prefix,
                                                 const std::string& bytes);
  absl::StatusOr<v1::StoredJob> ReadBytes(const v1::EtcdJob::Bytes& bytes);
  absl::StatusOr<v1::StoredJob> ReadJob(const std::string& name);
  // This also deletes the entries of all but the latest coordinators.
  absl::StatusOr<StoreHistory> ReadHistory();
  // Removes the pieces that no record names, but keeps those of damaged records.
  absl::Status SweepPieces(const std::vector<std::string>& damaged_jobs);

  EtcdClient& etcd_;
  const int64_t election_;
  uint64_t writes_ = 0;  // including those that failed
  v1::RecordOrigin origin_;
  std::map<std::string, v1::EtcdJob> heads_;  // by name; as last read or written
};

}  // namespace zerod::server
