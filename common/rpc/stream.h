// One end of a gRPC call. Every call of our own protocol, unary ones too, is handled as a stream in
// both directions.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "common/rpc/message.h"
#include "zerod/credentials.h"

namespace zerod::rpc {

class Call;
class Poller;

// Thread-safe. No method blocks or runs a handler.
class Stream {
 public:
  // They run on gRPC's polling threads, one at a time, and must not block. One may still be running
  // or about to run when the Stream is destroyed, so they must not refer to what dies with it.
  struct Handlers {
    // Returns whether to read on. If not, nothing is read until Resume.
    std::function<bool(Message)> on_message;
    // No more messages will come. A client gets the call's status; a server gets OK.
    std::function<void(absl::Status)> on_end;
  };

  // `own_poller` is stopped with the stream.
  explicit Stream(std::shared_ptr<Call> call, std::shared_ptr<Poller> own_poller = nullptr);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  // Cancels the call unless it was finished. A client's stream also waits for its handlers.
  ~Stream();

  // Call once, before anything else but Finish.
  void Start(Handlers handlers);
  void Resume();

  // Queues the message, or drops it if the call is over. A peer that lets the queue reach its
  // bound is cut off.
  void Send(Message message);

  // Server only: ends the call with this status after what is queued.
  void Finish(const absl::Status& status);
  void Cancel();

 private:
  std::shared_ptr<Poller> own_poller_;
  std::shared_ptr<Call> call_;
};

// Starts a call on a connection and a polling thread of its own. `method` is like
// "zerod.v1.Admin/Locate". A connection that fails is reported through on_end.
absl::StatusOr<std::unique_ptr<Stream>> Dial(const Address& address, const std::string& method,
                                             const Credentials& credentials = {});

// Silences gRPC in a program that reports failures itself. GRPC_VERBOSITY turns the log back on.
void SilenceGrpcLog();

}  // namespace zerod::rpc
