#include "common/rpc/locate.h"

#include <deque>
#include <iterator>
#include <list>
#include <map>
#include <ranges>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "common/rpc/mailbox.h"
#include "common/rpc/methods.h"
#include "common/rpc/unary.h"
#include "common/security/credentials.h"
#include "common/text.h"
#include "common/version.h"
#include "zerod/v1/admin.pb.h"

namespace zerod::rpc {
namespace {

constexpr absl::Duration kLocateTimeout = absl::Seconds(5);
constexpr size_t kSlicesBeforeTheNext = 5;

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

// What a round of questions has shown, other than the coordinator's address.
struct Findings {
  std::map<const Address*, std::string> causes;  // each daemon's last failure
  std::deque<const Address*> vacant;             // the daemons that await an election
  absl::Duration election;                       // how long an election may take
};

struct Question {
  const Address& daemon;
  std::unique_ptr<Mailbox> mailbox;
  Deadline deadline;
};

// Returns nothing while there is neither an answer nor an error. It is called once in each slice.
absl::StatusOr<std::optional<Address>> AwaitAnswer(Question& question, absl::Duration timeout,
                                                   Findings& findings) {
  ZEROD_ASSIGN_OR_RETURN(const std::optional<Message> answer, question.mailbox->Receive(timeout));
  if (!answer) {
    ZEROD_RETURN_IF_ERROR(question.deadline.Continue());
    return std::nullopt;
  }
  v1::LocateReply reply;
  ZEROD_RETURN_IF_ERROR(answer->Parse(reply));
  ZEROD_RETURN_IF_ERROR(CheckProtocol("daemon " + question.daemon.ToString(),
                                      reply.protocol_version(), reply.version(), "this side"));
  findings.election = std::min(absl::Seconds(reply.election_s()), absl::Hours(1));
  if (!reply.vacancy().empty()) {
    findings.vacant.push_back(&question.daemon);
    return Unavailable(reply.vacancy());
  }
  if (reply.coordinator_address().empty()) return question.daemon;
  ZEROD_ASSIGN_OR_RETURN(Address coordinator, Address::Parse(reply.coordinator_address()));
  return coordinator;
}

// The next daemon is asked as soon as the last has failed or is slow, so that a host which has gone
// silent costs little. For the same reason, those that await an election are asked again meanwhile.
// Returns nothing if all have failed.
absl::StatusOr<std::optional<Address>> AskDaemons(const std::vector<Address>& daemons,
                                                  const std::function<absl::Status()>& check,
                                                  const Credentials& credentials,
                                                  Findings& findings) {
  const absl::Time last_repeat = absl::Now() + kLocateTimeout;
  std::deque<const Address*> unasked;
  for (const Address& daemon : daemons) unasked.push_back(&daemon);
  std::list<Question> questions;
  const Address* last = nullptr;
  for (size_t slices = 0; !unasked.empty() || !questions.empty(); ++slices) {
    const bool is_slow = slices >= kSlicesBeforeTheNext;
    if (unasked.empty() && is_slow && absl::Now() < last_repeat) unasked.swap(findings.vacant);
    const bool last_has_failed = questions.empty() || &questions.back().daemon != last;
    if (!unasked.empty() && (last_has_failed || is_slow)) {
      last = unasked.front();
      unasked.pop_front();
      ZEROD_ASSIGN_OR_RETURN(std::unique_ptr<Stream> stream, Dial(*last, kLocate, credentials));
      questions.push_back({*last, std::make_unique<Mailbox>(std::move(stream), 1),
                           Deadline(kLocateTimeout, check)});
      questions.back().mailbox->stream().Send(Message(v1::LocateRequest()));
      slices = 0;
    }
    // A new question may be answered at once, which must not count as a slice for the older ones.
    for (auto each = slices == 0 ? std::prev(questions.end()) : questions.begin();
         each != questions.end();) {
      const bool is_last = &*each == &questions.back();
      auto found = AwaitAnswer(*each, is_last ? Deadline::kSlice : absl::ZeroDuration(), findings);
      const absl::Status& status = found.status();
      if (status.ok() && !*found) {
        ++each;
        continue;
      }
      if (status.ok() || absl::IsCancelled(status) || absl::IsFailedPrecondition(status))
        return found;
      const std::string name = each->daemon.ToString();
      if (absl::IsUnauthenticated(status)) return Annotate(status, "daemon " + name);
      const std::string cause = Printable(Cause(status));
      findings.causes[&each->daemon] =
          absl::StrCat(name, " (", cause, TlsHint(cause, each->daemon, credentials), ")");
      each = questions.erase(each);
    }
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<Address> LocateCoordinator(const std::string& addresses, absl::Duration patience,
                                          const std::function<absl::Status()>& check,
                                          const Credentials& credentials,
                                          absl::Duration* election) {
  ZEROD_RETURN_IF_ERROR(CheckClientCredentials(credentials.Current()));
  ZEROD_ASSIGN_OR_RETURN(const std::vector<Address> daemons, Address::ParseList(addresses));
  const absl::Time began = absl::Now();
  while (true) {
    Findings findings;
    ZEROD_ASSIGN_OR_RETURN(const std::optional<Address> found,
                           AskDaemons(daemons, check, credentials, findings));
    if (election != nullptr) *election = findings.election;
    if (found) return *found;
    if (patience > absl::ZeroDuration()) patience = std::max(patience, findings.election);
    if (absl::Now() >= began + patience) {
      return Unavailable("cannot reach a zerod daemon at ",
                         absl::StrJoin(std::views::values(findings.causes), " or "));
    }
    if (check) ZEROD_RETURN_IF_ERROR(check());
    absl::SleepFor(2 * Deadline::kSlice);
  }
}

}  // namespace zerod::rpc
