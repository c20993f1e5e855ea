"""Saving and resuming, through the engine."""

import argparse
import pathlib
import random

import numpy as np
import pytest
import torch
from torch import nn

import remote
import zerod
from checkpoint_files import manifest_of, names_in, read_slot
from oracle import (
    ADAMW,
    DECAY,
    Dot,
    Language,
    Oracle,
    assert_same,
    make_config,
    run_steps,
    tokens,
    train,
)
from processes import together


def save(state, *arguments, **options):
    return state.engine.save_checkpoint(*arguments, **options)


def load(state, *arguments, **options):
    return state.engine.load_checkpoint(*arguments, **options)


def test_a_checkpoint_holds_what_pytorch_would(attach, tmp_path):
    model = Language()
    oracle, engine = Oracle(model), attach(model)
    run_steps(engine, range(3))
    for step in range(3):
        oracle.step([tokens(step, 0), tokens(step, 1)])
    assert engine.save_checkpoint(tmp_path) is True
    assert names_in(tmp_path) == ["global_step3", "latest"]
    assert (tmp_path / "latest").read_text() == "global_step3"
    path = tmp_path / "global_step3"
    assert_same(read_slot(path, "master"), dict(sorted(engine.full_state_dict().items())))
    counts = {tensor["name"]: tensor["update_count"] for tensor in manifest_of(path)["tensors"]}
    for slot in ("exp_avg", "exp_avg_sq"):
        saved = read_slot(path, slot)
        for name, parameter in oracle.master.named_parameters():
            if state := oracle.optimizer.state[parameter]:
                assert (saved[name] - state[slot]).norm() < 1e-4 * state[slot].norm()
            assert counts[name] == state.get("step", 0)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("writer", ["trainer", "daemons"])
def test_a_resumed_run_is_the_same_bit_for_bit(attach, start_daemon, tmp_path, precision, writer):
    settings = {
        "fp32": {},
        "bf16": {"bf16": {"enabled": True}},
        "fp16": {"fp16": {"enabled": True, "initial_scale_power": 19, "loss_scale_window": 2}},
    }[precision] | {"scheduler": DECAY, "train_batch_size": 6}
    flags = ["--checkpoint-root", tmp_path] if writer == "daemons" else []
    first = start_daemon(*flags)
    start_daemon(*flags, "--join", first.address)
    engine = attach(Language(), make_config(zerod={"address": first.address}, **settings))
    run_steps(engine, range(7))
    assert (0 < engine.skipped_steps < 7) == (precision == "fp16")
    engine.save_checkpoint(tmp_path)
    parts = list((tmp_path / "global_step7").glob("master-*"))
    assert len(parts) == (2 if writer == "daemons" else 1)
    expected = run_steps(engine, range(7, 11))

    other = start_daemon("--nvme-dir", tmp_path / "nvme")
    config = make_config(zerod={"address": other.address, "transport": "grpc"}, **settings)
    config["zero_optimization"]["offload_optimizer"] = {"device": "nvme"}
    resumed = attach(Language(seed=9), config)
    assert resumed.load_checkpoint(tmp_path) == (str(tmp_path / "global_step7"), {})
    assert (resumed.global_steps, resumed.global_samples) == (7, 42)
    assert run_steps(resumed, range(7, 11)) == expected
    assert resumed.skipped_steps == engine.skipped_steps
    assert_same(resumed.full_state_dict(), engine.full_state_dict())
    assert_same(resumed.module.state_dict(), engine.module.state_dict())


@pytest.mark.parametrize("savers", [1, 2], ids=["rank 0 saves", "all save"])
def test_it_resumes_on_other_trainers_daemons_and_stage(clusters, launch, tmp_path, savers):
    oracle = Oracle(Language())
    trainers = launch(2)
    together(trainers, remote.start, make_config(stage=2), address=clusters[3])
    for step in range(2):
        together(trainers, remote.step, step)
        oracle.step([tokens(step, rank) for rank in range(2)])
    together(trainers[savers:], remote.close)
    for rank, trainer in enumerate(trainers[:savers]):
        trainer.submit(save, tmp_path, client_state={"rank": rank})
    assert [trainer.result() for trainer in trainers[:savers]] == [True] * savers
    assert len(list((tmp_path / "global_step2").glob("master-*"))) == 1

    trainers = launch(3)
    together(trainers, remote.start, make_config(stage=1), address=clusters[1])
    assert together(trainers, load, tmp_path) == [(f"{tmp_path}/global_step2", {"rank": 0})] * 3
    for step in range(2, 4):
        assert {result.step for result in together(trainers, remote.step, step)} == {step + 1}
        oracle.step([tokens(step, rank) for rank in range(3)])
    for weights in together(trainers, remote.local_weights):
        assert oracle.error(weights) < 1e-5


def test_a_tag_that_all_ranks_ask_for_is_written_once(clusters, launch, tmp_path):
    trainers = launch(2)
    together(trainers, remote.start, address=clusters[1])
    trainers[0].call(save, tmp_path, "t")
    first = manifest_of(tmp_path / "t")["id"]
    trainers[1].call(save, tmp_path, "t")
    assert manifest_of(tmp_path / "t")["id"] == first


def test_a_load_by_only_some_trainers_voids_the_step(clusters, launch, tmp_path):
    trainers = launch(2)
    together(trainers, remote.start, address=clusters[1])
    trainers[0].call(save, tmp_path)
    together(trainers, remote.step, 0)
    trainers[0].submit(load, tmp_path)
    trainers[1].submit(remote.step, 1)
    trainers[0].result()
    assert trainers[0].call(remote.step, 1).outcome == trainers[1].result().outcome == "void"
    assert "by some trainers, but not by" in trainers[1].call(remote.log)
    assert_same(*together(trainers, remote.local_weights))


def test_going_back_in_the_same_job_drops_a_half_done_step(attach, tmp_path):
    engine = attach(Language(), make_config(accumulation=2, scheduler=DECAY))
    run_steps(engine, range(2))
    engine.save_checkpoint(tmp_path, tag=12)
    expected = run_steps(engine, range(2, 4)), engine.full_state_dict()
    engine.backward(engine(tokens(99)))
    engine.step()
    assert engine.load_checkpoint(tmp_path, 12)[0] == str(tmp_path / "12")
    assert not engine.is_gradient_accumulation_boundary()
    assert run_steps(engine, range(2, 4)) == expected[0]
    assert_same(engine.full_state_dict(), expected[1])


class Adapted(nn.Module):
    """A frozen base with a low-rank adapter, tied weights and running statistics."""

    def __init__(self, seed, frozen=True):
        super().__init__()
        torch.manual_seed(seed)
        self.base = nn.Linear(8, 8).requires_grad_(not frozen)
        self.down, self.up = nn.Linear(8, 2), nn.Linear(2, 8)
        self.norm = nn.BatchNorm1d(8)
        self.head = nn.Linear(8, 8).requires_grad_(not frozen)
        self.head.weight = self.base.weight

    def forward(self, x):
        return self.head(self.norm(self.base(x) + self.up(self.down(x)))).tanh().square().mean()


def rows(seed):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))


def test_tied_frozen_and_adapter_weights_resume_under_another_seed(attach, tmp_path):
    engine = attach(Adapted(0))
    train(engine, [rows(0)])
    engine.save_checkpoint(tmp_path)
    resumed = attach(Adapted(1))
    resumed.load_checkpoint(tmp_path)
    assert_same(resumed.module.state_dict(), engine.module.state_dict())
    assert resumed.module.norm.num_batches_tracked == 1
    assert (
        read_slot(tmp_path / "global_step1", "master").keys() == engine.module.state_dict().keys()
    )


def recalibrate(state, seed):
    with torch.no_grad():
        state.engine(rows(seed))
    return {name: value.clone() for name, value in state.model.state_dict().items()}


def grow_buffer(state):
    state.model.large += 1


@pytest.mark.parametrize("writer", ["trainer", "daemons"])
def test_buffers_that_changed_since_the_step_are_saved_among_several_trainers(
    attach, start_daemon, launch, tmp_path, writer
):
    daemon = start_daemon(*(["--checkpoint-root", tmp_path] if writer == "daemons" else []))
    model, trainers = Adapted(0), launch(2)
    model.register_buffer("large", torch.zeros(5 << 20))
    together(trainers, remote.start, None, model, address=daemon.address)
    together(trainers, remote.step_on, [rows(0)])
    expected = [trainer.call(recalibrate, rank + 1) for rank, trainer in enumerate(trainers)]
    for rank in (1, 0):
        trainers[rank].call(save, tmp_path)
        assert_same(
            read_slot(tmp_path / "global_step1", "master"), dict(sorted(expected[rank].items()))
        )
    resumed = attach(model)
    resumed.load_checkpoint(tmp_path)
    assert_same(resumed.module.state_dict(), expected[0])
    trainers[0].call(grow_buffer)
    trainers[0].call(save, tmp_path)
    assert (read_slot(tmp_path / "global_step1", "master")["large"] == 1).all()
    assert {result.outcome for result in together(trainers, remote.step_on, [rows(3)])} == {
        "applied"
    }


def test_the_data_position_needs_a_batch_size_and_can_be_had_later(attach, tmp_path):
    engine = attach(Language())
    run_steps(engine, range(3))
    engine.save_checkpoint(tmp_path)
    assert engine.global_samples == 0
    engine.load_checkpoint(tmp_path)
    with pytest.raises(zerod.ConfigError, match="global_samples needs train_batch_size"):
        _ = engine.global_samples
    run_steps(engine, [3])
    assert engine.global_samples == 0
    resumed = attach(Language(), make_config(train_batch_size=4))
    resumed.load_checkpoint(tmp_path)
    assert resumed.global_samples == 12
    resumed.save_checkpoint(tmp_path)
    engine.load_checkpoint(tmp_path)
    assert engine.global_samples == 12


def test_no_step_follows_a_state_that_cannot_be_read(attach, tmp_path, monkeypatch):
    engine = attach(Language())
    with monkeypatch.context() as patch:
        patch.setattr(zerod._engine.progress, "_STATE_VERSION", 2)
        engine.save_checkpoint(tmp_path)
    resumed = attach(Language(seed=1))
    resumed.load_checkpoint(tmp_path, load_module_only=True)
    assert run_steps(resumed, [0])[0].outcome == "applied"
    resumed.load_checkpoint(tmp_path)
    with pytest.raises(zerod.ZerodError, match="data position cannot be read"):
        run_steps(resumed, [0])
    assert_same(resumed.full_state_dict(), engine.full_state_dict())


def test_frozen_weights_can_be_left_out(attach, tmp_path, caplog):
    engine = attach(Adapted(0))
    engine.save_checkpoint(tmp_path, "t", exclude_frozen_parameters=True)
    assert "base.weight" not in read_slot(tmp_path / "t", "master")
    resumed = attach(Adapted(1))
    resumed.load_checkpoint(tmp_path)
    assert torch.equal(resumed.base.weight, Adapted(1).base.weight)
    assert torch.equal(resumed.up.weight, engine.up.weight)
    assert "loaded in part" not in caplog.text
    attach(Adapted(1, frozen=False)).load_checkpoint(tmp_path)
    assert "saved without the frozen 'base.weight'" in caplog.text


def test_a_tensor_that_was_frozen_starts_without_optimizer_state(attach, tmp_path):
    engine = attach(Adapted(0))
    oracle = Oracle(Adapted(0))
    train(engine, [rows(0)])
    oracle.step([rows(0)])
    engine.save_checkpoint(tmp_path)
    thawed = attach(Adapted(1, frozen=False))
    train(thawed, [rows(5)])
    thawed.load_checkpoint(tmp_path)
    oracle.master.requires_grad_(True)
    train(thawed, [rows(1)])
    oracle.step([rows(1)])
    torch.testing.assert_close(thawed.base.weight, oracle.master.base.weight)


def test_deepspeeds_switches_choose_what_is_loaded(attach, tmp_path):
    config = make_config(scheduler=DECAY)
    engine = attach(Language(), config)
    run_steps(engine, range(2))
    engine.save_checkpoint(tmp_path / "a")
    for index, (switch, steps, lr, has_slots) in enumerate(
        [
            ({"load_module_only": True}, 0, 0.01, False),
            ({"load_optimizer_states": False}, 2, 0.0064, False),
            ({"load_lr_scheduler_states": False}, 2, 0.0064, True),
            ({"load_lr_scheduler_states": False, "load_optimizer_states": False}, 2, 0.01, False),
        ]
    ):
        resumed = attach(Language(seed=1), config)
        resumed.load_checkpoint(tmp_path / "a", **switch)
        assert_same(resumed.full_state_dict(), engine.full_state_dict())
        assert (resumed.global_steps, resumed.get_lr()) == (steps, [pytest.approx(lr)])
        resumed.save_checkpoint(tmp_path, index)
        assert read_slot(tmp_path / str(index), "exp_avg")["norm.bias"].any() == has_slots
    with pytest.raises(zerod.ConfigError, match="custom_load_fn"):
        engine.load_checkpoint(tmp_path, custom_load_fn=print)


def test_other_settings_than_the_checkpoints_are_reported(attach, tmp_path, caplog):
    engine = attach(Language(), make_config(scheduler=DECAY))
    run_steps(engine, range(2))
    engine.save_checkpoint(tmp_path)
    resumed = attach(Language(), make_config(optimizer=("AdamW", {"lr": 1}), scheduler=DECAY))
    resumed.load_checkpoint(tmp_path)
    assert resumed.get_lr() == engine.get_lr() and "replace the script's" in caplog.text
    halving = {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}}
    resumed = attach(Language(), make_config(scheduler=halving))
    run_steps(resumed, range(1))
    resumed.load_checkpoint(tmp_path)
    assert resumed.get_lr() == [ADAMW["lr"] / 4] and "script's schedule holds" in caplog.text


def test_a_checkpoint_of_another_model_changes_nothing(attach, tmp_path, caplog):
    attach(Dot(a=torch.ones(2), b=torch.ones(3))).save_checkpoint(tmp_path)
    sgd = make_config(optimizer=("SGD", {"lr": 1}))
    for shapes, config, cause in [
        ({"a": 2, "b": 4}, None, r"'b' is float32 \[3\] there, but float32 \[4\] in the model"),
        ({"a": 2, "b": 3}, sgd, "its optimizer is adam .* without optimizer states"),
        ({"a": 2, "c": 3}, None, "it lacks 'c', and the model lacks 'b'"),
    ]:
        engine = attach(Dot(**{name: torch.zeros(n) for name, n in shapes.items()}), config)
        with pytest.raises(zerod.CheckpointError, match=cause):
            engine.load_checkpoint(tmp_path)
        assert not engine.full_state_dict()["a"].any()
    engine.load_checkpoint(tmp_path, load_module_strict=False)
    assert engine.a.all() and not engine.c.any() and "loaded in part" in caplog.text
    assert train(engine, [{"a": torch.ones(2)}]).outcome == "applied"


def test_an_empty_directory_loads_nothing_and_a_missing_tag_is_an_error(attach, tmp_path, caplog):
    engine = attach(Language())
    assert engine.load_checkpoint(tmp_path) == (None, None)
    assert engine.load_checkpoint(tmp_path / "absent") == (None, None)
    assert "there is no checkpoint" in caplog.text
    engine.save_checkpoint(tmp_path, "a")
    engine.save_checkpoint(tmp_path, "b", save_latest=False)
    assert engine.load_checkpoint(tmp_path)[0] == str(tmp_path / "a")
    assert engine.load_checkpoint(tmp_path / "b")[0] == str(tmp_path / "b")
    with pytest.raises(zerod.CheckpointError, match=r"no checkpoint .*/c; the newest there: b, a"):
        engine.load_checkpoint(tmp_path, "c")


@pytest.mark.parametrize("tag", ["../up", "a/b", "..", "", "latest", "a\n", "x" * 600])
def test_a_tag_is_one_plain_name(attach, tmp_path, tag):
    engine = attach(Dot(a=torch.ones(2)))
    with pytest.raises(zerod.CheckpointError, match="tag"):
        engine.save_checkpoint(tmp_path / "dir", tag)
    assert names_in(tmp_path) == []


def test_client_state_comes_back_without_pickle(attach, tmp_path):
    plain = {
        "python": random.getstate(),
        "args": argparse.Namespace(out=pathlib.Path("/a"), dtype=torch.bfloat16, best=float("inf")),
        7: [{"$": b"\xff"}, {1, 2}, None, "\ud800", torch.Size([2]), 10**30, torch.__version__],
    }
    arrays = {"torch": torch.get_rng_state(), "empty": torch.ones(0, 3).bfloat16()}
    engine = attach(Dot(a=torch.ones(2)))
    engine.save_checkpoint(tmp_path, client_state=plain | arrays | {"np": np.random.get_state()})
    _, state = engine.load_checkpoint(tmp_path)
    assert_same({key: state.pop(key) for key in arrays}, arrays)
    np.testing.assert_equal(state.pop("np"), np.random.get_state())
    assert state == plain
    for bad, cause in [
        ({"a": [1, object()]}, r"client_state\['a'\]\[1\] is of type object, which only pickle"),
        ({"big": torch.zeros(1 << 22)}, "the limit is 8.0 MiB"),
        ([1], "must be a dict"),
    ]:
        with pytest.raises(zerod.CheckpointError, match=cause):
            engine.save_checkpoint(tmp_path, "bad", bad)
    assert not (tmp_path / "bad").exists()


class Stateful(Dot):
    seen = 0

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def test_a_modules_extra_state_is_saved_or_missed_aloud(attach, tmp_path, caplog):
    engine = attach(Stateful(a=torch.ones(2)))
    engine.module.seen = 5
    engine.save_checkpoint(tmp_path, "with")
    attach(Dot(a=torch.ones(2))).save_checkpoint(tmp_path, "without")
    resumed = attach(Stateful(a=torch.ones(2)))
    with pytest.raises(zerod.ZerodError, match=r"lacks the extra state .*load_module_strict"):
        resumed.load_checkpoint(tmp_path, "without")
    resumed.load_checkpoint(tmp_path, "without", load_module_strict=False)
    assert "lacks the extra state" in caplog.text
    resumed.load_checkpoint(tmp_path, "with")
    assert resumed.module.seen == 5
    with pytest.raises(zerod.CheckpointError, match="_extra_state is no tensor"):
        engine.save_16bit_model(tmp_path, "m.safetensors")


def test_a_run_that_had_no_loss_scale_gives_fp16_none(attach, tmp_path):
    attach(Language(), make_config(bf16={"enabled": True})).save_checkpoint(tmp_path)
    resumed = attach(Language(), make_config(fp16={"enabled": True}))
    resumed.load_checkpoint(tmp_path)
    assert run_steps(resumed, [0])[0].loss_scale == 2**16


@pytest.mark.parametrize("other", [{"tag": "t"}, {"load_lr_scheduler_states": False}])
def test_trainers_that_ask_for_different_loads_get_none(clusters, launch, tmp_path, other):
    trainers = launch(2)
    together(trainers, remote.start, address=clusters[1])
    trainers[0].call(save, tmp_path, "t")
    together(trainers, remote.step, 0)
    trainers[0].submit(load, tmp_path)
    trainers[1].submit(load, tmp_path, **other)
    for error in (trainer.outcome() for trainer in trainers):
        assert isinstance(error, zerod.CheckpointError) and "load the latest, but" in str(error)
    assert together(trainers, remote.step, 1)[0].step == 2


def test_a_load_that_takes_a_resumed_job_back_says_so(attach, start_daemon, tmp_path, caplog):
    config = make_config(zerod={"address": start_daemon().address, "job": "j"})
    engine = attach(Language(), config)
    engine.save_checkpoint(tmp_path)
    run_steps(engine, [0])
    engine.close()
    attach(Language(), config).load_checkpoint(tmp_path)
    assert "takes it back to step 0" in caplog.text


def clamp(state):
    state.model.norm.weight.data.clamp_(max=0.5)


def test_edits_since_the_last_step_are_saved(attach, clusters, launch, tmp_path):
    engine = attach(Language())
    engine.norm.weight.data.fill_(3)
    engine.offset.fill_(4)
    engine.save_checkpoint(tmp_path, "sole")
    saved = read_slot(tmp_path / "sole", "master")
    assert (saved["norm.weight"] == 3).all() and (saved["offset"] == 4).all()
    trainers = launch(2)
    together(trainers, remote.start, address=clusters[1])
    together(trainers, clamp)
    trainers[0].call(save, tmp_path, "pair")
    assert (read_slot(tmp_path / "pair", "master")["norm.weight"] == 0.5).all()
    assert together(trainers, remote.step, 0)[0].outcome == "applied"
