// The data frames: parses a FramesInput's frames and serves them from a real shard.
//
// A shard's memory is mapped, where AddressSanitizer sees no stray access. So every value is also
// held to a model, which moves one element at a time.
#include <grpcpp/support/byte_buffer.h>

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "common/messages.h"
#include "common/protocol.h"
#include "common/rpc/message.h"
#include "common/tensor_set.h"
#include "server/shard/shard.h"
#include "tests/cpp/fuzz/fuzzer.h"

namespace zerod::fuzz {
namespace {

using server::Shard;
using Event = FramesInput::Event;

// Far less than a lane's, so that small tensors reach its end.
constexpr size_t kBufferBytes = 1024;
constexpr int64_t kMostChunks = 32;
constexpr int64_t kMostElements = 1024;  // of a tensor

// Every array of every tensor, whole. What another daemon holds is zero.
using Values = std::map<std::pair<uint32_t, ArrayId>, std::string>;

Box BoxOf(const TensorLayout& tensor, const v1::Piece& piece) {
  return piece.has_box() ? FromProto(piece.box()) : tensor.ChunkBox(piece.chunk());
}

// Calls visit(tensor id, offset in its array, offset in the payload, size) for each element.
// Returns the payload's size, or nothing if a piece is not within its tensor.
template <typename Visit>
std::optional<size_t> ForEachElement(const Layout& layout, const v1::Request& request,
                                     const Visit& visit) {
  size_t end_bytes = 0;
  for (const v1::Piece& piece : request.pieces()) {
    const TensorLayout* const tensor = layout.Find(piece.tensor()).value_or(nullptr);
    const auto dtype = static_cast<DType>(piece.dtype());
    if (tensor == nullptr || piece.chunk() >= tensor->chunks() || !IsValid(dtype)) return {};
    const Box box = BoxOf(*tensor, piece);
    const std::vector<int64_t>& shape = tensor->box().extent;
    if (box.offset.size() != shape.size() || box.extent.size() != shape.size()) return {};
    std::vector<int64_t> indices{0};
    for (size_t d = 0; d < shape.size(); ++d) {
      if (box.offset[d] < 0 || box.extent[d] < 0 || box.extent[d] > shape[d] - box.offset[d]) {
        return {};
      }
      for (const int64_t outer : std::exchange(indices, {})) {
        for (int64_t i = 0; i < box.extent[d]; ++i) {
          indices.push_back(outer * shape[d] + box.offset[d] + i);
        }
      }
    }
    end_bytes = AlignUp(end_bytes, kPieceAlignmentBytes);
    for (const int64_t index : indices) {
      visit(piece.tensor(), index * SizeBytes(dtype), end_bytes, SizeBytes(dtype));
      end_bytes += SizeBytes(dtype);
    }
  }
  return end_bytes;
}

rpc::Message Sliced(const std::string& bytes, size_t slice_bytes) {
  if (slice_bytes == 0) slice_bytes = bytes.size();
  std::vector<grpc::Slice> slices;
  for (size_t at = 0; at < bytes.size(); at += slice_bytes) {
    slices.emplace_back(bytes.substr(at, slice_bytes));
  }
  rpc::Message message;
  grpc::ByteBuffer(slices.data(), slices.size()).Swap(&message.buffer());
  return message;
}

// The shard's coordinator, and the thread of one of its lanes.
class Bench {
 public:
  // Another daemon has the job's last chunk.
  Bench(const v1::JobSpec& spec, const Layout& layout) : layout_(layout) {
    v1::CreateShard create;
    *create.mutable_spec() = spec;
    for (const uint32_t daemon : {0, 1}) {
      create.mutable_placement()->add_daemons();
      v1::Placement::Range& range = *create.mutable_placement()->add_ranges();
      range.set_daemon(daemon);
      range.set_chunks(daemon == 0 ? layout.chunks() - 1 : 1);
    }
    stamp_.set_job_id("id");
    stamp_.set_term(1);
    stamp_.set_attempt(1);
    shard_ = RequireOk(Shard::Create(stamp_, create, resources_, [](const auto&) {}));
    SetRoster({});
  }

  void Perform(const Event& event) {
    switch (event.action_case()) {
      case Event::kFrame:
        return Receive(event.frame());
      case Event::kNextAttempt:
        stamp_.set_attempt(stamp_.attempt() + 1);
        return SetRoster(event.next_attempt());
      case Event::kNextTerm:
        stamp_.set_term(stamp_.term() + 1);
        return SetRoster(event.next_term());
      case Event::kMeasure:
        RequireOk(shard_->Measure(stamp_.attempt(), {}));
        return;
      case Event::kUpdate:
        return Update(event.update());
      case Event::kPin:
        return Pin(event.pin());
      case Event::kRelease: {
        v1::SnapshotCommand command;
        command.set_snapshot(event.release());
        command.mutable_release();
        return shard_->Execute(command);
      }
      case Event::ACTION_NOT_SET:
        return;
    }
  }

 private:
  // Reads the attempt's sums too, if `first` is kSum.
  Values ReadValues(ArrayId first = kWeights) const {
    Values values;
    server::Store& store = shard_->store();
    for (size_t batch = 0; batch < store.batches(); ++batch) {
      const auto hold = RequireOk(store.tier().Acquire({batch, server::ArraySet().set()}));
      for (server::Chunk& chunk : store.ChunksOf(batch)) {
        const TensorLayout& tensor = chunk.tensor();
        for (ArrayId array = first; array < EndOfArrays(tensor); ++array) {
          const size_t width = SizeBytes(ArrayDType(tensor, array));
          std::string& whole = values[{chunk.tensor_id(), array}];
          whole.resize(tensor.elements() * width);
          if (array == kSum && !chunk.Squares(stamp_.attempt())) continue;
          std::vector<std::byte> bytes(chunk.SizeBytes(array));
          chunk.CopyTo(hold.blocks, array, bytes.data());
          whole.replace(tensor.ChunkStart(chunk.index()) * width, bytes.size(),
                        reinterpret_cast<const char*>(bytes.data()), bytes.size());
        }
      }
    }
    return values;
  }

  void SetRoster(const v1::Roster& roster) {
    roster_ = roster;
    // The coordinator passes on only the revisions that it has checked.
    if (!CheckRevision(layout_, roster.revision()).ok()) roster_.clear_revision();
    const Values sums = ReadValues(kSum);
    RequireOk(shard_->SetRoster(stamp_, roster_));
    if (roster_.has_revision() && sums != ReadValues(kSum)) Reach("sums are revised");
    const Values before = std::exchange(values_, ReadValues());
    if (before.empty() || before == values_) return;
    Require(!roster.revert().bits().empty(), "a roster changes values");
    Reach("a write is undone");
  }

  void Update(const v1::Hyperparameters& hyperparameters) {
    v1::Update update;
    update.set_attempt(stamp_.attempt());
    *update.mutable_tensors() = RequireOk(shard_->Measure(stamp_.attempt(), {})).pushed();
    update.set_sum_factor(1);
    update.set_buffer_source(1);
    *update.mutable_roster() = roster_;
    *update.add_groups() = hyperparameters;
    for (size_t left = TensorSet(update.tensors()).Ids().size(); left > 0; --left) {
      update.add_update_counts(stamp_.attempt());
    }
    v1::Stamp next = stamp_;
    next.set_attempt(stamp_.attempt() + 1);
    if (!shard_->Update(next, update).ok()) return;
    stamp_ = next;
    if (std::exchange(values_, ReadValues()) != values_) Reach("an update changes values");
  }

  void Pin(v1::Pin::Contents contents) {
    if (pinned_.size() == kMaxSaves) return;
    pinned_.push_back(values_);
    v1::SnapshotCommand command;
    command.set_snapshot(pinned_.size());
    command.mutable_pin()->set_contents(contents);
    shard_->Execute(command);
  }

  v1::RequestFrame Compose(const FramesInput::Frame& frame) {
    v1::RequestFrame sent;
    v1::Request& request = *sent.mutable_request() = frame.request();
    if (!request.has_stamp()) *request.mutable_stamp() = stamp_;
    if (request.has_push() && request.push().sequence() == 0) {
      request.mutable_push()->set_sequence(++sequence_);
    }
    const int64_t due =
        request.has_fetch() ? 0 : ForEachElement(layout_, request, [](auto...) {}).value_or(0);
    const size_t size = std::clamp<int64_t>(due + frame.extra_bytes(), 0, 2 * kBufferBytes);
    std::string& payload = *sent.mutable_payload();
    while (payload.size() < size && !frame.pattern().empty()) payload += frame.pattern();
    payload.resize(size);
    return sent;
  }

  void Receive(const FramesInput::Frame& frame) {
    const v1::RequestFrame sent = Compose(frame);
    const rpc::Message message =
        Sliced(Damaged(sent.SerializeAsString(), frame.damage()), frame.slice_bytes());
    v1::Request request;
    const absl::StatusOr<size_t> payload_bytes = message.ParseFrame(request, buffer_);
    if (frame.damage().empty()) {
      Require(payload_bytes.ok() == (sent.payload().size() <= kBufferBytes) &&
                  (!payload_bytes.ok() ||
                   (Buffer(*payload_bytes) == sent.payload() &&
                    request.SerializeAsString() == sent.request().SerializeAsString())),
              "a frame does not arrive as it was sent");
    }
    if (!payload_bytes.ok()) return Reach("a frame is malformed");

    const std::string payload = Buffer(*payload_bytes);
    const auto never_wait = [] { return absl::CancelledError("the frame would wait"); };
    const absl::StatusOr<size_t> served =
        shard_->Serve(request, buffer_, *payload_bytes, scratch_, never_wait);
    Values expected = std::exchange(values_, ReadValues());
    if (served.ok()) {
      Judge(request, request.has_fetch() ? Buffer(*served) : payload, expected);
    } else if (served.status() == never_wait()) {
      Reach("a frame would wait");
    } else {
      Reach("a request is refused with " + absl::StatusCodeToString(served.status().code()));
    }
    Require(values_ == expected, "a request leaves other values than it should");
  }

  // Of a request that was served. It brings `values` up to date.
  void Judge(const v1::Request& request, const std::string& payload, Values& values) const {
    const auto is_among = [&](const auto& ids) {
      return SameStamp(request.stamp(), stamp_) && std::ranges::count(ids, request.member_id()) > 0;
    };
    // The lane server lets only admins be daemons. This shard has no backups to forward to.
    const bool daemon_may = SameStamp(request.stamp(), stamp_) && roster_.writers().empty();
    Require(request.snapshot() != 0 ? request.has_fetch()
            : request.from_daemon()
                ? request.has_fetch() && daemon_may
                : is_among(request.has_write() ? roster_.writers() : roster_.members()),
            "a request is served that its sender may not make");
    Require(ForEachElement(layout_, request, [](auto...) {}) == payload.size(),
            "a request is served whose pieces do not fit their tensors or its payload");
    const bool boxed = std::ranges::any_of(request.pieces(), &v1::Piece::has_box);
    const char* const kind = request.has_push() ? "push" : request.has_write() ? "write" : "fetch";
    Reach(absl::StrCat("a ", kind, boxed ? " of a box" : "", " is served"));
    if (request.push().in_order()) Reach("a push takes its turn");
    if (request.snapshot() != 0) Reach("a snapshot is read");
    if (request.has_push()) return;

    const std::string& slot = request.has_fetch() ? request.fetch().slot() : request.write().slot();
    const auto array_of = [&](uint32_t id) {
      const std::optional<ArrayId> array = FindArray(layout_.tensors()[id], slot);
      Require(array.has_value(), "a slot is served that its tensor lacks");
      return array.value_or(kWeights);
    };
    if (request.has_fetch()) {
      if (slot == kGradientSlot) Reach("a sum is fetched");
      const Values source = request.snapshot() != 0 ? pinned_.at(request.snapshot() - 1)
                            : slot == kGradientSlot ? ReadValues(kSum)
                                                    : values;
      ForEachElement(layout_, request, [&](uint32_t id, size_t at, size_t from, size_t size) {
        Require(source.at({id, array_of(id)}).compare(at, size, payload, from, size) == 0,
                "a fetch gets a wrong value");
      });
      return;
    }
    ForEachElement(layout_, request, [&](uint32_t id, size_t at, size_t from, size_t size) {
      const ArrayId array = array_of(id);
      values.at({id, array}).replace(at, size, payload, from, size);
      if (array >= kFirstSlot) return;
      // The weights and the master follow each other, by a rounding that the model leaves open.
      const std::pair twin{id, array == kMaster ? kWeights : kMaster};
      const size_t width = SizeBytes(ArrayDType(layout_.tensors()[id], twin.second));
      values.at(twin).replace(at / size * width, width, values_.at(twin), at / size * width, width);
    });
  }

  std::string Buffer(size_t bytes) const {
    return {reinterpret_cast<const char*>(buffer_.data()), bytes};
  }

  const Layout& layout_;
  server::MemoryBudget budget_{uint64_t{1} << 28};  // so that no change waits for a snapshot
  kernels::ThreadPool pool_{1};
  const server::Resources resources_{budget_, pool_};
  std::shared_ptr<Shard> shard_;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(kBufferBytes);
  std::vector<server::ResolvedPiece> scratch_;
  v1::Stamp stamp_;
  v1::Roster roster_;
  uint64_t sequence_ = 0;
  Values values_;
  std::vector<Values> pinned_;
};

void RunFrames(const google::protobuf::Message& message) {
  const auto& input = static_cast<const FramesInput&>(message);
  const absl::StatusOr<Layout> layout = Layout::Create(input.spec());
  if (!layout.ok() || layout->chunks() < 2 || layout->chunks() > kMostChunks) return;
  for (const TensorLayout& tensor : layout->tensors()) {
    if (tensor.elements() > kMostElements) return;
  }
  Bench bench(input.spec(), *layout);
  for (const Event& event : input.events()) bench.Perform(event);
}

std::vector<Target::Seed> FramesSeeds() {
  const std::string spec = R"(spec {
      groups: 1 rule { name: "adam" slots: ["exp_avg", "exp_avg_sq"] }
      tensors { name: "a" kind: TENSOR_KIND_TRAINABLE dtype: DTYPE_FLOAT32 shape: [2, 3, 4]
                chunk_elements: 12 }
      tensors { name: "b" kind: TENSOR_KIND_TRAINABLE dtype: DTYPE_BFLOAT16 shape: 37 }
      tensors { name: "c" kind: TENSOR_KIND_BUFFER dtype: DTYPE_INT64 }
      tensors { name: "d" kind: TENSOR_KIND_FROZEN dtype: DTYPE_INT8 shape: 4 chunk_elements: 2 } }
      events { next_attempt { members: [1, 2] } })";
  const std::string box = R"(pieces { chunk: 1 dtype: DTYPE_FLOAT32
                                      box { offset: [1, 1, 1] extent: [1, 2, 2] } })";
  const std::string chunk = "pieces { dtype: DTYPE_FLOAT32 }";
  const std::string narrow = "pieces { tensor: 1 dtype: DTYPE_BFLOAT16 }";
  const std::string master =
      "pieces { tensor: 1 dtype: DTYPE_FLOAT32 box { offset: 3 extent: 9 } }";
  const std::string buffer = "pieces { tensor: 2 dtype: DTYPE_INT64 }";
  const std::string frozen = "pieces { tensor: 3 dtype: DTYPE_INT8 }";
  const std::string update = "events { update { adam { lr: 1 beta1: 0.5 beta2: 0.5 eps: 1 } } }";
  const std::string grant = "events { next_term { members: [1, 2] writers: 1 } }";
  const auto frame = [](const std::string& request, const std::string& more = "") {
    return absl::StrFormat(
        R"(events { frame { request { member_id: 1 %s } pattern: "<=>?@AB" %s }})", request, more);
  };
  const auto push = [&](const std::string& pieces, const std::string& more = "") {
    return frame(absl::StrCat(pieces, "push { weight: 1 scale: 2 ", more, " }"));
  };
  return {
      SeedOf<FramesInput>(spec + push(chunk + narrow + buffer) + push(box) + update +
                              frame(box + narrow + buffer + "fetch {}", "slice_bytes: 5") +
                              frame(master + R"(fetch { slot: "exp_avg" })"),
                          {"a push is served", "a push of a box is served",
                           "an update changes values", "a fetch of a box is served"}),
      SeedOf<FramesInput>(spec + push(chunk + narrow) + R"(events { measure: true }
                              events { next_term { members: 1 revision {
                                  cleared { bits: "\2" }
                                  edits { tensors { bits: "\1" } factor: 2 high: 1 } } } })" +
                              frame(box + master + R"(fetch { slot: "gradient" })") +
                              push(narrow, "replaces: true") + update,
                          {"sums are revised", "a sum is fetched", "an update changes values"}),
      SeedOf<FramesInput>(spec + grant + frame(chunk + narrow + frozen + "write {}") +
                              frame(box + master + R"(write { slot: "master" })") +
                              frame(box + R"(write { slot: "exp_avg_sq" })") +
                              R"(events { next_term { members: 1 revert { bits: "\1" } } })" +
                              frame(narrow + frozen + "fetch {}"),
                          {"a write is served", "a write of a box is served", "a write is undone"}),
      SeedOf<FramesInput>(spec + "events { pin: CONTENTS_WEIGHTS } events { pin: CONTENTS_STATE }" +
                              push(narrow) + update + grant + frame(box + "write {}") +
                              frame(box + narrow + "snapshot: 1 fetch {}") +
                              frame(master + R"(snapshot: 2 fetch { slot: "master" })") +
                              "events { release: 1 }",
                          {"a snapshot is read"}),
      SeedOf<FramesInput>(
          spec + push(chunk, "in_order: true first_micro_batch: 1") +
              push(chunk, "in_order: true") + push("", "in_order: true ends_micro_batch: true") +
              push(chunk, "in_order: true") + "events { measure: true }" + push(chunk) +
              frame(chunk + "fetch {}", R"(damage { offset_bytes: 1 inserted: "\177" })"),
          {"a frame would wait", "a push takes its turn", "a frame is malformed",
           "a request is refused with ALREADY_EXISTS"}),
  };
}

}  // namespace

Target MakeTarget() { return {FramesSeeds(), RunFrames}; }

}  // namespace zerod::fuzz
