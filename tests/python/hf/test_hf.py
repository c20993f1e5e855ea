"""zerod.hf against the stock Trainer and Accelerator."""

import copy
import gc
import io
import json
import os
import re

import accelerate
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import zerod
import zerod.hf
from hf_trainers import ARGUMENTS, AUTO, EVAL, TRAIN, config_of, logged, make_trainer, with_lora
from llamas import distance, make_batch, make_model
from models import calm_adamw
from oracle import assert_same
from processes import eventually, together
from zerod._config.config import TEMPORARY_JOB
from zerod._model.lazy import backing_of
from zerod.runtime.lr_schedules import WarmupDecayLR

pytestmark = pytest.mark.usefixtures("fresh_hf_state")

SECTIONS = {
    "optimizer": {
        "type": "AdamW",
        "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"),
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(
            ("total_num_steps", "warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto"
        ),
    },
}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    trainer = make_trainer(tmp_path_factory.mktemp("stock"))
    trainer.train()
    trainer.metrics = trainer.evaluate()
    return trainer


def error_of(weights, trainer):
    return distance(weights, trainer.model.state_dict(), make_model().state_dict())


def _train(state, address, out, config, copies, resume=None, **more):
    os.environ["ZEROD_ADDRESS"] = address
    trainer = make_trainer(out, config, copies=copies, **more)
    trainer.train(resume_from_checkpoint=resume)
    metrics = trainer.evaluate()
    trainer.save_model(str(out / "final"))
    return [logged(trainer, key) for key in ("loss", "grad_norm", "learning_rate")], metrics


@pytest.mark.parametrize(
    "ranks, config",
    [(2, config_of(1)), (2, config_of(3)), (4, config_of(2, tensor_parallel={"autotp_size": 2}))],
    ids=["stage1", "stage3", "tp2-dp2"],
)
def test_several_ranks_match_the_stock_trainer_and_one_rank_resumes(
    launch, clusters, stock, tmp_path, record_property, ranks, config
):
    saving = {"save_strategy": "steps", "save_steps": 4}
    results = together(launch(ranks), _train, clusters[2], tmp_path, config, 2, **saving)
    for logs, metrics in results:
        for got, key in zip(logs, ("loss", "grad_norm", "learning_rate"), strict=True):
            assert got == pytest.approx(logged(stock, key), rel=1e-4), key
        assert metrics["eval_rows"] == len(EVAL)
        assert metrics["eval_mean"] == pytest.approx(stock.metrics["eval_mean"], rel=1e-3)
    error = error_of(load_file(tmp_path / "final" / "model.safetensors"), stock)
    record_property("error", error)
    assert error < 1e-4

    resumed = make_trainer(tmp_path / "again", config_of(2), make_model(seed=7))
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert resumed.state.global_step == 6
    assert error_of(resumed.model.state_dict(), stock) < 1e-4


def test_a_short_window_of_a_model_that_counts_no_tokens(tmp_path):
    trainers = [make_trainer(tmp_path, config, max_grad_norm=0) for config in (None, config_of(2))]
    for trainer in trainers:
        trainer.model_accepts_loss_kwargs = False
        trainer.train()
    assert error_of(trainers[1].model.state_dict(), trainers[0]) < 1e-4


def test_auto_values_fill_the_optimizer_the_schedule_and_the_sizes(tmp_path):
    names = "reduce_bucket_size stage3_prefetch_bucket_size stage3_param_persistence_threshold"
    zero = {"stage": 3} | dict.fromkeys(names.split(), "auto")
    path = tmp_path / "ds.json"
    path.write_text("// Hjson\n" + json.dumps(AUTO | SECTIONS | {"zero_optimization": zero}))
    trainer = make_trainer(tmp_path, str(path))
    trainer.train()
    limits = trainer.engine._config.stage3
    assert (limits.prefetch, limits.persistence_threshold) == (921, 320)
    assert trainer.engine._config.teamwork.sized_for(48 * 10**8).reduce_bucket == 10**8
    assert trainer.engine.get_batch_info() == (8, 2, 4)

    model = make_model()
    optimizer = calm_adamw(model)
    schedule = WarmupDecayLR(optimizer, 6, warmup_max_lr=1e-2, warmup_num_steps=2)
    stock = make_trainer(tmp_path, model=model, optimizers=(optimizer, schedule))
    stock.train()
    assert error_of(trainer.model.state_dict(), stock) < 1e-4


@pytest.mark.parametrize(
    "config, expected",
    [
        ({"gradient_clipping": 2}, "gradient_clipping is 2, but max_grad_norm is 0.9"),
        ({"train_batch_size": 3}, "train_batch_size is 3, but the arguments' total is 8"),
        ({"fp16": {"enabled": True}}, "fp16.enabled is True, but fp16 is False"),
        ({"optimizer": {"type": "Adam", "params": {"lr": 1}}}, "but learning_rate is 0.01"),
        ({"zero_optimization": {"stgae": 2}}, "did you mean"),
    ],
)
def test_a_conflict_is_refused_with_the_arguments(tmp_path, config, expected):
    with pytest.raises(zerod.ConfigError, match=re.escape(expected)):
        zerod.hf.TrainingArguments(
            tmp_path, **ARGUMENTS, gradient_accumulation_steps=4, deepspeed=config
        )


def test_lora_on_a_pretrained_model_at_stage_3(tmp_path):
    make_model(hidden_size=256).save_pretrained(tmp_path / "base", max_shard_size="200KB")
    stock = make_trainer(tmp_path, model=with_lora(make_model(hidden_size=256)))
    start = copy.deepcopy(peft.get_peft_model_state_dict(stock.model))
    before = stock.evaluate()["eval_loss"]
    stock.train()
    expected = peft.get_peft_model_state_dict(stock.model)

    def make(out):
        base = zerod.hf.from_pretrained(transformers.AutoModelForCausalLM, tmp_path / "base")
        assert backing_of(base.lm_head.weight) is not None
        return make_trainer(out, config_of(3), with_lora(base), save_strategy="steps", save_steps=4)

    trainer = make(tmp_path / "first")
    assert trainer.evaluate()["eval_loss"] == pytest.approx(before, rel=1e-6)
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    assert (
        distance(load_file(tmp_path / "adapter" / "adapter_model.safetensors"), expected, start)
        < 1e-4
    )
    saved = sum(file.stat().st_size for file in (tmp_path / "first" / "checkpoint-4").rglob("*"))
    assert saved < sum(file.stat().st_size for file in (tmp_path / "base").iterdir())

    resumed = make(tmp_path / "second")
    resumed.train(resume_from_checkpoint=str(tmp_path / "first" / "checkpoint-4"))
    assert distance(peft.get_peft_model_state_dict(resumed.model), expected, start) < 1e-4


@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_model_is_loaded_at_the_end(tmp_path, only_model):
    earlier = make_trainer(
        tmp_path, config_of(2), make_model(seed=3), save_strategy="steps", save_steps=2
    )
    earlier.train()
    every = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 2, "eval_steps": 2}
    best = {
        "load_best_model_at_end": True,
        "save_only_model": only_model,
        "greater_is_better": False,
        "metric_for_best_model": "loss",
    }
    trainer = make_trainer(tmp_path, config_of(3), **every, **best, save_total_limit=1)
    trainer.train()
    assert trainer.state.best_global_step < 6
    saved = load_file(os.path.join(trainer.state.best_model_checkpoint, "model.safetensors"))
    assert_same(saved, {name: trainer.model.state_dict()[name] for name in saved})


def test_in_bf16_the_model_is_cast_and_the_masters_are_not(tmp_path, stock):
    trainer = make_trainer(tmp_path, config_of(2), bf16=True)
    trainer.train()
    assert trainer.model.dtype == torch.bfloat16
    assert logged(trainer, "loss") == pytest.approx(logged(stock, "loss"), rel=0.01)
    assert error_of(trainer.engine.full_state_dict(), stock) < 0.1


def test_float_inputs_are_cast_with_the_model(tmp_path):
    class Regression(torch.nn.Sequential):
        def forward(self, x):
            assert x.dtype == torch.bfloat16
            return (super().forward(x).square().mean(),)

    trainer = make_trainer(tmp_path, config_of(2), Regression(torch.nn.LayerNorm(3)), bf16=True)
    trainer.train_dataset = [{"x": torch.arange(3.0)}] * 8
    assert trainer.train().global_step == 2


class StopOnce(transformers.TrainerCallback):
    has_stopped = False

    def on_substep_end(self, *_, **__):
        if not self.has_stopped:
            self.has_stopped = True
            raise KeyboardInterrupt


def test_an_interrupted_window_is_not_part_of_the_next_run(tmp_path, stock):
    trainer = make_trainer(tmp_path, config_of(2))
    trainer.add_callback(StopOnce())
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.train()
    assert error_of(trainer.model.state_dict(), stock) < 1e-4


def test_engines_go_with_their_trainers_and_their_models(tmp_path):
    make_trainer(tmp_path, config_of(2), max_steps=1).train()
    gc.collect()
    assert zerod._engine.engine.open_engines() == []
    trainer = make_trainer(tmp_path, config_of(3), max_steps=1)
    trainer.model_init = lambda: make_model()
    for _ in range(2):
        trainer.train()
        assert zerod._engine.engine.open_engines() == [trainer.engine]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_finished_trainers_model_is_an_ordinary_one(tmp_path, stage):
    """It is merged, resized, cast, trained by hand, and given to another Trainer."""
    results = []
    for config in (None, config_of(stage)):
        trainer = make_trainer(tmp_path, config, with_lora(make_model()), max_steps=2)
        trainer.train()
        torch.save(trainer.model.state_dict(keep_vars=True), file := io.BytesIO())
        assert b"zerod" not in file.getvalue() and "zero_grad" not in vars(trainer.model)
        assert not trainer.model._forward_pre_hooks
        model = trainer.model.merge_and_unload().requires_grad_(True)
        torch.manual_seed(0)
        model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False)
        model.double()(**make_batch(0)).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.zero_grad()
        make_trainer(tmp_path, config, model.float(), max_steps=2).train()
        results.append(model.state_dict())
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def _train_edit_and_train(state, address, out, config, copies):
    os.environ["ZEROD_ADDRESS"] = address
    trainer = make_trainer(out, config, copies=copies, max_steps=2, lr_scheduler_type="constant")
    for _ in range(2):
        trainer.train()
        weight = trainer.model.lm_head.weight
        assert backing_of(weight) is None
        weight.data.mul_(0.5)
    return trainer.model.state_dict()


def test_a_finished_trainer_takes_its_edited_model_back(launch, clusters, tmp_path):
    config = config_of(3, zerod={"team": "world"})
    weights = together(launch(2), _train_edit_and_train, clusters[2], tmp_path, config, 2)[1]
    expected = _train_edit_and_train(None, clusters[2], tmp_path, None, 1)
    assert distance(weights, expected, make_model().state_dict()) < 1e-4


def test_a_restart_by_the_launcher_begins_anew(tmp_path, start_daemon, monkeypatch):
    monkeypatch.setenv("ZEROD_ADDRESS", (daemon := start_daemon()).address)
    monkeypatch.setenv("ZEROD_JOB", "launch-1")
    monkeypatch.setenv(TEMPORARY_JOB, "launch-1")
    (trainer := make_trainer(tmp_path, config_of(2), max_steps=1)).train()
    trainer.engine.close()
    eventually(lambda: not daemon.status()["jobs"])

    monkeypatch.setenv("ZEROD_JOB", "own")  # A name that the script sets itself holds.
    (trainer := make_trainer(tmp_path, config_of(2), max_steps=1)).train()
    trainer.engine.close()
    assert daemon.job()["name"] == "own"


def test_seq2seq_generates_at_stage_3(tmp_path):
    results = []
    for package, more in [(transformers, {}), (zerod.hf, {"deepspeed": config_of(3)})]:
        more |= {"predict_with_generate": True, "generation_max_length": 13, "max_steps": 2}
        arguments = package.Seq2SeqTrainingArguments(tmp_path, **ARGUMENTS, **more)
        trainer = package.Seq2SeqTrainer(make_model(), arguments, train_dataset=TRAIN)
        trainer.train()
        results.append(trainer.predict(EVAL).predictions.tolist())
    assert results[0] == results[1] and len(results[0]) == len(EVAL)


def _resume_split(state, address, out):
    os.environ["ZEROD_ADDRESS"] = address
    options = {"neftune_noise_alpha": 5, "save_strategy": "steps", "save_steps": 2, "max_steps": 3}
    first = make_trainer(out, config_of(2), copies=2, **options)
    first.add_callback(DrawByRank())
    first.train()
    split = make_trainer(out, config_of(2, tensor_parallel={"autotp_size": 2}), **options)
    split.train(resume_from_checkpoint=str(out / "checkpoint-2"))
    random_state = torch.get_rng_state()
    accelerate.state.AcceleratorState._reset_state()
    accelerator = zerod.hf.Accelerator(cpu=True, config={"tensor_parallel": {"autotp_size": 2}})
    *_, scheduler, loader = parts = prepare(accelerator)
    loop(*parts)
    return random_state, scheduler.scheduler.last_epoch, len(loader)


class DrawByRank(transformers.TrainerCallback):
    def on_step_end(self, arguments, *_, **__):
        torch.rand(arguments.process_index)


def test_a_group_resumes_with_one_random_state_and_counts_as_one(launch, clusters, tmp_path):
    first, second = together(launch(2), _resume_split, clusters[2], tmp_path)
    assert torch.equal(first[0], second[0])
    assert first[1:] == (10, 10)


def test_a_checkpoint_of_the_stock_trainer_is_resumed(tmp_path, stock):
    make_trainer(tmp_path, save_strategy="steps", save_steps=2).train()
    resumed = make_trainer(tmp_path / "ours", config_of(3))
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert error_of(resumed.model.state_dict(), stock) < 1e-4


def test_a_named_job_goes_on_from_its_last_step(tmp_path, start_daemon, monkeypatch, stock):
    class Fails(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 4:
                raise OSError("the host is gone")

    monkeypatch.setenv("ZEROD_ADDRESS", start_daemon().address)
    named = config_of(2, zerod={"job": "run"})
    (first := make_trainer(tmp_path, named)).add_callback(Fails)
    with pytest.raises(OSError, match="the host is gone"):
        first.train()
    first.engine.close()
    (second := make_trainer(tmp_path, named)).train()
    assert second.engine.resumed and len(logged(second, "loss")) == 6
    assert error_of(second.model.state_dict(), stock) < 1e-4


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_dataset_that_draws_as_dropout_does_is_read_again_exactly_or_with_a_warning(
    tmp_path, start_daemon, monkeypatch, caplog, is_damaged
):
    class Drawing(torch.utils.data.IterableDataset):
        def __iter__(self):
            left = list(TRAIN)
            while left:
                yield left.pop(int(torch.randint(len(left), ())))

    class Fails(transformers.TrainerCallback):
        def __init__(self, step):
            self._step = step

        def on_step_end(self, args, state, control, **_):
            if state.global_step == self._step:
                raise OSError("the host is gone")

    def train(config, failing_step=None):
        """An epoch has five steps."""
        model, sizes = make_model(attention_dropout=0.2), {"copies": 2, "max_steps": 10}
        trainer = make_trainer(tmp_path, config, model, **sizes)
        trainer.train_dataset = Drawing()
        trainer.add_callback(Fails(failing_step))
        try:
            trainer.train()
        finally:
            if config is not None:
                trainer.engine.close()
        return model.state_dict()

    monkeypatch.setenv("ZEROD_ADDRESS", start_daemon().address)
    expected, named = train(None), config_of(2, zerod={"job": "run"})
    for step in (3, 4, 8):
        with pytest.raises(OSError, match="the host is gone"):
            train(named, step)
    if is_damaged:
        journal = tmp_path / "_zerod" / "rank0-odd-epoch.jsonl"
        journal.write_bytes(journal.read_bytes()[:-1])
    is_exact = distance(train(named), expected, make_model().state_dict()) < 1e-4
    assert is_exact != is_damaged
    assert ("may repeat or miss samples" in caplog.text) == is_damaged


def test_a_finished_job_is_extended_only_from_a_checkpoint(tmp_path, start_daemon, monkeypatch):
    monkeypatch.setenv("ZEROD_ADDRESS", start_daemon().address)
    named = config_of(2, zerod={"job": "run"})
    (first := make_trainer(tmp_path, named, max_steps=1, save_strategy="steps")).train()
    first.engine.close()
    with pytest.raises(zerod.ConfigError, match="at step 1, but its Trainer has finished a short"):
        (refused := make_trainer(tmp_path, named)).train()
    refused.engine.close()
    (longer := make_trainer(tmp_path, named)).train(resume_from_checkpoint=True)
    assert longer.state.global_step == longer.engine.global_steps == 6


def loop(accelerator, model, optimizer, scheduler, loader, spikes=()):
    norms = []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                norms.append(float(accelerator.clip_grad_norm_(model.parameters(), 0.9)))
            if not accelerator.sync_gradients or len(norms) not in spikes:
                optimizer.step()
                scheduler.step()
            optimizer.zero_grad()
    return norms


def prepare(accelerator):
    model = make_model()
    optimizer = calm_adamw(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = torch.utils.data.DataLoader(TRAIN, batch_size=2)
    optimizer, model, scheduler, loader = accelerator.prepare(optimizer, model, scheduler, loader)
    return accelerator, model, optimizer, scheduler, loader


def _loop_twice(state, address, out, is_stock):
    os.environ["ZEROD_ADDRESS"] = address
    options = {"cpu": True, "gradient_accumulation_steps": 2}
    if is_stock:
        parts = prepare(accelerate.Accelerator(**options))
    else:
        parts = prepare(zerod.hf.Accelerator(config=config_of(3), **options))
    norms = loop(*parts, spikes=[2])
    if not is_stock:
        parts[0].save_state(out)
        loop(*parts)
        parts[0].wait_for_everyone()
        parts[0].load_state(out)
    return norms + loop(*parts), parts[0].unwrap_model(parts[1]).state_dict()


def test_a_loop_on_two_ranks_matches_accelerate_with_ddp(launch, clusters, tmp_path):
    """It ends in a short window, drops a step after seeing its norm, and goes back to a state."""
    (norms, weights), (expected_norms, expected) = (
        together(launch(2), _loop_twice, clusters[2], tmp_path, is_stock)[1]
        for is_stock in (False, True)
    )
    assert norms == pytest.approx(expected_norms, rel=1e-4) and len(norms) == 6
    assert distance(weights, expected, make_model().state_dict()) < 1e-4


def test_dummies_and_a_plugin_take_the_configurations_sections():
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config_of(2) | copy.deepcopy(SECTIONS))
    accelerator = zerod.hf.Accelerator(cpu=True, deepspeed_plugin=plugin)
    model = make_model()
    with pytest.raises(zerod.ConfigError, match="remove the section, or pass accelerate's dummy"):
        accelerator.prepare(model, calm_adamw(model))
    dummy = zerod.hf.DummyOptim(model.parameters(), 1e-2, 0.1, betas=(0.9, 0.999), eps=1e-4)
    schedule = zerod.hf.DummyScheduler(dummy, total_num_steps=5, warmup_num_steps=2)
    batches = [make_batch(step) for step in range(4)]
    loop(accelerator, *accelerator.prepare(model, dummy, schedule), batches)

    plain = make_model()
    optimizer = calm_adamw(plain)
    schedule = WarmupDecayLR(optimizer, 5, warmup_max_lr=1e-2, warmup_num_steps=2)
    loop(accelerate.Accelerator(cpu=True), plain, optimizer, schedule, batches)
    assert distance(model.state_dict(), plain.state_dict(), make_model().state_dict()) < 1e-4


def test_an_accelerator_clips_in_every_way_that_accelerate_does():
    states = []
    for make in (zerod.hf.Accelerator, accelerate.Accelerator):
        accelerator, model, optimizer, *_ = prepare(make(cpu=True))
        accelerator.backward(model(**make_batch(0)).loss)
        accelerator.clip_grad_norm_(model.lm_head.parameters(), 0.01)
        accelerator.clip_grad_norm_(model.parameters(), 1, norm_type=1)
        accelerator.clip_grad_value_(model.parameters(), 1e-4)
        optimizer.step()
        states.append(model.state_dict())
    assert distance(*states, make_model().state_dict()) < 1e-4


@pytest.mark.parametrize(("own", "state"), [({}, "int8"), ({"state": "bf16"}, "bf16")])
def test_an_8_bit_adamw_is_the_daemons_adamw_with_int8_state(tmp_path, own, state):
    options = {"max_steps": 3, "learning_rate": 1e-3}
    named = make_trainer(tmp_path, config_of(2, zerod=own), optim="adamw_bnb_8bit", **options)
    named.train()
    assert named.engine._connection.schema.job_rules[0][0] == "adam"
    assert named.engine._config.state == state


def test_an_accelerator_refuses_a_second_optimizer():
    accelerator, model, *_ = prepare(zerod.hf.Accelerator(cpu=True))
    with pytest.raises(zerod.ConfigError, match="one model with one optimizer"):
        accelerator.prepare(calm_adamw(model))


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("paged_adamw_32bit", "adam"),
        ("lion_32bit", "lion"),
        ("rmsprop_bnb_32bit", "rmsprop"),
        ("adafactor", "assign"),
        ("schedule_free_adamw", "assign"),
    ],
)
def test_an_optim_name_gets_a_daemons_rule_where_the_math_is_the_same(tmp_path, name, rule):
    options = {"optim": name, "max_steps": 3, "learning_rate": 1e-3}
    ours = make_trainer(tmp_path, config_of(2), **options)
    ours.train()
    assert ours.engine._connection.schema.job_rules[0][0] == rule
    stock = make_trainer(tmp_path, **options)
    stock.train()
    assert error_of(ours.model.state_dict(), stock) < 1e-2
