// The header of a safetensors file: its size as 8 little-endian bytes, then JSON. The values
// follow. It is written here since the reference library is in Rust, and a save streams its values.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "common/io/directory.h"
#include "zerod/dtype.h"

namespace zerod::checkpoint {

// safetensors has no complex128, so such a tensor is stored as float64 with a last dimension of 2.
struct StoredForm {
  static StoredForm Of(DType dtype, std::vector<int64_t> shape);

  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
};

// The values must follow the header in the order in which they were added.
class SafetensorsHeader {
 public:
  void Add(const std::string& key, DType dtype, const std::vector<int64_t>& shape);

  bool empty() const { return entries_.empty(); }
  uint64_t data_bytes() const { return data_bytes_; }
  // `note` becomes the metadata's "zerod", unless it is empty.
  std::string Bytes(const std::string& note = "") const;

 private:
  std::string entries_;
  uint64_t data_bytes_ = 0;
};

struct SafetensorsEntry {
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
  uint64_t offset_bytes = 0;  // from the start of the file
  uint64_t size_bytes = 0;
};
using SafetensorsIndex = absl::flat_hash_map<std::string, SafetensorsEntry>;

// Fails with DATA_LOSS unless the entries fill the file exactly.
absl::StatusOr<SafetensorsIndex> ReadSafetensorsIndex(const io::File& file);

// Returns the header's note, or an empty string. Fails with DATA_LOSS if there is no header.
absl::StatusOr<std::string> ReadSafetensorsNote(const io::File& file);

}  // namespace zerod::checkpoint
