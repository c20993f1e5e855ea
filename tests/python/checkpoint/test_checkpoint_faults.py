"""Saves that are slow, fail or are killed, at every operation on the disk."""

import errno
import fcntl
import itertools
import os
import signal
import subprocess

import pytest
import torch

import disk_faults
import remote
import zerod
from checkpoint_files import flip_a_bit, manifest_of, names_in, read_slot
from oracle import Dot, make_config, train
from processes import BIN, eventually, read_line, run, together

SIZE = 300_000  # Two chunks, and files of two writes.


def counter(attach, daemon, **settings):
    """After step n, every weight is n."""
    optimizer = ("SGD", {"lr": 1, "momentum": 1e-30, "maximize": True})
    config = make_config(optimizer=optimizer, clip=0, zerod={"address": daemon.address, **settings})
    return attach(Dot(a=torch.zeros(SIZE)), config)


def count(engine, steps=1):
    for _ in range(steps):
        assert train(engine, [{"a": torch.ones(SIZE)}]).outcome == "applied"


def loaded_step(engine, *where):
    engine.load_checkpoint(*where)
    assert (engine.a == engine.global_steps).all()
    return engine.global_steps


def saving_daemon(start_daemon, disk, *flags):
    return start_daemon(
        "--checkpoint-root", disk.path, "--log-level", "off", *flags, env=disk.environ()
    )


def test_data_then_the_manifest_then_latest_are_made_durable(attach, start_daemon, disk):
    counter(attach, saving_daemon(start_daemon, disk)).save_checkpoint(disk.path / "run", "t")
    trace, folder = disk.trace(), disk.path / "run"
    manifest = trace.index(("rename", folder / "t" / "manifest.json"))
    latest = trace.index(("rename", folder / "latest"))
    for index, (verb, path) in enumerate(trace):
        before = trace[index : manifest if index < manifest else latest if index < latest else None]
        if verb in ("write", "truncate"):
            assert ("sync", path) in before
        if verb in ("mkdir", "rename") or (verb == "write" and path.suffix != ".tmp"):
            end = latest if index == manifest else index + len(before)
            assert ("sync", path.parent) in trace[index:end]
    assert manifest < latest


@pytest.mark.parametrize("tag", ["new", "old"], ids=["new tag", "same tag"])
@pytest.mark.parametrize("fault", [disk_faults.ERROR, disk_faults.KILL], ids=["EIO", "killed"])
@pytest.mark.parametrize("writer", ["daemon", "client"])
def test_a_fault_at_each_operation_leaves_a_whole_checkpoint(
    attach, start_daemon, disk, writer, fault, tag
):
    checker = counter(attach, start_daemon("--log-level", "off"))
    count(checker)
    daemon, steps, verbs = None, [], set()
    for after in itertools.count():
        if daemon is None or daemon.process.poll() is not None:
            daemon = (
                saving_daemon(start_daemon, disk)
                if writer == "daemon"
                else start_daemon("--log-level", "off")
            )
            engine = counter(attach, daemon, job="j")
            count(engine, 2)
        folder = disk.path / str(after)
        if after:
            loaded_step(checker, disk.path / "0", "first")
        for name in ("first", "old"):
            checker.save_checkpoint(folder, name)

        disk.arm(fault, after=after)
        command = ["--address", daemon.address, "checkpoint", "j", folder, "--tag", tag, "--force"]
        result = run(BIN / "zeroctl", *command, env=disk.environ())
        disk.mend()
        steps.append(loaded_step(checker, folder))
        if not disk.struck():
            break
        verbs.add(disk.trace()[after][0])
        assert result.returncode != 0
        if fault == disk_faults.KILL and writer == "daemon":
            assert daemon.process.wait(60) == -signal.SIGKILL
            continue
        eventually(lambda: daemon.job()["snapshots"] == 0)  # noqa: B023
        if fault == disk_faults.ERROR:
            assert str(folder) in result.stderr and "Input/output error" in result.stderr
            assert_no_debris(folder)
    assert result.returncode == 0
    assert verbs >= {"mkdir", "allocate", "write", "truncate", "sync", "rename"}
    assert steps == sorted(steps) and (steps[0], steps[-1]) == (1, 2)
    count(engine)


def assert_no_debris(folder):
    """A replaced checkpoint's files stay if it is unknown whether the new manifest is durable."""
    assert not list(folder.rglob("*.tmp"))
    for checkpoint in folder.glob("*/"):
        if names_in(checkpoint):
            assert len(list(checkpoint.glob(f"*{manifest_of(checkpoint)['id']}*"))) == 3


def test_an_unfinished_save_is_no_checkpoint_and_is_swept_by_the_next(attach, start_daemon, disk):
    daemon = start_daemon()
    engine = counter(attach, daemon, job="j")
    disk.arm(disk_faults.KILL, disk_faults.WRITES, after=2)
    command = ["--address", daemon.address, "checkpoint", "j", disk.path, "--tag", "t"]
    assert run(BIN / "zeroctl", *command, env=disk.environ()).returncode == -signal.SIGKILL
    assert "its save did not finish" in run(BIN / "zeroctl", "verify", disk.path / "t").stderr
    assert engine.load_checkpoint(disk.path) == (None, None)
    (disk.path / "t" / "config.json").write_text("{}")
    engine.save_checkpoint(disk.path, "t")
    assert len(names_in(disk.path / "t")) == 5 and "config.json" in names_in(disk.path / "t")


@pytest.mark.parametrize(
    "kinds", [disk_faults.WRITES, disk_faults.OTHERS], ids=["write", "reserve"]
)
def test_a_full_disk_spares_the_old_checkpoint_and_training(attach, start_daemon, disk, kinds):
    engine = counter(attach, saving_daemon(start_daemon, disk))
    count(engine)
    engine.save_checkpoint(disk.path)
    count(engine)
    disk.arm(disk_faults.ERROR, kinds, after=2, error=errno.ENOSPC)
    with pytest.raises(zerod.CheckpointError, match=f"{disk.path}/global_step2/.*No space left"):
        engine.save_checkpoint(disk.path)
    assert names_in(disk.path) == ["global_step1", "latest"]
    count(engine)
    assert loaded_step(engine, disk.path) == 1


def test_short_writes_are_completed(attach, start_daemon, disk):
    engine = counter(attach, saving_daemon(start_daemon, disk))
    count(engine)
    disk.arm(disk_faults.SHORT, disk_faults.WRITES)
    engine.save_checkpoint(disk.path, "t")
    assert disk.struck() > 10 and (read_slot(disk.path / "t", "master")["a"] == 1).all()


def test_training_goes_on_while_a_save_is_held_up(attach, start_daemon, disk):
    daemon = saving_daemon(start_daemon, disk)
    engine = counter(attach, daemon)
    count(engine)
    disk.arm(disk_faults.HOLD)
    pending = engine.save_checkpoint(disk.path, wait=False)
    count(engine, 3)
    assert not pending.done()
    with pytest.raises(TimeoutError):
        pending.wait(0.1)
    assert (
        f"saving {disk.path}/global_step1: 0 B of 2.3 MiB (0%)" in daemon.zeroctl("status").stdout
    )
    disk.mend()
    assert pending.wait() == str(disk.path / "global_step1") and pending.done()
    assert loaded_step(engine, disk.path) == 1


def test_a_long_save_or_load_shows_progress(attach, start_daemon, disk, caplog, monkeypatch):
    monkeypatch.setattr("zerod._base.logs.Meter.PERIOD_S", 0)
    engine = counter(attach, saving_daemon(start_daemon, disk))
    disk.arm(disk_faults.HOLD)
    pending = engine.save_checkpoint(disk.path, "t", wait=False)

    def has_logged():
        with pytest.raises(TimeoutError):
            pending.wait(0.2)
        return f"saving {disk.path}/t: 0 B of 2.3 MiB" in caplog.text

    eventually(has_logged)
    disk.mend()
    engine.load_checkpoint(disk.path)
    for verb in ("checking", "loading"):
        assert f"{verb} {disk.path}/t: 2.3 MiB of 2.3 MiB (100%)" in caplog.text


def test_zeroctl_shows_progress(attach, start_daemon, disk):
    daemon = saving_daemon(start_daemon, disk)
    counter(attach, daemon, job="j")
    disk.arm(disk_faults.HOLD)
    command = [BIN / "zeroctl", "--address", daemon.address, "checkpoint", "j", disk.path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, bufsize=0) as zeroctl:
        line = read_line(zeroctl.stderr)
        disk.mend()
    assert (line, zeroctl.returncode) == ("saving: 0 B of 2.3 MiB (0%)\n", 0)


def test_a_failure_that_nobody_waits_for_is_logged(attach, start_daemon, disk, caplog):
    daemon = saving_daemon(start_daemon, disk)
    engine = counter(attach, daemon, checkpoint={"dir": disk.path, "every_steps": 3})
    disk.arm(disk_faults.ERROR)
    eventually(engine.save_checkpoint(disk.path, wait=False).done)
    count(engine)
    assert "global_step0: Input/output error" in caplog.text
    disk.arm(disk_faults.ERROR)
    count(engine, 2)
    eventually(lambda: "global_step3" in daemon.job()["last_save_error"])
    count(engine)
    assert "global_step3: Input/output error" in caplog.text
    with pytest.raises(zerod.CheckpointError, match="global_step0: Input/output error"):
        engine.close()


def save_and_close(state, directory):
    state.engine.save_checkpoint(directory, wait=False)
    state.engine.close()


def save_fork_and_save(state, directory):
    """Forks while the first save is being published, and so has the directory locked."""
    pending = state.engine.save_checkpoint(directory, "a", wait=False)
    lock = os.open(directory, os.O_RDONLY)
    while not pending.done():
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(lock, fcntl.LOCK_UN)
        except BlockingIOError:
            break
    child = remote.fork_a_child_that_holds_every_socket(state)
    try:
        return state.engine.save_checkpoint(directory, "b", wait=False).wait(30)
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_child_forked_during_a_save_holds_no_later_one_up(launch, tmp_path):
    (trainer,) = launch(1, alone=True)
    trainer.call(remote.start)
    assert trainer.call(save_fork_and_save, tmp_path) == str(tmp_path / "b")


def test_closing_waits_for_a_save(launch, tmp_path):
    trainers = launch(2)
    together(trainers, remote.start)
    together(trainers, save_and_close, tmp_path)
    assert run(BIN / "zeroctl", "verify", tmp_path).returncode == 0


def load_until(state, directory, number):
    """The signal comes once some of the checkpoint has reached the daemons."""
    seen = itertools.count()

    def show(_, verb, *headway):
        if verb == "loading" and next(seen) == 6:
            signal.raise_signal(number)

    zerod._base.logs.Meter.show = show
    state.engine.load_checkpoint(directory)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["killed", "Ctrl-C"])
def test_a_load_that_is_cut_short_is_undone_or_finished(launch, start_daemon, tmp_path, number):
    daemon = start_daemon()
    (trainer,) = launch(1, alone=True)
    trainer.call(remote.start, address=daemon.address, job="j")
    saved = trainer.call(remote.masters)
    assert daemon.zeroctl("checkpoint", "j", tmp_path).returncode == 0
    trainer.call(remote.step, 0)
    before = trainer.call(remote.masters)
    trainer.submit(load_until, tmp_path, number)
    if number == signal.SIGKILL:
        eventually(lambda: not daemon.job()["trainers"])
        (trainer,) = launch(1, alone=True)
        trainer.call(remote.start, address=daemon.address, job="j")
    else:
        assert isinstance(trainer.outcome(), KeyboardInterrupt)
    expected = before if number == signal.SIGKILL else saved
    torch.testing.assert_close(trainer.call(remote.masters), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["master-*", "momentum_buffer-*", "states-*", "manifest.json"])
def test_a_flipped_bit_falls_back_to_the_last_good_one(
    attach, start_daemon, tmp_path, caplog, name
):
    engine = counter(attach, start_daemon())
    for _ in range(3):
        count(engine)
        engine.save_checkpoint(tmp_path)
    (file,) = (tmp_path / "global_step3").glob(name)
    flip_a_bit(file, -5)
    assert loaded_step(engine, tmp_path) == 2
    assert f"{file} is damaged" in caplog.text
    assert f"the newest good checkpoint is {tmp_path}/global_step2" in caplog.text
    with pytest.raises(zerod.CheckpointError, match="is damaged"):
        engine.load_checkpoint(tmp_path, "global_step3")
    for step in (1, 2):
        flip_a_bit(next((tmp_path / f"global_step{step}").glob(name)), -5)
    count(engine, 5)
    with pytest.raises(zerod.CheckpointError, match=r"no checkpoint in .* is whole"):
        engine.load_checkpoint(tmp_path)
    assert (engine.full_state_dict()["a"] == 7).all() and engine.global_steps == 7


def load_with_a_fault_at_each_read(disk, fault):
    """Returns the step that each load gave, or its error."""
    engine, *_ = zerod.initialize(model=Dot(a=torch.zeros(4)), config=make_config())
    for _ in range(2):
        train(engine, [{"a": torch.ones(4)}])
        engine.save_checkpoint(disk.path)
    outcomes = []
    for after in itertools.count():
        disk.arm(fault, disk_faults.READS, after)
        try:
            path, _ = engine.load_checkpoint(disk.path)
            outcomes.append(path and engine.global_steps)
        except zerod.CheckpointError as error:
            outcomes.append(str(error))
        if not disk.struck():
            return outcomes


@pytest.mark.parametrize("fault", [disk_faults.ERROR, disk_faults.ERRORS], ids=["once", "lasting"])
def test_a_read_error_is_not_taken_for_damage_or_for_an_empty_directory(disk, fault):
    outcomes = disk.call(load_with_a_fault_at_each_read, fault)
    errors = [outcome for outcome in outcomes if outcome != 2]
    assert all("Input/output error" in str(error) for error in errors)
    # Only a read that fails after the job has begun to change is not tried again.
    assert outcomes[:8] == ([2] * 8 if fault == disk_faults.ERROR else errors[:8])
    assert outcomes[-1] == 2


@pytest.mark.parametrize("latest", [None, "", "gone", "../elsewhere", "\0\xff"])
def test_a_bad_latest_falls_back_too(attach, start_daemon, tmp_path, caplog, latest):
    engine = counter(attach, start_daemon())
    for tag in ("b", "a"):
        count(engine)
        engine.save_checkpoint(tmp_path, tag, save_latest=False)
    if latest is not None:
        (tmp_path / "latest").write_text(latest)
    assert loaded_step(engine, tmp_path) == 2 and "the newest good checkpoint" in caplog.text


def test_an_unreadable_manifest_is_reported_and_the_rest_are_pruned(
    attach, start_daemon, disk, caplog
):
    daemon = saving_daemon(start_daemon, disk)
    engine = counter(attach, daemon, checkpoint={"dir": disk.path, "every_steps": 1, "keep": 1})

    def save():
        count(engine)
        eventually(lambda: daemon.job()["snapshots"] == 0)

    save()
    manifest = disk.path / "global_step1" / "manifest.json"
    disk.make_unreadable(manifest)
    save()
    save()
    assert names_in(disk.path) == ["global_step1", "global_step3", "latest"]
    warning = f"could be pruned: cannot read {manifest}: Input/output error"
    assert warning in caplog.text and warning in daemon.zeroctl("status").stdout
    disk.make_unreadable(manifest, False)
    save()
    assert names_in(disk.path) == ["global_step4", "latest"]
    assert "pruned" not in daemon.zeroctl("status").stdout
    engine.close()


def test_damage_anywhere_among_many_pieces_changes_nothing(attach, tmp_path):
    """There are more pieces than a load reads at once, and some take several reads each."""
    generator = torch.manual_seed(0)
    sizes = {f"t{i}": 1 + i * 25_001 for i in range(12)}
    saved = {name: torch.randn(size, generator=generator) for name, size in sizes.items()}
    engine = attach(Dot(**{name: each.clone() for name, each in saved.items()}), make_config())
    engine.save_checkpoint(tmp_path, "t")
    train(engine, [saved])
    trained = engine.full_state_dict()
    for file in (tmp_path / "t").glob("master-*"):
        for back in range(1, file.stat().st_size - 4096, 499_999):
            flip_a_bit(file, -back)
            with pytest.raises(zerod.CheckpointError, match="fails its checksum"):
                engine.load_checkpoint(tmp_path, "t")
            flip_a_bit(file, -back)
    torch.testing.assert_close(engine.full_state_dict(), trained, rtol=0, atol=0)
    engine.load_checkpoint(tmp_path, "t")
    torch.testing.assert_close(engine.full_state_dict(), saved, rtol=0, atol=0)
