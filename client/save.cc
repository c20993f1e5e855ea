#include <sys/stat.h>

#include <algorithm>
#include <vector>

#include "absl/time/clock.h"
#include "client/convert.h"
#include "client/job_writer.h"
#include "client/save_impl.h"
#include "client/storage.h"
#include "common/checkpoint/names.h"
#include "common/checkpoint/publish.h"
#include "common/hash.h"
#include "common/io/io_queue.h"
#include "common/messages.h"
#include "common/os/host.h"

namespace zerod {
namespace {

// Long enough for a thread that is merely slow to remove its files, and to tell the true cause.
constexpr absl::Duration kLateness = absl::Seconds(10);

absl::StatusOr<std::string> OutcomeOf(const v1::Saved& saved) {
  ZEROD_RETURN_IF_ERROR(FromProto(saved.error()));
  return saved.path();
}

}  // namespace

absl::StatusOr<uint64_t> client::IdentifyDisk(const std::string& directory) {
  ZEROD_RETURN_IF_ERROR(io::Directory::Open(directory, io::Directory::IfMissing::kCreate).status());
  struct stat info {};
  if (stat(directory.c_str(), &info) != 0) {
    return io::Cannot("examine", directory, io::FileError(errno));
  }
  const std::string name =
      absl::StrCat(HostName(), " ", BootId(), " ", info.st_dev, " ", info.st_ino);
  return Hash(name.data(), name.size()) | 1;
}

absl::StatusOr<std::unique_ptr<Save>> Save::Impl::Start(const ReaderOptions& reader,
                                                        const v1::OpenRead& open,
                                                        std::shared_ptr<const client::JobMap> job,
                                                        const SaveOptions& options) {
  auto impl = std::make_unique<Impl>();
  Impl* const self = impl.get();
  std::unique_ptr<Save> save(new Save(std::move(impl)));
  self->states_.mutable_states()->set_client_state(options.client_state);
  self->states_.mutable_states()->set_user_state(options.user_state);
  self->states_.mutable_states()->set_description(options.description);
  auto& buffers = *self->states_.mutable_states()->mutable_buffers();
  buffers.insert(options.buffers.begin(), options.buffers.end());
  if (job != nullptr) ZEROD_RETURN_IF_ERROR(CheckBuffers(job->layout, buffers));
  if (options.tensors.empty()) {
    self->edits_ended_.Notify();
  } else {
    ZEROD_ASSIGN_OR_RETURN(self->edits_, client::EditsWriter::Create(*job, options.tensors));
  }
  self->storage_timeout_ = absl::Seconds(reader.timeout_s);
  self->directory_path_ = open.save().directory();
  ZEROD_ASSIGN_OR_RETURN(self->reading_, client::Reading::Open(reader, open, std::move(job)));
  if (open.has_save()) {
    ZEROD_ASSIGN_OR_RETURN(const v1::ReaderEvent first, self->Await());
    if (!first.has_pinned()) {
      if (!first.has_saved()) return Unavailable("the coordinator answered out of order");
      self->outcome_ = OutcomeOf(first.saved());
      self->EndEdits();
      self->ended_.Notify();
      return save;
    }
    if (self->edits_)
      ZEROD_RETURN_IF_ERROR(self->BeginEdits(first.pinned(), open.save().member_id()));
  }
  self->reading_->SetInterrupt([self] { return self->given_up_.load(); });
  self->thread_ = std::thread([self] {
    self->outcome_ = self->Follow();
    self->Discard();
    self->ended_.Notify();
  });
  return save;
}

Save::Impl::~Impl() {
  given_up_ = true;
  EndEdits();
  if (thread_.joinable()) thread_.join();
}

void Save::Impl::Dispose(std::unique_ptr<Impl> impl) {
  impl->given_up_ = true;
  impl->EndEdits();
  if (!impl->thread_.joinable() || impl->ended_.WaitForNotificationWithTimeout(
                                       impl->Hangs() ? absl::ZeroDuration() : kLateness)) {
    return;
  }
  std::shared_ptr<void> counted = client::CountHungThread(impl->directory_path_);
  std::thread([impl = std::move(impl), counted = std::move(counted)]() mutable {
    impl.reset();
  }).detach();
}

absl::Status Save::Impl::BeginEdits(const v1::Pinned& pinned, uint64_t member_id) {
  const v1::Destination& destination = pinned.destination();
  if (!checkpoint::CheckDestination(destination).ok() ||
      destination.directory() != directory_path_) {
    return Unavailable("the coordinator answered out of order");
  }
  if (pinned.awaits_states()) {
    edits_->SetDestination(destination, member_id);
    states_.mutable_states()->set_publishes(true);
    states_.mutable_states()->set_has_other_tensors(edits_->has_other_tensors());
  } else {
    edits_.reset();
  }
  if (!edits_ || edits_->is_done()) EndEdits();
  return absl::OkStatus();
}

void Save::Impl::EndEdits() {
  if (!edits_ended_.HasBeenNotified()) edits_ended_.Notify();
}

std::vector<uint32_t> Save::Impl::WantedEdits() const {
  return edits_ended_.HasBeenNotified() ? std::vector<uint32_t>() : edits_->edited();
}

absl::Status Save::Impl::PutEdit(std::span<const std::byte> values,
                                 const std::function<bool()>& interrupted) {
  if (edits_ended_.HasBeenNotified()) return Refused("the save wants no more edits");
  client::Storage storage(directory_path_, storage_timeout_,
                          [&] { return client::CheckInterrupt(interrupted); });
  absl::Status status = edits_->Put(values, storage);
  if (!status.ok()) given_up_ = true;
  if (!status.ok() || edits_->is_done()) EndEdits();
  return status;
}

bool Save::Impl::Hangs() {
  const bool is_over = !reading_->stream().Health().ok();
  const absl::Time now = absl::Now();
  absl::MutexLock lock(&mutex_);
  over_since_ = is_over ? std::optional(over_since_.value_or(now)) : std::nullopt;
  hangs_ |= now - over_since_.value_or(now) >= kLateness && !ended_.HasBeenNotified();
  if (hangs_) given_up_ = true;
  return hangs_;
}

absl::StatusOr<v1::ReaderEvent> Save::Impl::Await() {
  while (true) {
    if (edits_ended_.HasBeenNotified() && std::exchange(owes_states_, false))
      reading_->stream().Send(states_);
    ZEROD_ASSIGN_OR_RETURN(v1::ReaderEvent event, reading_->Await());
    if (!event.has_wants_states()) return event;
    owes_states_ = true;
  }
}

absl::StatusOr<std::string> Save::Impl::Follow() {
  // The caller ends this wait by writing its edits, each with a deadline, or by dropping the save.
  edits_ended_.WaitForNotification();
  if (edits_ && !edits_->is_done()) return absl::CancelledError("the save was given up");
  while (true) {
    ZEROD_ASSIGN_OR_RETURN(const v1::ReaderEvent event, Await());
    if (event.has_saved()) return OutcomeOf(event.saved());
    v1::ReaderMessage answer;
    answer.mutable_report()->set_snapshot(event.command().snapshot());
    absl::Status status = Execute(event.command(), answer);
    if (absl::IsCancelled(status)) return status;
    if (!status.ok()) {
      // Before the report, since the next save may begin at once, and need the room.
      Discard();
      *answer.mutable_report()->mutable_error() = ToProto(status);
    }
    reading_->stream().Send(answer);
  }
}

absl::Status Save::Impl::Execute(const v1::SnapshotCommand& command, v1::ReaderMessage& answer) {
  const bool writes = command.has_write_part();
  const v1::Destination& destination =
      writes ? command.write_part().destination() : command.publish().destination();
  if (!checkpoint::CheckDestination(destination).ok() ||
      destination.directory() != directory_path_ ||
      (writes ? begun_.has_value() : !begun_ && !edits_)) {
    return Unavailable("the coordinator answered out of order");
  }
  if (writes) {
    ZEROD_ASSIGN_OR_RETURN(v1::Part part, Write(command.write_part(), answer));
    *answer.mutable_report()->mutable_part() = std::move(part);
    return absl::OkStatus();
  }
  if (!directory_) {
    ZEROD_ASSIGN_OR_RETURN(directory_, io::Directory::Open(directory_path_));
  }
  begun_.reset();
  has_published_ = true;
  std::span<const checkpoint::OwnTensor> own;
  // A lower member's states, without any edits, may have replaced this one's.
  if (edits_ && command.publish().is_for_editor()) {
    own = edits_->tensors();
    edits_->ReleaseMark();
  } else if (edits_) {
    edits_->Remove();
  }
  answer.mutable_report()->set_published(true);
  const client::JobMap& job = reading_->job();
  const auto is_wanted = [this] { return !given_up_ && reading_->stream().Health().ok(); };
  return checkpoint::Publish(*directory_, job.layout, job.spec, command.publish(), std::move(mark_),
                             is_wanted, own)
      .status();
}

absl::StatusOr<v1::Part> Save::Impl::Write(const v1::WritePart& command,
                                           v1::ReaderMessage& answer) {
  ZEROD_RETURN_IF_ERROR(client::AdmitToStorage(directory_path_));
  ZEROD_ASSIGN_OR_RETURN(directory_,
                         io::Directory::Open(directory_path_, io::Directory::IfMissing::kCreate));
  begun_ = command.destination();
  const auto fetch = [&](const std::string& slot, std::span<const client::ChunkView> parts) {
    if (given_up_) return absl::CancelledError("the save was given up");
    return reading_->Fetch(slot, parts);
  };
  const auto report = [&](uint64_t bytes) {
    answer.mutable_report()->set_written_bytes(bytes);
    reading_->stream().Send(answer);
  };
  absl::StatusOr<checkpoint::WrittenPart> written =
      client::WriteWholeJob(*directory_, reading_->job().layout, command, fetch, report);
  reading_->CloseLanes();
  ZEROD_RETURN_IF_ERROR(written.status());
  mark_ = std::move(written->mark);
  return std::move(written->part);
}

void Save::Impl::Discard() {
  mark_.reset();
  if (edits_ && !has_published_) edits_->Remove();
  if (begun_) checkpoint::Discard(*directory_, *std::exchange(begun_, std::nullopt));
}

absl::StatusOr<std::optional<std::string>> Save::Impl::Wait(double timeout_s) {
  if (getpid() != pid) return Refused("a forked child cannot wait for its parent's save");
  for (absl::Duration left = absl::Seconds(timeout_s); !Hangs(); left -= Deadline::kSlice) {
    if (ended_.WaitForNotificationWithTimeout(std::min(left, Deadline::kSlice))) return outcome_;
    if (left <= Deadline::kSlice) return std::nullopt;
  }
  return Fail(absl::StatusCode::kDeadlineExceeded, "the storage at ", directory_path_,
              " does not answer, and the save was given up");
}

Headway Save::Impl::headway() const {
  const v1::HeartbeatReply reply = reading_->stream().heartbeat_reply();
  return {reply.waiting_for(), reply.written_bytes(), reply.total_bytes()};
}

absl::StatusOr<std::unique_ptr<Save>> Save::Start(const ReaderOptions& reader,
                                                  const SaveOptions& options) {
  if (!options.client_state.empty() || !options.user_state.empty() ||
      !options.description.empty() || !options.buffers.empty() || !options.tensors.empty()) {
    return Invalid("only a member of the job can save a state of its own");
  }
  v1::OpenRead open;
  ZEROD_ASSIGN_OR_RETURN(*open.mutable_save(), client::ToProto(options));
  return Impl::Start(reader, open, nullptr);
}

Save::Save(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Save::~Save() {
  if (!client::LeakIfForked(impl_)) Impl::Dispose(std::move(impl_));
}

std::vector<uint32_t> Save::WantedEdits() const { return impl_->WantedEdits(); }

absl::Status Save::PutEdit(std::span<const std::byte> values,
                           const std::function<bool()>& interrupted) {
  return impl_->PutEdit(values, interrupted);
}

absl::StatusOr<std::optional<std::string>> Save::Wait(double timeout_s) {
  return impl_->Wait(timeout_s);
}

Headway Save::headway() const { return impl_->headway(); }

}  // namespace zerod
