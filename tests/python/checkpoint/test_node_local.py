"""Checkpoints on nodes that each have their own disk."""

import ctypes
import os
import shutil

import accelerate
import pytest

import remote
import zerod.hf
from checkpoint_files import flip_a_bit, names_in, read_slot, rewrite_manifest
from hf_trainers import config_of, make_trainer, with_lora
from llamas import distance, make_model
from models import calm_adamw
from oracle import Language, Oracle, tokens
from processes import BIN, run, together
from teamwork import at_stage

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


def test_a_disk_that_has_only_damage_gives_way_to_the_next(nodes, clusters):
    def damage(name):
        os.truncate(next((nodes.disk(name) / "global_step1").glob("master*")), 100)

    trainers = start(nodes, "aab", clusters[2])
    together(trainers, remote.step, 0)
    together(trainers, save, nodes.path)
    together(trainers, remote.step, 1)
    damage("a")
    assert together(trainers, load, nodes.path) == [(1, {"rank": 2})] * 3
    damage("b")
    for trainer in [trainer.submit(load, nodes.path) for trainer in trainers]:
        assert isinstance(error := trainer.outcome(), zerod.CheckpointError), error
        assert "damaged" in str(error)
    together(trainers, remote.step, 1)
    assert oracle_after(2, 3).error(trainers[0].call(remote.masters)) < 1e-4


def test_the_newest_whole_checkpoint_of_any_disk_wins(nodes, clusters):
    def damage(name, step):
        flip_a_bit(next((nodes.disk(name) / f"global_step{step}").glob("master*")))

    trainers = start(nodes, "ab", clusters[2])
    for step in range(3):
        together(trainers, remote.step, step)
        for trainer in reversed(trainers):
            trainer.call(save, nodes.path)
    for name, step, newest, rank in [("a", 3, 3, 1), ("b", 3, 2, 0), ("a", 2, 2, 1)]:
        damage(name, step)
        assert together(trainers, load, nodes.path) == [(newest, {"rank": rank})] * 2
    together(trainers, remote.step, 2)
    assert oracle_after(3, 2).error(trainers[0].call(remote.masters)) < 1e-4


def test_a_node_whose_clock_is_ahead_does_not_win(nodes, clusters):
    trainers = start(nodes, "ab", clusters[2])
    for step, trainer in enumerate(trainers):
        together(trainers, remote.step, step)
        trainer.call(save, nodes.path)
    rewrite_manifest(
        nodes.disk("a") / "global_step1",
        lambda manifest: manifest.update(created_us=manifest["created_us"] + 3600 * 10**6),
    )
    assert together(trainers, load, nodes.path) == [(2, {"rank": 1})] * 2


def test_a_rollback_finds_the_disk_that_has_the_checkpoint(nodes, start_daemon):
    first = start_daemon("--log-level", "off")
    second = start_daemon("--join", first.address)
    trainers = start(nodes, "ab", first.address, team="none")
    together(trainers, remote.step, 0)
    trainers[1].call(save, nodes.path)
    together(trainers, remote.step, 1)
    second.process.kill()
    for trainer in trainers:
        trainer.submit(remote.step, 2)
    for trainer in trainers:
        assert isinstance(outcome := trainer.outcome(), zerod.RolledBack) and outcome.step == 1
    together(trainers, remote.step, 1)
    assert oracle_after(2, 2).error(trainers[0].call(remote.masters)) < 1e-4


EVERY_TWO = {"save_strategy": "steps", "save_steps": 2, "max_steps": 5, "save_total_limit": 1}


class Crash(Exception):
    pass


def be_a_node(address):
    os.environ.update(ZEROD_ADDRESS=address, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")


def make(lora):
    return with_lora(make_model()) if lora else make_model()


def train_with_trainer(state, address, out, stage, lora, resume, lags=False):
    """Without `resume` it crashes after the save of step 4, which a rank 0 that `lags` leaves
    incomplete.
    """
    be_a_node(address)
    trainer = make_trainer(
        out, config_of(stage), make(lora), 2, save_on_each_node=True, **EVERY_TWO
    )
    save_checkpoint, step, steps = trainer._save_checkpoint, trainer.training_step, set()

    def crash(*_):
        raise Crash

    def save_and_crash(*arguments, **options):
        is_last = trainer.state.global_step == 4
        if is_last and state.rank == 0 and lags:
            trainer.state.save_to_json = crash
        save_checkpoint(*arguments, **options)
        if is_last:
            crash()

    def note_step(*arguments, **options):
        steps.add(trainer.state.global_step)
        return step(*arguments, **options)

    trainer.training_step = note_step
    if not resume:
        trainer._save_checkpoint = save_and_crash
        with pytest.raises(Crash):
            trainer.train()
        return trainer.engine.close()
    trainer.train(resume_from_checkpoint=True)
    return steps, trainer.model.state_dict()


@pytest.mark.parametrize(
    "before, after, stage, lora",
    [("ab", "ab", 3, False), ("ab", "cb", 2, True), ("aa", "aa", 2, False)],
    ids=["crashed node", "replaced node", "shared disk"],
)
def test_trainer_resumes_on_each_node(
    nodes, clusters, fresh_hf_state, tmp_path, before, after, stage, lora
):
    stock = make_trainer(tmp_path / "stock", None, make(lora), max_steps=5)
    stock.train()
    is_shared = len(set(before)) == 1
    arguments = clusters[2], nodes.path, stage, lora
    together(nodes.start(before), train_with_trainer, *arguments, resume=False, lags=not is_shared)
    assert names_in(nodes.disk(before[1])) == ["checkpoint-4"]
    assert (nodes.disk("a") / "checkpoint-4" / "trainer_state.json").exists() == is_shared

    for steps, weights in together(nodes.start(after), train_with_trainer, *arguments, resume=True):
        assert steps == {4}
        assert distance(weights, stock.model.state_dict(), make(lora).state_dict()) < 1e-4
    for disk in map(nodes.disk, after):
        assert names_in(disk) == ["checkpoint-5"]
        assert run(BIN / "zeroctl", "verify", disk / "checkpoint-5").returncode == 0


def save_state(_, address, out):
    be_a_node(address)
    project = accelerate.utils.ProjectConfiguration(save_on_each_node=True)
    accelerator = zerod.hf.Accelerator(cpu=True, project_config=project)
    model = Language()
    accelerator.prepare(model, calm_adamw(model))
    accelerator.save_state(out)
    accelerator.load_state(out)


def test_an_accelerator_saves_on_each_node(nodes, clusters):
    together(nodes.start("ab"), save_state, clusters[2], nodes.path)
    for disk in map(nodes.disk, "ab"):
        assert run(BIN / "zeroctl", "verify", disk).returncode == 0
