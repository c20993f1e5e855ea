"""The attributes by which scripts know a stage-3 parameter, and whether to gather it."""

from collections.abc import Callable
from enum import Enum
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parameter import is_lazy

from zerod._model.lazy import LazyTensor, backing_of


class ZeroParamStatus(Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def _status(parameter: torch.Tensor) -> ZeroParamStatus:
    backing = backing_of(parameter)
    is_here = backing is None or backing.exposed is not None
    return ZeroParamStatus.AVAILABLE if is_here else ZeroParamStatus.NOT_AVAILABLE


def _share_of(elements: int) -> int:
    return -(-elements // (dist.get_world_size() if dist.is_initialized() else 1))


_ATTRIBUTES: dict[str, Callable[[torch.Tensor], object]] = {
    "ds_id": id,
    "ds_status": _status,
    "ds_shape": torch.Tensor.size,
    "ds_numel": torch.Tensor.numel,
    "ds_active_sub_modules": lambda _: set(),
    "partition_numel": lambda parameter: partial(_share_of, parameter.numel()),
}


def label(*parameters: torch.Tensor) -> None:
    """Labels those that stay in memory. Lazy ones have the labels as properties."""
    for parameter in parameters:
        if backing_of(parameter) is None and not is_lazy(parameter):
            vars(parameter).update({name: get(parameter) for name, get in _ATTRIBUTES.items()})
            vars(parameter)["__getstate__"] = partial(_unlabelled, vars(parameter))


def _unlabelled(state: dict[str, object]) -> dict[str, object]:
    """Returns the attributes to pickle, since `torch.load` would refuse a `ZeroParamStatus`."""
    return {key: state[key] for key in state.keys() - {"__getstate__", *_ATTRIBUTES}}


for _name, _get in _ATTRIBUTES.items():
    setattr(LazyTensor, _name, property(_get))
