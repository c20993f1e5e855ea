"""What a program finds under the name `deepspeed` while zerod stands in."""

import importlib.util
import pkgutil
import runpy
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch import nn

import zerod
from models import stage3
from oracle import Language, make_config
from processes import run

# What transformers, accelerate, TRL, Lightning, OpenRLHF and DeepSpeed's examples import.
USED = """
    initialize init_distributed init_inference add_config_arguments get_accelerator tp_model_init
    DeepSpeedEngine DeepSpeedConfig accelerator.get_accelerator checkpointing.configure
    checkpoint.utils.clone_tensors_for_torch_save comm.barrier comm.destroy_process_group
    comm.get_local_rank comm.get_rank comm.get_world_size comm.init_distributed comm.is_initialized
    compression.helper.recursive_getattr compression.helper.recursive_setattr
    launcher.runner.DEEPSPEED_ENVIRONMENT_NAME module_inject.layers.GatherReplacedLayerParams
    moe.layer moe.utils.split_params_into_different_moe_groups_for_optimizer
    ops.adagrad.DeepSpeedCPUAdagrad ops.adam.DeepSpeedCPUAdam ops.adam.FusedAdam
    ops.lion.DeepSpeedCPULion runtime.base_optimizer.DeepSpeedOptimizer
    runtime.config.LAMB_OPTIMIZER runtime.config.ONEBIT_LAMB_OPTIMIZER
    runtime.engine.DeepSpeedEngine runtime.lr_schedules.VALID_LR_SCHEDULES
    runtime.utils.set_random_seed runtime.zero.offload_config.OffloadDeviceEnum
    runtime.zero.offload_config.OffloadStateTypeEnum
    runtime.zero.partition_parameters.ZeroParamStatus
    runtime.zero.partition_parameters.get_accelerator
    runtime.zero.partition_parameters.zero_wrapper_for_fp_tensor_constructor
    utils.RepeatingLoader utils.is_initialized utils.logger utils.logging.logger
    utils.safe_get_full_grad utils.set_z3_leaf_modules
    utils.zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint
    utils.zero_to_fp32.get_model_state_file utils.zero_to_fp32.get_optim_files
    zero.GatheredParameters zero.Init zero.register_external_parameter
"""
# What they use of an engine, of its optimizer and of a stage-3 parameter.
MEMBERS = """
    backward step save_checkpoint load_checkpoint device destroy gradient_accumulation_steps
    train_micro_batch_size_per_gpu fp16_enabled get_global_grad_norm lr_scheduler config compile
    local_rank zero_grad set_gradient_accumulation_boundary no_sync zero_optimization_stage
    empty_partition_cache get_lr get_mom steps_per_print wall_clock_breakdown bfloat16_enabled
    is_gradient_accumulation_boundary _zero3_consolidated_16bit_state_dict module_state_dict
    _consolidated_16bit_state_dict zero_gather_16bit_weights_on_model_save offload_states
    reload_states tput_timer optimizer_name data_parallel_group optimizer.overflow
    optimizer.cur_scale optimizer.offload_states optimizer.check_overflow optimizer.optimizer
    optimizer.quantize_nontrainable_params optimizer.parameter_offload.forward_hooks
    optimizer.parameter_offload.backward_hooks
    optimizer.parameter_offload._register_deepspeed_module
    optimizer.parameter_offload.module.ds_external_parameters head.weight.ds_numel head.weight.ds_id
    head.weight.ds_shape head.weight.ds_status head.weight.ds_active_sub_modules
    head.weight.partition_numel
"""


@pytest.fixture
def deepspeed(monkeypatch):
    """The stand-in's import hook, in this process."""
    hook = Path(zerod.__file__).parent / "_stand_in" / "path" / "sitecustomize.py"
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(sys, "path", [*sys.path, str(hook.parent)])
    monkeypatch.delitem(sys.modules, "deepspeed")
    runpy.run_path(str(hook))
    yield importlib.import_module("deepspeed")
    if torch.distributed.is_initialized():  # Like DeepSpeed, the stand-in starts a group.
        torch.distributed.destroy_process_group()
    for name in [name for name in sys.modules if name.partition(".")[0] == "deepspeed"]:
        del sys.modules[name]


def test_every_name_that_frameworks_use_is_an_attribute_and_can_be_imported(deepspeed):
    for path in USED.split():
        found = pkgutil.resolve_name(f"deepspeed:{path}")
        module, _, name = f"deepspeed.{path}".rpartition(".")
        exec(f"from {module} import {name} as imported", names := {})
        assert names["imported"] is found, path
    assert deepspeed.DeepSpeedEngine is zerod.DeepSpeedEngine
    assert deepspeed.runtime.config.ONEBIT_LAMB_OPTIMIZER == "onebitlamb"
    assert (deepspeed.__version_major__, deepspeed.__version_minor__) == (0, 20)


def test_an_engine_has_every_member_that_frameworks_use(deepspeed, clusters):
    config = stage3() | {"zerod": {"address": clusters[1]}}
    with closing(deepspeed.initialize(model=Language(), config=config)[0]) as engine:
        for path in MEMBERS.split():
            owner, _, name = f"engine.{path}".rpartition(".")
            assert hasattr(eval(owner, {"engine": engine}), name), path


def test_a_function_is_not_hidden_by_the_module_of_its_name(deepspeed):
    module = importlib.import_module("deepspeed.utils.z3_leaf_module")
    assert deepspeed.utils.z3_leaf_module is module.z3_leaf_module


@pytest.mark.parametrize(
    "statement, name, alternative",
    [
        ("import deepspeed.pipe", "pipe", "use stage 3"),
        ("from deepspeed import PipelineModule", "PipelineModule", "use stage 3"),
        ("from deepspeed.moe.layer import MoE", "moe.layer.MoE", "keep all experts"),
        ("deepspeed.moe.layer.MoE", "moe.layer.MoE", "keep all experts"),
        ("from deepspeed.utils import groups", "utils.groups", "checkpoint activations"),
        ("deepspeed.DeepSpeedTransformerLayer", "DeepSpeedTransformerLayer", "torch.compile"),
        ("import deepspeed.runtime.sequence_parallel", "runtime.sequence_parallel", "checkpoint"),
        ("import deepspeed.ops.sparse_attention", "ops.sparse_attention", "torch.compile"),
        ("deepspeed.replace_transformer_layer", "replace_transformer_layer", "torch.compile"),
        ("import deepspeed.runtime.data_pipeline", "runtime.data_pipeline", "own loader"),
        ("import deepspeed.runtime.domino", "runtime.domino", "autotp_size"),
        ("from deepspeed.comm import unheard_of", "comm.unheard_of", "docs/migration.md"),
    ],
)
def test_a_name_that_is_lacking_is_named_with_its_alternative(
    deepspeed, statement, name, alternative
):
    kind = ImportError if "import" in statement else AttributeError
    with pytest.raises(kind, match=rf"has no deepspeed\.{name}; .*{alternative}"):
        exec(statement, {"deepspeed": deepspeed})


def test_a_probe_for_a_module_that_is_lacking_finds_none(deepspeed):
    assert importlib.util.find_spec("deepspeed.pipe") is None
    assert importlib.util.find_spec("deepspeed.ops.adam.cpu_adam") is not None


def test_only_an_engines_optimizer_is_deepspeeds(deepspeed, attach):
    assert isinstance(attach(Language()).optimizer, deepspeed.DeepSpeedOptimizer)
    assert not isinstance(torch.optim.SGD(Language().parameters()), deepspeed.DeepSpeedOptimizer)


def test_init_makes_parameters_in_the_dtype_of_its_configuration(deepspeed):
    with deepspeed.zero.Init(config_dict_or_path={"bf16": {"enabled": True}}):
        assert nn.Linear(80, 80).weight.dtype == torch.bfloat16
    with deepspeed.zero.Init(config_dict_or_path={"bf16": {"enabled": "auto"}}):
        assert nn.Linear(80, 80).weight.dtype == torch.float32


def test_a_split_is_found_in_a_model_that_was_wrapped_since(deepspeed):
    wrapped = nn.Sequential(deepspeed.tp_model_init(Language(), 2, torch.float32))
    with pytest.raises(zerod.ConfigError, match="autotp_size is 2, which does not divide"):
        deepspeed.initialize(model=wrapped, config={})


def test_a_checkpoint_has_a_script_that_needs_no_stand_in(deepspeed, clusters, tmp_path):
    config = make_config(zerod={"address": clusters[1]})
    engine = deepspeed.initialize(model=Language(), config=config)[0]
    (script := tmp_path / "zero_to_fp32.py").write_text("DeepSpeed's own, from an earlier run")
    with closing(engine):
        engine.save_checkpoint(tmp_path)
        expected = dict(engine.full_state_dict())
    result = run(sys.executable, script.name, ".", "out", "--debug", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    imported = runpy.run_path(str(script))["get_fp32_state_dict_from_zero_checkpoint"]
    for state in (torch.load(tmp_path / "out" / "pytorch_model.bin"), imported(tmp_path)):
        torch.testing.assert_close(state, expected, rtol=0, atol=0)


def test_zero_to_fp32_has_a_command_line(deepspeed, attach, tmp_path, monkeypatch):
    engine = attach(Language())
    engine.save_checkpoint(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), str(tmp_path / "out")])
    runpy.run_module("deepspeed.utils.zero_to_fp32", run_name="__main__")
    written = torch.load(tmp_path / "out" / "pytorch_model.bin")
    torch.testing.assert_close(written, dict(engine.full_state_dict()), rtol=0, atol=0)
