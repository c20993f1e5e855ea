#include "common/version.h"

#include "absl/strings/str_join.h"
#include "common/protocol.h"
#include "common/rules.h"
#include "common/status.h"
#include "common/text.h"

namespace zerod {

std::vector<std::string> Features() {
  std::vector<std::string> features{"deterministic", "float8",     "gradient_access",
                                    "group_rules",   "lean_state", "replicas",
                                    "teams"};
  for (const std::string_view rule : KnownRuleNames()) features.emplace_back(rule);
  return features;
}

const char* Version() { return ZEROD_VERSION; }

std::string DescribeRelease(const std::string& program) {
  return absl::StrCat(program, " ", Version(), "\nprotocol ", kProtocolVersion,
                      "\nfeatures: ", absl::StrJoin(Features(), " "));
}

absl::Status CheckProtocol(const std::string& peer, uint32_t its_protocol,
                           const std::string& its_version, const std::string& self) {
  if (its_protocol == kProtocolVersion) return absl::OkStatus();
  const std::string release =
      CheckName("", its_version).ok() ? "zerod " + its_version : "an unknown release";
  return Refused("the protocol versions differ: ", peer, " has ", its_protocol, " (", release,
                 "), and ", self, " ", kProtocolVersion, " (zerod ", Version(), "); upgrade ",
                 its_protocol < kProtocolVersion ? peer : self);
}

}  // namespace zerod
