#include "common/checkpoint/part_writer.h"

#include <deque>
#include <optional>
#include <vector>

#include "absl/time/clock.h"
#include "common/checkpoint/names.h"
#include "common/checkpoint/safetensors.h"
#include "common/checkpoint/save_plan.h"
#include "common/footprint.h"
#include "common/hash.h"
#include "common/io/sequential_writer.h"

namespace zerod::checkpoint {
namespace {

using io::SequentialWriter;
static_assert(SequentialWriter::kFewestBuffers * SequentialWriter::kBufferBytes + kFrameBytes <=
              kSaveFootprintBytes);

constexpr absl::Duration kReportPeriod = absl::Milliseconds(200);

class PartWriter {
 public:
  PartWriter(const Layout& layout, const v1::WritePart& command, const PartSource& source)
      : layout_(layout), command_(command), source_(source) {
    for (const std::string& slot : FileSlots(layout)) files_.emplace_back().slot = slot;
    part_.set_part(command.part());
    size_t run_bytes = 0;
    for (const ChunkName& name : source.chunks) {
      const TensorLayout& tensor = layout.tensors()[name.tensor];
      if (!IsSaved(tensor, command.without_frozen())) continue;
      // No slot is larger than the master.
      const size_t bytes = BytesOf(name, kMaster);
      if (chunks_.empty() || chunks_.back().name.tensor != name.tensor ||
          chunks_.back().name.chunk + 1 != name.chunk || !tensor.ContinuesBox(name.chunk) ||
          run_bytes + bytes > kMaxPieceBytes) {
        v1::Part::Range& range = *part_.add_ranges();
        range.set_tensor(name.tensor);
        range.set_first_chunk(name.chunk);
        run_bytes = 0;
      }
      v1::Part::Range& range = *part_.mutable_ranges()->rbegin();
      range.set_chunks(range.chunks() + 1);
      run_bytes += bytes;
      chunks_.push_back({name, bytes, &range});
    }
  }

  absl::StatusOr<io::Directory> Start(const io::Directory& directory) {
    ZEROD_ASSIGN_OR_RETURN(
        io::Directory checkpoint,
        directory.Child(command_.destination().tag(), io::Directory::IfMissing::kCreate));
    ZEROD_ASSIGN_OR_RETURN(const bool is_taken, checkpoint.Has(kManifestName));
    if (!command_.replace() && is_taken) {
      return Fail(absl::StatusCode::kAlreadyExists, checkpoint.path(),
                  " holds a checkpoint already");
    }
    ZEROD_ASSIGN_OR_RETURN(mark_,
                           CreateWriterMark(checkpoint, part_.part(), command_.destination().id()));
    const size_t buffers = source_.has_spare_memory ? SequentialWriter::kAmpleBuffers
                                                    : SequentialWriter::kFewestBuffers;
    ZEROD_ASSIGN_OR_RETURN(writer_, SequentialWriter::Create(buffers, files_.size()));
    ZEROD_ASSIGN_OR_RETURN(window_, Mapping::Private(source_.window_bytes));
    part_.clear_file_bytes();
    for (DataFile& file : files_) ZEROD_RETURN_IF_ERROR(StartFile(checkpoint, file));
    return checkpoint;
  }

  absl::StatusOr<WrittenPart> Write(const io::Directory& checkpoint) {
    absl::Time reported = absl::Now();
    for (std::span<const Chunk> rest = chunks_; !rest.empty();) {
      size_t count = 0;
      for (size_t bytes = 0; count < rest.size(); ++count) {
        if ((bytes += AlignUp(rest[count].bytes, kPieceAlignmentBytes)) > source_.window_bytes)
          break;
      }
      for (DataFile& file : files_) ZEROD_RETURN_IF_ERROR(Copy(rest.first(count), file));
      rest = rest.subspan(count);
      if (absl::Now() - reported < kReportPeriod && !rest.empty()) continue;
      source_.report(done_bytes_);
      reported = absl::Now();
    }
    ZEROD_RETURN_IF_ERROR(writer_->Finish());
    ZEROD_RETURN_IF_ERROR(checkpoint.Sync());
    return WrittenPart{std::move(part_), std::move(mark_)};
  }

 private:
  struct Chunk {
    ChunkName name;
    size_t bytes = 0;
    v1::Part::Range* range = nullptr;
  };
  struct DataFile {
    std::string slot;
    size_t number = 0;
    Hasher hasher;
  };

  size_t BytesOf(const ChunkName& name, ArrayId array) const {
    const TensorLayout& tensor = layout_.tensors()[name.tensor];
    return tensor.ChunkElements(name.chunk) * SizeBytes(ArrayDType(tensor, array));
  }

  absl::Status StartFile(const io::Directory& checkpoint, DataFile& file) {
    SafetensorsHeader header;
    for (const v1::Part::Range& range : part_.ranges()) {
      const TensorLayout& tensor = layout_.tensors()[range.tensor()];
      const std::optional<ArrayId> array = FindArray(tensor, file.slot);
      if (!array) continue;
      const Box box = tensor.RangeBox(range.first_chunk(), range.chunks());
      header.Add(PieceKey(tensor, box), ArrayDType(tensor, *array), box.extent);
    }
    const std::string start = header.Bytes();
    const uint64_t file_bytes = header.empty() ? 0 : start.size() + header.data_bytes();
    part_.add_file_bytes(file_bytes);
    if (header.empty()) return absl::OkStatus();
    const std::string name = DataFileName(file.slot, part_.part(), command_.destination().id());
    ZEROD_ASSIGN_OR_RETURN(io::File created, checkpoint.CreateFile(name));
    ZEROD_ASSIGN_OR_RETURN(file.number, writer_->Add(std::move(created), file_bytes));
    return writer_->Append(file.number, std::as_bytes(std::span(start)));
  }

  absl::Status Copy(std::span<const Chunk> chunks, DataFile& file) {
    std::vector<PartSource::Target> targets;
    std::vector<v1::Part::Range*> ranges;
    size_t offset = 0;
    for (const Chunk& chunk : chunks) {
      const std::optional<ArrayId> array =
          FindArray(layout_.tensors()[chunk.name.tensor], file.slot);
      if (!array) continue;
      const size_t bytes = BytesOf(chunk.name, *array);
      targets.push_back({chunk.name, *array, window_.bytes().subspan(offset, bytes)});
      ranges.push_back(chunk.range);
      offset += AlignUp(bytes, kPieceAlignmentBytes);
    }
    if (targets.empty()) return absl::OkStatus();
    ZEROD_RETURN_IF_ERROR(source_.read(file.slot, targets));
    for (size_t i = 0; i < targets.size(); ++i) {
      const std::span<const std::byte> values = targets[i].bytes;
      file.hasher.Add(values.data(), values.size());
      if (targets[i].chunk.chunk + 1 == ranges[i]->first_chunk() + ranges[i]->chunks()) {
        ranges[i]->add_checksums(file.hasher.Finish());
      }
      ZEROD_RETURN_IF_ERROR(writer_->Append(file.number, values));
      done_bytes_ += values.size();
    }
    return absl::OkStatus();
  }

  const Layout& layout_;
  const v1::WritePart& command_;
  const PartSource& source_;
  v1::Part part_;
  WriterMark mark_;
  std::vector<Chunk> chunks_;
  std::deque<DataFile> files_;
  Mapping window_;
  std::unique_ptr<SequentialWriter> writer_;
  uint64_t done_bytes_ = 0;
};

}  // namespace

absl::StatusOr<WrittenPart> WritePart(const io::Directory& directory, const Layout& layout,
                                      const v1::WritePart& command, const PartSource& source) {
  // Earlier saves that discard their files also remove the folder, for as long as it is empty.
  constexpr int kTries = 8;
  PartWriter writer(layout, command, source);
  absl::StatusOr<io::Directory> checkpoint = writer.Start(directory);
  for (int tries = 1; tries < kTries && absl::IsNotFound(checkpoint.status()); ++tries) {
    checkpoint = writer.Start(directory);
  }
  ZEROD_RETURN_IF_ERROR(checkpoint.status());
  return writer.Write(*checkpoint);
}

}  // namespace zerod::checkpoint
