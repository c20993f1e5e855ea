"""All-gathers weights: each piece is fetched by its owner alone, and broadcast from there."""

from collections import defaultdict
from dataclasses import dataclass

import torch

from zerod._accelerator import Adopt
from zerod._connection import Connection
from zerod._team.group import Group, Work
from zerod._team.ownership import Piece
from zerod._tensors import JobTensor, export

# Smaller pieces travel together.
_ALONE_BYTES = 1 << 18


@dataclass(eq=False)
class Broadcast:
    work: Work
    tensors: set[int]
    values: torch.Tensor | None  # Until it is finished.
    unpack_into: list[torch.Tensor]

    def finish(self, group: Group, adopt: Adopt) -> None:
        if self.values is None:
            return
        adopt([self.values, *self.unpack_into])
        group.wait(self.work)
        if self.unpack_into:
            parts = self.values.split([len(target) for target in self.unpack_into])
            for target, part in zip(self.unpack_into, parts, strict=True):
                target.copy_(part)
        self.work, self.values, self.unpack_into = None, None, []


class Gather:
    def __init__(
        self, group: Group, pieces: list[list[Piece]], connection: Connection, device: torch.device
    ) -> None:
        self._group = group
        self._pieces = pieces
        self._connection = connection
        self._device = device
        self._share: dict[tuple[int, int, int], torch.Tensor] = {}

    def renew_share(self, tensors: list[JobTensor]) -> None:
        """From now on this rank keeps its pieces of these."""
        arrays = {}
        for tensor in tensors:
            for piece in self._own(tensor.id):
                if (values := self._share.pop(piece.target, None)) is None:
                    values = torch.empty(piece.elements, dtype=tensor.dtype, device=self._device)
                arrays[piece.target] = values
        exported = [(key, export(values)) for key, values in arrays.items()]
        with self._connection.drifting():
            self._connection.transfers.fetch(exported, is_share=True)
        self._share |= arrays

    def start(self, targets: dict[int, torch.Tensor], are_new: bool = True) -> list[Broadcast]:
        """All ranks name the same tensors in the same order, each with contiguous memory.

        A rank that is cut off sends what the memory holds, or zeros if the targets `are_new`. Its
        team can then seal no step, and catches up.
        """
        flat = {tensor: values.detach().view(-1) for tensor, values in targets.items()}
        self._fill_own(flat, are_new)
        broadcasts = []
        small = defaultdict(list)
        for tensor, values in flat.items():
            for piece in self._pieces[tensor]:
                data = piece.of(values).view(torch.uint8)
                if len(data) < _ALONE_BYTES:
                    small[piece.owner].append((tensor, data))
                else:
                    work = self._group.broadcast(data, piece.owner)
                    broadcasts.append(Broadcast(work, {tensor}, data, []))
        for owner, entries in small.items():
            parts = [data for _, data in entries]
            packed = torch.cat(parts)
            work = self._group.broadcast(packed, owner)
            unpack_into = [] if owner == self._group.rank else parts
            broadcasts.append(Broadcast(work, {t for t, _ in entries}, packed, unpack_into))
        return broadcasts

    def _fill_own(self, flat: dict[int, torch.Tensor], are_new: bool) -> None:
        fetched = []
        for tensor, values in flat.items():
            for piece in self._own(tensor):
                part = piece.of(values)
                if piece.target in self._share:
                    part.copy_(self._share[piece.target])
                else:
                    fetched.append((piece.target, part))
        if not fetched:
            return
        with self._connection.drifting():
            arrays = [(target, export(part)) for target, part in fetched]
            ticket = self._connection.transfers.start_fetch(arrays, is_share=True)
            return self._connection.trainer.await_fetch(ticket)
        for _, part in fetched if are_new else ():
            part.zero_()

    def _own(self, tensor: int) -> list[Piece]:
        return [piece for piece in self._pieces[tensor] if piece.owner == self._group.rank]
