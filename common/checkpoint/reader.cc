#include "common/checkpoint/reader.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "common/box_math.h"
#include "common/checkpoint/names.h"
#include "common/hash.h"

namespace zerod::checkpoint {
namespace {

// This much is still in the CPU's cache when it is hashed.
constexpr size_t kBlockBytes = 512 << 10;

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

size_t TypedPiece::SizeBytes() const { return Elements(piece->box) * zerod::SizeBytes(dtype); }

absl::StatusOr<Reader> Reader::Open(const std::string& path) {
  ZEROD_ASSIGN_OR_RETURN(io::Directory directory, io::Directory::Open(path));
  absl::StatusOr<Manifest> manifest = ReadManifest(directory);
  if (absl::IsNotFound(manifest.status())) return ExplainMissingManifest(directory);
  if (!manifest.ok()) return manifest.status();
  return Reader(std::move(directory), *std::move(manifest));
}

absl::StatusOr<std::shared_ptr<const Reader::DataFile>> Reader::Find(
    const std::string& name) const {
  constexpr size_t kMaxOpenFiles = 256;
  std::map<std::string, std::shared_ptr<const DataFile>> closing;
  {
    absl::MutexLock lock(&files_->mutex);
    if (const auto found = files_->by_name.find(name); found != files_->by_name.end()) {
      return found->second;
    }
    if (files_->by_name.size() >= kMaxOpenFiles) closing.swap(files_->by_name);
  }
  ZEROD_ASSIGN_OR_RETURN(io::File file, directory_.OpenFile(name));
  ZEROD_ASSIGN_OR_RETURN(SafetensorsIndex index, ReadSafetensorsIndex(file));
  const auto opened = std::make_shared<const DataFile>(DataFile{std::move(file), std::move(index)});
  absl::MutexLock lock(&files_->mutex);
  return files_->by_name.emplace(name, opened).first->second;
}

absl::Status Reader::Stream(const TypedPiece& typed, std::span<std::byte> buffer) const {
  const Piece& piece = *typed.piece;
  const DType dtype = typed.dtype;
  ZEROD_ASSIGN_OR_RETURN(const std::shared_ptr<const DataFile> data, Find(piece.file));
  const auto damaged = [&](const char* how) {
    return Fail(absl::StatusCode::kDataLoss, data->file.path(), " is damaged: '",
                absl::Utf8SafeCHexEscape(piece.key.substr(0, 1000)), "' ", how);
  };
  const auto entry = data->index.find(piece.key);
  if (entry == data->index.end()) return damaged("is missing");
  const size_t size_bytes = typed.SizeBytes();
  const auto is = [&](const StoredForm& form) {
    return entry->second.dtype == form.dtype && entry->second.shape == form.shape;
  };
  const bool fits = is({dtype, piece.box.extent}) || is(StoredForm::Of(dtype, piece.box.extent));
  if (!fits || entry->second.size_bytes != size_bytes) {
    return damaged("has another shape or dtype than the manifest says");
  }
  Hasher hasher;
  for (size_t done = 0; done < size_bytes; done += kBlockBytes) {
    const std::span block =
        buffer.subspan(done % buffer.size(), std::min(kBlockBytes, size_bytes - done));
    ZEROD_RETURN_IF_ERROR(data->file.Read(entry->second.offset_bytes + done, block));
    hasher.Add(block.data(), block.size());
  }
  return hasher.Finish() == piece.checksum ? absl::OkStatus() : damaged("fails its checksum");
}

absl::StatusOr<std::span<const std::byte>> Reader::Read(const TypedPiece& piece,
                                                        Buffer& buffer) const {
  buffer.resize(std::max(buffer.size(), piece.SizeBytes()));
  const std::span values(buffer.data(), piece.SizeBytes());
  ZEROD_RETURN_IF_ERROR(Stream(piece, values));
  return values;
}

absl::Status Reader::Check(const TypedPiece& piece, Buffer& buffer) const {
  buffer.resize(kBlockBytes);
  return Stream(piece, buffer);
}

absl::StatusOr<std::string> Reader::ReadState(const Piece& piece) const {
  const TypedPiece bytes{&piece, DType::kUInt8};
  std::string state(bytes.SizeBytes(), 0);
  ZEROD_RETURN_IF_ERROR(Stream(bytes, std::as_writable_bytes(std::span(state))));
  return state;
}

std::vector<TypedPiece> Reader::Pieces(bool masters_only) const {
  std::vector<TypedPiece> all;
  for (const StoredTensor& tensor : tensors()) {
    for (const auto& [slot, pieces] : tensor.slots) {
      if (masters_only && slot != kMasterSlot) continue;
      for (const Piece& piece : pieces) all.push_back({&piece, tensor.stored_dtype()});
    }
  }
  return all;
}

uint64_t Reader::SizeBytes(bool masters_only) const {
  uint64_t bytes = 0;
  for (const TypedPiece& piece : Pieces(masters_only)) bytes += piece.SizeBytes();
  return bytes;
}

absl::Status Reader::Verify(const std::function<void(size_t)>& done) const {
  ZEROD_RETURN_IF_ERROR(VerifyStates());
  Buffer buffer;
  for (const TypedPiece& piece : Pieces(/*masters_only=*/false)) {
    ZEROD_RETURN_IF_ERROR(Check(piece, buffer));
    done(piece.SizeBytes());
  }
  return absl::OkStatus();
}

absl::Status Reader::VerifyStates() const {
  ZEROD_RETURN_IF_ERROR(ReadState(summary().client_state).status());
  ZEROD_RETURN_IF_ERROR(ReadState(summary().user_state).status());
  return summary().description ? ReadState(*summary().description).status() : absl::OkStatus();
}

}  // namespace zerod::checkpoint
