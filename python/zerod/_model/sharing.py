"""Finds different tensors that have elements in common, as after `a.data = b.data`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from zerod._model.lazy import cell_of
from zerod._model.tensors import JobTensor
from zerod._native import Kind
from zerod.errors import ConfigError


@dataclass(frozen=True)
class SharedMemory:
    """A stretch of memory with several tensors in it, of which at least one is trained."""

    elements: int
    places: dict[JobTensor, tuple[tuple[int, ...], int]]  # Each one's strides and offset.

    def view(self, memory: torch.Tensor, tensor: JobTensor) -> torch.Tensor:
        """Returns the tensor's place in `memory`, which is flat and stands for the stretch."""
        return memory.as_strided(tensor.shape, *self.places[tensor])

    def refusal(self, reason: str) -> ConfigError:
        first, second, *_ = self.places
        return ConfigError(
            f"{first.name} and {second.name} are different tensors in the same memory, {reason}; "
            "to tie them assign one Parameter to both, and otherwise clone() one"
        )

    def restore(self) -> None:
        """Puts the tensors together again if a cast or a move has parted them. Values are lost."""
        if [self] == find_shared(self.places):
            return
        first = next(iter(self.places))
        memory = torch.empty(self.elements, dtype=first.dtype, device=first.device)
        for tensor in self.places:
            tensor.value().data = self.view(memory, tensor)


@dataclass(frozen=True)
class _Span:
    space: tuple[str, int]  # A device's memory, or the cell that stands for a lazy tensor's.
    start_bytes: int
    end_bytes: int
    tensor: JobTensor
    value: torch.Tensor


def find_shared(tensors: Iterable[JobTensor]) -> list[SharedMemory]:
    """Leaves out tensors that only interleave, such as columns of one matrix."""
    found = []
    for spans in _clusters(sorted(_spans(tensors), key=lambda s: (s.space, s.start_bytes))):
        if len(spans) == 1 or all(span.tensor.kind is not Kind.TRAINABLE for span in spans):
            continue
        start_bytes, itemsize = spans[0].start_bytes, spans[0].value.itemsize
        shared = SharedMemory(
            (max(span.end_bytes for span in spans) - start_bytes) // itemsize,
            {
                span.tensor: (span.value.stride(), (span.start_bytes - start_bytes) // itemsize)
                for span in sorted(spans, key=lambda span: span.tensor.id)
            },
        )
        if len({span.value.dtype for span in spans}) > 1:
            raise shared.refusal("and of different dtypes")
        if not _have_elements_in_common(shared, spans):
            continue
        if len({span.tensor.dtype for span in spans}) > 1:
            raise shared.refusal("and only one of them is to be cast")
        if any(
            span.tensor.slice or span.tensor.component or _is_expanded(span.value) for span in spans
        ):
            raise shared.refusal("and one of them is split, sparse or expanded")
        found.append(shared)
    return sorted(found, key=lambda shared: next(iter(shared.places)).id)


def _spans(tensors: Iterable[JobTensor]) -> Iterator[_Span]:
    for tensor in tensors:
        value = tensor.value_as_found()
        if value.numel() == 0:
            continue
        if (cell := cell_of(value)) is None:
            space, start = (str(value.device), 0), value.data_ptr()
        else:
            space, start = ("", id(cell)), int(value.storage_offset()) * value.itemsize
        last = sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True))
        yield _Span(space, start, start + (last + 1) * value.itemsize, tensor, value)


def _clusters(spans: list[_Span]) -> list[list[_Span]]:
    """Groups sorted spans that reach into each other."""
    clusters: list[list[_Span]] = []
    end_bytes = 0
    for span in spans:
        if not clusters or span.space != clusters[-1][0].space or span.start_bytes >= end_bytes:
            clusters.append([])
            end_bytes = 0
        clusters[-1].append(span)
        end_bytes = max(end_bytes, span.end_bytes)
    return clusters


def _have_elements_in_common(shared: SharedMemory, spans: list[_Span]) -> bool:
    taken = torch.zeros(shared.elements, dtype=torch.bool, device="cpu")
    for span in spans:
        own = taken.as_strided(span.value.shape, *shared.places[span.tensor])
        if own.any():
            return True
        own.fill_(True)
    return False


def _is_expanded(value: torch.Tensor) -> bool:
    return any(step == 0 and n > 1 for n, step in zip(value.shape, value.stride(), strict=True))
