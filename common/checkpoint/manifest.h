// manifest.json, which makes a directory a checkpoint.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/box_math.h"
#include "common/io/directory.h"
#include "zerod/dtype.h"
#include "zerod/v1/job.pb.h"

namespace zerod::checkpoint {

// One key of one safetensors file. Its box is contiguous in the tensor.
struct Piece {
  std::string file;
  std::string key;
  Box box;
  uint64_t checksum = 0;
};

struct StoredTensor {
  // Returns the type in which the master and the slots are stored.
  DType stored_dtype() const {
    return spec.kind() == v1::TENSOR_KIND_TRAINABLE ? DType::kFloat32
                                                    : static_cast<DType>(spec.dtype());
  }
  std::vector<int64_t> shape() const { return {spec.shape().begin(), spec.shape().end()}; }
  int64_t elements() const { return Elements({.extent = shape()}); }
  bool has_values() const { return !slots.empty(); }

  v1::TensorSpec spec;
  uint64_t update_count = 0;
  // This has "master" and, if the tensor is trained, its rule's slots. Each list covers the tensor
  // once, in order. It is empty for a frozen tensor that was left out.
  std::map<std::string, std::vector<Piece>> slots;
};

// A manifest without its tensors.
struct Summary {
  std::string id;
  std::string job;
  v1::Lineage lineage;
  int64_t created_us = 0;  // since 1970
  bool periodic = false;
  v1::Progress progress;  // without the client state
  v1::JobSpec spec;       // only the groups and their rules
  // The three states are stored as bytes.
  Piece client_state;
  Piece user_state;
  std::optional<Piece> description;  // as in JobSpec, if the job had one
};

struct Manifest {
  Summary summary;
  std::vector<StoredTensor> tensors;
};

// Takes the tensors one at a time, so that a large job's manifest is never whole in memory.
absl::Status WriteManifest(io::File& file, const Summary& summary, size_t tensors,
                           const std::function<StoredTensor(size_t)>& tensor);

// Checks all that can be checked without the other files. Fails with NOT_FOUND if there is no
// manifest, FAILED_PRECONDITION if it is of a newer format, and DATA_LOSS if it is damaged.
absl::StatusOr<Manifest> ReadManifest(const io::Directory& checkpoint);

// This is cheaper than ReadManifest, and does not compare the checksum.
absl::StatusOr<Summary> ReadSummary(const io::Directory& checkpoint);

}  // namespace zerod::checkpoint
