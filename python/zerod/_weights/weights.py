"""Keeps a trainer's copy of the weights and the daemons' masters in step."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from zerod._base.allocation import CAN_FORBID_ACCESS
from zerod._base.logs import warn_once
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
    in_form,
    is_plain,
)
from zerod._native import Kind
from zerod._optim.state_codec import WORD
from zerod._parallel.layout import Layout
from zerod._weights.arrivals import Arrivals, can_arrive_late, is_compiled
from zerod._weights.delivery import delivery_for
from zerod._weights.masters import master_dtype, overlay, read_master
from zerod._weights.released import Released
from zerod._weights.ties import Ties
from zerod.errors import ZerodError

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
        self._schema = connection.schema
        self._layout = layout
        self._rejoin_in_step = rejoin_in_step
        self._overlaps = config.overlap_step
        self._stage3 = self._configured_stage3 = config.stage3  # See `set_releasing`.
        self.ties = Ties(config, partial(read_master, self._transfers))
        self._arrivals = Arrivals(model, self._membership, self._transfers, self._fetch_again)

    def bind(self, tensors: list[JobTensor]) -> None:
        """Uploads the values that the job lacks, then casts the model and gives it the job's."""
        membership, transfers = self._membership, self._transfers
        self._tensors = tensors
        # The tensors of which the job has newer values. An interrupted fetch leaves it set.
        self._stale: set[int] = set()
        self._stale_for_all: set[int] = set()  # Those that are stale on every peer too.
        self._pushed_buffers: set[int] = set()
        self._writing: Callable[[], list[int]] | None = None  # A write that has yet to finish.
        self._delivery = delivery_for(self._layout, tensors, self._arrivals, self._overlaps)

        shared = self.ties.find(tensors)
        for tensor in (tensor for each in shared for tensor in each.places):
            tensor.is_shared = True
        everything = range(len(tensors))
        admission = membership.admission
        with_states = range(len(tensors) + len(self._schema.states))
        if lacking := with_states if admission.needs_weights else admission.unwritten:
            transfers.begin_write()
            transfers.write(lacking, self._initial_value)
        self._layout.keep_boxes(tensors, self._copy_of_whole)
        self._release(tensors)
        cast_and_move(self._model, self.kept, self._device)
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
        released = self.released
        self.bind(tensors)
        released.is_outdated = True

    def copy_released(self, tensors: list[JobTensor]) -> dict[lazy.Cell, torch.Tensor]:
        """Returns the values of the released weights that these tensors are, or are views of."""
        backings = set(self.released.backings.values())
        cells = {lazy.cell_of(tensor.whole) for tensor in tensors if tensor.whole is not None}
        return {cell: cell.backing.take() for cell in cells if cell and cell.backing in backings}

    def fit_in_memory(self, tensors: list[JobTensor]) -> bool:
        """Whether stage 3's limit lets this trainer hold those that are released all at once."""
        elements = sum(t.own_shape.numel() for t in tensors if t.id in self.released.backings)
        return self._stage3 is None or elements <= self._stage3.max_live

    def set_releasing(self, releases: bool) -> None:
        """Leaves stage 3, or goes back to it. All peers call it, once the job has their edits."""
        self._stage3 = self._configured_stage3 if releases else None
        released = self.released
        self._release([tensor for tensor in self._tensors if tensor.has_form])
        released.is_outdated = True
        self.expect(range(len(self._tensors)))
        self.refresh()

    def follow_placement(self) -> None:
        """Divides the chunks among the peers anew, after chunks have moved or may have."""
        if self._layout.is_partitioned and self._layout.is_whole:
            self.released.clear()
            self._layout.partition(self._tensors)
            self.expect(range(len(self._tensors)))

    def wait(self, recovers: bool = True) -> None:
        """Waits for the weights that are on their way. It needs no peer."""
        self._arrivals.wait(recovers=recovers)

    def finish_gathering(self) -> None:
        """With `overlap_step`, gathers what this rank still owes its peers of the last step."""
        self._delivery.finish()

    @property
    def gathers_in_passes(self) -> bool:
        """Whether each training pass gets its weights from the peers."""
        return self._stage3 is not None and self._layout.is_partitioned

    def begin_forward(self) -> bool:
        """Begins a training forward pass. Returns whether the peers take part in it."""
        if not self.gathers_in_passes:
            return self._delivery.begin_forward()
        self._layout.begin_pass()
        self.released.begin_pass()
        return True

    def end_forward(self, failed: bool) -> None:
        """Ends a forward pass in which the peers take part."""
        if self._stage3 is None:
            self._delivery.end_forward(failed)
        else:
            self._layout.end_pass(failed)

    def backward_pass(self) -> AbstractContextManager[None]:
        return self.released.backward()

    def release_last_used(self) -> None:
        """At stage 3, releases the last module of a forward pass, unless it is soon reused."""
        self.released.rest()

    def drop_cache(self, for_step: bool = False) -> None:
        """At stage 3, releases the fetched weights. A step spares frozen ones due again."""
        self.released.end_step() if for_step else self.released.clear()

    def note_step(self) -> None:
        """Call it just before a step, once the job has all edits."""
        self.released.note_step()
        self.ties.before_step(self.kept)

    @contextmanager
    def loading(self, sources: dict[int, torch.Tensor]) -> Iterator[None]:
        """What is copied into a released weight meanwhile goes into `sources` instead, by id."""
        self.released.loading = sources
        try:
            yield
        finally:
            self.released.loading = None

    def give_back(self, restore: bool) -> None:
        """Ends stage 3 for the model. With `restore` it gets its weights, if they fit."""
        self.released.give_back(restore)

    def expect(self, changed: Iterable[int]) -> None:
        """Notes what a decision or a load changed. The job may have taken another's buffers."""
        self._stale_for_all.update(self._of_the_model(changed))
        self._stale.update(self._stale_for_all, self._pushed_buffers)
        self._pushed_buffers = set()

    def refresh(self, may_overlap: bool = False) -> None:
        """Finishes any write, and fetches what is stale, in the background if it `may_overlap`."""
        if self._writing is None and not self._stale:
            return
        self._arrivals.wait()
        if self._writing is not None:
            self._stale.update(self._of_the_model(self._writing()))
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

    def edited(self, among: list[JobTensor] | None = None) -> list[JobTensor]:
        """Returns the tensors whose values have changed in this process since they were fetched."""
        self._arrivals.wait()
        found, backings = (
            in_form(self._tensors if among is None else among),
            self.released.backings,
        )
        plain, others = _split((t.target, value) for t, value in found if t.id not in backings)
        ids = self._transfers.edited(plain)
        ids += [t.id for t, _ in found if t.id in backings and backings[t.id].is_edited()]
        for target, value in others:
            ids += self._transfers.edited([(target, value)])
        return [self._tensors[index] for index in sorted(ids)]

    def discard_edits(self, tensors: Iterable[JobTensor]) -> None:
        self._stale.update(tensor.id for tensor in tensors)
        self.refresh()

    def push_buffers(self, values: list[tuple[JobTensor, torch.Tensor]]) -> None:
        """Offers these values to the open step."""
        if values:
            self._pushed_buffers.update(tensor.id for tensor, _ in values)
            self._transfers.push([(tensor.id, export(value)) for tensor, value in values])

    def run_write(self, write: Callable[[], list[int]]) -> None:
        """Runs a write round, or leaves that to `refresh`, and fetches the tensors it returns."""
        self.released.clear()
        self._transfers.begin_write()
        self._writing = write
        self.refresh()

    def has_unsent_edits(self) -> bool:
        return not self._stale and any(t.kind is not Kind.BUFFER for t in self.edited())

    def full_state_dict(self) -> dict[str, Any]:
        masters = [torch.empty(t.shape, dtype=master_dtype(t)) for t in self._tensors]
        self._transfers.read(list(enumerate(map(export, masters))), "master")
        refuse_slices(edited := self.edited(), ZerodError)
        for tensor in edited:  # As the next step will write them.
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

    def read_unedited(self, tensor: JobTensor) -> torch.Tensor:
        return read_master(self._transfers, tensor)

    def _release(self, tensors: list[JobTensor]) -> None:
        job = self._membership, self._transfers, self._layout
        self.released = Released(self._model, tensors, self._stage3, *job)
        self.kept = [t for t in self._tensors if t.id not in self.released.backings]

    def _copy_of_whole(self, tensor: JobTensor) -> torch.Tensor | None:
        """Returns None once the engine is closed."""
        if not self._membership.usable:
            return None
        refuse_slices(self.edited([tensor]), ZerodError)
        return self.read_unedited(tensor).to(tensor.dtype)

    def _initial_value(self, index: int) -> tuple[str, object]:
        if index >= len(self._tensors):
            words = self._schema.states[index - len(self._tensors)].words
            return "master", export(torch.zeros(words, dtype=WORD, device="cpu"))
        tensor = self._tensors[index]
        value = lazy.read(tensor.value_as_found())
        return "master", export(value.detach().to(master_dtype(tensor)))

    def _of_the_model(self, ids: Iterable[int]) -> list[int]:
        """Leaves out the tensors that hold an optimizer's state."""
        return [index for index in ids if index < len(self._tensors)]

    def _stale_values(self) -> dict[int, torch.Tensor]:
        """A tensor that has lost its form gets a stand-in if peers gather it, and else nothing."""
        values = {}
        for tensor in (self._tensors[index] for index in sorted(self._stale)):
            if (value := tensor.value_in_form()) is not None:
                values[tensor.id] = value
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
        self.released.renew(index for index in values if index in self.released.backings)
        values = {index: values[index] for index in values if index not in self.released.backings}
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


def refuse_slices(edited: Iterable[JobTensor], error: type[ZerodError]) -> None:
    """Raises if one of them is split, since this rank cannot know the others' edits of it."""
    if sliced := [tensor.name for tensor in edited if tensor.slice is not None]:
        raise error(
            f"{sliced[0]} has changed since the last step, and other ranks have the rest of it; "
            "call engine.load_state_dict({}, strict=False) on every trainer first"
        )


def _split(values: Iterable[_Targeted]) -> tuple[list[_Targeted], list[_Targeted]]:
    """Returns the plain tensors, and those that need a copy, to be made one at a time."""
    plain: list[_Targeted] = []
    others: list[_Targeted] = []
    for pair in values:
        (plain if is_plain(pair[1]) else others).append(pair)
    return plain, others
