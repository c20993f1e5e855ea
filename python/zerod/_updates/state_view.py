"""`optimizer.state`. Its tensors have no memory: operators fetch their values, and keep edits."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.optim import Optimizer

from zerod._model.backing import Backing, Resident
from zerod._model.lazy import Cell, LazyTensor, cell_of, copy_of
from zerod._optim.combined import parameters_of
from zerod._updates.states import States
from zerod.errors import ZerodError

_IMMUTABLE = (bool, int, float, str, type(None))


class StateValue(LazyTensor):
    def _plain_copy(self) -> torch.Tensor:
        """`torch.save` keeps all that it pickles, for which a GPU may have no room."""
        return super()._plain_copy().cpu()


class _InState(Backing):
    belongs_to_job = True

    def __init__(
        self, references: "References", parameter: torch.Tensor, key: Any, device: torch.device
    ):
        super().__init__(f"the optimizer's {key}", device)
        self._states, self._exposed_backings = references.states, references.exposed
        self._parameter, self._key = parameter, key
        self.place = id(parameter), key

    def read(self) -> torch.Tensor:
        if self._key not in self._states.outline(self._parameter):
            raise ZerodError(f"{self.name} no longer exists, since other state was loaded")
        values: torch.Tensor = self._states.read(self._parameter, self._key)
        return values.to(self.device).contiguous()

    def copy(self) -> torch.Tensor:
        return self.read().clone()

    def keep(self, values: torch.Tensor) -> None:
        self._states.hold(self._parameter)[self._key] = values

    def expose(self, for_operator: bool = False) -> None:
        self._exposed_backings.add(self)
        super().expose(for_operator)


class _Lent:
    """One parameter's part of a `state_dict()`. It must be a plain dict, which reports no edits."""

    def __init__(self, parameter: torch.Tensor, values: dict[Any, Any], replacements: int) -> None:
        self.parameter, self.values = parameter, dict(values)
        self.replacements = replacements  # A load or a rollback detaches it.
        self._last_seen = values
        self._own_references = sys.getrefcount(self.values)

    @property
    def is_held(self) -> bool:
        return sys.getrefcount(self.values) > self._own_references

    def take_edits(self) -> tuple[dict[Any, Any], set[Any]]:
        """Returns what the script has assigned since the last call, and which keys it deleted."""
        before, now = self._last_seen, dict(self.values)
        self._last_seen = now
        assigned = {k: v for k, v in now.items() if k not in before or v is not before[k]}
        return assigned, before.keys() - now.keys()


class References:
    """The entries and the values that the script holds. As in PyTorch, they follow the steps."""

    def __init__(self, states: States) -> None:
        self.states = states
        self.exposed: set[_InState] = set()  # An array may outlive the value that it came from.
        self._entries: WeakValueDictionary[int, Entry] = WeakValueDictionary()
        # By the parameter's `id`. A cell lives as long as a value or any view of it.
        self._cells: dict[int, WeakValueDictionary[Any, Cell]] = {}
        self._lent: dict[int, list[_Lent]] = {}  # Likewise.

    def entry(self, parameter: torch.Tensor) -> "Entry":
        return self._entries.setdefault(id(parameter), Entry(self, parameter))

    def lend(self, parameter: torch.Tensor) -> dict[Any, Any]:
        """Returns the state as a dict. As in PyTorch, assigning its keys edits the state."""
        lent = _Lent(parameter, dict(self.entry(parameter)), self.states.replacements)
        self._lent.setdefault(id(parameter), []).append(lent)
        return lent.values

    def follow_lent(self, parameter: torch.Tensor) -> None:
        """Takes the edits of the dicts from `lend`. An equal copy of a value is no edit."""
        for lent in self._lent.pop(id(parameter), ()):
            if lent.replacements != self.states.replacements:
                continue
            assigned, deleted = lent.take_edits()
            for key in deleted:
                self.detach(parameter, key)
                self.states.hold(parameter).pop(key, None)
            for key, value in assigned.items():
                if self.detach(parameter, key, value):
                    own = copy_of(value) if isinstance(value, LazyTensor) else value
                    self.states.hold(parameter, is_edit=False)[key] = own
            if lent.is_held:
                self._lent.setdefault(id(parameter), []).append(lent)

    def show_in_lent(self, parameter: torch.Tensor, key: Any) -> None:
        """Lets the dicts from `lend` see that a key has been set or deleted."""
        for lent in self._lent.get(id(parameter), ()):
            if key in self.states.outline(parameter):
                lent.values[key] = self.value(parameter, key)
            else:
                lent.values.pop(key, None)
            lent.take_edits()

    def value(self, parameter: torch.Tensor, key: Any) -> Any:
        for backing in self.exposed:
            if backing.place == (id(parameter), key):
                backing.keep_changes()
        value = self.states.outline(parameter)[key]
        if isinstance(value, _IMMUTABLE):
            return value
        if type(value) is not torch.Tensor:
            return self.states.hold(parameter, is_edit=False)[key]
        cells = self._cells.setdefault(id(parameter), WeakValueDictionary())
        device = parameter.device if value.is_meta else value.device
        backing = _InState(self, parameter, key, device)
        return StateValue.make_owner(cells.setdefault(key, Cell(backing, value.shape, value.dtype)))

    def replace(self, parameter: torch.Tensor, values: Mapping[Any, Any]) -> None:
        """Gives the parameter a new state. What the script holds of the old one stays as it is."""
        if values is (entry := self._entries.get(id(parameter))):
            return
        values = dict(values)
        self._end_exposures()
        self.follow_lent(parameter)
        self._lent.pop(id(parameter), None)
        if self._entries.pop(id(parameter), None) is not None and entry is not None:
            entry.detached = dict(entry)
        for key in list(self._cells.get(id(parameter), ())):
            self.detach(parameter, key, values.get(key))
        self.states.assign(parameter, values)

    def detach(self, parameter: torch.Tensor, key: Any, successor: Any = None) -> bool:
        """Separates the script's references from a value. Returns False if it is the successor."""
        cells = self._cells.get(id(parameter), WeakValueDictionary())
        if (cell := cells.get(key)) is not None:
            is_lazy = isinstance(successor, LazyTensor)
            if is_lazy and cell_of(successor) is cell and successor.shape == cell.shape:
                return not successor.is_contiguous()
            if key in self.states.outline(parameter):
                cell.backing = Resident(cell.backing.name, cell.backing.take())
            del cells[key]
        return True

    def take_edits(self) -> None:
        """Takes the edits that have come through a state dict, a NumPy array or a collective."""
        self._end_exposures()
        for parameter in [lent[0].parameter for lent in self._lent.values()]:
            self.follow_lent(parameter)

    def _end_exposures(self) -> None:
        while self.exposed:
            self.exposed.pop().end_exposure()

    def detach_all(self, parameters: list[torch.Tensor]) -> None:
        self._lent = {}
        for parameter in parameters:
            if (entry := self._entries.pop(id(parameter), None)) is not None:
                entry.detached = dict(entry)
            for key in list(self._cells.get(id(parameter), ())):
                self.detach(parameter, key)


class Entry(MutableMapping[Any, Any]):
    """One parameter's state."""

    def __init__(self, references: References, parameter: torch.Tensor) -> None:
        self.detached: dict[Any, Any] | None = None  # It is no part of the optimizer any more.
        self._references, self._states = references, references.states
        self._parameter = parameter

    def lend(self) -> dict[Any, Any]:
        return self._references.lend(self._parameter) if self.detached is None else self.detached

    def __getitem__(self, key: Any) -> Any:
        if self.detached is not None:
            return self.detached[key]
        self._references.follow_lent(self._parameter)
        return self._references.value(self._parameter, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.detached is not None:
            self.detached[key] = value
            return
        self._references.follow_lent(self._parameter)
        if self._references.detach(self._parameter, key, value):
            self._states.assign(self._parameter, self._states.hold(self._parameter) | {key: value})
            self._references.show_in_lent(self._parameter, key)

    def __delitem__(self, key: Any) -> None:
        if self.detached is not None:
            del self.detached[key]
        else:
            self._references.follow_lent(self._parameter)
            self._references.detach(self._parameter, key)
            del self._states.hold(self._parameter)[key]
            self._references.show_in_lent(self._parameter, key)

    def __iter__(self) -> Iterator[Any]:
        if self.detached is not None:
            return iter(self.detached)
        self._references.follow_lent(self._parameter)
        return iter(list(self._states.outline(self._parameter)))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def copy(self) -> dict[Any, Any]:
        return dict(self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class StateView(MutableMapping[Any, Any]):
    """Like PyTorch's defaultdict, it gives an empty entry for a parameter that has no state."""

    def __init__(
        self, references: References, optimizer: Optimizer, others: Sequence[Optimizer]
    ) -> None:
        """The `others` share the job, and this view does not show their parameters' state."""
        # The values whose keys are no parameters. Once it is detached, all values.
        self.shared: dict[Any, Any] = {}
        self._references, self._states = references, references.states
        self._optimizer = optimizer
        self._others = others
        self._is_detached = False

    def detach(self) -> None:
        """Makes it a dict of the present entries, since the optimizer is getting another."""
        self.shared, self._is_detached = dict(self), True

    def _is_of_job(self, key: Any) -> bool:
        return isinstance(key, torch.Tensor) and not self._is_detached

    def _is_of_other(self, key: Any) -> bool:
        owner = self._states.owner_of(key)
        if owner is None or owner not in self._others:
            return False
        return id(key) in map(id, parameters_of(owner))

    def __getitem__(self, key: Any) -> Any:
        if self._is_of_job(key):
            return {} if self._is_of_other(key) else self._references.entry(key)
        return self.shared.setdefault(key, {})

    def __setitem__(self, key: Any, values: Any) -> None:
        if self._is_of_job(key):
            self._references.replace(key, values)
        else:
            self.shared[key] = values

    def __delitem__(self, key: Any) -> None:
        if self._is_of_job(key):
            self._references.replace(key, {})
            # A script that deletes all that it is shown means those that have left the groups too.
            if not any(map(self._states.outline, reversed(self._parameters()))):
                self._states.forget_departed(self._optimizer)
        else:
            del self.shared[key]

    def __contains__(self, key: Any) -> bool:
        if self._is_of_job(key):
            return not self._is_of_other(key) and bool(self._states.outline(key))
        return key in self.shared

    def __iter__(self) -> Iterator[Any]:
        return iter([*filter(self._states.outline, self._parameters()), *self.shared])

    def _parameters(self) -> list[torch.Tensor]:
        return [] if self._is_detached else parameters_of(self._optimizer)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self:
            return dict[Any, Any]().pop(key, *default)
        values = self[key]
        del self[key]
        return values

    def clear(self) -> None:
        self.shared.clear()
        for parameter in self._parameters():
            self._references.replace(parameter, {})
        if not self._is_detached:
            self._states.forget_departed(self._optimizer)

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict, dict(self))
