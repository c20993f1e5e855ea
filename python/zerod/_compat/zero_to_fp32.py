"""The fp32 weights of a checkpoint, whether zerod or DeepSpeed has written it."""

import argparse
import io
import json
import os
import stat
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from zerod._base.logs import warn_once
from zerod._base.tagged_json import bytes_of
from zerod._checkpoint import user_state
from zerod._checkpoint.model_file import write_state
from zerod._checkpoint.storage import Storage
from zerod._compat.checkpoint.files import find_checkpoint, ranked_files
from zerod._compat.checkpoint.layouts import read_layout
from zerod._launch.private_daemon import executable
from zerod._native import parse_bytes
from zerod.errors import CheckpointError, StorageTimeout, ZerodError

__all__ = [
    "convert_zero_checkpoint_to_fp32_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "get_model_state_file",
    "get_optim_files",
    "load_state_dict_from_zero_checkpoint",
]

_Path = str | os.PathLike[str]
_TIMEOUT_S = 3600
# Checkpoints keep this text, so the module and its `main` must keep their names.
_SCRIPT = f'''#!/usr/bin/env python3
"""Writes a checkpoint's weights in fp32, if zerod is installed: python zero_to_fp32.py . OUTPUT"""

from {__name__} import *
from {__name__} import main

if __name__ == "__main__":
    main()
'''


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: _Path,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, torch.Tensor]:
    """Without a `tag` it takes the latest. zerod's weights are mapped from a temporary file."""
    if (theirs := find_checkpoint(os.fspath(checkpoint_dir), tag or "", False)) is not None:
        return _read_deepspeeds(theirs, exclude_frozen_parameters)
    folder = Path(checkpoint_dir, tag or _latest(Path(checkpoint_dir)))
    tensors = _manifest(folder)["tensors"]
    with tempfile.TemporaryDirectory(prefix="zerod-") as scratch:
        _export(folder, scratch)
        files = sorted(Path(scratch).glob("*.safetensors"))
        found = {name: values for file in files for name, values in load_file(file).items()}
    state: dict[str, torch.Tensor] = {}
    for tensor in tensors:
        names = tensor["name"], *tensor.get("aliases", ())
        is_excluded = exclude_frozen_parameters and tensor["kind"] == "frozen"
        if not is_excluded and (exported := [name for name in names if name in found]):
            state |= dict.fromkeys(names, found[exported[0]])
    return state


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: _Path,
    output_dir: _Path,
    max_shard_size: str | int | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes `pytorch_model.bin` or `model.safetensors`, or their shards and an index."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters)
    shards: list[dict[str, Any]] = [{}]
    room_bytes = limit_bytes = parse_bytes(str(max_shard_size or "1024TiB"))
    for name, values in state.items():
        if values.nbytes > room_bytes and shards[-1]:
            shards.append({})
            room_bytes = limit_bytes
        shards[-1][name] = values
        room_bytes -= values.nbytes
    stem, suffix = ("model", "safetensors") if safe_serialization else ("pytorch_model", "bin")
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}{f'-{number:05}-of-{len(shards):05}' * (len(shards) > 1)}.{suffix}"
        write_state(shard, Path(output_dir, file), _TIMEOUT_S)
        files |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        total_bytes = sum(values.nbytes for values in state.values())
        index = {"metadata": {"total_size": total_bytes}, "weight_map": files}
        Path(output_dir, f"{stem}.{suffix}.index.json").write_text(json.dumps(index, indent=2))


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: _Path, tag: str | None = None
) -> nn.Module:
    """Moves the model to main memory, and loads the weights that it has."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    model.cpu().load_state_dict(state, strict=False)
    return model


def leave_script(directory: _Path, timeout_s: float) -> None:
    """Puts `zero_to_fp32.py` beside the checkpoints. A failure is only a warning."""

    def write(path: Path) -> None:
        path.write_text(_SCRIPT)
        with suppress(OSError):  # Some file systems have no modes.
            path.chmod(path.stat().st_mode | stat.S_IXUSR)

    try:
        Storage(directory, timeout_s).call(write, Path(directory, "zero_to_fp32.py"))
    except (OSError, StorageTimeout) as error:
        warn_once(f"the checkpoints have no zero_to_fp32.py: {error}")


def main() -> None:
    """This is `python -m deepspeed.utils.zero_to_fp32`, and a checkpoint's own script."""
    parser = argparse.ArgumentParser(prog="zero_to_fp32", description=__doc__)
    parser.add_argument("checkpoint_dir")
    parser.add_argument("output_dir")
    parser.add_argument("--max_shard_size", default="5GB")
    parser.add_argument("--safe_serialization", action="store_true")
    parser.add_argument("-t", "--tag")
    parser.add_argument("--exclude_frozen_parameters", action="store_true")
    parser.add_argument("-d", "--debug", action="store_true", help="has no effect")
    options = vars(parser.parse_args())
    del options["debug"]
    try:
        convert_zero_checkpoint_to_fp32_state_dict(**options)
    except ZerodError as error:
        parser.exit(1, f"zero_to_fp32: {error}\n")


# Lightning passes what the next two return to `torch.load`, to get its own state back. A folder of
# zerod's has no such files, so they are made in memory, with just what is read of them.


def get_optim_files(checkpoint_dir: _Path) -> list[Any]:
    if files := ranked_files(Path(checkpoint_dir), "optim"):
        return list(map(str, files))
    return [_as_file({"optimizer_state_dict": {"zero_stage": 2}})]


def get_model_state_file(checkpoint_dir: _Path, zero_stage: int) -> Any:
    folder = Path(checkpoint_dir)
    if files := ranked_files(folder, "model"):
        return str(files[0])
    piece = _manifest(folder)["states"]["user"]
    with safe_open(folder / Path(piece["file"]).name, "pt") as file:
        text = bytes_of(file.get_tensor(piece["key"]))
    return _as_file(user_state.unpack(text, str(folder))[0])


def _read_deepspeeds(folder: Path, without_frozen: bool) -> dict[str, torch.Tensor]:
    layout, state = read_layout(folder, needs_optimizer=False), {}
    buffers = layout.model_state.get("buffer_names") or ()
    for name, stored in layout.tensors.items():
        if "master" in stored.arrays and not (
            without_frozen and stored.group is None and name not in buffers
        ):
            values = stored.arrays["master"]().reshape(stored.shape)
            state[name] = values.float() if values.is_floating_point() else values
    return state | {alias: state[name] for alias, name in layout.owners.items() if name in state}


def _export(source: Path, target: str) -> None:
    flags = "--raw", "--dtype", "float32"
    command = [executable("zeroctl"), "export", *flags, os.path.abspath(source), target]
    result = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_S)
    if result.returncode != 0:
        raise CheckpointError(result.stderr.strip().removeprefix("zeroctl: "))


def _latest(root: Path) -> str:
    """Returns "" if `root` is a checkpoint itself."""
    try:
        return "" if (root / "manifest.json").exists() else (root / "latest").read_text().strip()
    except OSError as error:
        raise CheckpointError(
            f"cannot read {error.filename}: {error.strerror}; pass tag="
        ) from None


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / "manifest.json").read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{folder} is not a checkpoint: {error}") from None
    return manifest


def _as_file(state: dict[str, Any]) -> io.BytesIO:
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return file
