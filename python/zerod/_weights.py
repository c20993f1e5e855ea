"""Keeps a trainer's copy of the weights and the daemons' masters in step."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from zerod._connection import Connection
from zerod._logging import log
from zerod._native import Kind, fingerprint
from zerod._tensors import JobTensor, check_same_parameters, copy_into, export, is_plain

# A slot of the job, and the values for it.
_Produced = tuple[str, torch.Tensor]


class Weights:
    def __init__(self, model: nn.Module, tensors: list[JobTensor], connection: Connection) -> None:
        self._model = model
        self._tensors = tensors
        self._connection = connection
        # What the job has newer values of. An interrupted fetch leaves it set.
        self._stale: set[int] = set()
        self._pushed_buffers: set[int] = set()
        # A write that has yet to finish: its tensors, and where their values come from.
        self._writing: tuple[list[int], Callable[[int], tuple[str, object]]] | None = None
        self._warned_of: set[int] = set()

    def start(self) -> None:
        """Gives a new job this model's values, then casts the model and gives it the job's."""
        if self._connection.trainer.admission.needs_weights:
            self._connection.trainer.write(range(len(self._tensors)), self._initial_value)
            self._connection.trainer.forget_written()
        for tensor in self._tensors:
            if (value := tensor.find()) is not None and value.dtype != tensor.dtype:
                value.data = value.data.to(tensor.dtype)
        self._stale = set(range(len(self._tensors)))
        self.refresh()

    def expect(self, changed: Iterable[int]) -> None:
        """Notes what a decision or a load changed. The job may have taken another's buffers."""
        self._stale.update(changed, self._pushed_buffers)
        self._pushed_buffers = set()

    def refresh(self) -> None:
        """Finishes any write, and fetches what is stale."""
        trainer = self._connection.trainer
        if self._writing is not None:
            self._stale.update(trainer.write(*self._writing))
            self._writing = None
        if not self._stale:
            return
        values = [(index, self._tensors[index].value()) for index in sorted(self._stale)]
        # So that autograd refuses a graph from before the step, as it does after optimizer.step().
        torch.autograd.graph.increment_version([value for _, value in values])
        plain, others = _split(values)
        trainer.fetch(plain)
        for index, value in others:
            dense = torch.empty(value.shape, dtype=value.dtype)
            trainer.fetch([(index, export(dense))])
            copy_into(value, dense)
        self._stale = set()

    def edited(self) -> list[JobTensor]:
        """The tensors whose values have changed in this process since they were fetched."""
        trainer = self._connection.trainer
        plain, others = _split((tensor.id, tensor.value()) for tensor in self._tensors)
        ids = trainer.edited(plain)
        for index, value in others:
            ids += trainer.edited([(index, export(value))])
        return [self._tensors[index] for index in sorted(ids)]

    def send_edits(self) -> None:
        """Buffers go with the step. If a parameter was edited, all is written at once."""
        check_same_parameters(self._model, self._tensors)
        edited = self.edited()
        parameters = [tensor for tensor in edited if tensor.kind is not Kind.BUFFER]
        if parameters:
            offered = {t: _fingerprint(t) for t in parameters if t.id not in self._warned_of}
            self.write(edited)
            self._warn_of_overruled(
                [t for t, before in offered.items() if _fingerprint(t) != before]
            )
        elif edited:
            self._pushed_buffers.update(tensor.id for tensor in edited)
            self._connection.trainer.push([(t.id, export(t.value())) for t in edited])

    def write(self, tensors: Iterable[JobTensor]) -> None:
        """Offers this trainer's values, and waits for the other trainers to offer or to step."""
        self._write(tensors, lambda tensor: ("", tensor.value()))

    def has_unsent_edits(self) -> bool:
        return not self._stale and any(t.kind is not Kind.BUFFER for t in self.edited())

    def full_state_dict(self) -> dict[str, Any]:
        masters = [
            torch.empty(t.shape, dtype=torch.float32 if t.kind is Kind.TRAINABLE else t.dtype)
            for t in self._tensors
        ]
        self._connection.trainer.fetch(list(enumerate(map(export, masters))), "master")
        for tensor in self.edited():  # As the next step will write them.
            value, master = tensor.value().detach(), masters[tensor.id]
            master.copy_(torch.where(master.to(value.dtype) == value, master, value))
        by_identity = {id(tensor.value()): masters[tensor.id] for tensor in self._tensors}
        state = self._model.state_dict(keep_vars=True)
        for key, value in state.items():
            if isinstance(value, torch.Tensor):
                known = by_identity.get(id(value))
                state[key] = value.detach().clone() if known is None else known
        return state

    def load_state_dict(self, state: Mapping[str, Any], strict: bool) -> Any:
        edited_before = self.edited()
        try:
            mismatches = self._model.load_state_dict(state, strict=strict)
        except Exception:
            # PyTorch copies what fits before it complains.
            self._stale.update(tensor.id for tensor in set(self.edited()) - set(edited_before))
            self.refresh()
            raise

        def produce(tensor: JobTensor) -> _Produced:
            value = tensor.value()
            if tensor.kind is Kind.TRAINABLE and value.dtype != torch.float32:
                for source in (state[name] for name in tensor.names if name in state):
                    if torch.equal(source.to("cpu", value.dtype), value):
                        return "master", source.to("cpu", torch.float32)
            return "", value

        named = {t for t in self._tensors if any(name in state for name in t.names)}
        self._write(named.union(self.edited()), produce)
        return mismatches

    def _initial_value(self, index: int) -> tuple[str, object]:
        tensor = self._tensors[index]
        value = tensor.find()
        assert value is not None
        dtype = torch.float32 if tensor.kind is Kind.TRAINABLE else tensor.dtype
        return "master", export(value.detach().to(dtype))

    def _write(self, offer: Iterable[JobTensor], produce: Callable[[JobTensor], _Produced]) -> None:
        def produce_array(index: int) -> tuple[str, object]:
            slot, value = produce(self._tensors[index])
            return slot, export(value)

        self._connection.trainer.forget_written()
        self._writing = [tensor.id for tensor in offer], produce_array
        self.refresh()

    def _warn_of_overruled(self, tensors: list[JobTensor]) -> None:
        if tensors:
            self._warned_of.update(tensor.id for tensor in tensors)
            log.warning(
                "trainers changed %s in different ways, and the first one's values replace this "
                "one's; only gradients of the engine's own optimizer are averaged",
                ", ".join(tensor.name for tensor in tensors[:3]) + ", ..." * (len(tensors) > 3),
            )


def _split(
    values: Iterable[tuple[int, torch.Tensor]],
) -> tuple[list[tuple[int, object]], list[tuple[int, torch.Tensor]]]:
    """The plain tensors, exported; and those that need a copy, to be made one at a time."""
    plain, others = [], []
    for index, value in values:
        if is_plain(value):
            plain.append((index, export(value)))
        else:
            others.append((index, value))
    return plain, others


def _fingerprint(tensor: JobTensor) -> int:
    return fingerprint(export(tensor.value()))
