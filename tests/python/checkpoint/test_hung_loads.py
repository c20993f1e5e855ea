"""A trainer's own use of checkpoint storage that hangs ends with an error, and loses nothing.

The functions that `disk.call` is given run in a process whose operations on that disk can hang.
"""

import itertools
import os
import signal
import threading
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import remote
import zerod
from checkpoint_files import names_in
from disk_faults import HOLD, HOLD_ONE, OTHERS, READS, SLOW, STREAMS
from oracle import make_config
from processes import Daemon, Launches, eventually, together

from test_checkpoint_faults import count, counter, loaded_step

NODE_LOCAL = {"checkpoint": {"use_node_local_storage": True}}


def start(address, step_timeout_s=2, config=None, **settings):
    def attach(model, own):
        return zerod.initialize(model=model, config=own | (config or {}))[0]

    daemon = SimpleNamespace(address=address)
    return counter(attach, daemon, step_timeout_s=step_timeout_s, **settings)


def hung(path):
    return pytest.raises(zerod.CheckpointError, match=f"storage at {path}.* does not answer")


def mend(disk):
    """Returns once the threads that hung have woken, and closed their files."""

    def open_files():
        links = []
        for link in Path("/proc/self/fd").iterdir():
            with suppress(FileNotFoundError):  # It has just been closed.
                links.append(os.readlink(link))
        return [link for link in links if link.startswith(str(disk.path))]

    disk.mend()
    eventually(lambda: not open_files())


def assert_at(engine, step):
    assert engine.global_steps == step and (engine.full_state_dict()["a"] == step).all()


def hang_each_read(disk, address):
    engine = start(address)
    engine.save_checkpoint(disk.path, "older")
    count(engine)
    engine.save_checkpoint(disk.path)
    count(engine)
    for after in itertools.count():
        disk.arm(HOLD_ONE, READS, after)
        try:
            engine.load_checkpoint(disk.path)
        except zerod.CheckpointError as error:
            assert f"the storage at {disk.path} does not answer" in str(error)
        if not disk.struck():
            assert_at(engine, 1)
            return after
        mend(disk)
        count(engine)
        assert_at(engine, after + 3)


def test_a_load_that_hangs_at_any_read_leaves_the_job_as_it_was(clusters, disk):
    assert disk.call(hang_each_read, clusters[2]) > 10


def load_slowly(disk, address):
    engine = start(address, step_timeout_s=4)
    for _ in range(6):  # To list them takes longer than the storage may be silent.
        count(engine)
        engine.save_checkpoint(disk.path)
    disk.arm(SLOW, READS)
    return loaded_step(engine, disk.path)


def test_a_slow_load_goes_on(clusters, disk):
    assert disk.call(load_slowly, clusters[1]) == 6


def interrupt_loads(disk, address):
    def interrupt():
        eventually(disk.struck)
        os.kill(os.getpid(), signal.SIGINT)

    engine = start(address, step_timeout_s=1800)
    count(engine)
    engine.save_checkpoint(disk.path)
    # Python looks at the directory before the load begins.
    for kind, step_afterwards in [(STREAMS, 3), (READS, 2)]:
        count(engine)
        disk.arm(HOLD, kind)
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            engine.load_checkpoint(disk.path)
        mend(disk)
        count(engine)
        assert_at(engine, step_afterwards)
    disk.arm(HOLD, READS)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        engine.load_checkpoint(disk.path)
    engine.close()  # The process then ends with a thread that hangs.


def test_ctrl_c_ends_the_wait(clusters, disk):
    disk.call(interrupt_loads, clusters[1])


def hang_a_rollback(disk):
    first = Daemon("--log-level", "off")
    second = Daemon("--join", first.address, "--log-level", "off")
    try:
        engine = start(first.address, step_timeout_s=4, job="j")
        count(engine)
        engine.save_checkpoint(disk.path)
        count(engine)
        disk.arm(HOLD, READS)
        second.process.kill()
        with pytest.raises(zerod.StepTimeout, match=f"storage at {disk.path}.* does not answer"):
            count(engine)
        engine.close()
        mend(disk)
        with closing(start(first.address, job="j")) as engine:
            assert_at(engine, 1)
    finally:
        first.process.kill()
        second.process.kill()


def test_a_rollback_gives_up_and_the_next_launch_makes_it(disk):
    disk.call(hang_a_rollback)


def hang_other_calls(disk, address):
    engine = start(address, config=NODE_LOCAL)
    count(engine)
    disk.arm(HOLD, OTHERS)
    with hung(disk.path / "new"):
        engine.save_checkpoint(disk.path / "new")
    mend(disk)
    assert names_in(disk.path / "new") == []

    disk.arm(HOLD, OTHERS)
    with hung(disk.path / "model"):
        engine.save_16bit_model(disk.path / "model")
    mend(disk)
    eventually(lambda: names_in(disk.path / "model") == [])

    (folder := disk.path / "deepspeed" / "tag").mkdir(parents=True)
    state = {"module": {"a": torch.full_like(engine.a, 7)}, "global_steps": 7, "skipped_steps": 0}
    torch.save(state, folder / "mp_rank_00_model_states.pt")
    disk.arm(HOLD, STREAMS)
    with hung(folder.parent):
        engine.load_checkpoint(folder.parent, "tag", load_optimizer_states=False)
    mend(disk)
    count(engine)
    assert_at(engine, 2)
    engine.load_checkpoint(folder.parent, "tag", load_optimizer_states=False)
    assert_at(engine, 7)


def test_a_node_local_save_a_model_file_and_deepspeeds_checkpoint(clusters, disk):
    disk.call(hang_other_calls, clusters[1])


def save(state, directory):
    state.engine.save_checkpoint(directory)


def load(state, directory):
    state.engine.load_checkpoint(directory)


def hang_one_node(disk, address, sound):
    launches = Launches()
    try:
        trainers, disks = launches.start(2), [sound, disk.path]
        config = make_config() | NODE_LOCAL
        together(trainers, remote.start, config, address=address, step_timeout_s=6, team="none")
        together(trainers, remote.step, 0)
        trainers[0].call(save, sound)
        together(trainers, remote.step, 1)
        trainers[1].call(save, disk.path)
        for kind in (READS, STREAMS):
            disk.arm(HOLD, kind)
            for trainer, path in zip(trainers, disks, strict=True):
                trainer.submit(load, path)
            for trainer in trainers:
                with hung(disk.path):
                    raise trainer.outcome()
            disk.mend()
        return [result.step for result in together(trainers, remote.step, 2)]
    finally:
        launches.kill()


def test_all_trainers_hear_of_one_nodes_disk_and_train_on(clusters, disk, tmp_path):
    assert disk.call(hang_one_node, clusters[2], tmp_path / "sound") == [3, 3]


def resume_with_trainer(disk, address):
    from hf_trainers import config_of, make_trainer  # The other processes are spared this.

    (folder := disk.path / "checkpoint-1").mkdir()
    (folder / "trainer_state.json").write_text("{}")
    trainer = make_trainer(disk.path, config_of(2, zerod={"address": address, "step_timeout_s": 2}))
    disk.arm(HOLD, STREAMS)
    with hung(disk.path):
        trainer.train(resume_from_checkpoint=True)


def test_trainers_search_for_a_checkpoint(clusters, disk):
    disk.call(resume_with_trainer, clusters[1])
