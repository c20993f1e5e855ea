#include "common/checkpoint/manifest.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "absl/strings/str_format.h"
#include "common/box_math.h"
#include "common/checkpoint/json.h"
#include "common/checkpoint/lineage.h"
#include "common/checkpoint/names.h"
#include "common/hash.h"
#include "common/state_schema.h"
#include "common/text.h"

namespace zerod::checkpoint {
namespace {

using json::Malformed;
using json::Value;
using Type = Value::value_t;

constexpr char kFormat[] = "zerod-checkpoint";
// Version 2 adds rules that differ between groups. A checkpoint without those has version 1.
constexpr int kFormatVersion = 2;
// This is several times what a trillion parameters need.
constexpr uint64_t kMaxManifestBytes = uint64_t{512} << 20;
// These are in the order of v1::TensorKind and v1::Outcome.
constexpr std::array kKindNames{"", "trainable", "frozen", "buffer", "state"};
constexpr std::array kOutcomeNames{"none", "applied", "skipped"};

std::string ChecksumText(uint64_t checksum) { return absl::StrFormat("%016x", checksum); }

Value ToJson(const Piece& piece) {
  return {{"file", piece.file},
          {"key", piece.key},
          {"offset", piece.box.offset},
          {"extent", piece.box.extent},
          {"checksum", ChecksumText(piece.checksum)}};
}

Value ToJson(const StoredTensor& tensor) {
  const v1::TensorSpec& spec = tensor.spec;
  Value slots = Value::object();
  for (const auto& [slot, pieces] : tensor.slots) {
    Value& list = slots[slot] = Value::array();
    for (const Piece& piece : pieces) list.push_back(ToJson(piece));
  }
  return {{"name", spec.name()},
          {"aliases", spec.aliases()},
          {"kind", kKindNames.at(spec.kind())},
          {"dtype", Name(static_cast<DType>(spec.dtype()))},
          {"shape", spec.shape()},
          {"group", spec.group()},
          {"update_count", tensor.update_count},
          {"slots", slots}};
}

Value ToJson(const v1::Rule& rule) { return {{"name", rule.name()}, {"slots", rule.slots()}}; }

Value ToJson(const Summary& summary) {
  Value states{{"client", ToJson(summary.client_state)}, {"user", ToJson(summary.user_state)}};
  if (summary.description) states["description"] = ToJson(*summary.description);
  Value ancestors = Value::array();
  for (const v1::Lineage::Ancestor& ancestor : summary.lineage.ancestors()) {
    ancestors.push_back({{"run", ancestor.run()}, {"step", ancestor.step()}});
  }
  const bool has_one_rule = summary.spec.group_rules().empty();
  Value rules = Value::array();
  for (const v1::Rule& rule : summary.spec.group_rules()) rules.push_back(ToJson(rule));
  return {
      {"format", kFormat},
      {"format_version",
       has_one_rule && summary.spec.rule().name() != "assign" ? 1 : kFormatVersion},
      {"id", summary.id},
      {"job", summary.job},
      {"run", summary.lineage.run()},
      {"ancestors", ancestors},
      {"created_us", summary.created_us},
      {"periodic", summary.periodic},
      {"step", summary.progress.step()},
      {"skipped_steps", summary.progress.skipped_steps()},
      {"pending_outcome", kOutcomeNames.at(summary.progress.last_outcome())},
      {has_one_rule ? "rule" : "group_rules", has_one_rule ? ToJson(summary.spec.rule()) : rules},
      {"groups", summary.spec.groups()},
      {"states", states}};
}

uint64_t ParseChecksum(const Value& object) {
  const std::string& text = json::Text(object, "checksum");
  uint64_t checksum = 0;
  std::from_chars(text.data(), text.data() + text.size(), checksum, 16);
  if (text != ChecksumText(checksum)) throw Malformed("a checksum is not 16 hexadecimal digits");
  return checksum;
}

template <typename Names>
int ParseChoice(const Value& object, const char* key, const Names& names) {
  const auto found = std::find(names.begin(), names.end(), json::Text(object, key));
  if (found == names.end()) throw Malformed(absl::StrCat("\"", key, "\" has an unknown value"));
  return static_cast<int>(found - names.begin());
}

const std::string& ParseName(const Value& value, const char* what) {
  const auto& name = value.get_ref<const std::string&>();
  json::Require(CheckName(what, name));
  return name;
}

Piece ParsePiece(const Value& object) {
  Piece piece{.file = json::Text(object, "file"),
              .key = json::Text(object, "key"),
              .box = {json::Counts(object, "offset"), json::Counts(object, "extent")},
              .checksum = ParseChecksum(object)};
  json::Require(CheckFileName("the file", piece.file));
  return piece;
}

Piece ParseState(const Value& states, const char* key, size_t most_bytes) {
  Piece piece = ParsePiece(json::Member(states, key, Type::object));
  if (!Contains({{0}, {static_cast<int64_t>(most_bytes)}}, piece.box)) {
    throw Malformed(absl::StrCat("the ", key, " state has an absurd size"));
  }
  return piece;
}

StoredTensor ParseTensor(const Value& object) {
  StoredTensor tensor{.update_count = static_cast<uint64_t>(json::Count(object, "update_count"))};
  v1::TensorSpec& spec = tensor.spec;
  spec.set_name(ParseName(json::Member(object, "name", Type::string), "a tensor's name"));
  for (const Value& alias : json::Member(object, "aliases", Type::array)) {
    spec.add_aliases(ParseName(alias, "a tensor's name"));
  }
  spec.set_kind(static_cast<v1::TensorKind>(ParseChoice(object, "kind", kKindNames)));
  spec.set_dtype(static_cast<v1::DType>(DTypeNamed(json::Text(object, "dtype"))));
  for (int64_t extent : json::Counts(object, "shape")) spec.add_shape(extent);
  spec.set_group(std::min<int64_t>(json::Count(object, "group"), kMaxGroups));
  for (const auto& slot : json::Member(object, "slots", Type::object).items()) {
    std::vector<Piece>& pieces = tensor.slots[slot.key()];
    for (const Value& piece : slot.value().get_ref<const Value::array_t&>()) {
      pieces.push_back(ParsePiece(piece));
    }
  }
  return tensor;
}

// Whether each piece is one stretch of the flattened tensor, and starts where the last one ended.
bool Covers(const TensorLayout& tensor, DType dtype, const std::vector<Piece>& pieces) {
  const Box& whole = tensor.box();
  int64_t covered = 0;
  for (const Piece& piece : pieces) {
    if (!Contains(whole, piece.box)) return false;
    int64_t first = 0;
    int64_t last = 0;
    for (size_t d = 0; d < whole.extent.size(); ++d) {
      first = first * whole.extent[d] + piece.box.offset[d];
      last = last * whole.extent[d] + piece.box.offset[d] + piece.box.extent[d] - 1;
    }
    const int64_t elements = Elements(piece.box);
    if (elements == 0 || first != covered || last - first + 1 != elements ||
        elements > kMaxPieceBytes / static_cast<int64_t>(SizeBytes(dtype))) {
      return false;
    }
    covered += elements;
  }
  return covered == tensor.elements();
}

void CheckTensors(const Manifest& manifest) {
  v1::JobSpec spec = manifest.summary.spec;
  for (const StoredTensor& tensor : manifest.tensors) *spec.add_tensors() = tensor.spec;
  const absl::StatusOr<Layout> layout = Layout::Create(spec);
  json::Require(layout.status());
  for (size_t i = 0; i < manifest.tensors.size(); ++i) {
    const StoredTensor& stored = manifest.tensors[i];
    const TensorLayout& tensor = layout->tensors()[i];
    if (tensor.kind() == v1::TENSOR_KIND_FROZEN && !stored.has_values()) continue;
    const ArrayId end = EndOfArrays(tensor);
    bool whole = std::ssize(stored.slots) == end - kMaster;
    for (ArrayId array = kMaster; whole && array < end; ++array) {
      const auto pieces = stored.slots.find(SlotName(tensor, array));
      whole = pieces != stored.slots.end() && Covers(tensor, stored.stored_dtype(), pieces->second);
    }
    if (!whole) {
      throw Malformed(absl::StrCat("the pieces of '", tensor.name(), "' do not fit its shape ",
                                   ToString(tensor.box()), " and its slots"));
    }
  }
}

v1::Rule ParseRule(const Value& object) {
  std::vector<std::string> slots;
  for (const Value& slot : json::Member(object, "slots", Type::array)) {
    slots.push_back(ParseName(slot, "a slot's name"));
  }
  return MakeRule(json::Text(object, "name"), slots);
}

v1::Lineage ParseLineage(const Value& document) {
  v1::Lineage lineage;
  if (!document.contains("run")) return lineage;
  lineage.set_run(json::Text(document, "run"));
  for (const Value& ancestor : json::Member(document, "ancestors", Type::array)) {
    v1::Lineage::Ancestor& added = *lineage.add_ancestors();
    added.set_run(json::Text(ancestor, "run"));
    added.set_step(json::Count(ancestor, "step"));
  }
  json::Require(CheckLineage(lineage));
  return lineage;
}

absl::Status ParseSummary(const Value& document, const std::string& path, Summary& summary) {
  if (json::Text(document, "format") != kFormat) throw Malformed("it is not zerod's");
  const int64_t version = json::Count(document, "format_version");
  if (version > kFormatVersion) {
    return Refused(path, " has the newer format version ", version, ", and this zerod reads up to ",
                   kFormatVersion, "; upgrade zerod");
  }
  if (version == 0) throw Malformed("there is no format version 0");
  summary.id = json::Text(document, "id");
  summary.job = ParseName(json::Member(document, "job", Type::string), "the job's name");
  summary.lineage = ParseLineage(document);
  if (summary.lineage.run().empty()) summary.lineage.set_run(RunOfJob(summary.job));
  summary.created_us = json::Count(document, "created_us");
  summary.periodic = json::Member(document, "periodic", Type::boolean).get<bool>();
  summary.progress.set_step(json::Count(document, "step"));
  summary.progress.set_skipped_steps(json::Count(document, "skipped_steps"));
  if (summary.progress.skipped_steps() > summary.progress.step()) {
    throw Malformed("more steps are skipped than taken");
  }
  summary.progress.set_last_outcome(
      static_cast<v1::Outcome>(ParseChoice(document, "pending_outcome", kOutcomeNames)));
  if (document.contains("group_rules")) {
    for (const Value& rule : json::Member(document, "group_rules", Type::array)) {
      *summary.spec.add_group_rules() = ParseRule(rule);
    }
  } else {
    *summary.spec.mutable_rule() = ParseRule(json::Member(document, "rule", Type::object));
  }
  summary.spec.set_groups(std::min<int64_t>(json::Count(document, "groups"), kMaxGroups + 1));
  const Value& states = json::Member(document, "states", Type::object);
  summary.client_state = ParseState(states, "client", kMaxClientStateBytes);
  summary.user_state = ParseState(states, "user", kMaxUserStateBytes);
  if (states.contains("description")) {
    summary.description = ParseState(states, "description", kMaxDescriptionBytes);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadManifestText(const io::Directory& checkpoint, bool head_is_enough) {
  ZEROD_ASSIGN_OR_RETURN(const io::File file, checkpoint.OpenFile(kManifestName));
  ZEROD_ASSIGN_OR_RETURN(const uint64_t size_bytes, file.SizeBytes());
  if (head_is_enough) {
    constexpr uint64_t kHeadBytes = 16 << 10;
    ZEROD_ASSIGN_OR_RETURN(const std::string head,
                           file.ReadText(0, std::min(size_bytes, kHeadBytes)));
    const size_t end = head.find(",\n\"tensors\":[");  // as WriteManifest lays it out
    if (end != std::string::npos) return head.substr(0, end) + "}";
  }
  if (size_bytes <= kMaxManifestBytes) return file.ReadText(0, size_bytes);
  return Fail(absl::StatusCode::kDataLoss, file.path(), " has the absurd size of ",
              FormatBytes(size_bytes));
}

}  // namespace

// The checksum is that of the compact text with sorted keys, in which "tensors" comes last. The
// file has line breaks besides, and the checksum itself.
absl::Status WriteManifest(io::File& file, const Summary& summary, size_t tensors,
                           const std::function<StoredTensor(size_t)>& tensor) {
  Hasher hasher;
  std::string pending;
  const auto emit = [&](const std::string& text, const char* spacing) {
    hasher.Add(text.data(), text.size());
    absl::StrAppend(&pending, text, spacing);
  };
  std::string head = json::Dump(ToJson(summary));
  head.back() = ',';
  emit(head, "\n");
  emit(R"("tensors":[)", "\n");
  for (size_t i = 0; i < tensors; ++i) {
    emit(json::Dump(ToJson(tensor(i))) + (i + 1 < tensors ? "," : "]"), "\n");
    if (pending.size() >= kFrameBytes)
      ZEROD_RETURN_IF_ERROR(file.Append(std::exchange(pending, {})));
  }
  hasher.Add("}", 1);
  return file.Append(
      absl::StrCat(pending, R"(,"checksum":")", ChecksumText(hasher.Finish()), "\"}\n"));
}

absl::StatusOr<Manifest> ReadManifest(const io::Directory& checkpoint) {
  ZEROD_ASSIGN_OR_RETURN(const std::string text,
                         ReadManifestText(checkpoint, /*head_is_enough=*/false));
  const std::string path = checkpoint.PathOf(kManifestName);
  Manifest manifest;
  ZEROD_RETURN_IF_ERROR(json::Parse(text, path, [&](Value& document) {
    ZEROD_RETURN_IF_ERROR(ParseSummary(document, path, manifest.summary));
    for (const Value& tensor : json::Member(document, "tensors", Type::array)) {
      manifest.tensors.push_back(ParseTensor(tensor));
    }
    CheckTensors(manifest);
    // The checksum is compared last, since the other checks say more about the damage.
    const uint64_t checksum = ParseChecksum(document);
    document.erase("checksum");
    const std::string canonical = json::Dump(document);
    if (Hash(canonical.data(), canonical.size()) == checksum) return absl::OkStatus();
    throw Malformed("it does not match its checksum");
  }));
  return manifest;
}

absl::StatusOr<Summary> ReadSummary(const io::Directory& checkpoint) {
  ZEROD_ASSIGN_OR_RETURN(const std::string text,
                         ReadManifestText(checkpoint, /*head_is_enough=*/true));
  const std::string path = checkpoint.PathOf(kManifestName);
  Summary summary;
  ZEROD_RETURN_IF_ERROR(json::Parse(
      text, path, [&](const Value& document) { return ParseSummary(document, path, summary); },
      /*skipped=*/"tensors"));
  return summary;
}

}  // namespace zerod::checkpoint
