// Runs a trainer's pushes and fetches, on the caller's thread or beside it.
#pragma once

#include <memory>
#include <span>

#include "client/background.h"
#include "client/data_path.h"
#include "zerod/trainer.h"

namespace zerod::client {

// It owns the threads that use the lanes, and orders their tasks behind the device's work. It only
// returns errors; its Session decides which of them end the membership.
class Transfers {
 public:
  using Task = Background::Task;

  // `check` is asked between the slices of every wait, on any of the threads.
  Transfers(const TrainerOptions& options, Task check)
      : options_(options), check_(std::move(check)) {}

  // Destroys `lanes`, which may be null. The device has `patience` to become idle, and as much to
  // give their memory back. After an error or an interrupt their memory may stay, and no others are
  // to be opened.
  absl::Status Release(std::unique_ptr<DataPath> lanes, absl::Duration patience);
  bool device_hangs() const { return device_hangs_; }
  void NoteOutcome(const absl::Status& status) { device_hangs_ |= IsHang(status); }

  // Runs the task on the lanes once earlier pushes have ended, and waits for it.
  absl::Status Push(std::span<const ConstView> views, Task task);
  // Queues it behind those. It is skipped if one of them has failed.
  absl::Status StartPush(std::span<const ConstView> views, Task task);
  // For a task without views: queues it if pushes are under way, and otherwise runs it.
  absl::Status AfterPushes(Task task);
  absl::StatusOr<size_t> AwaitPushes(size_t most) { return pusher_.AwaitAllBut(most, check_); }

  absl::Status Fetch(std::span<const ConstView> views, Task task);
  absl::StatusOr<uint64_t> StartFetch(std::span<const ConstView> views, Task task);
  absl::Status AwaitFetch(uint64_t ticket) { return fetcher_.Await(ticket, check_); }
  void DropFetch(uint64_t ticket) { fetcher_.Drop(ticket); }
  // Like Fetch, but it does not queue behind fetches.
  absl::Status Hash(std::span<const ConstView> views, Task task);

  void DropFetches() { fetcher_.DropAll(); }
  void DropAll();

 private:
  // Returns the task, made to wait for what the caller has queued on the device if a view is there.
  absl::StatusOr<Task> WhenReady(std::span<const ConstView> views, Task task);
  // Runs it on this thread, unless a view is on the device. `background` must be idle.
  absl::Status Run(Background& background, std::span<const ConstView> views, Task task);
  // Waits for all that the caller has queued there.
  absl::Status AwaitDevice(absl::Duration patience);

  const TrainerOptions& options_;
  const Task check_;
  bool device_hangs_ = false;
  absl::Status push_failure_;  // used only by the pusher's thread
  // These come last, since their threads use the rest.
  Background fetcher_;
  Background pusher_;
  Background hasher_;
};

}  // namespace zerod::client
