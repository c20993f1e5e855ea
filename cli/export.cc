#include <algorithm>
#include <cstdio>
#include <functional>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "cli/checkpoints.h"
#include "cli/meter.h"
#include "client/cast.h"
#include "common/box_math.h"
#include "common/checkpoint/names.h"
#include "common/io/sequential_writer.h"

namespace zerod::cli {
namespace {

using checkpoint::StoredTensor;

constexpr char kSingleName[] = "model.safetensors";
constexpr char kIndexName[] = "model.safetensors.index.json";

struct Entry {
  std::string key;
  const StoredTensor* tensor = nullptr;
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
  uint64_t size_bytes = 0;
};

struct ShardFile {
  std::string name;
  std::vector<Entry> entries;
  uint64_t size_bytes = 0;
};

// A tied tensor is written under each of its names, so that no loader has to know of the tie.
std::vector<ShardFile> Arrange(const checkpoint::Reader& reader, const ExportOptions& options) {
  std::vector<ShardFile> shards(1);
  for (const StoredTensor& tensor : reader.tensors()) {
    if (!tensor.has_values()) continue;
    const v1::TensorSpec& spec = tensor.spec;
    Entry entry{.tensor = &tensor,
                .dtype = tensor.stored_dtype(),
                .shape = {spec.shape().begin(), spec.shape().end()}};
    if (spec.kind() != v1::TENSOR_KIND_BUFFER && IsTrainable(entry.dtype)) {
      entry.dtype = options.dtype.value_or(entry.dtype);
    }
    entry.size_bytes = Elements({.extent = entry.shape}) * SizeBytes(entry.dtype);
    for (int alias = -1; alias < spec.aliases_size(); ++alias) {
      // torch.compile wraps a module in another, which the model that loads this will not have.
      entry.key =
          absl::StrReplaceAll(alias < 0 ? spec.name() : spec.aliases(alias), {{"_orig_mod.", ""}});
      const uint64_t used_bytes = shards.back().size_bytes;
      if (used_bytes > 0 && used_bytes + entry.size_bytes > options.max_shard_bytes) {
        shards.emplace_back();
      }
      shards.back().entries.push_back(entry);
      shards.back().size_bytes += entry.size_bytes;
    }
  }
  for (size_t i = 0; i < shards.size(); ++i) {
    shards[i].name = shards.size() == 1
                         ? kSingleName
                         : absl::StrFormat("model-%05d-of-%05d.safetensors", i + 1, shards.size());
    // The widest first, so that all are aligned.
    std::stable_sort(
        shards[i].entries.begin(), shards[i].entries.end(),
        [](const Entry& a, const Entry& b) { return SizeBytes(a.dtype) > SizeBytes(b.dtype); });
  }
  return shards;
}

bool IsOfAnExport(const std::string& name) {
  unsigned number = 0;
  unsigned count = 0;
  const bool numbered = name.size() == sizeof("model-00000-of-00000.safetensors") - 1 &&
                        absl::SimpleAtoi(name.substr(6, 5), &number) &&
                        absl::SimpleAtoi(name.substr(15, 5), &count) &&
                        name == absl::StrFormat("model-%05d-of-%05d.safetensors", number, count);
  return numbered || name == kSingleName || name == kIndexName;
}

// No file gets its name before all are written, so a failure leaves an earlier export whole.
class Exporter {
 public:
  Exporter(checkpoint::Reader& reader, const io::Directory& out, uint64_t total_bytes)
      : reader_(reader), out_(out), total_bytes_(total_bytes) {}
  Exporter(const Exporter&) = delete;
  Exporter& operator=(const Exporter&) = delete;
  ~Exporter() {
    for (const std::string& name : names_) out_.Remove(Temporary(name)).IgnoreError();
  }

  absl::Status Run(const std::vector<ShardFile>& shards) {
    ZEROD_ASSIGN_OR_RETURN(const auto writer, io::SequentialWriter::Create());
    for (const ShardFile& shard : shards) ZEROD_RETURN_IF_ERROR(WriteShard(*writer, shard));
    if (shards.size() > 1) ZEROD_RETURN_IF_ERROR(WriteIndex(shards));
    // What a loader opens first goes first and comes last, so it never finds a mix of two exports.
    ZEROD_ASSIGN_OR_RETURN(std::vector<std::string> old, out_.List());
    std::reverse(old.begin(), old.end());
    for (const std::string& name : old) {
      const bool replaced_at_once = name == kSingleName && shards.size() == 1;
      if (IsOfAnExport(name) && !replaced_at_once) ZEROD_RETURN_IF_ERROR(out_.Remove(name));
    }
    for (const std::string& name : names_)
      ZEROD_RETURN_IF_ERROR(out_.Rename(Temporary(name), name));
    return out_.Sync();
  }

 private:
  std::string Temporary(const std::string& name) const {
    return checkpoint::TemporaryFileName(name, id_);
  }

  absl::StatusOr<io::File> Create(const std::string& name) {
    names_.push_back(name);
    return out_.CreateFile(Temporary(name));
  }

  absl::Status WriteShard(io::SequentialWriter& writer, const ShardFile& shard) {
    checkpoint::SafetensorsHeader header;
    for (const Entry& entry : shard.entries) header.Add(entry.key, entry.dtype, entry.shape);
    const std::string start = header.Bytes();
    ZEROD_ASSIGN_OR_RETURN(io::File created, Create(shard.name));
    ZEROD_ASSIGN_OR_RETURN(const size_t file,
                           writer.Add(std::move(created), start.size() + shard.size_bytes));
    ZEROD_RETURN_IF_ERROR(writer.Append(file, std::as_bytes(std::span(start))));
    for (const Entry& entry : shard.entries) {
      const DType stored = entry.tensor->stored_dtype();
      for (const checkpoint::Piece& piece : entry.tensor->slots.at(checkpoint::kMasterSlot)) {
        ZEROD_ASSIGN_OR_RETURN(std::span<const std::byte> values, reader_.Read(piece, stored));
        values = caster_.Cast(values, stored, entry.dtype);
        if (caster_.overflowed()) {
          return Refused("'", entry.key, "' has values beyond float16; export it as bfloat16");
        }
        ZEROD_RETURN_IF_ERROR(writer.Append(file, values));
        meter_.Show(done_bytes_ += values.size(), total_bytes_);
      }
    }
    return writer.Finish();
  }

  absl::Status WriteIndex(const std::vector<ShardFile>& shards) {
    nlohmann::json index{{"metadata", {{"total_size", total_bytes_}}}};
    for (const ShardFile& shard : shards) {
      for (const Entry& entry : shard.entries) index["weight_map"][entry.key] = shard.name;
    }
    ZEROD_ASSIGN_OR_RETURN(io::File file, Create(kIndexName));
    ZEROD_RETURN_IF_ERROR(file.Append(index.dump(2) + "\n"));
    return file.Sync();
  }

  checkpoint::Reader& reader_;
  const io::Directory& out_;
  const uint64_t total_bytes_;
  const std::string id_ = RandomId();
  std::vector<std::string> names_;
  client::Caster caster_;
  Meter meter_{"exporting"};
  uint64_t done_bytes_ = 0;
};

}  // namespace

absl::Status Export(const std::string& path, const ExportOptions& options) {
  ZEROD_ASSIGN_OR_RETURN(checkpoint::Reader reader, OpenCheckpoint(path));
  const std::vector<ShardFile> shards = Arrange(reader, options);
  uint64_t total_bytes = 0;
  for (const ShardFile& shard : shards) total_bytes += shard.size_bytes;
  ZEROD_ASSIGN_OR_RETURN(const io::Directory out,
                         io::Directory::Open(options.directory, io::Directory::IfMissing::kCreate));
  ZEROD_RETURN_IF_ERROR(Exporter(reader, out, total_bytes).Run(shards));
  const std::vector<StoredTensor>& tensors = reader.tensors();
  if (!std::all_of(tensors.begin(), tensors.end(), std::mem_fn(&StoredTensor::has_values))) {
    std::fputs(
        "zeroctl: the checkpoint was saved without frozen tensors, so the export lacks them\n",
        stderr);
  }
  std::puts(absl::StrCat("exported step ", reader.summary().progress.step(), " to ",
                         out.PathOf(shards.size() == 1 ? kSingleName : kIndexName), " (",
                         FormatBytes(total_bytes), ")")
                .c_str());
  return absl::OkStatus();
}

}  // namespace zerod::cli
