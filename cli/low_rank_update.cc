#include "cli/low_rank_update.h"

#include <algorithm>
#include <utility>

#include "client/cast.h"
#include "common/box_math.h"
#include "common/checkpoint/names.h"
#include "common/status.h"

namespace zerod::cli {

absl::StatusOr<LowRankUpdate::Matrix> LowRankUpdate::Matrix::Read(
    checkpoint::Reader& reader, const checkpoint::StoredTensor& tensor) {
  Matrix matrix;
  client::Caster caster;
  checkpoint::Reader::Buffer buffer;
  for (const checkpoint::Piece& piece : tensor.slots.at(kMasterSlot)) {
    ZEROD_ASSIGN_OR_RETURN(const auto stored, reader.Read({&piece, tensor.stored_dtype()}, buffer));
    const auto* const values = reinterpret_cast<const float*>(
        caster.Cast(stored, tensor.stored_dtype(), DType::kFloat32).data());
    matrix.values.insert(matrix.values.end(), values, values + Elements(piece.box));
  }
  matrix.rows = tensor.spec.shape(0);
  matrix.columns = matrix.values.size() / std::max<size_t>(matrix.rows, 1);
  return matrix;
}

LowRankUpdate::Matrix LowRankUpdate::Matrix::Transposed() const {
  Matrix result{.rows = columns, .columns = rows, .values = std::vector<float>(values.size())};
  for (size_t i = 0; i < values.size(); ++i) {
    result.values[i % columns * rows + i / columns] = values[i];
  }
  return result;
}

absl::StatusOr<LowRankUpdate> LowRankUpdate::Read(checkpoint::Reader& reader,
                                                  const ExportPlan::Update& update,
                                                  const checkpoint::StoredTensor& weight) {
  for (const checkpoint::StoredTensor* tensor : {&weight, update.left, update.right}) {
    if (IsTrainable(tensor->stored_dtype()) && tensor->spec.shape_size() >= 2) continue;
    return Refused("cannot merge '", tensor->spec.name(),
                   "', which is no matrix of float32, bfloat16 or float16");
  }
  ZEROD_ASSIGN_OR_RETURN(Matrix left, Matrix::Read(reader, *update.left));
  ZEROD_ASSIGN_OR_RETURN(Matrix right, Matrix::Read(reader, *update.right));
  if (update.transposed) left = std::exchange(right, left.Transposed()).Transposed();
  const auto& shape = weight.spec.shape();
  const size_t columns = Elements({.extent = {shape.begin() + 1, shape.end()}});
  if (left.rows != static_cast<size_t>(shape[0]) || left.columns != right.rows ||
      right.columns != columns) {
    return Refused("cannot merge '", update.left->spec.name(), "' into '", weight.spec.name(),
                   "': their shapes do not fit");
  }
  return LowRankUpdate(std::move(left), std::move(right), update.scale);
}

void LowRankUpdate::AddTo(std::span<float> values, size_t start) const {
  // The product is summed apart from the weight, in which its small terms would be rounded away.
  std::vector<float> product;
  while (!values.empty()) {
    const size_t row = start / right_.columns;
    const size_t column = start % right_.columns;
    const size_t count = std::min(values.size(), right_.columns - column);
    product.assign(count, 0);
    for (size_t k = 0; k < right_.rows; ++k) {
      const float factor = left_.values[row * left_.columns + k];
      const float* const terms = &right_.values[k * right_.columns + column];
      for (size_t i = 0; i < count; ++i) product[i] += factor * terms[i];
    }
    for (size_t i = 0; i < count; ++i) values[i] += scale_ * product[i];
    values = values.subspan(count);
    start += count;
  }
}

}  // namespace zerod::cli
