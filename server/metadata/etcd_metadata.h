// Records in etcd. docs/availability.md lists the keys.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "server/metadata/etcd_client.h"
#include "server/metadata/metadata.h"

namespace zerod::server {

// Its holder is the coordinator, and the revision that created it is the number of the election.
inline constexpr char kLeaderKey[] = "leader";
// It rises with every write. So a write that timed out, and arrives after a later one, fails.
inline constexpr char kSequenceKey[] = "sequence";

// Every write is conditional on the leader key being the one that `election` created.
class EtcdMetadata final : public Metadata {
 public:
  // Within etcd's default limit of 1.5 MiB on a request.
  static constexpr size_t kPieceBytes = size_t{768} << 10;

  // `etcd` outlives it.
  EtcdMetadata(EtcdClient& etcd, int64_t election) : etcd_(etcd), election_(election) {}

  absl::StatusOr<std::vector<v1::StoredJob>> ReadJobs() override;
  absl::Status WriteJob(const v1::StoredJob& job) override;
  absl::Status RemoveJob(const std::string& name) override;

 private:
  std::string NextSequence();
  absl::Status Commit(EtcdTransaction transaction);
  std::string PiecesKey(const std::string& id) const { return etcd_.Key("pieces/" + id); }
  // Its id begins with `family`, and sorts after all earlier ones that do.
  absl::StatusOr<v1::EtcdJob::Bytes> WritePieces(const std::string& family,
                                                 const std::string& bytes);
  absl::StatusOr<v1::StoredJob> Read(const v1::EtcdJob::Bytes& bytes);
  absl::StatusOr<v1::StoredJob> ReadJob(const std::string& name);
  // Removes those that a coordinator wrote just before it was lost.
  absl::Status SweepPieces();

  EtcdClient& etcd_;
  const int64_t election_;
  uint64_t writes_ = 0;
  std::map<std::string, v1::EtcdJob> heads_;  // by name; as last read or written
};

}  // namespace zerod::server
