"""Stops a script from using the trainer's optimizer as if it held the state."""

from typing import Any
from weakref import WeakSet

from torch.optim import Optimizer

from zerod._logging import log
from zerod._native import Kind
from zerod._tensors import JobTensor
from zerod.errors import ZerodError

_used: WeakSet[Optimizer] = WeakSet()


class OptimizerGuard:
    def __init__(self, optimizer: Optimizer, tensors: list[JobTensor], resumed: bool) -> None:
        if optimizer in _used and not resumed:
            log.warning("this optimizer's state stayed with its earlier job; it starts afresh here")
        _used.add(optimizer)
        self._optimizer = optimizer
        self._members = self._present_members()
        listed = {member for group in self._members for member in group}
        self._frozen = [t for t in tensors if t.kind is Kind.FROZEN and id(t.parameter) in listed]
        self._hooks = [
            optimizer.register_step_pre_hook(_refuse_step),
            optimizer.register_state_dict_pre_hook(_warn_of_missing_state),
            optimizer.register_load_state_dict_pre_hook(_refuse_state),
        ]

    def check(self) -> None:
        """Raises if the script now expects other parameters to be trained."""
        if self._present_members() != self._members:
            raise ZerodError(
                "the optimizer's parameters or groups changed after zerod.initialize; "
                "they must stay as they were"
            )
        for tensor in self._frozen:
            if tensor.parameter is not None and tensor.parameter.requires_grad:
                raise ZerodError(
                    f"{tensor.name} was frozen at zerod.initialize, so it has no optimizer state; "
                    "to train it from some step on, freeze it only after zerod.initialize"
                )

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _present_members(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self._optimizer.param_groups]


def _refuse_step(*_: Any) -> None:
    raise ZerodError("the daemons run this optimizer: call engine.step(), not optimizer.step()")


def _warn_of_missing_state(_: Optimizer) -> None:
    log.warning(
        "optimizer.state_dict() has the hyperparameters only; the daemons hold the state, "
        "which engine.save_checkpoint saves"
    )


def _refuse_state(_: Optimizer, state_dict: dict[str, Any]) -> None:
    if any(state_dict.get("state", {}).values()):
        raise ZerodError(
            "optimizer.load_state_dict cannot give the daemons per-parameter state; "
            "use engine.load_checkpoint"
        )
