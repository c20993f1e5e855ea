// A process that reads one snapshot of the job, or asks for one save, without joining the job.
#pragma once

#include "tests/cpp/simulator/daemon.h"

namespace zerod::test::sim {

class Reader {
 public:
  Reader(World& world, const Daemon::All& daemons, std::shared_ptr<ReaderStream> stream)
      : world_(world), daemons_(daemons), stream_(std::move(stream)) {
    v1::OpenRead& open = *stream_->up.emplace_back().mutable_open();
    open.set_protocol_version(kProtocolVersion);
    open.set_job(kJob);
    open.set_timeout_s(kLeaseS);
    if (saves_) {
      open.mutable_save()->set_directory(kCheckpointRoot);
      open.mutable_save()->set_replace(true);
    } else {
      open.set_read_masters(reads_masters_);
    }
  }

  bool has_exited() const { return stream_->is_closed; }
  void Kill() { stream_->is_closed = true; }
  void Beat() { stream_->up.emplace_back().mutable_heartbeat(); }

  // Does one thing, if it can. A reader that is fetching learns only from a daemon that its
  // snapshot has ended.
  bool Act() {
    if (has_exited() || (!world_.faults_stopped && world_.now_s < paused_until_s_)) return false;
    return frames_.empty() ? Listen() : Fetch();
  }

 private:
  bool Listen() {
    if (!world_.faults_stopped && world_.now_s < stream_->cut_until_s) return false;
    if (stream_->down.empty()) {
      if (!stream_->end) return false;
      const absl::Status& why = *stream_->end;
      SIM_REQUIRE(absl::IsUnavailable(why) || absl::IsAborted(why) || absl::IsNotFound(why) ||
                      absl::IsDeadlineExceeded(why) || absl::IsDataLoss(why) ||
                      absl::IsResourceExhausted(why),
                  "a reader was sent away: ", why.ToString());
      Kill();
      return true;
    }
    const v1::ReaderEvent event = std::move(stream_->down.front());
    stream_->down.pop_front();
    SIM_TRACE(world_, "reader ", stream_->peer, " hears ", event.ShortDebugString());
    if (event.has_pinned()) OnPinned(event.pinned());
    if (event.has_saved()) OnSaved(event.saved());
    return true;
  }

  // Each chunk gets a frame of its own, so that much can happen between the first and the last.
  void OnPinned(const v1::Pinned& pinned) {
    step_ = pinned.step();
    if (saves_) return;
    const Model model(pinned.spec());
    const Ids chunks = model.Chunks();
    auto chunk = chunks.begin();
    for (const v1::Placement::Range& range : pinned.placement().ranges()) {
      const v1::Endpoint& primary = pinned.placement().daemons(static_cast<int>(range.daemon()));
      for (uint64_t i = 0; i < range.chunks(); ++i) {
        Frame& frame = frames_.emplace_back(
            Frame{.daemon = Daemon::IndexOf(primary.daemon_id()), .step = step_, .model = model});
        *frame.request.mutable_stamp() = pinned.stamp();
        frame.request.set_snapshot(pinned.snapshot());
        frame.request.mutable_fetch()->set_slot(reads_masters_ ? "master" : "");
        frame.Add(*chunk++);
      }
    }
    SIM_REQUIRE(chunk == chunks.end(), "a snapshot's placement does not fit its tensors");
  }

  // The daemons have compared the values with the oracle's as they wrote them.
  void OnSaved(const v1::Saved& saved) {
    Kill();
    if (saved.has_error()) return;
    const auto found = world_.checkpoints.find(saved.path());
    SIM_REQUIRE(found != world_.checkpoints.end() && found->second.progress().step() == step_,
                saved.path(), " is reported as saved, but does not hold step ", step_);
    ++world_.coverage["a reader gets its save"];
  }

  bool Fetch() {
    const std::optional<absl::Status> status =
        daemons_[frames_.front().daemon]->Serve(frames_.front());
    if (!status) return false;
    if (!status->ok()) {
      SIM_REQUIRE(stream_->end || world_.has_faulty_daemon,
                  "a reader has a snapshot, but its fetch was refused: ", status->ToString());
      const std::string why(stream_->end.value_or(absl::OkStatus()).message());
      if (Mentions(why, "has moved")) ++world_.coverage["a move ends a snapshot"];
      if (Mentions(why, "have changed")) ++world_.coverage["an amendment ends a snapshot"];
      Kill();
      return true;
    }
    frames_.pop_front();
    if (world_.dice.OneIn(4)) {
      paused_until_s_ = world_.now_s + static_cast<int>(world_.dice.Between(1, kLeaseS));
    }
    if (!frames_.empty()) return true;
    if (step_ != world_.step) ++world_.coverage["a snapshot outlasts its step"];
    world_.has_read_after_faults |= world_.faults_stopped;
    Kill();
    return true;
  }

  World& world_;
  const Daemon::All& daemons_;
  const std::shared_ptr<ReaderStream> stream_;
  const bool saves_ = !world_.faults_stopped && world_.dice.OneIn(4);
  const bool reads_masters_ = world_.dice.OneIn(2);
  uint64_t step_ = 0;  // that the snapshot holds
  std::deque<Frame> frames_;
  int paused_until_s_ = 0;
};

}  // namespace zerod::test::sim
