// Records in the coordinator's state directory, whose lock keeps any other coordinator out.
#pragma once

#include <map>
#include <string>

#include "server/metadata/metadata.h"
#include "server/state/state_directory.h"

namespace zerod::server {

class LocalMetadata final : public Metadata {
 public:
  // `state` must outlive this object.
  explicit LocalMetadata(const StateDirectory& state) : state_(state) {}

  absl::StatusOr<StoreContents> Read() override;
  absl::Status WriteJob(const v1::StoredJob& job) override;
  absl::Status RemoveJob(const std::string& name) override;

 private:
  const StateDirectory& state_;
  std::map<std::string, v1::StoredJob> jobs_;  // the full records that deltas apply to
};

}  // namespace zerod::server
