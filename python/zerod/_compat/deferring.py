"""`zero.Init`."""

from contextlib import ContextDecorator, ExitStack
from typing import Any, Self

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from zerod._compat.parameters import label
from zerod._config.reading import read
from zerod._model import lazy
from zerod._model.deferred import MIN_ELEMENTS, Deferred, DeferredStore
from zerod.errors import ConfigError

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
        self,
        module: nn.Module | None = None,
        *,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        **others: Any,
    ) -> None:
        """The parameters of a `module` that exists already give up their memory at once."""
        for name, value in others.items():
            if name not in _IDLE_ARGUMENTS and value is not None:
                raise ConfigError(f"zerod.zero.Init does not take {name}=")
        self._enabled = enabled
        self._dtype = dtype
        self._entered: list[ExitStack] = []
        if enabled and module is not None:
            store = DeferredStore()
            for owner in module.modules():
                for name, parameter in owner.named_parameters(recurse=False):
                    _defer(store, owner, name, parameter)
            store.clear()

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


class InitOfStandIn(Init):
    """Like DeepSpeed's, it makes parameters in the dtype of the configuration that it is given."""

    def __init__(self, *args: Any, dtype: torch.dtype | None = None, **options: Any) -> None:
        document = read(options.get("config_dict_or_path") or options.get("config") or {})
        for section, half in {"fp16": torch.half, "bf16": torch.bfloat16}.items():
            enabled = (document.get(section) or {}).get("enabled")
            if dtype is None and enabled in (True, 1):  # "auto" does not count.
                dtype = half
        super().__init__(*args, dtype=dtype, **options)


def _defer(store: DeferredStore, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    is_whole = is_plain and parameter.is_contiguous() and parameter.storage_offset() == 0
    if is_whole and parameter.is_cpu and parameter.numel() >= MIN_ELEMENTS:
        values = parameter.data
        backing = Deferred(f"{type(module).__name__}.{name}", store)
        try:
            lazy.make_lazy(parameter, backing, parameter.shape, parameter.dtype)
        except RuntimeError:  # Something else holds it, so its memory would stay anyway.
            return label(parameter)
        backing.keep(values)
    if lazy.backing_of(parameter) is not None:
        lazy.guard_state_dict(module)
    label(parameter)
