"""Follows a scheduler that the script steps itself, as a plain loop does.

A step's commit has the schedule from before the script's `scheduler.step()`. So as the script goes
on, the trainer *restates* it, for the last time just before the next commit. Whoever resumes from a
step that was not restated makes up for that call if it was due, by the interval between the last
two.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from zerod._optim.schedule import Schedule

# What the script is about to do: something that says nothing of its schedule, a training pass, or
# the next commit or its last call.
Moment = Literal["other", "training", "last"]


class ScriptSchedule:
    def __init__(self, is_kept: bool) -> None:
        """The job's state `is_kept` if it outlasts the trainers, in the job or a periodic save."""
        self.is_in_step = False  # The script is in `optimizer.step()`.
        self.was_plain = True  # `optimizer.step()` has ended the job's last step, if it has one.
        self._is_kept = is_kept
        # The last two plain steps after which the script has stepped its scheduler. Until the
        # second step shows otherwise, it is taken to do so after each.
        self._stepped_after = [0, 0]
        # Whether the script has been seen to change the schedule after a training pass: before
        # its first step, which it then does before each; or only later, as a GAN's loop does.
        self._comes_first = self._comes_late = False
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
        self._committed: Any = None  # The scheduler's state at the last commit.
        self._at_pass: Any = None  # Its state at the first training pass since.
        self._open: dict[str, Any] | None = None  # That commit's state, while it may be restated.

    def entries(self) -> dict[str, Any]:
        """Returns its part of the client state."""
        entries: dict[str, Any] = {"is_plain": self.was_plain}
        return entries | ({"scheduled_after": self._stepped_after} if self.is_in_step else {})

    def note_commit(self, schedule: dict[str, Any], steps: int) -> None:
        """`steps` are those before the one that is being committed."""
        self.was_plain, present = self.is_in_step, schedule["scheduler"]
        if self._at_pass not in (None, present):
            self._comes_first |= self._committed is None
            self._comes_late = True
        if self.is_in_step and self._committed not in (None, present):
            self._stepped_after = [self._stepped_after[1], steps]
        self._committed, self._at_pass = present, None

    def announce(self, state: dict[str, Any]) -> bool:
        """Returns whether it will restate the commit that has this state. It may add to that."""
        has_scheduler = self.is_in_step and state["schedule"]["scheduler_type"] is not None
        if has_scheduler and self._comes_first:
            state["restated_schedule"] = state["schedule"]
        self._open = state if has_scheduler and self._is_kept and not self._comes_first else None
        return self._open is not None

    @property
    def is_watching(self) -> bool:
        """Whether `restated` has anything to do."""
        return self._is_kept and self.was_plain and (self._open is not None or not self._committed)

    def restated(self, schedule: Schedule, moment: Moment) -> dict[str, Any] | None:
        """Returns the state to send, if any."""
        present, state = schedule.state_dict(), self._open
        if moment == "training" and self._at_pass is None:
            self._at_pass = present["scheduler"]
        if state is None:
            return None
        # An unchanged schedule is news once the script would have changed it.
        is_news = moment == "training" and not self._comes_late
        known = state.get("restated_schedule", None if is_news else state["schedule"])
        if moment == "last":
            self._open = None
        elif present == known:
            return None
        state["restated_schedule"] = present
        return state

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
