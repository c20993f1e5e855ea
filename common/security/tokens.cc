#include "common/security/tokens.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>
#include <sys/random.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/os/host.h"
#include "common/protocol.h"
#include "common/security/credentials.h"
#include "common/status.h"

namespace zerod {
namespace {

constexpr size_t kMinTokenBytes = 16;
constexpr size_t kMaxTokenBytes = 512;
constexpr size_t kMaxHolderBytes = 64;
// An attacker chooses parts of a challenge, which is hashed once for each token.
constexpr size_t kMaxChallengeBytes = 1024;

const unsigned char* Bytes(const std::string& text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

std::string Sha256(const std::string& text) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(Bytes(text), text.size(), reinterpret_cast<unsigned char*>(digest.data()));
  return digest;
}

std::string Hmac(const std::string& token, const std::string& message) {
  const std::string key = Sha256(token);
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), Bytes(message), message.size(),
           reinterpret_cast<unsigned char*>(digest.data()), nullptr) == nullptr) {
    std::abort();  // Zeros would be a proof that anyone can give.
  }
  return digest;
}

// A holder's name also names a directory, so few characters are allowed.
bool IsHolder(const std::string& name) {
  return name.size() <= kMaxHolderBytes && absl::ascii_isalnum(name.front()) &&
         std::ranges::all_of(name, [](char letter) {
           return absl::ascii_isalnum(letter) || letter == '.' || letter == '-' || letter == '_';
         });
}

absl::StatusOr<Tokens::Entry> ParseEntry(const std::vector<std::string>& words) {
  ZEROD_RETURN_IF_ERROR(CheckToken(words[0]));
  if (words.size() > 3 || (words.size() == 3 && words[2] != "admin") ||
      (words.size() == 2 && words[1] == "admin")) {
    return Invalid("expected TOKEN, TOKEN NAME, or TOKEN NAME admin");
  }
  if (words.size() > 1 && !IsHolder(words[1])) {
    return Invalid("a name is up to ", kMaxHolderBytes,
                   " letters, digits, '.', '-' and '_', and begins with a letter or a digit");
  }
  // The status shows the id, so it must reveal nothing of the token's digest, which is a key.
  const std::string id = absl::BytesToHexString(Hmac(words[0], "name"));
  const std::string name = words.size() > 1 ? words[1] : "token-" + id.substr(0, 12);
  return Tokens::Entry{words[0], {name, words.size() == 3, id}};
}

}  // namespace

absl::Status CheckToken(const std::string& token) {
  if (token.size() >= kMinTokenBytes && token.size() <= kMaxTokenBytes &&
      std::ranges::all_of(token, absl::ascii_isgraph)) {
    return absl::OkStatus();
  }
  return Invalid("a token is ", kMinTokenBytes, " to ", kMaxTokenBytes,
                 " ASCII characters without spaces; `openssl rand -hex 32` makes one");
}

std::string NewToken() {
  std::string bytes(32, '\0');
  if (getentropy(bytes.data(), bytes.size()) != 0) std::abort();
  return absl::BytesToHexString(bytes);
}

bool SameSecret(const std::string& a, const std::string& b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

Challenge Challenge::OfShmLane(const std::string& daemon_id, const std::string& job_id,
                               const std::string& daemons_nonce,
                               const std::string& trainers_nonce) {
  static const auto* const boot_id = new std::string(BootId());
  return Challenge(
      absl::StrCat(*boot_id, " ", daemon_id, " ", job_id, " ", daemons_nonce, " ", trainers_nonce));
}

Challenge Challenge::OfCall(const std::string& method, const std::string& address,
                            const std::string& daemons_nonce, const std::string& trainers_nonce) {
  return Challenge(
      absl::StrCat("call ", method, " ", address, " ", daemons_nonce, " ", trainers_nonce));
}

std::string Challenge::TrainersProof(const std::string& token) const {
  return Hmac(token, "trainer " + text_);
}

std::string Challenge::DaemonsProof(const std::string& token) const {
  return Hmac(token, "daemon " + text_);
}

absl::StatusOr<Tokens> Tokens::Read(const std::string& path) {
  ZEROD_ASSIGN_OR_RETURN(const std::string text, ReadSecretFile(path));
  absl::StatusOr<Tokens> tokens = Parse(text);
  ZEROD_RETURN_IF_ERROR(Annotate(tokens.status(), path));
  return tokens;
}

absl::StatusOr<Tokens> Tokens::Parse(const std::string& text) {
  Tokens tokens;
  int number = 0;
  for (const absl::string_view line :
       absl::StrSplit(absl::StripPrefix(text, "\xEF\xBB\xBF"), '\n')) {
    const std::string where = absl::StrCat("line ", ++number);
    std::vector<std::string> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t\r"), absl::SkipEmpty());
    words.erase(std::ranges::find_if(words, [](const auto& word) { return word[0] == '#'; }),
                words.end());
    if (words.empty()) continue;
    absl::StatusOr<Entry> entry = ParseEntry(words);
    ZEROD_RETURN_IF_ERROR(Annotate(entry.status(), where));
    if (tokens.Find(entry->token)) return Invalid(where, " repeats an earlier token");
    if (tokens.entries_.size() == kMaxTokens) return Invalid("it has over ", kMaxTokens, " tokens");
    if (tokens.entries_.empty()) {
      tokens.first_has_name_ = words.size() > 1;
      tokens.first_says_admin_ = entry->holder.is_admin || entry->holder.name == "root";
      entry->holder.is_admin = true;
    }
    tokens.digests_.push_back(Sha256(entry->token));
    tokens.entries_.push_back(*std::move(entry));
  }
  if (tokens.entries_.empty()) return Invalid("it has no token");
  return tokens;
}

absl::Status Tokens::CheckFirstIsAdmin() const {
  if (first_says_admin_ || (!first_has_name_ && entries_.size() == 1)) return absl::OkStatus();
  return Invalid(
      "its first token is the daemon's own and an admin's, but the line does not say so; put a "
      "line "
      "`TOKEN root` before it, or make it `TOKEN NAME admin`");
}

bool Tokens::Honours(const Caller& caller) const {
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    const Caller& now = entry.holder;
    return now.token_id == caller.token_id && now.name == caller.name &&
           (now.is_admin || !caller.is_admin);
  });
}

std::optional<Caller> Tokens::Find(const std::string& token) const {
  const std::string digest = Sha256(token);
  std::optional<Caller> found;
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (SameSecret(digests_[i], digest)) found = entries_[i].holder;
  }
  return found;
}

std::optional<Tokens::Entry> Tokens::FindProver(const Challenge& challenge,
                                                const std::string& proof) const {
  std::optional<Entry> found;
  if (challenge.size_bytes() > kMaxChallengeBytes) return found;
  for (const Entry& entry : entries_) {
    if (SameSecret(challenge.TrainersProof(entry.token), proof)) found = entry;
  }
  return found;
}

}  // namespace zerod
