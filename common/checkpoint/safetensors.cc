#include "common/checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "common/box_math.h"
#include "common/checkpoint/json.h"

namespace zerod::checkpoint {
namespace {

// These are in the order of DType. safetensors lacks C128, so that one is only read.
constexpr std::array kDTypeCodes{
    "F32",  "BF16", "F16",  "F64",     "I8",      "U8",          "I16",         "I32",    "I64",
    "BOOL", "C64",  "C128", "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0"};
// The limit of the safetensors library.
constexpr uint64_t kMaxHeaderBytes = 100'000'000;

SafetensorsEntry ParseEntry(const json::Value& entry, uint64_t data_start) {
  const auto* const code =
      std::find(kDTypeCodes.begin(), kDTypeCodes.end(), json::Text(entry, "dtype"));
  if (code == kDTypeCodes.end()) throw json::Malformed("a dtype is unknown");
  const std::vector<int64_t> range = json::Counts(entry, "data_offsets");
  if (range.size() != 2 || range[0] > range[1]) throw json::Malformed("offsets are out of order");
  return {.dtype = static_cast<DType>(code - kDTypeCodes.begin() + 1),
          .shape = json::Counts(entry, "shape"),
          .offset_bytes = data_start + range[0],
          .size_bytes = static_cast<uint64_t>(range[1] - range[0])};
}

constexpr absl::StatusCode kDamaged = absl::StatusCode::kDataLoss;

absl::StatusOr<std::string> ReadHeaderText(const io::File& file) {
  ZEROD_ASSIGN_OR_RETURN(const uint64_t file_bytes, file.SizeBytes());
  uint64_t header_bytes = 0;
  ZEROD_RETURN_IF_ERROR(file.Read(0, std::as_writable_bytes(std::span(&header_bytes, 1))));
  if (header_bytes > std::min(kMaxHeaderBytes, file_bytes - sizeof(header_bytes))) {
    return Fail(kDamaged, file.path(), " is truncated or damaged: its header does not fit in it");
  }
  return file.ReadText(sizeof(header_bytes), header_bytes);
}

}  // namespace

StoredForm StoredForm::Of(DType dtype, std::vector<int64_t> shape) {
  if (dtype != DType::kComplex128) return {dtype, std::move(shape)};
  shape.push_back(2);
  return {DType::kFloat64, std::move(shape)};
}

void SafetensorsHeader::Add(const std::string& key, DType dtype,
                            const std::vector<int64_t>& shape) {
  const uint64_t start = data_bytes_;
  data_bytes_ += Elements({.extent = shape}) * SizeBytes(dtype);
  const StoredForm form = StoredForm::Of(dtype, shape);
  const json::Value entry{{"dtype", kDTypeCodes.at(static_cast<size_t>(form.dtype) - 1)},
                          {"shape", form.shape},
                          {"data_offsets", {start, data_bytes_}}};
  absl::StrAppend(&entries_, ",", json::Dump(key), ":", json::Dump(entry));
}

std::string SafetensorsHeader::Bytes(const std::string& note) const {
  json::Value metadata{{"format", "pt"}};
  if (!note.empty()) metadata["zerod"] = note;
  uint64_t size = 0;
  std::string bytes = absl::StrCat(std::string(sizeof(size), 0), R"({"__metadata__":)",
                                   json::Dump(metadata), entries_, "}");
  bytes.resize(AlignUp(bytes.size(), kPieceAlignmentBytes), ' ');
  size = bytes.size() - sizeof(size);
  std::memcpy(bytes.data(), &size, sizeof(size));
  return bytes;
}

absl::StatusOr<SafetensorsIndex> ReadSafetensorsIndex(const io::File& file) {
  ZEROD_ASSIGN_OR_RETURN(const uint64_t file_bytes, file.SizeBytes());
  ZEROD_ASSIGN_OR_RETURN(const std::string text, ReadHeaderText(file));
  const uint64_t data_start = sizeof(uint64_t) + text.size();
  SafetensorsIndex index;
  uint64_t end = data_start;
  ZEROD_RETURN_IF_ERROR(json::Parse(text, file.path(), [&](const json::Value& header) {
    for (const auto& item : header.items()) {
      if (item.key() == "__metadata__") continue;
      const SafetensorsEntry& entry = index[item.key()] = ParseEntry(item.value(), data_start);
      end = std::max(end, entry.offset_bytes + entry.size_bytes);
    }
    return absl::OkStatus();
  }));
  if (end == file_bytes) return index;
  return Fail(kDamaged, file.path(), end > file_bytes ? " is truncated" : " is damaged",
              ": it has ", file_bytes, " bytes, but should have ", end);
}

absl::StatusOr<std::string> ReadSafetensorsNote(const io::File& file) {
  ZEROD_ASSIGN_OR_RETURN(const std::string text, ReadHeaderText(file));
  std::string note;
  ZEROD_RETURN_IF_ERROR(json::Parse(text, file.path(), [&](const json::Value& header) {
    note = header.value("__metadata__", json::Value::object()).value("zerod", "");
    return absl::OkStatus();
  }));
  return note;
}

}  // namespace zerod::checkpoint
