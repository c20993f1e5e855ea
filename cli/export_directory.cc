#include "cli/export_directory.h"

#include <algorithm>
#include <regex>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "common/checkpoint/names.h"
#include "common/checkpoint/safetensors.h"
#include "common/hash.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace zerod::cli {
namespace {

// A note is this word, and then a TextMark for each text file, separated by spaces.
constexpr char kExportWord[] = "export";

std::string TextMark(const std::string& name, const std::string& text) {
  return absl::StrFormat("%s=%016x", name, Hash(text.data(), text.size()));
}

bool IsWeightsFile(const std::string& name) {
  static const auto* const shard = new std::regex(R"(model-\d{5}-of-\d{5}\.safetensors)");
  return name == kModelFile || name == kAdapterFile || std::regex_match(name, *shard);
}

// A link, or a file of another format, is from no export. Other errors are passed on.
absl::StatusOr<std::string> EmptyIfForeign(absl::StatusOr<std::string> read) {
  const bool is_foreign =
      absl::IsDataLoss(read.status()) || absl::IsFailedPrecondition(read.status());
  return is_foreign ? "" : std::move(read);
}

absl::StatusOr<std::string> NoteIn(const io::Directory& directory, const std::string& name) {
  ZEROD_ASSIGN_OR_RETURN(const io::File file, directory.OpenFile(name));
  return checkpoint::ReadSafetensorsNote(file);
}

absl::StatusOr<std::string> MarkOf(const io::Directory& directory, const std::string& name) {
  ZEROD_ASSIGN_OR_RETURN(const io::File file, directory.OpenFile(name));
  ZEROD_ASSIGN_OR_RETURN(const uint64_t size_bytes, file.SizeBytes());
  if (size_bytes > kMaxControlMessageBytes) return "";  // No index is that large.
  ZEROD_ASSIGN_OR_RETURN(const std::string text, file.ReadText(0, size_bytes));
  return TextMark(name, text);
}

}  // namespace

std::string ShardFileName(size_t number, size_t count) {
  return absl::StrFormat("model-%05d-of-%05d.safetensors", number, count);
}

bool IsConfigurationFile(const std::string& name) {
  return name == kModelConfigFile || name == kGenerationConfigFile || name == kAdapterConfigFile;
}

ExportDirectory::ExportDirectory(io::Directory directory, std::map<std::string, std::string> texts)
    : directory_(std::move(directory)), texts_(std::move(texts)), id_(RandomId()) {}

ExportDirectory::~ExportDirectory() {
  for (const std::string& name : created_) directory_.Remove(Temporary(name)).IgnoreError();
}

absl::StatusOr<ExportDirectory::ExistingFiles> ExportDirectory::FindExisting() const {
  const auto in_the_way = [&](const std::string& name) {
    return Refused(PathOf(name), " is not from an export, or has been changed since, so it is not ",
                   "replaced; move it away, or export to another directory");
  };
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> names, directory_.List());
  ExistingFiles existing;
  std::set<std::string> marks;
  for (const std::string& name : names) {
    if (!IsWeightsFile(name)) continue;
    ZEROD_ASSIGN_OR_RETURN(const std::string note, EmptyIfForeign(NoteIn(directory_, name)));
    const std::vector<std::string> words = absl::StrSplit(note, ' ');
    if (words.front() != kExportWord) return in_the_way(name);
    marks.insert(words.begin() + 1, words.end());
    existing.earlier.push_back(name);
  }
  for (const std::string& name : names) {
    if (!IsConfigurationFile(name) && name != kIndexFile) continue;
    ZEROD_ASSIGN_OR_RETURN(const std::string mark, EmptyIfForeign(MarkOf(directory_, name)));
    if (marks.contains(mark)) {
      existing.earlier.insert(existing.earlier.begin(), name);
    } else if (name == kIndexFile || name == kAdapterConfigFile) {
      return in_the_way(name);  // A loader would follow it, and miss the export.
    } else {
      existing.users.push_back(name);
    }
  }
  return existing;
}

absl::StatusOr<std::vector<std::string>> ExportDirectory::Prepare() {
  ZEROD_ASSIGN_OR_RETURN(const ExistingFiles existing, FindExisting());
  std::vector<std::string> kept;
  for (const std::string& name : existing.users) {
    if (texts_.erase(name) > 0) kept.push_back(name);
  }
  return kept;
}

std::string ExportDirectory::Note() const {
  std::string note = kExportWord;
  for (const auto& [name, text] : texts_) absl::StrAppend(&note, " ", TextMark(name, text));
  return note;
}

absl::StatusOr<io::File> ExportDirectory::CreateFile(const std::string& name) {
  created_.push_back(name);
  return directory_.CreateFile(Temporary(name));
}

absl::Status ExportDirectory::Commit() {
  const bool is_one_file = created_.size() == 1;
  for (const auto& [name, text] : texts_) {
    ZEROD_ASSIGN_OR_RETURN(io::File file, CreateFile(name));
    ZEROD_RETURN_IF_ERROR(file.Append(text));
    ZEROD_RETURN_IF_ERROR(file.Sync());
  }
  ZEROD_ASSIGN_OR_RETURN(const io::HeldLock lock, directory_.Lock());
  // The directory may have changed while the weights were written.
  ZEROD_ASSIGN_OR_RETURN(const ExistingFiles existing, FindExisting());
  // Text files go first and come last. So a loader never finds a mix of two exports, and a text
  // file is never there without the note that says whose it is.
  for (const std::string& name : existing.earlier) {
    const bool is_replaced_at_once = is_one_file && name == created_.front();
    if (!is_replaced_at_once) ZEROD_RETURN_IF_ERROR(directory_.Remove(name));
  }
  for (const std::string& name : created_) {
    if (std::ranges::count(existing.users, name) > 0) continue;
    ZEROD_RETURN_IF_ERROR(directory_.Rename(Temporary(name), name));
  }
  return directory_.Sync();
}

std::string ExportDirectory::Temporary(const std::string& name) const {
  return checkpoint::TemporaryFileName(name, id_);
}

}  // namespace zerod::cli
