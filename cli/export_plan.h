// What an export consists of: which tensors go under which keys into which files.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/checkpoint/reader.h"
#include "zerod/dtype.h"

namespace zerod::cli {

struct ExportOptions {
  enum class Form {
    kDefault,  // the adapter if the model has one, and otherwise the model
    kMerged,   // the model with its adapter added in
    kRaw,      // every tensor of the checkpoint, whatever the model is
  };

  std::string directory;
  Form form = Form::kDefault;
  // The type of the parameters. Without it they are written as they are stored.
  std::optional<DType> dtype;
  uint64_t max_shard_bytes = 5'000'000'000;
};

// A plan points into the Reader that it was made from.
struct ExportPlan {
  // Adds scale * left * right to a weight, or the transpose of that.
  struct Update {
    const checkpoint::StoredTensor* left = nullptr;
    const checkpoint::StoredTensor* right = nullptr;
    float scale = 1;
    bool transposed = false;
  };
  struct Entry {
    std::string key;
    const checkpoint::StoredTensor* tensor = nullptr;
    std::vector<Update> updates;
    DType dtype = DType::kFloat32;
  };
  struct WeightsFile {
    std::string name;
    std::vector<Entry> entries;
    uint64_t size_bytes = 0;
  };

  std::vector<WeightsFile> weights;
  // The contents of the configuration files and of the index, by name.
  std::map<std::string, std::string> texts;
  uint64_t size_bytes = 0;
  // Some tensors were left out, since the checkpoint has no values for them.
  bool lacks_frozen = false;
};

// Follows the description that the trainer gave the job. Refuses an export that would not load as
// the model that was trained.
absl::StatusOr<ExportPlan> PlanExport(checkpoint::Reader& reader, const ExportOptions& options);

}  // namespace zerod::cli
