"""Checkpoint storage that hangs, as NFS does, stops nothing but the saves themselves."""

import itertools
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import disk_faults
import zerod
from checkpoint_files import names_in, read_slot
from models import adapt
from oracle import Dot, Language, Oracle, make_config, tokens, train
from processes import TIMEOUT_S, eventually, free_ports

from test_checkpoint_faults import count, counter, loaded_step, saving_daemon

ANYTHING = disk_faults.READS | disk_faults.WRITES | disk_faults.OTHERS | disk_faults.REMOVALS


def hang_a_save(engine, disk, kinds=disk_faults.WRITES):
    disk.arm(disk_faults.HOLD, kinds)
    pending = engine.save_checkpoint(disk.path, "hung", wait=False)
    eventually(disk.struck)
    return pending


def is_in_storage(daemon, disk):
    for link in Path(f"/proc/{daemon.process.pid}/fd").iterdir():
        with suppress(OSError):
            if link.readlink().is_relative_to(disk.path):
                return True
    return False


@pytest.mark.parametrize("event", ["join", "failover", "drain", "amendment"])
def test_a_job_changes_and_trains_on_and_later_saves_work(attach, start_daemon, disk, event):
    first = saving_daemon(start_daemon, disk)
    others = [saving_daemon(start_daemon, disk, "--join", first.address) for _ in range(2)]
    periodic = {"checkpoint": {"dir": disk.path, "every_steps": 1000}}
    settings = {"address": first.address, "replicas": 2, "step_timeout_s": 10, **periodic}
    model = Language()
    engine = attach(model, make_config(zerod=settings))
    oracle = Oracle(Language())
    steps = itertools.count()

    def step():
        batches = [tokens(next(steps))]
        oracle.step(batches)
        while train(engine, batches).outcome == "void":
            pass

    def step_until_on(daemons):
        for _ in range(200):
            step()
            if len((job := first.job())["shards"]) == daemons and job["copies"] == 2:
                return
        pytest.fail("the job has not moved")

    step()
    pending = hang_a_save(engine, disk)
    if event == "join":
        others.append(saving_daemon(start_daemon, disk, "--join", first.address))
        step_until_on(4)
    elif event == "failover":
        others.pop().process.kill()
        step_until_on(2)
    elif event == "drain":
        with first.start_zeroctl("drain", others[0].address) as drain:
            step_until_on(2)
            drain.communicate(timeout=TIMEOUT_S)
        assert drain.returncode == 0
    else:
        adapt(model, engine.optimizer)
        adapt(oracle.master, oracle.optimizer)
        oracle.start = {name: 0 * value for name, value in oracle.master.state_dict().items()}
    step()
    with pytest.raises(zerod.CheckpointError, match=r"given up|other copies"):
        pending.wait()
    disk.mend()
    engine.save_checkpoint(disk.path, "later")
    eventually(lambda: not any(is_in_storage(each, disk) for each in [first, *others]))
    assert (disk.path / "latest").read_text() == "later"
    assert not (disk.path / "hung" / "manifest.json").exists()
    saved = read_slot(disk.path / "later", "master")
    assert oracle.error({name: saved[name] for name in oracle.start}) < 1e-3


def test_a_rollback_gets_the_memory_of_the_lost_job(attach, start_daemon, disk, tmp_path):
    first = saving_daemon(start_daemon, disk)
    second = saving_daemon(start_daemon, disk, "--join", first.address)
    engine = counter(attach, first, job="j")
    count(engine)
    engine.save_checkpoint(tmp_path / "sound")
    count(engine)
    pending = hang_a_save(engine, disk)
    second.process.kill()
    with pytest.raises(zerod.CheckpointError):
        pending.wait()
    with pytest.raises(zerod.RolledBack):
        count(engine)
    count(engine, 2)
    assert (engine.full_state_dict()["a"] == 3).all()
    engine.close()
    assert first.zeroctl("delete", "j").returncode == 0
    eventually(lambda: first.status()["daemons"][0]["memory_used_bytes"] == 0)
    assert is_in_storage(first, disk)


def test_sigterm_saves_the_state_and_exits(attach, start_daemon, disk, tmp_path):
    flags = "--checkpoint-root", disk.path, "--state-dir", tmp_path / "state"
    listen = f"127.0.0.1:{free_ports(1)[0]}"
    daemon = start_daemon(*flags, listen=listen, env=disk.environ())
    engine = counter(attach, daemon, job="j")
    count(engine, 2)
    pending = hang_a_save(engine, disk)
    assert daemon.stop() == 0
    with pytest.raises(zerod.CheckpointError):
        pending.wait()
    start_daemon(*flags, listen=listen)
    assert (engine.full_state_dict()["a"] == 2).all()


def test_a_daemon_joins_although_its_root_hangs(attach, start_daemon, disk):
    first = saving_daemon(start_daemon, disk)
    disk.arm(disk_faults.HOLD, ANYTHING)
    flags = "--checkpoint-root", f"{disk.path}/./new/", "--join", first.address
    start_daemon(*flags, env=disk.environ())
    assert disk.struck()
    periodic = {"dir": disk.path / "new", "every_steps": 1000}
    engine = counter(attach, first, checkpoint=periodic)
    count(engine, 2)
    assert len(first.job()["shards"]) == 2
    disk.mend()
    eventually((disk.path / "new").exists)
    engine.save_checkpoint(disk.path / "new")
    assert loaded_step(engine, disk.path / "new") == 2


def test_the_threads_that_hang_are_bounded(attach, start_daemon, disk, tmp_path):
    daemon = saving_daemon(start_daemon, disk, "--checkpoint-root", tmp_path / "sound")
    engines = [counter(attach, daemon, job=str(number)) for number in range(5)]
    for pending in [hang_a_save(engine, disk, disk_faults.OTHERS) for engine in engines[:4]]:
        assert not pending.done()
    for number, engine in enumerate(engines[:4]):
        assert daemon.zeroctl("delete", str(number), "--force").returncode == 0
        with pytest.raises(zerod.CheckpointError):
            engine.close()
    with pytest.raises(zerod.CheckpointError, match="4 earlier saves or loads still hang"):
        engines[4].save_checkpoint(disk.path)
    engines[4].save_checkpoint(tmp_path / "sound")
    disk.mend()
    engines[4].save_checkpoint(disk.path, "hung")
    assert loaded_step(engines[4], disk.path) == 0


def test_a_save_that_wakes_at_any_operation_spares_newer_ones(attach, start_daemon, disk):
    flags = "--checkpoint-root", disk.path, "--log-level", "off"
    daemon = start_daemon(*flags, env=disk.environ(own_host=True, locks=False))
    newer = counter(attach, start_daemon("--log-level", "off"))
    for after in itertools.count():
        folder = disk.path / str(after)
        periodic = {"dir": folder, "every_steps": 1, "keep": 1}
        engine = counter(attach, daemon, job="j", checkpoint=periodic)
        count(engine)
        eventually(lambda: daemon.job()["snapshots"] == 0)
        loaded_step(newer, folder)
        count(newer, 2)
        disk.arm(disk_faults.HOLD_ONE, ANYTHING, after)
        count(engine)
        eventually(lambda: disk.struck() or daemon.job()["snapshots"] == 0)
        assert daemon.zeroctl("delete", "j", "--force").returncode == 0
        with suppress(zerod.CheckpointError):
            engine.close()
        eventually(lambda: daemon.status()["daemons"][0]["memory_used_bytes"] == 0)
        tags = "global_step2", "global_step3"  # The first is that of the save that hangs.
        for tag in tags:
            newer.save_checkpoint(folder, tag)
        disk.mend()
        eventually(lambda: not is_in_storage(daemon, disk))
        assert (folder / "latest").read_text() == tags[-1]
        assert [loaded_step(newer, folder, tag) for tag in tags] == [3, 3]
        if not disk.struck():
            break
    assert after > 25 and "global_step1" not in names_in(folder)


def outlive_own_save(disk, address):
    """Returns the error of a save that this process writes, and then the next one's path."""
    model = Dot(a=torch.zeros(4))
    config = make_config(zerod={"address": address, "step_timeout_s": 4})
    engine, *_ = zerod.initialize(model=model, config=config)
    pending = hang_a_save(engine, disk)
    model.b = torch.nn.Parameter(torch.zeros(4))
    engine.optimizer.add_param_group({"params": [model.b]})
    assert train(engine, [{"a": torch.ones(4), "b": torch.ones(4)}]).outcome == "applied"
    with pytest.raises(zerod.CheckpointError) as failure:
        pending.wait()
    disk.mend()
    return str(failure.value), engine.save_checkpoint(disk.path, "later", wait=False).wait()


def test_a_trainer_outlives_its_own_hung_save(clusters, disk):
    error, path = disk.call(outlive_own_save, clusters[1])
    assert "does not answer" in error and path == str(disk.path / "later")
    assert names_in(disk.path) == ["later", "latest"]
