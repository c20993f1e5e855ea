// Publishes a save. Whatever fails, and whenever the process dies, the tag then holds either the
// checkpoint that it held before or the new one, and `latest` names a whole one.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/checkpoint/cleanup.h"
#include "common/checkpoint/manifest.h"
#include "common/checkpoint/writer_mark.h"
#include "common/io/directory.h"
#include "common/layout.h"
#include "zerod/v1/snapshot.pb.h"

namespace zerod::checkpoint {

struct Published {
  std::string tag;
  absl::Status pruning;  // The checkpoint is valid even after an error.
};

// A tensor of a checkpoint whose publisher has other tensors or values than the job.
struct OwnTensor {
  v1::TensorSpec spec;
  int32_t source = -1;  // the job's tensor that the rest comes from, if any
  std::optional<std::vector<Piece>> master = std::nullopt;
};

// `directory` is the destination's. It cleans up after an error. Once the save is no longer wanted,
// it changes nothing but the save's own files. `mark` is that of the caller's own part.
// Unless `own` is empty, the manifest lists those tensors in place of the job's.
absl::StatusOr<Published> Publish(const io::Directory& directory, const Layout& layout,
                                  const v1::JobSpec& spec, const v1::Publish& command,
                                  WriterMark mark, IsWanted is_wanted,
                                  std::span<const OwnTensor> own = {});

// Removes what it can of a save's files, unless that save was published.
void Discard(const io::Directory& directory, const v1::Destination& destination);

}  // namespace zerod::checkpoint
