// A trainer's part in write rounds, which give the job new values from the caller or a checkpoint.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/session.h"
#include "client/step.h"
#include "common/tensor_set.h"

namespace zerod::client {

// It serves one session, and keeps its place in a round whose call was cancelled. zerod::Trainer
// has the contracts of Write, Put and Load.
class Writer {
 public:
  // It keeps the trainer's `update_counts` up to date.
  Writer(Session& session, Step& step, std::vector<uint64_t>& update_counts)
      : session_(session), step_(step), update_counts_(update_counts) {}

  absl::StatusOr<std::vector<uint32_t>> Write(std::span<const uint32_t> tensors,
                                              const std::function<absl::Status(uint32_t)>& produce,
                                              const WriteOptions& options);
  absl::Status Put(const ConstView& view, const std::string& slot);
  // `rolls_back` is as in LoadTarget.
  absl::StatusOr<Loaded> Load(const LoadOptions& options, const v1::Lineage* rolls_back = nullptr);

 private:
  // It is to Put what is in `grant_`.
  using PutGrant = std::function<absl::Status(v1::EndWrite&)>;

  // `begin` has all its fields but the tensors.
  absl::StatusOr<v1::Written> Round(const TensorSet& offer, v1::BeginWrite begin,
                                    const PutGrant& put);
  absl::StatusOr<v1::Written> TakeGrants(const PutGrant& put);

  Session& session_;
  Step& step_;
  std::vector<uint64_t>& update_counts_;
  std::optional<TensorSet> grant_;
  size_t produced_ = 0;  // of the grant's tensors
};

}  // namespace zerod::client
