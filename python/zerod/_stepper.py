"""Takes a trainer from micro-batch to step, and back into its job after it has been cut off.

A trainer that loses its membership in mid-step is adrift: it computes on, but pushes nothing.
At the boundary it rejoins, catches up with the job, and reports the step as void.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeVar

import torch

from zerod import _native
from zerod._binding import Binding
from zerod._checkpoints import Checkpoints
from zerod._config import Config
from zerod._connection import Connection
from zerod._logging import log
from zerod._optimizer import hyperparameters
from zerod._progress import Progress
from zerod.errors import ConfigError, RolledBack, ZerodError

_T = TypeVar("_T")
_SAT_OUT = (
    "In an earlier step some trainer was dealt no micro-batch, so its loop's body did not run. "
    "Leave hyperparameters to a scheduler, or set them from engine.global_steps in each step."
)


@dataclass(frozen=True)
class StepResult:
    outcome: Literal["applied", "skipped", "void"]
    step: int  # Applied and skipped steps so far, this one included.
    grad_norm: float  # Before clipping. Infinite if skipped, 0 if void.
    lr: float  # What this step used in the first parameter group.
    loss_scale: float  # What this step used.
    trainers: int


class Stepper:
    def __init__(
        self,
        config: Config,
        connection: Connection,
        binding: Binding,
        progress: Progress,
        checkpoints: Checkpoints,
    ) -> None:
        self.forced_boundary: bool | None = None
        self.is_interrupted = False
        self.open_loops = 0  # Over the loader. They replay after a rollback.
        self.progress = progress
        self._config = config
        self._connection = connection
        self._binding = binding
        self._checkpoints = checkpoints
        self._job_id = connection.trainer.admission.job_id
        self._told_job_id = self._job_id
        self._may_be_sealed = False
        self._someone_sat_out = False

    @property
    def seat(self) -> tuple[int, int]:
        return self._connection.trainer.seat

    @property
    def is_boundary(self) -> bool:
        if (deal := self.progress.deal) is not None:
            return self.progress.calls_in_step + 1 >= len(deal.numbers)
        if self.forced_boundary is not None:
            return self.forced_boundary
        return self.progress.calls_in_step + 1 >= self._config.gradient_accumulation_steps

    def backward(self, loss: torch.Tensor, weight: float | None, retain_graph: bool) -> int:
        """Returns how many micro-batches this trainer has in the step."""
        self.settle()
        deal, index = self.progress.deal, self.progress.calls_in_step
        self._check_dealt()
        if weight is None:
            weight = 1.0 if deal is None else deal.sizes[index]
        accumulation = self._config.gradient_accumulation_steps
        scale = self.progress.scaler.scale
        if self._config.dtype == torch.float16:
            # So that a scale overflows where it does in DeepSpeed, and for any number of trainers.
            scale /= accumulation if deal is None else deal.total
        turn = deal.numbers[index] if deal is not None and self._config.deterministic else None
        self._binding.end_forwards()
        self._binding.refuse_changes()
        with self._binding.weights.released.backward():
            gradients = self._binding.gradients
            gradients.backward(loss, weight, scale, self.is_boundary, retain_graph, turn)
        if deal is None:
            return accumulation
        deal.weights[index] += weight
        return len(deal.numbers)

    def step(self) -> StepResult | None:
        self.settle()
        self._check_dealt()
        binding, deal = self._binding, self.progress.deal
        binding.gradients.refuse_strays()
        if deal is not None and deal.numbers and self._config.deterministic:
            self._end_turn(deal.numbers[self.progress.calls_in_step])
        if not self.is_boundary:
            self.progress.calls_in_step += 1
            return None
        binding.follow_changes()
        binding.refuse_changes()
        self._checkpoints.before_step()
        with self.resumable():
            binding.gradients.push_sums()
            binding.meet("step")
            if binding.team is not None:
                binding.team.confirm()
            self._may_be_sealed = True
            if not self._connection.is_adrift:
                with self._connection.drifting():
                    self._seal()
            return self.settle()

    def settle(self) -> StepResult | None:
        """Finishes a sealed step: the one just sealed, or one that Ctrl-C interrupted."""
        self._checkpoints.finish_load()
        result = self._finish_step() if self._may_be_sealed else None
        if result is None and not self._connection.is_adrift:
            with self._connection.drifting():
                self._binding.weights.refresh()
        self.is_interrupted = False
        return result

    def in_job(self, call: Callable[[], _T]) -> _T:
        """For what a trainer may do alone, and again if it is cut off meanwhile."""
        while True:
            self.settle()
            is_lone, trainer = self._binding.team is None, self._connection.trainer
            if is_lone and (self._connection.is_adrift or trainer.is_cut_off()):
                if not self._is_in_step:
                    self._catch_up()
                else:
                    self._rejoin_in_step()
            try:
                return call()
            except ZerodError:
                if not (is_lone and trainer.is_cut_off()):
                    raise

    @contextmanager
    def resumable(self) -> Iterator[None]:
        """If the block is interrupted, the weights may be stale until the next `settle`."""
        try:
            yield
        except BaseException:
            self.is_interrupted = True
            raise

    @property
    def _is_in_step(self) -> bool:
        progress = self.progress
        return bool(
            progress.deal or progress.calls_in_step or self._binding.gradients.micro_batches
        )

    def _check_dealt(self) -> None:
        if self._config.deterministic and self.progress.deal is None:
            raise ConfigError(
                "with zerod.deterministic, every micro-batch must come from the loader that "
                "zerod.initialize returned"
            )

    def _end_turn(self, number: int) -> None:
        """Every micro-batch starts from the step's buffers, and the first one's changes count."""
        with self.resumable():
            self._binding.gradients.end_turn(number)
            if not self._connection.is_adrift:
                with self._connection.drifting():
                    self._binding.weights.rewind_buffers(offer=number == 0)

    def _seal(self) -> None:
        self._binding.weights.send_edits()
        self._binding.weights.released.note_step()
        deal = self.progress.deal
        self._someone_sat_out |= deal is not None and deal.total < deal.numbers.step
        self._connection.trainer.seal(
            self._binding.gradients.weight,
            hyperparameters(self.progress.optimizer),
            self._config.gradient_clipping,
            self.progress.state_for_commit(),
            0 if deal is None else deal.total,
            [] if deal is None else list(zip(deal.numbers, deal.weights, strict=True)),
        )

    def _finish_step(self) -> StepResult | None:
        decision = None
        with self._connection.drifting():
            decision = self._connection.trainer.decision()
        if decision is None and not self._connection.is_adrift:
            self._may_be_sealed = False
            return None
        lr, scale = float(self.progress.optimizer.param_groups[0]["lr"]), self.progress.scaler.scale
        # A team can take a decision only together, since it gathers the weights.
        is_cut_off = self._binding.team is not None and self._anyone(self._connection.is_adrift)
        if decision is None or is_cut_off:
            self._catch_up()
            self.progress.record_void("this trainer was cut off from the job")
            return StepResult("void", self.progress.steps, 0, lr, scale, self.progress.trainers)
        self._take(decision)
        if self._anyone(self._connection.is_adrift):
            self._catch_up()
        self._connection.transfers.report_fallbacks()
        try:
            decision.raise_error()
        except ConfigError as error:
            if self._someone_sat_out:
                error.add_note(_SAT_OUT)
            raise
        return StepResult(
            decision.outcome, decision.step, decision.grad_norm, lr, scale, decision.trainers
        )

    def _take(self, decision: _native.Decision) -> None:
        weights = self._binding.weights
        weights.expect(decision.changed)
        self._binding.gradients.reset()
        if decision.moved:
            self._binding.follow_placement()
        try:
            self._connection.trainer.forget_decision()
            self._may_be_sealed = False
            self.progress.record(decision)
        finally:
            self.progress.begin_step()
            with self._connection.drifting():
                weights.refresh()

    def _anyone(self, is_true: bool) -> bool:
        """Of the team. A private daemon never comes back, so nobody is asked then."""
        team = self._binding.team
        return is_true if team is None or self._config.address is None else team.any(is_true)

    def _catch_up(self) -> None:
        """Rejoins, and takes the job's weights and progress."""
        connection, progress = self._connection, self.progress
        before = progress.steps
        with self.resumable():
            self._may_be_sealed = True  # So that `settle` goes on with this.
            while True:
                if (
                    not connection.has_rejoined
                    or connection.trainer.is_cut_off()
                    or self._binding.team
                ):
                    connection.rejoin()
                admission = connection.trainer.admission
                is_rolled_back = admission.job_id != self._job_id
                is_unchanged = not is_rolled_back and admission.progress.step == progress.steps
                self._binding.gradients.reset()
                progress.follow(admission, is_unchanged)
                self._binding.follow_placement()
                with connection.drifting():
                    self._binding.weights.renew(keep_edits=is_unchanged)
                if not self._anyone(connection.trainer.may_rejoin()):
                    break
            connection.has_rejoined = self._may_be_sealed = False
            self._job_id = self._told_job_id = admission.job_id
        if is_rolled_back:
            self._tell_of_rollback(before, progress.steps)
        else:
            log.warning("rejoined job '%s' at step %d", connection.job, progress.steps)

    def _rejoin_in_step(self) -> None:
        """The script may hold a graph or a batch, so catching up has to wait for the boundary."""
        if self._connection.trainer.is_cut_off():
            self._connection.rejoin()
        admission = self._connection.trainer.admission
        if admission.job_id != self._told_job_id:
            self._told_job_id = admission.job_id
            self._tell_of_rollback(self.progress.steps, admission.progress.step)

    def _tell_of_rollback(self, before: int, now: int) -> None:
        news = f"job '{self._connection.job}' has gone back from step {before} to step {now}"
        if not self.open_loops:
            raise RolledBack(f"{news}, its last checkpoint", now)
        log.warning("%s, and the loader replays from there", news)
