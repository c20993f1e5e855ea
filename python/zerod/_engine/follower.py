"""Brings a trainer to each step that its job decides, and back into the job if it is cut off.

The C++ client knows the step's phase. A trainer whose session fails in mid-step computes on, but
pushes nothing. At the boundary it rejoins, catches up with the job, and reports the step as void.
With the script's own loader, a daemon's orderly stop does not lead there: see `Membership`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

from zerod import _native
from zerod._base.locking import exclusive
from zerod._base.logs import log
from zerod._client.connection import Connection
from zerod._config import Config
from zerod._engine.attached_model import AttachedModel
from zerod._engine.checkpoints import Checkpoints
from zerod._engine.open_step import OpenStep
from zerod._engine.progress import Progress
from zerod._engine.rollbacks import Rollbacks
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


class Follower:
    def __init__(
        self,
        config: Config,
        connection: Connection,
        layout: Layout,
        progress: Progress,
        weights: Weights,
        attached: AttachedModel,
        open_step: OpenStep,
        rollbacks: Rollbacks,
        checkpoints: Checkpoints,
    ) -> None:
        self.progress = progress
        self.lock = connection.lock
        self.resumable = connection.membership.resumable
        self._config = config
        self._membership = connection.membership
        self._transfers = connection.transfers
        self._rank_monitor = connection.rank_monitor
        self._team_loss = connection.team_loss
        self._layout = layout
        self._weights = weights
        self._attached = attached
        self._open = open_step
        self._sealer = open_step.sealer
        self._own_updates = open_step.own_updates
        self._rollbacks = rollbacks
        self._checkpoints = checkpoints
        self._job_id = self._membership.admission.job_id

    @property
    def seat(self) -> tuple[int, int]:
        return self._layout.seat_of(*self._trainer.seat)

    @property
    def is_interrupted(self) -> bool:
        """Whether an exception has left work for `finish_pending`."""
        return self._trainer.is_interrupted()

    @exclusive
    def finish_pending(self) -> StepResult | None:
        """Finishes the step that was just committed, or an interrupted step, load or fetch."""
        trainer = self._trainer
        if trainer.phase == "reopening":
            self._membership.defer_failure(lambda: trainer.reopen(False, False, [], []))
        if self.is_interrupted and trainer.phase in ("measured", "void"):
            self._transfers.abandon("it was interrupted")
            self._sealer.commit_void()
        self._checkpoints.finish_load()
        result = self._finish_step() if trainer.phase == "committed" else None
        if result is None and trainer.phase != "void":
            self._membership.unless_lost(self._weights.refresh)
        if result is not None or self.is_interrupted:
            self._attached.after_step()
        trainer.end_interrupt()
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

    def run_reading(self, call: Callable[[], _T]) -> _T:
        """Like `run_connected`, for a call that needs the last step's weights."""
        self.await_weights()
        return self.run_connected(call)

    def synchronize(self) -> None:
        """Returns once the trainer is in its job, and has the last step's weights."""
        self.finish_void()
        self.await_weights()
        self.reconnect()

    def finish_void(self) -> None:
        """Ends the open step if it is known to be void, since it takes no more calls then."""
        if self._trainer.phase == "void":
            with self.resumable():
                self._sealer.commit_void()
                self.finish_pending()

    @property
    def _trainer(self) -> _native.Trainer:
        return self._membership.trainer

    @property
    def _is_in_step(self) -> bool:
        progress = self.progress
        return bool(progress.deal or progress.calls_in_step or self._open.has_gradients)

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
        self._rank_monitor.note_decision(decision, membership.trainers)
        self._transfers.report_fallbacks()
        self._apply(decision, has_resumed)
        if self._any_peer(membership.is_step_lost()):
            self._catch_up()
        try:
            decision.raise_error()
        except ConfigError as error:
            if self._sealer.someone_sat_out:
                error.add_note(_SAT_OUT)
            raise
        return StepResult(
            decision.outcome, decision.step, decision.grad_norm, lr, scale, decision.trainers
        )

    def _poll_peers(self, decision: _native.Decision | None) -> tuple[bool, bool]:
        """A team can take a decision only together, since it gathers the weights.

        Returns whether any of it is cut off, and whether any has resumed since the last step.
        """
        membership, has_resumed = self._membership, self._membership.has_resumed_in_step
        membership.note_step_end()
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
                if not self._any_peer(is_cut_off or has_resumed):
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
        self._open.end(decision)
        if decision.moved or has_resumed:
            self._transfers.follow_placement()
            self._weights.follow_placement()
        try:
            self._membership.defer_failure(self._own_updates.take_shared)
            self.progress.record(decision, self._trainer.finish_step)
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
                self._open.drop(is_state_replaced=not is_unchanged)
                progress.follow(admission, is_unchanged)
                self._transfers.follow_placement()
                self._weights.follow_placement()
                membership.defer_failure(partial(self._weights.renew, keep_edits=is_unchanged))
                if not self._any_peer(membership.has_failed()):
                    break
            trainer.end_catch_up()
            self._job_id = admission.job_id
            has_missed_steps = progress.steps > before
            self._rank_monitor.note_return(progress.steps, membership.trainers, has_missed_steps)
        if is_rolled_back:
            self._rollbacks.tell(admission.job_id, before, progress.steps)
        else:
            log.warning("rejoined job '%s' at step %d", membership.job, progress.steps)
