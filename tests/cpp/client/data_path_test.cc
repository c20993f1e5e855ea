// The trainer's lanes against a daemon that answers late or wrongly.
#include "client/data_path.h"

#include <algorithm>
#include <future>

#include "common/os/unix_socket.h"
#include "common/text.h"
#include "server/transport/listener.h"
#include "tests/cpp/checks.h"
#include "tests/cpp/specs.h"

namespace zerod::test {
namespace {

using Floats = std::vector<float>;

constexpr absl::Duration kLanePatience = absl::Seconds(30);
constexpr int64_t kFrameElements = kFrameBytes / sizeof(float);

// Tensor 0 has two elements, and tensor 1 is one frame more than a lane holds.
class DataPathTest : public testing::Test {
 protected:
  DataPathTest() {
    const Address address = Must(Address::Parse("unix-abstract:zerod-" + RandomId()));
    const auto listener = Must(server::Listener::Bind(address, SOCK_SEQPACKET));
    listener->Start({[this](Descriptor socket) {
      fetch_socket_ = Descriptor(dup(socket.get()));  // the last to be opened
      Lane& lane = *lanes_.emplace_back(MakeShmLane(std::move(socket), LaneEnd::kDaemon));
      EXPECT_TRUE(Receive(lane).has_open());
      EXPECT_OK(lane.Send(v1::Reply(), {}));
      EXPECT_OK(lane.SetUpBuffers(kFrameBytes, kLanePatience));
    }});
    v1::Placement placement;
    v1::Endpoint& daemon = *placement.add_daemons();
    daemon.set_address(address.ToString());
    daemon.set_shm_address(address.ToString());
    placement.add_ranges()->set_chunks(layout_.chunks());
    const Deadline deadline(kLanePatience, [this] {
      return interrupted_ && interrupted_() ? absl::CancelledError("interrupted")
                                            : absl::OkStatus();
    });
    path_ = Must(client::DataPath::Open(layout_, placement, {Transport::kShm}, {}, deadline));
  }

  static v1::Request Receive(Lane& lane) {
    v1::Request request;
    Deadline deadline(kLanePatience);
    EXPECT_OK(lane.Receive(request, lane.Buffer(0), deadline));
    return request;
  }

  absl::Status Fetch(Floats& values) {
    v1::Request header;
    header.mutable_fetch();
    return path_->Fetch(header, {{ConstView{.bytes = std::as_bytes(std::span(values))}}});
  }

  void AnswerFetch(uint64_t number, const Floats& values) {
    Lane& lane = *lanes_.at(1);
    EXPECT_TRUE(Receive(lane).has_fetch());
    const std::span<const std::byte> bytes = std::as_bytes(std::span(values));
    std::copy(bytes.begin(), bytes.end(), lane.Buffer(number).begin());
    EXPECT_OK(lane.Send(v1::Reply(), lane.Buffer(number).first(bytes.size())));
  }

  const Layout layout_ = Must(Layout::Create(Spec({{{2}}, {{kLaneBuffers + 1, kFrameElements}}})));
  std::vector<std::unique_ptr<Lane>> lanes_;  // the daemon's ends, for pushes and for fetches
  Descriptor fetch_socket_;
  std::function<bool()> interrupted_;
  std::unique_ptr<client::DataPath> path_;
};

TEST_F(DataPathTest, TheLateAnswerToAnInterruptedFetchIsDropped) {
  Floats first{0, 0};
  interrupted_ = [&] { return Poll(fetch_socket_, absl::ZeroDuration()); };  // once it was sent
  EXPECT_FAILS(Fetch(first), kCancelled);
  interrupted_ = nullptr;
  AnswerFetch(0, {1, 1});
  Floats second{0, 0};
  auto fetched = std::async(std::launch::async, [&] { return Fetch(second); });
  AnswerFetch(1, {2, 2});
  EXPECT_OK(fetched.get());
  EXPECT_EQ(first, (Floats{0, 0}));
  EXPECT_EQ(second, (Floats{2, 2}));
}

TEST_F(DataPathTest, AnAnswerOfTheWrongSizeIsNotCopied) {
  Floats values{0, 0};
  auto fetched = std::async(std::launch::async, [&] { return Fetch(values); });
  AnswerFetch(0, {1});
  EXPECT_FAILS(fetched.get(), kUnavailable, "wrong number of bytes");
  EXPECT_EQ(values, (Floats{0, 0}));
}

TEST_F(DataPathTest, AFullLanePausesThePusherWhoCanBeInterrupted) {
  Lane& lane = *lanes_.at(0);
  std::vector<uint64_t> sequences;
  interrupted_ = [&] {
    for (v1::Request request; Must(lane.Receive(request, lane.Buffer(0), absl::ZeroDuration()));) {
      sequences.push_back(request.push().sequence());
    }
    return sequences.size() >= kLaneBuffers;
  };
  const Floats values(layout_.tensors()[1].elements());
  v1::Request header;
  header.mutable_push();
  EXPECT_FAILS(path_->Send(header, {{{1, DType::kFloat32, std::as_bytes(std::span(values))}}}),
               kCancelled);
  EXPECT_FAILS(path_->Drain(), kCancelled);
  EXPECT_EQ(sequences, (std::vector<uint64_t>{1, 2, 3, 4}));
  for (size_t i = 0; i < kLaneBuffers; ++i) ASSERT_OK(lane.Send(v1::Reply(), {}));
  EXPECT_OK(path_->Drain());
}

}  // namespace
}  // namespace zerod::test
