"""Reduce-scatters gradients, a bucket at a time, and pushes this rank's partition."""

from collections.abc import Collection, Container
from dataclasses import dataclass
from itertools import chain

import torch

from zerod._base.allocation import Allocator
from zerod._client.transfers import Transfers
from zerod._model.tensors import export
from zerod._parallel.team.collectives import Collectives, Work
from zerod._parallel.team.ownership import Piece, by_owner

_Partition = dict[tuple[int, int, int], torch.Tensor]  # By `Piece.target`.


@dataclass(frozen=True)
class _Reduction:
    work: Work
    partitions: list[torch.Tensor]  # By owner.
    own: list[Piece]
    certain: set[int]  # The tensors for which some rank is known to have a gradient.


class Scatter:
    """A gradient stays in autograd's memory until `start` copies it, on the current stream."""

    def __init__(
        self,
        group: Collectives,
        pieces: list[list[Piece]],
        transfers: Transfers,
        dtype: torch.dtype,
        allocator: Allocator,
        device: torch.device,
    ) -> None:
        self.holds_back = False  # Sums wait here for the step's later micro-batches.
        self.waiting_elements = 0
        self.sent: list[int] = []  # This rank's gradients in the buckets that are not agreed.
        self._group = group
        self._pieces = pieces
        self._transfers = transfers
        self._dtype = dtype
        self._allocator = allocator
        self._device = device
        # By tensor: the gradient, and what it is to be multiplied by.
        self._waiting: dict[int, tuple[torch.Tensor, float]] = {}
        self._in_flight: _Reduction | None = None
        self._uncertain: _Partition = {}  # They are zeros, unless another rank had a gradient.
        self._sums: _Partition = {}

    @property
    def waiting(self) -> Collection[int]:
        return self._waiting.keys()

    def add(self, tensor: int, gradient: torch.Tensor, factor: float) -> None:
        self._transfers.adopt(self._waiting.get(tensor, ())[:1])
        gradient = gradient.reshape(-1)
        if tensor in self._waiting:
            earlier, its_factor = self._waiting[tensor]
            gradient, factor = (earlier.float() * its_factor).add_(gradient, alpha=factor), 1
        else:
            self.waiting_elements += len(gradient)
        self._waiting[tensor] = gradient, factor

    def start(self, tensors: list[int], is_agreed: bool) -> None:
        """Starts to reduce `tensors`, which all ranks name alike. A missing gradient adds zeros.

        If the bucket `is_agreed`, each tensor has a gradient on some rank. Otherwise `resolve` must
        tell which do.
        """
        self.finish()
        present = [tensor for tensor in tensors if tensor in self._waiting]
        self._transfers.adopt(self._waiting[tensor][0] for tensor in present)
        pieces = by_owner(self._pieces, tensors, self._group.size)
        partitions = [self._pack(of_owner) for of_owner in pieces]
        work = self._group.reduce_scatter(partitions)
        certain = set(tensors if is_agreed else present)
        self._in_flight = _Reduction(work, partitions, pieces[self._group.rank], certain)
        if not is_agreed:
            self.sent += present
        for tensor in present:
            self.waiting_elements -= len(self._waiting.pop(tensor)[0])

    def finish(self) -> None:
        reduction, self._in_flight = self._in_flight, None
        if reduction is None:
            return
        self._transfers.adopt(chain(reduction.partitions, self._sums.values()))
        self._group.wait(reduction.work)
        certain: _Partition = {}
        for piece, part in _parts(reduction.own, reduction.partitions[self._group.rank]):
            (certain if piece.tensor in reduction.certain else self._uncertain)[piece.target] = part
        self._take(certain)

    def resolve(self, sent_by_any: Container[int]) -> None:
        """Keeps only the sums that some rank added to. Pushing zeros would update a tensor."""
        self.finish()
        uncertain, self._uncertain, self.sent = self._uncertain, {}, []
        self._transfers.adopt(chain(uncertain.values(), self._sums.values()))
        self._take({key: part for key, part in uncertain.items() if key[0] in sent_by_any})

    def push_sums(self) -> None:
        self.holds_back = False
        sums, self._sums = self._sums, {}
        self._transfers.adopt(sums.values())
        self._push(sums)

    def drop_waiting(self) -> None:
        self._waiting, self.waiting_elements = {}, 0

    def reset(self) -> None:
        self.drop_waiting()
        self._sums = {}

    def _pack(self, pieces: list[Piece]) -> torch.Tensor:
        partition = self._allocator.empty(
            [sum(piece.elements for piece in pieces)], self._dtype, self._device
        )
        for piece, part in _parts(pieces, partition):
            if piece.tensor not in self._waiting:
                part.zero_()
                continue
            gradient, factor = self._waiting[piece.tensor]
            part.copy_(piece.of(gradient))
            if factor != 1:
                part.mul_(factor)
        return partition

    def _take(self, partitions: _Partition) -> None:
        for target, values in partitions.items():
            if (earlier := self._sums.pop(target, None)) is not None:
                partitions[target] = earlier.add_(values)
            elif self.holds_back:
                partitions[target] = values.float()
        if self.holds_back:
            self._sums |= partitions
        else:
            self._push(partitions)

    def _push(self, partitions: _Partition) -> None:
        if partitions:
            arrays = [(key, export(part)) for key, part in partitions.items()]
            self._transfers.push(arrays, is_partition=True)


def _parts(pieces: list[Piece], partition: torch.Tensor) -> list[tuple[Piece, torch.Tensor]]:
    parts = partition.split([piece.elements for piece in pieces]) if pieces else ()
    return list(zip(pieces, parts, strict=True))
