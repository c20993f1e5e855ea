"""One script under the installed DeepSpeed and under zerod; and the checkpoints that it wrote."""

import math
import os
import pickle
import shutil
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import zerod
from deepspeed_runs import (
    COMPARED,
    FOLLOWED,
    SAVED,
    UNIVERSAL,
    UNPARTITIONED,
    convert_to_universal,
    run_script,
    script_names,
)
from oracle import assert_same
from processes import Launches, together

script = script_names()
TAG = f"global_step{script.SAVED_STEP}"


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    out, launches = tmp_path_factory.mktemp("deepspeed"), Launches()
    try:
        trainers = launches.start(2)
        seen = run_script(trainers, "deepspeed", COMPARED | SAVED | UNPARTITIONED | FOLLOWED, out)
        for name in UNIVERSAL:
            trainers[0].call(
                convert_to_universal, out / name / TAG, out / f"universal-{name}" / "u"
            )
    finally:
        launches.kill()
    return SimpleNamespace(seen=seen, out=out)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    launches = Launches()
    try:
        return run_script(
            launches.start(2), "zerod", COMPARED | FOLLOWED, tmp_path_factory.mktemp("zerod")
        )
    finally:
        launches.kill()


def distance(weights, expected):
    """Over how far the expected ones have moved."""
    start = dict(script.Model().named_parameters())
    off, moved = (
        math.hypot(*(float((other[name].detach() - expected[name]).norm()) for name in expected))
        for other in (weights, start)
    )
    return off / moved


@pytest.mark.parametrize("name", [name for name in COMPARED if name != "fp16"])
def test_rates_norms_losses_and_weights_are_deepspeeds(theirs, ours, record_property, name):
    got, expected = ours[name], theirs.seen[name]
    assert ours["launch"] == theirs.seen["launch"]
    for key in ("facts", "counts", "applied"):
        assert got[key] == expected[key], key
    torch.testing.assert_close(got["lr"], expected["lr"], rtol=1e-12, atol=1e-15)
    assert got["beta1"] == pytest.approx(expected["beta1"], rel=1e-12)
    assert got["norm"] == pytest.approx(expected["norm"], rel=1e-5)
    assert min(got["norm"]) < 2 < max(got["norm"]), "some steps are to be clipped, and some not"
    assert got["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    record_property("error", distance(got["weights"], expected["weights"]))
    assert distance(got["weights"], expected["weights"]) < 1e-4


def test_the_loss_scale_is_deepspeeds_at_every_step(theirs, ours):
    got, expected = ours["fp16"], theirs.seen["fp16"]
    for key in ("facts", "counts", "applied", "scale"):
        assert got[key] == expected[key], key
    assert len(set(got["scale"])) > 2
    torch.testing.assert_close(got["lr"], expected["lr"], rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_schedule_alone_is_deepspeeds(theirs, ours, name):
    assert ours[name][0] == pytest.approx(theirs.seen[name][0], rel=1e-12, abs=1e-15)
    assert ours[name][1] == theirs.seen[name][1]


def make_engine(address, config, stage=2, trainers=1):
    """Its weights are not those that DeepSpeed began with."""
    model = script.Model()
    with torch.no_grad():
        for name, value in model.state_dict().items():
            value += 0 if name.startswith("frozen") and config.get("keeps_frozen") else 1
    config = config | {"zero_optimization": {"stage": stage, "param_persistence_threshold": 0}}
    config = {k: v for k, v in config.items() if k != "keeps_frozen"}
    return zerod.initialize(
        model=model,
        model_parameters=script.groups_of(model),
        config=config | {"zerod": {"address": address}},
    )[0]


def go_on(engine):
    """With the micro-batches of DeepSpeed's two ranks. Returns the rates and the scales."""
    seen = []
    for step in range(engine.global_steps, script.STEPS):
        batches = [script.batch_of(step, rank, micro) for rank in range(2) for micro in range(2)]
        lr = engine.get_lr()
        for tokens in batches[engine.global_rank :: engine.world_size]:
            engine.backward(engine(tokens))
            result = engine.step()
        seen.append((lr, engine.optimizer.loss_scale if engine.fp16_enabled() else 1))
        assert result.outcome == "applied"
    return seen


@pytest.mark.parametrize("name", [*SAVED, *(f"universal-{name}" for name in UNIVERSAL)])
def test_a_run_goes_on_from_its_checkpoint_as_deepspeeds_did(
    theirs, clusters, record_property, caplog, name
):
    original = name.removeprefix("universal-")
    config, expected = SAVED[original]["config"], theirs.seen[original]
    number = len(name)
    config = config | {"keeps_frozen": name == "without-frozen"}
    engine = make_engine(clusters[1 + number % 3], config, stage=2 + number % 2)
    try:
        path, client_state = engine.load_checkpoint(theirs.out / name)
        assert path == str(theirs.out / name / (TAG if name == original else "u"))
        more = {"out": Path("run"), "history": {"loss": [1, 2]}} if name == "stage1" else {}
        assert client_state == {"epoch": 3, "args": Namespace(seed=1), **more}
        assert "the script's" not in caplog.text
        rates, scales = zip(*go_on(engine), strict=True)
        counts = [engine.global_steps, engine.skipped_steps, engine.global_samples]
        error = distance(engine.full_state_dict(), expected["weights"])
        assert (
            torch.equal(engine.module.offset.float(), script.Model().offset) or engine._config.dtype
        )
    finally:
        engine.close()
    assert counts == expected["counts"]
    torch.testing.assert_close(
        list(rates), expected["lr"][script.SAVED_STEP :], rtol=1e-12, atol=1e-15
    )
    assert list(scales) == expected["scale"][script.SAVED_STEP :]
    record_property("error", error)
    # DeepSpeed sums in 16 bits, and halves the gradient of a step that doubles the scale.
    assert error < {"bf16-3": 0.02, "bf16-1": 0.02, "scaled": 0.15}.get(name, 1e-4)


def _resume(state, address, config, path):
    engine = make_engine(address, config, stage=3)
    engine.load_checkpoint(path, TAG)
    go_on(engine)
    return engine.full_state_dict()


def test_four_trainers_go_on_from_the_checkpoint_of_two(theirs, launch, clusters):
    results = together(
        launch(4), _resume, clusters[3], SAVED["stage2"]["config"], theirs.out / "stage2"
    )
    assert distance(results[3], theirs.seen["stage2"]["weights"]) < 1e-4


@pytest.fixture
def engine(clusters):
    made = make_engine(clusters[2], SAVED["stage1"]["config"])
    yield made
    made.close()


@pytest.fixture
def copied(theirs, tmp_path):
    return lambda name: shutil.copytree(theirs.out / name, tmp_path / name)


def test_what_only_pickle_could_rebuild_is_named(theirs, engine, caplog):
    engine.load_checkpoint(theirs.out / "stage1")
    assert "client_state['share'] is left out" in caplog.text


def test_only_the_weights_or_no_optimizer_state(theirs, engine):
    engine.load_checkpoint(theirs.out / "sgd", load_module_only=True)
    weights = engine.full_state_dict()
    assert engine.global_steps == 0
    with pytest.raises(zerod.CheckpointError, match=r"is \(momentum_buffer\), but that of adam"):
        engine.load_checkpoint(theirs.out / "sgd")
    engine.load_checkpoint(theirs.out / "sgd", load_optimizer_states=False)
    assert engine.global_steps == script.SAVED_STEP
    assert_same(engine.full_state_dict(), weights)
    assert not zerod.utils.safe_get_full_optimizer_state(engine.module.head.bias, "exp_avg").any()


def test_weights_need_neither_partitions_nor_zero(theirs, copied, engine):
    engine.load_checkpoint(theirs.out / "stage1", load_module_only=True)
    expected, thinned = engine.full_state_dict(), copied("stage1")
    for file in thinned.glob("*/*optim_states.pt"):
        file.unlink()
    for path, refusal in [(thinned, "of 0 ranks"), (theirs.out / "stage0", "of stage 0")]:
        with pytest.raises(zerod.CheckpointError, match=refusal):
            engine.load_checkpoint(path)
        engine.load_state_dict(script.Model().state_dict())
        engine.load_checkpoint(path, load_module_only=True)
        torch.testing.assert_close(engine.full_state_dict(), expected, rtol=0, atol=1e-5)


def test_other_settings_than_the_scripts_get_a_warning(theirs, attach, caplog):
    config = {"optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "weight_decay": 0.5}}}
    model = script.Model()
    engine = attach(model, config, model_parameters=script.groups_of(model))
    engine.load_checkpoint(theirs.out / "stage1")
    assert "replace the script's" in caplog.text and "weight_decay 0.1 for 0.5" in caplog.text
    engine = attach(script.Model(), config)
    engine.load_checkpoint(theirs.out / "stage1")
    assert "parameter groups are not the script's" in caplog.text
    assert [(g["lr"], g["weight_decay"]) for g in engine.optimizer.param_groups] == [(1e-5, 0.5)]


def test_the_rates_come_with_the_optimizers_state(theirs, attach):
    model, config = script.Model(), SAVED["stage1"]["config"]
    engine = attach(model, config, model_parameters=script.groups_of(model))
    fresh = engine.lr_scheduler.state_dict()
    engine.load_checkpoint(theirs.out / "stage1", load_lr_scheduler_states=False)
    assert engine.get_lr() == pytest.approx(theirs.seen["stage1"]["lr"][script.SAVED_STEP])
    assert engine.lr_scheduler.state_dict() == fresh


def test_the_first_step_after_its_checkpoint_is_saved_for_a_rollback(theirs, attach, tmp_path):
    periodic = {"address": None, "checkpoint": {"dir": tmp_path, "every_steps": 1000}}
    model = script.Model()
    config = SAVED["stage2"]["config"] | {"zerod": periodic}
    engine = attach(model, config, model_parameters=script.groups_of(model))
    engine.load_checkpoint(theirs.out / "stage2")
    go_on(engine)
    engine.close()
    assert sorted(os.listdir(tmp_path)) == [f"global_step{script.SAVED_STEP + 1}", "latest"]


def test_the_latest_is_zerods_own_once_it_has_saved(copied, clusters):
    path = copied("stage2")
    shutil.copytree(copied("universal-stage2"), path, dirs_exist_ok=True)
    config = SAVED["stage2"]["config"] | {"checkpoint": {"load_universal": True}}
    engine = make_engine(clusters[1], config)
    try:
        assert engine.load_checkpoint(path)[0] == str(path / "u")
        go_on(engine)
        engine.save_checkpoint(path)
        assert engine.load_checkpoint(path)[0] == str(path / f"global_step{script.STEPS}")
    finally:
        engine.close()


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.function, (str(self.path),)


@pytest.mark.parametrize("function", [os.mkdir, shutil.rmtree, pickle.loads, eval])
def test_a_file_cannot_run_code(copied, engine, tmp_path, function):
    path, target = copied("stage1"), tmp_path / "target"
    if function is shutil.rmtree:
        target.mkdir()
    Touch.function = staticmethod(function)
    argument = f"open({str(target)!r}, 'w')" if function is eval else target
    file = path / TAG / "mp_rank_00_model_states.pt"
    state = zerod._compat.checkpoint.files.load(file)
    state = {key: value for key, value in state.items() if key != "share"}
    torch.save(state | {"payload": Touch(argument)}, tmp_path / "new.pt")
    (tmp_path / "new.pt").replace(file)
    try:
        assert "payload" not in engine.load_checkpoint(path)[1]
    except zerod.CheckpointError as error:
        assert "mp_rank_00_model_states.pt" in str(error)
    assert target.exists() == (function is shutil.rmtree)


def _cut(file):
    file.write_bytes(file.read_bytes()[:300])


@pytest.mark.parametrize(
    "name, file, damage, expected",
    [
        ("stage2", "*rank_1_*optim*", os.unlink, "optimizer states of 1 ranks, not 2"),
        ("stage2", "*rank_0_*optim*", os.unlink, "lacks the optim states of rank 0"),
        ("stage2", "*model_states.pt", os.unlink, "lacks its model states"),
        ("stage3", "*rank_1_*model*", os.unlink, "model states of 1 ranks, not 2"),
        ("stage3", "*rank_1_*optim*", _cut, "cannot read .*zero_pp_rank_1"),
        ("stage3", "*rank_1_*optim*", lambda file: torch.save([1], file), "unknown layout"),
        ("universal-stage2", "zero/head.bias/exp_avg.pt", _cut, r"cannot read exp_avg\.pt"),
        ("universal-stage2", "zero/head.bias/exp_avg.pt", os.unlink, "head.bias lacks"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(
    copied, engine, name, file, damage, expected
):
    path, before = copied(name), engine.full_state_dict()
    damage(next(path.glob(f"*/{file}")))
    with pytest.raises(zerod.CheckpointError, match=expected):
        engine.load_checkpoint(path)
    assert_same(engine.full_state_dict(), before)
    assert engine.global_steps == 0


def test_another_model_is_refused(theirs, attach):
    model = script.Model()
    model.block[0] = torch.nn.Linear(15, 8)
    with pytest.raises(
        zerod.CheckpointError, match=r"'block\.0\.weight' is float32 \[7, 15\] there"
    ):
        attach(model).load_checkpoint(theirs.out / "stage3")
