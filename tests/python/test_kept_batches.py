"""With the script's own loader, every batch is applied once through the daemons' orderly stops."""

import os
import signal
import time

import pytest
import torch

import remote
import zerod
from models import CALM_ADAMW, calm_adamw
from oracle import Dot, Language, Oracle, make_config, tokens, train
from processes import TIMEOUT_S, together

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
