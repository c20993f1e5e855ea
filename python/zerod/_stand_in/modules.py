"""The modules of `deepspeed`, and what zerod has for each of their names."""

import re
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

import zerod
from zerod import accelerator, checkpointing, comm, ops, runtime, utils, zero
from zerod._cli import launcher
from zerod._compat import helpers, leaf_modules, offloading, zero_to_fp32
from zerod._compat.deferring import InitOfStandIn
from zerod._compat.initialize import initialize_unedited, tp_model_init
from zerod._compat.lacking import advice_for
from zerod._updates.state_view import StateView


def _public(*modules: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for module in modules for name in module.__all__}


def _named(*objects: Any) -> dict[str, Any]:
    return {each.__name__: each for each in objects}


def _wraps_no_constructor(*_: object, **__: object) -> NoReturn:
    """transformers replaces it for a while. Only DeepSpeed's own `zero.Init` would call it."""
    raise NotImplementedError("zerod's zero.Init does not wrap PyTorch's constructors")


class _ByState(type):
    def __instancecheck__(cls, optimizer: object) -> bool:
        return isinstance(getattr(optimizer, "state", None), StateView)


class _OfAnEngine(metaclass=_ByState):
    """An engine returns the script's own optimizer, and no wrapper of a class of its own."""


_CONFIG = _named(helpers.DeepSpeedConfig) | {"DeepSpeedConfigError": zerod.ConfigError}
_LOGGING = {"logger": utils.logger, "log_dist": utils.log_dist}
_OPTIMIZER = dict.fromkeys(("DeepSpeedOptimizer", "ZeROOptimizer"), _OfAnEngine)
_ZERO = _public(zero) | {"Init": InitOfStandIn}
_OPTIMIZER_NAMES = "adagrad adam adamw lamb lion muon onebit_adam onebit_lamb"
_TOP = _named(
    zerod.add_config_arguments,
    zerod.DeepSpeedEngine,
    zerod.get_accelerator,
    zerod.init_distributed,
    zerod.init_inference,
    tp_model_init,
)

_NAMES: dict[str, dict[str, Any]] = {
    "": _TOP | _CONFIG | _LOGGING | _OPTIMIZER | {"initialize": initialize_unedited, "dist": comm},
    "accelerator": _public(accelerator),
    "accelerator.real_accelerator": _public(accelerator),
    "checkpoint.utils": _named(helpers.clone_tensors_for_torch_save),
    "checkpointing": _public(checkpointing),
    "comm": _public(comm),
    "compression.helper": _named(helpers.recursive_getattr, helpers.recursive_setattr),
    "launcher.runner": {"DEEPSPEED_ENVIRONMENT_NAME": ".deepspeed_env", "main": launcher.main},
    "module_inject.layers": _named(helpers.GatherReplacedLayerParams),
    "moe.layer": {},
    "moe.utils": _named(
        helpers.has_moe_layers,
        helpers.is_moe_param,
        helpers.split_params_into_different_moe_groups_for_optimizer,
    ),
    **{f"ops.{name}": _public(getattr(ops, name)) for name in ops.__all__},
    "ops.adam.cpu_adam": _public(ops.adam),
    "ops.adam.fused_adam": _public(ops.adam),
    "runtime": _named(helpers.DeepSpeedConfig) | _OPTIMIZER,
    "runtime.activation_checkpointing.checkpointing": _public(checkpointing),
    "runtime.base_optimizer": _OPTIMIZER,
    "runtime.config": _CONFIG
    | {f"{name.upper()}_OPTIMIZER": name.replace("_", "") for name in _OPTIMIZER_NAMES.split()},
    "runtime.dataloader": _named(helpers.RepeatingLoader),
    "runtime.engine": _public(runtime.engine),
    "runtime.lr_schedules": _public(runtime.lr_schedules),
    "runtime.utils": _named(helpers.see_memory_usage, helpers.set_random_seed),
    "runtime.zero": _ZERO,
    "runtime.zero.offload_config": _named(
        offloading.OffloadDeviceEnum, offloading.OffloadStateTypeEnum
    ),
    "runtime.zero.partition_parameters": _public(accelerator)
    | _ZERO
    | {"zero_wrapper_for_fp_tensor_constructor": _wraps_no_constructor},
    "utils": _public(utils),
    "utils.logging": _LOGGING,
    "utils.z3_leaf_module": _public(leaf_modules),
    "utils.zero_to_fp32": _public(zero_to_fp32) | _named(zero_to_fp32.main),
    "zero": _ZERO,
}
# `python -m` runs these, which call their package's `main`.
_PROGRAMS = [f"{path}.__main__" for path, names in _NAMES.items() if "main" in names]
_MODULES = {
    f"deepspeed.{path}"[: end.start()]
    for path in (*_NAMES, *_PROGRAMS)
    for end in re.finditer(r"\.|$", f"deepspeed.{path}")
}


def has(name: str) -> bool:
    return name in _MODULES


def check(name: str) -> None:
    """Python also comes here for a name that `from deepspeed... import` has not found."""
    if not has(name):
        # With `name=`, Python would put its own message in the place of this one.
        raise ModuleNotFoundError(_lacks(name))


def fill(module: ModuleType, version: str) -> None:
    def find(name: str) -> Any:
        path = f"{module.__name__}.{name}"
        if path in _MODULES:
            return import_module(path)
        if module.__name__ == "deepspeed.comm" and hasattr(comm, name) and name[0] != "_":
            return getattr(comm, name)
        raise AttributeError(_lacks(path))

    contents = _NAMES.get(module.__name__.partition(".")[2], {})
    # A later import of such a module would put it in the place of the function of its name.
    for path in _MODULES & {f"{module.__name__}.{name}" for name in contents}:
        import_module(path)
    vars(module).update(contents, __getattr__=find)
    if module.__name__ == "deepspeed":
        numbers = map(int, re.findall(r"\d+", version))
        names = "__version_major__", "__version_minor__", "__version_patch__"
        vars(module).update(zip(names, numbers, strict=True), __version__=version, version=version)
        module.__file__ = zerod.__file__


def _lacks(path: str) -> str:
    return f"zerod is standing in for DeepSpeed, and has no {path}; {advice_for(path)}"
