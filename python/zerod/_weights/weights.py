"""Keeps a trainer's copy of the weights and the daemons' masters in step."""

from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from zerod._base.allocation import CAN_FORBID_ACCESS
from zerod._base.logs import log, warn_once
from zerod._client.connection import Connection
from zerod._config import Config
from zerod._model import lazy
from zerod._model.tensors import (
    JobTensor,
    Target,
    cast_and_move,
    copy_into,
    dense_like,
    export,
    is_plain,
)
from zerod._native import Kind, fingerprint
from zerod._parallel.layout import Layout
from zerod._weights.arrivals import Arrivals, can_arrive_late, is_compiled
from zerod._weights.delivery import delivery_for
from zerod._weights.released import Released

# The name of one of a tensor's arrays, where "" is the weights, and values for it.
_Produced = tuple[str, torch.Tensor]
_Targeted = tuple[Target, torch.Tensor]


class Weights:
    def __init__(
        self,
        model: nn.Module,
        config: Config,
        connection: Connection,
        layout: Layout,
        rejoin_in_step: Callable[[], None],
    ) -> None:
        self._model = model
        self._membership = connection.membership
        self._transfers = connection.transfers
        self._device = connection.device
        self._layout = layout
        self._rejoin_in_step = rejoin_in_step
        self._overlaps = config.overlap_step
        self._stage3 = config.stage3
        self._arrivals = Arrivals(model, self._membership, self._transfers, self._fetch_again)

    def bind(self, tensors: list[JobTensor]) -> None:
        """Uploads the values that the job lacks, then casts the model and gives it the job's."""
        model, membership, transfers = self._model, self._membership, self._transfers
        self._tensors = tensors
        self._sliced = [tensor for tensor in tensors if tensor.slice is not None]
        self._edited_wholes: dict[int, torch.Tensor] = {}  # See `gather_edits`.
        # The tensors of which the job has newer values. An interrupted fetch leaves it set.
        self._stale: set[int] = set()
        self._stale_for_all: set[int] = set()  # Those that are stale on every peer too.
        self._pushed_buffers: set[int] = set()
        # A write that has yet to finish: its tensors, and where their values come from.
        self._writing: tuple[list[int], Callable[[int], tuple[str, object]]] | None = None
        self._warned_of: set[int] = set()
        self._delivery = delivery_for(self._layout, tensors, self._arrivals, self._overlaps)

        everything = range(len(tensors))
        admission = membership.admission
        if lacking := everything if admission.needs_weights else admission.unwritten:
            transfers.begin_write()
            transfers.write(lacking, self._initial_value)
        self._layout.keep_boxes(tensors, self._copy_of_whole)
        self._released = Released(model, tensors, self._stage3, membership, transfers, self._layout)
        self._kept = [tensor for tensor in tensors if tensor.id not in self._released.backings]
        cast_and_move(model, self._kept, self._device)
        self.expect(everything)
        try:
            self.refresh()
        except BaseException:
            self._arrivals.drop()  # No engine will replace what a team has left guarded.
            raise

    def rebind(self, tensors: list[JobTensor]) -> None:
        """Binds the job's new tensors. Reads that other threads have begun will fail."""
        released = self._released
        self.bind(tensors)
        released.is_outdated = True

    def follow_placement(self) -> None:
        """Divides the chunks among the peers anew, after chunks have moved or may have."""
        if self._layout.is_partitioned and self._layout.is_whole:
            self._released.clear()
            self._layout.partition(self._tensors)
            self.expect(range(len(self._tensors)))

    def wait(self, recovers: bool = True) -> None:
        """Waits for the weights that are on their way. It needs no peer."""
        self._arrivals.wait(recovers=recovers)

    def finish_gathering(self) -> None:
        """With `overlap_step`, gathers what this rank still owes its peers of the last step."""
        self._delivery.finish()

    def begin_forward(self) -> bool:
        """Begins a training forward pass. Returns whether the peers take part in it."""
        if self._stage3 is None or not self._layout.is_partitioned:
            return self._delivery.begin_forward()
        self._layout.begin_pass()
        self._released.begin_pass()
        return True

    def end_forward(self, failed: bool) -> None:
        """Ends a forward pass in which the peers take part."""
        if self._stage3 is None:
            self._delivery.end_forward(failed)
        else:
            self._layout.end_pass(failed)

    def backward_pass(self) -> AbstractContextManager[None]:
        return self._released.backward()

    def release_last_used(self) -> None:
        """At stage 3, releases the last module of a forward pass, unless it is soon reused."""
        self._released.rest()

    def drop_cache(self) -> None:
        """At stage 3, releases every weight that has been fetched."""
        self._released.clear()

    def give_back(self, restore: bool) -> None:
        """Ends stage 3 for the model. With `restore` it gets its weights, if they fit."""
        self._released.give_back(restore)

    def expect(self, changed: Iterable[int]) -> None:
        """Notes what a decision or a load changed. The job may have taken another's buffers."""
        self._stale_for_all.update(changed)
        self._stale.update(self._stale_for_all, self._pushed_buffers)
        self._pushed_buffers = set()

    def refresh(self, may_overlap: bool = False) -> None:
        """Finishes any write, and fetches what is stale, in the background if it `may_overlap`."""
        if self._writing is None and not self._stale:
            return
        self._arrivals.wait()
        if self._writing is not None:
            self._stale.update(self._transfers.write(*self._writing))
            self._writing = None
        if not (values := self._stale_values()):
            return
        # So that autograd refuses a graph from before the step, as it does after optimizer.step().
        torch.autograd.graph.increment_version(list(values.values()))
        self._fetch_stale(values, overlaps=may_overlap and self._can_overlap())
        self._stale = set()

    def renew(self, keep_edits: bool) -> None:
        """Fetches all weights, after the trainer has been cut off."""
        self._delivery.drop()
        self._stale.update(self._arrivals.drop())
        self._writing = None
        self._expect_all(keep_edits)
        self.refresh()

    def rewind_buffers(self, offer: bool) -> None:
        """Puts back the buffers that were changed, having offered them to the step if asked."""
        edited = self.edited([tensor for tensor in self._tensors if tensor.kind is Kind.BUFFER])
        if offer and edited:
            self._pushed_buffers.update(tensor.id for tensor in edited)
            self._transfers.push([(t.id, export(t.value().clone())) for t in edited])
        self.discard_edits(edited)

    def edited(self, among: list[JobTensor] | None = None) -> list[JobTensor]:
        """Returns the tensors whose values have changed in this process since they were fetched."""
        self._arrivals.wait()
        among, backings = self._tensors if among is None else among, self._released.backings
        plain, others = _split((t.target, t.value()) for t in among if t.id not in backings)
        ids = self._transfers.edited(plain)
        ids += [t.id for t in among if t.id in backings and backings[t.id].is_edited()]
        for target, value in others:
            ids += self._transfers.edited([(target, value)])
        return [self._tensors[index] for index in sorted(ids)]

    def discard_edits(self, tensors: Iterable[JobTensor]) -> None:
        self._stale.update(tensor.id for tensor in tensors)
        self.refresh()

    def gather_edits(self, but: Container[int] = ()) -> None:
        """Puts together the tensors of which any rank has edited its slice, for the next write.

        All of a tensor-parallel group call it, even one whose step is lost.
        """
        if not self._sliced:
            return
        sliced = [tensor for tensor in self._sliced if tensor.id not in but]
        edited = self._membership.unless_lost(lambda: self.edited(sliced)) or []
        self._edited_wholes = self._layout.gather_boxes(sliced, edited)

    def send_edits(self) -> None:
        """Sends edits before a seal. Buffers go with the step, unless a parameter is edited too."""
        edited = self.edited([tensor for tensor in self._tensors if tensor.slice is None])
        parameters = [tensor for tensor in edited if tensor.kind is not Kind.BUFFER]
        if parameters or self._edited_wholes:
            offered = {t: _fingerprint(t) for t in parameters if t.id not in self._warned_of}
            self.write(edited)
            self._warn_of_overruled(
                [t for t, before in offered.items() if _fingerprint(t) != before]
            )
        elif edited:
            self._pushed_buffers.update(tensor.id for tensor in edited)
            self._transfers.push([(t.id, export(t.value())) for t in edited])
        self._released.note_step()

    def write(self, tensors: Iterable[JobTensor]) -> None:
        """Offers this trainer's values, and waits for the other trainers to offer or to step.

        Of sliced tensors it offers those that `gather_edits` found.
        """
        whole = [tensor for tensor in tensors if tensor.slice is None]
        self._write(whole, lambda tensor: ("", tensor.value()))

    def has_unsent_edits(self) -> bool:
        return not self._stale and any(t.kind is not Kind.BUFFER for t in self.edited())

    def full_state_dict(self) -> dict[str, Any]:
        masters = [torch.empty(t.shape, dtype=_master_dtype(t)) for t in self._tensors]
        self._transfers.read(list(enumerate(map(export, masters))), "master")
        for tensor in self.edited():  # As the next step will write them.
            _overlay(tensor, masters[tensor.id])
        by_identity = {id(tensor.value()): masters[tensor.id] for tensor in self._tensors}
        state = self._model.state_dict(keep_vars=True)
        for key, value in state.items():
            if isinstance(value, torch.Tensor):
                known = by_identity.get(id(value))
                state[key] = value.detach().to("cpu", copy=True) if known is None else known
        return state

    def read(self, tensor: JobTensor, slot: str = "master") -> torch.Tensor:
        """Returns all of one master or slot, in main memory."""
        values = torch.empty(tensor.shape, dtype=_master_dtype(tensor), device="cpu")
        self._transfers.read([(tensor.id, export(values))], slot)
        if slot == "master" and self.edited([tensor]):
            _overlay(tensor, values)
        return values

    def load_state_dict(self, state: Mapping[str, Any], strict: bool) -> Any:
        edited_before = self.edited()
        sources: dict[int, torch.Tensor] = {}
        self._released.loading = sources
        try:
            mismatches = self._model.load_state_dict(state, strict=strict)
        except Exception:
            # PyTorch copies what fits before it complains.
            self.discard_edits(set(self.edited()) - set(edited_before))
            raise
        finally:
            self._released.loading = None

        def produce(tensor: JobTensor) -> _Produced:
            if tensor.id in sources:
                return "master", sources[tensor.id].to("cpu", _master_dtype(tensor))
            value = tensor.value()
            if tensor.kind is Kind.TRAINABLE and value.dtype != torch.float32:
                for source in (plain[name] for name in tensor.names if name in plain):
                    if torch.equal(source.to(value.device, value.dtype), value):
                        return "master", source.to("cpu", torch.float32)
            return "", value

        # Nothing can be fetched while the job is being written.
        plain = {name: value for name, value in state.items() if lazy.backing_of(value) is None}
        named = {t for t in self._kept if any(name in state for name in t.names)}
        for tensor in named:
            given = [plain[name] for name in tensor.names if name in plain]
            if tensor.slice is not None and given and given[-1].shape == tensor.shape:
                sources[tensor.id] = given[-1]
        self.gather_edits(but=sources)
        offer = {tensor for tensor in named.union(self.edited()) if tensor.slice is None}
        self._write(offer.union(self._tensors[index] for index in sources), produce)
        return mismatches

    def _copy_of_whole(self, tensor: JobTensor) -> torch.Tensor | None:
        """Returns None once the engine is closed."""
        return self.read(tensor).to(tensor.dtype) if self._membership.usable else None

    def _initial_value(self, index: int) -> tuple[str, object]:
        tensor = self._tensors[index]
        value = lazy.read(tensor.value_as_found())
        return "master", export(value.detach().to(_master_dtype(tensor)))

    def _stale_values(self) -> dict[int, torch.Tensor]:
        return {index: self._tensors[index].value() for index in sorted(self._stale)}

    def _expect_all(self, keep_edits: bool) -> None:
        edited = {t.id for t in self.edited() if t.kind is not Kind.BUFFER} - self._stale
        self.expect(t.id for t in self._tensors if not (keep_edits and t.id in edited))

    def _can_overlap(self) -> bool:
        if self._overlaps and is_compiled(self._model):
            warn_once("zerod.overlap_step has no effect on a compiled or scripted model")
            return False
        if self._overlaps and not CAN_FORBID_ACCESS:
            warn_once("with a CPU-only build of PyTorch, zerod.overlap_step overlaps only pushes")
        return self._overlaps

    def _fetch_again(self, lost: set[int]) -> None:
        """Rejoins after a lost fetch, and fetches all weights, since the job may have gone on.

        A graph may be half built, and its step will be void. A team's ranks all call it.
        """

        def fetch_all() -> None:
            self._expect_all(keep_edits=True)
            self._stale_for_all = set()
            self._fetch_stale(self._stale_values())
            self._stale = set()

        self._stale.update(lost)
        while True:
            self._rejoin_in_step()
            self._membership.defer_failure(fetch_all)
            if not self._delivery.must_retry(bool(self._stale)):
                return

    def _fetch_stale(self, values: dict[int, torch.Tensor], overlaps: bool = False) -> None:
        self._released.renew(index for index in values if index in self._released.backings)
        values = {index: values[index] for index in values if index not in self._released.backings}
        late = {index for index, value in values.items() if overlaps and can_arrive_late(value)}
        shared, self._stale_for_all = self._stale_for_all, set()
        self._delivery.bring(values, shared, late, self._fetch_now)

    def _fetch_now(self, values: dict[int, torch.Tensor]) -> None:
        plain, others = _split((self._tensors[i].target, value) for i, value in values.items())
        self._fetch(plain)
        for target, value in others:
            dense = dense_like(value)
            self._fetch([(target, dense)])
            copy_into(value, dense)

    def _fetch(self, values: list[_Targeted]) -> None:
        if not values:
            return  # Even an empty fetch would wait for those that are under way.
        self._transfers.fetch(values)
        if slices := [(target, v) for target, v in values if not isinstance(target, int)]:
            self._transfers.remember(slices)

    def _write(self, offer: Iterable[JobTensor], produce: Callable[[JobTensor], _Produced]) -> None:
        wholes, self._edited_wholes = self._edited_wholes, {}

        def produce_array(index: int) -> tuple[str, object]:
            slot, value = ("", wholes[index]) if index in wholes else produce(self._tensors[index])
            return slot, export(value)

        self._released.clear()
        self._transfers.begin_write()
        self._writing = [tensor.id for tensor in offer] + list(wholes), produce_array
        self.refresh()

    def _warn_of_overruled(self, tensors: list[JobTensor]) -> None:
        if tensors:
            self._warned_of.update(tensor.id for tensor in tensors)
            log.warning(
                "trainers changed %s in different ways, and the first one's values replace this "
                "one's; only gradients of the engine's own optimizer are averaged",
                ", ".join(tensor.name for tensor in tensors[:3]) + ", ..." * (len(tensors) > 3),
            )


def _split(values: Iterable[_Targeted]) -> tuple[list[_Targeted], list[_Targeted]]:
    """Returns the plain tensors, and those that need a copy, to be made one at a time."""
    plain: list[_Targeted] = []
    others: list[_Targeted] = []
    for pair in values:
        (plain if is_plain(pair[1]) else others).append(pair)
    return plain, others


def _overlay(tensor: JobTensor, master: torch.Tensor) -> None:
    """Gives a copy of the master the values that this trainer has changed."""
    value = lazy.read(tensor.value()).detach().cpu()
    own = master if tensor.slice is None else tensor.slice.of(master)
    own.copy_(torch.where(own.to(value.dtype) == value, own, value))


def _master_dtype(tensor: JobTensor) -> torch.dtype:
    return torch.float32 if tensor.kind is Kind.TRAINABLE else tensor.dtype


def _fingerprint(tensor: JobTensor) -> int:
    return fingerprint(export(lazy.read(tensor.value()).cpu()))
