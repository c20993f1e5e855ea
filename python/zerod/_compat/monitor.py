"""`steps_per_print`, `wall_clock_breakdown`, and what goes to the recorders."""

import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from zerod._base.logs import log, warn_once
from zerod._compat.recorders import Event, open_recorder
from zerod._config import Reports
from zerod._engine.follower import StepResult
from zerod._engine.progress import Progress
from zerod._hook import Hook

_PHASES = ("forward", "backward", "step")


class Monitor:
    """Logs and times steps. It does nothing unless it `is_reporter`."""

    def __init__(self, reports: Reports, is_reporter: bool) -> None:
        self._reports = reports if is_reporter else Reports(0, False, {})
        self._recorders = [open_recorder(*each) for each in self._reports.recorders.items()]
        self.enabled = bool(reports.recorders)
        self._device = torch.device("cpu")
        self._hooks: list[RemovableHandle] = []
        self._loss: torch.Tensor | float = 0.0
        self._spent_s: defaultdict[str, float] = defaultdict(float)
        self._forward_began = 0.0
        self._printed: tuple[float, int] | None = None  # The time, and the samples by then.
        self._closers = [weakref.finalize(self, each.close) for each in self._recorders]

    def watch(self, model: nn.Module, device: torch.device) -> None:
        self._device = device
        if self._reports.wall_clock:
            self._hooks = [
                model.register_forward_pre_hook(Hook(self._begin_forward), prepend=True),
                model.register_forward_hook(Hook(self._end_forward)),
            ]

    def timing(self, phase: str) -> AbstractContextManager[None]:
        return self._timed(phase) if self._reports.wall_clock else nullcontext()

    def note_loss(self, scaled_loss: torch.Tensor) -> None:
        if self._recorders or self._reports.every_steps:
            self._loss = self._loss + scaled_loss.detach().float()

    def report(self, result: StepResult, samples: int, progress: Progress, is_scaled: bool) -> None:
        """Reports a step. `samples` is the data position before it."""
        loss, self._loss = self._loss, 0.0
        spent_ms = {phase: 1e3 * self._spent_s.pop(phase, 0) for phase in _PHASES}
        if result.outcome == "void":
            return
        lr = progress.learning_rates[0]
        if self._reports.wall_clock:
            times = ", ".join(f"{phase} {value:.1f} ms" for phase, value in spent_ms.items())
            log.info("step %d: %s", result.step, times)
        if self._reports.every_steps and result.step % self._reports.every_steps == 0:
            self._print(result, float(loss), lr, progress, is_scaled)
        if not self._recorders:
            return
        values = {"lr": lr, "grad_norm": result.grad_norm}
        if is_scaled:
            values["loss_scale"] = progress.loss_scale
        if self._reports.wall_clock:
            values |= {f"elapsed_time_ms_{phase}": value for phase, value in spent_ms.items()}
        # Without a batch size there are no samples to count by.
        before, now = (
            (samples, progress.samples) if progress.samples else (result.step - 1, result.step)
        )
        events = [Event(f"Train/Samples/{name}", value, now) for name, value in values.items()]
        if isinstance(loss, torch.Tensor):  # Only `engine.backward` sees the loss.
            events.insert(0, Event("Train/Samples/train_loss", float(loss), before))
        self.write_events(events)

    def write_events(self, event_list: Iterable[tuple[str, float, int]]) -> None:
        """A script may record values of its own with it. Only the first rank's count."""
        events = [Event(name, float(value), samples) for name, value, samples in event_list]
        for recorder in self._recorders:
            try:
                recorder.write(events)
            except OSError as error:  # The step has been taken, and the other ranks go on.
                warn_once(f"a monitor cannot record the steps: {error.strerror}")

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for close in self._closers:
            close()

    def _print(
        self, result: StepResult, loss: float, lr: float, progress: Progress, is_scaled: bool
    ) -> None:
        line = (
            f"step={result.step}, skipped={progress.skipped_steps}, loss={loss:.4g}, "
            f"grad_norm={result.grad_norm:.4g}, lr={lr:.4g}"
        )
        if is_scaled:
            line += f", loss_scale={progress.loss_scale:g}"
        now = time.monotonic()
        if self._printed is not None and progress.samples > self._printed[1]:
            rate = (progress.samples - self._printed[1]) / (now - self._printed[0])
            line += f", samples/s={rate:.4g}"
        self._printed = now, progress.samples
        log.info("%s", line)

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        began = self._now()
        yield
        self._spent_s[phase] += self._now() - began

    def _begin_forward(self, *_: object) -> None:
        self._forward_began = self._now()

    def _end_forward(self, *_: object) -> None:
        if torch.is_grad_enabled():
            self._spent_s["forward"] += self._now() - self._forward_began
