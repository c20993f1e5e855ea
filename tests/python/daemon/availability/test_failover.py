"""With etcd and two replicas, the loss of any one daemon costs no step and changes no bit."""

import itertools
import os
import signal

import pytest

import elastic
import remote
from elastic import loader_config
from oracle import assert_same
from processes import eventually, freeze, together

PHASES = ("forward", "backward", "measuring", "committing", "recording", "updating")


def train(state, step, strike=(None, None)):
    """`strike` is a phase, and a process that is to be killed there, or stopped in "recording"."""
    phase, pid = strike

    def reach(now):
        nonlocal phase
        if now == phase:
            phase = None
            if now == "recording":
                freeze(pid)
            else:
                os.kill(pid, signal.SIGKILL)

    hooks = [
        state.model.twice.register_forward_pre_hook(lambda *_: reach("forward")),
        state.model.wide.weight.register_hook(lambda _: reach("backward")),
    ]
    for batch in state.loader.until(step):
        state.engine.backward(state.engine(batch))
        if state.engine.is_gradient_accumulation_boundary():
            state.engine.clip_grad_norm_(0.5)
            reach("committing")
            reach("recording")
        if state.engine.step() is not None:
            reach("updating")
    for hook in hooks:
        hook.remove()
    assert phase is None


class Run:
    def __init__(self, launch, cluster, config=None, **settings):
        self.cluster, self.step, self._launch = cluster, 0, launch
        self.config = config or loader_config()
        self.trainers = launch(2)
        settings = {"address": cluster.address, "replicas": 2, "deterministic": True} | settings
        together(self.trainers, elastic.start, self.config, **settings)
        self.advance()

    def begin(self, strike=(None, None), steps=1):
        self.step += steps
        self.trainers[0].submit(train, self.step, strike)
        self.trainers[1].submit(train, self.step)

    def end(self):
        for trainer in self.trainers:
            trainer.result()

    def advance(self):
        self.begin()
        self.end()

    def settle(self):
        """Chunks move between steps."""
        for _ in range(20):
            job = self.cluster.await_job(
                lambda job: not any(shard["filling_chunks"] for shard in job["shards"])
            )
            sharing = len(job["shards"]) == len(self.cluster.daemons)
            chunks = [(shard["chunks"], shard["backup_chunks"]) for shard in job["shards"]]
            copies, backups = map(sum, zip(*chunks, strict=True))
            if job["copies"] == 2 and sharing and copies == 2 * backups:
                return job
            self.advance()
        raise AssertionError(f"the copies never settle: {job}")

    def assert_undisturbed(self, address):
        (alone,) = self._launch(1)
        alone.call(elastic.start, self.config, address=address, deterministic=True)
        alone.call(train, self.step)
        expected = alone.call(remote.masters)
        alone.call(remote.close)
        for trainer in self.trainers:
            assert_same(trainer.call(remote.masters), expected)

    def log(self):
        return "".join(together(self.trainers, remote.log))


def kill_in(phase, name, run):
    cluster, coordinator = run.cluster, run.cluster.coordinator()
    if phase == "measuring":
        # Trainers use shm, so this holds up only the sums.
        relays = [relay for each, relay in cluster.relays.items() if each != coordinator]
        for relay in relays:
            relay.is_open.clear()
        run.begin()
        cluster.await_job(lambda job: job["phase"] == "measuring")
        cluster.kill(name)
        for relay in relays:
            relay.is_open.set()
    elif phase == "recording":
        run.begin((phase, cluster.etcd.process.pid))
        cluster.await_job(lambda job: job["step"] == run.step)
        cluster.kill(name)
        cluster.etcd.process.send_signal(signal.SIGCONT)
    else:
        run.begin((phase, cluster.daemons[name].process.pid))
    run.end()
    run.advance()
    if name in cluster.daemons:
        assert cluster.daemons.pop(name).stop() == -signal.SIGKILL


@pytest.mark.parametrize("victim", ["a shard", "the coordinator"])
def test_a_kill_in_each_phase_changes_no_bit(launch, electing, clusters, victim):
    run, names = Run(launch, electing), itertools.cycle("abc")
    for phase in PHASES:
        coordinator = electing.coordinator()
        name = next(each for each in names if (each == coordinator) == (victim != "a shard"))
        kill_in(phase, name, run)
        electing.start(name)
        run.settle()
    assert "gone back" not in run.log()
    run.assert_undisturbed(clusters[1])


def test_a_second_kill_after_the_rebuild_changes_no_bit(launch, electing, clusters):
    config = loader_config(stage=3) | {"bf16": {"enabled": True}}
    run = Run(launch, electing, config, transport="grpc")
    kill_in("backward", "b", run)
    job = run.settle()
    assert (job["replicas"], job["copies"], job["failovers"], len(job["shards"])) == (2, 2, 1, 2)
    kill_in("backward", "a", run)
    assert "copies: 1 of 2, 1 failover" in electing.zeroctl("status").stdout
    run.assert_undisturbed(clusters[1])


@pytest.mark.parametrize("waits", [True, False], ids=["patient", "hasty"])
def test_a_rolling_restart_changes_no_bit(launch, electing, clusters, waits):
    run = Run(launch, electing)
    for name in "abc":
        run.begin(steps=3)
        electing.stop(name)
        electing.start(name)
        run.end()
        if waits:
            run.settle()
    assert "gone back" not in run.log()
    run.assert_undisturbed(clusters[1])


def test_stopping_every_daemon_at_once_loses_no_step(launch, electing, clusters):
    run = Run(launch, electing)
    run.begin(steps=5)
    for name in "abc":
        electing.signal(name, signal.SIGTERM)
    for name in "abc":
        electing.stop(name)
    electing.start(*"cba")
    run.end()
    assert "gone back" not in run.log()
    run.assert_undisturbed(clusters[1])


def test_a_frozen_coordinator_decides_nothing_when_it_wakes(launch, electing, clusters):
    run = Run(launch, electing)
    electing.freeze("a")
    run.advance()
    run.advance()
    elected, records = electing.coordinator(), electing.etcd.keys()
    assert elected != "a"

    electing.signal("a", signal.SIGCONT)
    electing.await_job(lambda _: len(electing.status()["daemons"]) == 3)
    assert electing.coordinator() == elected
    for key, revision in electing.etcd.keys().items():
        assert "/daemons/" in key or records[key] == revision, key
    run.settle()
    run.assert_undisturbed(clusters[1])


@pytest.mark.parametrize("names", ["bc", "ab"], ids=["two shards", "with the coordinator"])
def test_losing_every_copy_goes_back_to_the_checkpoint(launch, electing, clusters, tmp_path, names):
    run = Run(launch, electing, checkpoint={"dir": str(tmp_path / "saves"), "every_steps": 2})
    run.begin(steps=2)
    run.end()
    electing.await_job(lambda job: job["last_checkpoint"].endswith("global_step2"))
    for name in names:
        electing.freeze(name)
    for name in names:
        electing.kill(name)
    run.advance()
    assert "gone back from step 3 to step 2" in run.log()
    electing.start(*names)
    run.settle()
    run.assert_undisturbed(clusters[1])


def test_steps_wait_for_etcd_and_the_status_says_so(launch, electing, clusters):
    run = Run(launch, electing)
    electing.etcd.kill()
    run.begin()
    eventually(lambda: "Steps wait: etcd at" in electing.zeroctl("status").stdout)
    eventually(lambda: electing.status() is None)  # The coordinator has stepped down.
    assert "Steps wait: etcd at" in electing.zeroctl("status").stdout

    electing.etcd.start()
    run.end()
    run.advance()
    assert electing.status()["trouble"] == ""
    assert "gone back" not in run.log()
    run.assert_undisturbed(clusters[1])
