"""Takes a trainer from micro-batch to step, and back into its job after it has been cut off.

The C++ client knows the step's phase. A trainer whose session fails in mid-step computes on, but
pushes nothing. At the boundary it rejoins, catches up with the job, and reports the step as void.
With the script's own loader, a daemon's orderly stop does not lead there: see `Membership`.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

import torch

from zerod import _native
from zerod._base.locking import exclusive
from zerod._base.logs import log
from zerod._client.connection import Connection
from zerod._config import Config
from zerod._engine.attached_model import AttachedModel
from zerod._engine.checkpoints import Checkpoints
from zerod._engine.gradients import Gradients
from zerod._engine.progress import Progress
from zerod._engine.rollbacks import Rollbacks
from zerod._optim.rules import Values, group_values
from zerod._parallel.layout import Layout
from zerod._weights.weights import Weights
from zerod.errors import BatchLost, ConfigError, Unavailable, ZerodError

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
        layout: Layout,
        progress: Progress,
        weights: Weights,
        gradients: Gradients,
        attached: AttachedModel,
        rollbacks: Rollbacks,
        checkpoints: Checkpoints,
    ) -> None:
        self.forced_boundary: bool | None = None
        self.is_interrupted = False  # An exception has left work for `finish_pending`.
        self.progress = progress
        self.lock = connection.lock
        self._config = config
        self._membership = connection.membership
        self._transfers = connection.transfers
        self._rank_monitor = connection.rank_monitor
        self._team_loss = connection.team_loss
        self._layout = layout
        self._weights = weights
        self._gradients = gradients
        self._attached = attached
        self._rollbacks = rollbacks
        self._checkpoints = checkpoints
        self._job_id = self._membership.admission.job_id
        self._resumes = 0  # The membership's count, as of the last step.
        self._someone_sat_out = False
        self._is_summed = False  # Whether the open step's micro-batches are summed.
        self._unweighted: set[int] = set()  # Those of them that had a backward without a weight.
        self._repeated_weight = 0.0  # Of further such backwards, which add to their micro-batch.
        self._max_norm = math.inf  # The lowest that `measure` was given in the last measured step.

    @property
    def seat(self) -> tuple[int, int]:
        return self._layout.seat_of(*self._trainer.seat)

    @property
    def is_measured(self) -> bool:
        """Whether `measure` has sealed the step, which has yet to be committed."""
        return self._trainer.phase == "measured"

    @property
    def is_boundary(self) -> bool:
        if (deal := self.progress.deal) is not None:
            return self.progress.calls_in_step + 1 >= len(deal.numbers)
        if self.forced_boundary is not None:
            return self.forced_boundary
        return self.progress.calls_in_step + 1 >= self._config.gradient_accumulation_steps

    def backward(
        self, loss: torch.Tensor, weight: float | None, retain_graph: bool, is_summed: bool
    ) -> int:
        """Returns what the loss is divided by.

        Micro-batches that are summed count as one together, so only trainers are averaged. A step
        with neither weights nor a deal counts as the accumulation count, as in DeepSpeed. In any
        other, backwards without a weight that no `step` separates count as one.
        """
        self._team_loss.raise_loss()
        self._attached.end_forwards()
        self.await_weights(with_team=True)
        deal, index = self.progress.deal, self.progress.calls_in_step
        self._check_dealt()
        if is_summed and (weight is not None or deal is not None):
            raise ConfigError("scale_wrt_gas=False goes with neither weight= nor zerod's loader")
        if self._gradients.micro_batches and is_summed != self._is_summed:
            raise ConfigError("scale_wrt_gas must be the same for all of a step's micro-batches")
        self._is_summed = is_summed
        if not self._gradients.micro_batches:
            self._unweighted, self._repeated_weight = set(), 0.0
        self.progress.is_weighted |= weight is not None
        is_unweighted = weight is None and not is_summed
        if weight is None:
            weight = 1.0 if deal is None else deal.sizes[index]
        accumulation = 1 if is_summed else self._config.gradient_accumulation_steps
        scale = self.progress.loss_scale
        if self._config.dtype == torch.float16:
            # So that a scale overflows where it does in DeepSpeed, and for any number of trainers.
            scale /= accumulation if deal is None else deal.total
        number = deal.numbers[index] if deal is not None and self._config.deterministic else None
        self._attached.refuse_changes()
        with self._weights.backward_pass():
            self._gradients.backward(loss, weight, scale, self.is_boundary, retain_graph, number)
        if weight > 0:
            self._layout.note_loss(loss)
        if is_unweighted and index in self._unweighted:
            self._repeated_weight, weight = self._repeated_weight + weight, 0
        elif is_unweighted:
            self._unweighted.add(index)
        if deal is None:
            return accumulation
        deal.weights[index] += weight
        return len(deal.numbers)

    @exclusive
    def step(self) -> StepResult | None:
        if self.is_measured and not self.is_interrupted:
            result = self._commit()
        elif not self._end_micro_batch(commits=True):
            return None
        else:
            with self.resumable():
                result = self.finish_pending()
        self._rank_monitor.raise_loss()
        return result

    @exclusive
    def measure(self, limit: float) -> float:
        """Seals the step, whose gradient is to be clipped to `limit`, and returns its norm."""
        if self.is_interrupted:
            self.finish_pending()
        if not self.is_measured:
            if not self.is_boundary:
                raise ConfigError("the gradient has a norm only at an accumulation boundary")
            self._max_norm = math.inf
            self._end_micro_batch(commits=False)
        earlier, self._max_norm = self._max_norm, min(self._max_norm, limit)
        with self.resumable():
            norm = self._membership.unless_lost(self._trainer.norm) or 0.0
        return min(norm, earlier) if math.isfinite(norm) else norm

    def discard(self, reason: str) -> StepResult | None:
        """Ends the open step as void."""
        self._transfers.abandon(reason)
        return self.step()

    @exclusive
    def finish_pending(self) -> StepResult | None:
        """Finishes the step that was just sealed, or a step, load or fetch that was cut short."""
        if (phase := self._trainer.phase) == "measured":
            if not self.is_interrupted:
                raise ZerodError("clip_grad_norm_ has ended the step's backward; step comes next")
            self._transfers.abandon("it was interrupted")
            return self._commit()
        self._checkpoints.finish_load()
        result = self._finish_step() if phase == "committed" else None
        if result is None:
            self._membership.unless_lost(self._weights.refresh)
        if result is not None or self.is_interrupted:
            self._attached.after_step()
        self.is_interrupted = False
        return result

    def await_weights(self, with_team: bool = False) -> None:
        """Finishes what is pending, and waits for weights on their way. That may lose the step.

        A rank of a team takes them straight from the daemons, unless it may wait `with_team`.
        """
        self.finish_pending()
        if with_team:
            self._weights.finish_gathering()
        self._weights.wait()

    def before_training_forward(self) -> None:
        """Others may have stepped since a restart, and a batch needs the weights of its step."""
        keeps_batches = self._layout.is_alone and self._membership.keeps_batches
        if keeps_batches and self._trainer.was_sent_away():
            self.reconnect()

    @exclusive
    def reconnect(self) -> None:
        """Finishes what is pending, and brings the trainer back if it needs no peer for that."""
        membership = self._membership
        while True:
            membership.resume()
            self.finish_pending()
            is_away = membership.is_step_lost() or membership.is_cut_off()
            if not (is_away and self._layout.is_alone):
                return
            if not membership.resume():  # It may have been sent away only just now.
                return self._rollbacks.rejoin_in_step() if self._is_in_step else self._catch_up()

    @exclusive
    def run_connected(self, call: Callable[[], _T]) -> _T:
        """Makes a call that needs no other trainer, and again if the session fails under it."""
        while True:
            self.reconnect()
            try:
                return call()
            except ZerodError:
                if not self._membership.resume() and not (
                    self._layout.is_alone and self._membership.is_cut_off()
                ):
                    raise

    @contextmanager
    def resumable(self) -> Iterator[None]:
        """If the block is interrupted, the weights may be stale until the next `finish_pending`."""
        try:
            with self.lock:
                yield
        except BaseException:
            self.is_interrupted = True
            raise

    @property
    def _trainer(self) -> _native.Trainer:
        return self._membership.trainer

    @property
    def _is_in_step(self) -> bool:
        progress = self.progress
        return bool(progress.deal or progress.calls_in_step or self._gradients.micro_batches)

    def _check_dealt(self) -> None:
        if self._config.deterministic and self.progress.deal is None:
            raise ConfigError(
                "with zerod.deterministic, every micro-batch must come from the loader that "
                "zerod.initialize returned"
            )

    def _end_micro_batch(self, commits: bool) -> bool:
        """Ends a micro-batch and, at a boundary, seals the step. Returns whether it did."""
        self._team_loss.raise_loss()
        self.finish_pending()
        self.await_weights(with_team=self.is_boundary)
        self._check_dealt()
        attached, deal = self._attached, self.progress.deal
        self._rank_monitor.raise_loss()
        self._gradients.refuse_outside_gradients()
        if deal is not None and deal.numbers and self._config.deterministic:
            self._end_in_order(deal.numbers[self.progress.calls_in_step])
        if not self.is_boundary:
            self.progress.calls_in_step += 1
            return False
        attached.follow_due_changes()
        attached.refuse_changes()
        self._checkpoints.before_step()
        with self.resumable():
            self._gradients.push_sums()
            attached.barrier("step")
            try:
                self._layout.confirm()
            except ConfigError:
                self._transfers.abandon("the ranks of its group disagree")
                raise
            self._weights.gather_edits()
            self._await_others()
            self._membership.unless_lost(attached.send_edits)
            self._membership.defer_failure(lambda: self._seal(commits))
        return True

    def _await_others(self) -> None:
        membership = self._membership
        self._rank_monitor.await_others(self.progress.steps, membership.count_trainers)
        if membership.resumes != self._resumes:
            membership.count_trainers()  # Some may have come back later, and the commit counts all.

    def _commit(self) -> StepResult | None:
        with self.resumable():
            values = self._commit_values(self._max_norm)
            self._membership.defer_failure(lambda: self._trainer.commit(values))
            return self.finish_pending()

    def _commit_values(
        self, max_norm: float
    ) -> tuple[list[tuple[str, Values]], float, bytes, bytes]:
        optimizer = self.progress.optimizer
        limit = self._config.gradient_clipping
        if max_norm < math.inf:
            is_set = limit > 0 and self._config.has_gradient_clipping
            limit = min(limit, max_norm) if is_set else max_norm
        state = self.progress.state_for_commit(self._trainer.seat[1])
        return group_values(optimizer), limit, state, self._attached.new_description()

    def _end_in_order(self, number: int) -> None:
        """Every micro-batch starts from the step's buffers, and the first one's changes count."""
        with self.resumable():
            self._gradients.end_micro_batch(number)
            self._membership.unless_lost(lambda: self._weights.rewind_buffers(offer=number == 0))

    def _seal(self, commits: bool) -> None:
        deal = self.progress.deal
        self._someone_sat_out |= deal is not None and deal.total < deal.numbers.step
        weight = self._gradients.weight
        dealt = [] if deal is None else list(zip(deal.numbers, deal.weights, strict=True))
        if self._is_summed:
            weight = min(weight, 1)
        elif weight > 0 and deal is None and not self.progress.is_weighted:
            weight = self._config.gradient_accumulation_steps
        elif weight > 0:
            weight -= self._repeated_weight
        if not self._layout.reports_weight:
            weight, dealt = 0, []
        commit = self._commit_values(math.inf) if commits else None
        self._trainer.seal(weight, commit, 0 if deal is None else deal.total, dealt)

    def _finish_step(self) -> StepResult | None:
        membership, trainer = self._membership, self._trainer
        decision = membership.defer_failure(trainer.decision)
        if decision is None and not membership.is_step_lost():
            trainer.finish_step()
            return None
        lr, scale = self.progress.learning_rates[0], self.progress.loss_scale
        is_cut_off, has_resumed = self._poll_peers(decision)
        if decision is None or is_cut_off:
            is_orderly = membership.keeps_batches and self._any_peer(trainer.lost_step_to_stop())
            before = self.progress.steps
            self._catch_up()
            admission = trainer.admission
            outcome = admission.progress.last_outcome
            if admission.own_step and outcome and self.progress.steps == before + 1:
                norm, trainers = admission.own_step  # It was decided, but the reply was lost.
                return StepResult(outcome, self.progress.steps, norm, lr, scale, trainers)
            if is_orderly:
                raise BatchLost(
                    f"a daemon of job '{self._membership.job}' was stopped, and could not wait for "
                    f"step {before + 1} to end, so this batch was not applied; feed it again, or "
                    "give the daemons a longer --shutdown-timeout"
                )
            self.progress.record_void("this trainer was cut off from the job")
            return StepResult("void", self.progress.steps, 0, lr, scale, self.progress.trainers)
        self._rank_monitor.note_decision(decision, trainer.seat[1])
        self._transfers.report_fallbacks()
        self._apply(decision, has_resumed)
        if self._any_peer(membership.is_step_lost()):
            self._catch_up()
        try:
            decision.raise_error()
        except ConfigError as error:
            if self._someone_sat_out:
                error.add_note(_SAT_OUT)
            raise
        return StepResult(
            decision.outcome, decision.step, decision.grad_norm, lr, scale, decision.trainers
        )

    def _poll_peers(self, decision: _native.Decision | None) -> tuple[bool, bool]:
        """A team can take a decision only together, since it gathers the weights.

        Returns whether any of it is cut off, and whether any has resumed since the last step.
        """
        membership = self._membership
        resumes, self._resumes = self._resumes, membership.resumes
        if self._layout.is_alone:
            return False, False
        # The teammate may be alive, and waiting for the team to rejoin.
        is_broken = decision is not None and decision.outcome == "void"
        is_broken &= bool(self._trainer.team_loss())
        is_cut_off = membership.is_step_lost() or is_broken
        try:
            with self._team_loss.naming():
                if is_broken and self._config.address is None:
                    raise Unavailable("the team has ended")
                if not self._any_peer(is_cut_off or resumes != membership.resumes):
                    return False, False
                return self._any_peer(is_cut_off), True
        except ZerodError:  # What is left of the team can still save the last step.
            self._layout.close()
            if decision is None:
                self._trainer.finish_step()
            else:
                self._apply(decision, has_resumed=False)
            raise

    def _apply(self, decision: _native.Decision, has_resumed: bool) -> None:
        """Brings the weights and the progress to the step that was decided."""
        self._weights.expect(decision.changed)
        self._gradients.reset()
        if decision.moved or has_resumed:
            self._transfers.follow_placement()
            self._weights.follow_placement()
        try:
            self.progress.is_consistent = False
            self._trainer.finish_step()
            self.progress.record(decision)
        finally:
            self.progress.begin_step()
            self._membership.defer_failure(lambda: self._weights.refresh(may_overlap=True))

    def _any_peer(self, is_true: bool) -> bool:
        """Asks the peers too, unless the daemon is private, since that one never comes back."""
        return is_true if self._config.address is None else self._layout.any(is_true)

    def _catch_up(self) -> None:
        """Rejoins, and takes the job's weights and progress."""
        membership, progress = self._membership, self.progress
        trainer, before = self._trainer, progress.steps
        with self.resumable():
            trainer.begin_catch_up()
            while True:
                if self._any_peer(not trainer.is_behind() or trainer.is_cut_off()):
                    membership.rejoin()
                admission = trainer.admission
                is_rolled_back = admission.job_id != self._job_id
                is_unchanged = not is_rolled_back and admission.progress.step == progress.steps
                self._gradients.reset()
                progress.follow(admission, is_unchanged)
                self._transfers.follow_placement()
                self._weights.follow_placement()
                membership.defer_failure(partial(self._weights.renew, keep_edits=is_unchanged))
                if not self._any_peer(membership.has_failed()):
                    break
            trainer.end_catch_up()
            self._job_id = admission.job_id
            has_missed_steps = progress.steps > before
            self._rank_monitor.note_return(progress.steps, trainer.seat[1], has_missed_steps)
        if is_rolled_back:
            self._rollbacks.tell(admission.job_id, before, progress.steps)
        else:
            log.warning("rejoined job '%s' at step %d", membership.job, progress.steps)
