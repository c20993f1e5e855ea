#include "common/layout.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace zerod {
namespace {

int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

absl::StatusOr<int64_t> CountElements(const v1::TensorSpec& spec) {
  if (spec.shape_size() > kMaxDimensions) {
    return Invalid("it has ", spec.shape_size(), " dimensions; the limit is ", kMaxDimensions);
  }
  int64_t bound = 1;  // leaves out zeros, so that no partial product overflows either
  int64_t elements = 1;
  for (int64_t extent : spec.shape()) {
    if (extent < 0) return Invalid("it has a dimension of ", extent);
    if (extent > kMaxTensorElements / bound) {
      return Invalid("it has more than ", kMaxTensorElements, " elements");
    }
    bound *= std::max<int64_t>(extent, 1);
    elements *= extent;
  }
  return elements;
}

absl::Status CheckNames(const v1::JobSpec& spec) {
  absl::flat_hash_set<absl::string_view> names;
  const auto add = [&](const std::string& name) {
    ZEROD_RETURN_IF_ERROR(CheckName("a tensor's name", name));
    return names.insert(name).second ? absl::OkStatus()
                                     : Invalid("two tensors are named '", name, "'");
  };
  for (const v1::TensorSpec& tensor : spec.tensors()) {
    ZEROD_RETURN_IF_ERROR(add(tensor.name()));
    for (const std::string& alias : tensor.aliases()) ZEROD_RETURN_IF_ERROR(add(alias));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TensorLayout> TensorLayout::Create(const v1::TensorSpec& spec, int64_t first_chunk) {
  TensorLayout tensor;
  tensor.name_ = spec.name();
  tensor.kind_ = spec.kind();
  tensor.dtype_ = static_cast<DType>(spec.dtype());
  tensor.group_ = spec.group();
  tensor.first_chunk_ = first_chunk;
  if (spec.kind() == v1::TENSOR_KIND_UNSPECIFIED || !v1::TensorKind_IsValid(spec.kind())) {
    return Invalid("its kind is unknown");
  }
  if (!IsValid(tensor.dtype_)) return Invalid("its dtype is unknown");
  if (tensor.trainable() && !IsTrainable(tensor.dtype_)) {
    return Invalid("it is ", std::string(Name(tensor.dtype_)),
                   "; only float32, bfloat16 and float16 can be trained");
  }
  ZEROD_ASSIGN_OR_RETURN(tensor.elements_, CountElements(spec));
  tensor.box_.extent.assign(spec.shape().begin(), spec.shape().end());
  tensor.box_.offset.resize(spec.shape_size());

  const auto most =
      static_cast<int64_t>(kFrameBytes / std::max(SizeBytes(tensor.dtype_), sizeof(float)));
  if (spec.chunk_elements() < 0 || spec.chunk_elements() > most) {
    return Invalid("chunk_elements is ", spec.chunk_elements(), "; the limit is ", most);
  }
  if (tensor.elements_ == 0) return tensor;
  const int64_t limit = spec.chunk_elements() == 0 ? most : spec.chunk_elements();
  if (const std::vector<int64_t>& shape = tensor.box_.extent; !shape.empty()) {
    tensor.cut_ = shape.size() - 1;
    while (tensor.cut_ > 0 && tensor.row_elements_ * shape[tensor.cut_] <= limit) {
      tensor.row_elements_ *= shape[tensor.cut_--];
    }
    tensor.rows_ = shape[tensor.cut_];
  }
  tensor.rows_per_chunk_ = std::min(tensor.rows_, limit / tensor.row_elements_);
  tensor.cuts_ = DivideUp(tensor.rows_, tensor.rows_per_chunk_);
  tensor.chunks_ = tensor.elements_ / (tensor.rows_ * tensor.row_elements_) * tensor.cuts_;
  return tensor;
}

int64_t TensorLayout::ChunkStart(int64_t chunk) const {
  return (chunk / cuts_ * rows_ + chunk % cuts_ * rows_per_chunk_) * row_elements_;
}

int64_t TensorLayout::ChunkElements(int64_t chunk) const {
  return std::min(rows_per_chunk_, rows_ - chunk % cuts_ * rows_per_chunk_) * row_elements_;
}

Box TensorLayout::ChunkBox(int64_t chunk) const {
  Box box = box_;
  if (box.extent.empty()) return box;
  box.offset[cut_] = chunk % cuts_ * rows_per_chunk_;
  box.extent[cut_] = ChunkElements(chunk) / row_elements_;
  int64_t rest = chunk / cuts_;
  for (size_t d = cut_; d-- > 0;) {
    box.offset[d] = rest % box_.extent[d];
    box.extent[d] = 1;
    rest /= box_.extent[d];
  }
  return box;
}

Box TensorLayout::RangeBox(int64_t first_chunk, int64_t chunks) const {
  Box box = ChunkBox(first_chunk);
  if (chunks > 1) box.extent[cut_] = std::min(chunks * rows_per_chunk_, rows_ - box.offset[cut_]);
  return box;
}

TensorNames TensorNames::Of(const v1::JobSpec& spec) {
  TensorNames names;
  for (const v1::TensorSpec& tensor : spec.tensors()) {
    names.count += 1 + tensor.aliases_size();
    names.size_bytes += tensor.name().size();
    for (const std::string& alias : tensor.aliases()) names.size_bytes += alias.size();
  }
  return names;
}

absl::Status TensorNames::CheckLimits() const {
  if (count > kMaxTensorNames) {
    return Invalid("the model has ", count, " tensors, and the limit is ", kMaxTensorNames,
                   "; stack small ones into larger ones");
  }
  if (size_bytes <= kMaxTensorNamesBytes) return absl::OkStatus();
  return Invalid("the names of the model's tensors take ", FormatBytes(size_bytes),
                 ", and the limit is ", FormatBytes(kMaxTensorNamesBytes));
}

absl::StatusOr<Layout> Layout::Create(const v1::JobSpec& spec) {
  if (spec.tensors().empty() || spec.tensors_size() > kMaxTensors) {
    return Invalid("a job needs 1 to ", kMaxTensors, " tensors, not ", spec.tensors_size());
  }
  Layout layout;
  ZEROD_ASSIGN_OR_RETURN(layout.schema_, StateSchema::Create(spec));
  ZEROD_RETURN_IF_ERROR(CheckNames(spec));
  layout.names_ = TensorNames::Of(spec);
  layout.tensors_.reserve(spec.tensors_size());
  for (const v1::TensorSpec& tensor_spec : spec.tensors()) {
    absl::StatusOr<TensorLayout> tensor = TensorLayout::Create(tensor_spec, layout.chunks_);
    if (!tensor.ok()) return Annotate(tensor.status(), "tensor '" + tensor_spec.name() + "'");
    if (tensor->group() >= spec.groups()) {
      return Invalid("tensor '", tensor->name(), "' is in group ", tensor->group(), " of ",
                     spec.groups());
    }
    tensor->rule_ = &layout.schema_.RuleOf(tensor->group());
    layout.chunks_ += tensor->chunks();
    if (layout.chunks_ > kMaxChunks) {
      return Invalid("the job has more than ", kMaxChunks, " chunks");
    }
    if (tensor->trainable()) {
      layout.trainable_elements_ += tensor->elements();
      tensor->encodings_ =
          layout.schema_.EncodingsOf(tensor->group(), tensor->dtype(), tensor->elements());
    }
    layout.tensors_.push_back(*std::move(tensor));
  }
  if (layout.chunks_ == 0) return Invalid("every tensor of the job is empty");
  return layout;
}

absl::StatusOr<const TensorLayout*> Layout::Find(uint32_t tensor) const {
  if (tensor < tensors_.size()) return &tensors_[tensor];
  return Fail(absl::StatusCode::kOutOfRange, "there is no tensor ", tensor, "; the job has ",
              tensors_.size());
}

absl::StatusOr<ChunkOwners> ChunkOwners::Create(const Layout& layout,
                                                const v1::Placement& placement) {
  ChunkOwners owners;
  int64_t end = 0;
  for (const v1::Placement::Range& range : placement.ranges()) {
    if (range.daemon() >= static_cast<uint32_t>(placement.daemons_size()) ||
        range.gpu() > static_cast<uint32_t>(
                          placement.daemons(static_cast<int>(range.daemon())).gpus_size()) ||
        range.chunks() > static_cast<uint64_t>(layout.chunks() - end)) {
      return Invalid("the placement names daemons, GPUs or chunks that do not exist");
    }
    end += static_cast<int64_t>(range.chunks());
    std::vector<uint32_t> backups(range.backups().begin(), range.backups().end());
    backups.insert(backups.end(), range.filling().begin(), range.filling().end());
    for (const uint32_t backup : backups) {
      if (backup >= static_cast<uint32_t>(placement.daemons_size()) || backup == range.daemon() ||
          std::ranges::count(backups, backup) > 1) {
        return Invalid("the placement has a copy on no daemon, or two on one");
      }
    }
    owners.ranges_.push_back({end, range.daemon(), range.gpu(), std::move(backups),
                              static_cast<size_t>(range.backups_size())});
  }
  if (end != layout.chunks()) return Invalid("the placement leaves chunks without a daemon");
  return owners;
}

ChunkOwners::Role ChunkOwners::RoleOf(int64_t chunk, uint32_t daemon) const {
  const Range& range = RangeOf(chunk);
  if (range.daemon == daemon) return Role::kPrimary;
  const size_t index = std::ranges::find(range.backups, daemon) - range.backups.begin();
  return index < range.whole_backups    ? Role::kBackup
         : index < range.backups.size() ? Role::kFilling
                                        : Role::kNone;
}

const ChunkOwners::Range& ChunkOwners::RangeOf(int64_t chunk) const {
  return *std::partition_point(ranges_.begin(), ranges_.end(),
                               [chunk](const Range& range) { return range.end <= chunk; });
}

}  // namespace zerod
