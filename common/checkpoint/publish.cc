#include "common/checkpoint/publish.h"

#include <algorithm>
#include <map>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/clock.h"
#include "common/checkpoint/cleanup.h"
#include "common/checkpoint/lineage.h"
#include "common/checkpoint/manifest.h"
#include "common/checkpoint/names.h"
#include "common/checkpoint/safetensors.h"
#include "common/checkpoint/save_plan.h"
#include "common/hash.h"
#include "common/messages.h"

namespace zerod::checkpoint {
namespace {

using io::Directory;

void DiscardLocked(const Directory& directory, const v1::Destination& destination) {
  const auto is_own = [&](const std::string& id) { return id == destination.id(); };
  RemoveFiles(directory, is_own);
  const absl::StatusOr<Directory> checkpoint = directory.Child(destination.tag());
  if (!checkpoint.ok()) return;
  const absl::StatusOr<Summary> present = ReadSummary(*checkpoint);
  if (absl::IsInternal(present.status())) return;  // The manifest could not be read.
  if (present.ok() && is_own(present->id)) {
    return RemoveMarks(*checkpoint, FilesBySave(*checkpoint)[present->id]);
  }
  RemoveFiles(*checkpoint, is_own);
  directory.Remove(destination.tag()).IgnoreError();  // This fails unless it is empty.
}

absl::Status CheckWanted(IsWanted is_wanted) {
  return is_wanted() ? absl::OkStatus() : absl::AbortedError("the save was given up");
}

// An earlier save may hang in its own rename, on a host that the directory's lock does not reach.
// Its temporary file is removed first, so that its rename cannot undo this one.
absl::Status ReplaceFile(const Directory& directory, const std::string& name, const std::string& id,
                         IsWanted is_wanted, absl::FunctionRef<absl::Status(io::File&)> write) {
  const std::string temporary = TemporaryFileName(name, id);
  ZEROD_ASSIGN_OR_RETURN(io::File file, directory.CreateFile(temporary));
  ZEROD_RETURN_IF_ERROR(write(file));
  ZEROD_RETURN_IF_ERROR(file.Sync());
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> names, directory.List());
  for (const std::string& each : names) {
    const std::string other = SaveIdOf(each).value_or(id);
    if (other != id && each == TemporaryFileName(name, other) && is_wanted()) {
      directory.Remove(each).IgnoreError();
    }
  }
  ZEROD_RETURN_IF_ERROR(CheckWanted(is_wanted));
  ZEROD_RETURN_IF_ERROR(directory.Rename(temporary, name));
  return directory.Sync();
}

// Daemons that each see another disk at the same path would leave a checkpoint with holes.
absl::Status CheckFilesAreHere(const Directory& checkpoint, const Layout& layout,
                               const v1::Publish& command) {
  const std::vector<std::string> slots = FileSlots(layout);
  for (const v1::Part& part : command.parts()) {
    for (int index = 0; index < part.file_bytes_size(); ++index) {
      if (part.file_bytes(index) == 0) continue;
      const std::string name = DataFileName(slots[index], part.part(), command.destination().id());
      const absl::StatusOr<io::File> file = checkpoint.OpenFile(name);
      if (!absl::IsNotFound(file.status())) ZEROD_RETURN_IF_ERROR(file.status());
      if (file.ok() && file->SizeBytes().value_or(0) == part.file_bytes(index)) continue;
      return Refused(checkpoint.PathOf(name), " was written, but is not there now; all daemons ",
                     "must share the directory, and no other job may save under the same tag");
    }
  }
  return absl::OkStatus();
}

// All of the publisher's own pieces are in one file.
absl::Status CheckOwnFileIsHere(const Directory& checkpoint, std::span<const OwnTensor> own) {
  for (const OwnTensor& tensor : own) {
    if (tensor.master && !tensor.master->empty())
      return checkpoint.OpenFile(tensor.master->front().file).status();
  }
  return absl::OkStatus();
}

// A range, and the part that has it.
using Located = std::pair<const v1::Part::Range*, uint32_t>;

// Returns each tensor's ranges in order, and checks that they are exactly what should be saved.
absl::StatusOr<std::vector<std::vector<Located>>> SortRanges(const Layout& layout,
                                                             const v1::Publish& command) {
  absl::Status misfit = Invalid("the parts that were written do not make up the job");
  std::vector<std::vector<Located>> ranges(layout.tensors().size());
  if (static_cast<size_t>(command.ledger().update_counts_size()) != ranges.size()) return misfit;
  for (const v1::Part& part : command.parts()) {
    if (part.file_bytes_size() != std::ssize(FileSlots(layout))) return misfit;
    for (const v1::Part::Range& range : part.ranges()) {
      if (range.tensor() >= ranges.size()) return misfit;
      ranges[range.tensor()].emplace_back(&range, part.part());
    }
  }
  for (size_t id = 0; id < ranges.size(); ++id) {
    const TensorLayout& tensor = layout.tensors()[id];
    std::sort(ranges[id].begin(), ranges[id].end(), [](const Located& a, const Located& b) {
      return a.first->first_chunk() < b.first->first_chunk();
    });
    const int arrays = EndOfArrays(tensor) - kMaster;
    int64_t next = 0;
    for (const auto& [range, part] : ranges[id]) {
      if (range->first_chunk() != next || range->checksums_size() != arrays) return misfit;
      next += range->chunks();
    }
    if (next != (IsSaved(tensor, command.without_frozen()) ? tensor.chunks() : 0)) return misfit;
  }
  return ranges;
}

// Writes the states and the command's buffers into one file, and returns each buffer's piece.
absl::StatusOr<std::map<size_t, Piece>> WriteStates(const Directory& checkpoint,
                                                    const Layout& layout,
                                                    const v1::Publish& command, Summary& summary) {
  const v1::Ledger& ledger = command.ledger();
  const std::string name = DataFileName("states", 0, summary.id);
  SafetensorsHeader header;
  const auto add = [&](const char* key, const std::string& bytes) {
    const Box box{{0}, {static_cast<int64_t>(bytes.size())}};
    header.Add(key, DType::kUInt8, box.extent);
    return Piece{name, key, box, Hash(bytes.data(), bytes.size())};
  };
  summary.client_state = add("client", ledger.progress().client_state());
  summary.user_state = add("user", ledger.user_state());
  if (!ledger.description().empty()) summary.description = add("description", ledger.description());
  std::map<size_t, Piece> buffers;
  std::string values;
  for (const auto& [id, bytes] : command.buffers()) {
    const TensorLayout& tensor = layout.tensors()[id];
    const std::string key = absl::StrCat("buffer", id);
    header.Add(key, tensor.dtype(), tensor.box().extent);
    buffers[id] = {name, key, tensor.box(), Hash(bytes.data(), bytes.size())};
    values += bytes;
  }
  ZEROD_ASSIGN_OR_RETURN(io::File file, checkpoint.CreateFile(name));
  ZEROD_RETURN_IF_ERROR(file.Append(header.Bytes() + ledger.progress().client_state()));
  ZEROD_RETURN_IF_ERROR(file.Append(ledger.user_state()));
  ZEROD_RETURN_IF_ERROR(file.Append(ledger.description()));
  ZEROD_RETURN_IF_ERROR(file.Append(values));
  ZEROD_RETURN_IF_ERROR(file.Sync());
  ZEROD_RETURN_IF_ERROR(checkpoint.Sync());
  return buffers;
}

// A periodic save replaces only a periodic checkpoint of its own run's history. If another run's
// checkpoint has the tag, the save moves its files to a tag of its own.
absl::Status AvoidOthersTag(const Directory& directory, const v1::Lineage& lineage, uint64_t step,
                            v1::Destination& destination) {
  ZEROD_ASSIGN_OR_RETURN(const Directory checkpoint, directory.Child(destination.tag()));
  const absl::StatusOr<Summary> present = ReadSummary(checkpoint);
  if (absl::IsNotFound(present.status())) return absl::OkStatus();
  if (present.ok() && IsInHistory(lineage, present->lineage.run(), present->progress.step())) {
    if (present->periodic) return absl::OkStatus();
    return Fail(absl::StatusCode::kAlreadyExists,
                "it holds a checkpoint that was asked for, which no periodic one replaces");
  }
  const std::string tag = TagOfRun(lineage.run(), step);
  ZEROD_ASSIGN_OR_RETURN(const Directory own, directory.Child(tag, Directory::IfMissing::kCreate));
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> names, checkpoint.List());
  for (const std::string& name : names) {
    if (SaveIdOf(name) == destination.id()) ZEROD_RETURN_IF_ERROR(checkpoint.Move(name, own));
  }
  destination.set_tag(tag);
  return absl::OkStatus();
}

absl::StatusOr<Published> PublishLocked(const Directory& directory, const Layout& layout,
                                        const v1::JobSpec& spec, const v1::Publish& command,
                                        v1::Destination& destination, IsWanted is_wanted,
                                        std::span<const OwnTensor> own) {
  ZEROD_RETURN_IF_ERROR(CheckWanted(is_wanted));
  const v1::Ledger& ledger = command.ledger();
  ZEROD_RETURN_IF_ERROR(CheckLineage(ledger.lineage()));
  ZEROD_RETURN_IF_ERROR(CheckBuffers(layout, command.buffers()));
  ZEROD_ASSIGN_OR_RETURN(const auto ranges, SortRanges(layout, command));
  if (command.periodic()) {
    ZEROD_RETURN_IF_ERROR(
        AvoidOthersTag(directory, ledger.lineage(), ledger.progress().step(), destination));
  }
  const std::string& tag = destination.tag();
  const std::string& id = destination.id();
  ZEROD_ASSIGN_OR_RETURN(const Directory checkpoint, directory.Child(tag));
  const std::string replaced = ReadSummary(checkpoint).value_or(Summary()).id;

  Summary summary{.id = id,
                  .job = command.job(),
                  .lineage = ledger.lineage(),
                  .created_us = absl::ToUnixMicros(absl::Now()),
                  .periodic = command.periodic(),
                  .progress = ledger.progress()};
  summary.spec.set_groups(spec.groups());
  *summary.spec.mutable_rule() = spec.rule();
  *summary.spec.mutable_group_rules() = spec.group_rules();
  const std::vector<std::string> slots = FileSlots(layout);
  ZEROD_ASSIGN_OR_RETURN(const auto buffers, WriteStates(checkpoint, layout, command, summary));
  const auto describe = [&](size_t index) {
    const TensorLayout& tensor = layout.tensors()[index];
    StoredTensor stored{spec.tensors(static_cast<int>(index)),
                        ledger.update_counts(static_cast<int>(index))};
    if (!IsSaved(tensor, command.without_frozen())) return stored;
    if (const auto changed = buffers.find(index); changed != buffers.end()) {
      stored.slots[kMasterSlot] = {changed->second};
      return stored;
    }
    for (const std::string& slot : slots) {
      if (!FindArray(tensor, slot)) continue;
      // A range has its checksums in the order of the files.
      const auto checksum = static_cast<int>(stored.slots.size());
      std::vector<Piece>& pieces = stored.slots[slot];
      for (const auto& [range, part] : ranges[index]) {
        const Box box = tensor.RangeBox(range->first_chunk(), range->chunks());
        pieces.push_back(
            {DataFileName(slot, part, id), PieceKey(tensor, box), box, range->checksums(checksum)});
      }
    }
    return stored;
  };
  const auto describe_own = [&](size_t index) {
    const OwnTensor& tensor = own[index];
    StoredTensor stored = tensor.source < 0 ? StoredTensor() : describe(tensor.source);
    stored.spec = tensor.spec;
    if (tensor.master) stored.slots[kMasterSlot] = *tensor.master;
    return stored;
  };
  ZEROD_RETURN_IF_ERROR(ReplaceFile(checkpoint, kManifestName, id, is_wanted, [&](io::File& file) {
    // The check comes this late since a save that removes the files now removes this one as well.
    ZEROD_RETURN_IF_ERROR(CheckFilesAreHere(checkpoint, layout, command));
    if (own.empty()) return WriteManifest(file, summary, ranges.size(), describe);
    ZEROD_RETURN_IF_ERROR(CheckOwnFileIsHere(checkpoint, own));
    return WriteManifest(file, summary, own.size(), describe_own);
  }));
  RemoveMarks(checkpoint, FilesBySave(checkpoint)[id]);
  // Another run may be writing its periodic save of this step into the same folder.
  RemoveFiles(checkpoint, [&](const std::string& other) {
    return other != id && (other == replaced || (!command.periodic() && is_wanted()));
  });

  if (command.latest()) {
    ZEROD_RETURN_IF_ERROR(ReplaceFile(directory, kLatestName, id, is_wanted,
                                      [&](io::File& file) { return file.Append(tag); }));
  }
  return Published{tag, CleanUp(directory, tag, summary, command.keep(), is_wanted)};
}

}  // namespace

absl::StatusOr<Published> Publish(const Directory& directory, const Layout& layout,
                                  const v1::JobSpec& spec, const v1::Publish& command,
                                  WriterMark mark, IsWanted is_wanted,
                                  std::span<const OwnTensor> own) {
  const absl::StatusOr<io::HeldLock> lock = directory.Lock();
  mark.reset();  // The directory's lock now keeps sweeps away.
  v1::Destination destination = command.destination();
  absl::StatusOr<Published> published =
      lock.ok() ? PublishLocked(directory, layout, spec, command, destination, is_wanted, own)
                : lock.status();
  if (!published.ok()) DiscardLocked(directory, destination);
  return published;
}

void Discard(const Directory& directory, const v1::Destination& destination) {
  if (const absl::StatusOr<io::HeldLock> lock = directory.Lock(); lock.ok()) {
    DiscardLocked(directory, destination);
  }
}

}  // namespace zerod::checkpoint
