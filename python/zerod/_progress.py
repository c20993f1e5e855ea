"""What a trainer advances after each decision, and hands on to trainers that attach later."""

import json
from contextlib import suppress

from zerod import _native
from zerod._logging import log
from zerod._loss_scaler import LossScaler
from zerod._schedule import Schedule
from zerod.errors import ConfigError, NonFiniteGradient

_STATE_VERSION = 1


class Progress:
    def __init__(self, schedule: Schedule, scaler: LossScaler) -> None:
        self._schedule = schedule
        self.scaler = scaler
        self.steps = 0
        self.skipped_steps = 0

    def record(self, decision: _native.Decision) -> None:
        if decision.outcome == "void":
            log.warning(
                "step %d is void and its batch dropped: %s", self.steps + 1, decision.reason
            )
            return
        self.steps = decision.step
        self.skipped_steps += decision.outcome == "skipped"
        self._advance(decision.outcome == "skipped", decision.reason)

    def client_state(self) -> bytes:
        """As it is before the outcome of the step that it is committed with."""
        state = {
            "version": _STATE_VERSION,
            "schedule": self._schedule.state_dict(),
            "loss_scaler": self.scaler.state_dict(),
        }
        return json.dumps(state, separators=(",", ":")).encode()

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
            raise ConfigError(
                "the job was last trained by a client whose state this one cannot read"
            )
        self._schedule.load_state_dict(state["schedule"])
        self.scaler.load_state_dict(state["loss_scaler"])
        with suppress(NonFiniteGradient):  # The trainer that took the step has raised it.
            self._advance(admission.last_skipped, "the job's last step")

    def _advance(self, skipped: bool, tensor: str) -> None:
        if not skipped:
            self._schedule.advance()
        self.scaler.update(skipped, tensor)
