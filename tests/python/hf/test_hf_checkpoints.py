"""The saves and resumes of zerod.hf, against the stock Trainer and Accelerator."""

import copy
import os
import signal

import accelerate
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import zerod
import zerod.hf
from hf_trainers import config_of, make_trainer, with_lora
from llamas import distance, make_batch, make_model
from models import RELEASE_ALL, calm_adamw
from oracle import assert_same
from processes import BIN, eventually, run, together
from zerod._weights.released import JobBacking
from zerod.hf._folders import newest_complete

pytestmark = pytest.mark.usefixtures("fresh_hf_state")
EVERY_TWO = {"save_strategy": "steps", "save_steps": 2, "max_steps": 3}
UNGATHERED = {
    "zero_optimization": RELEASE_ALL | {"stage3_gather_16bit_weights_on_model_save": False}
}


class FollowTheStudent(transformers.TrainerCallback):
    def on_step_end(self, *_, model, **__):
        named = dict(model.named_parameters())
        for name in (name for name in named if ".teacher." in name):
            named[name].data.lerp_(named[name.replace(".teacher.", ".default.")].data, 0.3)


def with_teacher(seed):
    """The `seed` decides the frozen values that a checkpoint must replace."""
    model = with_lora(make_model())
    torch.manual_seed(seed)
    model.add_adapter("teacher", copy.deepcopy(model.peft_config["default"]))
    model.set_adapter("default")
    return model


def with_frozen_half(seed):
    """The adapter is added by transformers, and only its second matrices are trained."""
    model = make_model()
    torch.manual_seed(seed)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_B" in name)
    return model


def _train_adapted(state, address, out, config, make, copies):
    os.environ["ZEROD_ADDRESS"] = address
    for seed, resume in [(2, None), (3, str(out / "checkpoint-2"))]:
        trainer = make_trainer(out, config, make(seed), copies, **EVERY_TWO)
        trainer.add_callback(FollowTheStudent)
        trainer.train(resume)
    return trainer.model.state_dict()


@pytest.mark.parametrize(
    "make, stage, ranks", [(with_teacher, 2, 2), (with_teacher, 3, 1), (with_frozen_half, 3, 1)]
)
def test_a_lora_resume_restores_frozen_adapters(launch, clusters, tmp_path, make, stage, ranks):
    stock = make_trainer(tmp_path / "stock", None, make(2), **EVERY_TWO)
    stock.add_callback(FollowTheStudent)
    stock.train()
    arguments = clusters[2], tmp_path, config_of(stage), make, ranks
    if ranks == 1:
        weights = _train_adapted(None, *arguments)
    else:
        weights = together(launch(ranks), _train_adapted, *arguments)[1]
    assert distance(weights, stock.model.state_dict(), make(2).state_dict()) < 1e-4


def test_lora_on_a_model_without_token_embeddings_is_saved(tmp_path):
    saved = []
    for config in (None, config_of(3)):
        torch.manual_seed(0)
        sizes = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
        model = transformers.ResNetForImageClassification(sizes)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["convolution"]))
        out = tmp_path / str(len(saved))
        trainer = make_trainer(out, config, model, label_names=["labels"], **EVERY_TWO)
        rows = [{"pixel_values": torch.randn(3, 16, 16), "labels": i % 2} for i in range(8)]
        trainer.train_dataset = rows
        trainer.train()
        saved.append(load_file(out / "checkpoint-2" / "adapter_model.safetensors"))
    torch.testing.assert_close(saved[1], saved[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("stage", [None, 2, 3], ids=["stock", "stage2", "stage3"])
def test_hooks_get_every_model(tmp_path, stage):
    """They save the last model in a format of their own, and take it off accelerate's lists."""
    if stage is None:
        accelerator = accelerate.Accelerator(cpu=True)
    else:
        accelerator = zerod.hf.Accelerator(cpu=True, config=config_of(stage))
    other, model = torch.nn.Linear(2, 2), make_model()
    other, model, optimizer = accelerator.prepare(other, model, calm_adamw(model))
    seen = []

    def save(models, weights, folder):
        seen.append(list(models))
        torch.save(weights.pop(), f"{folder}/own.pt")

    def load(models, folder):
        seen.append(list(models))
        models.pop().load_state_dict(torch.load(f"{folder}/own.pt"))

    def step():
        accelerator.backward(model(**make_batch(0)).loss)
        optimizer.step()
        optimizer.zero_grad()
        return copy.deepcopy((other.state_dict(), model.state_dict()))

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    at_save = step()
    accelerator.save_state(tmp_path)
    expected = step()
    other.weight.data.zero_()
    accelerator.load_state(tmp_path)
    assert seen == [[other, model]] * 2
    assert_same(torch.load(tmp_path / "own.pt"), at_save[1])
    torch.testing.assert_close(step(), expected, rtol=0, atol=0)


def _preempt_rank_1(state, address, out):
    """The signal comes in a forward pass of the third step."""
    os.environ["ZEROD_ADDRESS"] = address
    trainer = make_trainer(out, config_of(3), copies=2, enable_jit_checkpoint=True)
    [manager] = (
        each.jit_manager
        for each in trainer.callback_handler.callbacks
        if hasattr(each, "jit_manager")
    )
    manager.kill_wait = 0

    def preempt(*_):
        if state.rank == 1 and trainer.state.global_step == 2:
            signal.raise_signal(signal.SIGTERM)
            eventually(lambda: manager.is_checkpoint_requested)

    trainer.model.register_forward_pre_hook(preempt)
    return trainer.train().global_step


def test_sigterm_to_one_rank_saves_a_checkpoint_that_resumes(launch, clusters, tmp_path):
    assert together(launch(2), _preempt_rank_1, clusters[2], tmp_path) == [3, 3]
    assert os.listdir(tmp_path) == ["checkpoint-3"]
    (stock := make_trainer(tmp_path)).train()
    (resumed := make_trainer(tmp_path, config_of(2), make_model(seed=7))).train(True)
    start = make_model().state_dict()
    assert distance(resumed.model.state_dict(), stock.model.state_dict(), start) < 1e-4


def interrupt(*_):
    raise KeyboardInterrupt


def test_a_save_that_was_cut_short_is_passed_over(tmp_path, monkeypatch):
    """It goes into a folder that an earlier run had completed."""
    (first := make_trainer(tmp_path, config_of(2), **EVERY_TWO)).train()
    second = make_trainer(tmp_path, config_of(2), make_model(seed=7), **EVERY_TWO)
    second.args.save_steps = 3
    monkeypatch.setattr(second, "_save_rng_state", interrupt)
    with pytest.raises(KeyboardInterrupt):
        second.train()

    resumed = make_trainer(tmp_path, config_of(2), make_model(seed=8), **EVERY_TWO)
    with pytest.raises(zerod.CheckpointError, match=r"checkpoint-3 has no whole trainer_state"):
        resumed.train(str(tmp_path / "checkpoint-3"))
    resumed.train(True)
    assert_same(resumed.model.state_dict(), first.model.state_dict())
    with pytest.raises(ValueError, match="has no complete checkpoint"):
        make_trainer(tmp_path / "empty", config_of(2)).train(True)


def test_saving_a_step_again_does_not_spoil_its_checkpoint(tmp_path, monkeypatch):
    class SaveAgain(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            monkeypatch.setattr(trainer, "_save_rng_state", interrupt)
            control.should_save = True

    trainer = make_trainer(tmp_path, config_of(2), save_strategy="steps", save_steps=1, max_steps=1)
    trainer.add_callback(SaveAgain)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert newest_complete(str(tmp_path)) == str(tmp_path / "checkpoint-1")


@pytest.mark.parametrize("only_model", [False, True])
def test_weights_are_not_gathered_if_the_configuration_says_so(tmp_path, monkeypatch, only_model):
    (stock := make_trainer(tmp_path, max_steps=3)).train()
    options = EVERY_TWO | {"save_only_model": only_model}
    trainer = make_trainer(tmp_path, config_of(3) | UNGATHERED, **options)
    with monkeypatch.context() as patch:
        patch.setattr(JobBacking, "copy", lambda home: pytest.fail(f"{home.name} was gathered"))
        trainer.train()
        trainer.save_model(str(final := tmp_path / "final"))
        assert trainer.engine.save_16bit_model(tmp_path, "model.safetensors") is False
    assert not list(tmp_path.rglob("model.safetensors*")) and (final / "config.json").exists()

    exported = run(BIN / "zeroctl", "export", final, tmp_path / "export")
    assert exported.returncode == 0, exported.stderr
    resumed = make_trainer(tmp_path, config_of(3) | UNGATHERED, make_model(seed=7), max_steps=3)
    resumed.train(str(tmp_path / "checkpoint-2"))
    for weights in (load_file(tmp_path / "export/model.safetensors"), resumed.model.state_dict()):
        assert distance(weights, stock.model.state_dict(), make_model().state_dict()) < 1e-4


def test_a_resume_with_another_global_batch_is_refused(tmp_path):
    """Trainer would skip two of the new batches, and so samples that it has not trained on."""
    make_trainer(tmp_path, config_of(2), **EVERY_TWO).train()
    saved = str(tmp_path / "checkpoint-2")
    larger = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 5, "max_steps": 3}
    with pytest.raises(zerod.ConfigError, match=r"8 samples a step, but this run has 10"):
        make_trainer(tmp_path, config_of(2), **larger).train(saved)
    trainer = make_trainer(tmp_path, config_of(2), ignore_data_skip=True, **larger)
    assert trainer.train(saved).global_step == 3
