#include "cli/checkpoints.h"

#include <cstdio>

#include "cli/meter.h"
#include "cli/rescue.h"
#include "common/checkpoint/catalog.h"
#include "common/status.h"

namespace zerod::cli {
namespace {

absl::StatusOr<std::string> SaveThroughCoordinator(const ReaderOptions& reader,
                                                   const SaveOptions& options) {
  constexpr double kPollS = 0.1;
  ZEROD_ASSIGN_OR_RETURN(const std::unique_ptr<Save> save, Save::Start(reader, options));
  absl::StatusOr<std::optional<std::string>> path;
  for (Meter meter("saving"); (path = save->Wait(kPollS)).ok() && !path->has_value();) {
    const Headway headway = save->headway();
    meter.Show(headway.done_bytes, headway.total_bytes);
  }
  ZEROD_RETURN_IF_ERROR(path.status());
  return **path;
}

}  // namespace

absl::Status SaveJob(const ReaderOptions& reader, const SaveOptions& options) {
  absl::StatusOr<std::string> path = SaveThroughCoordinator(reader, options);
  if (const absl::Status failure = path.status(); absl::IsUnavailable(failure)) {
    path = SaveFromDaemons(reader, options);
    if (absl::IsNotFound(path.status())) return failure;
    std::fprintf(stderr, "zeroctl: turned to the job's daemons, since: %s\n",
                 Printable(std::string(failure.message())).c_str());
  }
  if (absl::IsAlreadyExists(path.status())) {
    return Refused(path.status().message(), "; choose another --tag, or replace it with --force");
  }
  ZEROD_RETURN_IF_ERROR(path.status());
  std::printf("saved %s\n", path->c_str());
  return absl::OkStatus();
}

absl::StatusOr<checkpoint::Reader> OpenCheckpoint(const std::string& path) {
  ZEROD_ASSIGN_OR_RETURN(const checkpoint::Candidates candidates,
                         checkpoint::FindCandidates(path, ""));
  if (candidates.paths.empty() && absl::IsNotFound(candidates.latest)) {
    return checkpoint::Reader::Open(path);  // Its error says what is there instead.
  }
  if (!candidates.latest.ok()) {
    return Refused(candidates.latest.message(), "; name one checkpoint",
                   candidates.paths.empty() ? "" : ", such as " + candidates.paths.front());
  }
  ZEROD_RETURN_IF_ERROR(candidates.ambiguity);
  return checkpoint::Reader::Open(candidates.paths.front());
}

absl::Status Verify(const std::string& path) {
  ZEROD_ASSIGN_OR_RETURN(checkpoint::Reader reader, OpenCheckpoint(path));
  const uint64_t total_bytes = reader.SizeBytes(/*masters_only=*/false);
  {
    Meter meter("checking");
    uint64_t done_bytes = 0;
    ZEROD_RETURN_IF_ERROR(
        reader.Verify([&](size_t bytes) { meter.Show(done_bytes += bytes, total_bytes); }));
  }
  const checkpoint::Summary& summary = reader.summary();
  std::puts(absl::StrCat(reader.path(), " is whole: step ", summary.progress.step(), " of job '",
                         summary.job, "', ", reader.tensors().size(), " tensors, ",
                         FormatBytes(total_bytes))
                .c_str());
  return absl::OkStatus();
}

}  // namespace zerod::cli
