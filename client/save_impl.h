// Follows a save to its end on a thread of its own, and writes it if the coordinator says so.
#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "client/edits_writer.h"
#include "client/reading.h"
#include "common/checkpoint/writer_mark.h"
#include "common/io/directory.h"
#include "zerod/checkpoint.h"

namespace zerod {
namespace client {

// Creates the directory, and returns a number other than 0 that processes share only if the path
// leads them to the same one. Different hosts never share it.
absl::StatusOr<uint64_t> IdentifyDisk(const std::string& directory);

}  // namespace client

class Save::Impl {
 public:
  // `open` is for a save, or to await saves. `job`, and the states in `options`, are a member's.
  static absl::StatusOr<std::unique_ptr<Save>> Start(const ReaderOptions& reader,
                                                     const v1::OpenRead& open,
                                                     std::shared_ptr<const client::JobMap> job,
                                                     const SaveOptions& options = {});
  ~Impl();
  // Destroys it, without waiting long for a thread that hangs in the storage.
  static void Dispose(std::unique_ptr<Impl> impl);

  std::vector<uint32_t> WantedEdits() const;
  absl::Status PutEdit(std::span<const std::byte> values, const std::function<bool()>& interrupted);
  absl::StatusOr<std::optional<std::string>> Wait(double timeout_s);
  Headway headway() const;

  const pid_t pid = getpid();

 private:
  // Whether its thread has missed the end of the save, and so must be in the storage.
  bool Hangs();
  // Returns the next event, but answers a request for the states itself, once any edits are
  // written.
  absl::StatusOr<v1::ReaderEvent> Await();
  // Lets the caller write its edits if they are the ones to be saved, and otherwise drops them.
  absl::Status BeginEdits(const v1::Pinned& pinned, uint64_t member_id);
  void EndEdits();
  absl::StatusOr<std::string> Follow();
  absl::Status Execute(const v1::SnapshotCommand& command, v1::ReaderMessage& answer);
  absl::StatusOr<v1::Part> Write(const v1::WritePart& command, v1::ReaderMessage& answer);
  // Removes the files of a save that was begun and not published.
  void Discard();

  // The caller named it. Nothing is written elsewhere, whatever a coordinator says.
  std::string directory_path_;
  v1::ReaderMessage states_;
  bool owes_states_ = false;
  // The caller's thread uses this until `edits_ended_`, and the save's own afterwards.
  std::unique_ptr<client::EditsWriter> edits_;
  absl::Notification edits_ended_;
  absl::Duration storage_timeout_;
  bool has_published_ = false;  // or has tried to, which cleans up after an error
  std::optional<io::Directory> directory_;
  // Set while this process has files of the save that are not published.
  std::optional<v1::Destination> begun_;
  checkpoint::WriterMark mark_;
  std::unique_ptr<client::Reading> reading_;
  std::atomic<bool> given_up_ = false;
  absl::StatusOr<std::string> outcome_;
  absl::Notification ended_;
  absl::Mutex mutex_;
  std::optional<absl::Time> over_since_ ABSL_GUARDED_BY(mutex_);
  bool hangs_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace zerod
