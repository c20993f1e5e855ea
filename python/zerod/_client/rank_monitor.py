"""Keeps a launch from training on without a rank whose data nobody else would read.

The coordinator says how many trainers a step has, but not why one is missing. So when that number
falls, each rank reports in the launch's store. A rank is accounted for if it is present, has
closed its engine, or is on its way back into the job.
"""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from torch._C._distributed_c10d import Store
from torch.distributed import DistError

from zerod._base.logs import log
from zerod._native import Decision
from zerod.errors import TrainerLost

_T = TypeVar("_T")
_CLOSED = "closed"
_REJOINING = "rejoining"
_ANSWER_S = 5  # All ranks hear of a decision at once, so those that live answer at once.
_POLL_S = 0.05
_REMINDER_S = 30
_STORE_S = 30
# A rank is readmitted only between two steps, so the others go on meanwhile, but slowly.
_REJOIN_PAUSE_S = 1
_REJOIN_S = 120
_NAMED = 8


class RankMonitor:
    def __init__(
        self, store: Store | None, rank: int, world_size: int, least: int, timeout_s: float
    ) -> None:
        """`store` is this engine's own part of the launch's. `least` is `min_trainers`.

        With a `world_size` of 1 nobody is ever missed.
        """
        self.would_be_missed = world_size > 1  # Whether this rank's leaving would stop the others.
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._least = least
        self._timeout_s = timeout_s
        self._expected = world_size
        self._is_behind = False  # The others have taken steps without this rank.
        self._has_returned = False  # It is back after a restart, and the others may not be.
        self._waits_since: float | None = None  # When it began to wait for ranks that rejoin.
        self._loss = ""

    def await_others(self, steps: int, count: Callable[[], int | None]) -> None:
        """Waits before a seal for the ranks that have yet to notice a daemon's restart.

        `count` tells how many trainers the step has by now, or None if this one is cut off.
        """
        start = time.monotonic()
        reminder = start + _REMINDER_S
        while self._has_returned and self._world_size > 1 and (trainers := count()) is not None:
            if not self._is_short(trainers):
                break
            answers = self._read_answers()
            if answers is None or time.monotonic() - start >= self._timeout_s:
                self._review(steps, trainers, "not all have rejoined the job")
                break
            away = [answer for answer in answers if answer in (_CLOSED, _REJOINING)]
            if trainers + len(away) >= self._world_size:
                self._expected = trainers + away.count(_REJOINING)
                break
            if time.monotonic() >= reminder:
                reminder += _REMINDER_S
                log.warning("still waiting for the other ranks to come back into the job")
            time.sleep(_POLL_S)
        self._has_returned = False
        self.raise_loss()

    def raise_loss(self) -> None:
        if self._loss:
            raise TrainerLost(
                f"{self._loss}. The launch takes no more steps, since it would leave out that "
                "data, but engine.save_checkpoint still works. To go on with fewer ranks, set "
                "zerod.elastic; a rank that is to finish early must call engine.close()"
            )

    def note_decision(self, decision: Decision, trainers: int) -> None:
        """Looks for lost ranks after a decision. `trainers` is the size of the next attempt."""
        cause = decision.reason if decision.outcome == "void" else ""
        if not cause and decision.trainers > trainers:
            cause = "it ended while the step was being decided"
        if self._is_behind and " left " in cause:  # The others have run out of batches first.
            self._expected = trainers
        self._review(decision.step, trainers, cause)

    def note_rejoining(self) -> None:
        self._publish(_REJOINING)

    def note_return(self, steps: int, trainers: int, has_missed_steps: bool) -> None:
        self._is_behind |= has_missed_steps
        self._has_returned = True
        self._publish(_present(steps, trainers))

    def note_resuming(self) -> None:
        self._has_returned = True
        self._publish("")

    def note_closing(self) -> None:
        """Lets the others go on without this rank, unless its script is failing."""
        if not self._loss and not _is_failing():
            self._publish(_CLOSED)
            self.would_be_missed = False
        self._store = None  # Rank 0 serves the store for as long as it holds it.

    def _is_short(self, trainers: int) -> bool:
        is_enough = self._least < self._world_size and trainers >= self._least
        return self._world_size > 1 and trainers < self._expected and not (is_enough or self._loss)

    def _review(self, steps: int, trainers: int, cause: str) -> None:
        if self._is_short(trainers):
            answers = self._poll_ranks(_present(steps, trainers))
            if answers is None:
                # Without the store, a rank that has left quietly between steps counts as closed.
                self._loss = cause and f"a rank is gone at step {steps}: {cause}"
            elif self._awaits_returns(answers):
                return time.sleep(_REJOIN_PAUSE_S)
            elif gone := _ranks_with("", answers) or _ranks_with(_REJOINING, answers):
                self._loss = f"{_name(gone)} gone at step {steps}" + f": {cause}" * bool(cause)
        self._expected, self._waits_since = trainers, None

    def _awaits_returns(self, answers: list[str]) -> bool:
        if not all(answers) or _REJOINING not in answers:
            return False
        self._waits_since = self._waits_since or time.monotonic()
        return time.monotonic() - self._waits_since < min(_REJOIN_S, self._timeout_s)

    def _poll_ranks(self, present: str) -> list[str] | None:
        """Returns each rank's answer, which is empty if it is absent. None if the store fails."""
        self._publish(present)
        deadline = time.monotonic() + _ANSWER_S
        while (texts := self._read_answers()) is not None:
            answers = [text if text in (present, _CLOSED, _REJOINING) else "" for text in texts]
            if all(answers) or time.monotonic() >= deadline:
                return answers
            time.sleep(_POLL_S)
        return None

    def _read_answers(self) -> list[str] | None:
        if (store := self._store) is None:
            return None
        keys = [str(rank) for rank in range(self._world_size)]

        def read() -> list[str]:
            for key in [] if store.check(keys) else keys:
                store.compare_set(key, "", "")  # Reading waits for a key that is missing.
            return [text.decode() for text in store.multi_get(keys)]

        return _in_time(read)

    def _publish(self, text: str) -> None:
        if (store := self._store) is not None:
            with suppress(DistError):  # No reply is awaited, so this cannot hang.
                store.set(str(self._rank), text)


class StorelessRankMonitor(RankMonitor):
    """Monitors trainers that were started by hand, and so have no store to report in.

    One that goes without making an attempt void has closed its engine. After a daemon's restart
    they wait for each other only as long as the coordinator does.
    """

    def __init__(self, least: int, timeout_s: float) -> None:
        super().__init__(None, 0, least, least, timeout_s)

    def await_others(self, steps: int, count: Callable[[], int | None]) -> None:
        self.raise_loss()

    def _is_short(self, trainers: int) -> bool:
        return trainers < self._least and super()._is_short(trainers)


def _present(steps: int, trainers: int) -> str:
    return f"present at step {steps} among {trainers}"


def _ranks_with(answer: str, answers: list[str]) -> list[int]:
    return [rank for rank, each in enumerate(answers) if each == answer]


def _is_failing() -> bool:
    """Returns whether an exception is propagating, as through a `finally`."""
    error = sys.exception()
    if isinstance(error, SystemExit):
        return bool(error.code)
    return error is not None and not isinstance(error, StopIteration | GeneratorExit)


def _in_time(call: Callable[[], _T]) -> _T | None:
    """Returns None if the store fails or hangs, as it does if its server is frozen."""
    results: list[_T] = []

    def run() -> None:
        with suppress(DistError):
            results.append(call())

    thread = threading.Thread(target=run, name="zerod-store-call", daemon=True)
    thread.start()
    thread.join(_STORE_S)
    return results[0] if results else None


def _name(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]} is"
    more = f" and {len(ranks) - _NAMED} more" * (len(ranks) > _NAMED)
    return f"ranks {', '.join(map(str, ranks[:_NAMED]))}{more} are"
