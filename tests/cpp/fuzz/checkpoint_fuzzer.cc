// The checkpoint reader: writes a CheckpointInput into a directory, and reads all of it.
#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <sstream>
#include <string>

#include "absl/strings/str_format.h"
#include "common/checkpoint/catalog.h"
#include "common/checkpoint/names.h"
#include "common/checkpoint/reader.h"
#include "common/hash.h"
#include "tests/cpp/fuzz/fuzzer.h"
#include "tests/cpp/scratch_directory.h"

namespace zerod::fuzz {
namespace {

namespace fs = std::filesystem;
using Document = nlohmann::json;
using Files = std::map<std::string, std::string>;  // their bytes, by name

constexpr char kTag[] = "global_step2";

Document ToDocument(const Json& json) {
  Document document;
  if (json.has_boolean()) document = json.boolean();
  if (json.has_integer()) document = json.integer();
  if (json.has_real()) document = json.real();
  if (json.has_text()) document = json.text();
  if (json.has_array()) document = Document::array();
  if (json.has_object()) document = Document::object();
  for (const Json& item : json.array().items()) document.push_back(ToDocument(item));
  for (const auto& member : json.object().members()) {
    document[member.key()] = ToDocument(member.value());
  }
  return document;
}

Json ToJson(const Document& document) {
  Json json;
  if (document.is_boolean()) json.set_boolean(document.get<bool>());
  if (document.is_number()) json.set_integer(document.get<int64_t>());
  if (document.is_string()) json.set_text(document.get<std::string>());
  if (document.is_array()) {
    Json::Array& array = *json.mutable_array();
    for (const Document& item : document) *array.add_items() = ToJson(item);
  }
  if (document.is_object()) {
    Json::Object& object = *json.mutable_object();
    for (const auto& item : document.items()) {
      Json::Object::Member& member = *object.add_members();
      member.set_key(item.key());
      *member.mutable_value() = ToJson(item.value());
    }
  }
  return json;
}

std::string Dump(const Document& document) {
  return document.dump(-1, ' ', false, Document::error_handler_t::replace);
}

std::string ChecksumOf(const std::string& bytes) {
  return absl::StrFormat("%016x", Hash(bytes.data(), bytes.size()));
}

// A safetensors file, read without any of the reader's code.
struct DataFile {
  static DataFile Parse(const std::string& bytes) {
    uint64_t header_bytes = 0;
    if (bytes.size() < sizeof(header_bytes)) return {};
    std::memcpy(&header_bytes, bytes.data(), sizeof(header_bytes));
    if (header_bytes > bytes.size() - sizeof(header_bytes)) return {};
    return {Document::parse(bytes.substr(sizeof(header_bytes), header_bytes), nullptr, false),
            bytes.substr(sizeof(header_bytes) + header_bytes)};
  }

  std::string Bytes() const {
    const std::string text = Dump(header);
    const uint64_t size = text.size();
    return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + text + values;
  }

  // Throws if there is no such entry.
  std::string Entry(const std::string& key) const {
    const Document& range = header.at(key).at("data_offsets");
    const auto offset = [&](int i) { return std::stoull(Dump(range.at(i))); };
    return values.substr(offset(0), offset(1) - offset(0));
  }

  Document header;
  std::string values;
};
using DataFiles = std::map<std::string, DataFile>;

void RepairPieces(Document& document, const DataFiles& files) {
  if (!document.is_structured()) return;
  for (Document& child : document) RepairPieces(child, files);
  if (!document.contains("file")) return;
  try {
    document["checksum"] = ChecksumOf(files.at(document.at("file")).Entry(document.at("key")));
  } catch (const std::exception&) {
    return;  // it names no values, which the reader must find out
  }
}

// In the writer's layout, where the tensors come last, on a line of their own.
std::string ManifestText(Document manifest, const DataFiles& files, bool repairs) {
  if (repairs && manifest.is_object()) {
    RepairPieces(manifest, files);
    manifest.erase("checksum");
    manifest["checksum"] = ChecksumOf(Dump(manifest));
  }
  std::string text = Dump(manifest);
  if (const size_t at = text.find("\"tensors\":["); at != std::string::npos) text.insert(at, "\n");
  return text;
}

Files Render(const CheckpointInput& input) {
  Files files;
  DataFiles whole;
  for (const CheckpointInput::File& file : input.files()) {
    const std::string& name = file.name();
    const bool is_plain =
        !name.starts_with('.') && name.find_first_of(std::string("/\0", 2)) == std::string::npos;
    if (!is_plain) continue;
    whole[name] = {ToDocument(file.header()), file.values()};
    files[name] = Damaged(whole[name].Bytes(), file.damage());
  }
  files[checkpoint::kManifestName] =
      Damaged(ManifestText(ToDocument(input.manifest()), whole, !input.keeps_checksums()),
              input.manifest_damage());
  return files;
}

// DIR, with one checkpoint. It writes only the files that differ from the last input's.
class Disk {
 public:
  Disk() { fs::create_directory(scratch_ / kTag); }

  std::string path() const { return scratch_ / ""; }
  std::string checkpoint_path() const { return scratch_ / kTag; }

  void Hold(const Files& files, const std::string& latest) {
    const fs::path folder = checkpoint_path();
    std::error_code ignored;  // a name may be too long
    for (const auto& [name, bytes] : files_) {
      const auto kept = files.find(name);
      if (kept == files.end() || kept->second != bytes) fs::remove(folder / name, ignored);
    }
    for (const auto& [name, bytes] : files) {
      if (!fs::exists(folder / name, ignored)) std::ofstream(folder / name) << bytes;
    }
    files_ = files;
    if (std::exchange(latest_, latest) != latest) {
      std::ofstream(scratch_ / checkpoint::kLatestName) << latest;
    }
  }

 private:
  const test::ScratchDirectory scratch_;
  Files files_;
  std::optional<std::string> latest_;
};

void RequireExplained(const absl::Status& status) {
  Require(!absl::IsInternal(status) && !absl::IsUnknown(status) && !status.message().empty(),
          "an error explains nothing: ", status.ToString());
  Require(std::ranges::none_of(status.message(), [](unsigned char c) { return c < ' '; }),
          "an error has control characters: ", status.ToString());
}

// Returns whether every piece can be read.
bool ReadTensors(checkpoint::Reader& reader, const Files& files) {
  DataFiles parsed;
  checkpoint::Reader::Buffer buffer;
  bool is_whole = true;
  for (const checkpoint::StoredTensor& tensor : reader.tensors()) {
    uint64_t size_bytes = SizeBytes(tensor.stored_dtype());
    for (const int64_t extent : tensor.spec.shape()) size_bytes *= extent;
    for (const auto& [slot, pieces] : tensor.slots) {
      uint64_t read_bytes = 0;
      for (const checkpoint::Piece& piece : pieces) {
        const auto values = reader.Read({&piece, tensor.stored_dtype()}, buffer);
        if (!values.ok()) {
          RequireExplained(values.status());
          is_whole = false;
          continue;
        }
        if (!parsed.contains(piece.file))
          parsed[piece.file] = DataFile::Parse(files.at(piece.file));
        const std::string stored = parsed[piece.file].Entry(piece.key);
        Require(std::ranges::equal(*values, std::as_bytes(std::span(stored))) &&
                    Hash(stored.data(), stored.size()) == piece.checksum,
                "values are handed out that are not the piece's");
        read_bytes += values->size();
      }
      Require(!is_whole || read_bytes == size_bytes, "the pieces do not make up their tensor");
      if (is_whole && pieces.size() > 1) Reach("a tensor is read in pieces");
    }
  }
  return is_whole;
}

void ReadCheckpoint(const CheckpointInput& input, Disk& disk) {
  const Files files = Render(input);
  disk.Hold(files, input.latest());
  const checkpoint::Candidates candidates = RequireOk(checkpoint::FindCandidates(disk.path(), ""));
  for (const std::string& path : candidates.paths) {
    Require(fs::path(path).lexically_normal().parent_path() / "" == disk.path(),
            "`latest` leads out of its directory, to ", path);
  }

  absl::StatusOr<checkpoint::Reader> reader = checkpoint::Reader::Open(disk.checkpoint_path());
  if (!reader.ok()) {
    RequireExplained(reader.status());
    return Reach("the manifest is refused");
  }
  const bool is_whole = ReadTensors(*reader, files);
  uint64_t verified_bytes = 0;
  const absl::Status verified = reader->Verify([&](size_t bytes) { verified_bytes += bytes; });
  const uint64_t size_bytes = reader->SizeBytes(/*masters_only=*/false);
  if (!verified.ok()) {
    RequireExplained(verified);
    return Reach("the manifest is taken, and a file refused");
  }
  Require(is_whole && verified_bytes == size_bytes, "what was verified cannot all be read");
  Reach("all is read");
}

std::string Contents(const fs::path& path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

void AddFile(const std::string& name, const DataFile& data, CheckpointInput& input) {
  CheckpointInput::File& file = *input.add_files();
  file.set_name(name);
  *file.mutable_header() = ToJson(data.header);
  file.set_values(data.values);
}

Target::Seed FixtureSeed() {
  const fs::path directory = ZEROD_FIXTURES "/checkpoint_v1";
  const auto input = std::make_shared<CheckpointInput>();
  std::vector<fs::path> paths(fs::directory_iterator(directory / kTag), {});
  std::ranges::sort(paths);
  for (const fs::path& path : paths) {
    if (path.filename() == checkpoint::kManifestName) {
      *input->mutable_manifest() = ToJson(Document::parse(Contents(path)));
    } else {
      AddFile(path.filename(), DataFile::Parse(Contents(path)), *input);
    }
  }
  input->set_latest(Contents(directory / checkpoint::kLatestName));
  return {input, {"all is read"}};
}

// What the fixture lacks: a tensor in two pieces, one that was left out, and empty states.
Target::Seed PiecesSeed() {
  const auto input = std::make_shared<CheckpointInput>();
  *input->mutable_manifest() = ToJson(Document::parse(R"({
      "format": "zerod-checkpoint", "format_version": 1, "id": "0", "job": "j", "created_us": 1,
      "periodic": true, "step": 2, "skipped_steps": 1, "pending_outcome": "applied", "groups": 1,
      "rule": {"name": "sgd", "slots": []},
      "states": {"client": {"file": "f", "key": "s", "offset": [0], "extent": [0]},
                 "user": {"file": "f", "key": "s", "offset": [0], "extent": [0]}},
      "tensors": [
        {"name": "a", "aliases": [], "kind": "trainable", "dtype": "bfloat16", "shape": [2, 2],
         "group": 0, "update_count": 1, "slots": {"master": [
           {"file": "f", "key": "x", "offset": [0, 0], "extent": [1, 2]},
           {"file": "f", "key": "y", "offset": [1, 0], "extent": [1, 2]}]}},
        {"name": "b", "aliases": [], "kind": "frozen", "dtype": "int8", "shape": [3], "group": 0,
         "update_count": 0, "slots": {}}]})"));
  AddFile("f",
          {Document::parse(R"({"s": {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]},
                               "x": {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]},
                               "y": {"dtype": "F32", "shape": [1, 2], "data_offsets": [8, 16]}})"),
           "0123456789abcdef"},
          *input);
  return {input, {"all is read", "a tensor is read in pieces"}};
}

}  // namespace

Target MakeTarget() {
  return {{FixtureSeed(), PiecesSeed()},
          [disk = std::make_shared<Disk>()](const google::protobuf::Message& message) {
            ReadCheckpoint(static_cast<const CheckpointInput&>(message), *disk);
          }};
}

}  // namespace zerod::fuzz
