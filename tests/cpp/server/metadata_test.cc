// One suite for both places where records are kept, and what only etcd has to guard against.
#include <google/protobuf/util/message_differencer.h>

#include <filesystem>

#include "absl/strings/escaping.h"
#include "absl/synchronization/notification.h"
#include "server/metadata/etcd_metadata.h"
#include "server/metadata/local_metadata.h"
#include "server/metadata/record_writer.h"
#include "tests/cpp/server/etcd_process.h"
#include "tests/cpp/specs.h"

namespace zerod::test {
namespace {

using server::EtcdTransaction;
using server::Metadata;
using Records = std::vector<v1::StoredJob>;

v1::StoredJob DeltaOf(const std::string& name, uint64_t step, size_t state_bytes = 1) {
  v1::StoredJob job;
  job.set_name(name);
  job.mutable_parked()->set_is_journaled(true);
  job.mutable_parked()->mutable_progress()->set_step(step);
  job.mutable_parked()->mutable_progress()->set_client_state(std::string(state_bytes, 'x'));
  return job;
}

v1::StoredJob WithSetup(v1::StoredJob job, size_t tensors = 1) {
  *job.mutable_parked()->mutable_spec() = Spec(std::vector<Tensor>(tensors, {{4}}));
  job.mutable_parked()->mutable_placement()->set_replicas(2);
  job.mutable_parked()->add_shards()->set_chunks(tensors);
  return job;
}

class MetadataFixture : public testing::Test {
 protected:
  explicit MetadataFixture(bool in_etcd) {
    if (in_etcd) etcd_.emplace(process_.emplace().options(), absl::Seconds(30));
    Succeed();
  }

  // The next coordinator takes over. Returns what it finds.
  Records Succeed() {
    if (etcd_) {
      const std::string key = etcd_->Key(server::kLeaderKey);
      Must(etcd_->Commit(EtcdTransaction().Delete(key)));
      Must(
          etcd_->Commit(EtcdTransaction().Put(key, "").Put(etcd_->Key(server::kSequenceKey), "0")));
      const int64_t election = Must(etcd_->Get(key)).found->create_revision();
      deposed_ = std::exchange(metadata_, std::make_unique<server::EtcdMetadata>(*etcd_, election));
    } else {
      state_.reset();
      state_ = Must(server::StateDirectory::Open(directory_ / "state"));
      metadata_ = std::make_unique<server::LocalMetadata>(*state_);
    }
    contents_ = Must(metadata_->Read());
    Records records = contents_.jobs;
    std::ranges::sort(records, {}, &v1::StoredJob::name);
    return records;
  }

  testing::AssertionResult NextFinds(const Records& expected) {
    const Records found = Succeed();
    if (std::ranges::equal(found, expected, google::protobuf::util::MessageDifferencer::Equals)) {
      return testing::AssertionSuccess();
    }
    testing::AssertionResult failure = testing::AssertionFailure();
    for (const v1::StoredJob& job : found) failure << job.ShortDebugString().substr(0, 500) << "\n";
    return failure;
  }

  ScratchDirectory directory_;
  std::unique_ptr<server::StateDirectory> state_;
  std::optional<EtcdProcess> process_;
  std::optional<server::EtcdClient> etcd_;
  std::unique_ptr<Metadata> metadata_;
  std::unique_ptr<Metadata> deposed_;
  server::StoreContents contents_;  // as the last coordinator has found them
};

class MetadataTest : public MetadataFixture, public testing::WithParamInterface<bool> {
 protected:
  MetadataTest() : MetadataFixture(GetParam()) {}
};

INSTANTIATE_TEST_SUITE_P(, MetadataTest, testing::Bool(),
                         [](const auto& each) { return each.param ? "Etcd" : "Local"; });

TEST_P(MetadataTest, KeepsEachJobsLastRecordUntilItIsRemoved) {
  const Records jobs{WithSetup(DeltaOf("a", 2)), WithSetup(DeltaOf("a/0 ..", 1)),
                     WithSetup(DeltaOf("ab", 1))};
  ASSERT_OK(metadata_->WriteJob(WithSetup(DeltaOf("a", 1), 3)));
  for (const v1::StoredJob& job : jobs) ASSERT_OK(metadata_->WriteJob(job));
  EXPECT_TRUE(NextFinds(jobs));
  ASSERT_OK(metadata_->RemoveJob("a"));
  ASSERT_OK(metadata_->RemoveJob("a"));
  EXPECT_TRUE(NextFinds({jobs[1], jobs[2]}));
}

TEST_P(MetadataTest, ADeltaKeepsTheSetupAlsoOfAnEarlierCoordinator) {
  EXPECT_FAILS(metadata_->WriteJob(DeltaOf("a", 1)), kInvalidArgument, "no record");
  ASSERT_OK(metadata_->WriteJob(WithSetup(DeltaOf("a", 1))));
  for (const uint64_t step : {2, 3}) {
    ASSERT_OK(metadata_->WriteJob(DeltaOf("a", step)));
    EXPECT_TRUE(NextFinds({WithSetup(DeltaOf("a", step))}));
  }
  v1::StoredJob lost;
  lost.set_name("a");
  lost.set_checkpoint("/saves/1");
  ASSERT_OK(metadata_->WriteJob(lost));
  EXPECT_TRUE(NextFinds({lost}));
}

TEST_P(MetadataTest, TakesRecordsOfManyMegabytes) {
  constexpr size_t kTensors = 200'000;
  ASSERT_OK(metadata_->WriteJob(WithSetup(DeltaOf("a", 1), kTensors)));
  ASSERT_OK(metadata_->WriteJob(DeltaOf("a", 2, size_t{2} << 20)));
  EXPECT_TRUE(NextFinds({WithSetup(DeltaOf("a", 2, size_t{2} << 20), kTensors)}));
}

TEST_P(MetadataTest, ADamagedRecordIsNamedAndKeptAndStopsNoOther) {
  const v1::StoredJob intact = WithSetup(DeltaOf("b", 1));
  ASSERT_OK(metadata_->WriteJob(WithSetup(DeltaOf("a", 1))));
  ASSERT_OK(metadata_->WriteJob(intact));
  if (etcd_) {
    Must(etcd_->Commit(EtcdTransaction().Put(etcd_->Key("jobs/a"), "nonsense")));
  } else {
    std::filesystem::resize_file(directory_ / "state/" + server::StateDirectory::JobFile("a"), 40);
  }
  for (int coordinator = 0; coordinator < 2; ++coordinator) {
    EXPECT_TRUE(NextFinds({intact}));
    ASSERT_EQ(contents_.damaged.size(), 1U);
    EXPECT_TRUE(contents_.damaged[0].is_of("a"));
    EXPECT_FALSE(contents_.damaged[0].is_of("b"));
  }
  if (etcd_) {
    EXPECT_EQ(Must(etcd_->List(etcd_->Key("pieces/"))).size(), 2U);
  }
  ASSERT_OK(metadata_->RemoveJob("a"));
  Succeed();
  EXPECT_TRUE(contents_.damaged.empty());
}

TEST_P(MetadataTest, AWriterReportsOnlyWhatIsDurable) {
  constexpr uint64_t kSteps = 200;
  absl::Notification is_done;
  {
    server::RecordWriter writer(std::move(metadata_), true, [&](uint64_t ticket, auto& status) {
      EXPECT_OK(status);
      if (ticket == kSteps) is_done.Notify();
    });
    writer.Submit({{"a", WithSetup(DeltaOf("a", 1))}, {"b", WithSetup(DeltaOf("b", 1))}});
    for (uint64_t step = 2; step < kSteps; ++step) writer.Submit({{"a", DeltaOf("a", step)}});
    writer.Submit({{"a", DeltaOf("a", kSteps)}, {"b", std::nullopt}});
    ASSERT_TRUE(is_done.WaitForNotificationWithTimeout(absl::Minutes(1)));
  }
  EXPECT_TRUE(NextFinds({WithSetup(DeltaOf("a", kSteps))}));
}

class EtcdMetadataTest : public MetadataFixture {
 protected:
  EtcdMetadataTest() : MetadataFixture(/*in_etcd=*/true) {}

  static constexpr char kBaseOfFormat1[] =
      "0a0161323a12270a0b0a027430180120012a010412160a03736764120f6d6f6d656e74756d5f6275666665721801"
      "2a022002320208013a0508012201785801";

  void Put(const std::string& key, const char* hex) {
    Must(etcd_->Commit(EtcdTransaction().Put(etcd_->Key(key), absl::HexStringToBytes(hex))));
  }

  size_t Pieces() { return Must(etcd_->List(etcd_->Key("pieces/"))).size(); }
};

TEST_F(EtcdMetadataTest, ADeposedCoordinatorChangesNothing) {
  const v1::StoredJob job = WithSetup(DeltaOf("a", 1));
  ASSERT_OK(metadata_->WriteJob(job));
  Succeed();
  const int64_t revision = Must(etcd_->Get("/")).revision;
  EXPECT_FAILS(deposed_->WriteJob(DeltaOf("a", 2)), kAborted);
  EXPECT_FAILS(deposed_->WriteJob(WithSetup(DeltaOf("b", 1))), kAborted);
  EXPECT_FAILS(deposed_->RemoveJob("a"), kAborted);
  EXPECT_EQ(Must(etcd_->Get("/")).revision, revision);
  EXPECT_TRUE(NextFinds({job}));
}

TEST_F(EtcdMetadataTest, AWriteThatArrivesAfterALaterOneFails) {
  const int64_t election =
      Must(etcd_->Get(etcd_->Key(server::kLeaderKey))).found->create_revision();
  server::EtcdMetadata late(*etcd_, election);  // its count of writes is behind
  ASSERT_OK(metadata_->WriteJob(WithSetup(DeltaOf("a", 2))));
  EXPECT_FAILS(late.RemoveJob("a"), kAborted);
  EXPECT_TRUE(NextFinds({WithSetup(DeltaOf("a", 2))}));
}

TEST_F(EtcdMetadataTest, LeavesNoPiecesBehind) {
  for (uint64_t step = 1; step < 4; ++step)
    ASSERT_OK(metadata_->WriteJob(WithSetup(DeltaOf("a", step))));
  ASSERT_OK(metadata_->WriteJob(DeltaOf("a", 4, size_t{1} << 20)));
  EXPECT_EQ(Pieces(), 3U);
  ASSERT_OK(metadata_->WriteJob(DeltaOf("a", 5)));
  Must(etcd_->Commit(EtcdTransaction().Put(etcd_->Key("pieces/62.base.1/0"), "of a lost one")));
  Succeed();
  EXPECT_EQ(Pieces(), 1U);
  ASSERT_OK(metadata_->RemoveJob("a"));
  EXPECT_EQ(Pieces(), 0U);
}

// These bytes are never written anew.
TEST_F(EtcdMetadataTest, ReadsFormat1) {
  Put("jobs/a", "0801120d120936312e626173652e3118011a100a0e0a016132093a0508022201785801");
  Put("pieces/61.base.1/0", kBaseOfFormat1);
  EXPECT_TRUE(NextFinds({WithSetup(DeltaOf("a", 2))}));
}

// These bytes are never written anew.
TEST_F(EtcdMetadataTest, ReadsFormat2) {
  Put("jobs/a", "0802120d120936312e626173652e3118011a120a100a0161320b3a02080258016a00a00101");
  Put("pieces/61.base.1/0", kBaseOfFormat1);
  v1::StoredJob abridged = DeltaOf("a", 2);
  server::Abridge(abridged);
  EXPECT_TRUE(NextFinds({WithSetup(abridged)}));
}

TEST_F(EtcdMetadataTest, RefusesALaterFormat) {
  Put("jobs/a", "0803");
  EXPECT_FAILS(metadata_->Read(), kFailedPrecondition, "/zerod/jobs/a: it has format 3");
}

TEST_F(EtcdMetadataTest, KnowsWhichWritesItHasSeen) {
  ASSERT_OK(metadata_->WriteJob(WithSetup(DeltaOf("a", 1))));
  const v1::RecordOrigin before = metadata_->origin();
  ASSERT_OK(metadata_->WriteJob(DeltaOf("a", 2)));
  const v1::RecordOrigin after = metadata_->origin();
  // This is what a snapshot from between the two would hold.
  Must(etcd_->Commit(EtcdTransaction().Put(etcd_->Key("history/" + before.coordinator()),
                                           absl::StrCat(before.writes()))));
  Succeed();
  EXPECT_TRUE(contents_.history->Has(before));
  EXPECT_FALSE(contents_.history->Has(after));
  ASSERT_OK(metadata_->RemoveJob("a"));
  EXPECT_TRUE(contents_.history->Has(metadata_->origin()));
}

TEST_F(EtcdMetadataTest, ACoordinatorWhoseWritesWereLostIsDeposed) {
  const std::string key = etcd_->Key(server::kSequenceKey);
  ASSERT_OK(metadata_->WriteJob(WithSetup(DeltaOf("a", 1))));
  const std::string earlier = Must(etcd_->Get(key)).found->value();
  ASSERT_OK(metadata_->WriteJob(DeltaOf("a", 2)));
  Must(etcd_->Commit(EtcdTransaction().Put(key, earlier)));
  EXPECT_FAILS(metadata_->WriteJob(DeltaOf("a", 3)), kAborted);
}

TEST_F(EtcdMetadataTest, KeepsTheHistoryOfTheLatestCoordinatorsOnly) {
  const std::string election(16, '0');
  for (int each = 100; each < 400; ++each) Put(absl::StrCat("history/", election, each), "31");
  Succeed();
  const std::vector<std::string> kept = Must(etcd_->List(etcd_->Key("history/")));
  EXPECT_EQ(kept.size(), 257U);
  EXPECT_EQ(kept.front(), election + "144");
}

}  // namespace
}  // namespace zerod::test
