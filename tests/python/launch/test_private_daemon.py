"""The daemon that a launch starts for itself, and that it leaves nothing behind."""

import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import remote
import zerod
from deployed import HELPERS
from oracle import Language, Oracle, assert_same, make_config, tokens, train
from processes import Trainer, eventually, free_ports, has_ended, run, together

SCRIPT = HELPERS / "launched_script.py"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def daemon_of(trainer):
    (child,) = (c for c in psutil.Process(trainer.pid).children() if c.name() == "zerod")
    return child


@pytest.mark.parametrize(
    ("count", "extra"), [(1, []), (2, []), (2, ["group"])], ids=["python", "torchrun", "group"]
)
def test_a_script_with_no_address(tmp_path, count, extra):
    work, out = tmp_path / "work", tmp_path / "out.pt"
    work.mkdir()
    launcher = [*TORCHRUN, f"--nproc-per-node={count}"] if count > 1 else []
    environ = {**os.environ, "PATH": os.defpath, "GLOO_SOCKET_IFNAME": "lo"}
    result = run(sys.executable, *launcher, SCRIPT, out, *extra, cwd=work, env=environ)
    assert result.returncode == 0, result.stderr
    (line,) = (line for line in result.stderr.splitlines() if "zerod" in line)
    assert f"stage 2, {count} trainer" in line
    assert "cpu tier, 4.8 MiB on the private daemon unix-abstract:zerod-" in line
    assert line.endswith(" over shm")

    (daemon,), masters = torch.load(out)
    assert has_ended(daemon)
    assert not list(work.iterdir())
    oracle = Oracle(Language())
    for step in range(3):
        oracle.step([tokens(step, rank) for rank in range(count)])
    assert oracle.error(masters) < 1e-4


def test_it_has_no_file_to_leave(launch):
    (trainer,) = launch(1)
    trainer.call(remote.start)
    trainer.call(remote.step, 0)
    daemon = daemon_of(trainer)
    sockets = daemon.net_connections("all")
    assert {each.family for each in sockets} == {socket.AF_UNIX}
    assert {each.laddr[:1] for each in sockets} <= {"@", ""}
    assert not [file for file in daemon.open_files() if file.fd > 2]
    maps = Path(f"/proc/{daemon.pid}/maps").read_text().splitlines()
    shared = [line for line in maps if line.split()[1] == "rw-s"]
    assert shared and all("/memfd:" in line for line in shared)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("forks", [False, True], ids=["plain", "forked"])
def test_it_ends_after_kill_9(launch, count, forks):
    trainers = launch(count)
    together(trainers, remote.start)
    together(trainers, remote.backward, 0)
    daemon = daemon_of(trainers[0])
    children = together(trainers, remote.fork_a_child_that_holds_every_socket) if forks else []
    try:
        for trainer in trainers:
            trainer.signal(signal.SIGKILL)
        eventually(lambda: has_ended(daemon.pid))
    finally:
        for child in children:
            os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("killed", [False, True], ids=["closed", "killed"])
def test_it_outlives_rank_0_for_as_long_as_others_train(launch, killed):
    first, second = trainers = launch(2)
    together(trainers, remote.start, elastic=killed)
    daemon = daemon_of(first)
    first.kill() if killed else first.call(remote.close)
    assert [second.call(remote.step, step).outcome for step in range(2)][1] == "applied"
    second.call(remote.close)
    assert has_ended(daemon.pid)


def test_after_sigterm_it_lets_its_trainers_finish_and_save(launch):
    (trainer,) = launch(1)
    trainer.call(remote.start)
    daemon = daemon_of(trainer)
    daemon.terminate()
    eventually(
        lambda: "ShdPnd:\t0000000000000000" in Path(f"/proc/{daemon.pid}/status").read_text()
    )
    assert [trainer.call(remote.step, step).step for step in range(20)][-1] == 20
    assert_same(trainer.call(remote.masters), trainer.call(remote.local_weights))
    trainer.call(remote.close)
    assert has_ended(daemon.pid)


def test_it_ends_when_initialize_fails(launch):
    trainers = launch(2)
    trainers[0].submit(remote.start, model=nn.Linear(2, 2), grouped=False)
    daemon = eventually(lambda: psutil.Process(trainers[0].pid).children())[0]
    trainers[1].submit(remote.start, model=nn.Linear(2, 3), grouped=False)
    for trainer in trainers:
        assert isinstance(trainer.outcome(), zerod.ConfigError)
    eventually(lambda: has_ended(daemon.pid))


def test_ranks_started_without_an_agent_meet_at_rank_0s_store():
    port = str(free_ports(1)[0])
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    trainers = [Trainer({**shared, "RANK": str(rank)}) for rank in (1, 0)]
    try:
        for _ in range(2):  # A second engine is a second job.
            together(trainers, remote.start)
            results = together(trainers, remote.step, 0)
            assert [(result.step, result.trainers) for result in results] == [(1, 2)] * 2
            together(trainers, remote.close)
    finally:
        for trainer in trainers:
            trainer.kill()


def start_named(state, name, config=None):
    engines = vars(state).setdefault("engines", {})
    engines[name], *_ = zerod.initialize(model=Language(), config=config or make_config())
    return engines[name]._connection._launch_info.private_address


def step_named(state, name, number):
    train(state.engines[name], [tokens(number, state.rank)])
    return state.engines[name].full_state_dict()


def close_named(state, name):
    state.engines.pop(name).close()


def test_a_launchs_engines_share_it_until_the_last_one_closes(launch):
    trainers, oracle = launch(2), Oracle(Language())
    addresses = together(trainers, start_named, "reference", make_config(optimizer=None))
    addresses += together(trainers, start_named, "policy")
    addresses += together(trainers, start_named, "critic")
    assert len(set(addresses)) == 1
    daemon = daemon_of(trainers[0])

    together(trainers, step_named, "critic", 7)
    for step, closing in enumerate(["reference", "critic", "policy"]):
        oracle.step([tokens(step, 0), tokens(step, 1)])
        assert oracle.error(together(trainers, step_named, "policy", step)[1]) < 1e-4
        together(trainers, close_named, closing)
    assert has_ended(daemon.pid)
    assert together(trainers, start_named, "later") != addresses[:2]


def test_an_engine_gets_another_only_if_it_needs_what_the_first_lacks(launch, tmp_path):
    (trainer,) = launch(1)
    saving = make_config(zerod={"checkpoint": {"dir": str(tmp_path), "every_steps": 1}})
    plain = trainer.call(start_named, "plain")
    other = trainer.call(start_named, "saving", saving)
    assert other != plain
    trainer.call(close_named, "plain")
    assert trainer.call(start_named, "plain") == other
    trainer.call(step_named, "saving", 0)
    trainer.call(close_named, "saving")
    assert (tmp_path / "latest").read_text().strip() == "global_step1"


def test_an_engine_does_not_take_one_that_has_died(launch):
    (trainer,) = launch(1)
    first = trainer.call(start_named, "first")
    daemon = daemon_of(trainer)
    daemon.kill()
    eventually(lambda: not psutil.pid_exists(daemon.pid))
    assert trainer.call(start_named, "second") != first
    trainer.call(step_named, "second", 0)
