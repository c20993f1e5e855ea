"""The cases of deepspeed_script.py, and its runs under the installed DeepSpeed and under zerod."""

import json
import os
import runpy
import sys
from argparse import Namespace
from pathlib import Path

import torch

SCRIPT = Path(__file__).with_name("deepspeed_script.py")
_ADAM = {"lr": 0.02, "eps": 1e-6, "weight_decay": 0.1, "torch_adam": True}
SCHEDULES = {
    "WarmupLR": {"warmup_min_lr": 0.002, "warmup_num_steps": 4},
    "WarmupDecayLR": {
        "total_num_steps": 7,
        "warmup_max_lr": 0.03,
        "warmup_num_steps": 3,
        "warmup_type": "linear",
    },
    "WarmupCosineLR": {"total_num_steps": 8, "warmup_num_steps": 3, "warmup_min_ratio": 0.1},
    "OneCycle": {
        "cycle_min_lr": 0.005,
        "cycle_max_lr": 0.03,
        "cycle_first_step_size": 2,
        "cycle_second_step_size": 3,
        "decay_lr_rate": 0.5,
        "decay_step_size": 2,
    },
}


def _case(stage, schedule="WarmupDecayLR", zero=None, more=None, **rest):
    config = {
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 2.0,
        "optimizer": {"type": "AdamW", "params": _ADAM},
        "scheduler": {"type": schedule, "params": SCHEDULES[schedule]},
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 20,
            "reduce_bucket_size": 500,
            "allgather_bucket_size": 500,
            **(zero or {}),
        },
        "zero_allow_untested_optimizer": True,
    }
    return {"config": config | (more or {}), **rest}


_FP16 = {"fp16": {"enabled": True, "initial_scale_power": 6, "loss_scale_window": 2}}
_BF16 = {"bf16": {"enabled": True}}
_SGD = {"optimizer": {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9, "dampening": 0.2}}}
_ADAGRAD = {"optimizer": {"type": "Adagrad", "params": {"lr": 0.1, "lr_decay": 0.1}}}

COMPARED = {f"{name}-{stage}": _case(stage, name) for name in SCHEDULES for stage in (1, 2, 3)}
COMPARED["two-backwards-3"] = _case(3, more={"train_batch_size": 4}, twice=True)
# One step() for all backwards, and a scheduler that the script steps.
COMPARED |= {f"as-lightning-{stage}": _case(stage, as_lightning=True) for stage in (1, 2, 3)}
COMPARED["fp16"] = _case(2, more=_FP16, steps=16, overflows=[1, 2, 3, 9, 12, 13])
SAVED = {
    "stage1": _case(1, save={}, pickles=True),
    "stage2": _case(2, "OneCycle", save={}),
    "stage3": _case(3, "WarmupCosineLR", save={}),
    "sub-groups": _case(3, zero={"sub_group_size": 50}, save={}),
    "reordered": _case(
        2, zero={"round_robin_gradients": True, "parameter_alignment": True}, save={}
    ),
    "elastic": _case(2, zero={"elastic_checkpoint": True}, save={}),
    "without-frozen": _case(3, save={"exclude_frozen_parameters": True}),
    "sgd": _case(2, more=_SGD, save={}),
    "adagrad": _case(2, more=_ADAGRAD, save={}),
    "bf16-3": _case(3, more=_BF16, save={}),
    "bf16-1": _case(1, more=_BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}, save={}),
    "scaled": _case(2, more=_FP16, overflows=[1, 2], save={}),
}
UNPARTITIONED = {"stage0": _case(0, save={})}
UNIVERSAL = ("stage2", "stage3", "sub-groups")
_CYCLE = {"cycle_min_lr": [0.1, 0.2], "cycle_max_lr": 1, "cycle_first_step_size": 7}
FOLLOWED = {
    f"alone-{number}": {"type": kind, "params": params}
    for number, (kind, params) in enumerate(
        [
            ("WarmupLR", {}),
            ("WarmupLR", {"warmup_num_steps": 1, "warmup_max_lr": [0.3, 0.1]}),
            (
                "WarmupDecayLR",
                {"total_num_steps": 30, "warmup_num_steps": 9, "warmup_min_lr": 1e-4},
            ),
            ("WarmupDecayLR", {"total_num_steps": 3, "warmup_num_steps": 9}),
            (
                "WarmupCosineLR",
                {"total_num_steps": 30, "warmup_num_steps": 9, "warmup_type": "linear"},
            ),
            ("WarmupCosineLR", {"total_num_steps": 5, "warmup_num_steps": 5, "cos_min_ratio": 0.3}),
            ("OneCycle", _CYCLE),
            ("OneCycle", _CYCLE | {"cycle_first_stair_count": 3, "cycle_second_step_size": 12}),
            ("OneCycle", _CYCLE | {"cycle_second_stair_count": 2, "cycle_momentum": False}),
            (
                "OneCycle",
                _CYCLE
                | {
                    "cycle_second_step_size": 0,
                    "decay_step_size": 4,
                    "decay_mom_rate": 0.01,
                    "decay_lr_rate": 0.2,
                },
            ),
            ("LRRangeTest", {"lr_range_test_step_size": 6}),
            ("LRRangeTest", {"lr_range_test_step_size": 6, "lr_range_test_staircase": True}),
        ]
    )
}


def run_script(trainers, package, cases, out):
    """Returns what rank 0 saw."""
    text = SCRIPT.read_text()
    if package == "zerod":
        text = text.replace("import deepspeed\n", "import zerod as deepspeed\n")
    (out / "script.py").write_text(text)
    (out / "cases.json").write_text(json.dumps(cases))
    for trainer in trainers:
        trainer.submit(_run, package, out)
    for trainer in trainers:
        trainer.result(timeout_s=240)
    return torch.load(out / "seen.pt", weights_only=True)


def _run(_, package, out):
    if package == "deepspeed":
        os.environ |= {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": "2"}
        del sys.modules["deepspeed"]
        import deepspeed

        # It would first compile a faster all-reduce, for a minute.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # It asks for fp16 instructions, without which PyTorch is merely slower.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    sys.argv = ["script.py", str(out / "cases.json"), str(out), "--deepspeed"]
    runpy.run_path(str(out / "script.py"), run_name="__main__")


def convert_to_universal(_, source, target):
    """In a process that has run the script under DeepSpeed."""
    from deepspeed.checkpoint import ds_to_universal
    from deepspeed.ops.op_builder import AsyncIOBuilder

    # Where libaio is installed, it would first compile its own I/O, for minutes.
    AsyncIOBuilder.is_compatible = lambda *_, **__: False
    workers = {"num_extract_workers": 1, "num_merge_workers": 1}
    options = {"keep_temp_folder": False, "strict": True, "inject_missing_state": True}
    folders = {"input_folder": str(source), "output_folder": str(target)}
    ds_to_universal.main(Namespace(**folders, **workers, **options))


def script_names():
    """Its model and its data, without running it."""
    text = SCRIPT.read_text().replace("import deepspeed\n", "import zerod as deepspeed\n")
    names = {"__name__": "deepspeed_script"}
    exec(compile(text, str(SCRIPT), "exec"), names)
    return Namespace(**names)
