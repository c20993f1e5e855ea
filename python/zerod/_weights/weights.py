"""Keeps a trainer's copy of the weights and the daemons' masters in step."""

from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn

from zerod._base.allocation import CAN_FORBID_ACCESS
from zerod._base.logs import log, warn_once
from zerod._client.connection import Connection
from zerod._config import Config
from zerod._model import lazy, sparse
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
from zerod._weights.masters import is_rounding, master_dtype, overlay, read_master
from zerod._weights.released import Released
from zerod._weights.ties import Ties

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
        self._stage3 = self._configured_stage3 = config.stage3  # See `set_releasing`.
        self._ties = Ties(config, partial(read_master, self._transfers))
        self._arrivals = Arrivals(model, self._membership, self._transfers, self._fetch_again)

    def bind(self, tensors: list[JobTensor]) -> None:
        """Uploads the values that the job lacks, then casts the model and gives it the job's."""
        membership, transfers = self._membership, self._transfers
        self._tensors = tensors
        self._sliced = [tensor for tensor in tensors if tensor.slice is not None]
        self._edited_wholes: dict[int, torch.Tensor] = {}  # See `gather_edits`.
        # The tensors of which the job has newer values. An interrupted fetch leaves it set.
        self._stale: set[int] = set()
        self._stale_for_all: set[int] = set()  # Those that are stale on every peer too.
        self._pushed_buffers: set[int] = set()
        self._writing: Callable[[], list[int]] | None = None  # A write that has yet to finish.
        self._warned_of: set[int] = set()
        self._delivery = delivery_for(self._layout, tensors, self._arrivals, self._overlaps)

        shared = self._ties.find(tensors)
        for tensor in (tensor for each in shared for tensor in each.places):
            tensor.is_shared = True
        everything = range(len(tensors))
        admission = membership.admission
        if lacking := everything if admission.needs_weights else admission.unwritten:
            transfers.begin_write()
            transfers.write(lacking, self._initial_value)
        self._layout.keep_boxes(tensors, self._copy_of_whole)
        self._release(tensors)
        cast_and_move(self._model, self._kept, self._device)
        for each in shared:
            each.restore()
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

    def copy_released(self, tensors: list[JobTensor]) -> dict[lazy.Cell, torch.Tensor]:
        """Returns the values of the released weights that these tensors are, or are views of."""
        backings = set(self._released.backings.values())
        cells = {lazy.cell_of(tensor.whole) for tensor in tensors if tensor.whole is not None}
        return {cell: cell.backing.take() for cell in cells if cell and cell.backing in backings}

    def fit_in_memory(self, tensors: list[JobTensor]) -> bool:
        """Whether stage 3's limit lets this trainer hold those that are released all at once."""
        elements = sum(t.shape.numel() for t in tensors if t.id in self._released.backings)
        return self._stage3 is None or elements <= self._stage3.max_live

    def set_releasing(self, releases: bool) -> None:
        """Leaves stage 3, or goes back to it. All peers call it, once the job has their edits."""
        self._stage3 = self._configured_stage3 if releases else None
        released = self._released
        self._release([tensor for tensor in self._tensors if tensor.has_form])
        released.is_outdated = True
        self.expect(range(len(self._tensors)))
        self.refresh()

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
            self._stale.update(self._writing())
            self._writing = None
        if not self._stale:
            return
        values = self._stale_values()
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
        among = [t for t in (self._tensors if among is None else among) if t.has_form]
        backings = self._released.backings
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

    def send_edits(self, proposal: int) -> bool:
        """Sends edits before a seal. Buffers go with the step, unless a parameter is edited too.

        Returns whether all trainers have the same `proposal`, which stands for other changes.
        """
        edited = self.edited([tensor for tensor in self._tensors if tensor.slice is None])
        parameters = [tensor for tensor in edited if tensor.kind is not Kind.BUFFER]
        if parameters or self._edited_wholes or proposal:
            offered = {t: _fingerprint(t) for t in parameters if t.id not in self._warned_of}
            is_negligible = self._is_negligible(parameters)
            self._write(
                parameters if is_negligible else edited, _own_value, is_negligible, proposal
            )
            self._warn_of_overruled(
                [t for t, before in offered.items() if _fingerprint(t) != before]
            )
            edited = self.edited([tensor for tensor in edited if tensor.kind is Kind.BUFFER])
        if edited:
            self._pushed_buffers.update(tensor.id for tensor in edited)
            self._transfers.push([(t.id, export(t.value())) for t in edited])
        self._released.note_step()
        self._ties.before_step(self._kept)
        return bool(proposal) and self._membership.trainer.is_proposal_shared()

    def join_ties(self) -> None:
        """After a step, gives the tensors in one memory the sum of their updates. All call it."""
        if not self._ties.is_due:
            return
        self._membership.hold()
        self.finish_gathering()
        self._arrivals.wait()
        if masters := self._ties.after_step():
            self._write(masters, lambda tensor: ("master", masters[tensor]))

    def write(self, tensors: Iterable[JobTensor]) -> None:
        """Offers this trainer's values, and waits for the other trainers to offer or to step.

        Of sliced tensors it offers those that `gather_edits` found.
        """
        whole = [tensor for tensor in tensors if tensor.slice is None]
        self._write(whole, _own_value)

    def has_unsent_edits(self) -> bool:
        return not self._stale and any(t.kind is not Kind.BUFFER for t in self.edited())

    def full_state_dict(self) -> dict[str, Any]:
        masters = [torch.empty(t.shape, dtype=master_dtype(t)) for t in self._tensors]
        self._transfers.read(list(enumerate(map(export, masters))), "master")
        for tensor in self.edited():  # As the next step will write them.
            overlay(tensor, masters[tensor.id])
        known = [tensor for tensor in self._tensors if tensor.has_form and not tensor.component]
        by_identity = {id(tensor.whole): masters[tensor.id] for tensor in known}
        state = self._model.state_dict(keep_vars=True)
        for key, value in state.items():
            if isinstance(value, torch.Tensor):
                master = by_identity.get(id(value))
                state[key] = value.detach().to("cpu", copy=True) if master is None else master
        return state

    def read(self, tensor: JobTensor, slot: str = "master") -> torch.Tensor:
        """Returns all of one master or slot, in main memory."""
        tensor.value()  # It raises if the job's is of another shape by now.
        values = read_master(self._transfers, tensor, slot)
        if slot == "master" and self.edited([tensor]):
            overlay(tensor, values)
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
        named = {t for t in self._kept if t.has_form and any(name in state for name in t.names)}
        for tensor in named:
            given = [plain[name] for name in tensor.names if name in plain]
            if tensor.slice is not None and given and given[-1].shape == tensor.shape:
                sources[tensor.id] = given[-1]
        self.gather_edits(but=sources)
        offer = {tensor for tensor in named.union(self.edited()) if tensor.slice is None}
        self._write(offer.union(self._tensors[index] for index in sources), produce)
        return mismatches

    def _release(self, tensors: list[JobTensor]) -> None:
        job = self._membership, self._transfers, self._layout
        self._released = Released(self._model, tensors, self._stage3, *job)
        self._kept = [t for t in self._tensors if t.id not in self._released.backings]

    def _is_negligible(self, parameters: list[JobTensor]) -> bool:
        """Whether other trainers' gradients hold as well with these edits as without them."""
        values = {t: t.value() for t in parameters}
        values |= {self._tensors[index]: whole for index, whole in self._edited_wholes.items()}
        if values and self._membership.trainer.seat[1] == 1:
            return False  # The answer would make no difference.
        # Any other edit most likely shows in the smallest tensor already.
        return all(
            is_rounding(values[tensor], read_master(self._transfers, tensor))
            for tensor in sorted(values, key=lambda tensor: tensor.shape.numel())
        )

    def _copy_of_whole(self, tensor: JobTensor) -> torch.Tensor | None:
        """Returns None once the engine is closed."""
        return self.read(tensor).to(tensor.dtype) if self._membership.usable else None

    def _initial_value(self, index: int) -> tuple[str, object]:
        tensor = self._tensors[index]
        value = lazy.read(tensor.value_as_found())
        return "master", export(value.detach().to(master_dtype(tensor)))

    def _stale_values(self) -> dict[int, torch.Tensor]:
        """A tensor that has lost its form gets a stand-in if peers gather it, and else nothing."""
        values = {}
        for tensor in (self._tensors[index] for index in sorted(self._stale)):
            if tensor.has_form:
                values[tensor.id] = tensor.value()
            elif self._layout.is_partitioned and tensor.id in self._stale_for_all:
                values[tensor.id] = torch.empty(
                    tensor.shape, dtype=tensor.dtype, device=self._device
                )
        return values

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
        late = {
            index
            for index, value in values.items()
            if overlaps and can_arrive_late(value) and value is self._tensors[index].whole
        }
        shared, self._stale_for_all = self._stale_for_all, set()
        self._delivery.bring(values, shared, late, self._fetch_now)
        for tensor in (self._tensors[index] for index in values):
            if tensor.component == "indices" and tensor.has_form and tensor.whole is not None:
                sparse.review_order(tensor.whole)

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

        self._released.clear()
        self._transfers.begin_write()
        ids = [tensor.id for tensor in offer] + list(wholes)
        self._writing = partial(self._transfers.write, ids, produce_array, is_negligible, proposal)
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


def _own_value(tensor: JobTensor) -> _Produced:
    return "", tensor.value()


def _fingerprint(tensor: JobTensor) -> int:
    return fingerprint(export(lazy.read(tensor.value()).cpu()))
