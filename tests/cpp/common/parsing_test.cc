// What comes from users and peers: addresses, sizes, names, tensor sets, numbers and frames.
#include <grpcpp/support/byte_buffer.h>

#include <array>
#include <limits>
#include <set>

#include "common/access.h"
#include "common/address.h"
#include "common/messages.h"
#include "common/protocol.h"
#include "common/rpc/message.h"
#include "common/text.h"
#include "tests/cpp/checks.h"
#include "tests/cpp/specs.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

TEST(AddressTest, PrintsWhatItParsed) {
  for (const char* text : {"127.0.0.1:7460", "node-1.example:0", "[::1]:65535", "unix:/run/z.sock",
                           "unix:z.sock", "unix-abstract:zerod"}) {
    EXPECT_EQ(Must(Address::Parse(text)).ToString(), text);
  }
  const Address six = Must(Address::Parse("[::1]:80"));
  EXPECT_EQ(six.name, "::1");
  EXPECT_EQ(six.port, 80);
  EXPECT_EQ(Must(Address::Parse("unix:///run/z.sock")).name, "/run/z.sock");
}

TEST(AddressTest, RefusesWhatIsNotOne) {
  for (const char* text :
       {"", "host", ":80", "host:", "host:65536", "host:-1", "host:80x", "::1:80", "[]:80", "[:80",
        "a b:80", "http://host:80", "unix:", "unix-abstract:", "unix:/a?b", "unix:/a%20b"}) {
    EXPECT_FAILS(Address::Parse(text), kInvalidArgument) << text;
  }
  EXPECT_OK(Address::Parse("unix:" + std::string(107, 'x')));
  EXPECT_FAILS(Address::Parse("unix:" + std::string(108, 'x')), kInvalidArgument, "has 108");
}

TEST(TextTest, ParsesBinaryAndDecimalSizes) {
  EXPECT_EQ(Must(ParseBytes("1048576")), 1U << 20);
  EXPECT_EQ(Must(ParseBytes("64GiB")), uint64_t{64} << 30);
  EXPECT_EQ(Must(ParseBytes("512Mi")), 512U << 20);
  EXPECT_EQ(Must(ParseBytes(" 1.5 gb ")), 1'500'000'000U);
  EXPECT_EQ(Must(ParseBytes("7B")), 7U);
  for (const char* text : {"", "GiB", "0", "-1GiB", "0.5", "4i", "4iB", "4XB", "4GG", "nan", "inf",
                           "1e30", "9999PiB"}) {
    EXPECT_FAILS(ParseBytes(text), kInvalidArgument) << text;
  }
}

TEST(TextTest, FormatsSizes) {
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(1024), "1.0 KiB");
  EXPECT_EQ(FormatBytes(uint64_t{3} << 29), "1.5 GiB");
  EXPECT_EQ(FormatBytes(~uint64_t{0}), "16384.0 PiB");
}

TEST(TextTest, NamesAreShortAndPrintable) {
  EXPECT_OK(CheckName("it", "größe 1"));
  EXPECT_OK(CheckName("it", std::string(kMaxNameBytes, 'x')));
  EXPECT_FAILS(CheckName("it", std::string(kMaxNameBytes + 1, 'x')), kInvalidArgument, "513");
  EXPECT_FAILS(CheckName("it", ""), kInvalidArgument, "it is empty");
  EXPECT_FAILS(CheckName("it", "a\x1b[2J"), kInvalidArgument, "'a\\x1b[2J'");
}

TEST(TensorSetTest, MatchesAStandardSet) {
  Dice dice(3);
  for (int round = 0; round < 500; ++round) {
    std::array<std::set<uint32_t>, 2> models;
    std::array<TensorSet, 2> sets;
    for (int64_t i = dice.Between(0, 12); i > 0; --i) {
      const uint32_t id = dice.Between(0, 20);
      const size_t which = dice.Between(0, 1);
      models.at(which).insert(id);
      sets.at(which).Add(id);
    }
    Ids either;
    Ids both;
    Ids only;
    for (uint32_t id = 0; id < 40; ++id) {
      ASSERT_EQ(sets[0].Has(id), models[0].contains(id));
      ASSERT_EQ(sets[0].Within(id), models[0].lower_bound(id) == models[0].end());
      if (models[0].contains(id) || models[1].contains(id)) either.push_back(id);
      if (models[0].contains(id)) (models[1].contains(id) ? both : only).push_back(id);
    }
    ASSERT_EQ(sets[0].Intersect(sets[1]).Ids(), both);
    sets[0].Add(sets[1]);
    ASSERT_EQ(IdsOf(sets[0].ToProto()), either);
    sets[0].Remove(sets[1]);
    ASSERT_EQ(sets[0].Ids(), only);
    ASSERT_EQ(sets[0].Empty(), only.empty());
  }
}

TEST(NumbersTest, WeightsAndScalesMustGiveAUsableFactor) {
  EXPECT_EQ(Must(PushFactor(3, 65536)), 3.0F / 65536);
  for (const double bad : {0.0, -1.0, kNan, kInfinity, 1e-300, 1e300}) {
    EXPECT_FAILS(PushFactor(bad, 1), kInvalidArgument, "weight") << bad;
    EXPECT_FAILS(PushFactor(1, bad), kInvalidArgument, "scale") << bad;
    EXPECT_EQ(CheckSealedWeight(bad).ok(), bad == 0) << bad;
  }
}

class FrameTest : public testing::Test {
 protected:
  static std::string Bytes(const std::string& payload, const std::string& slot = "master") {
    v1::RequestFrame frame;
    frame.mutable_request()->mutable_write()->set_slot(slot);
    frame.set_payload(payload);
    return frame.SerializeAsString();
  }

  // As it comes off the network, in slices of three bytes.
  absl::StatusOr<size_t> Parse(const std::string& bytes) {
    std::vector<grpc::Slice> slices;
    for (size_t i = 0; i < bytes.size(); i += 3) slices.emplace_back(bytes.substr(i, 3));
    const rpc::Message message;
    grpc::ByteBuffer(slices.data(), slices.size()).Swap(&message.buffer());
    return message.ParseFrame(header_, std::as_writable_bytes(std::span(room_)));
  }

  v1::Request header_;
  std::string room_ = std::string(16, '.');
};

TEST_F(FrameTest, IsWhatProtobufReadsAndWrites) {
  EXPECT_EQ(Must(Parse(Bytes("0123456789"))), 10U);
  EXPECT_EQ(room_, "0123456789......");
  EXPECT_EQ(header_.write().slot(), "master");

  v1::RequestFrame frame;
  ASSERT_OK(rpc::Message::Frame(header_, std::as_bytes(std::span(room_)), nullptr).Parse(frame));
  EXPECT_EQ(frame.SerializeAsString(), Bytes(room_));
}

TEST_F(FrameTest, MayBeEmpty) {
  header_.set_member_id(1);
  EXPECT_EQ(Must(Parse("")), 0U);
  EXPECT_EQ(header_.member_id(), 0U);
}

TEST_F(FrameTest, KeepsItsPayloadAliveAndNoLonger) {
  const auto owner = std::make_shared<std::array<std::byte, 64>>();
  {
    const rpc::Message message = rpc::Message::Frame(header_, *owner, owner);
    EXPECT_EQ(owner.use_count(), 2);
  }
  EXPECT_EQ(owner.use_count(), 1);
}

TEST_F(FrameTest, RefusesWhatIsTooLarge) {
  EXPECT_FAILS(Parse(Bytes(std::string(17, 'x'))), kInvalidArgument, "payload has 17");
  EXPECT_FAILS(Parse("\x12\xff\xff\xff\xff\x0f"), kInvalidArgument, "payload has 4294967295");
  EXPECT_FAILS(Parse(Bytes("", std::string(kFrameHeaderBytes, 'x'))), kInvalidArgument, "header");
  EXPECT_EQ(room_, std::string(16, '.'));
  EXPECT_OK(Parse(Bytes(std::string(16, 'x'))));
}

TEST_F(FrameTest, RefusesEveryTruncation) {
  const std::string bytes = Bytes("0123456789");
  for (size_t size = 1; size < bytes.size(); ++size) {
    EXPECT_EQ(Parse(bytes.substr(0, size)).ok(), size == Bytes("").size()) << size;
  }
}

TEST_F(FrameTest, AcceptsACorruptedFrameOnlyAsProtobufReadsIt) {
  const google::protobuf::LogSilencer no_complaints_about_utf8;
  Dice dice(4);
  int refused = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string bytes = Bytes("0123456789");
    bytes[dice.Between(0, std::ssize(bytes) - 1)] = static_cast<char>(dice.Between(0, 255));
    const absl::StatusOr<size_t> size = Parse(bytes);
    if (!size.ok()) {
      ++refused;
      continue;
    }
    v1::RequestFrame frame;
    ASSERT_TRUE(frame.ParseFromString(bytes));
    ASSERT_EQ(room_.substr(0, *size), frame.payload());
  }
  EXPECT_GT(refused, 0);
}

}  // namespace
}  // namespace zerod::test
