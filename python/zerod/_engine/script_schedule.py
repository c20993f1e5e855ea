"""Follows a scheduler that the script steps itself, as a plain loop does.

A step's commit has the schedule from before the script's `scheduler.step()`. So once the script has
gone on, the trainer *restates* it. Whoever resumes from a step that was not restated makes up for
that call if it was due, going by the interval between the last two.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from zerod._optim.schedule import Schedule

# A script that steps its scheduler after each step does so at once. Any other may evaluate first.
_AT_ONCE_S = 1


class ScriptSchedule:
    def __init__(self, is_kept: bool, timeout_s: float) -> None:
        """The job's state `is_kept` if it outlasts the trainers, in the job or a periodic save."""
        self.is_in_step = False  # The script is in `optimizer.step()`.
        # Whether `optimizer.step()` has ended the job's last step. It is None before the first.
        self.was_plain: bool | None = None
        self._is_kept = is_kept
        self._timeout_s = timeout_s
        # The last two plain steps after which the script has stepped its scheduler. Until the
        # second step shows otherwise, it is taken to do so after each.
        self._stepped_after = [0, 0]
        self.forget_commit()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self.is_in_step = True
        try:
            yield
        finally:
            self.is_in_step = False

    def forget_commit(self) -> None:
        """Call it when the job's state is no longer the one that this trainer has committed."""
        self._scheduler: Any = None  # Its state at the last commit.
        self._open: dict[str, Any] | None = None  # That commit's state, while it may be restated.

    def entries(self) -> dict[str, Any]:
        """Returns its part of the client state."""
        entries: dict[str, Any] = {} if self.was_plain is None else {"is_plain": self.was_plain}
        return entries | ({"scheduled_after": self._stepped_after} if self.is_in_step else {})

    def note_commit(self, schedule: dict[str, Any], steps: int) -> None:
        """`steps` are those before the one that is being committed."""
        self.was_plain = self.is_in_step
        if self.is_in_step and schedule["scheduler_type"] is not None:
            if self._scheduler not in (None, schedule["scheduler"]):
                self._stepped_after = [self._stepped_after[1], steps]
            self._scheduler = schedule["scheduler"]

    def announce(self, state: dict[str, Any]) -> float:
        """Returns within how many seconds it will restate the commit with this state, or 0."""
        is_due = self._is_kept and self.is_in_step and state["schedule"]["scheduler_type"]
        self._open = state if is_due else None
        earlier, last = self._stepped_after
        return 0 if not is_due else _AT_ONCE_S if last - earlier == 1 else self._timeout_s

    @property
    def may_restate(self) -> bool:
        return self._open is not None and not self.is_in_step

    def restated(self, schedule: Schedule, is_certain: bool) -> dict[str, Any] | None:
        """Returns the state to send, if any.

        An unchanged schedule is news only if it `is_certain` that the script will leave it so.
        """
        assert self._open is not None
        present, sent = schedule.state_dict(), self._open.get("restated_schedule")
        if present == (sent or (None if is_certain else self._open["schedule"])):
            return None
        self._open |= {"restated_schedule": present}
        return self._open

    def close(self) -> None:
        """What the script does from now on is part of the next step."""
        self._open = None

    def take(self, state: dict[str, Any], step: int) -> tuple[dict[str, Any], int]:
        """Takes up the state that was committed with a plain `step`.

        Returns the schedule, and how often the scheduler must then be stepped.
        """
        earlier, last = map(int, state["scheduled_after"])
        schedule, restated = state["schedule"], state.get("restated_schedule")
        is_due = step - last == (last - earlier or 1)
        if restated is not None:
            is_due = restated["scheduler"] != schedule["scheduler"]
        self._stepped_after = [last, step] if is_due else [earlier, last]
        if restated is None or self.is_in_step:
            return schedule, is_due
        return restated, 0
