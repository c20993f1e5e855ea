#include "common/checkpoint/part_writer.h"

#include <vector>

#include "absl/time/clock.h"
#include "common/checkpoint/names.h"
#include "common/checkpoint/safetensors.h"
#include "common/checkpoint/sizes.h"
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
      : layout_(layout),
        command_(command),
        source_(source),
        files_(1 + layout.rule().slots_size()) {
    part_.set_part(command.part());
    size_t run_bytes = 0;
    for (const ChunkName& name : source.chunks) {
      const TensorLayout& tensor = layout.tensors()[name.tensor];
      const int arrays = ArraysOf(layout, tensor, command.without_frozen());
      if (arrays == 0) continue;
      const size_t bytes = SavedBytes(tensor, tensor.ChunkElements(name.chunk));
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
      chunks_.push_back({name, arrays, bytes, &range});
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
    ZEROD_ASSIGN_OR_RETURN(
        mark_, WriterMark::Create(checkpoint, part_.part(), command_.destination().id()));
    ZEROD_ASSIGN_OR_RETURN(
        writer_,
        SequentialWriter::Create(source_.has_spare_memory ? SequentialWriter::kAmpleBuffers
                                                          : SequentialWriter::kFewestBuffers));
    ZEROD_ASSIGN_OR_RETURN(window_, Mapping::Private(source_.window_bytes));
    part_.clear_file_bytes();
    for (size_t index = 0; index < files_.size(); ++index) {
      ZEROD_RETURN_IF_ERROR(StartFile(checkpoint, static_cast<int>(index)));
    }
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
      for (size_t index = 0; index < files_.size(); ++index) {
        ZEROD_RETURN_IF_ERROR(Copy(rest.first(count), static_cast<int>(index)));
      }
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
    int arrays = 0;
    size_t bytes = 0;
    v1::Part::Range* range = nullptr;
  };
  struct DataFile {
    size_t number = 0;
    Hasher hasher;
  };

  // File 0 has the masters, and the others a slot each.
  static ArrayId ArrayOf(int index) { return kMaster + index; }

  absl::Status StartFile(const io::Directory& checkpoint, int index) {
    SafetensorsHeader header;
    for (const v1::Part::Range& range : part_.ranges()) {
      const TensorLayout& tensor = layout_.tensors()[range.tensor()];
      if (index >= ArraysOf(layout_, tensor, command_.without_frozen())) continue;
      const Box box = tensor.RangeBox(range.first_chunk(), range.chunks());
      header.Add(PieceKey(tensor, box), ArrayDType(tensor, kMaster), box.extent);
    }
    const std::string start = header.Bytes();
    part_.add_file_bytes(header.empty() ? 0 : start.size() + header.data_bytes());
    if (header.empty()) return absl::OkStatus();
    ZEROD_ASSIGN_OR_RETURN(io::File file, checkpoint.CreateFile(DataFileName(
                                              SlotName(layout_, ArrayOf(index)), part_.part(),
                                              command_.destination().id())));
    ZEROD_ASSIGN_OR_RETURN(files_[index].number,
                           writer_->Add(std::move(file), part_.file_bytes(index)));
    return writer_->Append(files_[index].number, std::as_bytes(std::span(start)));
  }

  absl::Status Copy(std::span<const Chunk> chunks, int index) {
    std::vector<PartSource::Target> targets;
    size_t offset = 0;
    for (const Chunk& chunk : chunks) {
      if (index >= chunk.arrays) continue;
      targets.push_back({chunk.name, window_.bytes().subspan(offset, chunk.bytes)});
      offset += AlignUp(chunk.bytes, kPieceAlignmentBytes);
    }
    if (targets.empty()) return absl::OkStatus();
    ZEROD_RETURN_IF_ERROR(source_.read(ArrayOf(index), targets));
    DataFile& file = files_[index];
    auto target = targets.begin();
    for (const Chunk& chunk : chunks) {
      if (index >= chunk.arrays) continue;
      const std::span<const std::byte> values = (target++)->bytes;
      file.hasher.Add(values.data(), values.size());
      if (chunk.name.chunk + 1 == chunk.range->first_chunk() + chunk.range->chunks()) {
        chunk.range->add_checksums(file.hasher.Finish());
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
  std::vector<DataFile> files_;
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
