#include "common/checkpoint/reader.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "common/box_math.h"
#include "common/checkpoint/names.h"
#include "common/hash.h"

namespace zerod::checkpoint {
namespace {

absl::Status ExplainMissingManifest(const io::Directory& directory) {
  const std::vector<std::string> names = directory.List().value_or(std::vector<std::string>());
  const auto has = [&](const auto& is) { return std::any_of(names.begin(), names.end(), is); };
  if (has([](const std::string& name) { return name.ends_with("_model_states.pt"); })) {
    return Refused(directory.path(),
                   " is DeepSpeed's checkpoint, which only engine.load_checkpoint reads");
  }
  const bool begun = has([](const std::string& name) { return SaveIdOf(name).has_value(); });
  return Fail(absl::StatusCode::kNotFound, directory.path(), " has no ", kManifestName,
              begun ? ": its save did not finish" : ", so it is no checkpoint");
}

}  // namespace

absl::StatusOr<Reader> Reader::Open(const std::string& path) {
  ZEROD_ASSIGN_OR_RETURN(io::Directory directory, io::Directory::Open(path));
  absl::StatusOr<Manifest> manifest = ReadManifest(directory);
  if (absl::IsNotFound(manifest.status())) return ExplainMissingManifest(directory);
  if (!manifest.ok()) return manifest.status();
  return Reader(std::move(directory), *std::move(manifest));
}

absl::StatusOr<const Reader::DataFile*> Reader::Find(const std::string& name) {
  constexpr size_t kMaxOpenFiles = 256;
  if (const auto found = files_.find(name); found != files_.end()) return &found->second;
  if (files_.size() == kMaxOpenFiles) files_.clear();
  ZEROD_ASSIGN_OR_RETURN(io::File file, directory_.OpenFile(name));
  ZEROD_ASSIGN_OR_RETURN(SafetensorsIndex index, ReadSafetensorsIndex(file));
  return &files_.emplace(name, DataFile{std::move(file), std::move(index)}).first->second;
}

absl::StatusOr<std::span<const std::byte>> Reader::Read(const Piece& piece, DType dtype) {
  ZEROD_ASSIGN_OR_RETURN(const DataFile* data, Find(piece.file));
  const auto damaged = [&](const char* how) {
    return Fail(absl::StatusCode::kDataLoss, data->file.path(), " is damaged: '",
                absl::Utf8SafeCHexEscape(piece.key.substr(0, 1000)), "' ", how);
  };
  const auto entry = data->index.find(piece.key);
  if (entry == data->index.end()) return damaged("is missing");
  const size_t size_bytes = Elements(piece.box) * zerod::SizeBytes(dtype);
  const auto is = [&](const StoredForm& form) {
    return entry->second.dtype == form.dtype && entry->second.shape == form.shape;
  };
  const bool fits = is({dtype, piece.box.extent}) || is(StoredForm::Of(dtype, piece.box.extent));
  if (!fits || entry->second.size_bytes != size_bytes) {
    return damaged("has another shape or dtype than the manifest says");
  }
  values_.resize(std::max(values_.size(), size_bytes));
  const std::span values(values_.data(), size_bytes);
  ZEROD_RETURN_IF_ERROR(data->file.Read(entry->second.offset_bytes, values));
  if (Hash(values.data(), size_bytes) != piece.checksum) return damaged("fails its checksum");
  return values;
}

absl::StatusOr<std::string> Reader::ReadState(const Piece& piece) {
  ZEROD_ASSIGN_OR_RETURN(const std::span<const std::byte> bytes, Read(piece, DType::kUInt8));
  return bytes.empty() ? std::string()
                       : std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

uint64_t Reader::SizeBytes(bool masters_only) const {
  uint64_t bytes = 0;
  for (const StoredTensor& tensor : tensors()) {
    const size_t slots =
        masters_only ? std::min<size_t>(tensor.slots.size(), 1) : tensor.slots.size();
    bytes += slots * tensor.elements() * zerod::SizeBytes(tensor.stored_dtype());
  }
  return bytes;
}

absl::Status Reader::Verify(const std::function<void(size_t)>& done) {
  ZEROD_RETURN_IF_ERROR(VerifyStates());
  return ForEachPiece(/*masters_only=*/false, [&](const Piece& piece, DType dtype) -> absl::Status {
    ZEROD_ASSIGN_OR_RETURN(const auto values, Read(piece, dtype));
    done(values.size());
    return absl::OkStatus();
  });
}

absl::Status Reader::VerifyStates() {
  ZEROD_RETURN_IF_ERROR(ReadState(summary().client_state).status());
  ZEROD_RETURN_IF_ERROR(ReadState(summary().user_state).status());
  return summary().description ? ReadState(*summary().description).status() : absl::OkStatus();
}

absl::Status Reader::ForEachPiece(
    bool masters_only, const std::function<absl::Status(const Piece&, DType)>& visit) const {
  for (const StoredTensor& tensor : tensors()) {
    for (const auto& [slot, pieces] : tensor.slots) {
      if (masters_only && slot != kMasterSlot) continue;
      for (const Piece& piece : pieces) ZEROD_RETURN_IF_ERROR(visit(piece, tensor.stored_dtype()));
    }
  }
  return absl::OkStatus();
}

}  // namespace zerod::checkpoint
