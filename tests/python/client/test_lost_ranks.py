"""A launch whose ranks read their own data must not train on without one of them."""

import os
import signal
import sys
import threading

import pytest
import torch

import remote
import zerod
from deployed import HELPERS
from models import CALM_ADAMW, calm_adamw
from oracle import Language, Oracle, make_config, tokens, train
from processes import TIMEOUT_S, eventually, free_ports, freeze, run, together

CONFIG = make_config(train_micro_batch_size_per_gpu=4)
SCRIPT = HELPERS / "failing_script.py"


def oracle_after(*steps):
    """Each step is the ranks that take part in it."""
    oracle = Oracle(Language())
    for number, ranks in enumerate(steps):
        oracle.step([tokens(number, rank) for rank in ranks])
    return oracle


def counts(state):
    return state.engine.global_steps, state.engine.global_samples


def save(state, directory):
    return state.engine.save_checkpoint(directory)


def assert_lost(trainers, rank):
    for trainer in [trainer.submit(remote.step, 1) for trainer in trainers]:
        outcome = trainer.outcome()
        assert isinstance(outcome, zerod.TrainerLost) and f"rank {rank}" in str(outcome), outcome


def close_in_a_finally(state):
    try:
        raise MemoryError
    finally:
        state.engine.close()


def serve_the_store_on_rank_0(state, port):
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="")


@pytest.mark.parametrize(("how", "victim"), [("killed", 1), ("killed", 0), ("failed", 2)])
def test_the_survivors_get_an_error_and_can_save(launch, attach, tmp_path, how, victim):
    together(trainers := launch(3), serve_the_store_on_rank_0, *free_ports(1))
    together(trainers, remote.start, CONFIG)
    together(trainers, remote.step, 0)
    lost = trainers.pop(victim)
    lost.kill() if how == "killed" else lost.submit(close_in_a_finally).outcome()
    assert_lost(trainers, victim)
    assert_lost(trainers, victim)
    assert together(trainers, counts) == [(1, 12)] * 2
    assert together(trainers, save, tmp_path) == [True] * 2
    resumed = attach(Language(seed=5), CONFIG)
    resumed.load_checkpoint(tmp_path)
    assert (resumed.global_steps, resumed.global_samples) == (1, 12)
    assert oracle_after([0, 1, 2]).error(resumed.full_state_dict()) < 1e-4


def measure(state):
    remote.backward(state, 0)
    return state.engine.clip_grad_norm_(float("inf"))


def test_a_rank_that_dies_after_its_gradients_are_in_is_named(launch, clusters):
    survivor, victim = trainers = launch(2)
    together(trainers, remote.start, CONFIG, address=clusters[1])
    together(trainers, measure)
    victim.kill()
    outcome = survivor.submit(remote.finish_step).outcome()
    assert isinstance(outcome, zerod.TrainerLost) and "rank 1 is gone at step 1" in str(outcome)
    assert survivor.call(counts) == (1, 8)
    assert oracle_after([0, 1]).error(survivor.call(remote.masters)) < 1e-4


def test_a_frozen_rank_is_lost(launch, start_daemon):
    daemon, trainers = start_daemon("--lease", "3s"), launch(2)
    together(trainers, remote.start, CONFIG, address=daemon.address)
    freeze(trainers[1].pid)
    assert_lost(trainers[:1], 1)


@pytest.mark.parametrize("ending", ["raise", "exit", "none"])
def test_the_exit_status_tells_of_a_rank_that_ended_early(launch, tmp_path, ending):
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(*free_ports(1))}
    shells = launch(2, alone=True)
    for rank, shell in enumerate(shells):
        shell.submit(_run_script, shared | {"RANK": str(rank)}, ending, tmp_path / "weights")
    status, errors = shells[0].result(2 * TIMEOUT_S)
    steps = [[0, 1]] * (3 if ending == "none" else 1)
    assert oracle_after(*steps).error(torch.load(tmp_path / "weights")) < 1e-4
    if ending == "none":
        assert status == shells[1].result()[0] == 0 and "void" not in errors
    else:
        assert status == 1 and "TrainerLost: rank 1 is gone at step 1" in errors


def _run_script(_, environ, *arguments):
    result = run(sys.executable, SCRIPT, *arguments, env=os.environ | environ)
    return result.returncode, result.stderr


@pytest.mark.parametrize("settings", [{}, {"elastic": True}], ids=["closed", "elastic"])
def test_only_the_samples_of_those_that_go_on_are_counted(launch, clusters, settings):
    together(trainers := launch(3), remote.start, CONFIG, address=clusters[1], **settings)
    together(trainers, remote.step, 0)
    leaver = trainers.pop()
    if settings:
        leaver.kill()
        assert together(trainers, remote.step, 9)[0].outcome == "void"
    else:
        leaver.call(remote.close)
    together(trainers, remote.step, 1)
    assert together(trainers, counts) == [(2, 20)] * 2
    assert oracle_after([0, 1, 2], [0, 1]).error(trainers[0].call(remote.masters)) < 1e-4


def test_min_trainers_is_how_many_must_be_left(launch, start_daemon):
    daemon, trainers = start_daemon(), launch(3)
    together(trainers[:2], remote.start, CONFIG, address=daemon.address, min_trainers=2)
    assert together(trainers[:2], remote.step, 0)[0].outcome == "applied"
    trainers[1].kill()
    assert_lost(trainers[:1], 1)


def start_by_hand(launch, daemon):
    settings = {"address": daemon.address, "job": "j", "min_trainers": 2}
    together(trainers := launch(2, alone=True), remote.start, CONFIG, **settings)
    together(trainers, remote.step, 0)
    return trainers


@pytest.mark.parametrize("how", ["killed", "failed"])
def test_trainers_that_were_started_by_hand_miss_one_too(launch, start_daemon, tmp_path, how):
    survivor, lost = start_by_hand(launch, start_daemon())
    lost.kill() if how == "killed" else lost.submit(close_in_a_finally).outcome()
    for _ in range(2):
        outcome = survivor.submit(remote.step, 1).outcome()
        assert isinstance(outcome, zerod.TrainerLost) and f"pid {lost.pid} " in str(outcome)
    assert survivor.call(save, tmp_path)
    assert oracle_after([0, 0]).error(survivor.call(remote.masters)) < 1e-4


def test_those_go_on_without_an_elastic_joiner_or_one_that_has_closed(launch, start_daemon):
    trainers = start_by_hand(launch, daemon := start_daemon())
    (joiner,) = launch(1, alone=True)
    joiner.submit(remote.start, CONFIG, address=daemon.address, job="j", elastic=True)
    eventually(lambda: len(daemon.job()["trainers"]) == 3)
    together(trainers, remote.step, 1)
    joiner.result()
    joiner.kill()
    assert together(trainers, remote.step, 9)[0].outcome == "void"
    trainers[1].call(remote.close)
    assert trainers[0].call(remote.step, 2).outcome == "applied"
    assert oracle_after([0, 0], [0, 0], [0]).error(trainers[0].call(remote.masters)) < 1e-4


def rejoin(state):
    state.engine._follower._catch_up()


def test_a_rank_that_rejoins_is_not_lost(launch, start_daemon):
    daemon = start_daemon()
    staying, returning = trainers = launch(2)
    together(trainers, remote.start, CONFIG, address=daemon.address)
    returning.submit(rejoin)
    eventually(lambda: any(each["state"] == "joining" for each in daemon.job()["trainers"]))
    assert staying.call(remote.step, 9).outcome == "void"
    returning.result()
    assert together(trainers, remote.step, 0)[0].trainers == 2
    assert oracle_after([0, 1]).error(staying.call(remote.masters)) < 1e-4


def rejoin_and_tell_later(state, sign):
    """Once the others know, they step. It would wait for a later step if it had not attached."""
    monitor = state.engine._connection.rank_monitor
    tell, monitor.note_rejoining = monitor.note_rejoining, int
    threading.Thread(target=lambda: (eventually(sign.exists), tell())).start()
    rejoin(state)
    del monitor.note_rejoining


def test_a_rank_that_is_late_after_a_restart_of_the_daemon_is_waited_for(
    launch, start_daemon, tmp_path
):
    flags, listen = ("--state-dir", tmp_path, "--lease", "3s"), f"127.0.0.1:{free_ports(1)[0]}"
    daemon = start_daemon(*flags, listen=listen)
    early, late = trainers = launch(2)
    together(trainers, remote.start, CONFIG, address=listen, job="restarted")
    together(trainers, remote.step, 0)
    daemon.stop()
    daemon = start_daemon(*flags, listen=listen)
    eventually(lambda: early.call(is_cut_off))
    early.call(rejoin)  # It rejoins alone, once it has waited a lease.
    early.submit(remote.step, 1)
    with pytest.raises(AssertionError, match="hangs"):
        early.outcome(timeout_s=7)
    assert int(daemon.job()["step"]) == 1
    late.submit(rejoin_and_tell_later, tmp_path / "attached")
    eventually(lambda: len(daemon.job()["trainers"]) == 2)
    (tmp_path / "attached").touch()
    assert early.result().outcome == "applied"
    late.result()
    assert together(trainers, remote.step, 2)[0].trainers == 2
    # It has missed a step, so it still has a batch when the other's script ends.
    early.call(leave_as_at_exit)
    assert [late.call(remote.step, 3).outcome for _ in range(2)] == ["void", "applied"]


def leave_as_at_exit(state):
    state.engine._finalize()


def is_cut_off(state):
    return state.engine._connection.trainer.is_cut_off()


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def step_and_die(state, moment):
    engine = state.engine
    if moment == "forward":
        state.model.block.register_forward_hook(die)
    elif moment == "backward":
        state.model.block.register_forward_hook(
            lambda *passed: passed[-1].register_hook(die) and None
        )
    elif moment == "seal":
        engine._stepper._sealer.commit = die
    elif moment == "decision":
        engine._follower._finish_step = lambda: (engine._connection.trainer.decision(), die())
    elif moment == "failure":
        return close_in_a_finally(state)
    remote.step(state, 1)


def step_until_an_error(state):
    for number in (1, 2):
        remote.step(state, number)


def set_host(state):
    os.environ["GROUP_RANK"] = str(state.rank // 2)


@pytest.mark.parametrize(
    "moment, stage, victim, is_private, settings",
    [
        ("forward", 3, 0, True, {}),
        ("forward", 2, 1, True, {"overlap_step": True}),
        ("backward", 2, 2, True, {}),
        ("seal", 1, 1, True, {}),
        ("seal", 2, 1, False, {}),
        ("decision", 2, 1, True, {}),
        ("decision", 3, 1, False, {}),
        ("failure", 2, 1, True, {}),
        ("backward", 2, 1, False, {"team": "host"}),
        ("decision", 2, 1, False, {"team": "host"}),
    ],
)
def test_the_rest_of_a_team_get_an_error_and_can_save(
    launch, attach, clusters, tmp_path, moment, stage, victim, is_private, settings
):
    settings = {"team": "world", **settings} | ({} if is_private else {"address": clusters[2]})
    zero = {"stage": stage} | ({"param_persistence_threshold": 128} if stage == 3 else {})
    config = make_config(optimizer=("AdamW", CALM_ADAMW), zero_optimization=zero)
    together(trainers := launch(3), serve_the_store_on_rank_0, *free_ports(1))
    together(trainers, set_host)
    together(trainers, remote.start, config, **settings)
    together(trainers, remote.step, 0)
    trainers.pop(victim).submit(step_and_die, moment)
    for trainer in [trainer.submit(step_until_an_error) for trainer in trainers]:
        error = trainer.outcome()
        assert isinstance(error, zerod.TrainerLost) and f"rank {victim}" in str(error), repr(error)
    assert_lost(trainers, victim)
    oracle, steps = Oracle(Language(), calm_adamw), 1 + (moment == "decision")
    for number in range(steps):
        oracle.step([tokens(number, rank) for rank in range(3)])
    assert trainers[0].call(save, tmp_path) and trainers[1].call(save, tmp_path / "other")
    assert oracle.error(trainers[0].call(remote.masters)) < 1e-4
    resumed = attach(Language(seed=5), config)
    resumed.load_checkpoint(tmp_path)
    assert train(resumed, [tokens(9)]).step == steps + 1
    oracle.step([tokens(9)])
    assert oracle.error(resumed.full_state_dict()) < 1e-4
