"""DeepSpeed's smaller functions and settings, against plain PyTorch."""

import copy
import gc
import itertools
import json
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import zerod
from models import calm_adamw, stage3
from oracle import Dot, Language, Oracle, assert_same, make_config, tokens
from processes import together
from zerod import checkpointing, utils
from zerod._compat import helpers, zero_to_fp32
from zerod._compat.offloading import OffloadDeviceEnum, OffloadStateTypeEnum
from zerod._model import lazy

CONFIGS = {2: stage3() | {"zero_optimization": {"stage": 2}}, 3: stage3()}
DESCEND = {"optimizer": ("SGD", {"lr": 1}), "clip": 0}


def step(engine, batch):
    engine.backward(engine(batch))
    return engine.step()


@pytest.fixture
def saved(attach, tmp_path):
    """The masters of a bf16 run at each of its two checkpoints."""
    engine, states = attach(Language(), stage3() | {"bf16": {"enabled": True}}), []
    for number in range(2):
        step(engine, tokens(number))
        engine.save_checkpoint(tmp_path, client_state={"epoch": number})
        states.append({name: each.float() for name, each in engine.full_state_dict().items()})
    engine.save_checkpoint(tmp_path, "thin", save_latest=False, exclude_frozen_parameters=True)
    return states


def assert_equal(state, expected):
    torch.testing.assert_close(dict(state), dict(expected), rtol=0, atol=0)


def test_zero_to_fp32_reads_the_masters(saved, tmp_path):
    read = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint
    assert_equal(latest := read(tmp_path), saved[1])
    assert latest["head.weight"] is latest["embedding.weight"]
    assert_equal(read(tmp_path, "global_step1"), saved[0])
    trained = {name: each for name, each in saved[1].items() if not name.startswith("frozen")}
    assert_equal(read(tmp_path, exclude_frozen_parameters=True), trained)
    assert_equal(read(tmp_path, "thin"), trained)
    model = zero_to_fp32.load_state_dict_from_zero_checkpoint(Language(seed=1), tmp_path)
    assert_equal(model.state_dict(), saved[1])
    assert torch.load(zero_to_fp32.get_model_state_file(tmp_path / "global_step2", 3))["epoch"] == 1

    with pytest.raises(zerod.CheckpointError, match="absent is not a checkpoint"):
        read(tmp_path, "absent")
    (tmp_path / "latest").unlink()
    with pytest.raises(zerod.CheckpointError, match=r"latest: .*pass tag="):
        read(tmp_path)


def test_zero_to_fp32_writes_one_file_or_shards(saved, tmp_path):
    convert, out = zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict, tmp_path / "out"
    convert(tmp_path, out)
    assert_equal(torch.load(out / "pytorch_model.bin"), saved[1])
    for limit in ("1200KB", 1_200_000):
        convert(tmp_path, out, max_shard_size=limit, safe_serialization=True)
        files = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
        assert_equal({name: load_file(out / file)[name] for name, file in files.items()}, saved[1])
        sizes = [(out / file).stat().st_size for file in set(files.values())]
        assert len(sizes) > 1 and max(sizes) < 1_202_000


@pytest.mark.parametrize("stage", CONFIGS)
def test_the_consolidated_state_is_the_rounded_masters(attach, stage):
    engine = attach(Language(), CONFIGS[stage] | {"bf16": {"enabled": True}})
    step(engine, tokens(0))
    state, masters = engine._zero3_consolidated_16bit_state_dict(), engine.full_state_dict()
    assert_same(state, {name: each.to(state[name].dtype) for name, each in masters.items()})
    assert type(state["head.weight"]) is torch.Tensor
    assert state["head.weight"].dtype == torch.bfloat16
    assert state["head.weight"] is state["embedding.weight"]
    trained = engine._consolidated_16bit_state_dict(exclude_frozen_parameters=True)
    assert state.keys() - trained.keys() == {"frozen.weight", "frozen.bias"}


@pytest.mark.parametrize("stage", CONFIGS)
def test_training_goes_on_after_states_were_offloaded(attach, stage):
    oracle, engine = Oracle(Language(), calm_adamw), attach(Language(), CONFIGS[stage])
    choices = [None, [OffloadStateTypeEnum.lp_params], [OffloadStateTypeEnum.optim_states]]
    for number, include in enumerate(choices):
        (engine.optimizer if number == 2 else engine).offload_states(include, OffloadDeviceEnum.cpu)
        engine.reload_states()
        step(engine, tokens(number))
        oracle.step([tokens(number)])
    assert oracle.error(engine.full_state_dict()) < 1e-4
    with pytest.raises(zerod.ConfigError, match='not to "nvme"'):
        engine.offload_states(device=OffloadDeviceEnum.nvme)
    engine.backward(engine(tokens(0)))
    with pytest.raises(zerod.ZerodError, match="only between two steps"):
        engine.offload_states()


class Recomputed(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.wrap, self.calls = wrap, 0

    def block(self, hidden, *, gate):
        self.calls += 1
        return nn.functional.dropout(self.second(hidden).tanh()) * gate

    def forward(self, seed):
        torch.manual_seed(seed)
        inputs = torch.randn(4, 8)
        return self.wrap(self.block, inputs, gate=self.first(inputs)).square().mean()


@pytest.mark.parametrize("stage, in_cpu", [(2, False), (3, False), (3, True)])
def test_activation_checkpointing_recomputes_the_same_values(attach, monkeypatch, stage, in_cpu):
    monkeypatch.setattr(checkpointing, "_saves_on_cpu", None)
    assert not checkpointing.is_configured()
    checkpointing.configure(None, {"activation_checkpointing": {"cpu_checkpointing": in_cpu}})
    assert checkpointing.is_configured()
    oracle = Oracle(Recomputed(lambda block, *args, **more: block(*args, **more)), calm_adamw)
    engine = attach(Recomputed(checkpointing.checkpoint), CONFIGS[stage])
    for seed in range(3):
        step(engine, seed)
        oracle.step([seed])
    assert (engine.calls, oracle.master.calls) == (6, 3)
    assert oracle.error(engine.full_state_dict()) < 1e-4
    assert checkpointing.checkpoint(lambda x: (x + 1,), torch.tensor(1)) == torch.tensor(2)


@pytest.mark.parametrize("stage", CONFIGS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_torch_autocast_is_pytorchs_with_its_scaler(attach, stage, dtype):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))

    section = {"torch_autocast": {"enabled": True, "dtype": str(dtype)}}
    engine, model = attach(make(), CONFIGS[stage] | section | {"gradient_clipping": 0}), make()
    optimizer = calm_adamw(model)
    scaler = torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)
    for factor in (1, 1e6, 1, 1):
        inputs = torch.randn(4, 8)
        with torch.autocast("cpu", dtype):
            expected = model(inputs)
        scaler.scale(expected.float().square().mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        torch.testing.assert_close(outputs := engine(inputs), expected)
        engine.backward(outputs.float().square().mean() * factor)
        engine.step()
        assert engine.optimizer.loss_scale == scaler.get_scale()
    assert engine.skipped_steps == (dtype == torch.float16)
    assert engine.torch_autocast_enabled() and engine.torch_autocast_dtype() == dtype
    torch.testing.assert_close(engine.full_state_dict(), model.state_dict())


def test_unmanaged_accumulation_leaves_no_boundary_to_set(attach):
    engine = attach(Language(), make_config(managed_gradient_accumulation=False))
    assert not engine.managed_gradient_accumulation()
    with pytest.raises(zerod.ConfigError, match=r"every step\(\) updates"):
        engine.set_gradient_accumulation_boundary(False)


def test_the_batch_size_changes_only_between_steps_and_to_whole_micro_batches(attach):
    engine = attach(
        Dot(w=torch.zeros(1)), make_config(accumulation=2, train_batch_size=6, **DESCEND)
    )
    for size in (0, 4):
        with pytest.raises(zerod.ConfigError, match="expected a multiple of 3"):
            engine.set_train_batch_size(size)
    with pytest.raises(zerod.ConfigError, match="expected at least 1"):
        engine.set_train_micro_batch_size(0)
    assert engine.get_batch_info() == (6, 3, 2)
    engine.set_train_micro_batch_size(5)
    step(engine, {"w": torch.tensor(1.0)})
    with pytest.raises(zerod.ConfigError, match="only between two steps"):
        engine.set_train_batch_size(15)
    step(engine, {"w": torch.tensor(3.0)})
    assert (engine.get_batch_info(), engine.global_samples, engine.w.item()) == ((10, 5, 2), 10, -2)


@pytest.mark.parametrize("stage", CONFIGS)
def test_compile_runs_the_backend_and_trains_the_same(attach, stage):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    oracle, engine = Oracle(Language(), calm_adamw), attach(Language(), CONFIGS[stage])
    assert not engine.is_compiled
    engine.compile(backend=backend, compile_kwargs={"dynamic": False})
    for number in range(3):
        step(engine, tokens(number))
        oracle.step([tokens(number)])
    assert engine.is_compiled and graphs
    assert oracle.error(engine.full_state_dict()) < 1e-4
    with pytest.raises(zerod.ConfigError, match="neither a schedule"):
        engine.compile(schedule=[])


@pytest.mark.parametrize("is_in_the_configuration", [False, True])
def test_the_rate_may_be_a_tensor(attach, tmp_path, is_in_the_configuration):
    decay = {"scheduler": {"type": "ExponentialLR", "params": {"gamma": 0.5}}}

    def start():
        model, options = Dot(w=torch.zeros(1)), {"lr": torch.tensor(0.5)}
        if is_in_the_configuration:
            return attach(model, make_config(optimizer=("SGD", options), clip=0, **decay))
        optimizer = torch.optim.SGD(model.parameters(), **options)
        return attach(model, make_config(optimizer=None, clip=0, **decay), optimizer=optimizer)

    engine = start()
    for _ in range(2):
        step(engine, {"w": torch.ones(1)})
    engine.save_checkpoint(tmp_path)
    engine = start()
    engine.load_checkpoint(tmp_path)
    step(engine, {"w": torch.ones(1)})
    assert (engine.w.item(), engine.get_lr()) == (-0.875, [0.0625])


def test_none_among_gathered_parameters_is_passed_over(attach):
    engine = attach(head := nn.Linear(4, 4, bias=False), stage3())
    with zerod.zero.GatheredParameters([head.weight, head.bias], modifier_rank=0):
        head.weight.data.fill_(2)
    assert torch.equal(engine.full_state_dict()["weight"], torch.full((4, 4), 2.0))


def test_a_plain_loop_records_no_loss(attach, tmp_path):
    monitor = {"enabled": True, "output_path": str(tmp_path), "job_name": "run"}
    engine = attach(Dot(w=torch.zeros(1)), make_config(csv_monitor=monitor, **DESCEND))
    engine({"w": torch.tensor(3.0)}).backward()
    engine.optimizer.step()
    assert {file.name: file.read_text() for file in (tmp_path / "run").iterdir()} == {
        "Train_Samples_lr.csv": "step,lr\n1,1.0\n",
        "Train_Samples_grad_norm.csv": "step,grad_norm\n1,3.0\n",
    }


@pytest.mark.parametrize("section, package", [("wandb", "wandb"), ("comet", "comet_ml")])
def test_a_recorder_that_is_not_installed_is_named(attach, monkeypatch, section, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(zerod.ConfigError, match=f"pip install {package}"):
        attach(Language(), make_config(**{section: {"enabled": True}}))


@pytest.mark.parametrize(
    "arguments, dtype",
    [
        ({}, torch.float16),
        ({"dtype": "bf16", "replace_with_kernel_inject": False}, torch.bfloat16),
        ({"dtype": torch.float32, "quant": {"enabled": False}, "max_tokens": 9}, torch.float32),
        ({"dtype": "fp32", "zero": stage3()["zero_optimization"]}, torch.float32),
    ],
)
def test_init_inference_computes_what_the_model_does(clusters, arguments, dtype):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout())
    model.config, inputs = object(), torch.randn(4, 8, dtype=dtype)
    expected = copy.deepcopy(model).to(dtype).eval()(inputs)
    engine = zerod.init_inference(model, {"zerod": {"address": clusters[1]}}, **arguments)
    try:
        assert engine.optimizer is None and engine.config is model.config
        assert torch.equal(engine(inputs), expected)
    finally:
        engine.close()


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ({"replace_with_kernel_inject": True}, "kernel injection; remove it"),
        ({"config": {"injection_policy": {"Block": "out"}}}, "kernel injection; remove it"),
        ({"dtype": torch.int8}, "expected fp16, bf16 or fp32"),
        ({"checkpoint": "weights.json"}, "does not support checkpoint"),
        ({"quant": {"enabled": True}}, "does not support quant"),
        ({"config": {"dtype": "fp16"}, "dtype": "bf16"}, "dtype is both"),
    ],
)
def test_init_inference_refuses_what_it_would_not_do(arguments, expected):
    with pytest.raises(zerod.ConfigError, match=expected):
        zerod.init_inference(nn.Linear(1, 1), **arguments)


class Split(nn.Module):
    tp_plan = {"up": "colwise", "down": "rowwise"}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, inputs):
        return self.down(self.up(inputs).tanh())


def _infer_in_halves(_, address, inputs, stage):
    options = {"dtype": "fp32", "tensor_parallel": {"tp_size": 2}, "zerod": {"address": address}}
    zero = {"stage": 3, "param_persistence_threshold": 0} if stage == 3 else {}
    model = zerod.init_inference(Split(), zero=zero, **options).module
    gc.collect()
    with helpers.GatherReplacedLayerParams(model.up.weight, model):
        whole = model.up.weight.detach().clone()
    with torch.inference_mode():
        return model(inputs), model.up.weight.shape, whole


@pytest.mark.parametrize("stage", [0, 3])
def test_a_model_that_is_split_for_inference_works_without_its_engine(launch, clusters, stage):
    inputs, model = torch.randn(4, 8), Split()
    for outputs, shape, whole in together(launch(2), _infer_in_halves, clusters[1], inputs, stage):
        torch.testing.assert_close(outputs, model(inputs))
        assert shape == (8, 8) and torch.equal(whole, model.up.weight)


def test_a_repeating_loader_begins_again():
    assert list(itertools.islice(utils.RepeatingLoader([1, 2, 3]), 7)) == [1, 2, 3, 1, 2, 3, 1]
    assert list(utils.RepeatingLoader([])) == []


def test_leaf_modules_are_marked_by_class_name_and_suffix():
    model = Language()
    assert utils.set_z3_leaf_modules(model, ["Sequential", nn.LayerNorm]) == [
        model.block,
        model.norm,
    ]
    assert utils.unset_z3_leaf_modules(model, [nn.LayerNorm]) == [model.norm]
    assert utils.z3_leaf_module(model.block) and not utils.z3_leaf_module(model.block[0])
    assert utils.set_z3_leaf_modules_by_suffix(model, [".2"]) == ([model.block[2]], [])
    found = utils.set_z3_leaf_modules_by_name(model, ["head", "tail"], raise_if_not_found=False)
    assert found == ([model.head], ["tail"])
    assert utils.get_z3_leaf_modules(model) == [model.block, model.block[2], model.head]
    with pytest.raises(ValueError, match="no module of"):
        utils.set_z3_leaf_modules(model, [nn.LSTM])


def test_clones_for_saving_have_their_own_memory_and_keep_their_ties():
    flat = torch.arange(100.0)
    state = {"a": flat[:2], "tied": flat[:2], "more": [flat[2:5], 7]}
    cloned = helpers.clone_tensors_for_torch_save(state)
    assert_equal(cloned, state)
    assert cloned["a"] is cloned["tied"] and cloned["a"].untyped_storage().nbytes() == 8


def test_deepspeed_config_completes_the_batch_sizes():
    config = helpers.DeepSpeedConfig(make_config(3, accumulation=2, train_batch_size=6))
    assert (config.train_micro_batch_size_per_gpu, config.zero_optimization_stage) == (3, 3)
    assert config.optimizer_name == "adamw"


def test_an_attribute_of_a_whole_feature_is_named_with_its_alternative(attach):
    engine = attach(Language())
    for name, advice in {
        "train_batch": "there is no pipeline parallelism",
        "reset_activation_shape": "there is no pipeline parallelism",
        "random_ltd_scheduler": "let the script's own loader",
        "set_data_post_process_func": "let the script's own loader",
    }.items():
        with pytest.raises(AttributeError, match=f"{name}; {advice}"):
            getattr(engine, name)


@pytest.mark.parametrize("stage", CONFIGS)
def test_the_modules_state_is_its_state_dict(attach, stage):
    oracle, engine = Oracle(Language(), calm_adamw), attach(Language(), CONFIGS[stage])
    engine(tokens(0)).backward()
    engine.step()
    oracle.step([tokens(0)])
    assert_equal(state := engine.module_state_dict(), engine.full_state_dict())
    assert oracle.error(state) < 1e-4
    trained = engine.module_state_dict(prefix="m.", keep_vars=True, exclude_frozen_parameters=True)
    assert list(trained) == [f"m.{name}" for name in state if not name.startswith("frozen")]
    assert trained["m.head.weight"] is engine.module.head.weight


def test_quantize_nontrainable_params_only_warns(attach, caplog):
    engine = attach(Language(), stage3())
    engine.optimizer.quantize_nontrainable_params()
    assert "quantize_nontrainable_params does nothing" in caplog.text
    assert_equal(engine.module.state_dict(), Language().state_dict())


@pytest.mark.parametrize(
    "optimizer, expected",
    [
        (("SGD", {"lr": 1, "momentum": 0.8}), 0.8),
        (("AdamW", {"betas": [0.7, 0.9]}), (0.7, 0.9)),
        (("Adagrad", {}), 0),
    ],
)
def test_get_mom_has_each_groups_momentum_or_betas(attach, optimizer, expected):
    engine = attach(Dot(w=torch.zeros(1)), make_config(optimizer=optimizer))
    assert engine.get_mom() == [pytest.approx(expected)]


@pytest.mark.parametrize("stage", [0, 2])
def test_inference_in_mid_training_leaves_the_gradients_to_the_trainer(attach, clusters, stage):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    engine = attach(model, make_config(stage, 1, **DESCEND))
    step(engine, torch.ones(1))
    inference = zerod.init_inference(model, dtype="fp32", zerod={"address": clusters[1]})
    step(engine.train(), torch.ones(1))
    assert inference(torch.ones(1)).item() == -2
    inference.close()


def _infer_alone(state):
    """Rank 0 makes one engine more than rank 1."""
    zerod.init_distributed()
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, state.rank + 1)
    engines = [zerod.init_inference(model, dtype="fp32") for _ in range(2 - state.rank)]
    return engines[-1](torch.ones(1)).item()


def test_an_engine_for_inference_needs_no_other_rank_and_keeps_its_weights(launch):
    assert together(launch(2), _infer_alone) == [1, 2]


def _modify_before_initialize(state):
    zerod.init_distributed()
    means = []
    for modifier in (0, 1):
        with zerod.zero.Init():
            model = nn.Linear(80, 80)
        with zerod.zero.GatheredParameters(list(model.parameters()), modifier_rank=modifier):
            for parameter in model.parameters() if state.rank == modifier else ():
                parameter.data.fill_(0.5)
        means += [parameter.mean().item() for parameter in model.parameters()]
    return means


def test_a_modifiers_values_reach_all_ranks_before_there_is_a_job(launch):
    assert together(launch(2), _modify_before_initialize) == [[0.5] * 4] * 2


def test_init_takes_a_module_that_exists():
    model = nn.Linear(80, 80)
    expected = copy.deepcopy(model.state_dict())
    zerod.zero.Init(module=model)
    assert lazy.backing_of(model.weight) is not None
    assert_same(model.state_dict(), expected)


def test_the_accessors_of_gradients_have_the_loss_scale(attach):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    engine = attach(model, make_config(2, 1, fp16={"enabled": True, "loss_scale": 128}, **DESCEND))
    engine.backward(engine(torch.ones(1).half()))
    assert utils.safe_get_full_grad(model.weight).item() == 128
    utils.safe_set_full_grad(model.weight, torch.tensor(64.0))
    engine.step()
    assert model.weight.item() == -0.5


def test_a_script_records_its_own_values(attach, tmp_path):
    recorder = {"enabled": True, "output_path": str(tmp_path), "job_name": "run"}
    engine = attach(Language(), make_config(csv_monitor=recorder))
    engine.monitor.write_events([("Eval/accuracy", torch.tensor(0.5), 7)])
    engine.close()
    assert (tmp_path / "run" / "Eval_accuracy.csv").read_text().splitlines()[-1] == "7,0.5"


@pytest.mark.parametrize("section", ["reflow", "zenflow"])
def test_files_for_deepspeeds_hidden_updates_get_the_exact_one(attach, caplog, section):
    config = make_config(2, 1)
    plain = attach(Language(), config)
    options = {"update_interval": 4, "topk_ratio": 0.1} if section == "zenflow" else {}
    engine = attach(Language(), config | {"zero_optimization": {"stage": 2, section: options}})
    for each in (plain, engine):
        step(each, tokens(0))
    assert_same(engine.full_state_dict(), plain.full_state_dict())
    assert ("approximation is not needed" in caplog.text) == (section == "zenflow")
