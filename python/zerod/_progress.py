"""What a trainer advances after each decision, and hands on to trainers that attach later."""

import hashlib
import json
import warnings
from contextlib import suppress

from torch.optim import Optimizer

from zerod import _native
from zerod._logging import log
from zerod._loss_scaler import LossScaler
from zerod._optimizer import hyperparameters
from zerod._schedule import Schedule, Scheduler
from zerod._tagged_json import is_whole
from zerod.errors import ConfigError, NonFiniteGradient, ZerodError

_STATE_VERSION = 1
_MAX_VOID_IN_A_ROW = 20


class Progress:
    """Without `shared`, nobody can attach after the first step, and no state is handed on."""

    def __init__(
        self, optimizer: Optimizer, scheduler: Scheduler | None, scaler: LossScaler, shared: bool
    ) -> None:
        self._schedule = Schedule(optimizer, scheduler)
        self._shared = shared
        self._void_in_a_row = 0
        self.awaits_decision = False
        self.scaler = scaler
        self.steps = 0
        self.skipped_steps = 0
        # Tells a script that asks for the job's schedule from one that asks for another.
        self.schedule_id = ""
        if shared:
            start = self._schedule.state_dict() | {"groups": hyperparameters(optimizer)}
            self.schedule_id = hashlib.sha256(json.dumps(start).encode()).hexdigest()[:12]

    def state_for_commit(self) -> bytes:
        self.awaits_decision = True
        return self._state()

    def state_for_leaving(self) -> bytes:
        """With what the script has done since the last step, such as reacting to a plateau."""
        return b"" if self.awaits_decision else self._state()

    def record(self, decision: _native.Decision) -> None:
        if decision.outcome == "void":
            self.awaits_decision = False
            return self._record_void(decision.reason)
        self._void_in_a_row = 0
        self.steps = decision.step
        skipped = decision.outcome == "skipped"
        self.skipped_steps += skipped
        self.scaler.update(skipped, decision.reason)
        if not skipped:
            self._schedule.advance()
        self.awaits_decision = False

    def resume(self, admission: _native.Admission) -> None:
        self.steps, self.skipped_steps = admission.step, admission.skipped_steps
        if not admission.client_state:
            return
        try:
            state = json.loads(admission.client_state)
            known = state["version"] == _STATE_VERSION
        except (KeyError, TypeError, ValueError):
            known = False
        if not known:
            raise ConfigError("the job's last trainer left a state that this one cannot read")

        self.scaler.load_state_dict(state["loss_scaler"])
        if admission.last_outcome is not None:
            with suppress(NonFiniteGradient):  # The trainer that took the step has raised it.
                self.scaler.update(admission.last_outcome == "skipped", "the job's last step")

        same_schedule = state["schedule_id"] == self.schedule_id
        if same_schedule and is_whole(state["schedule"]):
            self._schedule.load_state_dict(state["schedule"])
            return self._replay(int(admission.last_outcome == "applied"))
        if not same_schedule:
            log.warning(
                "the optimizer's or scheduler's settings are not those that the job had; "
                "the new ones hold, as if they had from its first step"
            )
        self._replay(self.steps - self.skipped_steps)

    def _replay(self, steps: int) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                for _ in range(steps):
                    self._schedule.advance()
        except Exception as error:  # A schedule that has run out must not lock up the weights.
            log.warning("the scheduler cannot advance to step %d: %s", self.steps, error)

    def _record_void(self, reason: str) -> None:
        self._void_in_a_row += 1
        log.warning("step %d is void and its batch dropped: %s", self.steps + 1, reason)
        if self._void_in_a_row >= _MAX_VOID_IN_A_ROW:
            raise ZerodError(f"{self._void_in_a_row} steps in a row were void: {reason}")

    def _state(self) -> bytes:
        if not self._shared:
            return b""
        state = {
            "version": _STATE_VERSION,
            "schedule_id": self.schedule_id,
            "schedule": self._schedule.state_dict(),
            "loss_scaler": self.scaler.state_dict(),
        }
        return json.dumps(state, separators=(",", ":")).encode()
