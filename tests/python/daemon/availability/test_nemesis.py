"""A short run of the nemesis, and proof that each of its checks can fail."""

import re
import signal
import sys

import pytest
import torch

import zerod
from deployed import HELPERS
from nemesis import checks, leftovers, plan, training
from nemesis.checks import Harm
from nemesis.episode import Episode
from nemesis.history import History, Rollback, Step, report
from nemesis.plan import Fault, Shape, Workload
from nemesis.supervisor import Supervisor
from processes import run

LONE, TEAM = Workload("lone"), Workload("team", is_team=True)


def test_a_seeded_run_loses_nothing_and_leaves_nothing_behind(tmp_path):
    """With etcd and two replicas, a daemon is drained, and then the coordinator is killed."""
    command = [sys.executable, "-m", "nemesis", "448", "--seconds", "10", "--logs", tmp_path]
    result = run(*command, cwd=HELPERS, timeout=None)
    assert re.fullmatch(r"seed 448: .* [1-9]\d* faults, [1-9]\d* steps: passed\n", result.stdout)
    assert result.returncode == 0 and not list(tmp_path.iterdir())


def test_a_seed_fixes_the_plan_and_twenty_seeds_draw_every_fault():
    plans = [plan.draw_plan(seed, 1) for seed in range(20)]
    assert plans == [plan.draw_plan(seed, 1) for seed in range(20)] and len(set(plans)) == 20
    drawn = {(f.target, f.action) for each in plans for burst in each.bursts for f in burst}
    assert drawn == {(t, action) for t, actions in plan.FREQUENCIES.items() for action in actions}


def test_a_step_that_is_taken_again_is_a_rollback_and_a_late_report_is_none(tmp_path):
    history = History(tmp_path)
    for trainer, number, called_s, returned_s in [
        *[("awake", 11, 1, 2), ("awake", 12, 3, 4), ("paused", 11, 1, 5), ("awake", 13, 5, 6)],
        *[("awake", 11, 7, 8), ("paused", 13, 5, 9), ("awake", 12, 10, 11)],
    ]:
        report(tmp_path, Step(trainer, number, 0.5, called_s, returned_s))
    history.catch_up()
    assert history.rollbacks == [Rollback(13, 10)]


@pytest.mark.parametrize(
    "harm, replicas, to_step, is_allowed",
    [
        (Harm(), 1, 20, False),
        (Harm(stopped={"a", "b", "c"}), 1, 20, False),
        (Harm(lost={"a"}), 2, 20, False),
        (Harm(lost={"a"}), 1, 10, False),
        (Harm(lost={"a"}), 1, 20, True),
        (Harm(lost={"a"}, stopped={"b"}), 2, 20, True),
    ],
)
def test_only_the_losses_of_the_manual_are_allowed(harm, replicas, to_step, is_allowed):
    findings = list(checks.lost_steps([Rollback(25, to_step)], harm, replicas, saved_step=20))
    assert len(findings) == (0 if is_allowed else 1)


def test_a_trainer_may_fail_only_before_it_can_rejoin_or_with_its_team():
    def fails(error, workload=LONE, steps=1, saved_step=10):
        harm = Harm(hit_a_trainer=True)
        return any(checks.failed_trainers([("t", error)], harm, workload, {"t": steps}, saved_step))

    lost = zerod.Unavailable("a daemon was lost")
    assert fails(lost) and fails(KeyError(), steps=0)
    assert not (fails(lost, steps=0) or fails(lost, saved_step=0) or fails(lost, TEAM))


def test_a_drained_daemon_that_is_in_use_is_found():
    def is_found(is_draining, holder):
        daemon = {"id": "1", "address": "here", "is_draining": is_draining}
        status = {"daemons": [daemon], "jobs": [{"shards": [{"daemon_id": holder}]}]}
        return any(checks.forgotten_drains(status, ["here"]))

    assert is_found(False, "2") and is_found(True, "1") and not is_found(True, "2")


def test_one_wrong_bit_and_one_missing_step_are_found(launch, clusters, tmp_path):
    (trainer,) = launch(1)
    settings = {"address": clusters[1], "job": None, "elastic": False}
    weights = trainer.call(training.train, tmp_path, "trainer", LONE, settings, 30)
    assert not any(checks.wrong_weights(weights, weights, LONE, 30))
    (finding,) = checks.wrong_weights(weights, weights, LONE, 31)
    assert "PyTorch" in finding
    nudged = weights | {"last.bias": weights["last.bias"].nextafter(torch.tensor(9.0))}
    (finding,) = checks.wrong_weights(nudged, weights, LONE, 30)
    assert "last.bias" in finding
    assert any(checks.wrong_norms({1: {0.5}, 2: {0.5, 0.25}}, {1: {0.5}, 2: {0.5}}))


def test_what_a_live_job_holds_is_found_and_so_are_a_crash_and_a_hang(tmp_path):
    shape = Shape(Workload("nvme", is_bf16_on_nvme=True), has_etcd=True, replicas=1, keep=1)
    with Supervisor(directory := tmp_path / "episode", shape) as supervisor:
        servers, episode = supervisor.servers, Episode(supervisor)
        episode.start()
        held = "\n".join(leftovers.in_daemons(servers))
        assert "the job" in held and "bytes of memory" in held and "shared memory" in held
        assert "the etcd key /zerod/jobs/nemesis" in leftovers.in_etcd(servers.etcd)
        assert any(leftovers.on_daemons_disks(directory))
        assert any(leftovers.among_checkpoints(directory / "saves", keep=0))
        assert len(list(leftovers.processes(directory))) == 5

        servers.running["b"].popen.send_signal(signal.SIGKILL)
        assert supervisor.wait(60, lambda: servers.crashes) == ["b ended with status -9"]
        impatient = Episode(supervisor, timeout_s=1)
        impatient.run(plan.Plan(shape, ((Fault("pause", "etcd", lasts_s=600),),)), deadline_s=0)
        assert [finding.split(":")[0] for finding in impatient.findings] == ["hang", "crash"]
    assert not any(leftovers.processes(directory))
