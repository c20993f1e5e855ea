"""Building, reading and changing a model that is too large to hold. The names are DeepSpeed's."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from zerod._compat.deferring import Init
from zerod._compat.parameters import ZeroParamStatus
from zerod._engine.engine import open_engines
from zerod._model import lazy
from zerod._weights import from_files
from zerod.accelerator import get_accelerator
from zerod.errors import ConfigError

__all__ = [
    "GatheredParameters",
    "Init",
    "Mismatches",
    "ZeroParamStatus",
    "load_safetensors",
    "register_external_parameter",
    "unregister_external_parameter",
]


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Has nothing to do, since a weight is fetched wherever it is used."""


unregister_external_parameter = register_external_parameter


class Mismatches(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def load_safetensors(
    model: nn.Module, path: str | os.PathLike[str], strict: bool = True
) -> Mismatches:
    """Gives a model from `Init` the tensors of a file, an index, or a directory of either.

    Call it before `zerod.initialize`, which reads them one at a time. With `strict`, every tensor
    of the model must be there. A model that does not fit is refused untouched.
    """
    return Mismatches(*from_files.load(model, Path(path), strict))


class GatheredParameters:
    """Within it these parameters have memory, and `.data` is a plain tensor.

    One trainer may read alone. With `modifier_rank` every trainer enters it, and on leaving that
    rank's values become the job's. Otherwise a change goes with the next step, like any edit.
    """

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        is_one = params is None or isinstance(params, torch.Tensor)
        listed: list[Any] = [params] if is_one else list(params or ()) if enabled else []
        listed = [item for item in listed if item is not None]  # As a bias that a layer lacks.
        if not all(isinstance(item, torch.Tensor) for item in listed):
            raise ConfigError("GatheredParameters takes a parameter, or an iterable of them")
        self._parameters = list({id(item): item for item in listed if enabled}.values())
        self._modifier_rank = modifier_rank
        self._entered: list[ExitStack] = []

    def __enter__(self) -> None:
        with ExitStack() as undo:
            others = self._parameters
            for engine in open_engines():
                own = engine.zerod_control.select(others)
                others = [item for item in others if id(item) not in own]
                if own:
                    undo.enter_context(
                        engine.zerod_control.gathering(list(own.values()), self._modifier_rank)
                    )
            for parameter in self._parameters:
                if (backing := lazy.backing_of(parameter)) is not None:
                    backing.expose()
                    undo.callback(backing.conceal)
            self._jobless = [item for item in others if hasattr(item, "ds_id")]
            if self._jobless and self._modifier_rank and not dist.is_initialized():
                raise ConfigError(
                    "before zerod.initialize, a modifier_rank other than 0 needs "
                    "torch.distributed.init_process_group"
                )
            self._entered.append(undo.pop_all())

    def __exit__(self, *failure: Any) -> None:
        undo = self._entered.pop()
        if failure[0] is not None:
            undo.__exit__(*failure)
            return
        with undo:
            has_others = dist.is_initialized() and dist.get_world_size() > 1
            if self._modifier_rank is None or not has_others:
                return
            for parameter in self._jobless:
                values = parameter.data.to(get_accelerator().current_device_name())
                dist.broadcast(values, self._modifier_rank)
                parameter.data.copy_(values)
