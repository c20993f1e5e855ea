// Tokens, and who holds each. No error quotes one.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace zerod {

// The maker of a call. Where there are no tokens, everyone is this nameless admin.
struct Caller {
  bool MayReach(const std::string& owner) const { return is_admin || name == owner; }

  std::string name = {};
  bool is_admin = true;
  // Tells the tokens of one name apart, and is no secret. Empty for a caller without a token.
  std::string token_id = {};
};

absl::Status CheckToken(const std::string& token);
std::string NewToken();

// Compares in constant time, for secrets of the same size.
bool SameSecret(const std::string& a, const std::string& b);

// With a challenge, each end of a connection without TLS proves that it has a token, unseen.
class Challenge {
 public:
  // See Open in shard.proto.
  static Challenge OfShmLane(const std::string& daemon_id, const std::string& job_id,
                             const std::string& daemons_nonce, const std::string& trainers_nonce);
  // See proof.proto.
  static Challenge OfCall(const std::string& method, const std::string& address,
                          const std::string& daemons_nonce, const std::string& trainers_nonce);

  std::string TrainersProof(const std::string& token) const;
  std::string DaemonsProof(const std::string& token) const;
  size_t size_bytes() const { return text_.size(); }

 private:
  explicit Challenge(std::string text) : text_(std::move(text)) {}

  std::string text_;
};

// A file has a line "TOKEN [NAME [admin]]" for each; its first is an admin's in any case.
class Tokens {
 public:
  struct Entry {
    std::string token;
    Caller holder;
  };

  static absl::StatusOr<Tokens> Read(const std::string& path);
  static absl::StatusOr<Tokens> Parse(const std::string& text);

  const std::string& first() const { return entries_.front().token; }

  // Checks a daemon's file. It fails unless the first line shows that it is meant to be an admin's,
  // since it may have become the first when another was deleted.
  absl::Status CheckFirstIsAdmin() const;
  // Whether the token with which `caller` was admitted still gives that name and those rights.
  bool Honours(const Caller& caller) const;

  // Both compare with every entry, so their running time reveals nothing about any token.
  std::optional<Caller> Find(const std::string& token) const;
  std::optional<Entry> FindProver(const Challenge& challenge, const std::string& proof) const;

 private:
  std::vector<Entry> entries_;
  std::vector<std::string> digests_;
  bool first_says_admin_ = false;
  bool first_has_name_ = false;
};

}  // namespace zerod
