"""Peers that differ, stall, leave or die. Nothing may hang, and no other job may suffer."""

import signal
import socket

import pytest
import torch
from torch import nn

import remote
import zerod
from oracle import Language, Oracle, assert_same, make_config, tokens, train
from processes import eventually, freeze, together


def assert_error(outcome, kind, *phrases):
    assert isinstance(outcome, kind), repr(outcome)
    for phrase in phrases:
        assert phrase in str(outcome)


@pytest.mark.parametrize("listens", [False, True], ids=["refused", "silent"])
def test_an_unreachable_daemon(listens):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        model = nn.Linear(2, 2)
        config = make_config(bf16={"enabled": True}, zerod={"address": address})
        with pytest.raises(zerod.Unavailable, match=f"cannot reach a zerod daemon at {address}"):
            zerod.initialize(model=model, config=config)
    assert model.weight.dtype == torch.float32


def test_trainers_whose_models_differ_all_get_the_difference(launch, start_daemon):
    daemon, trainers = start_daemon(), launch(3)
    trainers[0].submit(remote.start, model=nn.Linear(4, 4), grouped=False, address=daemon.address)
    eventually(lambda: daemon.job()["trainers"])
    trainers[1].submit(remote.start, model=nn.Linear(4, 5), grouped=False, address=daemon.address)
    outcomes = [trainers[0].outcome(), trainers[1].outcome()]
    # One that comes after the others have failed must not wait for them.
    trainers[2].submit(remote.start, model=nn.Linear(4, 4), grouped=False, address=daemon.address)
    for outcome in [*outcomes, trainers[2].outcome()]:
        assert_error(outcome, zerod.ConfigError, "'weight' (float32 [5, 4]", "[4, 4]", "rank 1")
    assert daemon.status()["jobs"] == []


def test_a_named_job_refuses_another_model_optimizer_or_launch(attach):
    named = {"zerod": {"job": "guarded"}}
    engine = attach(Language(), make_config(**named))
    with pytest.raises(zerod.ConfigError, match="another launch is training job 'guarded'"):
        attach(Language(), make_config(**named))
    assert train(engine, [tokens(0)]).outcome == "applied"
    masters = engine.full_state_dict()
    engine.close()
    with pytest.raises(zerod.ConfigError, match="differs from that of job 'guarded'"):
        attach(nn.Linear(2, 2), make_config(**named))
    with pytest.raises(zerod.ConfigError, match=r"the rule sgd \(no state\)"):
        attach(Language(), make_config(optimizer=("SGD", {"lr": 1}), **named))
    assert_same(attach(Language(seed=1), make_config(**named)).full_state_dict(), masters)


def set_lr(state, lr):
    state.engine.optimizer.param_groups[0]["lr"] = lr


def test_trainers_that_disagree_on_the_learning_rate(launch, clusters):
    trainers = launch(2)
    together(trainers, remote.start, address=clusters[1])
    trainers[1].call(set_lr, 0.5)
    for trainer in [trainer.submit(remote.step, 0) for trainer in trainers]:
        assert_error(trainer.outcome(), zerod.ConfigError, "disagree", "lr: 0.01", "lr: 0.5")
    assert_same(trainers[0].call(remote.masters), Language().state_dict())


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_a_trainer_killed_after_backward_voids_the_step(launch, clusters, transport):
    survivor, victim = trainers = launch(2)
    oracle = Oracle(Language())
    together(trainers, remote.start, address=clusters[2], transport=transport, elastic=True)
    victim.call(remote.backward, 0)
    survivor.submit(remote.step, 0)
    victim.kill()
    assert survivor.result().outcome == "void"
    assert f"pid {victim.pid}" in survivor.call(remote.log)
    result = survivor.call(remote.step, 1)
    assert (result.outcome, result.step, result.trainers) == ("applied", 1, 1)
    oracle.step([tokens(1, 0)])
    assert oracle.error(survivor.call(remote.masters)) < 1e-4


def test_a_trainer_killed_before_training_began(launch, start_daemon):
    daemon, trainers = start_daemon(), launch(3)
    for trainer in trainers[:2]:
        trainer.submit(remote.start, grouped=False, address=daemon.address)
    eventually(lambda: len(daemon.job()["trainers"]) == 2)
    trainers[1].kill()
    assert_error(trainers[0].outcome(), zerod.ZerodError, "before training began", "rank 1")


def test_a_trainer_with_fewer_batches_leaves_and_the_other_goes_on(launch, clusters):
    trainers, oracle = launch(2), Oracle(Language())
    together(trainers, remote.start, address=clusters[2])
    together(trainers, remote.step, 0)
    trainers[1].submit(remote.step, 1)
    trainers[0].call(remote.close)
    assert trainers[1].result().trainers == 1
    oracle.step([tokens(0, 0), tokens(0, 1)])
    oracle.step([tokens(1, 1)])
    assert oracle.error(trainers[1].call(remote.masters)) < 1e-4


def test_status_names_a_stalled_trainer_and_the_deadline_ends_the_wait(launch, start_daemon):
    daemon = start_daemon()
    waiter, stalled = trainers = launch(2)
    together(trainers, remote.start, address=daemon.address, step_timeout_s=5)
    waiter.submit(remote.step, 0)
    (awaited,) = eventually(lambda: daemon.job()["waiting_for"])
    assert f"rank 1, pid {stalled.pid}" in awaited
    assert_error(waiter.outcome(), zerod.StepTimeout, "waited 5s", awaited)
    assert_error(stalled.submit(remote.step, 0).outcome(), zerod.StepTimeout, awaited)


@pytest.mark.parametrize("grouped, expected", [(False, "1 more trainer"), (True, "rank 1 did not")])
def test_too_few_trainers(launch, clusters, grouped, expected):
    trainer, _ = launch(2)
    trainer.submit(remote.start, grouped=grouped, address=clusters[1], step_timeout_s=1)
    assert_error(trainer.outcome(), zerod.StepTimeout, expected)


def test_a_frozen_trainer_loses_its_lease_and_its_pushes_and_rejoins(launch, start_daemon):
    daemon = start_daemon("--lease", "3s")
    survivor, frozen = trainers = launch(2)
    together(trainers, remote.start, address=daemon.address, elastic=True)
    freeze(frozen.pid)
    assert survivor.call(remote.step, 0).outcome == "void"
    frozen.signal(signal.SIGCONT)
    frozen.submit(remote.step, 0)
    eventually(lambda: len(daemon.job()["trainers"]) == 2)
    assert survivor.call(remote.step, 1).trainers == 1
    assert frozen.result().outcome == "void" and "lease lapsed" in frozen.call(remote.log)
    assert [result.step for result in together(trainers, remote.step, 2)] == [2, 2]
    oracle = Oracle(Language())
    oracle.step([tokens(1, 0)])
    oracle.step([tokens(2, 0), tokens(2, 1)])
    assert oracle.error(survivor.call(remote.masters)) < 1e-4


@pytest.mark.parametrize("transport", ["shm", "grpc"])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP], ids=repr)
@pytest.mark.parametrize("role", ["coordinator", "shard"])
def test_a_lost_daemon_is_named(launch, start_daemon, role, how, transport):
    coordinator = start_daemon("--lease", "3s")
    shard = start_daemon("--join", coordinator.address)
    waiting, computing = trainers = launch(2)
    together(trainers, remote.start, address=coordinator.address, transport=transport)
    waiting.submit(remote.step, 0)
    eventually(lambda: coordinator.job()["waiting_for"])
    victim = coordinator if role == "coordinator" else shard
    if how == signal.SIGSTOP:
        freeze(victim.process.pid)
    else:
        victim.process.send_signal(how)
        victim.process.wait(60)
    computing.submit(remote.step, 0)
    for trainer in trainers:
        assert_error(trainer.outcome(), zerod.Unavailable, victim.address)
    together(trainers, remote.close)


def test_a_lost_daemon_spares_the_jobs_that_it_had_no_part_of(attach, start_daemon):
    first = start_daemon()
    config = make_config(zerod={"address": first.address})
    spared = attach(Language(), config)
    second = start_daemon("--join", first.address)
    harmed = attach(Language(), config)
    second.process.kill()
    with pytest.raises(zerod.Unavailable, match=second.address):
        train(harmed, [tokens(0)])
    assert train(spared, [tokens(0)]).outcome == "applied"


def test_a_job_that_does_not_fit_is_refused_with_the_numbers(attach, start_daemon):
    daemon = start_daemon("--memory", "38MiB")
    config = make_config(zerod={"address": daemon.address})
    with pytest.raises(
        zerod.ConfigError, match=r"needs 16\.0 MiB .* 38\.0 MiB free; raise --memory"
    ):
        attach(nn.Linear(1024, 1024), config)
    for _ in range(3):  # Each job gives its memory back.
        engine = attach(Language(), config)
        assert train(engine, [tokens(0)]).outcome == "applied"
        engine.close()


def test_a_named_job_outlives_a_killed_trainer(launch, start_daemon):
    daemon, oracle = start_daemon(), Oracle(Language())
    first, second = launch(2, alone=True)
    assert not first.call(remote.start, address=daemon.address, job="long")
    first.call(remote.step, 0)
    first.call(remote.backward, 7)
    first.kill()
    eventually(lambda: not daemon.job()["trainers"])
    assert second.call(remote.start, model=Language(seed=4), address=daemon.address, job="long")
    assert "resumed job 'long' at step 1" in second.call(remote.log)
    assert second.call(remote.step, 1).step == 2
    oracle.step([tokens(0, 0)])
    oracle.step([tokens(1, 0)])
    assert oracle.error(second.call(remote.masters)) < 1e-4


def test_trainers_started_by_hand_gather_and_an_elastic_one_joins_later(launch, start_daemon):
    daemon, oracle = start_daemon(), Oracle(Language())
    *early, late = trainers = launch(3, alone=True)
    settings = {"address": daemon.address, "job": "shared"}
    together(early, remote.start, min_trainers=2, **settings)
    late.submit(remote.start, model=Language(seed=2), elastic=True, **settings)
    eventually(lambda: len(daemon.job()["trainers"]) == 3)
    assert together(early, remote.step, 0)[0].trainers == 2
    assert late.result()
    assert together(trainers, remote.step, 1)[2].trainers == 3
    oracle.step([tokens(0, 0)])
    oracle.step([tokens(1, 0)])
    assert oracle.error(late.call(remote.local_weights)) < 1e-4


def test_several_jobs_at_once(launch, clusters):
    launches, oracles = [launch(2), launch(1)], [Oracle(Language()), Oracle(Language())]
    everyone = [trainer for trainers in launches for trainer in trainers]
    together(everyone, remote.start, address=clusters[3])
    for step in range(3):
        together(everyone, remote.step, step)
        for trainers, oracle in zip(launches, oracles, strict=True):
            oracle.step([tokens(step, rank) for rank in range(len(trainers))])
    for trainers, oracle in zip(launches, oracles, strict=True):
        assert oracle.error(trainers[0].call(remote.masters)) < 1e-4
