"""Decides which modules' weights are in memory: the one in use, the next, and those soon reused."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

import torch

from zerod._base.allocation import allocate
from zerod._config import Stage3
from zerod._model.tensors import JobTensor
from zerod._weights.order import Order

_FURTHEST_USES = 64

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
    values: Values = field(default_factory=dict)
    fetch: Fetch | None = None  # It is set until the unit is first used.
    due: int | None = None  # When it is next needed, as `Order.elements`, if it is being kept.


class Cache:
    def __init__(self, groups: list[list[JobTensor]], limits: Stage3, source: Source) -> None:
        self.units = [
            Unit(index, tensors, sum(tensor.own_shape.numel() for tensor in tensors))
            for index, tensors in enumerate(groups)
        ]
        self.in_backward = False
        self.live_elements = 0
        self._limits = limits
        self._source = source
        self._order = Order()
        self._live: dict[Unit, None] = {}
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

    def clear(self) -> None:
        self._current = None
        for unit in list(self._live):
            self._release(unit)
        self.live_elements = 0  # Ctrl-C may have put the count off.

    def note_step(self) -> None:
        self.clear()
        if self.units:
            self._order.note_step()

    def _switch_to(self, unit: Unit) -> None:
        self._current = None
        self._order.note_use(unit.id, unit.elements, self.in_backward)
        ahead = self._look_ahead(unit)
        for other in list(self._live):
            if other.due is None and other is not unit and other not in ahead:
                self._release(other)

        wanted = [] if unit in self._live else [unit]
        self._make_room(sum(u.elements for u in wanted), [unit, *ahead], or_else=ahead)
        missing = [other for other in ahead if other not in self._live]
        # In batches, since a team has to agree on each.
        is_due = bool(wanted) or (bool(missing) and missing[0] is ahead[0])
        if is_due or 2 * sum(other.elements for other in missing) >= self._limits.prefetch:
            for other in missing:
                if not self._make_room(sum(u.elements for u in (*wanted, other)), [unit, *ahead]):
                    break
                wanted.append(other)
        self._start(wanted)

        distance = self._order.reuse_distance()
        keeps = distance is not None and distance < self._limits.max_reuse_distance
        unit.due = self._order.elements + distance if distance is not None and keeps else None
        self._current = unit

    def _look_ahead(self, current: Unit) -> list[Unit]:
        ahead: dict[Unit, None] = {}
        elements = 0
        for index in islice(self._order.upcoming(), _FURTHEST_USES):
            if elements >= self._limits.prefetch:
                break
            if (unit := self.units[index]) is not current and unit not in ahead:
                ahead[unit] = None
                elements += unit.elements
        return list(ahead)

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
        values = [
            {t.id: allocate(t.own_shape, t.dtype, t.device) for t in unit.tensors} for unit in units
        ]
        fetches = self._source(values)
        for unit, own, fetch in zip(units, values, fetches, strict=True):
            unit.fetch, unit.values, unit.due = fetch, own, None
            self.live_elements += unit.elements
            self._live[unit] = None

    def _release(self, unit: Unit) -> None:
        del self._live[unit]
        self.live_elements -= unit.elements
        fetch, unit.fetch, unit.values = unit.fetch, None, {}
        if fetch is not None:
            fetch.drop()
