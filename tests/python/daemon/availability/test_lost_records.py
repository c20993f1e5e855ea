"""Jobs outlast the coordinator's records: damaged ones, and an etcd that is restored, empty, full
or gone."""

import errno
import json
import shutil
import signal
import subprocess

import pytest
import torch

import zerod
from disk_faults import ERRORS, HOLD
from oracle import DECAY, Dot, make_config, train
from plain_rules import Lamb
from processes import BIN, TIMEOUT_S, Daemon, eventually, free_ports

SGD = "SGD", {"lr": 0.1, "momentum": 0.9}


class Run:
    """A job beside plain PyTorch. It has a scheduler, momentum, and tensors that miss steps, so a
    record that belongs to another step shows in the weights."""

    def __init__(self, attach, address, job="j", tensors=3, size=300_000, **settings):
        self._attach, self._sizes = attach, [size] + [2] * (tensors - 1)
        self._optimizer = settings.pop("optimizer", SGD)
        self.engine = self.start(address=address, job=job, **settings)
        self._plain = self._model()
        kind = torch.optim.SGD if self._optimizer is SGD else Lamb
        self._rule = kind(self._plain.parameters(), **self._optimizer[1])
        self._scheduler = torch.optim.lr_scheduler.ExponentialLR(self._rule, **DECAY["params"])
        self.steps = 0

    def _model(self):
        return Dot(**{f"t{index}": torch.ones(size) for index, size in enumerate(self._sizes)})

    def _batch(self):
        dice = torch.Generator().manual_seed(self.steps)
        used = torch.rand(len(self._sizes), generator=dice) < 0.7
        return {
            f"t{index}": torch.randn(size, generator=dice)
            for index, size in enumerate(self._sizes)
            if used[index] or index == 0
        }

    def start(self, device="cpu", **settings):
        config = make_config(optimizer=self._optimizer, clip=0, scheduler=DECAY, zerod=settings)
        config["zero_optimization"]["offload_optimizer"] = {"device": device}
        return self._attach(self._model(), config)

    def train_to(self, step):
        while self.steps < step:
            if train(self.engine, [self._batch()]).outcome != "void":
                self.step_plainly()
        self.check()

    def step_plainly(self):
        self._rule.zero_grad()
        self._plain(self._batch()).backward()
        self._rule.step()
        self._scheduler.step()
        self.steps += 1

    def check(self):
        assert self.engine.global_steps == self.steps
        torch.testing.assert_close(self.engine.full_state_dict(), self._plain.state_dict())

    def resume_elsewhere(self, checkpoint):
        self.engine = self.start()
        self.engine.load_checkpoint(checkpoint)
        self.check()
        self.train_to(self.steps + 2)


def back_up(etcd):
    etcd.kill()
    backup = shutil.copytree(etcd.data, etcd.data.with_name("backup"))
    etcd.start()
    return backup


def lose_etcd(electing):
    electing.etcd.kill()
    shutil.rmtree(electing.etcd.data)
    eventually(lambda: electing.status() is None)


@pytest.mark.parametrize("backup", ["none", "before the job", "of step 3"])
def test_a_job_goes_on_where_it_was_after_etcd_has_lost_its_writes(attach, electing, backup):
    if backup == "before the job":
        earlier = Run(attach, electing.address, job="deleted")
        earlier.engine.close()
        assert electing.zeroctl("delete", "deleted").returncode == 0
        data = back_up(electing.etcd)
    run = Run(attach, electing.address)
    run.train_to(3)
    if backup == "of step 3":
        data = back_up(electing.etcd)
    run.train_to(7)
    lose_etcd(electing)
    if backup != "none":
        data.rename(electing.etcd.data)
    electing.etcd.start()
    run.train_to(9)
    electing.stop(electing.coordinator())
    electing.start(*set("abc") - set(electing.daemons))
    run.train_to(10)
    assert [job["name"] for job in electing.status()["jobs"]] == ["j"]
    run.engine.close()


def test_a_job_that_was_deleted_while_a_daemon_was_away_stays_deleted(attach, electing):
    run = Run(attach, electing.address, size=600_000)
    run.train_to(2)
    run.engine.close()
    electing.stop("c")
    assert list((electing.directory / "c").glob("*.shard"))
    assert electing.zeroctl("delete", "j").returncode == 0
    electing.stop("a")
    electing.start(*"ca")
    eventually(lambda: not list((electing.directory / "c").glob("*.shard")))
    assert electing.status()["jobs"] == []


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_job_is_saved_while_etcd_is_gone(attach, electing, tmp_path, replicas):
    run = Run(attach, electing.address, size=600_000, replicas=replicas)
    run.train_to(4)
    lose_etcd(electing)
    result = electing.zeroctl("checkpoint", "j", tmp_path / "saves")
    assert (result.returncode, result.stdout) == (0, f"saved {tmp_path}/saves/global_step4\n")
    assert "etcd at" in result.stderr
    electing.etcd.start()
    run.engine.close()
    run.resume_elsewhere(tmp_path / "saves")


def test_a_save_without_etcd_names_the_daemon_that_it_lacks(attach, electing, tmp_path):
    run = Run(attach, electing.address, size=600_000, step_timeout_s=2)
    run.train_to(1)
    lose_etcd(electing)
    electing.kill("c")
    result = electing.zeroctl("checkpoint", "j", tmp_path / "saves")
    assert result.returncode == 1
    assert f"daemon {electing.relays['c'].address}" in result.stderr
    assert not (tmp_path / "saves").exists()


@pytest.mark.parametrize("absence", ["killed", "left behind"])
def test_a_save_without_etcd_takes_a_daemons_chunks_from_their_other_copies(
    attach, electing, tmp_path, absence
):
    run = Run(attach, electing.address, size=900_000, replicas=2)
    run.train_to(2)
    if absence == "left behind":
        electing.freeze("a")
    run.train_to(4)
    run.engine.close()
    lose_etcd(electing)
    electing.kill("a") if absence == "killed" else electing.signal("a", signal.SIGCONT)
    first = electing.daemons.get("a", electing.daemons["c"])
    result = first.zeroctl("checkpoint", "j", tmp_path / "saves")
    assert result.stdout == f"saved {tmp_path}/saves/global_step4\n", result.stderr
    run.resume_elsewhere(tmp_path / "saves")


def test_a_save_without_etcd_outlasts_the_coordinators_stepping_down(
    attach, start_etcd, start_daemon, disk
):
    etcd = start_etcd("--quota-backend-bytes=100000").await_ready()
    daemon = start_daemon("--etcd", etcd.url, "--lease", "2s")
    run = Run(attach, daemon.address, size=2, step_timeout_s=2)
    with pytest.raises(zerod.StepTimeout):
        run.train_to(2000)
    disk.arm(HOLD)
    command = BIN / "zeroctl", "--address", daemon.address, "checkpoint", "j", disk.path / "saves"
    with subprocess.Popen(command, env=disk.environ(io_uring=False)) as save:
        eventually(disk.struck)
        etcd.kill()
        eventually(lambda: json.loads(daemon.zeroctl("status", "--json").stdout)["is_partial"])
        disk.mend()
        assert save.wait(TIMEOUT_S) == 0
    run.resume_elsewhere(disk.path / "saves")


def test_a_job_is_saved_while_etcd_is_full(attach, start_etcd, start_daemon, tmp_path):
    etcd = start_etcd("--quota-backend-bytes=100000").await_ready()
    daemon = start_daemon("--etcd", etcd.url)
    run = Run(attach, daemon.address, size=2, step_timeout_s=2)
    with pytest.raises(zerod.StepTimeout, match="etcdctl alarm disarm"):
        run.train_to(2000)
    assert daemon.zeroctl("checkpoint", "j", tmp_path / "saves").returncode == 0
    run.resume_elsewhere(tmp_path / "saves")


def test_daemons_can_be_started_again_without_their_etcd(attach, electing, start_daemon):
    run = Run(attach, electing.address, size=600_000)
    run.train_to(3)
    run.engine.close()
    lose_etcd(electing)
    for name in "abc":
        electing.stop(name)
    first = start_daemon("--state-dir", electing.directory / "b")
    for name in "ac":
        start_daemon("--state-dir", electing.directory / name, "--join", first.address)
    run.engine = run.start(address=first.address, job="j")
    run.train_to(5)
    run.engine.close()


def test_a_job_without_its_etcd_waits_for_its_daemon_through_the_coordinators_restart(
    attach, start_etcd, start_daemon, tmp_path
):
    etcd = start_etcd().await_ready()
    daemons = [start_daemon("--etcd", etcd.url, "--state-dir", tmp_path / "a")]
    Run(attach, daemons[0].address, job="on a", size=2).engine.close()
    only_b = "--state-dir", tmp_path / "b", "--nvme-dir", tmp_path / "nvme"
    daemons.append(start_daemon("--etcd", etcd.url, *only_b))
    run = Run(attach, daemons[0].address, size=2, device="nvme")
    run.train_to(2)
    run.engine.close()
    assert [daemon.stop() for daemon in daemons] == [0, 0]
    etcd.kill()
    assert start_daemon("--state-dir", tmp_path / "a").stop() == 0
    first = start_daemon("--state-dir", tmp_path / "a")
    start_daemon(*only_b, "--join", first.address)
    run.engine = run.start(address=first.address, job="j", device="nvme")
    run.train_to(3)
    run.engine.close()


def test_a_steps_record_is_small_for_many_tensors_and_outlasts_the_coordinator(attach, electing):
    """LAMB's decision has a number for each tensor, and their update counts all differ."""
    lamb = "Lamb", {"lr": 0.01}
    run = Run(attach, electing.address, tensors=3000, replicas=2, optimizer=lamb)
    run.train_to(2)
    etcd = electing.etcd
    before = max(etcd.keys().values())
    run.train_to(5)
    changed = [key for key, revision in etcd.keys().items() if revision > before]
    assert "/zerod/jobs/j" in changed
    values = [json.loads(etcd.etcdctl("get", key, "--write-out", "json")) for key in changed]
    assert sum(len(value["kvs"][0]["value"]) * 3 // 4 for value in values) < 1024
    electing.kill(electing.coordinator())
    run.train_to(7)
    run.engine.close()


def damage(file, at=None):
    values = bytearray(file.read_bytes())
    values[at or len(values) // 2] ^= 1
    file.write_bytes(values)


@pytest.mark.parametrize("fault", ["values", "version", "unreadable"])
def test_a_damaged_record_is_mended_from_the_shards_copy(attach, start_daemon, disk, fault):
    daemon = start_daemon("--state-dir", disk.path, listen=f"127.0.0.1:{free_ports(1)[0]}")
    run = Run(attach, daemon.address)
    run.train_to(3)
    assert daemon.stop() == 0
    (file,) = disk.path.glob("*.job")
    if fault == "unreadable":
        disk.make_unreadable(file)
    else:
        damage(file, at=len("zerod-state\n") + 1 if fault == "version" else None)
    daemon = start_daemon("--state-dir", disk.path, listen=daemon.address, env=disk.environ())
    run.train_to(5)
    assert daemon.status()["record_faults"] == []
    run.engine.close()


def test_a_job_goes_on_although_the_record_of_its_suspension_was_not_written(
    attach, cluster, tmp_path
):
    run = Run(attach, cluster.coordinator.address)
    run.train_to(3)
    (file,) = (tmp_path / "a").glob("*.job")
    earlier = file.read_bytes()
    cluster.stop("a")
    file.write_bytes(earlier)
    cluster.start("a")
    run.train_to(5)
    run.engine.close()


def test_a_damaged_record_without_a_copy_stops_only_its_own_job(attach, cluster, tmp_path):
    lost = Run(attach, cluster.coordinator.address, job="lost")
    lost.engine.close()
    cluster.stop("a")
    (file,) = (tmp_path / "a").glob("*.job")
    (shard,) = (tmp_path / "a").glob("*.shard")
    cluster.start("a")
    other = Run(attach, cluster.coordinator.address, job="other")
    other.train_to(2)
    cluster.stop("a")
    damage(file)
    shard.unlink()

    daemon = cluster.start("a")
    other.train_to(4)
    assert f"Record fault: {file} is damaged" in daemon.zeroctl("status").stdout
    with pytest.raises(zerod.ZerodError, match=r"job 'lost' cannot go on.* is damaged"):
        lost.start(address=cluster.coordinator.address, job="lost")
    assert daemon.zeroctl("delete", "lost").returncode == 0
    assert daemon.status()["record_faults"] == [] and not file.exists()
    other.engine.close()


def test_a_record_that_cannot_be_written_is_shown_and_written_later(attach, disk, tmp_path):
    flags = "--state-dir", disk.path, "--checkpoint-root", tmp_path / "saves"
    listen = f"127.0.0.1:{free_ports(1)[0]}"
    daemon = Daemon(*flags, listen=listen, env=disk.environ(io_uring=False))
    try:
        run = Run(attach, daemon.address)
        run.train_to(2)
        disk.arm(ERRORS, error=errno.ENOSPC)
        run.engine.save_checkpoint(tmp_path / "saves")
        (fault,) = eventually(lambda: daemon.status()["record_faults"])
        assert "the record of job 'j' is out of date" in fault and "space" in fault
        disk.mend()
        eventually(lambda: not daemon.status()["record_faults"])
        daemon.process.kill()
        daemon.stop()
        daemon = Daemon(*flags, listen=listen)
        with pytest.raises(zerod.RolledBack, match="to step 2"):
            run.train_to(3)
        run.train_to(4)
        run.engine.close()
    finally:
        daemon.stop()
