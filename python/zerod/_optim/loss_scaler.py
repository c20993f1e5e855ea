"""The loss scale, and the limit on steps skipped for a non-finite gradient."""

from collections.abc import Mapping
from typing import Any

from zerod._base.logs import log
from zerod._config import LossScaleConfig
from zerod.errors import NonFiniteGradient

_MAX_STATIC_SKIPS = 20


class LossScaler:
    """A static scale, or a dynamic one that takes the same values as DeepSpeed's."""

    def __init__(self, config: LossScaleConfig) -> None:
        self._config = config
        self.scale = config.initial
        self._hysteresis = config.hysteresis  # The overflow that finds this at 1 halves the scale.
        self._clean_in_a_row = 0
        self._skipped_in_a_row = 0

    def update(self, overflow: bool, tensor: str) -> None:
        """Records a decided step. With `overflow`, `tensor` names a non-finite gradient.

        Raises NonFiniteGradient, after recording the step, when skipping can no longer help.
        """
        if overflow:
            self._record_skip(tensor)
        else:
            self._record_clean_step()

    def state_dict(self) -> dict[str, Any]:
        return {
            "dynamic": self._config.dynamic,
            "scale": self.scale,
            "hysteresis": self._hysteresis,
            "clean_in_a_row": self._clean_in_a_row,
            "skipped_in_a_row": self._skipped_in_a_row,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The scale is as configured, unless both this scaler and the state's are dynamic."""
        both = self._config.dynamic and state["dynamic"]
        self.scale = float(state["scale"]) if both else self._config.initial
        self._hysteresis = int(state["hysteresis"])
        self._clean_in_a_row = int(state["clean_in_a_row"])
        self._skipped_in_a_row = int(state["skipped_in_a_row"])

    def _record_clean_step(self) -> None:
        config = self._config
        window_ended = self._clean_in_a_row > 0 and self._clean_in_a_row % config.window == 0
        if window_ended and config.dynamic:
            self.scale *= 2
        if window_ended or config.consecutive_hysteresis:
            self._hysteresis = config.hysteresis
        self._clean_in_a_row += 1
        self._skipped_in_a_row = 0

    def _record_skip(self, tensor: str) -> None:
        self._clean_in_a_row = 0
        self._skipped_in_a_row += 1
        problem = f"the gradient of {tensor} is not finite"
        if not self._config.dynamic:
            log.warning("step skipped: %s", problem)
            if self._skipped_in_a_row >= _MAX_STATIC_SKIPS:
                raise NonFiniteGradient(
                    f"{problem}, and {self._skipped_in_a_row} steps in a row were skipped"
                )
            return
        log.warning("step skipped: %s at loss scale %g", problem, self.scale)
        if self._hysteresis > 1:
            self._hysteresis -= 1
        elif self.scale > self._config.minimum:
            self.scale = max(self.scale / 2, self._config.minimum)
        else:
            raise NonFiniteGradient(f"{problem}, even at the smallest loss scale, {self.scale:g}")
