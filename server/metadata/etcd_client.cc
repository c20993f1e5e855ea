#include "server/metadata/etcd_client.h"

#include <atomic>

#include "absl/strings/match.h"
#include "common/rpc/unary.h"
#include "common/status.h"
#include "common/text.h"

namespace zerod::server {
namespace {

std::string EtcdCause(const absl::Status& status, bool uses_tls, bool has_answered) {
  if (absl::IsDeadlineExceeded(status)) return "it does not answer";
  if (absl::IsUnimplemented(status)) return "it is not etcd, or older than version 3";
  std::string cause = Printable(rpc::Cause(status));
  if (absl::StrContains(cause, "space exceeded")) {
    return cause +
           "; compact and defragment it, run `etcdctl alarm disarm`, and give it "
           "--auto-compaction-retention";
  }
  const bool hangs_up = absl::StrContains(cause, "closed") || absl::StrContains(cause, "reset");
  if (!hangs_up || has_answered) return cause;
  return cause + (uses_tls ? "; it may want a certificate, from --etcd-cert"
                           : "; if it uses TLS, give --etcd-ca");
}

}  // namespace

EtcdTransaction& EtcdTransaction::IfCreatedAt(const std::string& key, int64_t revision) {
  etcd::Compare& compare = *request_.add_compare();
  compare.set_target(etcd::Compare::CREATE);
  compare.set_key(key);
  compare.set_create_revision(revision);
  return *this;
}

EtcdTransaction& EtcdTransaction::IfValue(const std::string& key, etcd::Compare::Result is,
                                          std::string value) {
  etcd::Compare& compare = *request_.add_compare();
  compare.set_result(is);
  compare.set_target(etcd::Compare::VALUE);
  compare.set_key(key);
  compare.set_value(std::move(value));
  return *this;
}

EtcdTransaction& EtcdTransaction::Put(const std::string& key, std::string value, int64_t lease) {
  etcd::PutRequest& put = *request_.add_success()->mutable_put();
  put.set_key(key);
  put.set_value(std::move(value));
  put.set_lease(lease);
  return *this;
}

EtcdTransaction& EtcdTransaction::Delete(const std::string& key, const std::string& end) {
  etcd::DeleteRangeRequest& range = *request_.add_success()->mutable_delete_range();
  range.set_key(key);
  range.set_range_end(end);
  return *this;
}

std::string PrefixEnd(std::string prefix) {
  ++prefix.back();
  return prefix;
}

absl::Status EtcdClient::Call(const char* method, const google::protobuf::MessageLite& request,
                              google::protobuf::MessageLite& reply) {
  absl::ReleasableMutexLock lock(&mutex_);
  const size_t failures = failures_;
  const Address& member = options_.members[failures % members()];
  if (!connection_) {
    // With this header, a member that is cut off from the others fails at once.
    ZEROD_ASSIGN_OR_RETURN(
        connection_, rpc::Connection::Open(member, options_.credentials, {{"hasleader", "true"}}));
  }
  const rpc::Connection connection = *connection_;
  lock.Release();

  absl::Status status = connection.Call(method, request, reply, timeout_);
  if (status.ok()) has_answered_ = true;
  if (status.ok() || absl::IsNotFound(status)) return status;
  absl::MutexLock again(&mutex_);
  if (failures_ == failures) {
    ++failures_;
    connection_.reset();
  }
  return Unavailable("etcd at ", member.ToString(), ": ",
                     EtcdCause(status, !options_.credentials.tls_ca.empty(), has_answered_));
}

absl::StatusOr<EtcdClient::Reading> EtcdClient::Get(const std::string& key) {
  etcd::RangeRequest request;
  request.set_key(key);
  etcd::RangeResponse reply;
  ZEROD_RETURN_IF_ERROR(Call("etcdserverpb.KV/Range", request, reply));
  Reading reading{.revision = reply.header().revision()};
  if (!reply.kvs().empty()) reading.found = std::move(*reply.mutable_kvs(0));
  return reading;
}

absl::StatusOr<std::map<std::string, std::string>> EtcdClient::GetAll(const std::string& prefix,
                                                                      bool keys_only) {
  etcd::RangeRequest request;
  request.set_key(prefix);
  request.set_range_end(PrefixEnd(prefix));
  request.set_keys_only(keys_only);
  etcd::RangeResponse reply;
  ZEROD_RETURN_IF_ERROR(Call("etcdserverpb.KV/Range", request, reply));
  std::map<std::string, std::string> values;
  for (const etcd::KeyValue& each : reply.kvs()) {
    if (each.key().starts_with(prefix)) values[each.key().substr(prefix.size())] = each.value();
  }
  return values;
}

absl::StatusOr<std::vector<std::string>> EtcdClient::List(const std::string& prefix) {
  ZEROD_ASSIGN_OR_RETURN(const auto found, GetAll(prefix, /*keys_only=*/true));
  std::vector<std::string> names;
  names.reserve(found.size());
  for (const auto& [name, value] : found) names.push_back(name);
  return names;
}

absl::StatusOr<bool> EtcdClient::Commit(const EtcdTransaction& transaction) {
  etcd::TxnResponse reply;
  ZEROD_RETURN_IF_ERROR(Call("etcdserverpb.KV/Txn", transaction.request(), reply));
  return reply.succeeded();
}

absl::StatusOr<etcd::LeaseResponse> EtcdClient::Grant(absl::Duration ttl) {
  etcd::LeaseGrantRequest request;
  request.set_ttl_s(absl::ToInt64Seconds(absl::Ceil(ttl, absl::Seconds(1))));
  etcd::LeaseResponse reply;
  ZEROD_RETURN_IF_ERROR(Call("etcdserverpb.Lease/LeaseGrant", request, reply));
  return reply;
}

absl::StatusOr<bool> EtcdClient::KeepAlive(int64_t lease) {
  etcd::LeaseRequest request;
  request.set_id(lease);
  etcd::LeaseResponse reply;
  // A stream of one message each way is the same on the wire as a unary call.
  ZEROD_RETURN_IF_ERROR(Call("etcdserverpb.Lease/LeaseKeepAlive", request, reply));
  return reply.ttl_s() > 0;
}

absl::Status EtcdClient::Revoke(int64_t lease) {
  etcd::LeaseRequest request;
  request.set_id(lease);
  etcd::LeaseResponse reply;
  const absl::Status status = Call("etcdserverpb.Lease/LeaseRevoke", request, reply);
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

absl::StatusOr<std::unique_ptr<rpc::Stream>> EtcdClient::Watch(
    const std::string& key, int64_t revision, const std::function<void()>& on_change) {
  mutex_.Lock();
  const Address& member = options_.members[failures_ % members()];
  mutex_.Unlock();
  ZEROD_ASSIGN_OR_RETURN(std::unique_ptr<rpc::Stream> stream,
                         rpc::Dial(member, "etcdserverpb.Watch/Watch", options_.credentials));
  // The first answer only says that the watch has begun.
  const auto answers = std::make_shared<std::atomic<int>>(0);
  stream->Start({.on_message =
                     [answers, on_change](const rpc::Message&) {
                       if (++*answers == 2) on_change();
                       return true;
                     },
                 .on_end =
                     [answers, on_change](const absl::Status&) {
                       if (answers->exchange(2) < 2) on_change();
                     }});
  etcd::WatchRequest request;
  request.mutable_create()->set_key(key);
  request.mutable_create()->set_start_revision(revision + 1);
  stream->Send(rpc::Message(request));
  return stream;
}

}  // namespace zerod::server
