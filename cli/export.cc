#include <cmath>
#include <cstdio>
#include <vector>

#include "cli/checkpoints.h"
#include "cli/export_directory.h"
#include "cli/low_rank_update.h"
#include "cli/meter.h"
#include "client/cast.h"
#include "common/box_math.h"
#include "common/checkpoint/names.h"
#include "common/io/sequential_writer.h"
#include "common/status.h"

namespace zerod::cli {
namespace {

class WeightsWriter {
 public:
  WeightsWriter(checkpoint::Reader& reader, const ExportPlan& plan, ExportDirectory& out)
      : reader_(reader), plan_(plan), out_(out) {}

  absl::Status Run() {
    ZEROD_ASSIGN_OR_RETURN(writer_, io::SequentialWriter::Create());
    for (const ExportPlan::WeightsFile& file : plan_.weights) {
      ZEROD_RETURN_IF_ERROR(WriteFile(file));
    }
    return absl::OkStatus();
  }

 private:
  using Bytes = std::span<const std::byte>;

  absl::Status WriteFile(const ExportPlan::WeightsFile& planned) {
    checkpoint::SafetensorsHeader header;
    for (const auto& entry : planned.entries) {
      header.Add(entry.key, entry.dtype, entry.tensor->shape());
    }
    const std::string start = header.Bytes(out_.Note());
    ZEROD_ASSIGN_OR_RETURN(io::File created, out_.CreateFile(planned.name));
    ZEROD_ASSIGN_OR_RETURN(const size_t file,
                           writer_->Add(std::move(created), start.size() + planned.size_bytes));
    ZEROD_RETURN_IF_ERROR(writer_->Append(file, std::as_bytes(std::span(start))));
    for (const auto& entry : planned.entries) ZEROD_RETURN_IF_ERROR(WriteEntry(file, entry));
    return writer_->Finish();
  }

  absl::Status WriteEntry(size_t file, const ExportPlan::Entry& entry) {
    std::vector<LowRankUpdate> updates;
    for (const ExportPlan::Update& planned : entry.updates) {
      ZEROD_ASSIGN_OR_RETURN(LowRankUpdate update,
                             LowRankUpdate::Read(reader_, planned, *entry.tensor));
      updates.push_back(std::move(update));
    }
    size_t start = 0;
    for (const checkpoint::Piece& piece : entry.tensor->slots.at(kMasterSlot)) {
      DType dtype = entry.tensor->stored_dtype();
      ZEROD_ASSIGN_OR_RETURN(Bytes values, reader_.Read({&piece, dtype}, buffer_));
      if (!updates.empty()) {
        values = Merge(caster_.Cast(values, dtype, DType::kFloat32), updates, start);
        dtype = DType::kFloat32;
      }
      ZEROD_ASSIGN_OR_RETURN(values, dtype == DType::kComplex128 ? RoundComplex(values, entry)
                                                                 : Cast(values, dtype, entry));
      ZEROD_RETURN_IF_ERROR(writer_->Append(file, values));
      meter_.Show(done_bytes_ += values.size(), plan_.size_bytes);
      start += Elements(piece.box);
    }
    return absl::OkStatus();
  }

  Bytes Merge(Bytes values, const std::vector<LowRankUpdate>& updates, size_t start) {
    const std::span weights(reinterpret_cast<const float*>(values.data()),
                            values.size() / sizeof(float));
    floats_.assign(weights.begin(), weights.end());
    for (const LowRankUpdate& update : updates) update.AddTo(floats_, start);
    return std::as_bytes(std::span(floats_));
  }

  absl::StatusOr<Bytes> Cast(Bytes values, DType dtype, const ExportPlan::Entry& entry) {
    values = caster_.Cast(values, dtype, entry.dtype);
    if (!caster_.overflowed()) return values;
    return Refused("'", entry.key, "' has values beyond float16; export it as bfloat16");
  }

  absl::StatusOr<Bytes> RoundComplex(Bytes values, const ExportPlan::Entry& entry) {
    floats_.clear();
    for (const double part : std::span(reinterpret_cast<const double*>(values.data()),
                                       values.size() / sizeof(double))) {
      if (std::isinf(floats_.emplace_back(static_cast<float>(part))) && std::isfinite(part)) {
        return Refused("'", entry.key, "' has values beyond complex64");
      }
    }
    return std::as_bytes(std::span(floats_));
  }

  checkpoint::Reader& reader_;
  checkpoint::Reader::Buffer buffer_;
  const ExportPlan& plan_;
  ExportDirectory& out_;
  std::unique_ptr<io::SequentialWriter> writer_;
  client::Caster caster_;
  std::vector<float> floats_;
  Meter meter_{"exporting"};
  uint64_t done_bytes_ = 0;
};

}  // namespace

absl::Status Export(const std::string& path, const ExportOptions& options) {
  ZEROD_ASSIGN_OR_RETURN(checkpoint::Reader reader, OpenCheckpoint(path));
  ZEROD_ASSIGN_OR_RETURN(const ExportPlan plan, PlanExport(reader, options));
  ZEROD_ASSIGN_OR_RETURN(io::Directory directory,
                         io::Directory::Open(options.directory, io::Directory::IfMissing::kCreate));
  ExportDirectory out(std::move(directory), plan.texts);
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> kept, out.Prepare());
  ZEROD_RETURN_IF_ERROR(WeightsWriter(reader, plan, out).Run());
  ZEROD_RETURN_IF_ERROR(out.Commit());
  for (const std::string& name : kept) {
    std::fprintf(stderr, "zeroctl: %s is yours, so it stays in place of the checkpoint's\n",
                 out.PathOf(name).c_str());
  }
  if (plan.lacks_frozen) {
    std::fputs(
        "zeroctl: the checkpoint was saved without frozen tensors, so the export lacks them\n",
        stderr);
  }
  std::puts(absl::StrCat("exported step ", reader.summary().progress.step(), " to ",
                         out.PathOf(plan.weights.size() == 1 ? plan.weights[0].name : kIndexFile),
                         " (", FormatBytes(plan.size_bytes), ")")
                .c_str());
  return absl::OkStatus();
}

}  // namespace zerod::cli
