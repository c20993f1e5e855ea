#include "server/coordinator/takeover.h"

#include <algorithm>
#include <memory>

#include "common/messages.h"
#include "common/status.h"
#include "common/text.h"

namespace zerod::server {
namespace {

// Within this time of etcd's return, every daemon that can reach it has registered again.
constexpr absl::Duration kTimeToRegister = absl::Seconds(1);

}  // namespace

absl::Status Takeover::Restore(const v1::StoredJob& stored) {
  const std::string& name = stored.name();
  if (!stored.has_parked()) {
    context_.outbox.Note(LogLevel::kWarning, "job '", name, "' was not stopped in good order, and ",
                         stored.checkpoint().empty() ? "has no checkpoint" : "goes back to ",
                         stored.checkpoint());
    records_.NoteInterrupted(stored);
    stored.checkpoint().empty() ? jobs_.ForgetLost(name) : jobs_.AddLost(stored);
    return absl::OkStatus();
  }
  absl::StatusOr<JobSetup> setup = DecodeSetup(stored, context_.leases);
  if (!setup.ok()) {
    absl::Status damage = Annotate(setup.status(), "the record of job '" + name + "' is damaged");
    records_.NoteDamage({[name](const std::string& other) { return other == name; },
                         std::string(damage.message())});
    return damage;
  }
  context_.outbox.Note(LogLevel::kInfo, "job '", name, "' waits for its daemons, at step ",
                       stored.parked().progress().step());
  records_.NoteJob(setup->id);
  jobs_.Add(std::make_unique<Job>(*std::move(setup), context_, stored));
  return absl::OkStatus();
}

std::optional<bool> Takeover::IsRegistered(const std::string& daemon_id) const {
  // An etcd that has lost writes has lost the registrations too, until they are renewed.
  if (records_.has_lost_writes() && is_recent()) return std::nullopt;
  return registered_.contains(daemon_id);
}

void Takeover::Tick(absl::Duration elapsed) {
  age_ += elapsed;
  CountMissingShards();
}

bool Takeover::AwaitsDaemons() const {
  if (!is_recent()) return false;
  std::set<std::string> missing = registered_;
  for (const auto& [peer, daemon] : daemons_.all())
    missing.erase(daemon.hello.endpoint().daemon_id());
  return !missing.empty();
}

absl::Status Takeover::CheckCreation(const v1::Attach& attach) const {
  const absl::Status damage = records_.CheckRecord(attach.job());
  const bool lacks_record = !attach.cohort().empty() && jobs_.Lost(attach.job()) == nullptr;
  const bool is_unknown = attach.has_resumes() || lacks_record;
  // A daemon may yet bring a record that the store lacks.
  const bool may_learn = is_recent() && (!damage.ok() || (lacks_record && records_.is_in_etcd()));
  if (may_learn || (AwaitsDaemons() && !is_unknown)) {
    return absl::AlreadyExistsError("the coordinator's daemons are still joining");
  }
  ZEROD_RETURN_IF_ERROR(damage);
  return is_unknown ? NoSuchJob(attach.job()) : absl::OkStatus();
}

void Takeover::ClaimShards(PeerId peer, const v1::Hello& hello) {
  const auto is_kept = [&](const v1::Stamp& stamp) {
    const bool lacks_record = std::ranges::none_of(
        hello.records(), [&](const auto& copy) { return copy.stamp().job_id() == stamp.job_id(); });
    Job* const job = jobs_.WithId(stamp.job_id());
    // Such a shard may be that of a job whose record is damaged.
    if (job == nullptr) return lacks_record && records_.has_damage();
    // This shard is of a move that a restored etcd knows nothing of. It counts as missing, so that
    // the other daemons have time to bring the newer record.
    if (lacks_record && records_.is_in_etcd() && IsBefore(job->state().stamp, stamp)) return false;
    return job->OnHello(peer, hello);
  };
  std::vector<std::string> unclaimed;
  for (const auto* stamps : {&hello.parked(), &hello.live()}) {
    for (const v1::Stamp& stamp : *stamps) {
      if (!is_kept(stamp)) unclaimed.push_back(stamp.job_id());
    }
  }
  newcomers_.insert(peer);
  CountMissingShards();
  for (const std::string& id : unclaimed) DropShard(peer, id);
}

void Takeover::DropShard(PeerId daemon, const std::string& job_id) {
  v1::DaemonCommand& command = context_.outbox.To(daemon);
  command.mutable_stamp()->set_job_id(job_id);
  command.mutable_drop_shard();
}

void Takeover::CountMissingShards() {
  if (records_.is_in_etcd() && (AwaitsDaemons() || age_ < kTimeToRegister)) return;
  for (const PeerId peer : std::exchange(newcomers_, {})) {
    const auto daemon = daemons_.all().find(peer);
    if (daemon == daemons_.all().end()) continue;
    for (const auto& [id, job] : jobs_.live()) job->OnHello(peer, daemon->second.hello);
  }
}

absl::StatusOr<bool> Takeover::RecoverRecords(PeerId peer, const v1::Hello& hello) {
  v1::StoredJob brought;
  if (!brought.ParseFromString(hello.record())) return Invalid("its copy of a record is damaged");
  for (const v1::RecordSummary& copy : hello.records()) {
    ZEROD_RETURN_IF_ERROR(CheckName("a job's name", copy.job()));
    ZEROD_ASSIGN_OR_RETURN(const RecordRecovery::Wanted wanted, WantedOf(copy));
    if (!wanted) continue;
    if (brought.name() == copy.job() &&
        brought.parked().stamp().job_id() == copy.stamp().job_id()) {
      ZEROD_RETURN_IF_ERROR(Annotate(Adopt(std::exchange(brought, {}), copy),
                                     "its copy of the record of job '" + copy.job() + "'"));
      continue;
    }
    v1::DaemonCommand& request = context_.outbox.To(peer);
    request.mutable_stamp()->set_job_id(copy.stamp().job_id());
    request.set_wanted_record(*wanted);
    return true;
  }
  return false;
}

absl::StatusOr<RecordRecovery::Wanted> Takeover::WantedOf(const v1::RecordSummary& copy) const {
  if (const Job* const job = jobs_.WithId(copy.stamp().job_id())) {
    if (job->ended() || !job->IsParked(/*all=*/false) || job->name() != copy.job())
      return std::nullopt;
    return RecordRecovery::Compare(copy, job->WholeRecord(), job->state().admissions > 0);
  }
  const Job* const namesake = jobs_.Named(copy.job());
  if (!context_.is_durable || !records_.IsMissing(copy, namesake != nullptr)) return std::nullopt;
  const auto holds_it = [&](const auto& daemon) { return namesake->IsOn(daemon.first); };
  if (namesake == nullptr || std::ranges::none_of(daemons_.all(), holds_it)) {
    return v1::RecordCopy::KIND_WHOLE;
  }
  return Refused(
      "this daemon holds step ", copy.stamp().step(), " of a job '", copy.job(),
      "' whose record was lost, and another job has that name now; delete that one, or "
      "give this one up by removing *.shard from the state directory and starting again");
}

absl::Status Takeover::Adopt(v1::StoredJob record, const v1::RecordSummary& copy) {
  const std::string& id = copy.stamp().job_id();
  const Job* const old = jobs_.Named(copy.job());
  // The job's daemons that have come back already are parked under the old job's stamp.
  std::optional<v1::Stamp> parked;
  if (old != nullptr && old->id() == id) {
    v1::StoredJob whole = old->WholeRecord();
    const v1::RecordSummary before = Summarize(whole);
    if (SameStamp(before.last_change(), Summarize(record).last_change())) parked = before.stamp();
    Supersede(whole, std::move(record));
    record = std::move(whole);
    v1::Stamp& stamp = *record.mutable_parked()->mutable_stamp();
    stamp.set_term(std::max(stamp.term(), before.stamp().term()));
    stamp.set_attempt(std::max(stamp.attempt(), before.stamp().attempt()));
  }
  ZEROD_ASSIGN_OR_RETURN(JobSetup setup, DecodeSetup(record, context_.leases));
  auto job = std::make_unique<Job>(std::move(setup), context_, record);
  if (!parked) {
    context_.outbox.Note(LogLevel::kWarning, "job '", copy.job(), "' is taken up at step ",
                         record.parked().progress().step(), " from a daemon's copy of its record");
  }
  for (const auto& [peer, daemon] : daemons_.all()) {
    newcomers_.insert(peer);
    if (old == nullptr || !old->IsOn(peer)) continue;
    v1::Hello hello = daemon.hello;
    if (parked) *hello.add_parked() = *parked;
    if (!parked || !job->OnHello(peer, hello)) DropShard(peer, old->id());
  }
  records_.NoteJob(id, &copy);
  records_.NoteWrite(copy.job());
  jobs_.Add(std::move(job));
  return absl::OkStatus();
}

}  // namespace zerod::server
