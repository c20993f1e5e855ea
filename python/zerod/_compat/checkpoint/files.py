"""Finding a checkpoint's files, and unpickling them without running their code."""

import re
from argparse import Namespace
from contextlib import suppress
from pathlib import Path, PosixPath
from typing import Any

import torch
from torch import serialization

from zerod._compat.checkpoint import stand_ins
from zerod.errors import CheckpointError

_MAX_TAG_BYTES = 4096


def find_checkpoint(directory: str, tag: str, prefers_universal: bool) -> Path | None:
    """Returns the checkpoint that is meant, or None if there is none or it is zerod's own."""
    root = Path(directory)
    latest, universal = (_read_tag(root / name) for name in ("latest", "latest_universal"))
    if not tag and latest and not _is_deepspeeds(root / latest) and (root / latest).exists():
        return None
    tag = tag or (universal if universal and (prefers_universal or not latest) else latest)
    return root / tag if tag and _is_deepspeeds(root / tag) else None


def ranked_files(path: Path, kind: str) -> list[Path]:
    """Returns the files of "model" or "optim" states, by data-parallel rank."""
    pattern = re.compile(rf"(?:(?:bf16_)?zero_pp_rank_(\d+)_)?mp_rank_00_{kind}_states\.pt")
    matches = [(pattern.fullmatch(file.name), file) for file in path.iterdir()]
    ranks = sorted((int(match[1] or 0), file) for match, file in matches if match)
    for expected, (rank, file) in enumerate(ranks):
        if rank > expected:
            raise CheckpointError(f"it lacks the {kind} states of rank {expected}")
        if rank < expected:
            raise CheckpointError(f"it has two files for rank {rank}, one of them {file.name}")
    return [file for _, file in ranks]


def load(path: Path) -> Any:
    """Maps the file's tensors. PyTorch's restricted unpickler calls only stand-ins."""
    try:
        with serialization.safe_globals([Namespace, PosixPath]):
            unknown = serialization.get_unsafe_globals_in_checkpoint(path)
            with serialization.safe_globals(stand_ins.choose(path, unknown)):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except OSError as error:
        raise CheckpointError(f"cannot read {path.name}: {error.strerror}") from None
    except Exception as error:
        # PyTorch's own message begins by advising to turn the restriction off.
        lines = str(error.__context__ or error).strip().splitlines() or [type(error).__name__]
        raise CheckpointError(f"cannot read {path.name}: {lines[0][:300]}") from None


def _read_tag(path: Path) -> str:
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_MAX_TAG_BYTES).decode().strip()
    return ""


def _is_deepspeeds(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return not (path / "manifest.json").exists() and any(path.glob("*_states.pt"))
    return False
