"""The optimizer that `Accelerator.prepare` returns."""

from typing import Any

from accelerate.optimizer import AcceleratedOptimizer

from zerod._deepspeed.engine import DeepSpeedEngine
from zerod._hook import Hook
from zerod.errors import ConfigError


class EngineOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Its groups are the wrapped optimizer's, and its step is the engine's."""

    def __init__(self, engine: DeepSpeedEngine) -> None:
        super().__init__(engine.optimizer, device_placement=False, scaler=None)
        self.engine = engine
        self.has_whole_gradient = False  # A window's last backward has run, and no step yet.
        # The script calls the model itself.
        engine.module.register_forward_pre_hook(Hook(engine._before_forward), prepend=True)

    def step(self, closure: Any = None) -> None:
        if closure is not None:
            raise ConfigError("zerod's optimizer takes no closure")
        if self.gradient_state.sync_gradients:
            self.engine.set_gradient_accumulation_boundary(True)
            self.has_whole_gradient = False
            result = self.engine.step()
            self._is_overflow = result is None or result.outcome != "applied"

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """In place of a step, it drops the gradient. Every rank must do so."""
        if self.has_whole_gradient:
            self.has_whole_gradient = False
            self.engine._stepper.discard("zero_grad came in place of step")
