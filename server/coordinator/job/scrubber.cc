#include "server/coordinator/job/scrubber.h"

#include <algorithm>

#include "common/box_math.h"
#include "common/status.h"

namespace zerod::server {

v1::Measure Scrubber::Next(const Layout& layout, uint64_t step) {
  first_.clear();
  const auto all = static_cast<uint64_t>(layout.chunks());
  has_mismatch_ = false;
  if (all == 0) return measure_;
  const uint64_t chunks = (all + kStepsPerRound - 1) / kStepsPerRound;
  const uint64_t groups = (all + chunks - 1) / chunks;
  measure_.set_first_chunk(step % groups * chunks);
  measure_.set_chunks(std::min(chunks, all - measure_.first_chunk()));
  return measure_;
}

absl::Status Scrubber::Add(const JobSetup& job, size_t shard, const v1::Measurement& measurement) {
  for (const v1::Measurement::Checksum& checksum : measurement.checksums()) {
    if (checksum.chunk() - measure_.first_chunk() >= measure_.chunks()) continue;
    const Report& first =
        first_.try_emplace(checksum.chunk(), Report{shard, checksum.value()}).first->second;
    if (first.checksum == checksum.value() || std::exchange(has_mismatch_, true)) continue;
    ++mismatches_;
    const auto number = static_cast<int64_t>(checksum.chunk());
    const TensorLayout& tensor = *std::ranges::partition_point(
        job.layout.tensors(),
        [&](const TensorLayout& each) { return each.first_chunk() + each.chunks() <= number; });
    const int64_t index = number - tensor.first_chunk();
    return Fail(absl::StatusCode::kDataLoss, "the copies of chunk ", index, " of '", tensor.name(),
                "' differ: elements ", ToString(tensor.ChunkBox(index)), " on ",
                job.DaemonName(first.shard), " and ", job.DaemonName(shard),
                "; check their memory and disks, and load a whole checkpoint");
  }
  return absl::OkStatus();
}

}  // namespace zerod::server
