// The directory that an export goes to. Only what an earlier export wrote there is ever replaced.
//
// An export's safetensors files have a note in their headers, with the checksums of its text files.
// So a file that anyone else has written or edited is recognised, whatever its name.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/directory.h"

namespace zerod::cli {

// The names are those that transformers and peft look for.
inline constexpr char kModelFile[] = "model.safetensors";
inline constexpr char kIndexFile[] = "model.safetensors.index.json";
inline constexpr char kModelConfigFile[] = "config.json";
inline constexpr char kGenerationConfigFile[] = "generation_config.json";
inline constexpr char kAdapterFile[] = "adapter_model.safetensors";
inline constexpr char kAdapterConfigFile[] = "adapter_config.json";
// `number` counts from 1.
std::string ShardFileName(size_t number, size_t count);
bool IsConfigurationFile(const std::string& name);

// No file gets its name before all are written, so a failure leaves an earlier export whole.
class ExportDirectory {
 public:
  // `texts` has the contents of the export's text files, by name.
  ExportDirectory(io::Directory directory, std::map<std::string, std::string> texts);
  ExportDirectory(const ExportDirectory&) = delete;
  ExportDirectory& operator=(const ExportDirectory&) = delete;
  // Removes what was not committed.
  ~ExportDirectory();

  // Refuses a directory with weights or an adapter that no export wrote. A configuration file of
  // the user's stays in place of the export's, and the names of such files are returned.
  absl::StatusOr<std::vector<std::string>> Prepare();

  // The header of a safetensors file must have `Note()`.
  absl::StatusOr<io::File> CreateFile(const std::string& name);
  std::string Note() const;

  // Writes the text files, and replaces the earlier export.
  absl::Status Commit();

  std::string PathOf(const std::string& name) const { return directory_.PathOf(name); }

 private:
  // The files in the directory whose names an export could use.
  struct ExistingFiles {
    std::vector<std::string> earlier;  // an earlier export's, with the text files first
    std::vector<std::string> users;    // the user's configuration files
  };

  absl::StatusOr<ExistingFiles> FindExisting() const;
  std::string Temporary(const std::string& name) const;

  const io::Directory directory_;
  std::map<std::string, std::string> texts_;
  const std::string id_;
  std::vector<std::string> created_;
};

}  // namespace zerod::cli
