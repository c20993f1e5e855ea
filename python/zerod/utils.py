"""DeepSpeed's `utils`."""

import logging
from collections.abc import Sequence

import torch

from zerod import comm
from zerod._base.logs import enable
from zerod._base.logs import log as logger
from zerod._compat.helpers import RepeatingLoader, recursive_getattr, recursive_setattr
from zerod._compat.leaf_modules import (
    get_z3_leaf_modules,
    set_z3_leaf_module,
    set_z3_leaf_modules,
    set_z3_leaf_modules_by_name,
    set_z3_leaf_modules_by_suffix,
    unset_z3_leaf_modules,
    z3_leaf_module,
)
from zerod._engine.control import Control
from zerod._engine.engine import open_engines
from zerod._model.tensors import JobTensor
from zerod._native import Kind
from zerod.comm import is_initialized
from zerod.errors import ConfigError

__all__ = [
    "RepeatingLoader",
    "get_z3_leaf_modules",
    "is_initialized",
    "log_dist",
    "logger",
    "recursive_getattr",
    "recursive_setattr",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "set_z3_leaf_module",
    "set_z3_leaf_modules",
    "set_z3_leaf_modules_by_name",
    "set_z3_leaf_modules_by_suffix",
    "unset_z3_leaf_modules",
    "z3_leaf_module",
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


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    """A copy of the step's gradient so far, as the mean of all trainers, for which it waits.

    With fp16 it is multiplied by the loss scale, and `safe_set_full_grad` takes it so.
    """
    return _read(param, "gradient")


def safe_set_full_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    """Sets the master and the weights. All trainers call it, as they do the next two."""
    _write(param, "master", value)


def safe_set_full_optimizer_state(
    param: torch.Tensor, value: torch.Tensor, optim_state_key: str
) -> None:
    _write(param, optim_state_key, value)


def safe_set_full_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    _write(param, "gradient", value)


def _find(parameter: torch.Tensor, slot: str) -> tuple[Control, JobTensor] | None:
    for engine in open_engines():
        tensor = engine.zerod_control.select([parameter]).get(id(parameter))
        if tensor is not None and (slot == "master" or tensor.kind is Kind.TRAINABLE):
            return engine.zerod_control, tensor
    return None


def _read(parameter: torch.Tensor, slot: str) -> torch.Tensor | None:
    found = _find(parameter, slot)
    if found is None or (values := found[0].read(found[1], slot)) is None:
        return None
    return values.to(parameter.device, torch.float32 if values.is_floating_point() else None)


def _write(parameter: torch.Tensor, slot: str, values: torch.Tensor) -> None:
    if (found := _find(parameter, slot)) is None:
        raise ConfigError(f"no engine has a {slot} for this tensor")
    found[0].write(found[1], slot, values)
