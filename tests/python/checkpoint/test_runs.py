"""Runs that share a directory of checkpoints, and what each may load, replace and remove."""

import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import disk_faults
import zerod
from checkpoint_files import flip_a_bit, manifest_of, names_in, read_slot, rewrite_manifest
from deployed import HELPERS
from elastic import Cluster
from oracle import Dot, make_config, train
from processes import BIN, eventually, run

SIZE = 600_000  # Enough chunks for two daemons.


def counter(directory=None, keep=None, **settings):
    """Each step adds its gradient to every weight, and is saved."""
    if directory is not None:
        settings["checkpoint"] = {"dir": str(directory), "every_steps": 1, "keep": keep}
    optimizer = ("SGD", {"lr": 1, "maximize": True})
    config = make_config(optimizer=optimizer, clip=0, zerod=settings)
    return zerod.initialize(model=Dot(a=torch.zeros(SIZE)), config=config)[0]


def count(engine, steps=1, by=1):
    for _ in range(steps):
        train(engine, [{"a": torch.full((SIZE,), float(by))}])


def values_in(directory):
    """Of each checkpoint, in the order of their saving."""
    folders = sorted(directory.glob("*/"), key=lambda folder: manifest_of(folder)["created_us"])
    return [read_slot(folder, "master")["a"][0].item() for folder in folders]


def test_a_rerun_neither_replaces_nor_prunes_an_earlier_runs(tmp_path):
    for by, steps, keep in [(1, 3, None), (10, 4, 2)]:
        engine = counter(tmp_path, keep)
        count(engine, steps, by)
        engine.close()
    assert values_in(tmp_path) == [1, 2, 3, 30, 40]
    short = manifest_of(tmp_path / "global_step4")["run"][-8:]
    assert f"global_step3-{short}" in names_in(tmp_path)


def test_a_launch_that_forgot_to_load_does_not_lead_the_next_one_astray(tmp_path):
    for by, steps in [(1, 3), (10, 1)]:
        engine = counter(tmp_path)
        count(engine, steps, by)
        engine.close()
    engine, early = counter(tmp_path), (tmp_path / "latest").read_text()
    with pytest.raises(zerod.CheckpointError, match=f"names {early}, .* as far as global_step3"):
        engine.load_checkpoint(tmp_path)
    for command in (["verify", tmp_path], ["export", tmp_path, tmp_path / "out"]):
        result = run(BIN / "zeroctl", *command)
        assert result.returncode == 1 and "as far as global_step3" in result.stderr
    assert not (tmp_path / "out").exists()
    assert run(BIN / "zeroctl", "export", tmp_path / early, tmp_path / "out").returncode == 0
    (tmp_path / "latest").write_text("global_step3")
    engine.load_checkpoint(tmp_path)
    assert (engine.a == 3).all()
    engine.load_checkpoint(tmp_path, early)
    count(engine, by=10)
    engine.load_checkpoint(tmp_path)  # The choice has been made.
    assert (engine.a == 20).all()
    engine.close()


def test_a_resumed_run_prunes_its_own_history_and_not_the_branch_that_it_left(tmp_path):
    engine = counter(tmp_path)
    count(engine, 4)
    engine.close()
    for tag, steps in [("global_step2", 1), (None, 2)]:
        engine = counter(tmp_path, keep=2)
        engine.load_checkpoint(tmp_path, tag)
        count(engine, steps, by=10)
        engine.close()
    assert values_in(tmp_path) == [3, 4, 22, 32]


def test_checkpoints_that_name_no_run_are_the_history_of_the_run_that_loads_one(tmp_path):
    engine = counter(tmp_path)
    count(engine, 2)
    engine.close()
    for folder in tmp_path.glob("*/"):
        rewrite_manifest(folder, lambda manifest: (manifest.pop("run"), manifest.pop("ancestors")))
    engine = counter(tmp_path, keep=1)
    engine.load_checkpoint(tmp_path)
    count(engine)
    engine.close()
    assert values_in(tmp_path) == [3]


def test_checkpoints_that_name_no_run_are_told_apart_by_their_jobs(tmp_path):
    for folder, by in [("shared", 1), ("elsewhere", 10)]:
        engine = counter(tmp_path / folder)
        count(engine, 2, by)
        engine.close()
    for folder in tmp_path.glob("*/*/"):
        rewrite_manifest(folder, lambda manifest: (manifest.pop("run"), manifest.pop("ancestors")))
    engine = counter(tmp_path / "shared", keep=1)
    engine.load_checkpoint(tmp_path / "elsewhere")
    count(engine, by=10)
    engine.close()
    assert values_in(tmp_path / "shared") == [1, 2, 30]


def test_a_branch_leaves_a_named_job_its_checkpoint_and_the_user_a_copy(start_daemon, tmp_path):
    address = start_daemon("--checkpoint-root", tmp_path).address
    parent = counter(tmp_path, keep=1, address=address, job="parent")
    count(parent, 2)
    parent.close()
    branch = counter(tmp_path, keep=1, address=address, job="branch")
    branch.load_checkpoint(tmp_path)
    count(branch)
    eventually(lambda: (tmp_path / "latest").read_text() == "global_step3")
    copy = shutil.copytree(tmp_path / "global_step3", tmp_path / "global_step3_weights")
    (copy / "manifest.json").unlink()
    files = names_in(copy)
    count(branch, 2)
    branch.close()
    assert names_in(tmp_path) == ["global_step2", "global_step3_weights", "global_step5", "latest"]
    assert names_in(copy) == files


def test_a_job_counts_as_resumed_once_it_has_stepped_or_loaded(start_daemon, tmp_path):
    address, resumed = start_daemon().address, []
    for job, act in [
        ("a", lambda engine: engine.save_checkpoint(tmp_path)),
        ("a", count),
        ("a", id),
        ("b", lambda engine: engine.load_checkpoint(tmp_path / "nothing")),
        ("b", lambda engine: engine.load_checkpoint(tmp_path)),
        ("b", id),
    ]:
        engine = counter(address=address, job=job)
        resumed.append(engine.resumed)
        act(engine)
        engine.close()
    assert resumed == [False, False, True, False, False, True]


def save_another_runs(directory):
    other = counter()
    count(other, 3, by=-7)
    other.save_checkpoint(directory)
    other.close()


def flip_a_bit_of_the_last(directory):
    flip_a_bit(next((directory / "global_step3").glob("master-*")), -5)


@pytest.mark.parametrize(
    "spoil",
    [
        save_another_runs,
        flip_a_bit_of_the_last,
        lambda directory: shutil.rmtree(directory / "global_step3"),
    ],
    ids=["replaced", "damaged", "gone"],
)
def test_a_rollback_falls_back_within_its_own_run(start_daemon, tmp_path, spoil):
    first = start_daemon("--checkpoint-root", tmp_path)
    second = start_daemon("--checkpoint-root", tmp_path, "--join", first.address)
    eventually(lambda: len(first.status()["daemons"]) == 2)
    engine = counter(tmp_path, address=first.address, job="j")
    count(engine, 3)
    eventually(lambda: first.job()["last_checkpoint"].endswith("global_step3"))
    spoil(tmp_path)
    second.process.kill()
    second.process.wait()
    with pytest.raises(zerod.RolledBack, match="from step 3 to step 2"):
        count(engine)
    assert engine.global_steps == 2 and (engine.a == 2).all()
    count(engine)
    engine.close()
    assert values_in(tmp_path) == [1, 2, *[-21] * (spoil is save_another_runs), 3]


def test_a_job_can_go_back_right_after_its_tensors_have_changed(start_daemon, tmp_path):
    first = start_daemon("--checkpoint-root", tmp_path)
    second = start_daemon("--checkpoint-root", tmp_path, "--join", first.address)
    eventually(lambda: len(first.status()["daemons"]) == 2)
    engine = counter(address=first.address, job="j", checkpoint={"dir": tmp_path, "every_steps": 3})
    count(engine, 3)
    engine.module.register_buffer("added", torch.ones(2))
    count(engine, 2)
    eventually(lambda: first.job()["last_checkpoint"].endswith("global_step4"))
    second.process.kill()
    second.process.wait()
    with pytest.raises(zerod.RolledBack, match="from step 5 to step 4"):
        count(engine)
    engine.close()
    assert values_in(tmp_path) == [3, 4]


def count_once_and_close(_, directory, address, by):
    engine = counter(directory, address=address)
    count(engine, by=by)
    engine.close()


def test_jobs_on_two_hosts_publish_one_at_a_time(start_daemon, launch, disk):
    """The first is held up once it has found its tag free, and so the second must not."""
    flags = "--checkpoint-root", disk.path
    daemons = [start_daemon(*flags, env=disk.environ(own_host=True)) for _ in range(2)]
    first, second = launch(2, alone=True)
    first.call(count_once_and_close, disk.path / "rehearsal", daemons[0].address, 1)
    writes = [path.name for verb, path in disk.trace() if verb == "write"]
    states = next(index for index, name in enumerate(writes) if name.startswith("states"))
    disk.arm(disk_faults.HOLD_ONE, disk_faults.WRITES, states)
    first.submit(count_once_and_close, disk.path / "run", daemons[0].address, 1)
    eventually(disk.struck)
    second.submit(count_once_and_close, disk.path / "run", daemons[1].address, 10)
    eventually(lambda: len(list(disk.path.glob("run/*/master-*"))) == 2)
    time.sleep(1)  # For the second to get ahead, if it can.
    disk.mend()
    first.result()
    second.result()
    assert values_in(disk.path / "run") == [1, 10]


def save_with_zeroctl(daemon, disk, job, *flags, **environ):
    command = ["--address", daemon.address, "checkpoint", job, disk.path, *flags]
    return run(BIN / "zeroctl", *command, env=disk.environ(**environ)).returncode


def interrupt_a_save(daemon, disk, job, *flags, **environ):
    disk.arm(disk_faults.KILL, disk_faults.WRITES, after=2)
    assert save_with_zeroctl(daemon, disk, job, *flags, **environ) < 0


@pytest.fixture
def two_jobs(start_daemon):
    """The daemon of the jobs "own" and "other", which are at steps 1 and 2."""
    daemon = start_daemon("--log-level", "off")
    for steps, job in enumerate(["own", "other"], 1):
        engine = counter(address=daemon.address, job=job)
        count(engine, steps)
        engine.close()
    return daemon


@pytest.mark.parametrize("locks", [True, False], ids=["locks", "no locks"])
def test_the_next_save_removes_what_interrupted_ones_left(two_jobs, disk, locks):
    for job in ("own", "other"):
        interrupt_a_save(two_jobs, disk, job, locks=locks)
        interrupt_a_save(two_jobs, disk, job, "--tag", job, locks=locks)
    assert names_in(disk.path) == ["global_step1", "global_step2", "other", "own"]
    assert save_with_zeroctl(two_jobs, disk, "own", "--tag", "next") == 0
    # Without locks, the other job's might still be under way.
    spared = [] if locks else ["global_step2", "other"]
    assert names_in(disk.path) == sorted(["latest", "next", *spared])


@pytest.mark.parametrize("cause", ["no locks", "another host"])
def test_a_save_whose_lock_tells_nothing_is_removed_after_ten_idle_minutes(two_jobs, disk, cause):
    interrupt_a_save(two_jobs, disk, "other", locks=cause != "no locks")
    folder = disk.path / "global_step2"
    if cause == "another host":
        (mark,) = folder.glob("writer-*")
        mark.rename(mark.with_name(f"writer-{'0' * 16}.{mark.name.partition('.')[2]}"))
    for minutes, is_writing, stays in [(9, False, True), (11, True, True), (11, False, False)]:
        disk.age(folder, minutes)
        if is_writing:
            next(folder.glob("master-*")).touch()
        assert save_with_zeroctl(two_jobs, disk, "own", "--force") == 0
        assert folder.exists() == stays


def test_files_without_a_writers_mark_go_only_if_they_can_be_no_copy(two_jobs, disk):
    """A copy's manifest may have yet to arrive. An interrupted pruning leaves such files too."""
    for tag in ("global_step2", "mine"):
        assert save_with_zeroctl(two_jobs, disk, "other", "--tag", tag) == 0
    heir = counter(address=two_jobs.address, job="heir")
    heir.load_checkpoint(disk.path, "mine")
    heir.close()
    for tag in ("global_step2", "mine"):
        (disk.path / tag / "manifest.json").unlink()
    for job, minutes, stays in [("own", 11, True), ("heir", 9, True), ("heir", 11, False)]:
        for folder in disk.path.glob("*/"):
            disk.age(folder, minutes)
        assert save_with_zeroctl(two_jobs, disk, job, "--tag", "next", "--force") == 0
        assert (disk.path / "global_step2").exists() == stays
        assert len(names_in(disk.path / "mine")) == 2


def test_a_checkpoint_whose_publisher_was_killed_loses_only_its_mark(two_jobs, disk):
    disk.arm(disk_faults.KILL, disk_faults.REMOVALS)
    assert save_with_zeroctl(two_jobs, disk, "other") < 0
    folder = disk.path / "global_step2"
    (mark,) = folder.glob("writer-*")
    assert save_with_zeroctl(two_jobs, disk, "own") == 0
    assert not mark.exists() and run(BIN / "zeroctl", "verify", folder).returncode == 0


@pytest.mark.parametrize("roots", [0, 1], ids=["zeroctl writes", "the daemon writes"])
def test_another_runs_save_that_is_under_way_is_spared(two_jobs, start_daemon, disk, roots):
    daemon = start_daemon(*["--checkpoint-root", disk.path] * roots, env=disk.environ())
    counter(address=daemon.address, job="slow").close()
    disk.arm(disk_faults.HOLD_ONE, disk_faults.WRITES)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(save_with_zeroctl, daemon, disk, "slow")
        eventually(disk.struck)
        for minutes in (0, 11):
            disk.age(disk.path / "global_step0", minutes)
            assert save_with_zeroctl(two_jobs, disk, "own", "--force") == 0
        disk.mend()
        assert slow.result() == 0
    assert run(BIN / "zeroctl", "verify", disk.path / "global_step0").returncode == 0
    assert not list(disk.path.rglob("*.tmp"))


@pytest.mark.parametrize("victim", "ab", ids=["the coordinator", "another daemon"])
def test_the_next_job_removes_what_the_first_save_of_a_lost_one_left(request, disk, victim):
    cluster = Cluster(disk.path.with_name("cluster"))  # It may not write the disk, so zeroctl does.
    request.addfinalizer(cluster.close)
    for name in "ab":
        cluster.start(name)
    settings = {"address": cluster.coordinator.address, "job": "j"}
    lost = counter(**settings)
    count(lost)
    interrupt_a_save(cluster.coordinator, disk, "j")
    assert names_in(disk.path) == ["global_step1"]
    cluster.kill(victim)
    cluster.start(victim)
    eventually(lambda: not cluster.coordinator.status()["jobs"])
    lost.close()
    cluster.kill("a")  # The coordinator need not remember the job.
    cluster.start("a")
    engine = counter(**settings)
    engine.save_checkpoint(disk.path, "next")
    assert names_in(disk.path) == ["latest", "next"]
    engine.close()


def block(directory, step):
    (directory / f"global_step{step}").write_text("a file, where a folder should go")


@pytest.mark.parametrize("blocked, raises", [(1, False), (2, True)], ids=["earlier", "last"])
def test_closing_raises_if_the_last_periodic_save_failed(tmp_path, blocked, raises):
    block(tmp_path, blocked)
    engine = counter(tmp_path)
    count(engine, 2)
    with pytest.raises(zerod.CheckpointError, match="global_step2") if raises else nullcontext():
        engine.close()
    assert (tmp_path / "latest").read_text() == f"global_step{3 - blocked}"
    engine.close()


@pytest.mark.parametrize("is_held", [False, True], ids=["finished", "under way"])
def test_closing_raises_if_the_daemon_died_during_a_periodic_save(start_daemon, disk, is_held):
    earlier = counter()
    count(earlier)
    earlier.save_checkpoint(disk.path, save_latest=False)
    earlier.close()
    daemon = start_daemon("--checkpoint-root", disk.path, env=disk.environ())
    engine = counter(disk.path, address=daemon.address)
    disk.arm(disk_faults.HOLD if is_held else 0)
    count(engine)
    eventually(disk.struck if is_held else (disk.path / "latest").exists)
    daemon.process.kill()
    daemon.process.wait()
    with pytest.raises(zerod.CheckpointError, match="of step 1") if is_held else nullcontext():
        engine.close()


def test_closing_misses_no_periodic_save_of_a_step_that_was_loaded(start_daemon, tmp_path):
    earlier = counter()
    count(earlier)
    earlier.save_checkpoint(tmp_path / "elsewhere")
    earlier.close()
    daemon = start_daemon("--checkpoint-root", tmp_path)
    engine = counter(tmp_path / "periodic", address=daemon.address)
    assert engine.load_checkpoint(tmp_path / "elsewhere")[0]
    daemon.process.kill()
    daemon.process.wait()
    engine.close()


@pytest.mark.parametrize("is_seen", [False, True], ids=["unseen", "seen"])
def test_closing_raises_for_a_save_whose_failure_the_script_has_not_seen(tmp_path, is_seen):
    block(tmp_path, 0)
    engine = counter()
    pending = engine.save_checkpoint(tmp_path, wait=False)
    engine.save_checkpoint(tmp_path, "good")
    with pytest.raises(zerod.CheckpointError, match="global_step0"):
        pending.wait() if is_seen else engine.close()
    engine.close()


@pytest.mark.parametrize("tag, status", [("good", 0), ("global_step0", 1)])
def test_a_script_that_never_closes_exits_with_a_failure_too(tmp_path, tag, status):
    block(tmp_path, 0)
    script = (
        f"import sys; sys.path.append({str(HELPERS)!r}); import test_runs as t; e = t.counter(); "
    )
    script += "e.save_checkpoint(*sys.argv[1:], wait=False)"
    result = run(sys.executable, "-c", script, tmp_path, tag, cwd=Path(__file__).parent)
    assert result.returncode == status and ("cannot save" in result.stderr) == bool(status)
