#include "common/security/credentials.h"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <sys/stat.h>

#include <algorithm>
#include <ctime>
#include <filesystem>

#include "common/os/descriptor.h"
#include "common/security/local_daemon.h"
#include "common/security/openssl.h"
#include "common/security/tokens.h"

namespace zerod {
namespace {

constexpr size_t kMaxSecretBytes = size_t{4} << 20;
constexpr char kGeneratedName[] = "zerod";
constexpr int64_t kDayS = int64_t{24} * 60 * 60;

using openssl::Certificate;
using openssl::FromPem;
using openssl::PrivateKey;

// These faults are checked here, since gRPC would give no reason for any of them.
absl::Status CheckTls(const Credentials& credentials) {
  if (!credentials.tls_ca.empty() && !FromPem<Certificate>(credentials.tls_ca, PEM_read_bio_X509)) {
    return Invalid("the TLS CA is not a certificate in PEM");
  }
  if (credentials.tls_cert.empty() != credentials.tls_key.empty()) {
    return Invalid("a TLS certificate and its key go together, but only one is given");
  }
  if (credentials.tls_cert.empty()) return absl::OkStatus();
  const auto certificate = FromPem<Certificate>(credentials.tls_cert, PEM_read_bio_X509);
  const auto key = FromPem<PrivateKey>(credentials.tls_key, PEM_read_bio_PrivateKey);
  if (!certificate) return Invalid("the TLS certificate is not in PEM");
  if (!key) return Invalid("the TLS key is not in PEM, or has a passphrase");
  if (X509_check_private_key(certificate.get(), key.get()) != 1) {
    return Invalid("the TLS key is not that of the certificate");
  }
  if (X509_cmp_current_time(X509_get0_notAfter(certificate.get())) < 0) {
    return Invalid("the TLS certificate has expired");
  }
  return absl::OkStatus();
}

// A directory that is closed to other users protects all that is below it.
bool IsOpenToEveryone(const std::string& path) {
  const auto lets_others = [](const std::filesystem::path& each, mode_t what) {
    struct stat info {};
    return stat(each.c_str(), &info) == 0 && (info.st_mode & what) != 0;
  };
  std::error_code error;
  std::filesystem::path each = std::filesystem::canonical(path, error);
  if (error || !std::filesystem::is_regular_file(each, error)) return false;
  if (!lets_others(each, S_IROTH | S_IWOTH)) return false;
  while (each.has_relative_path()) {
    each = each.parent_path();
    if (!lets_others(each, S_IXOTH)) return false;
  }
  return true;
}

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  const auto cannot = [&] {
    return Errno(("cannot read " + path).c_str(), absl::StatusCode::kInvalidArgument);
  };
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return cannot();
  std::string text;
  char buffer[4096];
  for (ssize_t size = 0; (size = read(file.get(), buffer, sizeof(buffer))) != 0;) {
    if (size < 0) return cannot();
    if (text.append(buffer, size).size() > kMaxSecretBytes) return Invalid(path, " is too large");
  }
  if (text.empty()) return Invalid(path, " is empty");
  return text;
}

}  // namespace

absl::StatusOr<std::string> ReadSecretFile(const std::string& path) {
  if (!IsOpenToEveryone(path)) return ReadFile(path);
  return Invalid(path, " holds a secret, but is open to every user of this host; run `chmod o-rw ",
                 path, "`, and replace the secret if others may have seen it");
}

absl::StatusOr<Credentials> ReadTlsFiles(const CredentialFiles& files) {
  Credentials credentials{.tls_name = files.tls_name, .daemon_user = files.daemon_user};
  for (const auto& [path, text] : {std::pair{&files.tls_ca, &credentials.tls_ca},
                                   std::pair{&files.tls_cert, &credentials.tls_cert},
                                   std::pair{&files.tls_key, &credentials.tls_key}}) {
    if (path->empty()) continue;
    ZEROD_ASSIGN_OR_RETURN(*text, path == &files.tls_key ? ReadSecretFile(*path) : ReadFile(*path));
  }
  ZEROD_RETURN_IF_ERROR(CheckTls(credentials));
  return credentials;
}

std::optional<absl::Time> EarliestExpiry(const std::string& pem) {
  const openssl::Bio text = openssl::Reading(pem);
  absl::Time earliest = absl::InfiniteFuture();
  while (const Certificate each{
      PEM_read_bio_X509(text.get(), nullptr, openssl::NoPassphrase, nullptr)}) {
    std::tm end{};
    if (ASN1_TIME_to_tm(X509_get0_notAfter(each.get()), &end) != 1) continue;
    earliest = std::min(earliest, absl::FromTM(end, absl::UTCTimeZone()));
  }
  ERR_clear_error();  // The end of the text counts as an error.
  if (earliest == absl::InfiniteFuture()) return std::nullopt;
  return earliest;
}

absl::Status CheckClientCredentials(const Credentials& credentials) {
  if (!credentials.token.empty()) ZEROD_RETURN_IF_ERROR(CheckToken(credentials.token));
  if (credentials.tls_ca.empty() && !(credentials.tls_cert + credentials.tls_name).empty()) {
    return Invalid("TLS needs a CA, by which to know the daemons");
  }
  if (!credentials.daemon_user.empty() && credentials.daemon_user != kAnyUser) {
    ZEROD_RETURN_IF_ERROR(FindUser(credentials.daemon_user).status());
  }
  return CheckTls(credentials);
}

absl::StatusOr<Credentials> GenerateCredentials() {
  const PrivateKey key(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"));
  const Certificate owner(X509_new());
  X509* const certificate = owner.get();
  const auto* const name = reinterpret_cast<const unsigned char*>(kGeneratedName);
  const bool is_made =
      key && owner && X509_set_version(certificate, X509_VERSION_3) == 1 &&
      ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1) == 1 &&
      X509_gmtime_adj(X509_getm_notBefore(certificate), -kDayS) != nullptr &&  // clocks differ
      X509_gmtime_adj(X509_getm_notAfter(certificate), 3650 * kDayS) != nullptr &&
      X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_ASC, name, -1,
                                 -1, 0) == 1 &&
      X509_set_issuer_name(certificate, X509_get_subject_name(certificate)) == 1 &&
      X509_set_pubkey(certificate, key.get()) == 1 &&
      X509_sign(certificate, key.get(), EVP_sha256()) > 0;
  if (!is_made) return absl::InternalError("OpenSSL cannot make a certificate");
  const std::string pem =
      openssl::Written([&](BIO* out) { return PEM_write_bio_X509(out, certificate); });
  const std::string key_pem = openssl::Written([&](BIO* out) {
    return PEM_write_bio_PrivateKey(out, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  });
  return Credentials{NewToken(), pem, pem, key_pem, kGeneratedName};
}

}  // namespace zerod
