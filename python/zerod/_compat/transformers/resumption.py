"""Lets a Trainer go on from its job's last step, without a checkpoint."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from secrets import token_hex
from typing import Any
from weakref import WeakKeyDictionary

from accelerate.utils import gather_object
from transformers import trainer as trainer_module

from zerod._base.logs import log
from zerod._base.replacing import replacing
from zerod._compat.initialize import outlasts_restarts, script_knows_its_position
from zerod._compat.transformers.bookmark import Bookmark, Run, SideFiles, restore_shared
from zerod._compat.transformers.choice import bookmark_to_follow, cannot_resume
from zerod._compat.transformers.steps import Steps
from zerod._engine.engine import open_engines
from zerod._optim.schedule import Schedule

# Trainer has had its loop in these parts since transformers 5.3.
_PARTS = "_init_training_state", "_prepare_for_training", "_run_epoch", "get_batch_samples"
# How many calls of `train` each engine has had.
_calls: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


@contextmanager
def resuming(trainer: Any, config: Mapping[str, Any]) -> Iterator[None]:
    """Surrounds `trainer.train()`. It does nothing unless the job outlasts the trainers."""
    is_search = trainer.hp_search_backend is not None
    if is_search or not ((config.get("zerod") or {}).get("job") or outlasts_restarts(os.environ)):
        yield
    elif all(hasattr(trainer, name) for name in _PARTS):
        with script_knows_its_position(), ExitStack() as undo:
            _Beginning(trainer, undo).install()
            yield
    else:
        with replacing(
            trainer, training_step=partial(_step_of_old, trainer, trainer.training_step)
        ):
            yield


def _step_of_old(trainer: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    engine = _engine_of(trainer)
    if engine.resumed and engine.global_steps > trainer.state.global_step:
        raise cannot_resume(engine, "Trainer can go on from there only since transformers 5.3")
    return step(*args, **kwargs)


class _Beginning:
    """Takes over the start of `train()`, and hands over to `Steps`. `undo` ends both."""

    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        self._trainer = trainer
        self._undo = undo
        self._loader: Any = None

    def install(self) -> None:
        trainer = self._trainer
        note_loader = partial(self._note_loader, trainer.set_initial_training_values)
        begin = partial(self._begin, trainer._init_training_state)
        self._undo.enter_context(
            replacing(trainer, set_initial_training_values=note_loader, _init_training_state=begin)
        )

    def _note_loader(self, stock: Callable[..., Any], args: Any, loader: Any, *more: Any) -> Any:
        self._loader = loader
        return stock(args, loader, *more)

    def _begin(
        self,
        stock: Callable[..., tuple[int, int]],
        max_steps: int,
        steps_in_epoch: int,
        epochs: int,
        checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        """Returns the epochs and then the batches that are done."""
        trainer, args = self._trainer, self._trainer.args
        done = stock(max_steps, steps_in_epoch, epochs, checkpoint, trial)
        engine, run, bookmark = self._prepare(max_steps, checkpoint)
        is_kept = engine.lr_scheduler is not None
        schedule = None if is_kept else Schedule(engine.optimizer, trainer.lr_scheduler)
        name = bookmark["files"]["run"] if bookmark else gather_object([token_hex(8)])[0]
        timeout_s = engine.zerod_control.config.step_timeout_s
        files = SideFiles(args.output_dir, name, engine.global_rank, timeout_s)
        replayed = bookmark if bookmark and bookmark["step"] else None
        steps = Steps(trainer, engine, self._loader, schedule, files, run, replayed)
        self._undo.enter_context(steps.following())
        if bookmark is None:
            return done

        restore_shared(trainer, schedule, bookmark["shared"])
        own_logs = files.read_logs(bookmark["files"]) if engine.global_rank == 0 else None
        if (logs := gather_object([own_logs])[0]) is None:
            log.warning("the logs of the earlier steps are not in %s", args.output_dir)
        trainer.state.log_history = logs or []
        if engine.global_rank == 0:
            _announce(trainer.state.global_step, has_finished=replayed is None)
        if replayed is None:
            return epochs, 0
        epoch, steps_done = replayed["shared"]["position"]
        return epoch, 0 if args.ignore_data_skip else steps_done * args.gradient_accumulation_steps

    def _prepare(self, max_steps: int, checkpoint: str | None) -> tuple[Any, Run, Bookmark | None]:
        """Makes the engine earlier than Trainer would, and loads no checkpoint over a later job."""
        trainer = self._trainer

        @cache
        def choose() -> tuple[Any, Run, Bookmark | None]:
            engine = _engine_of(trainer)
            _calls[engine] = _calls.get(engine, 0) + 1
            per_rank = trainer._train_batch_size * trainer.args.gradient_accumulation_steps
            run = Run(
                call=_calls[engine],
                batch_size=per_rank * engine.data_parallel_size,
                max_steps=max_steps,
                checkpoint=checkpoint and os.path.realpath(checkpoint),
            )
            return engine, run, bookmark_to_follow(trainer, engine, run)

        def unless_job_wins(load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if choose()[2] is None:
                load(*args, **kwargs)

        engines = partial(unless_job_wins, trainer_module.deepspeed_load_checkpoint)
        trainers = partial(unless_job_wins, trainer._load_optimizer_and_scheduler)
        with (
            replacing(trainer_module, deepspeed_load_checkpoint=engines),
            replacing(trainer, _load_optimizer_and_scheduler=trainers),
        ):
            prepared = trainer._prepare_for_training(max_steps, self._loader, checkpoint)
        self._undo.enter_context(replacing(trainer, _prepare_for_training=lambda *_: prepared))
        return choose()


def _announce(step: int, has_finished: bool) -> None:
    """It warns, since Trainer hides the logger's lower levels."""
    if has_finished:
        log.warning(
            "Trainer takes no step, since its job has finished this run at step %d; "
            "to train anew, delete the job or name another",
            step,
        )
    else:
        log.warning("Trainer goes on after step %d, which its job has", step + 1)


def _engine_of(trainer: Any) -> Any:
    trained = (each for each in reversed(open_engines()) if each.optimizer is not None)
    return next(each for each in trained if each.module is trainer.model)
