"""Trainer's `checkpoint-N` folders.

Trainer writes `trainer_state.json` last, so a folder without it is from a save that was cut short.
"""

import json
import math
import re
from pathlib import Path

from accelerate.utils import gather_object
from transformers.trainer import TRAINER_STATE_NAME

from zerod._base.logs import log
from zerod._checkpoint.storage import Storage
from zerod.errors import CheckpointError, ConfigError

_ENGINE_MARKS = ("latest", "latest_universal")


def has_engine_state(folder: str) -> bool:
    return any(Path(folder, name).exists() for name in _ENGINE_MARKS)


def mark_incomplete(folder: Path) -> None:
    """Unmarks a folder before a save, so that an earlier save is not taken for this one."""
    for name in (TRAINER_STATE_NAME, *_ENGINE_MARKS):
        (folder / name).unlink(missing_ok=True)


def newest_complete(
    output_dir: str, of_any_node: bool = False, step_timeout_s: float = math.inf
) -> str:
    """Returns the newest complete folder, or raises a ValueError as the stock Trainer does."""
    storage = Storage(output_dir, step_timeout_s)
    entries = storage.call(lambda: list(Path(output_dir).glob("*")))
    matches = (re.fullmatch(r"checkpoint-(\d+)", each.name) for each in entries)
    newest: list[tuple[int, str]] = []
    for step, name in sorted(((int(m[1]), m[0]) for m in matches if m), reverse=True):
        if storage.call(is_complete, folder := Path(output_dir, name)):
            newest.append((step, name))
            break
        where = " on this node" if of_any_node else ""
        log.warning("%s is passed over%s, since its save did not finish", folder, where)
    if of_any_node:
        newest = gather_object(newest)
    if not newest:
        raise ConfigError(f"{output_dir} has no complete checkpoint to resume from")
    return str(Path(output_dir, max(newest)[1]))


def best_named_by(folder: str) -> str | None:
    """Returns the best model's checkpoint, as a complete folder names it."""
    state = json.loads(Path(folder, TRAINER_STATE_NAME).read_bytes())
    best: str | None = state.get("best_model_checkpoint")
    return best


def check_complete(folder: str) -> None:
    if not is_complete(Path(folder)):
        raise CheckpointError(
            f"{folder} has no whole {TRAINER_STATE_NAME}, so it is not a complete checkpoint; "
            "resume_from_checkpoint=True takes the newest one that is"
        )


def is_complete(folder: Path) -> bool:
    """Errors other than a missing or cut file are raised, since the checkpoint may be sound."""
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return True
