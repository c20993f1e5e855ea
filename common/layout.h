// How a job's tensors are cut into chunks. Clients, shards and the coordinator all derive the same
// layout from the JobSpec, so no message ever lists chunks.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/state_schema.h"
#include "zerod/box.h"
#include "zerod/dtype.h"
#include "zerod/v1/job.pb.h"

namespace zerod {

class TensorLayout {
 public:
  const std::string& name() const { return name_; }
  v1::TensorKind kind() const { return kind_; }
  bool trainable() const { return kind_ == v1::TENSOR_KIND_TRAINABLE; }
  DType dtype() const { return dtype_; }
  uint32_t group() const { return group_; }
  // The rule of its group, which has no effect unless the tensor is trainable.
  const GroupRule& rule() const { return *rule_; }
  std::span<const Slot> slots() const {
    return trainable() ? rule_->slots : std::span<const Slot>();
  }
  // A tensor that is not trainable has the default.
  kernels::Encodings encodings() const { return encodings_; }
  const Box& box() const { return box_; }
  int64_t elements() const { return elements_; }

  // An empty tensor has no chunks.
  int64_t chunks() const { return chunks_; }
  // The job-wide number of its first chunk.
  int64_t first_chunk() const { return first_chunk_; }

  // Returns where a chunk starts in the flattened tensor, in which it is contiguous.
  int64_t ChunkStart(int64_t chunk) const;
  int64_t ChunkElements(int64_t chunk) const;
  Box ChunkBox(int64_t chunk) const;
  // Whether the chunk and the one before it together form a box.
  bool ContinuesBox(int64_t chunk) const { return chunk % cuts_ != 0; }
  // Returns the box of a range of chunks. ContinuesBox must hold for all but the first.
  Box RangeBox(int64_t first_chunk, int64_t chunks) const;

 private:
  friend class Layout;
  static absl::StatusOr<TensorLayout> Create(const v1::TensorSpec& spec, int64_t first_chunk);

  std::string name_;
  v1::TensorKind kind_ = v1::TENSOR_KIND_UNSPECIFIED;
  DType dtype_ = DType::kFloat32;
  uint32_t group_ = 0;
  const GroupRule* rule_ = nullptr;
  kernels::Encodings encodings_;
  Box box_;
  int64_t elements_ = 0;
  int64_t chunks_ = 0;
  int64_t first_chunk_ = 0;
  // Dimension `cut_` has `rows_` rows of `row_elements_`, cut into `cuts_` of `rows_per_chunk_`.
  size_t cut_ = 0;
  int64_t rows_ = 1;
  int64_t row_elements_ = 1;
  int64_t rows_per_chunk_ = 1;
  int64_t cuts_ = 1;
};

// How many names a job's tensors have, aliases included, and their total length.
struct TensorNames {
  static TensorNames Of(const v1::JobSpec& spec);
  // Refuses more than a trainer may attach.
  absl::Status CheckLimits() const;

  uint64_t count = 0;
  uint64_t size_bytes = 0;
};

// The layout of all of a job's tensors. It is immutable.
class Layout {
 public:
  // Checks everything that a client can get wrong in a JobSpec.
  static absl::StatusOr<Layout> Create(const v1::JobSpec& spec);

  const std::vector<TensorLayout>& tensors() const { return tensors_; }
  // Fails with OUT_OF_RANGE if there is no such tensor.
  absl::StatusOr<const TensorLayout*> Find(uint32_t tensor) const;
  const TensorNames& names() const { return names_; }
  const StateSchema& schema() const { return schema_; }
  int64_t chunks() const { return chunks_; }
  int64_t trainable_elements() const { return trainable_elements_; }

 private:
  std::vector<TensorLayout> tensors_;
  TensorNames names_;
  StateSchema schema_;
  int64_t chunks_ = 0;
  int64_t trainable_elements_ = 0;
};

// Answers which daemons hold a chunk, and on which GPU.
class ChunkOwners {
 public:
  enum class Role : uint8_t { kNone, kPrimary, kBackup, kFilling };

  // Checks that the placement covers the layout exactly.
  static absl::StatusOr<ChunkOwners> Create(const Layout& layout, const v1::Placement& placement);

  // Returns the primary of a job-wide chunk number, as an index into Placement.daemons.
  uint32_t Of(int64_t chunk) const { return RangeOf(chunk).daemon; }
  // Returns the daemons that have the chunk's other copies, whole or still filling.
  std::span<const uint32_t> BackupsOf(int64_t chunk) const { return RangeOf(chunk).backups; }
  Role RoleOf(int64_t chunk, uint32_t daemon) const;
  // Returns the primary's GPU that has the chunk, counted from 1, or 0 for none.
  uint32_t GpuOf(int64_t chunk) const { return RangeOf(chunk).gpu; }

 private:
  struct Range {
    int64_t end;
    uint32_t daemon;
    uint32_t gpu;
    std::vector<uint32_t> backups;  // the whole ones first
    size_t whole_backups;
  };
  const Range& RangeOf(int64_t chunk) const;

  std::vector<Range> ranges_;
};

}  // namespace zerod
