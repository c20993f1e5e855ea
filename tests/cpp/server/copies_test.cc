// Where the copies of a job with replicas go, and how they get back after a loss.
#include "server/coordinator/placement/copies.h"

#include <algorithm>
#include <set>

#include "common/status.h"
#include "server/coordinator/placement/planner.h"
#include "server/coordinator/placement/stripes.h"
#include "tests/cpp/checks.h"
#include "tests/cpp/specs.h"

namespace zerod::test {
namespace {

using server::Candidate;
using server::JobSetup;
using server::PeerId;

class CopiesTest : public testing::Test {
 protected:
  static constexpr uint64_t kAmple = uint64_t{1} << 40;

  void AddDaemon(const std::string& host, uint64_t budget_bytes = kAmple) {
    Candidate& candidate =
        candidates_.emplace_back(Candidate{.daemon = ++last_peer_, .free_bytes = budget_bytes});
    candidate.endpoint.set_daemon_id(std::to_string(candidate.daemon));
    candidate.endpoint.set_host(host);
  }

  absl::Status Place(uint32_t replicas) {
    JobSetup job{.name = "j", .spec = Spec({{{600, 64}, 64}, {{7}}, {{300, 64}, 128}})};
    job.layout = Must(Layout::Create(job.spec));
    job.placement.set_replicas(replicas);
    std::vector<Candidate> candidates = candidates_;
    for (Candidate& candidate : candidates)
      candidate.free_bytes += StagingBytes(candidates.size() - 1);
    ZEROD_RETURN_IF_ERROR(PlaceJob(job, {}, [&](const JobSetup&) { return candidates; }));
    job_ = job;
    Check();
    return absl::OkStatus();
  }

  // Takes every step that is due, as the job would. Returns how many copies were fetched.
  absl::StatusOr<uint64_t> MoveUntilDone() {
    uint64_t fetched = 0;
    for (int steps = 0; steps < 8; ++steps) {
      const uint32_t before = FewestCopies(job_);
      ZEROD_ASSIGN_OR_RETURN(const server::Relocation plan, RelocateJob(job_, candidates_, 0));
      if (plan.changed.empty() && !plan.changes_roles) return fetched;
      job_ = plan.next;
      Check();
      EXPECT_GE(FewestCopies(job_), before);
      for (const auto& range : job_.placement.ranges())
        fetched += range.chunks() * range.filling_size();
      server::FinishFill(job_.placement);
    }
    return absl::InternalError("it never stops moving");
  }

  void Lose(size_t shard) {
    std::erase_if(candidates_,
                  [&](const Candidate& o) { return o.daemon == job_.shards[shard].daemon; });
    job_.shards[shard].is_lost = true;
    job_ = WithoutLost(job_);
    Check();
  }

  // The ranges are valid, and the shards' figures are those of the ranges.
  void Check() const {
    ASSERT_OK(ChunkOwners::Create(job_.layout, job_.placement));
    for (uint32_t shard = 0; shard < job_.shards.size(); ++shard) {
      uint64_t chunks = 0;
      uint64_t bytes = 0;
      for (const server::Stripe& stripe : server::Stripes(job_)) {
        if (std::ranges::count(stripe.Copies(), shard) == 0) continue;
        chunks += stripe.chunks.size();
        bytes += stripe.TotalBytes();
      }
      EXPECT_GT(chunks, 0U);
      EXPECT_EQ(job_.shards[shard].chunks, chunks);
      EXPECT_EQ(job_.shards[shard].size.memory_bytes(), bytes);
    }
  }

  size_t FewestHosts() const {
    size_t fewest = job_.replicas();
    for (const server::Stripe& stripe : server::Stripes(job_)) {
      std::set<std::string> hosts;
      for (const int shard : stripe.whole) hosts.insert(job_.placement.daemons(shard).host());
      fewest = std::min(fewest, hosts.size());
    }
    return fewest;
  }

  // The largest shard over the smallest, of copies or of primaries.
  double Unevenness(bool of_primaries) const {
    std::vector<double> bytes(job_.shards.size());
    for (const server::Stripe& stripe : server::Stripes(job_)) {
      for (size_t i = 0; i < (of_primaries ? 1 : stripe.whole.size()); ++i) {
        bytes[stripe.whole[i]] += static_cast<double>(stripe.TotalBytes());
      }
    }
    return std::ranges::max(bytes) / std::ranges::min(bytes);
  }

  PeerId last_peer_ = 0;
  std::vector<Candidate> candidates_;
  JobSetup job_;
};

TEST_F(CopiesTest, ShardsAndPrimariesAreEven) {
  for (const char* host : {"a", "b", "c", "d", "e"}) AddDaemon(host);
  for (const uint32_t replicas : {2, 3, 5}) {
    ASSERT_OK(Place(replicas));
    EXPECT_EQ(FewestCopies(job_), replicas);
    EXPECT_LT(Unevenness(/*of_primaries=*/false), 1.05);
    EXPECT_LT(Unevenness(/*of_primaries=*/true), 1.1);
    EXPECT_EQ(Must(MoveUntilDone()), 0U);
  }
}

TEST_F(CopiesTest, CopiesAreOnDifferentHostsOnceThereAreEnough) {
  for (const char* host : {"a", "a", "a"}) AddDaemon(host);
  ASSERT_OK(Place(2));
  EXPECT_EQ(FewestHosts(), 1U);
  AddDaemon("b");
  EXPECT_EQ(Must(MoveUntilDone()), job_.layout.chunks());
  EXPECT_EQ(FewestHosts(), 2U);
  ASSERT_OK(Place(2));
  EXPECT_EQ(FewestHosts(), 2U);
}

TEST_F(CopiesTest, UnevenBudgetsAreUsedToTheFull) {
  AddDaemon("a");
  AddDaemon("b");
  ASSERT_OK(Place(2));
  const uint64_t copy_bytes = job_.shards[0].size.memory_bytes();
  candidates_.clear();
  for (const double fraction : {0.52, 0.52, 1.02}) {
    AddDaemon("host", static_cast<uint64_t>(fraction * static_cast<double>(copy_bytes)));
  }
  ASSERT_OK(Place(2));
  for (size_t shard = 0; shard < 3; ++shard) {
    EXPECT_LE(job_.shards[shard].size.memory_bytes(), candidates_[shard].free_bytes);
  }
  candidates_[0].free_bytes /= 2;
  EXPECT_FAILS(Place(2), kResourceExhausted, "needs 2 copies of");
}

TEST_F(CopiesTest, AnAmendmentGivesNewChunksAllTheirCopiesAtOnce) {
  for (const char* host : {"a", "a", "b"}) AddDaemon(host);
  ASSERT_OK(Place(2));
  v1::Amend amend;
  *amend.mutable_spec() = Spec({{{600, 64}, 64}, {{7}}, {{300, 64}, 128}, {{100, 64}, 64}});
  for (const int source : {0, 1, 2, -1}) amend.add_sources(source);
  const Layout layout = Must(Layout::Create(amend.spec()));
  EXPECT_FAILS(
      ExtendJob(job_, {}, amend, layout, {{kAmple}, {kTensorRecordBytes}, {kTensorRecordBytes}}),
      kResourceExhausted, "no room for 2 copies of the changed job");
  job_ = Must(ExtendJob(job_, {}, amend, layout, {{kAmple}, {kAmple}, {kAmple}}));
  ASSERT_OK(ChunkOwners::Create(layout, job_.placement));
  EXPECT_EQ(FewestCopies(job_), 2U);
  EXPECT_EQ(FewestHosts(), 2U);
}

TEST_F(CopiesTest, ARebuildFetchesOnlyWhatWasLost) {
  for (const char* host : {"a", "b", "c", "d"}) AddDaemon(host);
  ASSERT_OK(Place(2));
  const uint64_t lost = job_.shards[1].chunks;
  Lose(1);
  EXPECT_EQ(FewestCopies(job_), 1U);
  EXPECT_EQ(Must(MoveUntilDone()), lost);
  EXPECT_EQ(FewestCopies(job_), 2U);
  EXPECT_LT(Unevenness(/*of_primaries=*/true), 1.1);
}

TEST_F(CopiesTest, ADrainThatWouldCostACopyIsRefused) {
  AddDaemon("a");
  AddDaemon("b");
  ASSERT_OK(Place(2));
  candidates_[0].is_draining = true;
  EXPECT_FAILS(MoveUntilDone(), kResourceExhausted, "too few or too full for 2 copies of job 'j'");
  AddDaemon("c");
  ASSERT_OK(MoveUntilDone());
  EXPECT_EQ(job_.DaemonId(0) + job_.DaemonId(1), "23");
}

TEST_F(CopiesTest, AnyHistoryEndsWithEveryCopyOnItsOwnHost) {
  Dice dice(9);
  for (int history = 0; history < 10; ++history) {
    candidates_.clear();
    for (const char* host : {"0", "1", "2"}) AddDaemon(host);
    ASSERT_OK(Place(dice.Between(2, 3)));
    for (int event = 0; event < 10; ++event) {
      dice.OneIn(2) && FewestCopies(job_) > 1 ? Lose(dice.Between(0, std::ssize(job_.shards) - 1))
                                              : AddDaemon(std::to_string(dice.Between(0, 3)));
      ASSERT_OK(MoveUntilDone());
      std::set<std::string> hosts;
      for (const Candidate& candidate : candidates_) hosts.insert(candidate.endpoint.host());
      EXPECT_EQ(FewestCopies(job_), std::min<size_t>(job_.replicas(), candidates_.size()));
      EXPECT_EQ(FewestHosts(), std::min<size_t>(job_.replicas(), hosts.size()));
    }
  }
}

}  // namespace
}  // namespace zerod::test
