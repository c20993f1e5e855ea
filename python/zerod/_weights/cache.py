"""Decides which modules' weights are in memory: the one in use, the next, and those soon reused."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import accumulate, islice
from operator import attrgetter
from typing import Protocol

import torch

from zerod._base.allocation import Allocator
from zerod._config import Stage3
from zerod._model.tensors import JobTensor
from zerod._native import Kind
from zerod._weights.order import Order

_FURTHEST_USES = 64
_ELEMENTS = attrgetter("elements")

Values = dict[int, torch.Tensor]  # By tensor id.


class Fetch(Protocol):
    def wait(self) -> None:
        """Returns once the values have come. It may be called again."""

    def drop(self) -> None: ...


# A source starts to fill the tensors of each unit.
Source = Callable[[list[Values]], list[Fetch]]


@dataclass(eq=False)
class Unit:
    """Tensors that are fetched and released together."""

    id: int
    tensors: list[JobTensor]
    elements: int
    is_frozen: bool  # No step changes it, so it may stay from one to the next.
    values: Values = field(default_factory=dict)
    fetch: Fetch | None = None  # It is set until the unit is first used.
    due: int | None = None  # When it is next needed, as `Order.elements`, if it is being kept.


class Cache:
    def __init__(self, groups: list[list[JobTensor]], limits: Stage3, source: Source) -> None:
        self.units = [
            Unit(
                index,
                tensors,
                sum(tensor.own_shape.numel() for tensor in tensors),
                all(tensor.kind is Kind.FROZEN for tensor in tensors),
            )
            for index, tensors in enumerate(groups)
        ]
        self.in_backward = False
        self.live_elements = 0
        self._limits = limits
        self._source = source
        self._order = Order()
        # The memory of released weights is kept for the next ones, within the same limits.
        spare = min(limits.max_live, limits.max_reuse_distance + limits.prefetch)
        itemsize = min((each.dtype.itemsize for tensors in groups for each in tensors), default=0)
        self._allocator = Allocator(spare * itemsize)
        self._live: dict[Unit, None] = {}
        self._not_due: dict[Unit, None] = {}  # Those of the live ones that are not being kept.
        self._current: Unit | None = None

    def use(self, unit: Unit) -> Values:
        if unit is not self._current:
            self._switch_to(unit)
        if unit.fetch is not None:
            unit.fetch.wait()
            unit.fetch = None
        return unit.values

    def rest(self) -> None:
        """Notes that no unit is in use, and releases the last one unless it is due again."""
        unit, self._current = self._current, None
        if unit is not None and (unit.due is None or self.live_elements > self._limits.max_live):
            self._release(unit)
        self._allocator.trim()

    def clear(self) -> None:
        """Releases all units, and returns their memory."""
        self.end_step(changed=range(len(self.units)))
        self._allocator.trim(0)

    def end_step(self, changed: Iterable[int] = ()) -> None:
        """Releases all but the frozen units that are due again, unless those have `changed`."""
        self._current = None
        stale = set(changed)
        for unit in list(self._live):
            is_due = unit.due is not None and unit.due >= self._order.elements
            if not (unit.is_frozen and is_due) or unit.fetch is not None or unit.id in stale:
                self._release(unit)
        # These are counted anew, since Ctrl-C may have come while they were being changed.
        self.live_elements, self._not_due = sum(unit.elements for unit in self._live), {}
        self._allocator.trim()

    def note_step(self) -> None:
        self.end_step()
        if self.units:
            self._order.note_step()

    def _switch_to(self, unit: Unit) -> None:
        self._current = None
        self._order.note_use(unit.id, unit.elements, self.in_backward)
        self._not_due.pop(unit, None)
        has_all = unit in self._live and len(self._live) == self._order.units
        if self._not_due or not has_all or self.live_elements > self._limits.max_live:
            self._prepare_for(unit)
        distance = self._order.reuse_distance(beyond_step=unit.is_frozen)
        if distance is not None and distance < self._limits.max_reuse_distance:
            unit.due = self._order.elements + distance
            self._not_due.pop(unit, None)
        else:
            unit.due, self._not_due[unit] = None, None
        self._current = unit

    def _prepare_for(self, unit: Unit) -> None:
        """Releases what is not needed soon, and starts to fetch this unit and the next ones."""
        ahead = self._look_ahead(unit)
        for other in [other for other in self._not_due if other not in ahead]:
            self._release(other)

        wanted = [] if unit in self._live else [unit]
        self._make_room(sum(u.elements for u in wanted), [unit, *ahead], or_else=[*ahead])
        missing = [other for other in ahead if other not in self._live]
        # In batches, since a team has to agree on each.
        is_due = bool(wanted) or (bool(missing) and missing[0] is next(iter(ahead)))
        if is_due or 2 * sum(other.elements for other in missing) >= self._limits.prefetch:
            for other in missing:
                if not self._make_room(sum(u.elements for u in (*wanted, other)), [unit, *ahead]):
                    break
                wanted.append(other)
        self._start(wanted)

    def _look_ahead(self, current: Unit) -> dict[Unit, None]:
        """Returns the next units, in the order of their first use."""
        upcoming = dict.fromkeys(map(self.units.__getitem__, self._order.upcoming(_FURTHEST_USES)))
        upcoming.pop(current, None)
        starts = accumulate(map(_ELEMENTS, upcoming), initial=0)
        return dict.fromkeys(islice(upcoming, bisect_left(list(starts), self._limits.prefetch)))

    def _make_room(
        self, elements: int, spared: list[Unit], or_else: list[Unit] | None = None
    ) -> bool:
        """Releases units, those needed last first. Returns whether `elements` more now fit."""
        if self.live_elements + elements <= self._limits.max_live:
            return True
        kept = sorted(self._live.keys() - spared, key=lambda unit: (unit.due or 0, unit.id))
        for unit in reversed([*(or_else or ()), *kept]):
            if unit in self._live:
                self._release(unit)
            if self.live_elements + elements <= self._limits.max_live:
                return True
        return False

    def _start(self, units: list[Unit]) -> None:
        if not units:
            return
        empty = self._allocator.empty
        values = [
            {t.id: empty(t.own_shape, t.dtype, t.device) for t in unit.tensors} for unit in units
        ]
        fetches = self._source(values)
        for unit, own, fetch in zip(units, values, fetches, strict=True):
            unit.fetch, unit.values, unit.due = fetch, own, None
            self.live_elements += unit.elements
            self._live[unit] = self._not_due[unit] = None

    def _release(self, unit: Unit) -> None:
        self._not_due.pop(unit, None)
        del self._live[unit]
        self.live_elements -= unit.elements
        fetch, unit.fetch, unit.values = unit.fetch, None, {}
        if fetch is not None:
            fetch.drop()
