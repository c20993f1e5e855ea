"""All-gathers weights, a bucket at a time. Each piece is fetched by its owner alone."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from zerod._base.allocation import Allocator
from zerod._base.device import Adopt
from zerod._client.membership import Membership
from zerod._client.transfers import Fetch, Transfers
from zerod._model.tensors import JobTensor
from zerod._parallel.team.collectives import Collectives, Work
from zerod._parallel.team.ownership import Piece, by_owner

# A bucket travels as bytes, and its tensors may have any dtypes.
_ALIGNMENT_BYTES = 16

Values = Mapping[int, torch.Tensor]  # By tensor id. Their memory is contiguous.
_Packed = list[tuple[Piece, torch.Tensor]]
_Copies = dict[int, list[tuple[torch.Tensor, torch.Tensor]]]  # By tensor: targets and sources.


@dataclass(eq=False)
class Gathered:
    """One bucket on its way. Only `finish` writes to the tensors that it is for."""

    work: Work
    partitions: list[torch.Tensor]  # By owner. Empty once it is finished.
    copies: _Copies
    is_complete: bool  # Otherwise this rank was cut off, and has sent zeros.

    def finish(self, group: Collectives, adopt: Adopt | None = None, on_host: bool = False) -> None:
        """Waits and unpacks. Without `adopt`, call it on the stream that started it."""
        if not self.partitions:
            return
        copies = [pair for pairs in self.copies.values() for pair in pairs]
        if adopt is not None:
            adopt([*self.partitions, *(target for target, _ in copies)])
        group.wait(self.work, on_host)
        for target, source in copies:
            target.copy_(source)
        self.work, self.partitions, self.copies = [], [], {}


class Gather:
    def __init__(
        self,
        group: Collectives,
        tensors: list[JobTensor],
        pieces: list[list[Piece]],
        membership: Membership,
        transfers: Transfers,
        allocator: Allocator,
        device: torch.device,
    ) -> None:
        self._group = group
        self._tensors = tensors
        self._pieces = pieces
        self._membership = membership
        self._transfers = transfers
        self._allocator = allocator
        self._device = device
        self._partition: dict[tuple[int, int, int], torch.Tensor] = {}

    def renew_partition(self, tensors: list[JobTensor]) -> None:
        """Fetches this rank's pieces of these tensors, and keeps them from now on."""
        arrays = {}
        for tensor in tensors:
            for piece in self._own(tensor.id):
                if (values := self._partition.pop(piece.target, None)) is None:
                    values = torch.empty(piece.elements, dtype=tensor.dtype, device=self._device)
                arrays[piece.target] = values
        self._membership.defer_failure(
            lambda: self._transfers.fetch(list(arrays.items()), is_partition=True)
        )
        self._partition |= arrays

    def start_fetch(self, targets: Values) -> Fetch | None:
        """Starts to fetch this rank's pieces into place. Returns None if it owns none."""
        own = [
            (p, _part(p, values)) for tensor, values in targets.items() for p in self._own(tensor)
        ]
        return self._start_fetch(own) if own else None

    def start(self, tensors: list[int], targets: Values, are_fetched: bool = False) -> Gathered:
        """Starts to gather `tensors`, which all ranks name alike, into this rank's `targets`.

        If its own pieces `are_fetched`, the targets have them already. A rank that is cut off sends
        zeros for those that it cannot fetch. Its team can then seal no step, and catches up.
        """
        partitions, lacking = [], []
        copies: _Copies = {tensor: [] for tensor in tensors if tensor in targets}
        for pieces in by_owner(self._pieces, tensors, self._group.size):
            partition, packed = self._lay_out(pieces)
            partitions.append(partition)
            for piece, part in packed:
                is_own = piece.owner == self._group.rank
                if is_own and are_fetched:
                    part.copy_(_part(piece, targets[piece.tensor]))
                    continue
                if is_own and piece.target in self._partition:
                    part.copy_(self._partition[piece.target])
                elif is_own:
                    lacking.append((piece, part))
                if piece.tensor in targets:
                    copies[piece.tensor].append((_part(piece, targets[piece.tensor]), part))
        is_complete = not lacking or self._fetch_or_zero(lacking)
        return Gathered(self._group.all_gather(partitions), partitions, copies, is_complete)

    def _lay_out(self, pieces: list[Piece]) -> tuple[torch.Tensor, _Packed]:
        """Returns new memory for one owner's pieces, and each one's part of it."""
        spans, end = [], 0
        for piece in pieces:
            start = end + -end % _ALIGNMENT_BYTES
            end = start + piece.elements * self._tensors[piece.tensor].dtype.itemsize
            spans.append(slice(start, end))
        partition = self._allocator.empty([end], torch.uint8, self._device)
        return partition, [
            (piece, partition[span].view(self._tensors[piece.tensor].dtype))
            for piece, span in zip(pieces, spans, strict=True)
        ]

    def _start_fetch(self, parts: _Packed) -> Fetch:
        tensors = [(piece.target, part) for piece, part in parts]
        return self._transfers.start_fetch(tensors, is_partition=True)

    def _fetch_or_zero(self, parts: _Packed) -> bool:
        if self._transfers.await_fetch(self._start_fetch(parts)):
            return True
        for _, part in parts:
            part.zero_()
        return False

    def _own(self, tensor: int) -> list[Piece]:
        return [piece for piece in self._pieces[tensor] if piece.owner == self._group.rank]


def _part(piece: Piece, values: torch.Tensor) -> torch.Tensor:
    return piece.of(values.detach().view(-1))
