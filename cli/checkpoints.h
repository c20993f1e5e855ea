// zeroctl's commands for checkpoints. Each prints its result.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "common/checkpoint/reader.h"
#include "zerod/checkpoint.h"
#include "zerod/dtype.h"

namespace zerod::cli {

absl::Status SaveJob(const ReaderOptions& reader, const SaveOptions& options);

// `path` is DIRECTORY/TAG, or a directory whose `latest` names the one that is meant.
absl::StatusOr<checkpoint::Reader> OpenCheckpoint(const std::string& path);

absl::Status Verify(const std::string& path);

struct ExportOptions {
  std::string directory;
  // For parameters. Without it they are written as they are stored.
  std::optional<DType> dtype;
  uint64_t max_shard_bytes = 5'000'000'000;
};

// Writes the weights as Hugging Face lays a model out, with one piece in memory at a time.
absl::Status Export(const std::string& path, const ExportOptions& options);

}  // namespace zerod::cli
