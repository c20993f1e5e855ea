"""Where the values of a parameter without memory come from, and where its edits go."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from zerod._base.device import CPU
from zerod._native import fingerprint

# Sizes, strides and offset in the parameter's values. None is all of them, as they are.
Geometry = tuple[tuple[int, ...], tuple[int, ...], int] | None


def select(values: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    return values if geometry is None else values.as_strided(*geometry)


@dataclass(frozen=True)
class Edit:
    """An operator that changes its first argument alone, and has no other lazy one."""

    operator: Any
    geometry: Geometry
    args: tuple[Any, ...]  # The arguments after the first.
    kwargs: dict[str, Any]

    def apply(self, values: torch.Tensor) -> None:
        self.operator(select(values, self.geometry), *self.args, **self.kwargs)


class Backing(ABC):
    """Holds one parameter's values. Those that it returns are whole and contiguous."""

    def __init__(self, name: str, device: torch.device = CPU) -> None:
        self.name = name
        self.device = device
        # Within GatheredParameters these are the values, and a script may do anything with them.
        self.exposed: torch.Tensor | None = None
        self._exposures = 0
        self._fingerprint = 0

    @abstractmethod
    def read(self) -> torch.Tensor:
        """Returns the values for one operator, which must not change them."""

    @abstractmethod
    def copy(self) -> torch.Tensor: ...

    @abstractmethod
    def keep(self, values: torch.Tensor) -> None:
        """Makes these the values from now on. The caller's operator may yet change them."""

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

    def expose(self) -> None:
        if self._exposures == 0:
            self.exposed = self.copy()
            self.mark_unchanged()
        self._exposures += 1

    def conceal(self) -> None:
        self._exposures -= 1
        if self._exposures == 0:
            self.keep_changes()
            self.exposed = None

    def keep_changes(self) -> None:
        if self.exposed is not None and self._fingerprint != fingerprint(self.exposed.cpu()):
            self.keep(self.exposed.clone())
            self.mark_unchanged()

    def mark_unchanged(self) -> None:
        assert self.exposed is not None
        self._fingerprint = fingerprint(self.exposed.cpu())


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
