"""Predicts which weights are used next, from what came next the last time."""

from dataclasses import dataclass
from operator import attrgetter

_STEP = -1
_REMEMBERED = 1 << 16
_UNIT = attrgetter("unit")
_KEY = attrgetter("unit", "in_backward")


@dataclass(slots=True)
class _Use:
    unit: int  # Or _STEP.
    in_backward: bool
    step: int
    start: int  # The elements of all uses before it, and with it.
    end: int
    next_use: "_Use | None" = None  # The next use of the same unit.


class Order:
    """It follows an earlier stretch of its history for as long as that matches. After a surprise
    it goes on from the last time that the same thing happened, so it needs no notion of a pass."""

    def __init__(self) -> None:
        self._uses: list[_Use] = []
        self._latest: dict[tuple[int, bool], int] = {}  # Indexes into `_uses`, by key.
        self._latest_of_unit: dict[int, _Use] = {}
        self._model: int | None = None  # The earlier use that the present one repeats.
        self._step = 0
        self._elements = 0
        self._is_noting = False

    @property
    def elements(self) -> int:
        """The total elements of all uses so far."""
        return self._elements

    @property
    def units(self) -> int:
        """How many different units have been used."""
        return len(self._latest_of_unit) - (_STEP in self._latest_of_unit)

    def note_use(self, unit: int, elements: int, in_backward: bool) -> None:
        if self._is_noting:  # Ctrl-C came half way through the last call.
            self._uses, self._latest, self._latest_of_unit, self._model = [], {}, {}, None
        self._is_noting = True
        key = unit, in_backward
        if self._model is not None and _KEY(self._uses[self._model + 1]) == key:
            self._model += 1
        else:
            self._model = self._latest.get(key)
        use = _Use(unit, in_backward, self._step, self._elements, self._elements + elements)
        self._elements += elements
        if (before := self._latest_of_unit.get(unit)) is not None:
            before.next_use = use
        self._latest_of_unit[unit] = use
        self._latest[key] = len(self._uses)
        self._uses.append(use)
        if len(self._uses) == 2 * _REMEMBERED:
            self._forget()
        self._is_noting = False

    def note_step(self) -> None:
        """Marks a step. No use beyond it is `upcoming`, since it changes the weights."""
        self._step += 1
        self.note_use(_STEP, 0, in_backward=False)

    def upcoming(self, most: int) -> list[int]:
        if self._model is None:
            return []
        units = list(map(_UNIT, self._uses[self._model + 1 : self._model + 1 + most]))
        return units[: units.index(_STEP)] if _STEP in units else units

    def reuse_distance(self, beyond_step: bool) -> int | None:
        """Returns the elements of other units that will be used before the present one is again."""
        if self._model is None:
            return None
        model = self._uses[self._model]
        again = model.next_use
        is_reused = again is not None and (beyond_step or again.step == model.step)
        return again.start - model.end if again is not None and is_reused else None

    def _forget(self) -> None:
        del self._uses[:_REMEMBERED]
        latest = self._latest.items()
        self._latest = {key: index - _REMEMBERED for key, index in latest if index >= _REMEMBERED}
        is_recent = self._model is not None and self._model >= _REMEMBERED
        self._model = self._model - _REMEMBERED if self._model is not None and is_recent else None
