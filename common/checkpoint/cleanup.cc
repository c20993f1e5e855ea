#include "common/checkpoint/cleanup.h"

#include <algorithm>
#include <map>
#include <regex>
#include <set>
#include <vector>

#include "common/checkpoint/catalog.h"
#include "common/checkpoint/lineage.h"
#include "common/checkpoint/names.h"
#include "common/checkpoint/writer_mark.h"

namespace zerod::checkpoint {
namespace {

using io::Directory;

// This is ten times as long as a save may go without progress.
constexpr absl::Duration kAbandonedAfter = absl::Minutes(10);

std::vector<std::string> NamesIn(const Directory& folder) {
  return folder.List().value_or(std::vector<std::string>());
}

// A named job that this run has branched off may live on, and need that checkpoint for a rollback.
// The names that the engine and the launcher make up belong to jobs that end with their launch.
bool IsAnotherJobsLast(const Summary& checkpoint, const Summary& saved) {
  static const auto* const unnamed = new std::regex("(job|launch)-[0-9a-f]{8}");
  if (checkpoint.job == saved.job || std::regex_match(checkpoint.job, *unnamed)) return false;
  return !IsInHistory(saved.lineage, checkpoint.lineage.run(), checkpoint.progress.step() + 1);
}

// Whether the tag is a DefaultTag or a TagOfRun. Any other folder may hold the user's copies.
bool IsAutomatic(const std::string& tag) {
  static const auto* const pattern =
      new std::regex(absl::StrCat(kDefaultTagPrefix, "[0-9]+(-[0-9a-f]{8})?"));
  return std::regex_match(tag, *pattern);
}

// The manifest goes first, so that no half of a checkpoint is ever taken for a whole one.
absl::Status RemoveCheckpoint(const Directory& directory, const Listing& listing,
                              IsWanted is_wanted) {
  ZEROD_ASSIGN_OR_RETURN(const Directory checkpoint, directory.Child(listing.tag));
  if (!is_wanted()) return absl::OkStatus();
  ZEROD_RETURN_IF_ERROR(checkpoint.Remove(kManifestName));
  ZEROD_RETURN_IF_ERROR(checkpoint.Sync());
  RemoveFiles(checkpoint, [&](const std::string& id) { return id == listing.summary->id; });
  directory.Remove(listing.tag).IgnoreError();  // This fails unless it is empty.
  return absl::OkStatus();
}

absl::Status Prune(const Directory& directory, const std::vector<Listing>& listings,
                   const Summary& saved, uint32_t keep, IsWanted is_wanted) {
  const absl::StatusOr<std::string> latest = ReadLatest(directory);
  if (IsReadFailure(latest.status())) return latest.status();
  absl::Status first_error;
  uint32_t kept = 0;
  for (const Listing& listing : listings) {
    if (IsAutomatic(listing.tag) && IsReadFailure(listing.summary.status())) {
      first_error.Update(listing.summary.status());
    }
    if (!listing.summary.ok() || !listing.summary->periodic) continue;
    const std::string& run = listing.summary->lineage.run();
    const uint64_t step = listing.summary->progress.step();
    // A checkpoint that was renamed or copied belongs to the user.
    if (listing.tag != DefaultTag(step) && listing.tag != TagOfRun(run, step)) continue;
    if (!IsInHistory(saved.lineage, run, step) || step >= saved.progress.step()) continue;
    if (++kept < keep || listing.tag == latest.value_or("")) continue;
    if (IsAnotherJobsLast(*listing.summary, saved)) continue;
    const absl::Status removed = RemoveCheckpoint(directory, listing, is_wanted);
    if (!absl::IsNotFound(removed)) first_error.Update(removed);
  }
  return first_error;
}

// The files of one save in one folder, which no manifest names.
struct Leftover {
  Writers writers = Writers::kUnmarked;
  Relation relation = Relation::kUnrelated;
  bool is_idle = false;
  bool has_automatic_tag = false;
  bool is_beside_manifest = false;
};

// Leftover files may also belong to another run's save that is under way or, without a writer's
// mark, to a checkpoint that somebody is copying. A run's own saves are written one at a time.
bool IsAbandoned(const Leftover& leftover) {
  const bool is_own = leftover.relation == Relation::kOwn;
  if (is_own && leftover.has_automatic_tag) return true;
  if (leftover.writers == Writers::kUnknown) return is_own || leftover.is_idle;
  if (leftover.writers != Writers::kUnmarked) return leftover.writers == Writers::kEnded;
  return leftover.has_automatic_tag && leftover.is_idle &&
         (leftover.relation == Relation::kAncestor || leftover.is_beside_manifest);
}

bool AreIdle(const Directory& folder, const std::vector<std::string>& names, absl::Time now) {
  return std::ranges::all_of(names, [&](const std::string& name) {
    return now - folder.ChangeTime(name).value_or(now) >= kAbandonedAfter;
  });
}

void Sweep(const Directory& directory, const std::vector<Listing>& listings,
           const std::string& own_tag, const Summary& saved, IsWanted is_wanted) {
  const absl::StatusOr<Directory> own = directory.Child(own_tag);
  const absl::StatusOr<absl::Time> now = own.ok() ? own->ChangeTime(kManifestName) : own.status();
  if (!now.ok()) return;
  std::set<std::string> published{saved.id};
  std::map<std::string, bool> is_readable;
  for (const Listing& listing : listings) {
    is_readable[listing.tag] = listing.summary.ok();
    if (listing.summary.ok()) published.insert(listing.summary->id);
  }
  for (const std::string& tag : NamesIn(directory)) {
    if (const auto id = SaveIdOf(tag); id && tag == TemporaryFileName(kLatestName, *id)) {
      if (is_wanted()) directory.Remove(tag).IgnoreError();
    }
    if (!CheckTag(tag).ok()) continue;
    const bool has_manifest = is_readable.contains(tag);
    const absl::StatusOr<Directory> folder = directory.Child(tag);
    if (!folder.ok() || (has_manifest && !is_readable[tag])) continue;
    for (const auto& [id, names] : FilesBySave(*folder)) {
      if (published.contains(id)) {
        RemoveMarks(*folder, names);  // Its publisher may have been killed.
        continue;
      }
      if (!IsAbandoned({.writers = ExamineWriters(*folder, id, names),
                        .relation = RelationOfSave(saved.lineage, id),
                        .is_idle = AreIdle(*folder, names, *now),
                        .has_automatic_tag = IsAutomatic(tag),
                        .is_beside_manifest = has_manifest})) {
        continue;
      }
      if (!is_wanted()) return;
      RemoveFiles(*folder, [swept = id](const std::string& each) { return each == swept; });
      directory.Remove(tag).IgnoreError();  // This fails unless it is empty.
    }
  }
}

}  // namespace

std::map<std::string, std::vector<std::string>> FilesBySave(const Directory& folder) {
  std::map<std::string, std::vector<std::string>> files;
  for (const std::string& name : NamesIn(folder)) {
    if (const std::optional<std::string> id = SaveIdOf(name)) files[*id].push_back(name);
  }
  return files;
}

void RemoveFiles(const Directory& folder, absl::FunctionRef<bool(const std::string&)> of_save) {
  for (const std::string& name : NamesIn(folder)) {
    if (const auto id = SaveIdOf(name); id && of_save(*id)) folder.Remove(name).IgnoreError();
  }
}

absl::Status CleanUp(const Directory& directory, const std::string& tag, const Summary& saved,
                     uint32_t keep, IsWanted is_wanted) {
  const absl::StatusOr<std::vector<Listing>> listings =
      ListCheckpoints(directory, IfUnreadable::kList);
  if (!listings.ok()) return keep > 0 ? listings.status() : absl::OkStatus();
  absl::Status pruned =
      keep > 0 ? Prune(directory, *listings, saved, keep, is_wanted) : absl::OkStatus();
  Sweep(directory, *listings, tag, saved, is_wanted);
  return pruned;
}

}  // namespace zerod::checkpoint
