"""The optimizer that `Accelerator.prepare` returns."""

from functools import partial
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import nn

from zerod._compat.deepspeed_engine import DeepSpeedEngine
from zerod._engine.engine import open_engines
from zerod.errors import ConfigError


class EngineOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Its groups are the wrapped optimizer's, and its step is the engine's."""

    def __init__(self, engine: DeepSpeedEngine) -> None:
        super().__init__(engine.optimizer, device_placement=False, scaler=None)
        self.engine = engine
        self.has_whole_gradient = False  # A window's last backward has run, and no step yet.
        self.attach_model()

    def attach_model(self) -> None:
        model = self.engine.module
        self.engine.zerod_control.attach_model(self.engine)
        vars(model)["zero_grad"] = partial(_zero_grad, model)

    def let_go(self) -> None:
        """Makes the model an ordinary one until `attach_model`, as far as that is possible."""
        self.engine.zerod_control.let_go()
        vars(self.engine.module).pop("zero_grad", None)

    def step(self, closure: Any = None) -> None:
        if closure is not None:
            raise ConfigError("zerod's optimizer takes no closure")
        if self.gradient_state.sync_gradients:
            self.engine.set_gradient_accumulation_boundary(True)
            self.has_whole_gradient = False
            result = self.engine.step()
            self._is_overflow = result is None or result.outcome != "applied"

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Drops the gradient if it comes in place of a step. Every rank must then do so."""
        if self.has_whole_gradient:
            self.has_whole_gradient = False
            self.engine.zerod_control.drop_gradient()


def _zero_grad(model: nn.Module, *args: Any, **kwargs: Any) -> None:
    type(model).zero_grad(model, *args, **kwargs)
    for engine in open_engines():
        if engine.module is model:
            engine.zerod_control.drop_gradient()
