#include "common/rpc/unary.h"

#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "common/rpc/mailbox.h"
#include "common/status.h"

namespace zerod::rpc {

std::string Cause(const absl::Status& status) {
  if (absl::IsUnimplemented(status)) return "it is not a zerod daemon";
  const std::vector<std::string> parts = absl::StrSplit(status.message(), ": ");
  return absl::StartsWith(parts.front(), "failed to connect") ? parts.back()
                                                              : std::string(status.message());
}

absl::Status CallUnary(const Address& address, const std::string& method,
                       const google::protobuf::MessageLite& request,
                       google::protobuf::MessageLite& reply, Deadline deadline,
                       const Credentials& credentials) {
  ZEROD_ASSIGN_OR_RETURN(std::unique_ptr<Stream> stream, Dial(address, method, credentials));
  Mailbox mailbox(std::move(stream), 1);
  mailbox.stream().Send(Message(request));
  ZEROD_ASSIGN_OR_RETURN(const Message answer, mailbox.Receive(deadline));
  return answer.Parse(reply);
}

}  // namespace zerod::rpc
