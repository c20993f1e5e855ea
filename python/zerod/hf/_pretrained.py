"""Loading a pretrained model that no trainer can hold."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, GenerationConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file
from transformers.utils.hub import get_checkpoint_shard_files

from zerod import zero
from zerod._logging import log
from zerod.errors import CheckpointError, ConfigError

_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


def from_pretrained(model_class: Any, name: str | os.PathLike[str], /, **options: Any) -> nn.Module:
    """As `model_class.from_pretrained`, but large parameters stay in their files until an engine
    uploads them, one at a time.

    `options` are `dtype`, `config`, those of the hub, and values for the model's configuration.
    Files that are not safetensors, or whose tensors transformers renames, are loaded whole by it.
    """
    name, rest = os.fspath(name), dict(options)
    hub = {key: rest.pop(key) for key in _HUB_OPTIONS if key in rest}
    dtype, config = rest.pop("dtype", "auto"), rest.pop("config", None)
    building = {
        key: rest.pop(key) for key in ("attn_implementation", "trust_remote_code") if key in rest
    }
    if config is None:
        trust = {"trust_remote_code": building.get("trust_remote_code")}
        config, rest = AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, **hub, **trust, **rest
        )
    if unknown := sorted(rest.keys() - {"name_or_path", "_from_auto", "_commit_hash"}):
        raise ConfigError(f"zerod.hf.from_pretrained does not take {unknown[0]}=")
    if getattr(config, "quantization_config", None) is not None:
        raise ConfigError(f"{name} is quantized, which zerod does not support")
    dtype = (config.dtype or torch.float32) if dtype in ("auto", None) else dtype

    reason = "it has no safetensors"
    if (path := _find_weights(name, hub)) is not None:
        build = getattr(model_class, "from_config", None) or model_class._from_config
        with zero.Init():
            model: nn.Module = build(config, dtype=dtype, **building)
        if (reason := _load(model, path, name)) == "":
            _take_generation_config(model, name, hub)
            return model.eval()
    log.warning("%s is loaded whole on each rank, since %s", name, reason)
    whole: nn.Module = model_class.from_pretrained(name, **options)
    return whole


def _find_weights(name: str, hub: dict[str, Any]) -> Path | None:
    def find(file: str) -> str | None:
        found: str | None = cached_file(
            name, file, _raise_exceptions_for_missing_entries=False, **hub
        )
        return found

    if (single := find(SAFE_WEIGHTS_NAME)) is not None:
        return Path(single)
    if (index := find(SAFE_WEIGHTS_INDEX_NAME)) is not None:
        get_checkpoint_shard_files(name, index, **hub)  # Downloads them beside it.
        return Path(index)
    return None


def _load(model: nn.Module, path: Path, name: str) -> str:
    """Returns why it cannot, if so."""
    try:
        missing, unexpected = zero.load_safetensors(model, path, strict=False)
    except CheckpointError as error:
        return str(error)
    base = {id(p) for p in getattr(model, "base_model", model).state_dict(keep_vars=True).values()}
    own = model.state_dict(keep_vars=True)
    # Only a model for another task than the files' may lack its head.
    classes = {kind.__name__ for kind in type(model).__mro__}
    is_other = classes.isdisjoint(getattr(model.config, "architectures", None) or classes)
    if unexpected and (renamed := [k for k in missing if id(own[k]) in base or not is_other]):
        return f"it has no {renamed[0]} under that name"
    if missing:
        log.warning("%s lacks %s, which are newly initialized", name, ", ".join(missing))
    return ""


def _take_generation_config(model: Any, name: str, hub: dict[str, Any]) -> None:
    if model.can_generate():
        with suppress(OSError):
            model.generation_config = GenerationConfig.from_pretrained(name, **hub)
