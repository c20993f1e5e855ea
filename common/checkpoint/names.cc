#include "common/checkpoint/names.h"

#include <algorithm>
#include <filesystem>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/box_math.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace zerod::checkpoint {

absl::StatusOr<std::string> ResolveDirectory(const std::string& path) {
  if (path.empty()) return Invalid("the directory's path is empty");
  std::error_code error;
  std::filesystem::path resolved = std::filesystem::absolute(path, error);
  if (!error) resolved = std::filesystem::weakly_canonical(resolved, error);
  if (error) return Invalid("cannot resolve ", path, ": ", error.message());
  if (!resolved.has_filename()) resolved = resolved.parent_path();
  ZEROD_RETURN_IF_ERROR(CheckDirectory(resolved));
  return resolved.string();
}

absl::Status CheckDirectory(const std::string& path) {
  if (path.size() > kMaxPathBytes) return Invalid("a path has over ", kMaxPathBytes, " bytes");
  if (path == "/") return absl::OkStatus();
  if (!path.starts_with('/')) return Invalid("'", absl::CHexEscape(path), "' is not absolute");
  const std::vector<std::string> names = absl::StrSplit(path.substr(1), '/');
  for (const std::string& name : names) {
    ZEROD_RETURN_IF_ERROR(CheckFileName("a directory's name", name));
  }
  return absl::OkStatus();
}

bool IsUnder(const std::string& path, const std::string& root) {
  return path == root || root == "/" || path.starts_with(root + "/");
}

absl::Status CheckFileName(const std::string& what, const std::string& name) {
  ZEROD_RETURN_IF_ERROR(CheckName(what, name));
  if (name == "." || name == ".." || name.find('/') != std::string::npos) {
    return Invalid(what, " '", name, "' is a path, but must be a plain name within its folder");
  }
  return absl::OkStatus();
}

absl::Status CheckTag(const std::string& tag) {
  if (tag == kLatestName) return Invalid("the tag cannot be 'latest': a file has that name");
  if (absl::StripAsciiWhitespace(tag) != tag) return Invalid("the tag starts or ends with a space");
  return CheckFileName("the tag", tag);
}

absl::Status CheckDestination(const v1::Destination& destination) {
  if (SaveIdOf(TemporaryFileName("", destination.id())) != destination.id()) {
    return Invalid("a save's id is not 16 hexadecimal digits");
  }
  ZEROD_RETURN_IF_ERROR(CheckDirectory(destination.directory()));
  return CheckTag(destination.tag());
}

std::string DefaultTag(uint64_t step) { return absl::StrCat(kDefaultTagPrefix, step); }

std::vector<std::string> FileSlots(const Layout& layout) {
  std::vector<std::string> slots = layout.schema().SlotNames();
  slots.insert(slots.begin(), kMasterSlot);
  return slots;
}

std::string DataFileName(const std::string& slot, uint32_t part, const std::string& id) {
  return absl::StrFormat("%s-%05d.zerod-%s.safetensors", slot, part, id);
}

std::string TemporaryFileName(const std::string& name, const std::string& id) {
  return absl::StrCat(name, ".zerod-", id, ".tmp");
}

std::optional<std::string> SaveIdOf(const std::string& file_name) {
  constexpr size_t kDigits = 16;
  absl::string_view rest = file_name;
  if (!absl::ConsumeSuffix(&rest, ".safetensors") && !absl::ConsumeSuffix(&rest, ".tmp")) {
    return std::nullopt;
  }
  if (rest.size() < kDigits) return std::nullopt;
  std::string id(rest.substr(rest.size() - kDigits));
  rest.remove_suffix(kDigits);
  if (!absl::EndsWith(rest, ".zerod-") ||
      !std::all_of(id.begin(), id.end(), absl::ascii_isxdigit)) {
    return std::nullopt;
  }
  return id;
}

std::string WithoutWrappers(const std::string& name) {
  std::vector<absl::string_view> parts = absl::StrSplit(name, '.');
  std::erase_if(parts, [](absl::string_view part) {
    return part == "_orig_mod" || part == "_checkpoint_wrapped_module";
  });
  return absl::StrJoin(parts, ".");
}

std::string PieceKey(const TensorLayout& tensor, const Box& box) {
  return Elements(box) == tensor.elements() ? tensor.name() : tensor.name() + ToString(box);
}

}  // namespace zerod::checkpoint
