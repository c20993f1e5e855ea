"""The optimizer that `Accelerator.prepare` returns."""

from typing import Any

from accelerate.optimizer import AcceleratedOptimizer

from zerod._compat.deepspeed_engine import DeepSpeedEngine


class EngineOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Its groups are the wrapped optimizer's, and its step is the engine's."""

    def __init__(self, engine: DeepSpeedEngine) -> None:
        super().__init__(engine.optimizer, device_placement=False, scaler=None)
        self.engine = engine
        self.attach_model()

    def attach_model(self) -> None:
        self.engine.zerod_control.attach_model(self.engine)

    def let_go(self) -> None:
        """Makes the model an ordinary one until `attach_model`, as far as that is possible."""
        self.engine.zerod_control.let_go()

    def step(self, closure: Any = None) -> None:
        if self.gradient_state.sync_gradients:
            if closure is not None:
                closure()
            self.engine.set_gradient_accumulation_boundary(True)
            result = self.engine.step()
            self._is_overflow = result is None or result.outcome != "applied"
