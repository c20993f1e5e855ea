"""Where the values of a parameter without memory come from, and where its edits go."""

import itertools
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from zerod._base.device import CPU
from zerod._base.locking import exclusive, make_lock
from zerod._native import fingerprint
from zerod.errors import ZerodError


class Geometry(NamedTuple):
    """Where a view lies in a parameter's values, in elements of the view's dtype."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Geometry":
        offset: Any = tensor.storage_offset()  # It may be a symbol of torch.compile.
        return Geometry(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype)


def select(values: torch.Tensor, geometry: Geometry | None) -> torch.Tensor:
    """Returns that view of the values. None stands for all of them, as they are."""
    if geometry is None:
        return values
    sizes, strides, offset, dtype = geometry
    if dtype != values.dtype:
        values = _bytes(values)[: values.nbytes - values.nbytes % dtype.itemsize].view(dtype)
    return values.as_strided(sizes, strides, values.storage_offset() + offset)


def count_users(values: torch.Tensor) -> int:
    """Counts the other tensors, arrays and capsules that hold this tensor's memory."""
    storage = values.untyped_storage()  # It is one user, and `values` is another.
    return int(torch._C._storage_Use_Count(storage._cdata)) - 2 - (values._base is not None)


@dataclass(frozen=True)
class Edit:
    """An operator that changes its first argument alone, and has no other lazy one."""

    operator: Any
    geometry: Geometry | None
    args: tuple[Any, ...]  # The arguments after the first.
    kwargs: dict[str, Any]

    def apply(self, values: torch.Tensor) -> None:
        self.operator(select(values, self.geometry), *self.args, **self.kwargs)


class _Mark(Enum):
    """Stands in for a fingerprint of exposed memory where there is nothing to compare."""

    CHANGED = auto()
    UNFILLED = auto()  # The job's values have yet to be fetched into it.


class Backing(ABC):
    """Holds one parameter's values. Those that it returns are whole and contiguous.

    While it has `exposed` memory, that is where the values are, and a script may do anything with
    them. Memory is exposed from `expose` to `conceal`, and then lingers for as long as the script
    holds it, so that an alias such as a NumPy array never turns into a copy.
    """

    belongs_to_job = False

    def __init__(self, name: str, device: torch.device = CPU) -> None:
        self.name = name
        self.device = device
        self.lock = _JOBLESS_LOCK
        self.exposed: torch.Tensor | None = None
        # Memory that the script assigned, and that had to be copied since it is not contiguous.
        self.copied_from: StorageWeakRef | None = None
        self._exposures = 0
        self._mark: int | torch.Tensor | _Mark = _Mark.UNFILLED
        self.graph_input = self._make_handle()

    @abstractmethod
    def read(self) -> torch.Tensor:
        """Returns the values for one operator, which must not change them."""

    @abstractmethod
    def copy(self) -> torch.Tensor: ...

    @abstractmethod
    def keep(self, values: torch.Tensor) -> None:
        """Makes these the values from now on. The caller's operator may yet change them."""

    @property
    def is_loading(self) -> bool:
        """Whether a tensor that is copied to this one is set aside for the job."""
        return False

    def current(self) -> torch.Tensor:
        """Returns the exposed memory if there is any, and otherwise what `read` does."""
        exposed = self.exposed
        return self.read() if exposed is None else exposed

    def edit(self, edit: Edit) -> None:
        edit.apply(self.writable())

    def writable(self) -> torch.Tensor:
        self.keep(values := self.read())
        return values

    def fork(self, dtype: torch.dtype) -> "Backing | None":
        """Returns the backing of a copy, if that can be made without holding the values."""
        return None

    def replacement(self, values: torch.Tensor) -> "Backing | None":
        """Returns a backing for values of any shape, dtype and device, if those may change."""
        return None

    @exclusive
    def expose(self, for_operator: bool = False) -> None:
        """With `for_operator` it exposes what an operator would read, and otherwise a copy."""
        if self.exposed is None:
            self.exposed = self.read() if for_operator else self.copy()
            is_copied = for_operator and not self.exposed.is_cpu  # A hash would cross to the host.
            self._mark = self.exposed.clone() if is_copied else _fingerprint(self.exposed)
        self._exposures += 1
        _lingering.discard(self)

    def conceal(self) -> None:
        with self.lock:
            self._exposures = max(self._exposures - 1, 0)
            if self._exposures > 0 or self.exposed is None:
                return
            if not count_users(self.exposed):
                return self.withdraw()
            _lingering.add(self)
        withdraw_unused()

    @exclusive
    def share(self, memory: torch.Tensor, is_edit: bool) -> None:
        """Exposes memory that the script may hold. Unless it `is_edit`, it is to be filled next."""
        if is_edit:
            self.keep(memory)
        self.exposed, self._mark = memory, _Mark.CHANGED if is_edit else _Mark.UNFILLED
        if self._exposures == 0:
            _lingering.add(self)

    @exclusive
    def withdraw(self) -> None:
        """Lets go of the exposed memory, unless an `expose` is still in force."""
        if self._exposures == 0:
            self.keep_changes()
            self.exposed, self._mark = None, _Mark.UNFILLED
            _lingering.discard(self)

    @exclusive
    def end_exposure(self) -> None:
        """Keeps any changes, and lets go of the exposed memory even if the script holds it."""
        self._exposures = 0
        _lingering.discard(self)
        self.withdraw()

    def hand_over(self) -> torch.Tensor | None:
        """Returns any memory that the script may hold, for the backing that replaces this one."""
        self.check_copied_memory()
        _lingering.discard(self)
        return self.exposed

    def take(self) -> torch.Tensor:
        """Returns what `hand_over` does, or else a copy of the values."""
        memory = self.hand_over()
        return self.copy() if memory is None else memory

    def check_copied_memory(self) -> None:
        if self.copied_from is not None and not self.copied_from.expired():
            raise ZerodError(
                f"{self.name} cannot share the memory that was assigned to its .data, which is not "
                "contiguous and is still in use; assign tensor.contiguous() instead"
            )

    def keep_changes(self) -> None:
        if self.exposed is not None and _has_changed(self.exposed, self._mark):
            self.keep(self.exposed)
            self._mark = _Mark.CHANGED

    def refill(self, fill: Callable[[torch.Tensor], None]) -> None:
        """Has any exposed memory overwritten with new values, which do not count as an edit."""
        if (memory := self.exposed) is not None:
            self._mark = _Mark.UNFILLED
            fill(memory)
            self._mark = _fingerprint(memory)

    def _make_handle(self) -> torch.Tensor:
        """Returns the tensor that stands for this backing in a compiled graph."""
        _by_number[number := next(_numbers)] = self
        with torch.inference_mode(False), torch._C._DisableFuncTorch():
            return torch.tensor([number], device=CPU)


_JOBLESS_LOCK = make_lock()
_numbers = itertools.count()
_by_number: weakref.WeakValueDictionary[int, Backing] = weakref.WeakValueDictionary()
# The backings whose memory is exposed only because the script held it when they last looked.
_lingering: weakref.WeakSet[Backing] = weakref.WeakSet()


def backing_for(handle: torch.Tensor) -> Backing:
    return _by_number[int(handle)]


def withdraw_unused() -> None:
    """Frees the lingering memory that the script has let go of. It waits for no other thread."""
    by_storage = defaultdict(list)
    for reference in _lingering.data.copy():  # type: ignore[attr-defined]
        if (backing := reference()) is not None and (memory := backing.exposed) is not None:
            by_storage[memory.untyped_storage()._cdata].append((backing, memory))
    for parts in by_storage.values():
        # The parts of one flat tensor do not keep each other, but two weights that are tied do.
        if count_users(parts[0][1]) < len({memory.data_ptr() for _, memory in parts}):
            for backing, _ in parts:
                if backing.lock.acquire(blocking=False):
                    try:
                        backing.withdraw()
                    finally:
                        backing.lock.release()


def _has_changed(memory: torch.Tensor, mark: int | torch.Tensor | _Mark) -> bool:
    if isinstance(mark, _Mark):
        return mark is _Mark.CHANGED
    if isinstance(mark, torch.Tensor):
        return not torch.equal(_bytes(memory), _bytes(mark))
    return _fingerprint(memory) != mark


def _fingerprint(memory: torch.Tensor) -> int:
    return fingerprint(_bytes(memory).cpu())


def _bytes(values: torch.Tensor) -> torch.Tensor:
    return values.view(-1).view(torch.uint8)


class Resident(Backing):
    """Keeps the values in memory."""

    def __init__(self, name: str, values: torch.Tensor) -> None:
        super().__init__(name, values.device)
        self.exposed, self._exposures = values, 1

    def read(self) -> torch.Tensor:
        assert self.exposed is not None
        return self.exposed

    def copy(self) -> torch.Tensor:
        return self.read().clone()

    def keep(self, values: torch.Tensor) -> None:
        self.read().copy_(values)

    def replacement(self, values: torch.Tensor) -> "Resident":
        return Resident(self.name, values)
