"""Reduce-scatters gradients, and pushes this rank's share.

Shares follow the daemons, so within one bucket they are uneven. Each is therefore one reduce to its
owner, which is how PyTorch's NCCL backend carries out an uneven reduce-scatter too.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import chain

import torch

from zerod._connection import Connection
from zerod._memory import allocate
from zerod._team.group import Group, Work
from zerod._team.ownership import Piece
from zerod._tensors import export

_Shares = dict[tuple[int, int, int], torch.Tensor]  # By `Piece.target`.


@dataclass(frozen=True)
class _Reduction:
    work: Work
    values: torch.Tensor
    own: list[Piece]  # Empty if it is another rank's.


class Scatter:
    def __init__(
        self,
        group: Group,
        pieces: list[list[Piece]],
        connection: Connection,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.holds_back = False  # Sums wait here for the step's later micro-batches.
        self.bucket_elements = 0
        self._group = group
        self._pieces = pieces
        self._connection = connection
        self._dtype = dtype
        self._device = device
        # By tensor: the gradient, and what it is to be multiplied by.
        self._bucket: dict[int, tuple[torch.Tensor, float]] = {}
        self._in_flight: list[_Reduction] = []
        self._sums: _Shares = {}

    @property
    def bucket(self) -> list[int]:
        return list(self._bucket)

    def add(self, tensor: int, gradient: torch.Tensor, factor: float) -> None:
        self._connection.adopt(self._bucket.get(tensor, ())[:1])
        gradient = gradient.reshape(-1)
        if tensor in self._bucket:
            earlier, its_factor = self._bucket[tensor]
            gradient, factor = (earlier.float() * its_factor).add_(gradient, alpha=factor), 1
        else:
            self.bucket_elements += len(gradient)
        self._bucket[tensor] = gradient, factor

    def start(self, tensors: list[int]) -> None:
        """All ranks name the same. Those that have no gradient for one add zeros."""
        self.finish()
        self._connection.adopt(gradient for gradient, _ in self._bucket.values())
        by_owner = defaultdict(list)
        for tensor in tensors:
            for piece in self._pieces[tensor]:
                by_owner[piece.owner].append(piece)
        for owner, pieces in by_owner.items():
            sizes = [piece.elements for piece in pieces]
            values = allocate([sum(sizes)], self._dtype, self._device)
            for piece, part in zip(pieces, values.split(sizes), strict=True):
                if piece.tensor not in self._bucket:
                    part.zero_()
                    continue
                gradient, factor = self._bucket[piece.tensor]
                part.copy_(piece.of(gradient))
                if factor != 1:
                    part.mul_(factor)
            own = pieces if owner == self._group.rank else []
            self._in_flight.append(_Reduction(self._group.reduce(values, owner), values, own))
        for tensor in tensors:
            if tensor in self._bucket:
                self.bucket_elements -= len(self._bucket.pop(tensor)[0])

    def finish(self) -> None:
        while self._in_flight:
            reduction = self._in_flight.pop(0)
            self._connection.adopt(chain([reduction.values], self._sums.values()))
            self._group.wait(reduction.work)
            if reduction.own:
                parts = reduction.values.split([piece.elements for piece in reduction.own])
                self._take(
                    {piece.target: part for piece, part in zip(reduction.own, parts, strict=True)}
                )

    def push_sums(self) -> None:
        self.holds_back = False
        sums, self._sums = self._sums, {}
        self._connection.adopt(sums.values())
        self._push(sums)

    def drop_bucket(self) -> None:
        self._bucket, self.bucket_elements = {}, 0

    def reset(self) -> None:
        self.drop_bucket()
        self._sums = {}

    def _take(self, shares: _Shares) -> None:
        for target, values in shares.items():
            if (earlier := self._sums.pop(target, None)) is not None:
                shares[target] = earlier.add_(values)
            elif self.holds_back:
                shares[target] = values.float()
        if self.holds_back:
            self._sums |= shares
        else:
            self._push(shares)

    def _push(self, shares: _Shares) -> None:
        if shares:
            arrays = [(key, export(part)) for key, part in shares.items()]
            self._connection.transfers.push(arrays, is_share=True)
