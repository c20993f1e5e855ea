#include "common/rpc/unary.h"

#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "common/rpc/mailbox.h"
#include "common/rpc/methods.h"
#include "common/security/credentials.h"
#include "common/text.h"
#include "common/version.h"
#include "zerod/v1/admin.pb.h"

namespace zerod::rpc {
namespace {

constexpr absl::Duration kLocateTimeout = absl::Seconds(5);

// A peer that objects to a handshake just hangs up.
const char* TlsHint(const std::string& cause, const Address& daemon,
                    const Credentials& credentials) {
  const std::string lower = absl::AsciiStrToLower(cause);
  const auto says = [&](const char* words) { return absl::StrContains(lower, words); };
  if (daemon.kind != Address::Kind::kTcp) return "";
  if (says("peer name")) return "; its certificate is for another name, so set the TLS name";
  if (says("verify failed")) return "; it has a certificate of another CA, or an expired one";
  if (says("wrong version") || says("handshake")) return "; it may not use TLS";
  if (!says("closed") && !says("reset") && !says("broken pipe") && !says("write failed")) return "";
  return credentials.tls_ca.empty()
             ? "; if it uses TLS, give its CA; or it is at --max-connections"
             : "; it may want a client certificate of its CA, or be at --max-connections";
}

}  // namespace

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

absl::StatusOr<Address> LocateCoordinator(const std::string& addresses, absl::Duration patience,
                                          const std::function<absl::Status()>& check,
                                          const Credentials& credentials) {
  ZEROD_RETURN_IF_ERROR(CheckClientCredentials(credentials));
  std::vector<Address> daemons;
  for (absl::string_view text : absl::StrSplit(addresses, ',')) {
    ZEROD_ASSIGN_OR_RETURN(daemons.emplace_back(),
                           Address::Parse(std::string(absl::StripAsciiWhitespace(text))));
  }
  const absl::Time give_up = absl::Now() + patience;
  while (true) {
    std::vector<std::string> failures;
    for (const Address& daemon : daemons) {
      v1::LocateReply reply;
      absl::Status status = CallUnary(daemon, kLocate, v1::LocateRequest(), reply,
                                      Deadline(kLocateTimeout, check), credentials);
      if (status.ok()) {
        ZEROD_RETURN_IF_ERROR(CheckProtocol("daemon " + daemon.ToString(), reply.protocol_version(),
                                            reply.version(), "this side"));
        if (reply.coordinator_address().empty()) return daemon;
        return Address::Parse(reply.coordinator_address());
      }
      if (absl::IsCancelled(status) || absl::IsFailedPrecondition(status)) return status;
      if (absl::IsUnauthenticated(status)) return Annotate(status, "daemon " + daemon.ToString());
      const std::string cause = Printable(Cause(status));
      failures.push_back(
          absl::StrCat(daemon.ToString(), " (", cause, TlsHint(cause, daemon, credentials), ")"));
    }
    if (absl::Now() >= give_up) {
      return Unavailable("cannot reach a zerod daemon at ", absl::StrJoin(failures, " or "));
    }
    if (check) ZEROD_RETURN_IF_ERROR(check());
    absl::SleepFor(2 * Deadline::kSlice);
  }
}

}  // namespace zerod::rpc
