"""Gives each of a Trainer's steps its bookmark, and replays the last one after a restart.

A step's bookmark is made before Trainer has stepped the scheduler, logged, evaluated or saved for
it. So the resumed Trainer starts one step early, and *replays* that step: it fetches the batches,
but gets the recorded losses in place of computing. It then does all the rest itself.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from transformers import trainer as trainer_module

from zerod._base.logs import log
from zerod._base.replacing import replacing
from zerod._base.tagged_json import decode, encode
from zerod._compat.transformers import bookmark as marks
from zerod._compat.transformers.bookmark import Bookmark, Run, SideFiles
from zerod._compat.transformers.position import Position
from zerod._compat.transformers.randomness import Randomness
from zerod._optim.schedule import Schedule


class Steps:
    def __init__(
        self,
        trainer: Any,
        engine: Any,
        loader: Any,
        schedule: Schedule | None,
        files: SideFiles,
        run: Run,
        replayed: Bookmark | None,
    ) -> None:
        """There is a `schedule` unless the engine keeps the scheduler's state itself."""
        self._trainer = trainer
        self._engine = engine
        self._schedule = schedule
        self._files = files
        self._run = run
        self._replayed = replayed  # It is set until its step begins.
        self._written = None if replayed is None else files.read_own(replayed["files"])
        roots = trainer.train_dataset, trainer.data_collator, trainer.eval_dataset, loader
        self._randomness = Randomness(trainer.args.device, roots)
        timeout_s = engine.zerod_control.config.step_timeout_s
        self._position = Position(trainer.args, self._randomness, files, timeout_s)
        self._replay = ExitStack()
        self._searches_left = 0
        # These are of the open step.
        self._shared: dict[str, Any] = {}
        self._logged = 0
        self._counters: dict[str, Any] = {}
        self._random_before: dict[str, Any] = {}
        self._losses: list[torch.Tensor] = []

    @contextmanager
    def following(self) -> Iterator[None]:
        """Surrounds Trainer's epochs. If they end without an error, the run has finished."""
        trainer, accelerator = self._trainer, self._trainer.accelerator
        with (
            replacing(
                trainer,
                _run_epoch=partial(self._run_epoch, trainer._run_epoch),
                get_batch_samples=partial(self._begin_step, trainer.get_batch_samples),
            ),
            replacing(accelerator, backward=partial(self._backward, accelerator.backward)),
            self._engine.optimizer.register_step_pre_hook(self._before_commit),
            self._replay,
        ):
            yield
        if (control := self._engine.zerod_control).is_open:
            key = self._files.write(trainer.state.global_step, None, trainer.state.log_history)
            shared = marks.capture_shared(trainer, None)
            control.replace_bookmark(Bookmark(run=self._run, shared=shared, step=None, files=key))

    def _run_epoch(self, stock: Callable[..., None], **arguments: Any) -> None:
        self._position.begin_epoch(arguments)
        self._searches_left = 2
        if self._replayed is None:
            return stock(**arguments)
        if self._written is None:
            log.warning("this rank's random state is not in %s", self._trainer.args.output_dir)
        starts = self._written and self._written["starts"]
        journal = self._written and self._written["journal"]
        self._position.return_to_epoch(arguments["train_dataloader"], starts, journal)
        skip = partial(self._position.skip, trainer_module.skip_first_batches)
        with (
            replacing(trainer_module, skip_first_batches=skip),
            replacing(self._trainer, _load_rng_state=lambda _: None),
        ):
            stock(**arguments | {"resume_from_checkpoint": "the job"})

    def _begin_step(
        self, stock: Callable[..., Any], batches: Iterator[Any], *args: Any, **kwargs: Any
    ) -> Any:
        trainer = self._trainer
        self._replay.close()
        if (replayed := self._replayed) is not None:
            self._replayed = None
            self._position.catch_up(batches)
            self._begin_replay(replayed)
        if self._searches_left:
            self._searches_left -= 1
            self._randomness.search()
        self._random_before = self._randomness.capture()
        position = self._position.begin_step(self._random_before)
        self._shared = marks.capture_shared(trainer, self._schedule) | {"position": position}
        self._logged = len(trainer.state.log_history)
        self._counters = marks.capture_counters(trainer)
        self._losses = []
        fetched = stock(batches, *args, **kwargs)
        self._position.note_batches(self._random_before)
        return fetched

    def _begin_replay(self, replayed: Bookmark) -> None:
        """A rank that has lost its file takes the first rank's figures, from the bookmark."""
        trainer, engine, written = self._trainer, self._engine, self._written
        step = decode((written or replayed)["step"])
        marks.restore_counters(trainer, step["counters"])
        if written is not None:
            self._randomness.restore(written["random_before"])
        losses = iter(step["losses"])

        def training_step(model: torch.nn.Module, *_: Any, **__: Any) -> torch.Tensor:
            model.train()  # By that, TRL tells which of its metrics to log.
            if trainer.accelerator.sync_gradients:
                marks.restore_metrics(trainer, step["metrics"])
                if written is not None:
                    marks.restore_completions(trainer, decode(written["completions"]))
                    self._randomness.restore(written["random_after"])
            loss: torch.Tensor = next(losses, torch.zeros(()))
            return loss.to(trainer.args.device)

        def note_step() -> None:
            vars(trainer.optimizer).update(_is_overflow=engine.optimizer.overflow, _opt_called=True)
            vars(engine.optimizer)["_opt_called"] = True

        norm = torch.tensor(engine.get_global_grad_norm() or 0.0)
        self._replay.enter_context(replacing(trainer, training_step=training_step))
        self._replay.enter_context(replacing(trainer.accelerator, clip_grad_norm_=lambda *_: norm))
        self._replay.enter_context(replacing(trainer.optimizer, step=note_step))

    def _backward(self, stock: Callable[..., None], loss: torch.Tensor, **kwargs: Any) -> None:
        self._losses.append(loss.detach())
        stock(loss, **kwargs)

    def _before_commit(self, *_: object) -> None:
        trainer, counters, losses = self._trainer, self._counters, self._losses
        metrics = marks.capture_metrics(trainer)
        step = encode({"counters": counters, "losses": losses, "metrics": metrics})
        own = {
            "step": step,
            "starts": self._position.starts,
            "journal": self._position.journal,
            "random_before": self._random_before,
            "random_after": self._randomness.capture(),
            "completions": encode(marks.capture_completions(trainer, counters, len(losses))),
        }
        state = trainer.state
        key = self._files.write(state.global_step, own, state.log_history[: self._logged])
        bookmark = Bookmark(run=self._run, shared=self._shared, step=step, files=key)
        self._engine.zerod_control.set_next_bookmark(bookmark)
