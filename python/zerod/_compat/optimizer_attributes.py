"""The attributes that scripts find on DeepSpeed's optimizer. Here that is the script's own."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from zerod._base.logs import warn_once
from zerod._optim.twin import lend_attributes


class _Inner:
    """Stands for `optimizer.optimizer`. Lacking that name, it ends the loops that unwrap."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._outer = optimizer

    def __getattr__(self, name: str) -> Any:
        if name in ("optimizer", "_outer"):
            raise AttributeError(name)
        return getattr(self._outer, name)


class _ParameterOffload:
    """TRL takes DeepSpeed's stage-3 hooks off the model while it generates. zerod has none."""

    def __init__(self, model: nn.Module) -> None:
        self.module = self
        self.named_parameters = model.named_parameters
        self.forward_hooks: list[Any] = []
        self.backward_hooks: list[Any] = []

    def ds_external_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(())

    def _register_deepspeed_module(self, module: object) -> None:
        """There are no hooks to put back."""

    _register_hooks_recursively = _register_deepspeed_module


def _quantize_nontrainable_params() -> None:
    """DeepSpeed's also only warns, unless a key is set that zerod refuses."""
    warn_once(
        "quantize_nontrainable_params does nothing without zero_quantized_nontrainable_weights, "
        "which is not supported; to quantize frozen weights, load the model with bitsandbytes"
    )


def add_attributes(optimizer: Optimizer, model: nn.Module, **others: Any) -> None:
    lend_attributes(
        optimizer,
        optimizer=_Inner(optimizer),
        parameter_offload=_ParameterOffload(model),
        check_overflow=lambda *_: vars(optimizer)["overflow"],
        quantize_nontrainable_params=_quantize_nontrainable_params,
        **others,
    )
