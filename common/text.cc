#include "common/text.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/protocol.h"
#include "common/status.h"

namespace zerod {
namespace {

// Returns the size of the UTF-8 character that `text` begins with, if that can move a terminal's
// cursor, break a line or reverse the text's direction. Otherwise it returns 0.
size_t ControlBytes(std::string_view text) {
  const auto within = [&](std::string_view first, std::string_view last) {
    const std::string_view start = text.substr(0, first.size());
    return start.size() == first.size() && start >= first && start <= last ? first.size() : 0;
  };
  // NOLINTNEXTLINE(misc-misleading-bidirectional)
  const size_t layout =
      within("\xE2\x80\xA8", "\xE2\x80\xAE") + within("\xE2\x81\xA6", "\xE2\x81\xA9");
  return absl::ascii_iscntrl(text.front()) ? 1 : within("\xC2\x80", "\xC2\x9F") + layout;
}

}  // namespace

std::string Printable(std::string_view text) {
  std::string plain;
  while (!text.empty()) {
    const size_t size = ControlBytes(text);
    plain += size > 0 ? absl::CHexEscape(std::string(text.substr(0, size)))
                      : std::string(1, text.front());
    text.remove_prefix(std::max<size_t>(size, 1));
  }
  return plain;
}

std::string FormatBytes(uint64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return absl::StrFormat("%.1f %s", value, kUnits[unit]);
}

std::string FormatProgress(uint64_t done_bytes, uint64_t total_bytes) {
  return absl::StrCat(FormatBytes(done_bytes), " of ", FormatBytes(total_bytes), " (",
                      100 * done_bytes / std::max<uint64_t>(total_bytes, 1), "%)");
}

absl::StatusOr<uint64_t> ParseBytes(const std::string& text) {
  const std::string lower = absl::AsciiStrToLower(text);
  absl::string_view rest = absl::StripAsciiWhitespace(lower);
  absl::ConsumeSuffix(&rest, "b");
  const bool binary = absl::ConsumeSuffix(&rest, "i");
  const size_t prefix = rest.empty() ? std::string::npos : std::string("kmgtp").find(rest.back());
  const bool has_prefix = prefix != std::string::npos;
  if (has_prefix) rest.remove_suffix(1);
  double value = 0;
  if (absl::SimpleAtod(rest, &value) && (has_prefix || !binary)) {
    if (has_prefix) value *= std::pow(binary ? 1024.0 : 1000.0, static_cast<double>(prefix + 1));
    if (value >= 1 && value < 0x1p62) return static_cast<uint64_t>(value);
  }
  return Invalid("'", text, "' is not a size; write it like 64GiB or 512MiB");
}

absl::Status CheckName(const std::string& what, const std::string& name) {
  if (name.empty()) return Invalid(what, " is empty");
  if (name.size() > kMaxNameBytes) {
    return Invalid(what, " has ", name.size(), " bytes; the limit is ", kMaxNameBytes);
  }
  for (std::string_view rest = name; !rest.empty(); rest.remove_prefix(1)) {
    if (ControlBytes(rest) > 0)
      return Invalid(what, " '", Printable(name), "' has control characters");
  }
  return absl::OkStatus();
}

std::string RandomId() {
  std::random_device random;
  return absl::StrFormat("%08x%08x", random(), random());
}

}  // namespace zerod
