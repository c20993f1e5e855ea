"""Lets a Trainer go on from its job's last step, without a checkpoint.

A step's bookmark is made before Trainer has stepped the scheduler, logged, evaluated or saved for
it. So the resumed Trainer starts one step early, and *replays* that step: it fetches the batches,
but gets the recorded losses in place of computing. It then does all the rest itself.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from secrets import token_hex
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate.utils import gather_object
from transformers import trainer as trainer_module
from transformers.trainer_utils import get_last_checkpoint

from zerod._base.logs import log
from zerod._base.replacing import replacing
from zerod._base.tagged_json import decode, encode
from zerod._compat.initialize import outlasts_restarts, script_knows_its_position
from zerod._compat.transformers import bookmark as marks
from zerod._compat.transformers.position import Position
from zerod._engine.engine import open_engines
from zerod._optim.schedule import Schedule
from zerod.errors import ConfigError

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
        with script_knows_its_position(), _Resumption(trainer).following():
            yield
    else:
        with replacing(
            trainer, training_step=partial(_step_of_old, trainer, trainer.training_step)
        ):
            yield


def _step_of_old(trainer: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    engine = _engine_of(trainer)
    if engine.resumed and engine.global_steps > trainer.state.global_step:
        raise _cannot_resume(engine, "Trainer can go on from there only since transformers 5.3")
    return step(*args, **kwargs)


class _Resumption:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._stock = {name: getattr(trainer, name) for name in _PARTS}
        self._undo, self._replay = ExitStack(), ExitStack()
        self._engine: Any = None
        self._loader: Any = None
        self._checkpoint: str | None = None
        self._max_steps = 0
        self._found: dict[str, Any] | None = None  # The job's bookmark, until it is replayed.
        self._losses: list[torch.Tensor] = []

    @contextmanager
    def following(self) -> Iterator[None]:
        trainer = self._trainer
        with self._undo, self._replay:
            hooks = {
                "set_initial_training_values": partial(
                    self._note_loader, trainer.set_initial_training_values
                ),
                "_init_training_state": self._begin,
                "_run_epoch": self._run_epoch,
                "get_batch_samples": self._begin_step,
            }
            self._undo.enter_context(replacing(trainer, **hooks))
            yield
            if self._engine is not None and self._engine.zerod_control.is_open:
                shared = marks.capture_shared(trainer, None)
                self._engine.zerod_control.replace_bookmark(self._mark(shared, None))

    def _note_loader(self, stock: Callable[..., Any], args: Any, loader: Any, *more: Any) -> Any:
        self._loader = loader
        return stock(args, loader, *more)

    def _begin(
        self, max_steps: int, steps_in_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        """Returns the epochs and then the batches that are done. That takes the engine."""
        trainer, self._checkpoint, self._max_steps = self._trainer, checkpoint, max_steps
        done: tuple[int, int] = self._stock["_init_training_state"](
            max_steps, steps_in_epoch, epochs, checkpoint, trial
        )
        self._prepare()
        if (found := self._found) is None:
            return done
        marks.restore_shared(trainer, self._schedule, found["shared"])
        self._restore_logs(found["files"])
        step = trainer.state.global_step
        if found["own"] is None:  # That run has finished.
            self._found = None
            if self._engine.global_rank == 0:
                log.warning(
                    "Trainer takes no step, since its job has finished this run at step %d; "
                    "to train anew, delete the job or name another",
                    step,
                )
            return epochs, 0
        if self._engine.global_rank == 0:  # Trainer hides the logger's lower levels.
            log.warning("Trainer goes on after step %d, which its job has", step + 1)
        epoch, steps = found["shared"]["position"]
        batches = steps * trainer.args.gradient_accumulation_steps
        return epoch, 0 if trainer.args.ignore_data_skip else batches

    def _prepare(self) -> None:
        """Makes the engine earlier than Trainer would, and loads no checkpoint over a later job."""
        trainer = self._trainer

        def unless_job_wins(load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if self._find_bookmark() is None:
                load(*args, **kwargs)

        engines = partial(unless_job_wins, trainer_module.deepspeed_load_checkpoint)
        trainers = partial(unless_job_wins, trainer._load_optimizer_and_scheduler)
        with (
            replacing(trainer_module, deepspeed_load_checkpoint=engines),
            replacing(trainer, _load_optimizer_and_scheduler=trainers),
        ):
            prepared = self._stock["_prepare_for_training"](
                self._max_steps, self._loader, self._checkpoint
            )
        self._find_bookmark()
        engine, accelerator = self._engine, trainer.accelerator
        own = engine.lr_scheduler is None  # Otherwise the job has restored it.
        self._schedule = Schedule(engine.optimizer, trainer.lr_scheduler) if own else None
        run = self._found["files"]["run"] if self._found else gather_object([token_hex(8)])[0]
        timeout_s = engine.zerod_control.config.step_timeout_s
        self._files = marks.SideFiles(trainer.args.output_dir, run, engine.global_rank, timeout_s)
        self._position = Position(trainer.args, timeout_s)
        backward = partial(self._backward, accelerator.backward)
        self._undo.enter_context(replacing(trainer, _prepare_for_training=lambda *_: prepared))
        self._undo.enter_context(replacing(accelerator, backward=backward))
        self._undo.enter_context(engine.optimizer.register_step_pre_hook(self._before_commit))

    def _find_bookmark(self) -> dict[str, Any] | None:
        """Returns the job's, if Trainer is to go on from that. Only the first call decides."""
        if self._engine is not None:
            return self._found
        self._engine = engine = _engine_of(self._trainer)
        _calls[engine] = _calls.get(engine, 0) + 1
        found: dict[str, Any] = engine.zerod_control.bookmark
        if not engine.resumed or _calls[engine] > 1:
            return None
        if (obstacle := self._obstacle(found)) is not None:
            if self._checkpoint is None:
                raise _cannot_resume(engine, obstacle)
            return None
        if self._asks_to_go_back(found):
            return None
        if found["batch"] != self._batch_size() and not self._trainer.args.ignore_data_skip:
            raise ConfigError(
                f"the job was trained with {found['batch']} samples a step, but this run has "
                f"{self._batch_size()}, so Trainer would go on at the wrong place in the data; "
                "make them equal with gradient_accumulation_steps, or set ignore_data_skip=True"
            )
        self._found = found
        return found

    def _obstacle(self, found: dict[str, Any] | None) -> str | None:
        if found is None or found["call"] > 1:
            return "that step was not of a Trainer's first train()"
        if found["own"] is None and found["max_steps"] < self._max_steps:
            return "its Trainer has finished a shorter run"
        return None

    def _asks_to_go_back(self, found: dict[str, Any]) -> bool:
        """A restarted script names the checkpoint that it began with, or else its newest one."""
        if self._checkpoint is None:
            return False
        output_dir = self._trainer.args.output_dir
        newest = get_last_checkpoint(output_dir) if os.path.isdir(output_dir) else None
        usual = [os.path.realpath(each) for each in (newest, found["checkpoint"]) if each]
        is_behind = found["shared"]["state"]["global_step"] + 1 < self._trainer.state.global_step
        asks = is_behind or os.path.realpath(self._checkpoint) not in usual
        return bool(gather_object([asks])[0])

    def _restore_logs(self, written: dict[str, Any]) -> None:
        own = self._files.read_logs(written) if self._engine.global_rank == 0 else None
        if (logs := gather_object([own])[0]) is None:
            log.warning(
                "the logs of the earlier steps are not in %s", self._trainer.args.output_dir
            )
        self._trainer.state.log_history = logs or []

    def _run_epoch(self, **arguments: Any) -> None:
        self._position.begin_epoch(arguments)
        if self._found is None:
            self._stock["_run_epoch"](**arguments)
            return
        skip = partial(self._position.skip, trainer_module.skip_first_batches)
        with (
            replacing(trainer_module, skip_first_batches=skip),
            replacing(self._trainer, _load_rng_state=lambda _: None),
        ):
            self._stock["_run_epoch"](**arguments | {"resume_from_checkpoint": "the job"})

    def _begin_step(self, batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        self._replay.close()
        if (found := self._found) is not None:
            self._found = None
            self._begin_replay(found, batches)
        self._losses = []
        self._shared = marks.capture_shared(trainer, self._schedule)
        self._shared["position"] = self._position.begin_step()
        self._logged = len(trainer.state.log_history)
        self._counters = marks.capture_counters(trainer)
        self._first_random = marks.capture_random(trainer.args.device)
        return self._stock["get_batch_samples"](batches, *args, **kwargs)

    def _begin_replay(self, found: dict[str, Any], batches: Iterator[Any]) -> None:
        trainer, engine, device = self._trainer, self._engine, self._trainer.args.device
        if (written := self._files.read_own(found["files"])) is None:
            log.warning("this rank's random state is not in %s", trainer.args.output_dir)
        own = decode(written or found["own"])
        self._position.catch_up(batches, None if written is None else own["random"][2])
        marks.restore_counters(trainer, own["counters"])
        if written is not None:
            marks.restore_random(device, own["random"][0])
        losses = iter(own["losses"])

        def training_step(model: torch.nn.Module, *_: Any, **__: Any) -> torch.Tensor:
            model.train()  # By that, TRL tells which of its metrics to log.
            if trainer.accelerator.sync_gradients:
                marks.restore_metrics(trainer, own["metrics"])
                if written is not None:
                    marks.restore_random(device, own["random"][1])
            loss: torch.Tensor = next(losses, torch.zeros(()))
            return loss.to(device)

        def step() -> None:
            vars(trainer.optimizer).update(_is_overflow=engine.optimizer.overflow, _opt_called=True)
            vars(engine.optimizer)["_opt_called"] = True

        norm = torch.tensor(engine.get_global_grad_norm() or 0.0)
        self._replay.enter_context(replacing(trainer, training_step=training_step))
        self._replay.enter_context(replacing(trainer.accelerator, clip_grad_norm_=lambda *_: norm))
        self._replay.enter_context(replacing(trainer.optimizer, step=step))

    def _backward(self, stock: Callable[..., None], loss: torch.Tensor, **kwargs: Any) -> None:
        self._losses.append(loss.detach())
        stock(loss, **kwargs)

    def _before_commit(self, *_: object) -> None:
        own = {
            "counters": self._counters,
            "losses": self._losses,
            "metrics": marks.capture_metrics(self._trainer),
            "random": [
                self._first_random,
                marks.capture_random(self._trainer.args.device),
                self._position.workers_seed,
            ],
        }
        self._engine.zerod_control.set_next_bookmark(self._mark(self._shared, encode(own)))

    def _mark(self, shared: dict[str, Any], own: dict[str, Any] | None) -> dict[str, Any]:
        """Without `own`, it says that the run has finished."""
        state = self._trainer.state
        logs = state.log_history if own is None else state.log_history[: self._logged]
        return {
            "call": _calls[self._engine],
            "batch": self._batch_size(),
            "max_steps": state.max_steps,
            "checkpoint": self._checkpoint and os.path.realpath(self._checkpoint),
            "shared": shared,
            # It serves any rank that has lost its file.
            "own": own and {key: value for key, value in own.items() if key != "random"},
            "files": self._files.write(state.global_step, own, logs),
        }

    def _batch_size(self) -> int:
        trainer = self._trainer
        per_rank: int = trainer._train_batch_size * trainer.args.gradient_accumulation_steps
        return per_rank * int(self._engine.data_parallel_size)


def _engine_of(trainer: Any) -> Any:
    trained = (each for each in reversed(open_engines()) if each.optimizer is not None)
    return next(each for each in trained if each.module is trainer.model)


def _cannot_resume(engine: Any, reason: str) -> ConfigError:
    return ConfigError(
        f"the named job is at step {engine.global_steps}, but {reason}: pass a "
        "checkpoint as resume_from_checkpoint, or delete the job"
    )
