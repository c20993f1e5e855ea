#include "common/checkpoint/catalog.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "common/checkpoint/lineage.h"
#include "common/checkpoint/names.h"
#include "common/protocol.h"

namespace zerod::checkpoint {
namespace {

absl::Status NoSuchTag(const io::Directory& directory, const std::string& tag) {
  constexpr size_t kNamed = 3;
  std::vector<std::string> tags;
  for (const Listing& listing : ListCheckpoints(directory).value_or(std::vector<Listing>())) {
    if (tags.size() < kNamed) tags.push_back(listing.tag);
  }
  return Fail(absl::StatusCode::kNotFound, "there is no checkpoint ", directory.PathOf(tag),
              tags.empty() ? "" : "; the newest there: ", absl::StrJoin(tags, ", "));
}

// A launch that forgot to load looks the same as one that was meant to start again. Its periodic
// saves then take `latest` from a run that had come further. `listings` has the newest first.
absl::Status CheckUnambiguous(const io::Directory& directory, const std::vector<Listing>& listings,
                              const std::string& latest) {
  const auto named = std::ranges::find(listings, latest, &Listing::tag);
  if (named == listings.end() || !named->summary.ok()) return absl::OkStatus();
  const Summary& fresh = *named->summary;
  if (!fresh.periodic || !fresh.lineage.ancestors().empty()) return absl::OkStatus();
  const auto further = std::find_if(named, listings.end(), [&](const Listing& older) {
    return older.summary.ok() && older.summary->lineage.run() != fresh.lineage.run() &&
           older.summary->progress.step() > fresh.progress.step();
  });
  if (further == listings.end()) return absl::OkStatus();
  return Refused(
      directory.PathOf(kLatestName), " names ", latest,
      ", a periodic save of a run that did not resume, but an earlier run had come as far as ",
      further->tag, "; name the tag that you mean, or move the other run's checkpoints away");
}

}  // namespace

absl::StatusOr<std::vector<Listing>> ListCheckpoints(const io::Directory& directory,
                                                     IfUnreadable if_unreadable) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> names, directory.List());
  std::vector<Listing> listings;
  for (const std::string& tag : names) {
    if (!CheckTag(tag).ok()) continue;
    const absl::StatusOr<io::Directory> checkpoint = directory.Child(tag);
    // The entry is a file, or a folder that this user may not enter, such as lost+found.
    if (!checkpoint.ok() && !absl::IsInternal(checkpoint.status())) continue;
    absl::StatusOr<Summary> summary =
        checkpoint.ok() ? ReadSummary(*checkpoint) : checkpoint.status();
    if (IsReadFailure(summary.status()) && if_unreadable == IfUnreadable::kFail) {
      return summary.status();
    }
    if (!absl::IsNotFound(summary.status())) listings.push_back({tag, std::move(summary)});
  }
  const auto created = [](const Listing& each) {
    return each.summary.ok() ? each.summary->created_us : -1;
  };
  std::stable_sort(listings.begin(), listings.end(),
                   [&](const Listing& a, const Listing& b) { return created(a) > created(b); });
  return listings;
}

absl::StatusOr<std::string> ReadLatest(const io::Directory& directory) {
  ZEROD_ASSIGN_OR_RETURN(const bool exists, directory.Has(kLatestName));
  if (!exists) {
    return Fail(absl::StatusCode::kNotFound, "there is no ", directory.PathOf(kLatestName));
  }
  ZEROD_ASSIGN_OR_RETURN(const io::File file, directory.OpenFile(kLatestName));
  ZEROD_ASSIGN_OR_RETURN(const uint64_t size_bytes, file.SizeBytes());
  ZEROD_ASSIGN_OR_RETURN(std::string tag,
                         file.ReadText(0, std::min<uint64_t>(size_bytes, 2 * kMaxNameBytes)));
  absl::StripAsciiWhitespace(&tag);
  if (const absl::Status status = CheckTag(tag); !status.ok()) {
    return Fail(absl::StatusCode::kDataLoss, file.path(), " is damaged: ", status.message());
  }
  return tag;
}

absl::StatusOr<Candidates> FindCandidates(const std::string& directory, const std::string& tag) {
  if (directory.empty()) return Invalid("the directory's path is empty");
  const absl::StatusOr<io::Directory> opened = io::Directory::Open(directory);
  if (tag.empty() && absl::IsNotFound(opened.status())) return Candidates{{}, opened.status()};
  ZEROD_RETURN_IF_ERROR(opened.status());
  if (!tag.empty()) {
    ZEROD_RETURN_IF_ERROR(CheckTag(tag));
    ZEROD_ASSIGN_OR_RETURN(const bool exists, opened->Has(tag));
    if (!exists) return NoSuchTag(*opened, tag);
    return Candidates{{opened->PathOf(tag)}};
  }
  const absl::StatusOr<std::string> latest = ReadLatest(*opened);
  if (IsReadFailure(latest.status())) return latest.status();
  ZEROD_ASSIGN_OR_RETURN(const bool is_checkpoint, opened->Has(kManifestName));
  if (is_checkpoint && absl::IsNotFound(latest.status())) return Candidates{{directory}};
  const absl::StatusOr<std::vector<Listing>> listings = ListCheckpoints(*opened);
  if (!latest.ok() && !listings.ok()) return listings.status();
  Candidates candidates{.latest = latest.status(), .listing = listings.status()};
  if (latest.ok()) candidates.paths.push_back(opened->PathOf(*latest));
  if (latest.ok() && listings.ok()) {
    candidates.ambiguity = CheckUnambiguous(*opened, *listings, *latest);
  }
  for (const Listing& listing : listings.value_or(std::vector<Listing>())) {
    if (listing.tag != latest.value_or("")) candidates.paths.push_back(opened->PathOf(listing.tag));
  }
  return candidates;
}

absl::StatusOr<Candidates> FindInHistory(const std::string& directory, const std::string& tag,
                                         const v1::Lineage& lineage) {
  ZEROD_ASSIGN_OR_RETURN(const io::Directory opened, io::Directory::Open(directory));
  const absl::StatusOr<std::vector<Listing>> listings = ListCheckpoints(opened);
  if (!listings.ok())
    return Candidates{.paths = {opened.PathOf(tag)}, .listing = listings.status()};
  Candidates candidates;
  std::vector<std::string> older{opened.PathOf(tag)};
  bool is_newer = true;
  for (const auto& [other, summary] : *listings) {
    is_newer &= other != tag;
    if (other == tag || !summary.ok()) continue;
    const std::string& run = summary->lineage.run();
    if (!IsInHistory(lineage, run, summary->progress.step())) continue;
    (is_newer && run == lineage.run() ? candidates.paths : older).push_back(opened.PathOf(other));
  }
  candidates.paths.insert(candidates.paths.end(), older.begin(), older.end());
  return candidates;
}

}  // namespace zerod::checkpoint
