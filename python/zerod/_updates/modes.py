"""`train()` and `eval()` of a schedule-free optimizer, which move the weights back and forth."""

from contextlib import AbstractContextManager, suppress

import torch

from zerod._model.tensors import JobTensor
from zerod._optim.schema import OwnOptimizer, Schema
from zerod._optim.twin import Shared, Work, assign, assigned, present_values
from zerod._updates.states import States
from zerod._weights.weights import Weights
from zerod.errors import ZerodError

_ROUNDING_EPSILONS = 2


class Modes:
    """The move is an edit of this trainer's weights, so one trainer may evaluate alone.

    A move that leads back to the job's master discards the edit, so that this keeps its precision.
    """

    def __init__(self, own: OwnOptimizer, schema: Schema, states: States, weights: Weights) -> None:
        self._own = own
        self._twin = own.twin
        self._schema = schema
        self._states = states
        self._weights = weights
        self._before: Shared = {}  # The mode from before the last switch.
        self._witness: JobTensor | None = None  # It is edited until the job has that switch's move.

    def switch(self, method: str) -> None:
        twin, weights, run_reading = self._twin, self._weights, self._states.run_reading
        if not (shared := twin.call(method, [])):
            return
        tensors = [
            tensor
            for tensor in self._schema.tensors_of(self._own)
            if self._states.outline(tensor.value_as_found())
        ]
        edited = set(run_reading(lambda: weights.edited(tensors)))
        is_away = self._is_unsent()
        # A move that was too small to show in 16 bits has left no edit.
        back = [t for t in tensors if not self._move(t, method, t in edited or method == "train")]
        run_reading(lambda: weights.discard_edits(back))
        moved = [] if is_away else run_reading(lambda: weights.edited(tensors))
        self._witness = min(moved, key=lambda tensor: tensor.shape.numel(), default=None)
        self._before = present_values(twin.optimizer, shared)
        assign(twin.optimizer, shared)

    def as_in_job(self) -> AbstractContextManager[None]:
        """Gives the optimizer the mode that goes with the job's weights."""
        return assigned(self._twin.optimizer, self._before if self._is_unsent() else {})

    def _is_unsent(self) -> bool:
        with suppress(ZerodError):
            return self._witness is not None and bool(self._weights.edited([self._witness]))
        return True

    def _move(self, tensor: JobTensor, method: str, may_return: bool) -> bool:
        """Returns False, and changes nothing, if the move leads back to the job's master."""
        parameter, states, weights = tensor.value(), self._states, self._weights
        start = states.run_reading(lambda: weights.read(tensor)).to(tensor.device)
        work = Work(parameter, start.clone(), None, states.hold(parameter, is_edit=False))
        self._twin.call(method, [work])
        if may_return:
            master = states.run_reading(lambda: weights.read_unedited(tensor)).to(tensor.device)
            limits = torch.finfo(tensor.dtype)  # The edit has been rounded to these.
            error = _ROUNDING_EPSILONS * limits.eps * (start.abs() + master.abs() + limits.tiny)
            if _own_box(tensor, (work.master - master).abs() <= error).all():
                return False
        with torch.no_grad():
            parameter.copy_(_own_box(tensor, work.master))
        return True


def _own_box(tensor: JobTensor, whole: torch.Tensor) -> torch.Tensor:
    return whole if tensor.slice is None else tensor.slice.of(whole)
