#include "cli/export_plan.h"

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "cli/export_directory.h"
#include "common/checkpoint/names.h"
#include "common/status.h"

namespace zerod::cli {
namespace {

using checkpoint::StoredTensor;

constexpr int kDescriptionVersion = 1;
constexpr char kRawHint[] = "; --raw writes the tensors as they are";

std::vector<std::string> AllNames(const StoredTensor& tensor) {
  std::vector<std::string> names{tensor.spec.name()};
  names.insert(names.end(), tensor.spec.aliases().begin(), tensor.spec.aliases().end());
  return names;
}

bool IsOfAnAdapter(const StoredTensor& tensor) {
  const std::string name = checkpoint::WithoutWrappers(tensor.spec.name());
  return name.starts_with("base_model.model.") || name.starts_with("prompt_encoder.") ||
         absl::StrContains(name, ".base_layer.");
}

class ExportPlanner {
 public:
  ExportPlanner(checkpoint::Reader& reader, const ExportOptions& options)
      : reader_(reader), options_(options) {
    for (const StoredTensor& tensor : reader.tensors()) {
      for (const std::string& name : AllNames(tensor)) by_name_[name] = &tensor;
    }
  }

  absl::StatusOr<ExportPlan> Run() {
    ZEROD_RETURN_IF_ERROR(Choose());
    if (entries_.empty()) return Refused(reader_.path(), " has no values to export");
    for (ExportPlan::Entry& entry : entries_) ZEROD_RETURN_IF_ERROR(ChooseDType(entry));
    NameDTypeInConfiguration();
    Shard();
    return std::move(plan_);
  }

 private:
  absl::Status Choose() {
    if (options_.form == ExportOptions::Form::kRaw) return AddAll();
    if (const std::optional<checkpoint::Piece>& piece = reader_.summary().description) {
      ZEROD_ASSIGN_OR_RETURN(const std::string text, reader_.ReadState(*piece));
      try {
        return Follow(nlohmann::json::parse(text));
      } catch (const nlohmann::json::exception&) {
        return Refused("the model's description in ", reader_.path(), " is malformed", kRawHint);
      }
    }
    if (std::ranges::any_of(reader_.tensors(), IsOfAnAdapter)) {
      return Refused(reader_.path(), " has an adapter's weights, but not its configuration; load ",
                     "it into the model and save it again", kRawHint);
    }
    return options_.form == ExportOptions::Form::kMerged ? NothingToMerge() : AddAll();
  }

  absl::Status NothingToMerge() const {
    return Refused("the model of ", reader_.path(), " has no adapter, so leave out --merge");
  }

  absl::Status Follow(const nlohmann::json& description) {
    if (description.at("version") != kDescriptionVersion) {
      return Refused(reader_.path(), " describes its model in a newer format; upgrade zerod");
    }
    const char* const key = options_.form == ExportOptions::Form::kMerged ? "merged" : "default";
    if (!description.contains(key)) return NothingToMerge();
    const nlohmann::json& recipe = description.at(key);
    if (recipe.contains("refusal")) {
      return Refused("cannot export ", reader_.path(), ": ",
                     recipe.at("refusal").get<std::string>(), kRawHint);
    }
    for (const auto& file : recipe.at("files").items()) {
      if (!IsConfigurationFile(file.key())) {
        return Refused(reader_.path(), " asks for the unknown file '", file.key(), "'", kRawHint);
      }
      plan_.texts[file.key()] = file.value().get<std::string>();
    }
    if (!recipe.contains("tensors")) return AddAll();
    for (const nlohmann::json& tensor : recipe.at("tensors")) ZEROD_RETURN_IF_ERROR(Add(tensor));
    return absl::OkStatus();
  }

  absl::Status Add(const nlohmann::json& tensor) {
    ExportPlan::Entry entry{.key = tensor.at("key").get<std::string>()};
    ZEROD_ASSIGN_OR_RETURN(entry.tensor, Find(tensor.at("source")));
    if (tensor.contains("updates")) {
      for (const nlohmann::json& update : tensor.at("updates")) {
        ZEROD_ASSIGN_OR_RETURN(const StoredTensor* left, Find(update.at("left")));
        ZEROD_ASSIGN_OR_RETURN(const StoredTensor* right, Find(update.at("right")));
        entry.updates.push_back(
            {left, right, update.at("scale").get<float>(), update.at("transposed").get<bool>()});
      }
    }
    return Add(std::move(entry));
  }

  absl::StatusOr<const StoredTensor*> Find(const nlohmann::json& source) const {
    const auto name = source.get<std::string>();
    const auto found = by_name_.find(name);
    if (found == by_name_.end()) {
      return Refused(reader_.path(), " lacks '", name, "', which its model has", kRawHint);
    }
    if (found->second->has_values()) return found->second;
    return Refused(reader_.path(), " was saved without frozen tensors, but this export needs '",
                   name, "'");
  }

  // A tied tensor is written under each of its names, so that no loader has to know of the tie.
  absl::Status AddAll() {
    for (const StoredTensor& tensor : reader_.tensors()) {
      plan_.lacks_frozen |= !tensor.has_values();
      if (!tensor.has_values() || tensor.spec.kind() == v1::TENSOR_KIND_STATE) continue;
      for (const std::string& name : AllNames(tensor)) {
        ZEROD_RETURN_IF_ERROR(Add({.key = name, .tensor = &tensor}));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Add(ExportPlan::Entry entry) {
    entry.key = checkpoint::WithoutWrappers(entry.key);
    const auto [holder, is_new] = by_key_.emplace(entry.key, entry.tensor);
    if (holder->second != entry.tensor) {
      return Refused("'", holder->second->spec.name(), "' and '", entry.tensor->spec.name(),
                     "' would both be exported as '", entry.key, "'");
    }
    if (is_new) entries_.push_back(std::move(entry));
    return absl::OkStatus();
  }

  absl::Status ChooseDType(ExportPlan::Entry& entry) const {
    entry.dtype = entry.tensor->stored_dtype();
    if (entry.dtype == DType::kComplex128) {
      if (!options_.dtype) {
        return Refused("'", entry.key, "' is complex128, which safetensors lacks; with --dtype, ",
                       "such as --dtype float32, it is rounded to complex64");
      }
      entry.dtype = DType::kComplex64;
    } else if (entry.tensor->spec.kind() != v1::TENSOR_KIND_BUFFER && IsTrainable(entry.dtype)) {
      entry.dtype = options_.dtype.value_or(entry.dtype);
    }
    return absl::OkStatus();
  }

  // from_pretrained casts the model to this dtype, so it is that of the largest parameter.
  void NameDTypeInConfiguration() {
    const auto config = plan_.texts.find(kModelConfigFile);
    if (config == plan_.texts.end()) return;
    DType dtype = DType::kFloat32;
    int64_t most = 0;
    for (const ExportPlan::Entry& entry : entries_) {
      const int64_t elements = entry.tensor->elements();
      const bool is_float = IsTrainable(entry.dtype) || entry.dtype == DType::kFloat64;
      if (entry.tensor->spec.kind() == v1::TENSOR_KIND_BUFFER || !is_float) continue;
      if (elements > most) dtype = entry.dtype;
      most = std::max(most, elements);
    }
    absl::StrReplaceAll({{"<dtype>", std::string(Name(dtype))}}, &config->second);
  }

  void Shard() {
    // peft reads an adapter from one file only.
    const bool is_adapter = plan_.texts.contains(kAdapterConfigFile);
    std::vector<ExportPlan::WeightsFile>& files = plan_.weights;
    files.emplace_back().name = is_adapter ? kAdapterFile : kModelFile;
    for (ExportPlan::Entry& entry : entries_) {
      const uint64_t size_bytes = entry.tensor->elements() * SizeBytes(entry.dtype);
      const uint64_t used_bytes = files.back().size_bytes;
      const bool is_full = used_bytes + size_bytes > options_.max_shard_bytes;
      if (used_bytes > 0 && is_full && !is_adapter) files.emplace_back();
      plan_.size_bytes += size_bytes;
      files.back().size_bytes += size_bytes;
      files.back().entries.push_back(std::move(entry));
    }
    for (ExportPlan::WeightsFile& file : files) {
      // The widest types come first, so that all tensors are aligned.
      std::ranges::stable_sort(file.entries, std::greater(), [](const ExportPlan::Entry& entry) {
        return SizeBytes(entry.dtype);
      });
    }
    if (files.size() == 1) return;
    nlohmann::json index{{"metadata", {{"total_size", plan_.size_bytes}}}};
    for (size_t i = 0; i < files.size(); ++i) {
      files[i].name = ShardFileName(i + 1, files.size());
      for (const auto& entry : files[i].entries) index["weight_map"][entry.key] = files[i].name;
    }
    plan_.texts[kIndexFile] = index.dump(2) + "\n";
  }

  checkpoint::Reader& reader_;
  const ExportOptions& options_;
  absl::flat_hash_map<std::string, const StoredTensor*> by_name_;
  absl::flat_hash_map<std::string, const StoredTensor*> by_key_;
  std::vector<ExportPlan::Entry> entries_;
  ExportPlan plan_;
};

}  // namespace

absl::StatusOr<ExportPlan> PlanExport(checkpoint::Reader& reader, const ExportOptions& options) {
  return ExportPlanner(reader, options).Run();
}

}  // namespace zerod::cli
