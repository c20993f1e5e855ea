"""With the script's own loader, every batch is applied once through the daemons' orderly stops."""

import os
import signal
import subprocess
import time
from contextlib import suppress

import pytest
import torch

import remote
import zerod
from models import CALM_ADAMW, calm_adamw
from oracle import Dot, Language, Oracle, make_config, tokens, train
from processes import TIMEOUT_S, eventually, together

from test_lost_ranks import save

MOMENTS = ["before", "forward", "first backward", "between", "last backward", "clipped"]
OFFLOADED = {"offload_param": {"device": "cpu"}}


def config_at(stage, **more):
    zero = {"stage": stage, **more} | ({"param_persistence_threshold": 128} if stage == 3 else {})
    return make_config(stage, 2, ("AdamW", CALM_ADAMW), zero_optimization=zero)


def step_with_a_stop(state, number, moment=None, pid=None):
    """Rank 0 sends SIGTERM at that moment of a step of two micro-batches."""

    def stop_at(now):
        if now == moment and state.rank == 0 and not sent:
            sent.append(os.kill(pid, signal.SIGTERM))
            time.sleep(0.3)  # For the coordinator to hear of it here, and not later.

    engine, sent = state.engine, []
    stop_at("before")
    for micro, name in enumerate(["first backward", "last backward"]):

        def watch(_, __, output, name=name):
            stop_at("forward")
            output.register_hook(lambda _: stop_at(name))

        with state.model.block.register_forward_hook(watch):
            engine.backward(engine(tokens(number, state.rank, micro)))
        if micro == 1 and moment == "clipped":
            engine.clip_grad_norm_(float("inf"))
            stop_at("clipped")
        result = engine.step()
        stop_at("between")
    return result.outcome, result.trainers


class Run:
    def __init__(self, trainers, config, **settings):
        self.trainers, self.oracle, self._steps = trainers, Oracle(Language(), calm_adamw), 0
        together(trainers, remote.start, config, job="j", **settings)
        self.step()

    def step(self, cluster=None, name=None, moment=None):
        """The daemon of that name is restarted at that moment."""
        pid = name and cluster.daemons[name].process.pid
        for trainer in self.trainers:
            trainer.submit(step_with_a_stop, self._steps, moment, pid)
        if name:
            assert cluster.daemons.pop(name).process.wait(TIMEOUT_S) == 0
            cluster.start(name)
        self.expect_step()

    def expect_step(self):
        ranks = len(self.trainers)
        assert [trainer.result() for trainer in self.trainers] == [("applied", ranks)] * ranks
        batches = [tokens(self._steps, rank, micro) for rank in range(ranks) for micro in range(2)]
        self.oracle.step(batches)
        self._steps += 1

    def check(self):
        for read in (remote.masters, local_weights):
            assert max(map(self.oracle.error, together(self.trainers, read))) < 1e-4


def local_weights(state):
    return {name: value.clone() for name, value in state.model.state_dict().items()}


def test_the_batch_after_a_restart_is_applied(attach, cluster):
    config = make_config(optimizer=("SGD", {"lr": 1}), clip=0)
    config["zerod"] = {"address": cluster.coordinator.address, "job": "j"}
    engine = attach(Dot(w=torch.zeros(1)), config)
    for gradient in (1, 10, 100, 1000):
        if gradient == 100:
            cluster.stop("a")
            cluster.start("a")
        assert train(engine, [{"w": gradient}]).outcome == "applied"
    assert engine.full_state_dict()["w"] == -1111


@pytest.mark.parametrize(
    "team, stage, more, overlaps",
    [
        ("none", 1, {}, False),
        ("none", 2, {}, True),
        ("none", 3, {}, False),
        ("world", 2, {}, True),
        ("world", 3, OFFLOADED, False),
    ],
)
def test_a_restart_at_any_moment(launch, cluster, team, stage, more, overlaps):
    address = cluster.start("b").address + "," + cluster.coordinator.address
    run = Run(
        launch(2), config_at(stage, **more), address=address, team=team, overlap_step=overlaps
    )
    for number, moment in enumerate(MOMENTS):
        run.step(cluster, "ab"[(number + stage) % 2], moment)
    run.check()


@pytest.mark.parametrize("replicas, team", [(1, "none"), (2, "world")])
def test_a_rolling_restart_with_etcd(launch, electing, replicas, team):
    run = Run(launch(2), config_at(2), address=electing.address, replicas=replicas, team=team)
    for name, moment in zip("abc", ["last backward", "forward", "between"], strict=True):
        run.step(electing, name, moment)
        run.step()
    run.check()


def test_a_coordinator_without_shards_waits_for_the_step_too(launch, electing):
    assert electing.zeroctl("drain", electing.relays["a"].address).returncode == 0
    run = Run(launch(1), config_at(2), address=electing.address)
    run.step(electing, "a", "last backward")
    run.step()
    run.check()


def micro_step(state, number, micro):
    state.engine.backward(state.engine(tokens(number, state.rank, micro)))
    result = state.engine.step()
    return result and (result.outcome, result.trainers)


@pytest.mark.parametrize("team, stage", [("none", 1), ("world", 2)])
def test_sums_that_trainers_keep_outlast_any_pause(launch, cluster, team, stage):
    run = Run(launch(2), config_at(stage), address=cluster.coordinator.address, team=team)
    together(run.trainers, micro_step, 1, 0)
    cluster.stop("a")
    cluster.start("a")
    cluster.start("b")
    for trainer in run.trainers:
        trainer.submit(micro_step, 1, 1)
    run.expect_step()
    run.step()
    run.check()


@pytest.mark.parametrize("team", ["none", "world"])
def test_a_rank_that_returns_long_after_the_other_is_in_the_same_step(launch, cluster, team):
    run = Run(launch(2), config_at(2), address=cluster.coordinator.address, team=team)
    early, late = run.trainers
    cluster.stop("a")
    cluster.start("a")
    assert run.oracle.error(early.call(remote.masters)) < 1e-4  # Alone, after a lease.
    early.submit(step_with_a_stop, 1)
    with pytest.raises(AssertionError, match="hangs"):
        early.outcome(timeout_s=2)
    late.submit(step_with_a_stop, 1)
    run.expect_step()
    run.check()


def change(model, what):
    if what == "load_state_dict":
        return model.load_state_dict(Language(seed=7).state_dict())
    return getattr(model, "module", model).register_buffer("added", torch.zeros(3))


def change_and_step(state, what, directory):
    if what == "load_checkpoint":
        state.engine.load_checkpoint(directory)
    else:
        change(state.engine, what)
    return step_with_a_stop(state, 1)


@pytest.mark.parametrize("what", ["load_checkpoint", "load_state_dict", "new buffer"])
def test_a_load_or_a_change_waits_for_a_rank_that_returns_late(launch, cluster, tmp_path, what):
    run = Run(launch(2), config_at(2), address=cluster.coordinator.address)
    early, late = run.trainers
    if what == "load_checkpoint":
        early.call(save, tmp_path / "saves")
        together(run.trainers, step_with_a_stop, 9)
    else:
        change(run.oracle.master, what)
        run.oracle.start["added"] = torch.zeros(3)
    cluster.stop("a")
    cluster.start("a")
    early.call(remote.masters)  # Alone, after a lease.
    early.submit(change_and_step, what, tmp_path / "saves")
    with pytest.raises(AssertionError, match="hangs"):
        early.outcome(timeout_s=1)
    late.submit(change_and_step, what, tmp_path / "saves")
    run.expect_step()
    run.check()


def test_a_stop_waits_for_a_load_that_has_begun(launch, cluster, tmp_path):
    run = Run(launch(2), config_at(2), address=cluster.coordinator.address)
    early, late = run.trainers
    early.call(save, tmp_path / "saves")
    together(run.trainers, step_with_a_stop, 9)
    early.submit(change_and_step, "load_checkpoint", tmp_path / "saves")
    cluster.await_job(lambda job: job["waiting_for"])
    daemon = cluster.daemons.pop("a").process
    daemon.terminate()
    with suppress(subprocess.TimeoutExpired):
        daemon.wait(1)
    late.submit(change_and_step, "load_checkpoint", tmp_path / "saves")
    assert daemon.wait(TIMEOUT_S) == 0
    cluster.start("a")
    run.expect_step()
    run.check()


def be_sent_away_within_a_call(state, pid):
    """That is after the trainer has looked whether it must resume."""
    follower, trainer = state.engine._follower, state.engine._connection.trainer

    def finish_pending():
        del follower.finish_pending
        os.kill(pid, signal.SIGTERM)
        eventually(trainer.is_cut_off)

    follower.finish_pending = finish_pending
    follower.reconnect()
    return micro_step(state, 1, 1)


def test_sums_outlast_a_stop_that_comes_within_a_read_or_a_save(launch, cluster):
    run = Run(launch(1), config_at(1), address=cluster.coordinator.address)
    together(run.trainers, micro_step, 1, 0)
    daemon = cluster.daemons.pop("a").process
    run.trainers[0].submit(be_sent_away_within_a_call, daemon.pid)
    assert daemon.wait(TIMEOUT_S) == 0
    cluster.start("a")
    run.expect_step()
    run.check()


def count_until(state, file):
    """Each step adds 1 to the weight. Returns how many were taken, and the weight."""
    steps = 0
    while not os.path.exists(file):
        train(state.engine, [{"w": -1}])
        steps += 1
    return steps, state.engine.full_state_dict()["w"]


def test_stops_that_meet_a_trainer_on_its_way_back(launch, cluster, tmp_path):
    """As in a rolling restart, where a daemon stops as soon as the one before it is ready."""
    cluster.start("b")
    (trainer,) = launch(1)
    model, config = Dot(w=torch.zeros(2**19)), make_config(optimizer=("SGD", {"lr": 1}), clip=0)
    trainer.call(remote.start, config, model, address=cluster.coordinator.address)
    trainer.submit(count_until, tmp_path / "end")
    for number in range(60):
        cluster.stop("b")
        cluster.start("b")
        time.sleep(number % 20 / 4000)
    (tmp_path / "end").touch()
    steps, weight = trainer.result()
    assert weight.unique().tolist() == [steps]


def test_an_elastic_trainer_that_returns_late_catches_up_before_its_forward(launch, cluster):
    run = Run(launch(2), config_at(2), address=cluster.coordinator.address, elastic=True)
    early, late = run.trainers
    cluster.stop("a")
    cluster.start("a")
    assert early.call(step_with_a_stop, 1) == ("applied", 1)
    late.submit(step_with_a_stop, 3)
    cluster.await_job(lambda job: any(each["state"] == "joining" for each in job["trainers"]))
    assert early.call(step_with_a_stop, 2) == ("applied", 1)
    assert early.call(step_with_a_stop, 3) == late.result() == ("applied", 2)
    for number, ranks in [(1, [0]), (2, [0]), (3, [0, 1])]:
        run.oracle.step([tokens(number, rank, micro) for rank in ranks for micro in range(2)])
    run.check()


@pytest.mark.parametrize("team, stage", [("none", 2), ("none", 3), ("world", 3)])
def test_a_step_that_outlasts_the_daemons_wait_is_an_error(launch, cluster, team, stage):
    cluster.start("b", "--shutdown-timeout", "4s")
    config = config_at(stage, **(OFFLOADED if stage == 3 else {}))
    run = Run(launch(2), config, address=cluster.coordinator.address, team=team)
    together(run.trainers, micro_step, 1, 0)
    cluster.stop("b")
    cluster.start("b")
    for trainer in [trainer.submit(micro_step, 1, 1) for trainer in run.trainers]:
        error = trainer.outcome()
        assert isinstance(error, zerod.BatchLost) and "step 2" in str(error), repr(error)
    run.step()
    run.check()
