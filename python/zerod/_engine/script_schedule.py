"""Follows a scheduler that the script steps itself, as a plain loop does.

A step's commit has the schedule from before the script's `scheduler.step()`. So as the script goes
on, the trainer *restates* it, for the last time just before the next commit. Whoever resumes from a
step that was not restated makes up for that call if it was due, by the interval between the last
two.

A script that has stepped its scheduler once before its first step *leads*: it seems to do so before
each step, and not after. If it resumes with a schedule that has the call for its next step already,
and makes that call again, the second is taken back.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from zerod._native import Progress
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
        self._leads = False
        self._start: dict[str, Any] | None = None  # The schedule that it got, until its first step.
        self.forget_commit()

    def note_start(self, schedule: Schedule) -> None:
        """Call it whenever the script is given a schedule."""
        self._start = schedule.state_dict() if self._is_kept and not self.is_in_step else None

    @contextmanager
    def stepping(self, schedule: Schedule) -> Iterator[None]:
        """Surrounds `optimizer.step()`."""
        self._review_start(schedule)
        self.is_in_step = True
        try:
            yield
        finally:
            self.is_in_step = False

    def forget_commit(self) -> None:
        """Call it when the job's state is no longer the one that this trainer has committed."""
        self._committed: dict[str, Any] | None = None  # The schedule at the last commit.
        self._at_pass: Any = None  # The scheduler's state at the first training pass since.
        self._open: dict[str, Any] | None = None  # That commit's state, while it may be restated.
        self._is_ahead = False  # The schedule that was taken up has a leading script's next call.

    def entries(self) -> dict[str, Any]:
        """Returns its part of the client state."""
        entries: dict[str, Any] = {"is_plain": self.was_plain}
        entries |= {"script_leads": True} if self._leads else {}
        return entries | ({"scheduled_after": self._stepped_after} if self.is_in_step else {})

    def entries_for_leaving(self, schedule: Schedule) -> dict[str, Any]:
        """Says whether the schedule has a call for a step that the script will not take now."""
        has_started = self._start is not None
        has_repeated = self._review_start(schedule)
        committed = self._committed and self._committed["scheduler"]
        has_led = self._leads and committed not in (None, schedule.state_dict()["scheduler"])
        is_ahead = has_led or has_repeated or (has_started and self._is_ahead)
        return {"schedule_is_ahead": True} if is_ahead else {}

    def _review_start(self, schedule: Schedule) -> bool:
        """Returns whether the script has stepped the scheduler once since it was given that."""
        start, self._start = self._start, None
        if start is None or not schedule.is_one_step_after(start, takes_back=self._is_ahead):
            return False
        self._leads = True
        return True

    def note_commit(self, schedule: dict[str, Any], steps: int) -> None:
        """`steps` are those before the one that is being committed."""
        self.was_plain, present = self.is_in_step, schedule["scheduler"]
        if self._at_pass not in (None, present):
            self._comes_first |= self._committed is None
            self._comes_late = True
        if self.is_in_step and self._committed and self._committed["scheduler"] != present:
            self._stepped_after = [self._stepped_after[1], steps]
        self._committed, self._at_pass, self._start = schedule, None, None
        self._leads &= self.is_in_step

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

    def take(self, state: dict[str, Any], progress: Progress) -> tuple[dict[str, Any], int]:
        """Returns a state's schedule, and how often the scheduler must then be stepped."""
        schedule, steps = state["schedule"], int(progress.last_outcome == "applied")
        if "scheduled_after" in state and progress.last_outcome is not None:
            schedule, steps = self._take_plain(state, progress.step)
        if self.is_in_step:  # The script is about to make the call that follows a step.
            return state["schedule"], 0
        has_call = steps > 0 or schedule["scheduler"] != state["schedule"]["scheduler"]
        self._leads |= state.get("script_leads", False)
        self._is_ahead = (self._leads and has_call) or state.get("schedule_is_ahead", False)
        return schedule, steps

    def _take_plain(self, state: dict[str, Any], step: int) -> tuple[dict[str, Any], int]:
        earlier, last = map(int, state["scheduled_after"])
        schedule, restated = state["schedule"], state.get("restated_schedule")
        is_due = step - last == (last - earlier or 1)
        if restated is not None:
            is_due = restated["scheduler"] != schedule["scheduler"]
        self._stepped_after = [last, step] if is_due else [earlier, last]
        return (schedule, is_due) if restated is None else (restated, 0)
