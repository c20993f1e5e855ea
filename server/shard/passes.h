// The passes that a step makes over a shard's chunks. No push may be in flight during any of them.
#pragma once

#include "server/shard/executor.h"
#include "server/shard/update_inputs.h"

namespace zerod::server {

// Returns the shard's part of the attempt's gradient norm, and the checksums that `command` asks
// for.
absl::StatusOr<v1::Measurement> MeasureSums(const Store& store, Executor& executor,
                                            uint64_t attempt, const v1::Measure& command);

// Returns the shard's parts of each tensor's norms: of its weights, and of its update's direction.
absl::StatusOr<v1::TensorNorms> ProbeNorms(const Store& store, Executor& executor,
                                           const UpdateInputs& inputs);

// Applies the optimizer's rule, to the batches that are `chosen`, and calls `on_done` for each as
// soon as that is updated.
absl::Status ApplyUpdate(const Store& store, Executor& executor, const UpdateInputs& inputs,
                         uint64_t next_attempt, absl::FunctionRef<bool(size_t)> chosen,
                         Executor::OnBatchDone on_done);

absl::Status ReviseSums(const Store& store, Executor& executor, uint64_t attempt,
                        const v1::Revision& revision);

}  // namespace zerod::server
