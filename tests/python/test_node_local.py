"""Checkpoints on nodes that each have their own disk."""

import ctypes
import shutil

import pytest

import remote
from checkpoint_files import names_in, read_slot
from models import calm_adamw
from oracle import Language, Oracle, tokens
from processes import run, together
from test_teams import at_stage

_CLONE_NEWNS, _CLONE_FS = 0x20000, 0x200


class Nodes:
    """Launches ranks that each see one of several disks at `path`."""

    def __init__(self, launch, scratch):
        self._launch, self._scratch = launch, scratch
        self.path = self.disk("mount")

    def disk(self, name):
        (self._scratch / name).mkdir(exist_ok=True)
        return self._scratch / name

    def start(self, disks):
        trainers = self._launch(len(disks))
        for trainer, name in zip(trainers, disks, strict=True):
            trainer.call(_mount, self.disk(name), self.path)
        return trainers


def _mount(_, disk, path):
    """The mount is in a namespace that ends with the process. Threads started later are in it."""
    assert ctypes.CDLL(None).unshare(_CLONE_NEWNS | _CLONE_FS) == 0
    assert run("mount", "--make-rprivate", "/").returncode == 0
    assert run("mount", "--bind", disk, path).returncode == 0


@pytest.fixture
def nodes(launch, tmp_path):
    if run("unshare", "--mount", "true").returncode != 0:
        pytest.skip("this user may not make mount namespaces")
    return Nodes(launch, tmp_path)


def start(nodes, disks, address, stage=2, **settings):
    trainers = nodes.start(disks)
    config = at_stage(stage) | {"checkpoint": {"use_node_local_storage": True}}
    together(trainers, remote.start, config, Language(), address=address, **settings)
    return trainers


def save(state, directory, **options):
    return state.engine.save_checkpoint(directory, client_state={"rank": state.rank}, **options)


def load(state, directory, tag=None):
    _, client_state = state.engine.load_checkpoint(directory, tag)
    return state.engine.global_steps, client_state


def oracle_after(steps, ranks):
    oracle = Oracle(Language(), calm_adamw)
    for step in range(steps):
        oracle.step([tokens(step, rank) for rank in range(ranks)])
    return oracle


@pytest.mark.parametrize(
    "disks, stage, team", [("aab", 2, "none"), ("ab", 3, "world"), ("aa", 2, "none")]
)
def test_every_disk_gets_a_checkpoint_that_resumes(nodes, clusters, disks, stage, team):
    trainers = start(nodes, disks, clusters[2], stage, team=team)
    together(trainers, remote.step, 0)
    together(trainers, save, nodes.path)
    together(trainers, remote.step, 1)
    for trainer in reversed(trainers):  # Each comes only when the one before has finished.
        trainer.call(save, nodes.path)
    together(trainers, remote.close)
    oracle = oracle_after(2, len(disks))
    for disk in map(nodes.disk, disks):
        assert names_in(disk) == ["global_step1", "global_step2", "latest"]
        assert (disk / "latest").read_text() == "global_step2"
        saved = read_slot(disk / "global_step2", "master")
        assert oracle.error({name: saved[name] for name in oracle.start}) < 1e-4

    trainers = start(nodes, disks, clusters[2], stage, team=team)
    assert together(trainers, load, nodes.path) == [(2, {"rank": 0})] * len(disks)
    together(trainers, remote.step, 2)
    assert oracle_after(3, len(disks)).error(trainers[-1].call(remote.masters)) < 1e-4


def test_disks_that_disagree_resume_from_the_newest(nodes, clusters):
    trainers = start(nodes, "ab", clusters[2])
    together(trainers, remote.step, 0)
    together(trainers, save, nodes.path)
    together(trainers, remote.step, 1)
    trainers[1].call(save, nodes.path)  # The run ends before rank 0 has saved.
    for tag, step, rank in [(None, 2, 1), ("global_step1", 1, 0), ("global_step2", 2, 1)]:
        assert together(trainers, load, nodes.path, tag) == [(step, {"rank": rank})] * 2
    for entry in nodes.disk("a").iterdir():
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    assert together(trainers, load, nodes.path, "global_step1") == [(1, {"rank": 1})] * 2
    together(trainers, remote.step, 1)
    assert oracle_after(2, 2).error(trainers[0].call(remote.masters)) < 1e-4
