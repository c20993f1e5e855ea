"""DeepSpeed's small helpers, which need no engine."""

import copy
import os
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from operator import attrgetter
from typing import Any, Self

import torch
from torch import nn

from zerod._base.logs import enable, log
from zerod._config import load_config
from zerod._config.reading import read
from zerod._engine.engine import open_engines
from zerod._launch.ranks import Launch
from zerod._model.lazy import copy_of
from zerod._native import format_bytes
from zerod.accelerator import get_accelerator
from zerod.errors import ConfigError


class RepeatingLoader:
    """Iterates over `loader` again and again."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self.data_iter: Iterator[Any] = iter(loader)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return next(self.data_iter)
        except StopIteration:
            self.data_iter = iter(self.loader)
            return next(self.data_iter)


class DeepSpeedConfig:
    """Checks a configuration, and has what scripts read of it before they make an engine."""

    def __init__(self, config: Any, mpu: None = None, mesh_device: None = None) -> None:
        if mpu is not None or mesh_device is not None:
            raise ConfigError("mpu= and mesh_device= are not supported")
        self.world_size = Launch.discover(os.environ).world_size
        checked = load_config(config, world_size=self.world_size, environ=os.environ, has_data=None)
        self._param_dict = dict(read(config))
        self.train_batch_size = checked.train_batch_size
        self.train_micro_batch_size_per_gpu = checked.train_micro_batch_size_per_gpu
        self.gradient_accumulation_steps = checked.gradient_accumulation_steps
        self.gradient_clipping = checked.gradient_clipping
        self.steps_per_print = checked.reports.every_steps or None
        self.zero_optimization_stage, self.zero_enabled = checked.stage, checked.stage > 0
        self.fp16_enabled = checked.dtype == torch.float16
        self.bfloat16_enabled = checked.dtype == torch.bfloat16
        optimizer, scheduler = checked.optimizer, checked.scheduler
        self.optimizer_name = optimizer and optimizer.type.lower()
        self.optimizer_params = optimizer and optimizer.params
        self.scheduler_name = scheduler and scheduler.type
        self.scheduler_params = scheduler and scheduler.params


class GatherReplacedLayerParams:
    """Within it, parameters that tensor parallelism has split are whole, for reading."""

    def __init__(
        self, params: torch.Tensor | Iterable[torch.Tensor], module: nn.Module, enabled: bool = True
    ) -> None:
        listed = [params] if isinstance(params, torch.Tensor) else list(params)
        self._parameters = listed if enabled else []
        self._undo = ExitStack()

    def __enter__(self) -> None:
        for engine in open_engines():
            self._undo.enter_context(engine.zerod_control.showing_whole(self._parameters))

    def __exit__(self, *failure: Any) -> None:
        self._undo.__exit__(*failure)


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Returns `item` with its tensors on `device`, each in memory of its own. Ties are kept."""
    clones: dict[tuple[Any, ...], torch.Tensor] = {}

    def clone(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            is_plain = type(value) in (torch.Tensor, nn.Parameter) and value.layout is torch.strided
            place = (value.data_ptr(), value.stride()) if is_plain and value.numel() else id(value)
            if (key := (place, value.device, value.dtype, value.shape)) not in clones:
                plain = value.detach() if is_plain else copy_of(value)
                clones[key] = plain.to(device, copy=is_plain)
            return clones[key]
        if isinstance(value, dict):
            cloned = copy.copy(value)  # A state dict has `_metadata`.
            cloned.update({key: clone(each) for key, each in value.items()})
            return cloned
        return type(value)(map(clone, value)) if type(value) in (list, tuple) else value

    return clone(item)


def recursive_getattr(model: nn.Module, module_name: str) -> Any:
    return attrgetter(module_name)(model)


def recursive_setattr(model: nn.Module, module_name: str, module: Any) -> None:
    path, _, name = module_name.rpartition(".")
    setattr(recursive_getattr(model, path) if path else model, name, module)


def set_random_seed(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed(seed % 2**32)


def see_memory_usage(message: str, force: bool = False) -> None:
    """Logs rank 0's memory, and its peak since the last call. Without `force` it does nothing."""
    if force and Launch.discover(os.environ).rank == 0:
        enable()
        device = get_accelerator()
        now, peak = map(format_bytes, (device.memory_allocated(), device.max_memory_allocated()))
        log.info("%s: %s in use, and %s at the peak", message, now, peak)
        device.reset_peak_memory_stats()


# Scripts call the next three whether or not their model has DeepSpeed's experts. Here none has.


def has_moe_layers(m: nn.Module) -> tuple[bool, int]:
    return False, 0


def is_moe_param(param: torch.Tensor) -> bool:
    return not getattr(param, "allreduce", True)


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: dict[str, Any] | Iterable[dict[str, Any]], max_group_size: float = 0
) -> list[dict[str, Any]]:
    given = [param_groups] if isinstance(param_groups, dict) else param_groups
    groups = [group | {"params": list(group["params"])} for group in given]
    if any(is_moe_param(parameter) for group in groups for parameter in group["params"]):
        raise ConfigError("parameters that are marked as experts' need expert parallelism")
    return groups
