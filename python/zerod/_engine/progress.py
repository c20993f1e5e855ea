"""What a trainer advances after each decision, and hands on to later trainers and checkpoints."""

import hashlib
import json
import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer

from zerod import _native
from zerod._base.logs import log
from zerod._base.tagged_json import decode, encode, is_whole
from zerod._checkpoint.extra_states import ExtraStates
from zerod._config import Config
from zerod._engine.script_schedule import Moment, ScriptSchedule
from zerod._optim.loss_scaler import LossScaler
from zerod._optim.rules import hyperparameters, rate_of
from zerod._optim.schedule import Schedule, Scheduler
from zerod.errors import ConfigError, NonFiniteGradient, ZerodError

_STATE_VERSION = 1
_MAX_VOID_IN_A_ROW = 20


@dataclass(eq=False)
class Deal:
    """This trainer's share of the open step's micro-batches, if zerod's loader has dealt it."""

    samples: int  # These two are of the whole step.
    total: int
    numbers: range
    sizes: list[float]  # As fractions of a full micro-batch.
    weights: list[float]  # What backward has added.


class Progress:
    def __init__(
        self, model: nn.Module, optimizer: Optimizer, scheduler: Scheduler | None, config: Config
    ) -> None:
        self.extra_states = ExtraStates(model, config.elastic or config.periodic_save is not None)
        self._schedule = Schedule(optimizer, scheduler)
        self.usual_batch_size = config.train_batch_size or 0
        self._usual_trainers = config.world_size
        self._has_loader = config.loader is not None
        self._sealers = config.world_size  # The trainers of the step that was last committed.
        self._void_in_a_row = 0
        self.optimizer = optimizer
        self.scheduler = scheduler
        # It is false while a decision is being recorded, and stays so if that is interrupted.
        self._is_consistent = True
        self.scaler = LossScaler(config.loss_scale)
        self.steps = 0
        self.skipped_steps = 0
        self.samples = 0
        # From a resume, a load or a rollback until the next step, if no samples had been counted.
        self.lacks_position = False
        # The stored groups, if the last resume or load has left the script's in their place.
        self.overruled_groups: list[dict[str, Any]] = []
        self.trainers = 0
        # What a framework needs to go on from the last step, and from the open one. It is JSON.
        self.bookmark: Any = None
        self.next_bookmark: Any = None
        self.calls_in_step = 0  # Calls of `engine.step()` since the last boundary.
        self.is_weighted = False  # The script has given a backward of the open step a weight.
        self.deal: Deal | None = None
        self._scheduler_was_replaced = False
        is_kept = config.job is not None or config.periodic_save is not None
        self._script = ScriptSchedule(is_kept)
        # The job's schedule and its steps to come, for a scheduler that the script has yet to set.
        self._unclaimed: tuple[dict[str, Any], int] | None = None
        self._advances = 0  # The steps that the scheduler has behind it.
        # By part of the state, why it could not be restored. The weights can be read all the same.
        self._faults: dict[Literal["all", "scheduler"], str] = {}
        self._start = self._schedule.state_dict()
        # Tells a script that asks for the job's schedule from one that asks for another.
        start = json.dumps(self._start | {"groups": hyperparameters(optimizer)})
        self.schedule_id = hashlib.sha256(start.encode()).hexdigest()[:12]

    @property
    def learning_rates(self) -> list[float]:
        """What the next step will use in each parameter group."""
        return [rate_of(group) for group in self.optimizer.param_groups]

    @property
    def loss_scale(self) -> float:
        return self.scaler.scale

    def _batch_size(self, trainers: int) -> int:
        """With loaders of their own, each of a step's `trainers` adds a part of the usual size."""
        if self.deal is not None:
            return self.deal.samples
        return self.usual_batch_size * trainers // self._usual_trainers

    def replace_scheduler(self, scheduler: Scheduler | None) -> None:
        self._faults.pop("scheduler", None)
        if scheduler is self.scheduler:
            return
        self.scheduler, self._schedule = scheduler, Schedule(self.optimizer, scheduler)
        self._scheduler_was_replaced, self._advances = True, 0
        start = self._schedule.state_dict()
        self._start = start | {"groups": start["groups"][: len(self._start["groups"])]}
        if self._unclaimed is not None and self._schedule.has_scheduler_of(self._unclaimed[0]):
            unclaimed, self._unclaimed = self._unclaimed, None
            self._restore(*unclaimed)
        self._script.note_start(self._schedule)

    def refuse_faults(self) -> None:
        """No step is taken with another schedule, loss scale or data position than the run had."""
        if self._faults:
            raise ZerodError("; ".join(self._faults.values()))

    def scheduled_by_script(self) -> AbstractContextManager[None]:
        """Surrounds `optimizer.step()`, after which the script may step the scheduler itself."""
        return self._script.stepping(self._schedule)

    @property
    def was_plain(self) -> bool:
        """Whether `optimizer.step()` has ended the job's last step, if it has one."""
        return self._script.was_plain

    def begin_step(self) -> None:
        self.calls_in_step, self.is_weighted, self.deal = 0, False, None

    def state(self) -> bytes:
        """Returns the client state, with what the script has changed since the last step.

        It is empty, so that the job's own stands, if this trainer could not restore that.
        """
        return b"" if self._faults else _pack(self._present_state())

    def _present_state(self) -> dict[str, Any]:
        schedule, scaler = self._schedule.state_dict(), self.scaler.state_dict()
        return self._state(schedule, scaler, self.samples, self.extra_states.encoded())

    def state_of_other(
        self,
        schedule: tuple[list[dict[str, Any]], Any] | None,
        scaler: dict[str, Any],
        samples: int,
    ) -> bytes:
        """Makes the state of a run outside zerod. `schedule` is its groups and its scheduler's."""
        encoded = None if schedule is None else self._schedule.encode(*schedule)
        return _pack(self._state(encoded, self.scaler.state_dict() | scaler, samples, {}))

    def _state(
        self,
        schedule: dict[str, Any] | None,
        scaler: dict[str, Any],
        samples: int,
        extra_states: dict[str, Any],
    ) -> dict[str, Any]:
        state: dict[str, Any] = {
            "version": _STATE_VERSION,
            "schedule_id": self.schedule_id,
            "schedule": schedule,
            "groups_were_added": self._groups_were_added(),
            "scheduler_was_replaced": self._scheduler_was_replaced,
            "loss_scaler": scaler,
            "bookmark": self.bookmark,
            "data": {"samples": samples, "batch_size": self._batch_size(self._sealers)},
        }
        if extra_states:
            state["extra_state"] = extra_states
        return state | self._script.entries()

    def state_for_commit(self, trainers: int) -> tuple[bytes, bool]:
        """Returns it, and whether a `restatement` will follow."""
        self._sealers = trainers
        schedule, scaler = self._schedule.state_dict(), self.scaler.state_dict()
        self._script.note_commit(schedule, self.steps)
        state = self._state(schedule, scaler, self.samples, self.extra_states.of_step)
        state["bookmark"] = self.next_bookmark
        restates = self._script.announce(state)
        return _pack(state), restates

    @property
    def may_restate(self) -> bool:
        return self._script.is_watching and self.scheduler is not None

    def restatement(self, moment: Moment) -> bytes:
        """Returns the last commit's state with the script's changes of the schedule, if due."""
        state = self._script.restated(self._schedule, moment)
        return b"" if state is None else _pack(state)

    def state_for_leaving(self) -> bytes:
        if self._faults or not self._is_consistent:
            return b""
        entries = self._script.entries_for_leaving(self._schedule)
        return _pack(self._present_state() | entries)

    def record(self, decision: _native.Decision, finish_step: Callable[[], None]) -> None:
        """Once `finish_step` is called, the client no longer offers the decision."""
        self._is_consistent = False
        finish_step()
        self.trainers = decision.trainers
        if decision.warning:
            log.warning("%s", decision.warning)
        if decision.outcome == "void":
            return self.record_void(decision.reason)
        self._void_in_a_row, self._unclaimed = 0, None
        self.steps, self.lacks_position = decision.step, False
        self.bookmark, self.next_bookmark = self.next_bookmark, None
        self.samples += 0 if decision.keeps_sums else self._batch_size(decision.trainers)
        skipped = decision.outcome == "skipped"
        self.skipped_steps += skipped
        self.scaler.update(skipped, decision.reason)
        if not skipped:
            self._advances += 1
            if not self._script.is_in_step:
                self._schedule.advance()
        self._is_consistent = True

    def resume(self, admission: _native.Admission) -> None:
        """Takes up a job. Where the script's settings differ from the job's, the script's hold."""
        self._resume(admission)
        self._script.note_start(self._schedule)

    def _resume(self, admission: _native.Admission) -> None:
        self.trainers = admission.trainers
        progress = admission.progress
        self.steps, self.skipped_steps = progress.step, progress.skipped_steps
        self._script.was_plain = _was_plain(progress)
        if admission.must_follow:
            return self._adopt(progress)
        if not progress.client_state:
            return
        state = self._take_counts(progress, loss_scale=True)
        if state is None:
            raise ConfigError("the job's last trainer left a state that this one cannot read")
        if not self._has_same_settings(state):
            log.warning(
                "the optimizer's or scheduler's settings are not those that the job had; "
                "the new ones hold, as if they had from its first step"
            )
        elif self._take_schedule(state, progress):
            return
        self._overrule(state)

    def follow(self, admission: _native.Admission, is_unchanged: bool) -> None:
        """Catches up after a rejoin. The job `is_unchanged` if it is at this trainer's step."""
        self.begin_step()
        self.trainers, self._is_consistent = admission.trainers, True
        if not is_unchanged:
            self._void_in_a_row, self._script.was_plain = 0, _was_plain(admission.progress)
            self.load(admission.progress, optimizer_state=True, schedule=True)
            self.extra_states.follow(admission.progress.client_state)

    def load(self, progress: _native.Progress, *, optimizer_state: bool, schedule: bool) -> None:
        """Takes up a checkpoint. Its settings hold over the script's, as in PyTorch.

        The loss scale and the groups' hyperparameters are part of the optimizer's state.
        """
        self._load(progress, optimizer_state, schedule)
        self._script.note_start(self._schedule)

    def _load(self, progress: _native.Progress, optimizer_state: bool, schedule: bool) -> None:
        self.steps, self.skipped_steps, self.samples = progress.step, progress.skipped_steps, 0
        self._faults, self.lacks_position, self.bookmark = {}, False, None
        self.overruled_groups = []
        self._script.forget_commit()
        state = self._take_counts(progress, loss_scale=optimizer_state)
        if state is None and progress.client_state:
            return self._note_fault(
                "all",
                "the checkpoint's loss scale, schedule and data position cannot be read; to go on "
                "from its weights alone, start a new job and pass load_module_only=True",
            )
        if not schedule:
            if optimizer_state and state is not None:
                self._take_groups(state, progress)
            return
        try:
            if state is not None and self._take_schedule(state, progress):
                if not self._has_same_settings(state):
                    log.warning(
                        "the checkpoint's optimizer and scheduler settings replace the script's, "
                        "which differ; to keep the script's, set them after the load"
                    )
                return
        except ConfigError as error:  # The script asks for another scheduler, or other groups.
            log.warning("%s; the script's schedule holds, as if it had from the first step", error)
        except Exception as error:
            return self._note_scheduler_fault(f"refuses its saved state ({error!r})")
        self._rewind()
        self._overrule(state)

    def _overrule(self, state: dict[str, Any] | None) -> None:
        """Lets the script's schedule hold, as if it had from the first step."""
        if state is not None and state["schedule"] is not None and self._has_same_groups(state):
            self.overruled_groups = decode(state["schedule"]["groups"])
        self._replay(self.steps - self.skipped_steps)

    def _adopt(self, progress: _native.Progress) -> None:
        """Takes the running trainers' schedule, with which the script's was not compared."""
        state = self._take_counts(progress, loss_scale=True)
        fits = state and self._has_same_groups(state) and is_whole(state["schedule"])
        if not (state and fits and self._take_schedule(state, progress)):
            raise ConfigError(
                "this trainer did not start with the running trainers' groups and settings, so it "
                "needs their schedule, and the job does not have it: they have finished no step "
                "with these groups, or their scheduler's state is too large or holds objects that "
                "cannot be stored"
            )

    def _groups_were_added(self) -> bool:
        return len(self.optimizer.param_groups) != len(self._start["groups"])

    def _has_same_groups(self, state: dict[str, Any]) -> bool:
        schedule = state["schedule"]
        return schedule is None or len(schedule["groups"]) == len(self.optimizer.param_groups)

    def _has_same_settings(self, state: dict[str, Any]) -> bool:
        """A script that starts with groups which the job got later cannot be compared with it."""
        if not self._has_same_groups(state):
            return False
        if state["schedule_id"] == self.schedule_id:
            return True
        schedule = state["schedule"]
        was_grown = state.get("groups_were_added") or self._groups_were_added()
        return bool(
            was_grown and schedule and schedule["scheduler_type"] == self._start["scheduler_type"]
        )

    def _take_counts(self, progress: _native.Progress, loss_scale: bool) -> dict[str, Any] | None:
        """Returns the whole state, or None if it is not one of this class."""
        try:
            state: dict[str, Any] = json.loads(progress.client_state)
            if state["version"] != _STATE_VERSION:
                return None
            data, is_pending = state["data"], progress.last_outcome is not None
            self.samples = int(data["samples"]) + int(data["batch_size"]) * is_pending
            # A run without a batch size has counted none.
            self.samples = self.samples or self.steps * self.usual_batch_size
            self.lacks_position = self.steps > 0 and not self.samples
            self.bookmark = state.get("bookmark")
            if loss_scale:
                self.scaler.load_state_dict(state["loss_scaler"])
        except (ArithmeticError, KeyError, RecursionError, TypeError, ValueError):
            return None
        if loss_scale and is_pending:
            with suppress(NonFiniteGradient):  # The trainer that took the step has raised it.
                self.scaler.update(progress.last_outcome == "skipped", "the job's last step")
        return state

    def _take_schedule(self, state: dict[str, Any], progress: _native.Progress) -> bool:
        if state["schedule"] is None:
            return False
        schedule, steps = self._script.take(state, progress)
        was_replaced = self._scheduler_was_replaced or state.get("scheduler_was_replaced")
        if was_replaced and not self._schedule.has_scheduler_of(schedule):
            self._schedule.load_groups(schedule)
            self._unclaimed = schedule, steps
            return True
        self._restore(schedule, steps)
        return True

    def _restore(self, schedule: dict[str, Any], steps_to_come: int) -> None:
        steps = self.steps - self.skipped_steps - steps_to_come
        if self._schedule.has_scheduler_of(schedule) and not is_whole(schedule["scheduler"]):
            self._rebuild(steps, decode(schedule["groups"]))
        self._schedule.load_state_dict(schedule)
        self._advances = steps
        self._replay(steps_to_come)

    def _rebuild(self, steps: int, groups: list[dict[str, Any]]) -> None:
        """Replays what could not be stored. That is right only if it leads to the saved rates."""
        if len(groups) != len(self.optimizer.param_groups):
            return
        if self._advances > steps:
            self._rewind()
        self._replay(steps - self._advances)
        for own, saved in zip(self.optimizer.param_groups, groups, strict=True):
            rate, saved_rate = rate_of(own), rate_of(own | saved)
            if not math.isclose(rate, saved_rate, rel_tol=1e-6):
                return self._note_scheduler_fault(
                    "has a state that is too large or holds objects that cannot be stored, and "
                    f"stepping it again gives the rate {rate:g} where the run had {saved_rate:g}"
                )

    def _rewind(self) -> None:
        self._advances = 0
        if not self._groups_were_added():
            self._schedule.load_state_dict(self._start)

    def _take_groups(self, state: dict[str, Any], progress: _native.Progress) -> None:
        """Takes the hyperparameters, and leaves the scheduler as it is."""
        schedule = state["schedule"]
        if schedule is None or not self._has_same_groups(state):
            return log.warning("the checkpoint has no hyperparameters that fit; the script's hold")
        self._schedule.load_groups(schedule)
        # A state that was committed with a step is from before the scheduler's part in that step.
        is_behind = progress.last_outcome == "applied" and self._schedule.has_scheduler_of(schedule)
        if self.scheduler is not None and is_behind and is_whole(schedule["scheduler"]):
            own, advances = self.scheduler.state_dict(), self._advances
            self._take_schedule(state, progress)
            advanced = self._schedule.state_dict()
            self.scheduler.load_state_dict(own)
            self._advances = advances
            self._script.forget_commit()
            self._schedule.load_groups(advanced)

    def _replay(self, steps: int) -> None:
        self._advances += steps
        try:
            with warnings.catch_warnings(action="ignore"):
                for _ in range(steps if self.scheduler is not None else 0):
                    self._schedule.advance()
        except Exception as error:
            self._note_scheduler_fault(f"cannot advance to step {self.steps} ({error!r})")

    def _note_scheduler_fault(self, what: str) -> None:
        self._note_fault(
            "scheduler",
            f"the scheduler {what}; to train on, restore it yourself or make another, and assign "
            "it to engine.lr_scheduler",
        )

    def _note_fault(self, part: Literal["all", "scheduler"], fault: str) -> None:
        if self._faults.setdefault(part, fault) is fault:
            log.warning("%s", fault)

    def record_void(self, reason: str) -> None:
        self._is_consistent = True
        self._void_in_a_row += 1
        fate = "is dealt again" if self._has_loader else "dropped"
        log.warning("step %d is void and its batch %s: %s", self.steps + 1, fate, reason)
        if self._void_in_a_row >= _MAX_VOID_IN_A_ROW:
            raise ZerodError(f"{self._void_in_a_row} steps in a row were void: {reason}")


def _pack(state: dict[str, Any]) -> bytes:
    """Leaves out what does not fit of the schedule. Whoever resumes replays that."""
    state = {key: value for key, value in state.items() if key != "bookmark" or value is not None}
    text = json.dumps(state, separators=(",", ":"))
    if len(text) <= _native.MAX_CLIENT_STATE_BYTES or (schedule := state["schedule"]) is None:
        return text.encode()
    if "restated_schedule" in state:
        return _pack({key: value for key, value in state.items() if key != "restated_schedule"})
    without = schedule | {"scheduler": encode(object())}
    return _pack(state | {"schedule": None if without == schedule else without})


def _was_plain(progress: _native.Progress) -> bool:
    try:
        return bool(json.loads(progress.client_state)["is_plain"])
    except (KeyError, RecursionError, TypeError, ValueError):
        return progress.step == 0
