"""`train()` and `eval()` of a schedule-free optimizer, which move the weights back and forth."""

import torch

from zerod._model.tensors import JobTensor
from zerod._optim.schema import OwnOptimizer, Schema
from zerod._optim.twin import Work, assign
from zerod._updates.states import States
from zerod._weights.edits import fingerprint_of
from zerod._weights.weights import Weights


class Modes:
    """The move is an edit of this trainer's weights, so one trainer may evaluate alone.

    Moving back discards that edit if it can, so that the masters keep their precision.
    """

    def __init__(self, own: OwnOptimizer, schema: Schema, states: States, weights: Weights) -> None:
        self._own = own
        self._twin = own.twin
        self._schema = schema
        self._states = states
        self._weights = weights
        self._moved: dict[JobTensor, int] = {}  # The fingerprints of what the last move has left.

    def switch(self, method: str) -> None:
        twin, weights = self._twin, self._weights
        if not (shared := twin.call(method, [])):
            return
        tensors = self._schema.tensors_of(self._own)
        edited = set(self._states.run_reading(lambda: weights.edited(tensors)))
        moved, self._moved = self._moved, {}
        back = {t for t in edited if t in moved and moved[t] == fingerprint_of(t)}
        self._states.run_reading(lambda: weights.discard_edits(back))
        for tensor in tensors:
            if tensor not in back and self._states.outline(tensor.value_as_found()):
                self._move(tensor, method)
                if tensor not in edited:
                    self._moved[tensor] = fingerprint_of(tensor)
        assign(twin.optimizer, shared)

    def _move(self, tensor: JobTensor, method: str) -> None:
        parameter, states = tensor.value(), self._states
        master = states.run_reading(lambda: self._weights.read(tensor)).to(tensor.device)
        work = Work(parameter, master, None, states.hold(parameter, is_edit=False))
        self._twin.call(method, [work])
        with torch.no_grad():
            parameter.copy_(work.master if tensor.slice is None else tensor.slice.of(work.master))
