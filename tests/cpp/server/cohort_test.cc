// What a lost job keeps of its cohort, and who may replace that.
#include "server/coordinator/job/cohort.h"

#include "tests/cpp/server/cluster_fixture.h"

namespace zerod::test {
namespace {

// Its one trainer may return.
class LostCohortTest : public ClusterFixture {
 protected:
  void Restore(const std::string& group_settings = "lr 1") {
    v1::StoredJob stored;
    stored.set_name("job");
    stored.set_cohort("cohort");
    stored.set_checkpoint("/root/saves/global_step1");
    stored.set_trainers(1);
    stored.set_replicas(2);
    stored.mutable_cohort_settings()->set_settings("batch 8");
    stored.mutable_cohort_settings()->set_group_settings(group_settings);
    Must(cluster_.Restore(stored));
  }

  PeerId Come(const std::string& settings, bool elastic, uint32_t min_trainers = 1) {
    v1::Attach attach = AttachOf(0, min_trainers, "");
    attach.set_settings(settings);
    attach.set_group_settings("lr 1");
    attach.set_elastic(elastic);
    return Attach(attach);
  }
};

TEST_F(LostCohortTest, OtherSettingsAreRefusedOnlyWhileItsTrainersMayReturn) {
  Restore();
  Pass(server::kLeasesOfGrace * kLease - kTick);
  EXPECT_FAILS(End(Come("batch 16", true)), kFailedPrecondition, "may yet return");
  Pass(kTick);
  EXPECT_NE(Next(Come("batch 16", true)).admitted().restore_from(), "");
}

TEST_F(LostCohortTest, AJoinerGetsItsReplicas) {
  Restore();
  const v1::Admitted admitted = Next(Come("batch 8", true)).admitted();
  EXPECT_EQ(admitted.cohort(), "cohort");
  EXPECT_FALSE(admitted.must_follow());
  EXPECT_EQ(Job().replicas(), 2U);
}

TEST_F(LostCohortTest, ALaunchThatTakesOverSetsItsOwnReplicas) {
  Restore();
  EXPECT_NE(Next(Come("batch 16", false)).admitted().restore_from(), "");
  EXPECT_EQ(Job().replicas(), 1U);
}

TEST_F(LostCohortTest, OtherSettingsDoNotGetInBesideAJoinerThatWaits) {
  Restore();
  const PeerId joiner = Come("batch 8", true, 3);
  EXPECT_FAILS(End(Come("batch 16", false)), kFailedPrecondition, "trained with batch 8");
  EXPECT_OK(End(joiner));
}

TEST_F(LostCohortTest, AJoinerThatCannotBeComparedFollows) {
  Restore(/*group_settings=*/"");
  EXPECT_TRUE(Next(Come("batch 8", true)).admitted().must_follow());
}

using ResumeTest = ClusterFixture;

TEST_F(ResumeTest, ATrainerThatHasMissedAWriteCannotResume) {
  const PeerId stayer = Attach(AttachOf(0, 1));
  const std::string cohort = Next(stayer).admitted().cohort();
  const auto write = [&] {
    Offer(stayer, {0, 1, 2});
    EndWrite(stayer);
    return peers_[stayer].stamp;
  };
  const auto resume = [&](const v1::Stamp& stamp) {
    v1::Attach attach = AttachOf(1, 1);
    attach.set_cohort(cohort);
    *attach.mutable_resumes() = stamp;
    return Attach(attach);
  };
  const v1::Stamp before = write();
  const v1::Stamp after = write();
  EXPECT_FAILS(End(resume(before)), kFailedPrecondition, "has other weights now");
  EXPECT_TRUE(Next(resume(after)).has_admitted());
}

}  // namespace
}  // namespace zerod::test
