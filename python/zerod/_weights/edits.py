"""Gives the job the values that a script has put into its weights and buffers."""

from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from zerod._base.logs import log
from zerod._client.connection import Connection
from zerod._model import lazy
from zerod._model.tensors import JobTensor, export
from zerod._native import Kind, fingerprint
from zerod._parallel.layout import Layout
from zerod._weights.masters import is_rounding, master_dtype, read_master
from zerod._weights.weights import Weights

# The name of one of a tensor's arrays, where "" is the weights, and values for it.
_Produced = tuple[str, torch.Tensor]


class Edits:
    def __init__(
        self, model: nn.Module, connection: Connection, layout: Layout, weights: Weights
    ) -> None:
        self._model = model
        self._membership = connection.membership
        self._transfers = connection.transfers
        self._layout = layout
        self._weights = weights
        self._ties = weights.ties

    def bind(self, tensors: list[JobTensor]) -> None:
        """Call it with each new list of the job's tensors."""
        self._tensors = tensors
        self._sliced = [tensor for tensor in tensors if tensor.slice is not None]
        self._edited_wholes: dict[int, torch.Tensor] = {}  # See `gather`.
        self._warned_of: set[int] = set()

    def rewind_buffers(self, offer: bool) -> None:
        """Puts back the buffers that were changed, having offered them to the step if asked."""
        edited = self._weights.edited(
            [tensor for tensor in self._tensors if tensor.kind is Kind.BUFFER]
        )
        self._weights.push_buffers([(t, t.value().clone()) for t in edited if offer])
        self._weights.discard_edits(edited)

    def gather(self, but: Container[int] = ()) -> None:
        """Puts together the tensors of which any rank has edited its slice, for the next write.

        All of a tensor-parallel group call it, even one whose step is lost.
        """
        if not self._sliced:
            return
        sliced = [tensor for tensor in self._sliced if tensor.id not in but]
        edited = self._membership.unless_lost(lambda: self._weights.edited(sliced)) or []
        self._edited_wholes = self._layout.gather_boxes(sliced, edited)

    def send(self, proposal: int) -> bool:
        """Sends edits before a seal. Buffers go with the step, unless a parameter is edited too.

        Returns whether all trainers have the same `proposal`, which stands for other changes.
        """
        edited = self._weights.edited([tensor for tensor in self._tensors if tensor.slice is None])
        parameters = [tensor for tensor in edited if tensor.kind is not Kind.BUFFER]
        if parameters or self._edited_wholes or proposal:
            offered = {t: fingerprint_of(t) for t in parameters if t.id not in self._warned_of}
            is_negligible = self._is_negligible(parameters)
            self._write(
                parameters if is_negligible else edited, _own_value, is_negligible, proposal
            )
            self._warn_of_overruled(
                [t for t, before in offered.items() if fingerprint_of(t) != before]
            )
            edited = self._weights.edited(
                [tensor for tensor in edited if tensor.kind is Kind.BUFFER]
            )
        self._weights.push_buffers([(tensor, tensor.value()) for tensor in edited])
        self._weights.note_step()
        return bool(proposal) and self._transfers.is_proposal_shared()

    def join_ties(self) -> None:
        """After a step, gives the tensors in one memory the sum of their updates. All call it."""
        if not self._ties.is_due:
            return
        self._membership.hold()
        self._weights.finish_gathering()
        self._weights.wait()
        if masters := self._ties.after_step():
            self._write(masters, lambda tensor: ("master", masters[tensor]))

    def write(self, tensors: Iterable[JobTensor]) -> None:
        """Offers this trainer's values, and waits for the other trainers to offer or to step.

        Of sliced tensors it offers those that `gather` found.
        """
        whole = [tensor for tensor in tensors if tensor.slice is None]
        self._write(whole, _own_value)

    def write_all(self) -> None:
        """Writes every edit. All trainers call it."""
        self.gather()
        self.write(self._weights.edited())

    def write_master(self, tensor: JobTensor, values: torch.Tensor) -> None:
        self._write([tensor], lambda _: ("master", values.to("cpu", master_dtype(tensor))))

    def load_state_dict(self, state: Mapping[str, Any], strict: bool) -> Any:
        edited_before = self._weights.edited()
        sources: dict[int, torch.Tensor] = {}
        try:
            with self._weights.loading(sources):
                mismatches = self._model.load_state_dict(state, strict=strict)
        except Exception:
            # PyTorch copies what fits before it complains.
            self._weights.discard_edits(set(self._weights.edited()) - set(edited_before))
            raise

        def produce(tensor: JobTensor) -> _Produced:
            value = tensor.value()
            source = sources.get(tensor.id)
            if source is None and tensor.kind is Kind.TRAINABLE and value.dtype != torch.float32:
                given = (plain[name] for name in tensor.names if name in plain)
                loaded = (x for x in given if torch.equal(x.to(value.device, value.dtype), value))
                source = next(loaded, None)
            if source is None:
                return "", value
            # Values that are no more precise than the weights keep the masters where they agree.
            if source.dtype == tensor.dtype:
                return "", source.cpu()
            return "master", source.to("cpu", master_dtype(tensor))

        # Nothing can be fetched while the job is being written.
        plain = {name: value for name, value in state.items() if lazy.backing_of(value) is None}
        named = {
            t for t in self._weights.kept if t.has_form and any(name in state for name in t.names)
        }
        for tensor in self._sliced:
            given = [plain[name] for name in tensor.names if name in plain]
            if tensor.has_form and given and given[-1].shape == tensor.shape:
                sources[tensor.id] = given[-1]
        self.gather(but=sources)
        offer = {tensor for tensor in named.union(self._weights.edited()) if tensor.slice is None}
        self._write(offer.union(self._tensors[index] for index in sources), produce)
        return mismatches

    def _is_negligible(self, parameters: list[JobTensor]) -> bool:
        """Whether other trainers' gradients hold as well with these edits as without them."""
        if (parameters or self._edited_wholes) and self._membership.trainers == 1:
            return False  # The answer would make no difference.
        values = {t: t.value() for t in parameters}
        values |= {self._tensors[index]: whole for index, whole in self._edited_wholes.items()}
        # Any other edit most likely shows in the smallest tensor already.
        return all(
            is_rounding(values[tensor], read_master(self._transfers, tensor))
            for tensor in sorted(values, key=lambda tensor: tensor.shape.numel())
        )

    def _write(
        self,
        offer: Iterable[JobTensor],
        produce: Callable[[JobTensor], _Produced],
        is_negligible: bool = False,
        proposal: int = 0,
    ) -> None:
        wholes, self._edited_wholes = self._edited_wholes, {}

        def produce_array(index: int) -> tuple[str, object]:
            slot, value = ("", wholes[index]) if index in wholes else produce(self._tensors[index])
            return slot, export(value)

        ids = [tensor.id for tensor in offer] + list(wholes)
        self._weights.run_write(
            partial(self._transfers.write, ids, produce_array, is_negligible, proposal)
        )

    def _warn_of_overruled(self, tensors: list[JobTensor]) -> None:
        if tensors:
            self._warned_of.update(tensor.id for tensor in tensors)
            log.warning(
                "trainers changed %s in different ways, and the first one's values replace this "
                "one's; only gradients of the engine's own optimizer are averaged",
                ", ".join(tensor.name for tensor in tensors[:3]) + ", ..." * (len(tensors) > 3),
            )


def _own_value(tensor: JobTensor) -> _Produced:
    return "", tensor.value()


def fingerprint_of(tensor: JobTensor) -> int:
    return fingerprint_of_values(tensor.value())


def fingerprint_of_values(values: torch.Tensor) -> int:
    return fingerprint(export(lazy.read(values).cpu()))
