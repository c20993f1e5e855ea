"""DeepSpeed's `utils`."""

import logging
from collections.abc import Sequence

import torch
from torch import nn

from zerod import comm
from zerod._base.logs import enable
from zerod._base.logs import log as logger
from zerod._engine.engine import open_engines
from zerod._native import Kind

__all__ = [
    "log_dist",
    "logger",
    "safe_get_full_fp32_param",
    "safe_get_full_optimizer_state",
    "set_z3_leaf_modules",
]


def log_dist(message: str, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    """Logs on those ranks, where -1 means all."""
    enable()
    if not comm.is_initialized() or {-1, comm.get_rank()} & set(ranks or ()):
        logger.log(level, "%s", message)


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    """A copy of its whole master, or None if no engine has it. One rank may call it alone."""
    return _read(param, "master")


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    """A copy of one whole slot, such as "exp_avg", or None if it is not trained."""
    return _read(param, optim_state_key)


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Returns those modules. They need no mark: ranks may always run different submodules."""

    def is_named(module: nn.Module, wanted: type | str) -> bool:
        kind = type(module)
        if isinstance(wanted, str):
            return wanted in (kind.__name__, f"{kind.__module__}.{kind.__qualname__}")
        return isinstance(module, wanted)

    found = [m for m in model.modules() if any(is_named(m, each) for each in leaf_module_classes)]
    if raise_if_not_found and not found:
        raise ValueError(f"the model has no module of {leaf_module_classes}")
    return found


def _read(parameter: torch.Tensor, slot: str) -> torch.Tensor | None:
    for engine in open_engines():
        if (tensor := engine.zerod_control.select([parameter]).get(id(parameter))) is None:
            continue
        if slot != "master" and tensor.kind is not Kind.TRAINABLE:
            return None
        values = engine.zerod_control.read(tensor, slot)
        return values.to(parameter.device, torch.float32 if values.is_floating_point() else None)
    return None
