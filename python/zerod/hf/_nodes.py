"""Trainer's own files, where each node has its own disk. All ranks call each function."""

import itertools
import uuid
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object
from transformers.trainer import TRAINER_STATE_NAME

from zerod._checkpoint.storage import Storage
from zerod.hf._folders import has_engine_state, is_complete

_PIECE_BYTES = 32 << 20
_ENGINE_FILES = "global_step*/*"
_WEIGHT_FILES = ("model*.safetensors*", "pytorch_model*.bin*")
_RANDOM_STATE = "rng_state_{}.pth"


def shares_disk_with_lower_writer(directory: str, writes: bool, step_timeout_s: float) -> bool:
    """Each rank that `writes` leaves a mark in the directory, and looks for the others'."""
    marks = gather_object([f".zerod-mark-{uuid.uuid4().hex}"])
    state = PartialState()
    own = Path(directory, marks[state.process_index])
    lower = [Path(directory, mark) for mark in marks[: state.process_index]]
    storage = Storage(directory, step_timeout_s)
    if writes:
        storage.call(own.parent.mkdir, parents=True, exist_ok=True)
        storage.call(own.touch)
    try:
        state.wait_for_everyone()
        shares = storage.call(lambda: any(mark.exists() for mark in lower))
        state.wait_for_everyone()
    finally:
        storage.call(own.unlink, missing_ok=True)
    return shares


def complete_everywhere(folder: str, step_timeout_s: float) -> None:
    """If any disk has the whole folder, the others get what Trainer will read from it.

    The engine's checkpoint is left out, since the engine loads it from whichever rank has it.
    """
    rank, path = PartialState().process_index, Path(folder)
    storage = Storage(folder, step_timeout_s)
    files_by_rank = gather_object([storage.call(_files_to_copy, path)])
    if not any(TRAINER_STATE_NAME in files for files in files_by_rank):
        return
    # The state comes last, since it marks the folder as complete.
    for name in sorted(
        set().union(*files_by_rank), key=lambda name: (name == TRAINER_STATE_NAME, name)
    ):
        holders = [each for each, files in enumerate(files_by_rank) if name in files]
        takers = {each for each in range(len(files_by_rank)) if _reads(each, name)} - set(holders)
        if takers:
            _copy(storage, path / name, holders[0], takes=rank in takers)
    PartialState().wait_for_everyone()


def _files_to_copy(folder: Path) -> set[str]:
    """Lists the files to copy. Of an incomplete save, that is only the ranks' random states."""
    if not is_complete(folder):
        return {each.name for each in folder.glob(_RANDOM_STATE.format("*"))}
    skipped = (_ENGINE_FILES, *_WEIGHT_FILES) if has_engine_state(str(folder)) else ()
    names = (each.relative_to(folder) for each in folder.rglob("[!.]*") if each.is_file())
    return {str(name) for name in names if not any(map(name.match, skipped))}


def _reads(rank: int, name: str) -> bool:
    return name == _RANDOM_STATE.format(rank) or not Path(name).match(_RANDOM_STATE.format("*"))


def _copy(storage: Storage, file: Path, source: int, takes: bool) -> None:
    """Copies a file from rank `source`. It is replaced atomically, as ranks may share a disk."""
    gives = PartialState().process_index == source
    temporary = file.with_name(f".{file.name}.{uuid.uuid4().hex}")
    if takes:
        storage.call(file.parent.mkdir, parents=True, exist_ok=True)
        storage.call(temporary.touch)
    for offset in itertools.count(0, _PIECE_BYTES):
        given = storage.call(_read_piece, file, offset) if gives else b""
        if not (piece := broadcast_object_list([given], source)[0]):
            break
        if takes:
            storage.call(_append, temporary, piece)
    if takes:
        storage.call(temporary.replace, file)


def _read_piece(file: Path, offset: int) -> bytes:
    with file.open("rb") as opened:
        opened.seek(offset)
        return opened.read(_PIECE_BYTES)


def _append(file: Path, piece: bytes) -> None:
    with file.open("ab") as opened:
        opened.write(piece)
