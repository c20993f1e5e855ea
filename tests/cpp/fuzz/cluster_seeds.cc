#include "tests/cpp/fuzz/cluster_seeds.h"

#include <string>

#include "absl/strings/str_format.h"
#include "common/protocol.h"

namespace zerod::fuzz {
namespace {

constexpr char kTensors[] = R"(
    tensors { name: "a" kind: TENSOR_KIND_TRAINABLE dtype: DTYPE_BFLOAT16 shape: [4, 2]
              chunk_elements: 2 }
    tensors { name: "b" kind: TENSOR_KIND_BUFFER dtype: DTYPE_INT64 })";
constexpr char kSgd[] = R"(groups: 1 rule { name: "sgd" })";
constexpr char kLamb[] =
    R"(groups: 1 rule { name: "lamb" slots: ["exp_avg", "exp_avg_sq"] scope: SCOPE_TENSOR_NORMS })";
constexpr char kSgdCommit[] = "commit { max_norm: 1 groups { sgd { lr: 1 } } }";
constexpr char kLambCommit[] =
    "commit { groups { lamb { lr: 1 beta1: 0.5 beta2: 0.5 eps: 1 min_trust: 1 max_trust: 2 } } }";
constexpr char kLoad[] = R"(begin_write { tensors { bits: "\3" } load: true })";
constexpr char kLoaded[] = R"(end_write { loaded {
    path: "/saves/x" tensors { bits: "\3" } takes_progress: true
    ledger { progress { step: 5 } update_counts: [5, 5] } } })";

// Writes a ClusterInput, in Protobuf's text format.
class Story {
 public:
  Story& Event(const std::string& fields) {
    absl::StrAppendFormat(&text_, "events { token: %d %s }\n", token_, fields);
    return *this;
  }
  Story& As(ClusterInput::Token token) {
    token_ = token;
    return *this;
  }

  Story& Join(int daemon, const std::string& hello = "") {
    return Event(absl::StrFormat("peer: %d answers: true daemon { hello { %s } }", daemon, hello));
  }
  Story& Say(int trainer, const std::string& message, const std::string& fields = "") {
    return Event(absl::StrFormat("peer: %d %s trainer { %s }", trainer, fields, message));
  }
  Story& Attach(int trainer, const std::string& more, const std::string& job = "job",
                const std::string& rule = kSgd) {
    return Say(trainer, absl::StrFormat(R"(attach { protocol_version: %d job: "%s" rank: %d
                                           step_timeout_s: 20 spec { %s %s } %s })",
                                        kProtocolVersion, job, trainer, kTensors, rule, more));
  }
  // Two daemons, and two trainers that have written their first weights.
  Story& Begin(const std::string& more = "", const std::string& rule = kSgd) {
    const std::string launch = R"(launch: "l" min_trainers: 2 )" + more;
    return Join(0).Join(1).Attach(0, launch, "job", rule).Attach(1, launch, "job", rule);
  }
  Story& Seal(int trainer, const std::string& more = kSgdCommit, const std::string& fields = "") {
    return Say(trainer, "seal { weight: 1 " + more + " }", fields);
  }
  Story& Read(int reader, const std::string& purpose, const std::string& fields = "") {
    return Event(absl::StrFormat(
        R"(peer: %d %s reader { open { protocol_version: %d job: "job" timeout_s: 9 %s } })",
        reader, fields, kProtocolVersion, purpose));
  }

  Target::Seed Reaches(std::vector<Milestone> milestones) const {
    return SeedOf<ClusterInput>(text_, std::move(milestones));
  }

 private:
  std::string text_;
  ClusterInput::Token token_ = ClusterInput::TOKEN_FIRST_TENANT;
};

}  // namespace

std::vector<Target::Seed> ClusterSeeds() {
  constexpr char kHold[] = "holds_answers: true";
  constexpr char kAnswer[] = "answers: true";
  const std::string amend = absl::StrFormat(
      R"(amend { sources: [0, 1, -1] spec { %s %s
         tensors { name: "c" kind: TENSOR_KIND_FROZEN dtype: DTYPE_INT8 shape: 3 } } })",
      kTensors, kSgd);
  const auto share = [&](int index) {
    return absl::StrFormat("%s share { total: 2 micro_batches { index: %d weight: 1 } }",
                           kSgdCommit, index);
  };
  // A change to a lone trainer's message needs no other's consent to take effect.
  const auto alone = [] { return Story().Join(0).Attach(0, "min_trainers: 1"); };
  return {
      alone().Seal(0, "").Say(0, kSgdCommit).Reaches({"an attempt ends OUTCOME_APPLIED"}),
      alone().Say(0, amend).Seal(0).Reaches({"a job is amended"}),
      alone()
          .Seal(0, "")
          .Say(0, R"(reopen { revision { edits { tensors { bits: "\1" } factor: 2 high: 1 } } })")
          .Seal(0, R"(commit { groups { sgd {} } use { kept { bits: "\1" } } })")
          .Seal(0, "commit { groups { sgd {} } use { factors: 2 } }")
          .Reaches({"sums are revised", "sums are kept"}),
      Story()
          .Begin()
          .Seal(0, "")
          .Seal(1, "")
          .Say(0, "reopen { restarts: true }")
          .Say(1, "reopen { restarts: true }")
          .Seal(0)
          .Seal(1, "")
          .Say(1, "reopen {}")
          .Seal(1)
          .Reaches({"an attempt is reopened", "an attempt ends OUTCOME_APPLIED"}),
      Story()
          .Begin()
          .Say(0, R"(connected { transports: ["shm", "grpc"] })")
          .Seal(0, "")
          .Seal(1)
          .Say(0, kSgdCommit)
          .Seal(0)
          .Event("peer: 1 lose: ROLE_TRAINER")
          .Say(0, R"(leave { client_state: "s" })")
          .Reaches({"an attempt ends OUTCOME_APPLIED", "an attempt ends OUTCOME_VOID"}),
      Story()
          .Begin(R"(team: "t" team_size: 2 ephemeral: true)", kLamb)
          .Seal(0, kLambCommit)
          .Seal(1, kLambCommit)
          .Seal(0, kLambCommit)
          .Seal(1, kLambCommit, kHold)
          .Event(R"(answers: true daemon { measurement { not_finite { bits: "\1" } } })")
          .Say(1, "leave {}")
          .Reaches({"shards are probed", "an attempt ends OUTCOME_SKIPPED"}),
      Story()
          .Begin(R"(deterministic: true periodic_save { directory: "~" every_steps: 1 keep: 1 })")
          .Seal(0, share(0))
          .Seal(1, share(1), kHold)
          .Read(0, "await_saves: true")
          .Event("peer: 1 lose: ROLE_DAEMON")
          .Say(0, "", kAnswer)
          .Say(1, "", kAnswer)
          .Say(0, kLoad)
          .Say(1, kLoad, kHold)
          .Say(0, kLoaded, kAnswer)
          .Reaches({"a job is rolled back", "a checkpoint is loaded"}),
      Story()
          .Begin()
          .Read(0, "read_masters: true")
          .Read(1, R"(save { directory: "~" member_id: 2 states_hash: 1 })", kHold)
          .Read(2, R"(save { directory: "~" member_id: 1 latest: true })")
          .Read(1, R"(save { directory: "/elsewhere" tag: "best" replace: true })")
          .Reaches({"a snapshot is pinned", "a checkpoint is saved", "a client publishes"}),
      Story()
          .Begin()
          .Say(0, kLoad)
          .Say(1, kLoad, kHold)
          .Say(0, kLoaded, kAnswer)
          .Read(0, R"(save { directory: "/elsewhere" })", kHold)
          .Event("peer: 0 freeze: ROLE_READER")
          .Event(R"(answers: true reader { report { error { code: 8 message: "full" } } })")
          .Event("restart: true")
          .Reaches({"a checkpoint is loaded", "a save fails"}),
      Story()
          .Begin()
          .Say(0, amend)
          .Say(1, amend)
          .Seal(0)
          .Say(1, R"(begin_write { tensors { bits: "\1" } })")
          .Seal(1)
          .Reaches({"a job is amended", "an attempt ends OUTCOME_VOID"}),
      Story()
          .Begin()
          .Join(2)
          .As(ClusterInput::TOKEN_ADMIN)
          .Event(R"(drain { daemon: "d0" })")
          .Seal(0)
          .Seal(1)
          .Event(R"(drain { daemon: "d0" })")
          .Reaches({"chunks move"}),
      Story()
          .Join(2)
          .Begin("replicas: 2")
          .Say(0, amend)
          .Say(1, amend)
          .Seal(0)
          .Seal(1, kSgdCommit, kHold)
          .Event("peer: 1 lose: ROLE_DAEMON")
          .Join(1)
          .Event("restart: true")
          .Join(0)
          .Reaches({"a job is amended", "copies get new roles", "chunks move"}),
      Story()
          .Begin()
          .Event("daemon { stopping: true }")
          .Event("restart: true")
          .Join(0)
          .Join(1)
          .Say(0, "", kAnswer)
          .Say(1, "", kAnswer)
          .Seal(0)
          .Seal(1)
          .Reaches({"shards are parked", "an attempt ends OUTCOME_APPLIED"}),
      Story()
          .Begin()
          .Attach(2, R"(launch: "m" min_trainers: 1 elastic: true)")
          .Seal(0)
          .Event("peer: 1 freeze: ROLE_TRAINER")
          .Event("ticks: 5")
          .Reaches({"an attempt ends OUTCOME_VOID"}),
      Story()
          .Join(0, R"(nvme_directories: 1 endpoint { gpus { uuid: "g" model: "m"
                                                            budget_bytes: 4000000000 } })")
          .Attach(0, R"(launch: "l" min_trainers: 1 tier: TIER_GPU gpus: "g")")
          .As(ClusterInput::TOKEN_SECOND_TENANT)
          .Attach(1, R"(launch: "m" min_trainers: 2 tier: TIER_NVME)", "other")
          .Attach(2, R"(launch: "m" min_trainers: 1 elastic: true)")
          .Read(0, "read_masters: false")
          .Event(R"(delete_job { name: "job" force: true })")
          .Event(R"(delete_job { name: "other" force: true })")
          .As(ClusterInput::TOKEN_FIRST_TENANT)
          .Attach(2, R"(launch: "l" min_trainers: 1)")
          .Seal(0)
          .Reaches({"a tenant is kept out", "a job is on TIER_GPU", "a job is on TIER_NVME",
                    "an attempt ends OUTCOME_APPLIED"}),
  };
}

}  // namespace zerod::fuzz
