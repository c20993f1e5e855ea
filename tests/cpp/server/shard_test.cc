// A shard, with the test as its coordinator and its trainers.
#include "server/shard/shard.h"

#include <future>
#include <limits>
#include <map>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "common/deadline.h"
#include "common/messages.h"
#include "common/rules.h"
#include "server/exact_sum.h"
#include "server/shard/command_queue.h"
#include "server/tiers/disks.h"
#include "tests/cpp/checks.h"
#include "tests/cpp/scratch_directory.h"
#include "tests/cpp/specs.h"

namespace zerod::test {
namespace {

using server::MemoryBudget;
using server::Shard;
using Floats = std::vector<float>;
using Halves = std::vector<uint16_t>;

// The tensors of the fixture's job.
enum : uint32_t { kMatrix, kVector, kNarrow, kCounter, kTable, kSplit };

v1::Piece PieceOf(uint32_t tensor, uint32_t chunk = 0, const std::optional<Box>& box = {}) {
  v1::Piece piece;
  piece.set_tensor(tensor);
  piece.set_chunk(chunk);
  piece.set_dtype(v1::DTYPE_FLOAT32);
  if (box) *piece.mutable_box() = ToProto(*box);
  return piece;
}

v1::Piece Typed(v1::Piece piece, v1::DType dtype) {
  piece.set_dtype(dtype);
  return piece;
}

// Members 1 and 2 are in attempt 1, and all values are zero.
class ShardTest : public testing::Test {
 protected:
  ShardTest() {
    stamp_.set_job_id("id");
    stamp_.set_term(1);
    Create(Spec({{{4, 3}, 6},
                 {{2}},
                 {{4}, 0, kTrainable, v1::DTYPE_BFLOAT16},
                 {{2}, 0, kBuffer},
                 {{2}, 0, kFrozen},
                 {{4}, 2}}));
  }

  // Another daemon has the job's last chunk.
  static v1::CreateShard Command(const v1::JobSpec& spec, double patience_s = 60) {
    v1::CreateShard create;
    *create.mutable_spec() = spec;
    create.set_lease_s(patience_s);
    for (uint32_t daemon : {0, 1}) {
      create.mutable_placement()->add_daemons();
      v1::Placement::Range& range = *create.mutable_placement()->add_ranges();
      range.set_daemon(daemon);
      range.set_chunks(daemon == 0 ? Must(Layout::Create(spec)).chunks() - 1 : 1);
    }
    return create;
  }

  void Create(const v1::JobSpec& spec, double patience_s = 60) {
    shard_.reset();
    stamp_.set_attempt(0);
    shard_ = Must(Shard::Create(stamp_, Command(spec, patience_s), resources_, [](const auto&) {}));
    NextAttempt();
  }

  static v1::Roster Roster(const Ids& members = {1, 2}) {
    v1::Roster roster;
    roster.mutable_members()->Add(members.begin(), members.end());
    return roster;
  }

  void NextAttempt(const v1::Roster& roster = Roster()) {
    stamp_.set_attempt(stamp_.attempt() + 1);
    Must(shard_->SetRoster(stamp_, roster));
  }

  void NextTerm(const Ids& writers) {
    stamp_.set_term(stamp_.term() + 1);
    v1::Roster roster = Roster();
    roster.mutable_writers()->Add(writers.begin(), writers.end());
    Must(shard_->SetRoster(stamp_, roster));
  }

  v1::Request Request(const v1::Piece& piece, uint64_t member = 1) const {
    v1::Request request;
    *request.mutable_stamp() = stamp_;
    request.set_member_id(member);
    *request.add_pieces() = piece;
    return request;
  }

  v1::Request PushOf(const v1::Piece& piece, uint64_t member = 1) {
    v1::Request request = Request(piece, member);
    request.mutable_push()->set_sequence(++sequence_);
    request.mutable_push()->set_weight(1);
    request.mutable_push()->set_scale(1);
    return request;
  }

  v1::Request FetchOf(const v1::Piece& piece, const std::string& slot = "") const {
    v1::Request request = Request(piece);
    request.mutable_fetch()->set_slot(slot);
    return request;
  }

  v1::Request WriteOf(const v1::Piece& piece, const std::string& slot, uint64_t member = 1) const {
    v1::Request request = Request(piece, member);
    request.mutable_write()->set_slot(slot);
    return request;
  }

  // Returns the reply's payload. Thread-safe.
  template <typename T = float>
  absl::StatusOr<std::vector<T>> Serve(const v1::Request& request, std::vector<T> slot = {},
                                       server::Gate::Check check = absl::OkStatus) const {
    const size_t payload_bytes = slot.size() * sizeof(T);
    slot.resize(kFrameBytes / sizeof(T));
    std::vector<server::ResolvedPiece> scratch;
    ZEROD_ASSIGN_OR_RETURN(const size_t bytes,
                           shard_->Serve(request, std::as_writable_bytes(std::span(slot)),
                                         payload_bytes, scratch, check));
    slot.resize(bytes / sizeof(T));
    return slot;
  }

  void Push(const v1::Piece& piece, const Floats& values, uint64_t member = 1) {
    Must(Serve(PushOf(piece, member), values));
  }

  Floats Fetch(const v1::Piece& piece, const std::string& slot = "") const {
    return Must(Serve(FetchOf(piece, slot)));
  }

  double Squares() {
    measured_ = Must(shard_->Measure(stamp_.attempt(), {}));
    server::ExactSum sum;
    std::copy_n(measured_.sum_of_squares().begin(), sum.limbs.size(), sum.limbs.begin());
    return sum.Value();
  }

  // By default the weights move by the sum itself.
  void Update(const Ids& tensors, const Sgd& sgd = {.lr = 1, .maximize = true},
              uint64_t buffer_source = 1) {
    v1::Update update;
    update.set_attempt(stamp_.attempt());
    *update.mutable_tensors() = SetOf(tensors);
    for (uint32_t tensor : tensors) update.add_update_counts(++update_counts_[tensor]);
    update.set_sum_factor(1);
    *update.add_groups() = ToProto(sgd);
    update.set_buffer_source(buffer_source);
    *update.mutable_kept() = SetOf(kept_);
    *update.mutable_roster() = Roster();
    stamp_.set_attempt(stamp_.attempt() + 1);
    Must(shard_->Update(stamp_, update));
  }

  MemoryBudget budget_{uint64_t{1} << 28};
  kernels::ThreadPool pool_{2};
  const server::Resources resources_{budget_, pool_};
  std::map<uint32_t, uint64_t> update_counts_;
  Ids kept_;  // the tensors whose sums Update keeps
  v1::Stamp stamp_;
  uint64_t sequence_ = 0;
  v1::Measurement measured_;
  std::shared_ptr<Shard> shard_;
};

TEST_F(ShardTest, NewLanesMayNumberTheirPushesAfreshInANewAttempt) {
  Push(PieceOf(kVector), {1, 2});
  Push(PieceOf(kVector), {1, 2});
  NextAttempt();
  sequence_ = 0;
  EXPECT_OK(Serve(PushOf(PieceOf(kVector)), Floats{3, 4}));
}

TEST_F(ShardTest, AQueuedRevisionIsNotPassedOverForALaterRoster) {
  std::promise<void> are_queued;
  server::CommandQueue queue(resources_, [&](const v1::DaemonMessage& answer) {
    if (answer.has_measurement()) are_queued.get_future().wait();
  });
  v1::DaemonCommand command;
  *command.mutable_stamp() = stamp_;
  *command.mutable_create_shard() = Command(shard_->store().spec());
  queue.Add(command);
  *command.mutable_roster() = Roster();
  queue.Add(command);
  Deadline deadline(absl::Seconds(30));
  for (; !(shard_ = queue.shard()); absl::SleepFor(Deadline::kSlice))
    ASSERT_OK(deadline.Continue());
  Push(PieceOf(kVector), {1, 2});

  command.mutable_measure();
  queue.Add(command);
  stamp_.set_term(stamp_.term() + 1);
  *command.mutable_stamp() = stamp_;
  *command.mutable_roster() = Roster();
  *command.mutable_roster()->mutable_revision()->mutable_cleared() = SetOf({kVector});
  queue.Add(command);
  *command.mutable_roster() = Roster({1, 2, 3});
  queue.Add(command);
  are_queued.set_value();
  EXPECT_EQ(Fetch(PieceOf(kVector), "gradient"), (Floats{0, 0}));
  shard_.reset();
}

TEST_F(ShardTest, SumsOnDiskAreRevisedAndKept) {
  constexpr int64_t kElements = kFrameBytes / sizeof(float);
  constexpr uint32_t kChunks = 12;  // of each tensor; together they exceed the tier's 16 buffers
  const ScratchDirectory scratch;
  const std::unique_ptr<server::Disks> disks = Must(server::Disks::Open({scratch / "disk"}));
  MemoryBudget no_cache(17 * kFrameBytes);
  const server::Resources resources{no_cache, pool_, disks.get()};
  v1::CreateShard create = Command(Spec({{{kChunks * kElements}}, {{kChunks * kElements}}, {{1}}}));
  create.set_tier(v1::TIER_NVME);
  const absl::Cleanup drop = [&] { shard_.reset(); };
  shard_ = Must(Shard::Create(stamp_, create, resources, [](const auto&) {}));
  NextAttempt();
  for (uint32_t i = 0; i < 2 * kChunks; ++i) {
    Push(PieceOf(i / kChunks, i % kChunks), Floats(kElements, static_cast<float>(2 * i)));
  }
  const double squares = Squares();

  v1::Roster roster = Roster();
  v1::SumEdit& edit = *roster.mutable_revision()->add_edits();
  *edit.mutable_tensors() = SetOf({0, 1});
  edit.set_factor(0.5);
  edit.set_high(100);
  stamp_.set_term(stamp_.term() + 1);
  ASSERT_OK(shard_->SetRoster(stamp_, roster));
  EXPECT_EQ(Squares(), squares / 4);
  EXPECT_EQ(Fetch(PieceOf(0, 1), "gradient").back(), 1);
  kept_ = {0};
  Update({1});
  kept_ = {};
  Update({0, 1});
  for (uint32_t i = 0; i < 2 * kChunks; ++i) {
    EXPECT_EQ(Fetch(PieceOf(i / kChunks, i % kChunks)).back(), i);
  }
  EXPECT_GT(disks->meters().read_bytes, kChunks * kFrameBytes);
}

TEST_F(ShardTest, AGradientIsNotWrittenAndABoxReplacesNoSum) {
  v1::Request push = PushOf(PieceOf(kVector, 0, Box{{0}, {1}}));
  push.mutable_push()->set_replaces(true);
  EXPECT_FAILS(Serve(push, Floats{1}), kInvalidArgument, "cannot replace");
  EXPECT_FAILS(Serve(FetchOf(PieceOf(kCounter), "gradient")), kInvalidArgument, "not trained");
  NextTerm(/*writers=*/{1});
  EXPECT_FAILS(Serve(WriteOf(PieceOf(kVector), "gradient"), Floats{1, 2}), kInvalidArgument,
               "pushed, not written");
}

TEST_F(ShardTest, ABackupTakesWritesAndSumsFromDaemonsAndNothingElse) {
  v1::Placement placement = Command(shard_->store().spec()).placement();
  placement.mutable_ranges(0)->set_daemon(1);
  placement.mutable_ranges(0)->add_backups(0);
  v1::Request forward = Request(PieceOf(kVector));
  forward.mutable_forward()->add_staged_by(0);
  EXPECT_FAILS(Serve(forward, Floats{3, 4}), kFailedPrecondition, "no other lane forwards");
  forward.set_from_daemon(true);
  EXPECT_FAILS(Serve(forward, Floats{3, 4}), kAborted, "is the primary");

  ASSERT_OK(shard_->store().AssignRoles(placement, 0));
  EXPECT_FAILS(Serve(PushOf(PieceOf(kVector)), Floats{1, 2}), kAborted, "is not the primary");
  EXPECT_FAILS(Serve(FetchOf(PieceOf(kVector))), kAborted, "is not the primary");
  EXPECT_EQ(Squares(), 0);
  for (int repeat = 0; repeat < 2; ++repeat) ASSERT_OK(Serve(forward, Floats{3, 4}));
  EXPECT_EQ(Squares(), 0);
  Update({kVector});
  EXPECT_FAILS(Serve(forward, Floats{3, 4}), kAborted, "stale");

  EXPECT_FAILS(shard_->store().AssignRoles(placement, 1), kInvalidArgument, "other chunks");
  ASSERT_OK(shard_->store().AssignRoles(Command(shard_->store().spec()).placement(), 0));
  EXPECT_EQ(Fetch(PieceOf(kVector)), (Floats{3, 4}));
}

TEST_F(ShardTest, SumsWeightedPushesOfAnyDtype) {
  v1::Request scaled = PushOf(PieceOf(kVector));
  scaled.mutable_push()->set_weight(2);
  scaled.mutable_push()->set_scale(8);
  ASSERT_OK(Serve(scaled, {8, 8}));
  ASSERT_OK(Serve(PushOf(Typed(PieceOf(kVector), v1::DTYPE_FLOAT16), 2), Halves{0x3c00, 0x4000}));
  EXPECT_EQ(Fetch(PieceOf(kVector)), (Floats{0, 0}));
  EXPECT_EQ(Squares(), 25);
  EXPECT_EQ(IdsOf(measured_.pushed()), Ids{kVector});
  Update({kVector});
  EXPECT_EQ(Fetch(PieceOf(kVector)), (Floats{3, 4}));
}

TEST_F(ShardTest, RefusesStaleStampsAndNonMembers) {
  const v1::Request old_attempt = PushOf(PieceOf(kVector));
  NextAttempt();
  const v1::Request old_term = PushOf(PieceOf(kVector));
  NextTerm({});
  v1::Request other_job = PushOf(PieceOf(kVector));
  other_job.mutable_stamp()->set_job_id("other");
  other_job.mutable_stamp()->set_attempt(99);
  v1::Request half_ahead = old_term;
  half_ahead.mutable_stamp()->set_attempt(99);
  for (const v1::Request& request : {old_attempt, old_term, other_job, half_ahead}) {
    EXPECT_FAILS(Serve(request, {1, 1}), kAborted, "stale");
  }
  EXPECT_FAILS(Serve(PushOf(PieceOf(kVector), 3), {1, 1}), kAborted, "not a member");
  EXPECT_EQ(Squares(), 0);
}

TEST_F(ShardTest, AFrameThatIsAheadWaitsForTheCoordinator) {
  v1::Request ahead = PushOf(PieceOf(kVector));
  ahead.mutable_stamp()->set_attempt(2);
  auto served = std::async(std::launch::async, [&] { return Serve(ahead, {3, 4}); });
  NextAttempt();
  EXPECT_OK(served.get());
  EXPECT_EQ(Squares(), 25);

  ahead.mutable_stamp()->set_attempt(3);
  served = std::async(std::launch::async, [&] { return Serve(ahead, {3, 4}); });
  shard_->Shut();
  EXPECT_FAILS(served.get(), kNotFound);
}

TEST_F(ShardTest, AFrameWhoseLaneGivesUpTheWaitChangesNothing) {
  v1::Request ahead = PushOf(PieceOf(kVector));
  ahead.mutable_stamp()->set_attempt(2);
  const auto give_up = [] { return absl::CancelledError("the lane has closed"); };
  EXPECT_FAILS(Serve(ahead, Floats{3, 4}, give_up), kCancelled, "closed");
  NextAttempt();
  EXPECT_OK(Serve(ahead, Floats{3, 4}, give_up));
  EXPECT_EQ(Squares(), 25);
}

TEST_F(ShardTest, AStampThatIsNeverAnnouncedTimesOut) {
  Create(Spec({{{2}, 1}}), /*patience_s=*/0.01);
  v1::Request ahead = FetchOf(PieceOf(0));
  ahead.mutable_stamp()->set_term(7);
  EXPECT_FAILS(Serve(ahead), kDeadlineExceeded, "term 7");
}

TEST_F(ShardTest, ARepeatedPushIsRefusedAndNotAdded) {
  v1::Request push = PushOf(PieceOf(kVector));
  ASSERT_OK(Serve(push, {3, 4}));
  EXPECT_FAILS(Serve(push, {3, 4}), kAlreadyExists);
  NextTerm({});
  *push.mutable_stamp() = stamp_;
  EXPECT_FAILS(Serve(push, {3, 4}), kAlreadyExists);
  push.set_member_id(2);  // who has a sequence of its own
  EXPECT_OK(Serve(push, {3, 4}));
  EXPECT_EQ(Squares(), 100);
}

TEST_F(ShardTest, MeasuringClosesTheAttemptToPushesAndAVoidDropsItsSums) {
  Push(PieceOf(kVector), {3, 4});
  Push(PieceOf(kMatrix), Floats(6, 5));
  EXPECT_EQ(Squares(), 175);
  EXPECT_FAILS(Serve(PushOf(PieceOf(kVector)), {1, 1}), kFailedPrecondition, "sealed");
  NextAttempt();
  Push(PieceOf(kVector), {1, 2});
  EXPECT_EQ(Squares(), 5);
  Update({kMatrix, kVector});
  EXPECT_EQ(Fetch(PieceOf(kVector)), (Floats{1, 2}));
  EXPECT_EQ(Fetch(PieceOf(kMatrix)), Floats(6, 0));
}

TEST_F(ShardTest, OneBadPieceRefusesTheWholeFrame) {
  using enum absl::StatusCode;
  const v1::Request good = PushOf(PieceOf(kVector));
  const std::vector<std::pair<v1::Piece, absl::StatusCode>> cases{
      {PieceOf(99), kOutOfRange},
      {PieceOf(kMatrix, 2), kOutOfRange},
      {PieceOf(kMatrix, ~0U), kOutOfRange},
      {PieceOf(kSplit, 1), kOutOfRange},
      {PieceOf(kMatrix, 0, Box{{1, 0}, {2, 1}}), kOutOfRange},
      {PieceOf(kMatrix, 1, Box{{0, 0}, {1, 2}}), kOutOfRange},
      {PieceOf(kMatrix, 0, Box{{0}, {2}}), kOutOfRange},
      {PieceOf(kMatrix, 0, Box{{0, 0}, {-1, -2}}), kOutOfRange},
      {PieceOf(kMatrix), kInvalidArgument},  // needs more payload
      {PieceOf(kTable), kInvalidArgument},
      {PieceOf(kCounter, 0, Box{{0}, {2}}), kInvalidArgument},
      {Typed(PieceOf(kCounter), v1::DTYPE_INT32), kInvalidArgument},
      {Typed(PieceOf(kVector), v1::DTYPE_INT32), kInvalidArgument},
      {Typed(PieceOf(kVector), static_cast<v1::DType>(99)), kInvalidArgument}};
  const Floats payload(18, 1);  // two pieces of two, 64 bytes apart
  for (const auto& [piece, code] : cases) {
    v1::Request request = good;
    *request.add_pieces() = piece;
    EXPECT_TRUE(Is(Serve(request, payload), code)) << piece.ShortDebugString();
  }
  v1::Request request = good;
  *request.add_pieces() = PieceOf(kSplit);
  ASSERT_OK(Serve(request, payload));  // not even the sequence number was used up
  EXPECT_EQ(Squares(), 4);
}

TEST_F(ShardTest, RefusesMalformedRequests) {
  EXPECT_FAILS(Serve(Request(PieceOf(kVector))), kInvalidArgument, "empty");
  EXPECT_FAILS(Serve(FetchOf(PieceOf(kVector)), {1, 1}), kInvalidArgument, "payload");
  EXPECT_FAILS(Serve(FetchOf(PieceOf(kVector), "exp_avg")), kInvalidArgument, "no slot");
  EXPECT_FAILS(Serve(FetchOf(PieceOf(kTable), "momentum_buffer")), kInvalidArgument, "not trained");
  EXPECT_FAILS(Serve(FetchOf(PieceOf(kNarrow))), kInvalidArgument, "bfloat16");
  v1::Request request = FetchOf(PieceOf(kVector));
  for (size_t i = 0; i < kFrameBytes / kPieceAlignmentBytes; ++i) {
    *request.add_pieces() = PieceOf(kVector);
  }
  EXPECT_FAILS(Serve(request), kInvalidArgument, "exceed");
  request.clear_pieces();
  EXPECT_FAILS(Serve(request), kInvalidArgument, "no pieces");
  request = PushOf(PieceOf(kVector));
  request.mutable_push()->set_scale(0);
  EXPECT_FAILS(Serve(request, {1, 1}), kInvalidArgument, "scale");
}

TEST_F(ShardTest, BoxesAddUpOverZerosAndAreMeasuredAfresh) {
  Push(PieceOf(kMatrix, 1), Floats(6, 9));
  NextAttempt();
  Push(PieceOf(kMatrix, 1, Box{{2, 1}, {2, 2}}), {1, 2, 3, 4});
  Push(PieceOf(kMatrix, 1, Box{{3, 0}, {1, 2}}), {5, 1}, 2);
  Push(PieceOf(kMatrix, 0), Floats(6, 1));
  Push(PieceOf(kMatrix, 0, Box{{0, 0}, {1, 1}}), {2});
  EXPECT_EQ(Squares(), 62 + 14);
  Update({kMatrix});
  EXPECT_EQ(Fetch(PieceOf(kMatrix, 1)), (Floats{0, 1, 2, 5, 4, 4}));
  EXPECT_EQ(Fetch(PieceOf(kMatrix, 1, Box{{2, 2}, {2, 1}})), (Floats{2, 4}));
}

TEST_F(ShardTest, AnUnpushedChunkOfAPushedTensorHasAZeroGradient) {
  const Sgd sgd{.lr = 1, .momentum = 0.5, .maximize = true};
  Push(PieceOf(kMatrix, 1), Floats(6, 4));
  Update({kMatrix}, sgd);
  Push(PieceOf(kMatrix, 0), Floats(6, 1));
  Update({kMatrix}, sgd);
  EXPECT_EQ(Fetch(PieceOf(kMatrix, 1)), Floats(6, 4 + 2));
}

TEST_F(ShardTest, AnAbsentTensorKeepsItsWeightsSlotsAndCount) {
  // Only a tensor's first update is free of dampening, which shows its count.
  const Sgd sgd{.lr = 1, .momentum = 0.5, .dampening = 0.75, .maximize = true};
  Push(PieceOf(kVector), {8, 8});
  Update({kVector}, sgd);
  Push(PieceOf(kMatrix), Floats(6, 8));
  Update({kMatrix}, sgd);
  EXPECT_EQ(Fetch(PieceOf(kMatrix)), Floats(6, 8));
  EXPECT_EQ(Fetch(PieceOf(kVector)), (Floats{8, 8}));
  EXPECT_EQ(Fetch(PieceOf(kVector), "momentum_buffer"), (Floats{-8, -8}));
  Push(PieceOf(kVector), {8, 8});
  Update({kVector}, sgd);
  EXPECT_EQ(Fetch(PieceOf(kVector)), Floats(2, 8 + 4 + 2));
}

TEST_F(ShardTest, ReportsGradientsThatAreNotFiniteAndASkipLeavesNoTrace) {
  using Limits = std::numeric_limits<float>;
  Push(PieceOf(kMatrix, 0, Box{{0, 0}, {1, 1}}), {Limits::quiet_NaN()});
  Push(PieceOf(kVector), {Limits::infinity(), 0});
  Push(PieceOf(kSplit), {3, 4});
  Push(PieceOf(kCounter), {Limits::infinity(), 1});
  EXPECT_EQ(Squares(), 25);
  EXPECT_EQ(IdsOf(measured_.not_finite()), (Ids{kMatrix, kVector}));
  Update({kCounter});
  Push(PieceOf(kVector), {1, 2});
  EXPECT_EQ(Squares(), 5);
  Update({kMatrix, kVector});
  EXPECT_EQ(Fetch(PieceOf(kVector)), (Floats{1, 2}));
  EXPECT_EQ(Fetch(PieceOf(kMatrix)), Floats(6, 0));
}

TEST_F(ShardTest, ABufferComesFromTheLowestMemberOrNotAtAll) {
  Push(PieceOf(kCounter), {2, 2}, 2);
  Push(PieceOf(kCounter), {0, 1}, 1);
  Push(PieceOf(kCounter), {1, 1}, 1);
  Push(PieceOf(kCounter), {3, 3}, 2);
  EXPECT_EQ(Fetch(PieceOf(kCounter)), (Floats{0, 0}));
  Update({kCounter});
  EXPECT_EQ(Fetch(PieceOf(kCounter)), (Floats{1, 1}));
  Push(PieceOf(kCounter), {4, 4}, 2);
  Update({kCounter});
  EXPECT_EQ(Fetch(PieceOf(kCounter)), (Floats{1, 1}));
  Push(PieceOf(kCounter), {5, 5}, 1);
  NextAttempt();
  Update({kCounter});
  EXPECT_EQ(Fetch(PieceOf(kCounter)), (Floats{1, 1}));
  Push(PieceOf(kCounter), {6, 6}, 2);
  Update({kCounter}, {}, /*buffer_source=*/2);
  EXPECT_EQ(Fetch(PieceOf(kCounter)), (Floats{6, 6}));
}

TEST_F(ShardTest, OnlyWritersAreServedDuringAWriteAndEarlierGradientsStay) {
  Push(PieceOf(kVector), {1, 1});
  EXPECT_FAILS(Serve(WriteOf(PieceOf(kVector), ""), {9, 9}), kFailedPrecondition, "grant");
  NextTerm({2});
  EXPECT_FAILS(Serve(WriteOf(PieceOf(kVector), ""), {9, 9}), kFailedPrecondition, "grant");
  EXPECT_FAILS(Serve(FetchOf(PieceOf(kVector))), kFailedPrecondition, "being written");
  EXPECT_FAILS(Serve(PushOf(PieceOf(kVector)), {9, 9}), kFailedPrecondition, "being written");
  const v1::Request write = WriteOf(PieceOf(kVector), "", 2);
  ASSERT_OK(Serve(write, {5, 6}));
  NextTerm({});
  EXPECT_FAILS(Serve(write, {9, 9}), kAborted);
  Update({kVector});
  EXPECT_EQ(Fetch(PieceOf(kVector)), (Floats{6, 7}));
}

TEST_F(ShardTest, Writing16BitWeightsKeepsTheMasterWhereTheyAreUnchanged) {
  const v1::Piece narrow = Typed(PieceOf(kNarrow), v1::DTYPE_BFLOAT16);
  NextTerm({1});
  ASSERT_OK(Serve(WriteOf(PieceOf(kNarrow), "master"), Floats(4, 1.001F)));
  NextTerm({});
  EXPECT_EQ(Must(Serve<uint16_t>(FetchOf(narrow))), Halves(4, 0x3f80));
  NextTerm({1});
  ASSERT_OK(Serve(WriteOf(narrow, ""), Halves{0x4000, 0x3f80, 0x3f80, 0x4040}));
  ASSERT_OK(Serve(WriteOf(Typed(PieceOf(kNarrow, 0, Box{{1}, {2}}), v1::DTYPE_BFLOAT16), ""),
                  Halves{0x3f80, 0x4080}));
  NextTerm({});
  EXPECT_EQ(Fetch(PieceOf(kNarrow), "master"), (Floats{2, 1.001F, 4, 3}));
  EXPECT_EQ(Must(Serve<uint16_t>(FetchOf(narrow))), (Halves{0x4000, 0x3f80, 0x4080, 0x4040}));
}

TEST_F(ShardTest, AFetchThatRacesAnUpdateSeesOnlyItsOwnStep) {
  constexpr int kChunks = 8;
  constexpr int64_t kElements = 1 << 17;
  Create(Spec({{{kChunks + 1, kElements}, kElements}}));
  const Floats ones(kElements, 1);
  for (int step = 1; step <= 6; ++step) {
    for (int chunk = 0; chunk < kChunks; ++chunk) Push(PieceOf(0, chunk), ones);
    // The last element of each chunk is the last to be updated.
    v1::Request current = FetchOf(PieceOf(0));
    current.clear_pieces();
    for (int chunk = 0; chunk < kChunks - step; ++chunk) {
      *current.add_pieces() = PieceOf(0, chunk, Box{{chunk, kElements - 16}, {1, 16}});
    }
    v1::Request next = current;
    next.mutable_stamp()->set_attempt(stamp_.attempt() + 1);
    const size_t count = size_t{16} * next.pieces_size();
    auto after = std::async(std::launch::async, [&] { return Serve(next); });
    auto before = std::async(std::launch::async, [&] {
      absl::StatusOr<Floats> values = Serve(current);
      while (values.ok() && *values == Floats(count, step - 1)) values = Serve(current);
      return values.status();
    });
    Update({0});
    EXPECT_EQ(Must(after.get()), Floats(count, step));
    EXPECT_FAILS(before.get(), kAborted, "stale");
  }
}

TEST_F(ShardTest, AnUpdateThatDoesNotFitChangesNothing) {
  Push(PieceOf(kVector), {1, 1});
  v1::Stamp next = stamp_;
  next.set_attempt(2);
  v1::Update update;
  EXPECT_FAILS(shard_->Update(next, update), kInvalidArgument);
  *update.add_groups() = ToProto(Adam{});
  EXPECT_FAILS(shard_->Update(next, update), kInvalidArgument);
  EXPECT_EQ(Fetch(PieceOf(kVector)), (Floats{0, 0}));
}

TEST_F(ShardTest, OnlyAFormerMemberIsExpelled) {
  NextAttempt(Roster({2}));
  EXPECT_TRUE(shard_->IsLaneObsolete(Request({}, 1)));
  EXPECT_FALSE(shard_->IsLaneObsolete(Request({}, 2)));
  EXPECT_FALSE(shard_->IsLaneObsolete(Request({}, 3)));  // whose roster is still on its way
}

TEST_F(ShardTest, ChargesTheBudgetWhatPlacementPlannedUntilItIsGone) {
  uint64_t used_bytes = 0;
  budget_.Watch([&](uint64_t bytes) { used_bytes = bytes; });
  Create(Spec({{{3, 1024}, 1024}}));
  EXPECT_EQ(used_bytes, 2 * (sizeof(float) * 3 * 1024 + kChunkRecordBytes) + kTensorRecordBytes);
  shard_.reset();
  EXPECT_EQ(used_bytes, 0U);
  budget_.Watch(nullptr);
}

}  // namespace
}  // namespace zerod::test
