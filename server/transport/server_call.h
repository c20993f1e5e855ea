// The daemon's end of a gRPC call.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>

#include <functional>
#include <memory>
#include <string>

#include "common/rpc/call.h"
#include "common/security/tokens.h"

namespace zerod::server {

class ServerCall final : public rpc::Call {
 public:
  ServerCall(std::shared_ptr<rpc::Poller> own_poller, std::string path)
      : Call(std::move(own_poller)), method(std::move(path)) {}

  // The call's admission uses these directly, before there is a Stream.
  using Call::poller;
  void Read(grpc::ByteBuffer* buffer, void* tag) override { stream.Read(buffer, tag); }
  void Write(const grpc::ByteBuffer& buffer, void* tag) override { stream.Write(buffer, tag); }

  const std::string method;  // like "/zerod.v1.Admin/Locate"
  grpc::ServerContext context;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> stream{&context};

 private:
  void SendStatus(const grpc::Status& status, void* tag) override { stream.Finish(status, tag); }
  void TryCancel() override { context.TryCancel(); }
};

// Receives the caller of a call, or the reason for which the call is refused.
using OnAdmission = std::function<void(const absl::StatusOr<Caller>&)>;
// Finds out who makes a call, now or later. It runs on a polling thread, and must not block.
using Admission = std::function<void(const std::shared_ptr<ServerCall>&, const OnAdmission&)>;

}  // namespace zerod::server
