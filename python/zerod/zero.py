"""Building, reading and changing a model that is too large to hold. The names are DeepSpeed's."""

import os
from collections.abc import Iterable
from contextlib import ContextDecorator, ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from zerod._compat.parameters import ZeroParamStatus
from zerod._engine.engine import open_engines
from zerod._model import lazy
from zerod._model.deferred import MIN_ELEMENTS, Deferred, DeferredStore
from zerod._weights import from_files
from zerod.errors import ConfigError

__all__ = ["GatheredParameters", "Init", "Mismatches", "ZeroParamStatus", "load_safetensors"]

# DeepSpeed's, for how it would partition. `zerod.initialize` decides all of that.
_IDLE_ARGUMENTS = {
    "config",
    "config_dict_or_path",
    "data_parallel_group",
    "mem_efficient_linear",
    "pin_memory",
    "remote_device",
}


class Init(ContextDecorator):
    """Parameters that are made within it hold no memory until `zerod.initialize` uploads them.

    They get the very values that they would get without it. `dtype` is the default one meanwhile.
    """

    def __init__(
        self, *, enabled: bool = True, dtype: torch.dtype | None = None, **others: Any
    ) -> None:
        for name, value in others.items():
            if name not in _IDLE_ARGUMENTS and value is not None:
                raise ConfigError(f"zerod.zero.Init does not take {name}=")
        self._enabled = enabled
        self._dtype = dtype
        self._entered: list[ExitStack] = []

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            if self._enabled:
                store = DeferredStore()
                undo.callback(store.clear)
                if self._dtype is not None:
                    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
                    torch.set_default_dtype(self._dtype)
                undo.enter_context(
                    register_module_parameter_registration_hook(lambda *args: _defer(store, *args))
                )
            self._entered.append(undo.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.pop().close()


def _defer(store: DeferredStore, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    is_whole = is_plain and parameter.is_contiguous() and parameter.storage_offset() == 0
    if is_whole and parameter.is_cpu and parameter.numel() >= MIN_ELEMENTS:
        values = parameter.data
        backing = Deferred(f"{type(module).__name__}.{name}", store)
        try:
            lazy.make_lazy(parameter, backing, parameter.shape, parameter.dtype)
        except RuntimeError:  # Something else holds it, so its memory would stay anyway.
            return
        backing.keep(values)
    if lazy.backing_of(parameter) is not None:
        lazy.guard_state_dict(module)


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
        params: torch.Tensor | Iterable[torch.Tensor],
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        listed = [params] if isinstance(params, torch.Tensor) else list(params) if enabled else []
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
            self._jobless = [item for item in others if lazy.backing_of(item) is not None]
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
            # A new job takes rank 0's values anyway.
            for parameter in self._jobless if self._modifier_rank else ():
                dist.broadcast(parameter.data, self._modifier_rank)
