"""Loading a pretrained model that no trainer can hold.

transformers does the loading, so it alone decides what is renamed, converted, tied, kept in fp32
and newly initialized. It is merely given the files' large tensors unread.
"""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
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
from transformers.integrations import deepspeed as deepspeed_integration

from zerod._base.logs import log
from zerod._base.replacing import replacing
from zerod._compat.deferring import Init
from zerod._compat.parameters import label
from zerod._compat.transformers.unread import UnreadTensor
from zerod._model import lazy
from zerod._model.deferred import MIN_ELEMENTS, Deferred, DeferredStore, Recipe
from zerod._weights.from_files import recipe_for
from zerod.errors import ConfigError

# safetensors has had this since 0.8.
_READS_UNMAPPED = "backend" in (getattr(safe_open, "__text_signature__", None) or "")
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
_REFUSED = {
    **dict.fromkeys(
        ("device_map", "device_mesh", "distributed_config", "tp_plan", "tp_size"),
        "the engine decides where the weights are",
    ),
    "gguf_file": "such a file cannot be read a tensor at a time",
}


def from_pretrained(
    model_class: Any, name: str | os.PathLike[str], /, *args: Any, **options: Any
) -> Any:
    """Returns what `model_class.from_pretrained` returns for the same arguments.

    Large parameters stay in their safetensors files until an engine uploads them, one at a time.
    A quantized model is loaded as usual, since each rank must hold its quantized weights.
    """
    if _is_quantized(name := os.fspath(name), options):
        return model_class.from_pretrained(name, *args, **options)
    for option, reason in _REFUSED.items():
        if options.get(option) is not None:
            raise ConfigError(f"zerod.hf.from_pretrained does not take {option}=: {reason}")
    return _load_unread(model_class.from_pretrained, name, *args, **options)


def load_at_stage3(load: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Takes the place of transformers' own way, in which rank 0 reads the whole model."""
    name = args[0] if args else options.get("pretrained_model_name_or_path")
    is_placed = any(options.get(option) is not None for option in _REFUSED)
    if name is None or is_placed or _is_quantized(os.fspath(name), options):
        return load(*args, **options)
    options.pop("pretrained_model_name_or_path", None)
    with _without_deepspeed():
        loaded = _load_unread(load, name, *args[1:], **options)
    label(*(loaded[0] if isinstance(loaded, tuple) else loaded).parameters())
    return loaded


def build_at_stage3(build: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Every rank notes how the weights are initialized, so that none has to keep their values."""
    if modeling_utils._is_quantized or modeling_utils._is_ds_init_called:
        return build(*args, **options)
    with _without_deepspeed(), Init():
        return build(*args, **options)


def _without_deepspeed() -> AbstractContextManager[None]:
    return replacing(deepspeed_integration, _hf_deepspeed_config_weak_ref=None)


def _load_unread(load: Callable[..., Any], name: Any, /, *args: Any, **options: Any) -> Any:
    loading = _Loading(may_map=not options.get("disable_mmap"))
    replaced: dict[str, object] = {"safe_open": loading.open}
    if _READS_UNMAPPED:  # transformers itself would read the whole of a file that it must not map.
        options.pop("disable_mmap", None)
        replaced["_is_on_hf_mount"] = lambda _: False
    with (
        replacing(modeling_utils, **replaced),
        register_module_parameter_registration_hook(loading.defer_parameter),
        register_module_buffer_registration_hook(_read_buffer),
    ):
        result = load(name, *args, **options)
    loading.store.clear()
    if not loading.has_opened_a_file:
        log.warning("%s is loaded whole on each rank, since it has no safetensors to map", name)
    return result


def _is_quantized(name: str, options: dict[str, Any]) -> bool:
    if isinstance(config := options.get("config") or name, PreTrainedConfig):
        values = config.to_dict()
    else:
        hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
        values = PreTrainedConfig.get_config_dict(config, **hub)[0]
    parts = options, values, values.get("text_config") or {}
    return any(part.get("quantization_config") is not None for part in parts)


class _Loading:
    """What one call of `from_pretrained` reads files and makes parameters with."""

    def __init__(self, may_map: bool) -> None:
        self.store = DeferredStore()
        self.has_opened_a_file = False
        self._may_map = may_map
        self._is_on_hf_mount = getattr(modeling_utils, "_is_on_hf_mount", lambda _: False)

    def open(self, path: str, *args: Any, **kwargs: Any) -> "_File":
        self.has_opened_a_file = True
        is_unmapped = _READS_UNMAPPED and (not self._may_map or self._is_on_hf_mount(path))
        options: dict[str, Any] = {"backend": "pread"} if is_unmapped else {}
        recipes = partial(recipe_for, Path(path).absolute(), **options)
        return _File(recipes, safe_open(path, *args, **kwargs | options))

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

    def __init__(self, recipes: Callable[[str, torch.dtype], Recipe], file: Any) -> None:
        self._recipes = recipes
        self._file = file

    def get_slice(self, key: str) -> "_Slice":
        return _Slice(partial(self._recipes, key), self._file.get_slice(key))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._file.__exit__(*failure)


class _Slice:
    """One tensor of a file. Indexing reads it only if it is small."""

    def __init__(self, recipe_as: Callable[[torch.dtype], Recipe], stored: Any) -> None:
        self._recipe_as = recipe_as
        self._stored = stored

    def __getitem__(self, index: Any) -> Any:
        shape = self._stored.get_shape()
        if math.prod(shape) < MIN_ELEMENTS:
            return self._stored[index].clone()  # Otherwise it would keep the file mapped.
        dtype = modeling_utils.str_to_torch_dtype[self._stored.get_dtype()]
        form = torch.empty(shape, dtype=dtype, device="meta")
        return UnreadTensor.make(form, self._recipe_as(dtype))[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stored, name)
