#include "common/checkpoint/save_plan.h"

#include "common/access.h"
#include "common/checkpoint/lineage.h"
#include "common/checkpoint/names.h"

namespace zerod::checkpoint {

bool IsSaved(const TensorLayout& tensor, bool without_frozen) {
  return !without_frozen || tensor.kind() != v1::TENSOR_KIND_FROZEN;
}

uint64_t CheckpointBytes(const Layout& layout, bool without_frozen) {
  uint64_t bytes = 0;
  for (const TensorLayout& tensor : layout.tensors()) {
    if (!IsSaved(tensor, without_frozen)) continue;
    for (ArrayId array = kMaster; array < EndOfArrays(tensor); ++array) {
      bytes += tensor.elements() * SizeBytes(ArrayDType(tensor, array));
    }
  }
  return bytes;
}

v1::Publish NewPublishCommand(const v1::Save& ask, const std::string& job, v1::Ledger ledger,
                              const std::string& random_id) {
  v1::Publish publish;
  v1::Destination& destination = *publish.mutable_destination();
  destination.set_directory(ask.directory());
  destination.set_tag(ask.tag().empty() ? DefaultTag(ledger.progress().step()) : ask.tag());
  destination.set_id(NewSaveId(ledger.lineage(), random_id));
  publish.set_job(job);
  publish.set_without_frozen(ask.without_frozen());
  publish.set_latest(ask.latest());
  *publish.mutable_ledger() = std::move(ledger);
  return publish;
}

}  // namespace zerod::checkpoint
