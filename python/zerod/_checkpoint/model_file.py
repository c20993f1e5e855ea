"""A model's weights as one file."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from threading import Event
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from zerod._checkpoint.storage import Storage
from zerod._model.lazy import backing_of, copy_of
from zerod.errors import CheckpointError


def whole_state(
    model: nn.Module, without_frozen: bool, whole_of: Callable[[torch.Tensor], torch.Tensor]
) -> dict[str, Any]:
    """Returns the model's `state_dict()` as plain tensors in main memory."""
    state = model.state_dict(keep_vars=True)  # So that only what is saved is fetched.
    if without_frozen:
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if not parameter.requires_grad:
                state.pop(name, None)
    plain: dict[int, torch.Tensor] = {}
    for name, value in list(state.items()):
        if isinstance(value, torch.Tensor):
            if id(value) not in plain:
                whole = whole_of(value)
                plain[id(value)] = (copy_of(whole) if backing_of(whole) else whole.detach()).cpu()
            state[name] = plain[id(value)]
    return state


def write_state(state: dict[str, Any], path: Path, step_timeout_s: float) -> None:
    """Writes the file durably, and replaces `path` only once it is complete."""
    given_up = Event()
    try:
        Storage(path.parent, step_timeout_s).call(_write, state, path, given_up)
    finally:
        given_up.set()


def _write(state: dict[str, object], path: Path, given_up: Event) -> None:
    temporary = path.with_name(f"{path.name}.zerod-{secrets.token_hex(8)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if path.suffix == ".safetensors":
                temporary.touch()
                mode = temporary.stat().st_mode  # The umask's, which safetensors would narrow.
                save_file(_untied(state), temporary, {"format": "pt"})
                temporary.chmod(mode)
            else:
                with temporary.open("wb") as file:
                    torch.save(state, file)
            _sync(temporary)
            if not given_up.is_set():  # Otherwise a later save may have written it.
                temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
        _sync(path.parent)
    except (OSError, RuntimeError, SafetensorError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CheckpointError(f"cannot write {path}: {cause}") from error


def _untied(state: dict[str, object]) -> dict[str, torch.Tensor]:
    """Copies tied and strided tensors, since safetensors accepts neither."""
    storages: set[int] = set()
    result = {}
    for name, tensor in state.items():
        if not isinstance(tensor, torch.Tensor):
            raise CheckpointError(f"{name} is no tensor, so safetensors cannot hold it")
        storage = tensor.untyped_storage().data_ptr()
        result[name] = (tensor.clone() if storage in storages else tensor).contiguous()
        storages.add(storage)
    return result


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
