"""Points a model's parameters at the tensors of safetensors files."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from zerod._model import lazy
from zerod._model.deferred import MIN_ELEMENTS, Deferred, DeferredStore, Recipe
from zerod._model.tensors import walk
from zerod._weights.released import JobBacking
from zerod.errors import CheckpointError, ConfigError

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"


def load(model: nn.Module, path: Path, strict: bool) -> tuple[list[str], list[str]]:
    stored = _list_stored(path)
    # transformers saves a base model without the prefix that it has under a head.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    entries: dict[int, list[tuple[str, nn.Module, str, torch.Tensor]]] = {}
    for entry in walk(model):
        entries.setdefault(id(entry[3]), []).append(entry)
    matches, missing, used = [], [], set()
    for same in entries.values():
        names, value = [entry[0] for entry in same], same[0][3]
        if isinstance(lazy.backing_of(value), JobBacking):
            raise ConfigError("load_safetensors comes before zerod.initialize")
        keys = [key for key in names if key in stored]
        others = (key for name in names for key in (name.removeprefix(prefix), prefix + name))
        keys = keys or [key for key in others if key in stored]
        if not keys:
            missing.append(names[0])
            continue
        used.update(keys)
        for key in keys:
            file, shape = stored[key]
            if shape != list(value.shape):
                raise CheckpointError(
                    f"{key} is {shape} in {file}, but {list(value.shape)} in the model"
                )
        recipe, *twins = (recipe_for(stored[key][0], key, value.dtype) for key in keys)
        for key, twin in zip(keys[1:], twins, strict=True):
            if not torch.equal(recipe(), twin()):
                raise CheckpointError(
                    f"the model ties {key} to {keys[0]}, but they differ in {path}; give each a "
                    "parameter of its own, or load the model with zerod.hf.from_pretrained"
                )
        matches.append((same, recipe))
    unexpected = [key for key in stored if key not in used]
    if missing and (strict or not matches):
        instead = (
            f", and has {_some(unexpected)} instead; if transformers renames these as it loads, "
            "save them again with save_original_format=False"
        )
        raise CheckpointError(f"{path} lacks {_some(missing)}{instead if unexpected else ''}")

    store = DeferredStore()
    for same, recipe in matches:
        name, _, _, value = same[0]
        if not isinstance(value, nn.Parameter):
            values = recipe()
            for _, owner, attribute, _ in same:
                owner._buffers[attribute] = values
        elif value.numel() < MIN_ELEMENTS or not (value.is_meta or lazy.backing_of(value)):
            _fill(value, recipe())
        else:
            lazy.make_lazy(value, Deferred(name, store, recipe), value.shape, value.dtype)
            for _, owner, _, _ in same:
                lazy.guard_state_dict(owner)
    return missing, unexpected


def recipe_for(path: Path, key: str, dtype: torch.dtype, **options: Any) -> Recipe:
    """`options` are for `safe_open`. The recipe raises CheckpointError if the file has changed."""
    return partial(_read, path, _identity(path), key, dtype, **options)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _fill(parameter: nn.Parameter, values: torch.Tensor) -> None:
    if parameter.is_meta:
        lazy.make_plain(parameter, values)
    else:
        parameter.detach().copy_(values)


def _list_stored(path: Path) -> dict[str, tuple[Path, list[int]]]:
    """Returns each tensor's file and shape."""
    if path.is_dir():
        path /= _INDEX if (path / _INDEX).exists() else _SINGLE
    stored = {}
    files = [path]
    try:
        if path.suffix == ".json":
            names = set(json.loads(path.read_bytes())["weight_map"].values())
            files = [path.parent / name for name in sorted(names)]
        for path in files:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    stored[key] = path.absolute(), list(file.get_slice(key).get_shape())
    except (AttributeError, KeyError, OSError, SafetensorError, TypeError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {type(error).__name__}: {error}") from error
    return stored


def _identity(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read(
    path: Path, identity: tuple[int, int, int], key: str, dtype: torch.dtype, **options: Any
) -> torch.Tensor:
    """The file is mapped afresh each time, so that its pages do not pile up in this process."""
    try:
        if _identity(path) != identity:
            raise CheckpointError(f"{path} has changed since the model was loaded from it")
        with safe_open(path, "pt", **options) as file:
            values: torch.Tensor = file.get_tensor(key).to(dtype, copy=True)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot read {key} from {path}: {error}") from error
    return values
