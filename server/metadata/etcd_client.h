// The few calls that zerod makes to etcd, under one prefix of its keys. etcd has no official C++
// client, and these calls need nothing beyond the gRPC layer that zerod has already.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/address.h"
#include "common/rpc/connection.h"
#include "common/rpc/stream.h"
#include "etcd/etcd.pb.h"

namespace zerod::server {

struct EtcdOptions {
  std::vector<Address> members;
  std::string prefix = "/zerod";
  Credentials credentials;  // with a CA, it uses TLS
};

// Conditions, and changes that are made together if all of them hold.
class EtcdTransaction {
 public:
  // A `revision` of 0 requires that the key does not exist.
  EtcdTransaction& IfCreatedAt(const std::string& key, int64_t revision);
  EtcdTransaction& IfValue(const std::string& key, etcd::Compare::Result is, std::string value);
  EtcdTransaction& Put(const std::string& key, std::string value, int64_t lease = 0);
  // With an `end`, this deletes every key from `key` up to that one.
  EtcdTransaction& Delete(const std::string& key, const std::string& end = "");

  const etcd::TxnRequest& request() const { return request_; }

 private:
  etcd::TxnRequest request_;
};

// Returns the first key after all that begin with `prefix`, which must end in punctuation.
std::string PrefixEnd(std::string prefix);

// Thread-safe. Each call asks one member; after a failure the next call asks the next. Reads are
// linearizable. No error is ABORTED.
class EtcdClient {
 public:
  EtcdClient(EtcdOptions options, absl::Duration timeout)
      : options_(std::move(options)), timeout_(timeout) {}

  // Returns the full key for a name. All other methods take such full keys.
  std::string Key(const std::string& name) const { return options_.prefix + "/" + name; }
  size_t members() const { return options_.members.size(); }

  struct Reading {
    std::optional<etcd::KeyValue> found;
    int64_t revision = 0;  // of the whole store
  };
  absl::StatusOr<Reading> Get(const std::string& key);
  // Returns what follows the prefix in each key that has it.
  absl::StatusOr<std::vector<std::string>> List(const std::string& prefix);
  // Returns the same names, each with its value unless `keys_only`.
  absl::StatusOr<std::map<std::string, std::string>> GetAll(const std::string& prefix,
                                                            bool keys_only = false);
  // Returns whether the transaction's conditions held.
  absl::StatusOr<bool> Commit(const EtcdTransaction& transaction);

  absl::StatusOr<etcd::LeaseResponse> Grant(absl::Duration ttl);
  // Returns whether the lease was still alive.
  absl::StatusOr<bool> KeepAlive(int64_t lease);
  absl::Status Revoke(int64_t lease);

  // Calls `on_change` once, from another thread, when the key has changed after `revision` or the
  // watch has failed. Destroying the stream ends the watch.
  absl::StatusOr<std::unique_ptr<rpc::Stream>> Watch(const std::string& key, int64_t revision,
                                                     const std::function<void()>& on_change);

 private:
  absl::Status Call(const char* method, const google::protobuf::MessageLite& request,
                    google::protobuf::MessageLite& reply);

  const EtcdOptions options_;
  const absl::Duration timeout_;
  std::atomic<bool> has_answered_ = false;
  absl::Mutex mutex_;
  size_t failures_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<rpc::Connection> connection_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod::server
