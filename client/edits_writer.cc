#include "client/edits_writer.h"

#include <utility>

#include "client/convert.h"
#include "common/checkpoint/names.h"
#include "common/checkpoint/safetensors.h"
#include "common/hash.h"
#include "common/protocol.h"

namespace zerod::client {
namespace {

// The marks of the daemons' parts have lower numbers.
constexpr uint32_t kFirstEditsPart = 1'000'000;

DType StoredDType(const v1::TensorSpec& spec) {
  return checkpoint::StoredTensor{spec}.stored_dtype();
}

// The pieces have no file and no checksum yet.
std::vector<checkpoint::Piece> CutIntoPieces(const TensorLayout& tensor) {
  constexpr int64_t kMostChunks = checkpoint::kMaxPieceBytes / kFrameBytes;
  std::vector<checkpoint::Piece> pieces;
  for (int64_t first = 0, count = 0; first < tensor.chunks(); first += count) {
    count = 1;
    while (count < kMostChunks && first + count < tensor.chunks() &&
           tensor.ContinuesBox(first + count))
      ++count;
    const Box box = tensor.RangeBox(first, count);
    pieces.push_back({.key = checkpoint::PieceKey(tensor, box), .box = box});
  }
  return pieces;
}

}  // namespace

absl::StatusOr<std::unique_ptr<EditsWriter>> EditsWriter::Create(
    const JobMap& job, std::span<const SavedTensor> tensors) {
  std::unique_ptr<EditsWriter> writer(new EditsWriter());
  JobSpec given;
  for (const SavedTensor& tensor : tensors) given.tensors.push_back(tensor.spec);
  v1::JobSpec spec = job.spec;
  *spec.mutable_tensors() = ToProto(given).tensors();
  writer->has_other_tensors_ = spec.tensors_size() != job.spec.tensors_size();
  for (int index = 0; index < spec.tensors_size(); ++index) {
    const SavedTensor& tensor = tensors[index];
    v1::TensorSpec& saved = *spec.mutable_tensors(index);
    if (tensor.source >= 0 && tensor.source < job.spec.tensors_size()) {
      const v1::TensorSpec named = std::exchange(saved, job.spec.tensors(tensor.source));
      writer->has_other_tensors_ |= named.name() != saved.name();
      saved.set_name(named.name());
      *saved.mutable_aliases() = named.aliases();
    } else if (tensor.source == -1 && tensor.is_edited &&
               tensor.spec.kind != TensorKind::kTrainable) {
      writer->has_other_tensors_ = true;
    } else {
      return Invalid("'", tensor.spec.name,
                     "' needs a source in the job, or must be edited and not trainable");
    }
  }
  ZEROD_ASSIGN_OR_RETURN(const Layout layout, Layout::Create(spec));
  for (int index = 0; index < spec.tensors_size(); ++index) {
    writer->tensors_.push_back({spec.tensors(index), tensors[index].source});
    if (!tensors[index].is_edited) continue;
    writer->tensors_.back().master = CutIntoPieces(layout.tensors()[index]);
    writer->edited_.push_back(index);
  }
  return writer;
}

void EditsWriter::SetDestination(const v1::Destination& destination, uint64_t member_id) {
  destination_ = destination;
  part_ = kFirstEditsPart + member_id % kFirstEditsPart;
  file_name_ = checkpoint::DataFileName("edits", member_id % kFirstEditsPart, destination.id());
}

absl::Status EditsWriter::Put(std::span<const std::byte> values, Storage& storage) {
  checkpoint::OwnTensor& tensor = tensors_[edited_[written_]];
  const size_t element_bytes = SizeBytes(StoredDType(tensor.spec));
  if (values.size() != checkpoint::StoredTensor{tensor.spec}.elements() * element_bytes) {
    return Invalid("the values of '", tensor.spec.name(), "' have the wrong size");
  }
  if (written_ == 0) ZEROD_RETURN_IF_ERROR(Begin(storage));
  for (checkpoint::Piece& piece : *tensor.master) {
    const std::span<const std::byte> bytes = values.first(Elements(piece.box) * element_bytes);
    values = values.subspan(bytes.size());
    piece.file = file_name_;
    piece.checksum = Hash(bytes.data(), bytes.size());
    ZEROD_RETURN_IF_ERROR(Use(storage, [copy = std::vector(bytes.begin(), bytes.end())](
                                           Files& files) { return files.values->Append(copy); }));
  }
  if (written_ + 1 == edited_.size()) {
    ZEROD_RETURN_IF_ERROR(Use(storage, [](Files& files) {
      ZEROD_RETURN_IF_ERROR(std::exchange(files.values, std::nullopt)->Sync());
      return files.folder->Sync();
    }));
  }
  ++written_;
  return absl::OkStatus();
}

absl::Status EditsWriter::Begin(Storage& storage) {
  checkpoint::SafetensorsHeader header;
  for (const uint32_t index : edited_) {
    for (const checkpoint::Piece& piece : *tensors_[index].master) {
      header.Add(piece.key, StoredDType(tensors_[index].spec), piece.box.extent);
    }
  }
  files_ = ShareOpenFiles(Files());
  return Use(storage,
             [destination = destination_, part = part_, name = file_name_,
              start = header.Bytes()](Files& files) -> absl::Status {
               constexpr auto kCreate = io::Directory::IfMissing::kCreate;
               ZEROD_ASSIGN_OR_RETURN(const io::Directory directory,
                                      io::Directory::Open(destination.directory(), kCreate));
               ZEROD_ASSIGN_OR_RETURN(files.folder, directory.Child(destination.tag(), kCreate));
               ZEROD_ASSIGN_OR_RETURN(
                   files.mark, checkpoint::CreateWriterMark(*files.folder, part, destination.id()));
               ZEROD_ASSIGN_OR_RETURN(files.values, files.folder->CreateFile(name));
               return files.values->Append(start);
             });
}

absl::Status EditsWriter::Use(Storage& storage, std::function<absl::Status(Files&)> work) {
  absl::Status status =
      storage.Call([files = files_, work = std::move(work)] { return work(*files); });
  if (absl::IsCancelled(status) || absl::IsDeadlineExceeded(status)) files_.reset();
  return status;
}

void EditsWriter::ReleaseMark() {
  if (files_) files_->mark.reset();
}

void EditsWriter::Remove() {
  if (!files_ || !files_->folder) return;
  files_->values.reset();
  files_->mark.reset();
  files_->folder->Remove(file_name_).IgnoreError();
}

}  // namespace zerod::client
