"""Keeps a trainer in its job, and brings it back when its session has failed.

The C++ client latches a session's failure, and knows the step's phase. A script cannot be told of
a failure in mid-step, so the failure is *deferred*: the script computes on, its step is *lost*,
and the step's end rejoins the job and reports the step as void.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from zerod import _native
from zerod._base.locking import exclusive, make_lock
from zerod._base.logs import log
from zerod._client.rank_monitor import RankMonitor
from zerod._client.team_loss import TeamLoss
from zerod.errors import ZerodError

_T = TypeVar("_T")


class Membership:
    """There are two ways back into the job. After `rejoin`, the open step is void.

    A trainer that a daemon's orderly stop has sent away before it had pushed may `resume` instead,
    and goes on as if nothing had happened. Once it has pushed, its `hold` makes that stop wait.
    """

    def __init__(
        self,
        trainer: _native.Trainer,
        job: str,
        keeps_batches: bool,
        rank_monitor: RankMonitor,
        team_loss: TeamLoss,
        on_resume: Callable[[], None],
    ) -> None:
        """A trainer that `keeps_batches` cannot compute a step again, so it holds and resumes."""
        # It is held for each use of the trainer, and through a step: any thread may read a weight.
        self.lock = make_lock()
        self.job = job
        self.keeps_batches = keeps_batches
        # Each of these begins a new session.
        self.rejoins = self.resumes = 0
        self._resumes_before_step = 0
        self._trainer: _native.Trainer | None = trainer
        self._rank_monitor = rank_monitor
        self._team_loss = team_loss
        self._on_resume = on_resume
        self._pid = os.getpid()
        self._may_resume = True
        self._last_logged_session = -1

    @property
    def usable(self) -> bool:
        return self._trainer is not None and os.getpid() == self._pid

    @property
    def trainer(self) -> _native.Trainer:
        if os.getpid() != self._pid:
            raise ZerodError("a forked child cannot use its parent's engine")
        if self._trainer is None:
            raise ZerodError("the engine is closed")
        return self._trainer

    @property
    def admission(self) -> _native.Admission:
        return self.trainer.admission

    @property
    def trainers(self) -> int:
        """How many the open attempt has, as far as this one has heard."""
        return self.trainer.seat[1]

    @property
    def has_resumed_in_step(self) -> bool:
        return self.resumes != self._resumes_before_step

    def note_step_end(self) -> None:
        self._resumes_before_step = self.resumes

    def is_cut_off(self) -> bool:
        """Whether the session has ended, even if no call has failed yet. Any thread may ask."""
        return self.trainer.is_cut_off()

    def release(self) -> _native.Trainer:
        """Hands the trainer over for leaving. The membership cannot be used afterwards."""
        trainer, self._trainer = self.trainer, None
        return trainer

    @exclusive
    def has_failed(self) -> bool:
        """Whether the session has failed in a way that `rejoin` may mend."""
        return self.trainer.may_rejoin()

    @exclusive
    def is_step_lost(self) -> bool:
        """Whether the session has failed, or the trainer has rejoined and not yet caught up."""
        return self.trainer.is_step_lost()

    @contextmanager
    def resumable(self) -> Iterator[None]:
        """Holds the lock. After an exception, the trainer's next call finishes the block's work."""
        try:
            with self.lock:
                yield
        except BaseException:
            if self._trainer is not None:
                self._trainer.note_interrupt()
            raise

    def defer_failure(self, call: Callable[[], _T]) -> _T | None:
        """Returns what the call does, or None if the session `has_failed` under it."""
        try:
            return call()
        except ZerodError as error:
            if not self.usable or not self.has_failed():
                raise
            if self._last_logged_session != (session := self.rejoins + self.resumes):
                self._last_logged_session = session
                self._rank_monitor.note_rejoining()
                log.warning("cut off from job '%s': %s", self.job, error)
            return None

    def unless_lost(self, call: Callable[[], _T]) -> _T | None:
        """Like `defer_failure`, for a call that a lost step has no use for."""
        return None if self.is_step_lost() else self.defer_failure(call)

    @exclusive
    def rejoin(self) -> None:
        """Raises the cause of the failure if it cannot. All of a team must call it."""
        self.rejoins += 1
        self._rank_monitor.note_rejoining()
        self.trainer.rejoin()

    @exclusive
    def resume(self) -> bool:
        """Returns whether it was cut off, and is back with nothing lost. It needs no other rank."""
        if not (self.usable and self._may_resume and self.is_cut_off()):
            return False
        is_wanted = self._team_loss.may_return_alone
        if not (is_wanted if self.trainer.team_loss() else self.keeps_batches):
            return False
        if not self.trainer.resume():
            return False
        self.resumes += 1
        self._rank_monitor.note_resuming()
        self._on_resume()
        log.info("back in job '%s', with nothing lost", self.job)
        return True

    def resuming(self, call: Callable[[], _T]) -> _T:
        """Makes the call, and makes it again whenever it fails and the trainer can `resume`."""
        while True:
            try:
                return call()
            except ZerodError:
                if not self.resume():
                    raise

    @contextmanager
    def without_resuming(self) -> Iterator[None]:
        """For a caller that must not wait for a daemon's return."""
        before, self._may_resume = self._may_resume, False
        try:
            yield
        finally:
            self._may_resume = before

    def hold(self) -> None:
        """Call it before anything that could not be done again after a daemon's restart."""
        if self.keeps_batches and not self.trainer.has_pushed():
            self.count_trainers()

    @exclusive
    def count_trainers(self) -> int | None:
        """Holds the open attempt, and returns how many trainers it has. None if it is lost."""

        def hold() -> int:
            self.resuming(self.trainer.hold)
            return self.trainers

        return None if self.trainer.is_behind() else self.defer_failure(hold)
