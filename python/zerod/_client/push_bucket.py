"""Collects a GPU's gradients, so that one event and one round of copies serve many."""

import torch

from zerod._client.transfers import Transfers
from zerod._model.tensors import Target, export

# What a lane's pinned buffers hold together, so that copies follow each other without a gap.
_FULL_BYTES = 64 << 20

# Micro-batches, weight, scale, and whether it is in order.
Contribution = tuple[range, float, float, bool]


class Bucket:
    """Makes one push of many gradients on a GPU. On the CPU it pushes each at once."""

    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._accelerator = transfers.accelerator
        self._arrays: list[tuple[Target, object]] = []
        self._size_bytes = 0
        self._origin: tuple[Contribution, torch.Stream] | None = None

    def add(self, target: Target, values: torch.Tensor, contribution: Contribution) -> None:
        """The current stream must be the one that computes `values`, and nobody may change them."""
        if self._accelerator is None:
            return self._transfers.push([(target, export(values))], *contribution)
        origin = contribution, self._accelerator.current_stream()
        if origin != self._origin:
            self.send()
            self._origin = origin
        self._arrays.append((target, export(values)))
        self._size_bytes += values.nbytes
        if self._size_bytes >= _FULL_BYTES:
            self.send()

    def send(self) -> None:
        arrays, origin = self._arrays, self._origin
        self.drop()
        if self._accelerator is None or origin is None:
            return
        contribution, stream = origin
        current = self._accelerator.current_stream()
        try:
            self._accelerator.set_stream(stream)
            self._transfers.push(arrays, *contribution)
        finally:
            self._accelerator.set_stream(current)

    def drop(self) -> None:
        self._arrays, self._size_bytes, self._origin = [], 0, None
