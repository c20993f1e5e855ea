"""Decides whether a Trainer goes on from its job's last step, or from a checkpoint."""

import os
from typing import Any

from accelerate.utils import gather_object
from transformers.trainer_utils import get_last_checkpoint

from zerod._compat.transformers.bookmark import Bookmark, Run
from zerod.errors import ConfigError


def bookmark_to_follow(trainer: Any, engine: Any, run: Run) -> Bookmark | None:
    """Returns the job's bookmark, unless Trainer is to begin as it would without zerod.

    Trainer must have taken up the state of the `run`'s checkpoint, if that has one.
    """
    if not engine.resumed or run["call"] > 1:
        return None
    bookmark: Bookmark = engine.zerod_control.bookmark
    if (obstacle := _obstacle(bookmark, run)) is not None:
        if run["checkpoint"] is None:
            raise cannot_resume(engine, obstacle)
        return None
    if run["checkpoint"] is not None and _asks_to_go_back(trainer, bookmark, run["checkpoint"]):
        return None
    samples = bookmark["run"]["batch_size"]
    if samples != run["batch_size"] and not trainer.args.ignore_data_skip:
        raise ConfigError(
            f"the job was trained with {samples} samples a step, but this run has "
            f"{run['batch_size']}, so Trainer would go on at the wrong place in the data; "
            "make them equal with gradient_accumulation_steps, or set ignore_data_skip=True"
        )
    return bookmark


def cannot_resume(engine: Any, reason: str) -> ConfigError:
    return ConfigError(
        f"the named job is at step {engine.global_steps}, but {reason}: pass a "
        "checkpoint as resume_from_checkpoint, or delete the job"
    )


def _obstacle(bookmark: Bookmark | None, run: Run) -> str | None:
    if bookmark is None or bookmark["run"]["call"] > 1:
        return "that step was not of a Trainer's first train()"
    if bookmark["step"] is None and bookmark["run"]["max_steps"] < run["max_steps"]:
        return "its Trainer has finished a shorter run"
    return None


def _asks_to_go_back(trainer: Any, bookmark: Bookmark, checkpoint: str) -> bool:
    """A restarted script names the checkpoint that it began with, or else its newest one."""
    output_dir = trainer.args.output_dir
    newest = get_last_checkpoint(output_dir) if os.path.isdir(output_dir) else None
    usual = newest and os.path.realpath(newest), bookmark["run"]["checkpoint"]
    is_behind = bookmark["shared"]["state"]["global_step"] + 1 < trainer.state.global_step
    return bool(gather_object([is_behind or checkpoint not in usual])[0])
