"""Where a Trainer stands in a step, so that another process can go on from there.

That record is its *bookmark*. The job gets it with the step's commit, so the two always match.
What differs between ranks, or grows with the run, goes into a folder of `output_dir` just before.
"""

import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch.utils._pytree import tree_map_only
from transformers.trainer_callback import ExportableState

from zerod._base.logs import warn_once
from zerod._base.tagged_json import decode, encode
from zerod._checkpoint.storage import Storage
from zerod._optim.schedule import Schedule
from zerod.errors import StorageTimeout

_FOLDER = "_zerod"  # `push_to_hub` leaves out names that begin so.
_STATE = """epoch global_step total_flos num_input_tokens_seen best_metric best_global_step
    best_model_checkpoint"""
# These are as they were when the step began. Only some of TRL's trainers have the last.
_COUNTERS = "current_flos", "_globalstep_last_logged", "_step"
# TRL gathers these while it computes the loss, for its next log.
_OF_TRL = "_metrics", "_total_train_tokens"


class Run(TypedDict):
    """A call of `train()`."""

    call: int  # Its number among the calls with one engine, from 1.
    batch_size: int  # The samples of a step, on all ranks.
    max_steps: int
    checkpoint: str | None  # The real path of the one that it was told to resume from.


class Bookmark(TypedDict):
    run: Run
    shared: dict[str, Any]  # From `capture_shared`, when the step began.
    step: Any  # The first rank's counters, losses and metrics. None once the run has finished.
    files: dict[str, Any]  # The key of the `SideFiles`.


class Journal(TypedDict):
    """Names the entries that a rank has added to a file during one epoch."""

    epoch: int
    size_bytes: int
    checksum: int


def capture_shared(trainer: Any, schedule: Schedule | None) -> dict[str, Any]:
    """Returns what is the same on all ranks."""
    return {
        "state": encode({name: getattr(trainer.state, name) for name in _STATE.split()}),
        "callbacks": encode([each.state()["attributes"] for each in _stateful(trainer)]),
        "schedule": schedule and schedule.state_dict(),
    }


def restore_shared(trainer: Any, schedule: Schedule | None, shared: dict[str, Any]) -> None:
    vars(trainer.state).update(decode(shared["state"]))
    for callback, attributes in zip(_stateful(trainer), decode(shared["callbacks"]), strict=False):
        for name in attributes.keys() & vars(callback).keys():
            setattr(callback, name, attributes[name])
    if schedule is not None and shared["schedule"] is not None:
        schedule.load_state_dict(shared["schedule"])


def capture_counters(trainer: Any) -> dict[str, Any]:
    counters = {name: vars(trainer)[name] for name in _COUNTERS if name in vars(trainer)}
    return counters | {"loss": trainer._tr_loss.clone()}


def restore_counters(trainer: Any, counters: dict[str, Any]) -> None:
    vars(trainer).update({name: counters[name] for name in _COUNTERS if name in counters})
    trainer._tr_loss.copy_(counters["loss"])
    # As after a checkpoint, the final `train_loss` is that of the steps of this process.
    trainer._total_loss_scalar = -float(counters["loss"])


def capture_metrics(trainer: Any) -> dict[str, Any]:
    metrics = {name: vars(trainer)[name] for name in _OF_TRL if name in vars(trainer)}
    if trainer.args.include_num_input_tokens_seen in ("no", False):  # TRL then counts them.
        metrics["tokens"] = trainer.state.num_input_tokens_seen
    return metrics


def restore_metrics(trainer: Any, metrics: dict[str, Any]) -> None:
    for name, value in metrics.items():
        if name == "tokens":
            trainer.state.num_input_tokens_seen = value
        elif isinstance(value, dict):
            for mode, own in value.items():
                getattr(trainer, name)[mode].update(own)
        else:
            setattr(trainer, name, value)


def capture_completions(trainer: Any, counters: dict[str, Any], passes: int) -> Any:
    """Returns what GRPO and its like have generated for later steps, and their count of passes."""
    if "_buffered_inputs" not in vars(trainer):
        return None
    args, done = trainer.args, counters["_step"] + passes
    batches = getattr(args, "steps_per_generation", args.gradient_accumulation_steps)
    is_used_up = done % (batches * getattr(trainer, "num_iterations", 1)) == 0
    return {"_step": done, "_buffered_inputs": [] if is_used_up else trainer._buffered_inputs}


def restore_completions(trainer: Any, completions: Any) -> None:
    device = trainer.args.device
    vars(trainer).update(tree_map_only(torch.Tensor, lambda x: x.to(device), completions or {}))


def _stateful(trainer: Any) -> list[Any]:
    callbacks = trainer.callback_handler.callbacks
    return [each for each in callbacks if isinstance(each, ExportableState)]


class SideFiles:
    """One rank's files. They are not synced, and training goes on if they cannot be written.

    Each names its `run`, which is the same on all ranks and after a restart. Rank 0 keeps the logs.
    """

    def __init__(self, output_dir: str, run: str, rank: int, timeout_s: float) -> None:
        self._folder = Path(output_dir, _FOLDER)
        self._storage = Storage(self._folder, timeout_s)
        self._run = run
        self._rank = rank
        self._written_lines = self._written_bytes = 0  # Of the logs.
        self._is_broken = False

    def write(self, step: int, own: Any, logs: list[dict[str, Any]]) -> dict[str, Any]:
        """Returns the key with which they are read. The last step's file stays."""
        key = {"run": self._run, "step": step, "logs": len(logs)}
        self._try(self._write, key, own, logs)
        return key

    def append(self, journal: Journal, entry: Any) -> Journal:
        """Returns the longer journal. The last epoch's file stays."""
        line, size_bytes = json.dumps(entry).encode() + b"\n", journal["size_bytes"]
        self._try(_write_from, self._journal_path(journal), size_bytes, line)
        checksum = zlib.crc32(line, journal["checksum"])
        return Journal(epoch=journal["epoch"], size_bytes=size_bytes + len(line), checksum=checksum)

    def read_journal(self, journal: Journal) -> Iterator[Any] | None:
        """Returns None if the file is missing, or has other entries."""
        with suppress(OSError):
            whole = self._storage.call(self._journal_path(journal).read_bytes)
            data = whole[: journal["size_bytes"]]  # The rest is of a step that was not committed.
            if zlib.crc32(data) == journal["checksum"]:
                return map(json.loads, BytesIO(data))
        return None

    def read_own(self, key: dict[str, Any]) -> Any:
        """Returns None if the file is missing, or is of another step."""
        with suppress(OSError, ValueError, KeyError):
            found = json.loads(self._storage.call(self._own_path(key["step"]).read_bytes))
            return found["own"] if found["key"] == key else None
        return None

    def read_logs(self, key: dict[str, Any]) -> list[dict[str, Any]] | None:
        with suppress(OSError, ValueError):
            lines = self._storage.call((self._folder / "logs.jsonl").read_bytes).splitlines()
            run, *logs = map(json.loads, lines[: 1 + key["logs"]])
            return logs if run == self._run and len(logs) == key["logs"] else None
        return None

    def _try(self, write: Callable[..., object], *args: Any) -> None:
        if not self._is_broken:
            try:
                self._storage.call(write, *args)
            except (OSError, StorageTimeout) as error:
                self._is_broken = True
                warn_once(f"a restart will lack the logs and the random state: {error}")

    def _own_path(self, step: int) -> Path:
        return self._folder / f"rank{self._rank}-{_parity(step)}.json"

    def _journal_path(self, journal: Journal) -> Path:
        return self._folder / f"rank{self._rank}-{_parity(journal['epoch'])}-epoch.jsonl"

    def _write(self, key: dict[str, Any], own: Any, logs: list[dict[str, Any]]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if own is not None:
            self._own_path(key["step"]).write_text(json.dumps({"key": key, "own": own}))
        new = logs[self._written_lines - 1 :] if self._written_lines else [self._run, *logs]
        if self._rank == 0 and new:
            data = b"".join(json.dumps(each, default=str).encode() + b"\n" for each in new)
            _write_from(self._folder / "logs.jsonl", self._written_bytes, data)
            self._written_lines = 1 + len(logs)
            self._written_bytes += len(data)


def _parity(number: int) -> str:
    return "odd" if number % 2 else "even"


def _write_from(path: Path, offset_bytes: int, data: bytes) -> None:
    """It cuts the file short only afterwards, since a resumed run writes the same bytes again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("r+b") as file:
        file.seek(offset_bytes)
        file.write(data)
        file.truncate()
