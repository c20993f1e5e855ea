"""The optimizer that `Accelerator.prepare` returns."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import nn

from zerod._compat.deepspeed_engine import DeepSpeedEngine
from zerod._engine.engine import Engine, open_engines
from zerod._hook import Hook
from zerod.errors import ConfigError


class EngineOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Its groups are the wrapped optimizer's, and its step is the engine's."""

    def __init__(self, engine: DeepSpeedEngine) -> None:
        super().__init__(engine.optimizer, device_placement=False, scaler=None)
        self.engine = engine
        self.has_whole_gradient = False  # A window's last backward has run, and no step yet.
        model = engine.module
        # The script calls the model itself. One whose weights are with the job keeps its engine.
        needs_engine = engine.zero_optimization_stage() == 3 or engine.autotp_size() > 1
        find = (lambda: engine) if needs_engine else weakref.ref(engine)
        model.register_forward_pre_hook(Hook(partial(_before_forward, find)), prepend=True)
        vars(model)["zero_grad"] = partial(_zero_grad, model)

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


def _before_forward(find: Callable[[], Engine | None], *_: object) -> None:
    if (engine := find()) is not None:
        engine.zerod_control.before_forward()


def _zero_grad(model: nn.Module, *args: Any, **kwargs: Any) -> None:
    type(model).zero_grad(model, *args, **kwargs)
    for engine in open_engines():
        if engine.module is model:
            engine.zerod_control.drop_gradient()
