"""`init_inference`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from zerod._base.logs import enable, report_no_effect
from zerod._compat.deepspeed_engine import DeepSpeedEngine
from zerod._compat.initialize import ConfigSource, initialize, start_engine
from zerod._config.reading import read
from zerod._engine.engine import open_engines
from zerod.errors import ConfigError

_DTYPES = {
    torch.float16: ("fp16", "half", "float16"),
    torch.bfloat16: ("bf16", "bfloat16"),
    torch.float32: ("fp32", "float", "float32"),
}
_NO_EFFECT = """enable_cuda_graph max_out_tokens max_tokens min_out_tokens min_tokens replace_method
    return_tuple triton_autotune keep_module_on_host base_dir"""
_INJECTION = (
    "replace_with_kernel_inject kernel_inject injection_policy injection_dict use_triton "
    "injection_policy_tuple"
)


def init_inference(
    model: nn.Module, config: ConfigSource | None = None, **kwargs: Any
) -> DeepSpeedEngine:
    """Returns an engine without an optimizer, in evaluation mode. The default dtype is fp16."""
    given = dict(read(config or {}))
    if clashes := [key for key in given.keys() & kwargs.keys() if given[key] != kwargs[key]]:
        raise ConfigError(f"{clashes[0]} is both in config= and an argument; keep one")
    given |= kwargs
    dtype = _dtype(given.pop("dtype", torch.float16))
    split = given.pop("tensor_parallel", None) or given.pop("tp", None) or {}
    size = max(given.pop("mp_size", 1), split.get("tp_size", 1) if split.get("enabled", 1) else 1)
    settings = {
        "fp16": {"enabled": dtype == torch.float16},
        "bf16": {"enabled": dtype == torch.bfloat16},
        "tensor_parallel": {"autotp_size": size},
        "zero_optimization": given.pop("zero", None),
        "zerod": given.pop("zerod", None),
    }
    asked = [key for key, value in given.items() if _is_on(value)]
    asked += [f"tensor_parallel.{key}" for key in ("mpu", "tp_group") if split.get(key)]
    for key in asked:
        if key in _INJECTION.split():
            raise ConfigError(f"{key} asks for kernel injection; remove it, and use torch.compile")
        if key not in _NO_EFFECT.split():
            raise ConfigError(f"init_inference does not support {key}; remove it")
    enable()
    report_no_effect(tuple(asked))
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model= must be a torch.nn.Module, not {type(model).__name__}")
    if dtype == torch.float32:
        model.float()
    if size > 1 or (settings["zero_optimization"] or {}).get("stage") == 3:
        engine = initialize(model=model, config=settings)[0].eval()
    else:  # As in DeepSpeed, one rank may call it alone, and each keeps its own weights.
        earlier = [e for e in open_engines() if e.module is model and e.optimizer is None]
        engine = start_engine(model, settings, None, predecessors=earlier, is_local=True).eval()
    engine.config = getattr(model, "config", None)  # For a script that takes it for the model.
    engine.zerod_control.attach_model(engine)  # For a script that keeps only `engine.module`.
    return engine


def _is_on(value: object) -> bool:
    return bool(value.get("enabled", value) if isinstance(value, Mapping) else value)


def _dtype(given: object) -> torch.dtype:
    for dtype, names in _DTYPES.items():
        if str(given).lower().removeprefix("torch.") in names:
            return dtype
    raise ConfigError(f"dtype is {given}: expected fp16, bf16 or fp32")
