// The product of two thin matrices, which is added to a weight without ever being whole in memory.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/export_plan.h"
#include "common/checkpoint/reader.h"

namespace zerod::cli {

// A tensor counts as a matrix with the rows of its first dimension.
class LowRankUpdate {
 public:
  // Reads both factors. Fails if their product does not have the weight's shape.
  static absl::StatusOr<LowRankUpdate> Read(checkpoint::Reader& reader,
                                            const ExportPlan::Update& update,
                                            const checkpoint::StoredTensor& weight);

  // `values` are those of the flattened weight from its element `start` on.
  void AddTo(std::span<float> values, size_t start) const;

 private:
  struct Matrix {
    static absl::StatusOr<Matrix> Read(checkpoint::Reader& reader,
                                       const checkpoint::StoredTensor& tensor);
    Matrix Transposed() const;

    size_t rows = 0;
    size_t columns = 0;
    std::vector<float> values;
  };

  LowRankUpdate(Matrix left, Matrix right, float scale)
      : left_(std::move(left)), right_(std::move(right)), scale_(scale) {}

  Matrix left_;
  Matrix right_;
  float scale_;
};

}  // namespace zerod::cli
