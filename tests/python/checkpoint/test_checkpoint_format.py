"""The stored format: files of earlier releases, and files that nobody should trust."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import zerod
from checkpoint_files import read_slot, rewrite_manifest
from deployed import FIXTURES
from oracle import Oracle, make_config, train
from processes import BIN, run

# Written once, by format version 1, after two steps of `Tiny` on two daemons. Never write it anew.
VERSION_1 = FIXTURES / "checkpoint_v1"
# Written once, by format version 2, after two steps of `Tiny` with `two_rules`.
VERSION_2 = FIXTURES / "checkpoint_v2"
# Likewise, with `in_the_trainer`.
VERSION_2_STATE = FIXTURES / "checkpoint_v2_state"
CONFIG = make_config(
    train_batch_size=3,
    fp16={"enabled": True, "initial_scale_power": 4, "loss_scale_window": 1},
    scheduler={"type": "ExponentialLR", "params": {"gamma": 0.5}},
)
CLIENT_STATE = {"epoch": 3, "best": (0.5, float("inf")), "seed": torch.tensor([1, 2])}


class Tiny(nn.Module):
    """Its values and gradients depend on no random generator."""

    def __init__(self, fill=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(6.0).reshape(2, 3) * fill)
        self.tied = self.weight
        self.scalar = nn.Parameter(torch.tensor(fill))
        self.frozen = nn.Parameter(torch.full((2,), fill), requires_grad=False)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, step):
        self.calls += 1
        return (self.weight * (torch.arange(3) - step)).sum() + self.scalar * step


def test_version_1_loads_and_trains_on(attach):
    oracle = Oracle(Tiny())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(oracle.optimizer, 0.5)
    for step in range(4):
        oracle.step([step])
        scheduler.step()
    engine = attach(Tiny(fill=7.0), CONFIG)
    path, client_state = engine.load_checkpoint(VERSION_1)
    assert path == str(VERSION_1 / "global_step2")
    torch.testing.assert_close(client_state, CLIENT_STATE)
    assert (engine.global_steps, engine.global_samples, engine.get_lr()) == (2, 6, [0.0025])
    assert [train(engine, [step]).loss_scale for step in (2, 3)] == [32, 64]
    assert oracle.error(engine.full_state_dict()) < 1e-5
    assert read_slot(Path(path), "master")["calls"] == 2
    result = run(BIN / "zeroctl", "verify", VERSION_1)
    assert result.returncode == 0 and "is whole: step 2" in result.stdout


def two_rules(model):
    groups = [{"params": [model.weight], "amsgrad": True}, {"params": [model.scalar]}]
    return torch.optim.Adam(groups, lr=0.1, betas=(0.9, 0.5))


def in_the_trainer(model):
    return torch.optim.Adamax([model.weight, model.scalar], lr=0.1, betas=(0.9, 0.5))


@pytest.mark.parametrize("path, make", [(VERSION_2, two_rules), (VERSION_2_STATE, in_the_trainer)])
def test_version_2_loads_and_trains_on(attach, path, make):
    oracle = Oracle(Tiny(), make)
    for step in (3, 1, 2, 1):
        oracle.step([step])
    model = Tiny(fill=7.0)
    engine = attach(model, make_config(optimizer=None), optimizer=make(model))
    engine.load_checkpoint(path)
    for step in (2, 1):
        train(engine, [step])
    assert oracle.error(engine.full_state_dict()) < 1e-5
    assert run(BIN / "zeroctl", "verify", path).returncode == 0


def test_only_a_job_with_several_rules_needs_version_2(attach, tmp_path):
    for version, make in enumerate([lambda model: torch.optim.Adam([model.weight]), two_rules], 1):
        model = Tiny()
        engine = attach(model, make_config(optimizer=None), optimizer=make(model))
        for step in (3, 1):
            train(engine, [step])
        engine.save_checkpoint(tmp_path / str(version))
        manifest = json.loads((tmp_path / f"{version}/global_step2/manifest.json").read_text())
        assert manifest["format_version"] == version


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(VERSION_1 / "global_step2", tmp_path / "t")


def setting(path, value):
    def change(manifest):
        *parents, last = path
        for key in parents:
            manifest = manifest[key]
        manifest[last] = value

    return lambda checkpoint: rewrite_manifest(checkpoint, change)


def manifest_text(change):
    def apply(checkpoint):
        file = checkpoint / "manifest.json"
        file.write_text(change(file.read_text()))

    return apply


def masters(change):
    return lambda checkpoint: change(sorted(checkpoint.glob("master-*"))[0])


def link_elsewhere(file):
    file.symlink_to(file.rename(file.parent.parent / "elsewhere"))


def make_fifo(file):
    file.unlink()
    os.mkfifo(file)


PIECE = ("tensors", 0, "slots", "master", 0)
HOSTILE = {
    "newer": (setting(["format_version"], 3), "newer format version 3.*upgrade zerod"),
    "foreign": (setting(["format"], "other"), "not zerod's"),
    "parent": (setting([*PIECE, "file"], "../elsewhere"), "must be a plain name"),
    "absolute": (setting([*PIECE, "file"], "/dev/zero"), "must be a plain name"),
    "state path": (setting(["states", "user", "file"], "../x"), "must be a plain name"),
    "huge state": (setting(["states", "user", "extent"], [2**50]), "absurd size"),
    "huge shape": (setting(["tensors", 0, "shape"], [2**40, 2**40]), "more than .* elements"),
    "huge piece": (setting([*PIECE, "extent"], [2**61, 3]), "do not fit its shape"),
    "negative": (setting([*PIECE, "offset"], [-1, 0]), "no count"),
    "hole": (setting([*PIECE, "extent"], [1, 3]), "do not fit its shape"),
    "no slot": (setting(["tensors", 0, "slots", "exp_avg"], []), "do not fit its shape"),
    "twice": (setting(["tensors", 0, "aliases"], ["scalar"]), "two tensors are named"),
    "dtype": (setting(["tensors", 0, "dtype"], "float128"), "dtype is unknown"),
    "key": (setting([*PIECE, "key"], "\x1b[2J"), r"x1b\[2J' is missing"),
    "edited": (manifest_text(lambda t: t.replace('"step":2', '"step":3')), "match its checksum"),
    "truncated": (manifest_text(lambda text: text[:500]), "it is truncated"),
    "empty": (manifest_text(lambda _: ""), "it is truncated"),
    "deep": (manifest_text(lambda _: "[" * 100_000), "nested too deeply"),
    "sparse": (lambda path: os.truncate(path / "manifest.json", 1 << 36), "absurd size"),
    "missing": (masters(Path.unlink), "No such file"),
    "short": (masters(lambda file: os.truncate(file, file.stat().st_size - 1)), "is truncated"),
    "header": (masters(lambda file: file.write_bytes(b"\xff" * 64)), "header does not fit"),
    "link": (masters(link_elsewhere), "is a link"),
    "fifo": (masters(make_fifo), "not a regular file"),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_a_hostile_checkpoint_gets_a_clear_error(attach, copy, tmp_path, case):
    spoil, cause = HOSTILE[case]
    spoil(copy)
    engine = attach(Tiny(), CONFIG)
    with pytest.raises(zerod.CheckpointError, match=cause) as error:
        engine.load_checkpoint(tmp_path, "t")
    assert str(copy) in str(error.value)
    assert engine.global_steps == 0 and engine.full_state_dict()["scalar"] == 1
    result = run(BIN / "zeroctl", "verify", copy)
    assert result.returncode == 1 and result.stderr.endswith(f"zeroctl: {error.value}\n")


def test_no_change_of_a_byte_loads_other_values(attach, copy):
    engine, generator = attach(Tiny(), CONFIG), random.Random(0)
    engine.load_checkpoint(copy)
    expected, refusals = engine.full_state_dict(), 0
    for _ in range(300):
        file = generator.choice(sorted(copy.iterdir()))
        original = file.read_bytes()
        spoiled = bytearray(original)
        spoiled[generator.randrange(len(spoiled))] = generator.randrange(256)
        file.write_bytes(spoiled)
        try:
            engine.load_checkpoint(copy)
        except zerod.CheckpointError:
            refusals += 1
        torch.testing.assert_close(engine.full_state_dict(), expected, rtol=0, atol=0)
        assert engine.global_steps == 2
        file.write_bytes(original)
    assert refusals > 200


def test_zeroctl_names_a_checkpoint_of_deepspeeds_as_such(tmp_path):
    (tmp_path / "t").mkdir()
    (tmp_path / "t" / "mp_rank_00_model_states.pt").touch()
    (tmp_path / "latest").write_text("t")
    result = run(BIN / "zeroctl", "verify", tmp_path)
    assert result.returncode == 1
    assert "is DeepSpeed's checkpoint" in result.stderr
