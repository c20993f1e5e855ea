"""Stops a script from using the trainer's optimizer as if it held the state."""

from typing import Any
from weakref import WeakSet

from torch.optim import Optimizer

from zerod._base.logs import log
from zerod.errors import ZerodError

_used: WeakSet[Optimizer] = WeakSet()


class OptimizerGuard:
    def __init__(self, optimizer: Optimizer, resumed: bool) -> None:
        if optimizer in _used and not resumed:
            log.warning("this optimizer's state stayed with its earlier job; it starts afresh here")
        _used.add(optimizer)
        self._hooks = [
            optimizer.register_step_pre_hook(_refuse_step),
            optimizer.register_state_dict_pre_hook(_warn_of_missing_state),
            optimizer.register_load_state_dict_pre_hook(_refuse_state),
        ]

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()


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
