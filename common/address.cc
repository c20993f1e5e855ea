#include "common/address.h"

#include <sys/un.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/status.h"

namespace zerod {
namespace {

absl::StatusOr<Address> UnixAddress(Address::Kind kind, absl::string_view name) {
  constexpr size_t kMaxBytes = sizeof(sockaddr_un::sun_path) - 1;
  if (name.empty() || name.size() > kMaxBytes) {
    return Invalid("a unix socket's name must have 1 to ", kMaxBytes, " bytes, but '", name,
                   "' has ", name.size());
  }
  // gRPC reads the address as a URI.
  if (name.find_first_of("?#%") != absl::string_view::npos) {
    return Invalid("a unix socket's name cannot have '?', '#' or '%': '", name, "'");
  }
  return Address{kind, std::string(name)};
}

bool IsHostCharacter(char c) { return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_'; }

}  // namespace

absl::StatusOr<Address> Address::Parse(const std::string& text) {
  absl::string_view rest = text;
  if (absl::ConsumePrefix(&rest, "unix-abstract:")) return UnixAddress(Kind::kUnixAbstract, rest);
  if (absl::ConsumePrefix(&rest, "unix://") || absl::ConsumePrefix(&rest, "unix:")) {
    return UnixAddress(Kind::kUnixPath, rest);
  }
  const size_t colon = rest.rfind(':');
  int port = 0;
  if (colon != absl::string_view::npos && absl::SimpleAtoi(rest.substr(colon + 1), &port) &&
      port >= 0 && port <= 65535) {
    absl::string_view host = rest.substr(0, colon);
    const bool bracketed = absl::StartsWith(host, "[") && absl::EndsWith(host, "]");
    if (bracketed) host = host.substr(1, host.size() - 2);
    const auto allowed = [&](char c) { return IsHostCharacter(c) || (bracketed && c == ':'); };
    if (!host.empty() && std::all_of(host.begin(), host.end(), allowed)) {
      return Address{Kind::kTcp, std::string(host), port};
    }
  }
  return Invalid("'", text, "' is not an address; write HOST:PORT or unix:PATH");
}

absl::StatusOr<std::vector<Address>> Address::ParseList(const std::string& text) {
  std::vector<Address> addresses;
  for (const absl::string_view part : absl::StrSplit(text, ',')) {
    ZEROD_ASSIGN_OR_RETURN(addresses.emplace_back(),
                           Parse(std::string(absl::StripAsciiWhitespace(part))));
  }
  return addresses;
}

std::string Address::ToString() const {
  if (kind == Kind::kUnixPath) return "unix:" + name;
  if (kind == Kind::kUnixAbstract) return "unix-abstract:" + name;
  return absl::StrContains(name, ':') ? absl::StrCat("[", name, "]:", port)
                                      : absl::StrCat(name, ":", port);
}

}  // namespace zerod
