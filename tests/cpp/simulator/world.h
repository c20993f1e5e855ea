// What the simulator's processes share: the random numbers, the clock and the messages in flight.
#pragma once

#include <cstring>
#include <deque>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/messages.h"
#include "server/coordinator/outbox.h"
#include "server/shard/shard.h"
#include "tests/cpp/checks.h"
#include "tests/cpp/simulator/oracle.h"

// Ends the run unless the condition holds. The message's parts are evaluated only then.
#define SIM_REQUIRE(condition, ...) \
  ((condition) ? void() : throw std::runtime_error(absl::StrCat(__VA_ARGS__)))
#define SIM_TRACE(world, ...)                                                                 \
  ((world).traces ? void(std::cout << absl::StrCat((world).now_s, " s: ", __VA_ARGS__, "\n")) \
                  : void())

namespace zerod::test::sim {

using server::PeerId;

inline constexpr int kLeaseS = 6;
inline constexpr uint32_t kTeamSize = 2;
inline constexpr const char* kJob = "job";
inline constexpr const char* kCheckpointRoot = "/checkpoints";

// How often each situation of interest was reached.
using Coverage = std::map<std::string, int64_t>;

// A connection to the coordinator. It keeps the order, and loses messages only as it breaks.
template <typename Up, typename Down>
struct Stream {
  PeerId peer = 0;
  std::deque<Up> up;
  std::deque<Down> down;
  bool is_closed = false;           // by the process; it follows `up`
  std::optional<absl::Status> end;  // by the coordinator; it follows `down`
  int cut_until_s = 0;
  uint64_t election = 0;  // that its coordinator has won
  // Hands a daemon a draft at once, as if the coordinator had waited for its answer. It returns
  // whether the daemon has taken it.
  std::function<bool(const v1::RecordCopy&)> offer_draft = nullptr;
};
using TrainerStream = Stream<v1::TrainerMessage, v1::CoordinatorMessage>;
using DaemonStream = Stream<v1::DaemonMessage, v1::DaemonCommand>;
using ReaderStream = Stream<v1::ReaderMessage, v1::ReaderEvent>;

// A request for whole chunks.
struct Frame {
  void Add(uint32_t chunk) {
    v1::Piece& piece = *request.add_pieces();
    piece.set_tensor(model.IdOf(TensorOf(chunk)));
    piece.set_chunk(chunk - kFirstChunk[TensorOf(chunk)]);
    piece.set_dtype(v1::DTYPE_FLOAT32);
  }
  void Add(uint32_t chunk, const Values& its_values) {
    values[request.pieces_size()] = its_values;
    Add(chunk);
  }

  size_t daemon = 0;
  uint64_t step = 0;  // whose state a fetch must see
  Model model;
  v1::Request request;
  std::array<Values, kChunks> values{};
  bool is_edited = false;  // A fetch of sums must see them revised or replaced.
  bool was_served = false;
  bool may_repeat = true;  // false for a write that a later one replaces
};

// The simulator has one thread, so a frame that would wait at its shard's gate ends with this
// error.
inline absl::Status NeverWait() { return absl::DeadlineExceededError("the frame would wait"); }

struct World {
  explicit World(uint64_t seed, bool traces, Coverage& coverage)
      : dice(seed), traces(traces), coverage(coverage) {}

  // Compares whatever a fetch brings with the oracle.
  absl::Status Serve(server::Shard& shard, const Frame& frame) {
    const v1::Request& request = frame.request;
    const size_t pieces = request.pieces_size();
    std::array<std::byte, kChunks * kPieceAlignmentBytes> buffer{};
    size_t payload_bytes = 0;
    for (size_t i = 0; i < pieces && !request.has_fetch(); ++i) {
      std::memcpy(&buffer[i * kPieceAlignmentBytes], &frame.values[i], sizeof(Values));
      payload_bytes = i * kPieceAlignmentBytes + sizeof(Values);
    }
    absl::Status status = shard.Serve(request, buffer, payload_bytes, scratch, NeverWait).status();
    SIM_TRACE(*this, "daemon ", frame.daemon, " serves ", request.ShortDebugString(), ": ",
              status.ToString());
    if (!status.ok() || !request.has_fetch()) return status;
    const Oracle::State& state = oracle.After(frame.step);
    const auto& expected = request.fetch().slot() == kMomentum ? state.momentum : state.weights;
    for (size_t i = 0; i < pieces; ++i) {
      const v1::Piece& piece = request.pieces(static_cast<int>(i));
      const uint32_t chunk = kFirstChunk[frame.model.TensorWith(piece.tensor())] + piece.chunk();
      const Values values = request.fetch().slot() == kGradientSlot
                                ? oracle.Sum(frame.step, chunk, frame.is_edited)
                                : expected[chunk];
      const std::span<const std::byte> bits = std::as_bytes(std::span(values));
      SIM_REQUIRE(std::memcmp(&buffer[i * kPieceAlignmentBytes], bits.data(), bits.size()) == 0,
                  "chunk ", chunk, " differs from the oracle's after step ", frame.step);
    }
    return status;
  }

  // Notes a fault that may cost a daemon its shard. A journaled job survives while it has a copy.
  void MarkFaulty(const std::string& daemon_id) {
    has_faulty_daemon = true;
    faulty.insert(daemon_id);
    may_lose_state |= !is_journaled;
  }

  // Returns the checkpoint that the members load of their own accord at the start of this attempt,
  // or an empty path. The first member to ask decides for all.
  const std::string& LoadAt(const v1::Stamp& stamp) {
    const auto [plan, is_new] = planned_loads.try_emplace({stamp.job_id(), stamp.attempt()});
    if (is_new && loads && !faults_stopped && !checkpoints.empty() && dice.OneIn(4)) {
      plan->second =
          std::next(checkpoints.begin(), dice.Between(0, std::ssize(checkpoints) - 1))->first;
    }
    return plan->second;
  }

  Dice dice;
  const bool traces;
  Coverage& coverage;

  // Each seed has its own kind of job, and its own kinds of faults.
  const bool is_deterministic = !dice.OneIn(3);
  const bool is_harsh = dice.OneIn(2);  // daemons are killed and cut off too
  const bool amends = dice.OneIn(3);
  const bool loads = dice.OneIn(3);
  const bool has_teams = dice.OneIn(3);
  const bool has_readers = dice.OneIn(2);
  const int step_timeout_s = dice.OneIn(4) ? 2 * kLeaseS : 1800;
  const uint64_t save_every_steps = dice.Between(1, 6);
  const uint32_t replicas = dice.OneIn(2) ? 1 : dice.OneIn(4) ? 3 : 2;
  const bool elects = dice.OneIn(2);  // as with etcd
  const bool is_journaled = elects || replicas > 1;
  const bool abridges = elects && dice.OneIn(2);  // as for a model with many tensors
  const bool uses_gradients = dice.OneIn(2);
  Oracle oracle{is_deterministic, uses_gradients};

  int now_s = 0;
  bool faults_stopped = false;
  bool has_read_after_faults = false;
  // The job's step and tensors, as the coordinator has last announced them.
  uint64_t step = 0;
  Model model;
  // Some daemon has been killed, cut off or the like, so frames may be refused.
  bool has_faulty_daemon = false;
  // The ids of the daemons whose present shard, if any, may be given up.
  std::set<std::string> faulty;
  // Something has happened after which the job may go back to a checkpoint.
  bool may_lose_state = false;
  // Copies of frames that were served, and frames whose trainer has gone. They come in any order.
  std::vector<Frame> late_frames;
  // The checkpoints by path. Their values were compared with the oracle's as they were written.
  std::map<std::string, v1::Ledger> checkpoints;
  // The checkpoint to load, by job id and attempt.
  std::map<std::pair<std::string, uint64_t>, std::string> planned_loads;
  std::vector<server::ResolvedPiece> scratch;
};

}  // namespace zerod::test::sim
