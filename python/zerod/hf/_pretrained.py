"""Loading a pretrained model that no trainer can hold.

transformers does the loading, so it alone decides what is renamed, converted, tied, kept in fp32
and newly initialized. It is merely given the files' large tensors unread.
"""

import math
import os
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from transformers import PreTrainedConfig, modeling_utils

from zerod._base.logs import log
from zerod._model import lazy
from zerod._model.deferred import MIN_ELEMENTS, Deferred, DeferredStore
from zerod._weights.from_files import recipe_for
from zerod.errors import ConfigError
from zerod.hf._replacing import replacing
from zerod.hf._unread import UnreadTensor

_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
_REFUSED = {
    **dict.fromkeys(
        ("device_map", "device_mesh", "distributed_config", "tp_plan", "tp_size"),
        "the engine decides where the weights are",
    ),
    **dict.fromkeys(("gguf_file", "quantization_config"), "quantized models are not supported"),
}


def from_pretrained(
    model_class: Any, name: str | os.PathLike[str], /, *args: Any, **options: Any
) -> Any:
    """Returns what `model_class.from_pretrained` returns for the same arguments.

    Large parameters stay in their safetensors files until an engine uploads them, one at a time.
    """
    _check_supported(name := os.fspath(name), options)
    loading = _Loading()
    with (
        replacing(modeling_utils, safe_open=loading.open),
        register_module_parameter_registration_hook(loading.defer_parameter),
        register_module_buffer_registration_hook(_read_buffer),
    ):
        result = model_class.from_pretrained(name, *args, **options)
    loading.store.clear()
    if not loading.has_opened_a_file:
        log.warning("%s is loaded whole on each rank, since it has no safetensors to map", name)
    return result


def _check_supported(name: str, options: dict[str, Any]) -> None:
    for option, reason in _REFUSED.items():
        if options.get(option) is not None:
            raise ConfigError(f"zerod.hf.from_pretrained does not take {option}=: {reason}")
    if isinstance(config := options.get("config") or name, PreTrainedConfig):
        values = config.to_dict()
    else:
        hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
        values = PreTrainedConfig.get_config_dict(config, **hub)[0]
    if any(part.get("quantization_config") for part in (values, values.get("text_config") or {})):
        raise ConfigError(f"{name} is quantized, which zerod does not support")


class _Loading:
    """What one call of `from_pretrained` reads files and makes parameters with."""

    def __init__(self) -> None:
        self.store = DeferredStore()
        self.has_opened_a_file = False

    def open(self, path: str, *args: Any, **kwargs: Any) -> "_File":
        self.has_opened_a_file = True
        return _File(Path(path).absolute(), safe_open(path, *args, **kwargs))

    def defer_parameter(self, module: nn.Module, name: str, given: nn.Parameter) -> Any:
        """Returns the parameter that the module gets in place of an unread one."""
        if not isinstance(given, UnreadTensor):
            return None
        parameter = nn.Parameter(torch.empty(0, dtype=given.dtype), given.requires_grad)
        backing = Deferred(f"{type(module).__name__}.{name}", self.store, given.read)
        lazy.make_lazy(parameter, backing, given.shape, given.dtype)
        lazy.guard_state_dict(module)
        return _with_marks_of(given, parameter)


def _read_buffer(module: nn.Module, name: str, given: torch.Tensor | None) -> Any:
    return _with_marks_of(given, given.read()) if isinstance(given, UnreadTensor) else None


def _with_marks_of(given: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """transformers marks what it has loaded, so as not to initialize it."""
    vars(tensor).update({key: mark for key, mark in vars(given).items() if "_hf_" in key})
    return tensor


class _File:
    """An open safetensors file whose slices are `_Slice`s."""

    def __init__(self, path: Path, file: Any) -> None:
        self._path = path
        self._file = file

    def get_slice(self, key: str) -> "_Slice":
        return _Slice(self._path, key, self._file.get_slice(key))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._file.__exit__(*failure)


class _Slice:
    """One tensor of a file. Indexing reads it only if it is small."""

    def __init__(self, path: Path, key: str, stored: Any) -> None:
        self._path = path
        self._key = key
        self._stored = stored

    def __getitem__(self, index: Any) -> Any:
        shape = self._stored.get_shape()
        if math.prod(shape) < MIN_ELEMENTS:
            return self._stored[index].clone()  # Otherwise it would keep the file mapped.
        dtype = modeling_utils.str_to_torch_dtype[self._stored.get_dtype()]
        form = torch.empty(shape, dtype=dtype, device="meta")
        return UnreadTensor.make(form, recipe_for(self._path, self._key, dtype))[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stored, name)
