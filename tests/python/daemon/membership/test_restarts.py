"""Daemons that join, are drained, restart or die, under trainers that have their own loader."""

import shutil
import signal
import time

import pytest
import torch
from torch import nn

import remote
import zerod
from deployed import FIXTURES
from disk_faults import ERROR, KILL, WRITES
from models import calm_adamw, stage3
from oracle import Dot, Language, Oracle, assert_same, make_config, tokens, train
from processes import BIN, Daemon, freeze, run, together


def named(cluster, **more):
    return make_config(zerod={"address": cluster.coordinator.address, "job": "j", **more})


def assert_steps(engine, oracle, steps):
    for step in steps:
        assert train(engine, [tokens(step)]).outcome == "applied"
        oracle.step([tokens(step)])
    assert oracle.error(engine.full_state_dict()) < 1e-4


def test_only_as_many_chunks_move_as_balance_needs(attach, cluster):
    model = Dot(w=torch.zeros(24 << 18))
    engine, batch = attach(model, named(cluster)), [{"w": torch.ones(24 << 18)}]

    def owners():
        train(engine, batch)
        trainer = engine._connection.trainer
        return [trainer.admission.shards[chunk.shard].address for chunk in trainer.chunks(0)]

    before = owners()
    for name, share in [("b", 12), ("c", 8)]:
        address = cluster.start(name).address
        now = owners()
        assert [new for old, new in zip(before, now, strict=True) if new != old] == [
            address
        ] * share
        before = now


def test_an_idle_job_is_drained_and_one_that_fits_nowhere_stays(attach, cluster):
    engine, oracle = attach(Language(), named(cluster)), Oracle(Language())
    assert_steps(engine, oracle, range(2))
    engine.close()
    drain = ("drain", cluster.coordinator.address)
    refusal = cluster.coordinator.zeroctl(*drain)
    assert refusal.returncode == 1 and "no daemon has room" in refusal.stderr
    assert "no daemon has the address" in cluster.coordinator.zeroctl("drain", "x").stderr
    cluster.start("b")
    assert cluster.coordinator.zeroctl(*drain).returncode == 0
    status = cluster.coordinator.status()
    assert [shard["daemon_id"] for shard in status["jobs"][0]["shards"]] == [
        daemon["id"] for daemon in status["daemons"] if not daemon["is_draining"]
    ]
    assert_steps(attach(Language(seed=1), named(cluster)), oracle, range(2, 4))


@pytest.mark.parametrize("order", ["ab", "ba", "at once"])
def test_a_whole_cluster_restarts_and_loses_no_step(attach, cluster, order):
    cluster.start("b")
    engine, oracle = attach(Language(), named(cluster)), Oracle(Language())
    assert_steps(engine, oracle, range(2))
    loss = engine(tokens(2))
    if order == "at once":
        for daemon in cluster.daemons.values():
            daemon.process.send_signal(signal.SIGTERM)
    for name in order if len(order) == 2 else "ab":
        cluster.stop(name)
    job = cluster.start("a").job()
    assert job["phase"] == "suspended" and "to start again" in job["waiting_for"][0]
    cluster.start("b")
    engine.backward(loss)
    assert engine.step().outcome == "applied"
    oracle.step([tokens(2)])
    assert_steps(engine, oracle, range(3, 4))
    assert not list(cluster.directory.glob("*/*.shard"))


def test_an_edit_and_a_save_between_steps_outlast_a_restart(attach, cluster, tmp_path):
    engine = attach(Language(), named(cluster))
    train(engine, [tokens(0)])
    engine.module.norm.bias.data.fill_(3)
    cluster.stop("a")
    cluster.start("a")
    engine.save_checkpoint(tmp_path / "saves")
    engine.close()
    assert (attach(Language(), named(cluster)).module.norm.bias == 3).all()


@pytest.mark.parametrize(
    "stage, more", [(2, {}), (3, {}), (3, {"offload_param": {"device": "cpu"}})]
)
def test_a_team_follows_moves_and_restarts(launch, cluster, stage, more):
    trainers, oracle = launch(2), Oracle(Language(), calm_adamw)
    config = stage3(1, param_persistence_threshold=128, stage=stage, **more)
    together(trainers, remote.start, config, address=cluster.coordinator.address, team="world")

    def step(number):
        assert [r.outcome for r in together(trainers, remote.step, number)] == ["applied"] * 2
        oracle.step([tokens(number, 0), tokens(number, 1)])

    step(0)
    cluster.start("b")
    step(1)
    assert len(cluster.coordinator.job()["shards"]) == 2
    step(2)
    for name in "ba":
        cluster.stop(name)
        cluster.start(name)
        step(3)
    assert oracle.error(trainers[1].call(remote.masters)) < 1e-4


@pytest.mark.parametrize("fault", ["killed", "damaged", "too slow"])
def test_a_lost_shard_takes_the_job_back_to_its_checkpoint(attach, cluster, tmp_path, fault):
    shard = cluster.start("b", *["--shutdown-timeout", "1ms"] * (fault == "too slow"))
    engine, oracle = attach(Language(), named(cluster)), Oracle(Language())
    assert_steps(engine, oracle, range(2))
    engine.save_checkpoint(tmp_path / "saves")
    train(engine, [tokens(8)])
    if fault == "killed":
        cluster.kill("b")
    elif fault == "too slow":
        freeze(cluster.coordinator.process.pid)
        assert shard.stop() == 1
        cluster.coordinator.process.send_signal(signal.SIGCONT)
    else:
        cluster.stop("b")
        (file,) = (tmp_path / "b").glob("*.shard")
        values = bytearray(file.read_bytes())
        values[-100] ^= 1
        file.write_bytes(values)
    cluster.start("b")
    with pytest.raises(zerod.RolledBack, match="from step 3 to step 2") as raised:
        train(engine, [tokens(9)])
    assert raised.value.step == engine.global_steps == 2
    assert_steps(engine, oracle, range(2, 4))


@pytest.mark.parametrize("fault", [KILL, ERROR], ids=["killed", "disk fails"])
def test_a_daemon_lost_in_the_middle_of_an_update_leaves_all_shards_at_one_step(
    attach, cluster, disk, tmp_path, fault
):
    cluster.flags = (*cluster.flags, "--nvme-dir", disk.path)
    cluster.start("b", env=disk.environ(io_uring=False))
    config = named(cluster) | {"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}
    engine, oracle = attach(Language(), config), Oracle(Language())
    assert_steps(engine, oracle, range(2))
    engine.save_checkpoint(tmp_path / "saves")
    disk.arm(fault, WRITES)
    with pytest.raises(zerod.RolledBack, match="from step 3 to step 2"):
        for step in (8, 9):  # Its last write may come after the weights have been fetched.
            train(engine, [tokens(step)])
    assert disk.struck()
    assert_steps(engine, oracle, range(2, 4))


def test_a_save_elsewhere_does_not_displace_the_periodic_ones(attach, cluster, tmp_path):
    saves = {"dir": str(tmp_path / "saves"), "every_steps": 2}
    engine = attach(Language(), named(cluster, checkpoint=saves))
    for step in range(3):
        train(engine, [tokens(step)])
    engine.save_checkpoint(tmp_path / "scratch")
    shutil.rmtree(tmp_path / "scratch")
    cluster.kill("a")
    cluster.start("a")
    with pytest.raises(zerod.RolledBack, match="from step 3 to step 2"):
        engine.full_state_dict()
    engine.close()


def test_a_daemon_that_is_started_in_the_wrong_cluster_keeps_its_shards(attach, cluster):
    cluster.start("b")
    attach(Language(), named(cluster)).close()
    cluster.stop("b")
    refusal = run(BIN / "zerod", "--listen", "127.0.0.1:0", "--state-dir", cluster.directory / "b")
    assert refusal.returncode == 1 and "another cluster" in refusal.stderr
    cluster.start("b")
    assert_same(attach(Language(seed=1), named(cluster)).full_state_dict(), Language().state_dict())


def test_a_new_launch_restores_a_lost_job_or_learns_why_not(attach, cluster, tmp_path):
    engine = attach(Language(), named(cluster))
    train(engine, [tokens(0)])
    engine.save_checkpoint(tmp_path / "saves")
    saved = engine.full_state_dict()
    engine.close()
    for is_gone in (False, True):
        cluster.kill("a")
        assert cluster.start("a").job()["phase"] == "lost"
        assert (
            "lost; its next trainer takes it back to /"
            in cluster.coordinator.zeroctl("status").stdout
        )
        if is_gone:
            shutil.rmtree(tmp_path / "saves")
            continue
        engine = attach(Language(seed=1), named(cluster))
        assert engine.resumed and engine.global_steps == 1
        assert_same(engine.module.state_dict(), saved)
        engine.close()
    with pytest.raises(zerod.ZerodError, match=r"cannot go back to .*zeroctl delete"):
        attach(Language(), named(cluster))
    assert cluster.coordinator.zeroctl("delete", "j").returncode == 0
    assert not attach(Language(), named(cluster)).resumed


@pytest.mark.parametrize("name", ["a", "b"])
def test_without_a_checkpoint_the_job_fails_clearly(attach, cluster, name):
    victim = {"a": cluster.coordinator, "b": cluster.start("b")}[name]
    engine = attach(Language(), named(cluster))
    cluster.kill(name)
    cluster.start(name)
    with pytest.raises(zerod.Unavailable, match=victim.address):
        train(engine, [tokens(0)])


def test_the_wait_for_a_daemon_that_never_returns_ends_and_names_it(attach, cluster):
    address = cluster.start("b").address
    engine = attach(Language(), named(cluster, step_timeout_s=2))
    cluster.stop("b")
    with pytest.raises(zerod.StepTimeout, match=f"daemon {address} to start again"):
        train(engine, [tokens(0)])


def test_a_trainer_cannot_return_to_a_job_that_another_launch_has_taken(attach, cluster):
    old = attach(Language(), named(cluster))
    cluster.stop("a")
    cluster.start("a")
    attach(Language(), named(cluster))
    with pytest.raises(zerod.ZerodError, match="another launch has taken over"):
        train(old, [tokens(0)])


def test_a_state_directory_is_one_daemons_and_survives_a_start_that_fails(attach, cluster):
    command = [BIN / "zerod", "--listen", "127.0.0.1:0", "--state-dir", cluster.directory / "a"]
    assert "another daemon is using" in run(*command).stderr
    first = attach(nn.Linear(1024, 1024), named(cluster))
    first.close()
    cluster.stop("a")
    refusal = run(*command, "--memory", "8MiB")
    assert refusal.returncode == 1 and "--memory" in refusal.stderr
    cluster.start("a")
    assert attach(nn.Linear(1024, 1024), named(cluster)).weight.equal(first.weight)


def test_a_state_directory_of_format_1_opens(attach, cluster):
    """Two steps of Adam on `Dot(w=arange(5))`, in bf16, with gradients of 1 and then 2."""
    cluster.kill("a")
    shutil.rmtree(cluster.directory / "a")
    shutil.copytree(FIXTURES / "state_v1", cluster.directory / "a")
    cluster.start("a")
    engine = attach(Dot(w=torch.zeros(5)), named(cluster) | {"bf16": {"enabled": True}})
    oracle = Oracle(Dot(w=torch.arange(5.0)))
    batches = [{"w": torch.full((5,), value)} for value in (1.0, 2.0, -0.125)]
    for batch in batches:
        oracle.step([batch])
    assert train(engine, batches[2:]).step == 3
    assert oracle.error(engine.full_state_dict()) < 1e-4


def test_a_trainer_waits_for_a_daemon_whose_address_is_slow_to_lead_anywhere(launch, cluster):
    """As with a pod's name. It is given more time than a dozen tries a second apart would take."""
    cluster.start("b")
    (trainer,) = launch(1)
    trainer.call(remote.start, address=cluster.coordinator.address, transport="grpc")
    trainer.call(remote.step, 0)
    cluster.stop("b")
    real, name = cluster.directory / "real", cluster.directory / "name"
    flags = "--state-dir", cluster.directory / "b", "--join", cluster.coordinator.address
    cluster.daemons["b"] = Daemon(*flags, "--advertise", f"unix:{name}", listen=f"unix:{real}")
    trainer.submit(remote.step, 1)
    time.sleep(13)
    name.symlink_to(real)
    assert trainer.result().step == 2
