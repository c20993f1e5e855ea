"""All-gathers weights, a bucket at a time. Each piece is fetched by its owner alone."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from zerod._base.allocation import allocate
from zerod._base.device import Adopt
from zerod._client.connection import Connection
from zerod._model.tensors import JobTensor
from zerod._parallel.team.collectives import Group, Work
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
    shares: list[torch.Tensor]  # By owner. Empty once it is finished.
    copies: _Copies
    is_complete: bool  # Otherwise this rank was cut off, and has sent zeros.

    def finish(self, group: Group, adopt: Adopt | None = None, on_host: bool = False) -> None:
        """Without `adopt`, the current stream must be the one that started it."""
        if not self.shares:
            return
        copies = [pair for pairs in self.copies.values() for pair in pairs]
        if adopt is not None:
            adopt([*self.shares, *(target for target, _ in copies)])
        group.wait(self.work, on_host)
        for target, source in copies:
            target.copy_(source)
        self.work, self.shares, self.copies = [], [], {}


class Gather:
    def __init__(
        self,
        group: Group,
        tensors: list[JobTensor],
        pieces: list[list[Piece]],
        connection: Connection,
        device: torch.device,
    ) -> None:
        self._group = group
        self._tensors = tensors
        self._pieces = pieces
        self._connection = connection
        self._device = device
        self._share: dict[tuple[int, int, int], torch.Tensor] = {}

    def renew_partition(self, tensors: list[JobTensor]) -> None:
        """From now on this rank keeps its pieces of these."""
        arrays = {}
        for tensor in tensors:
            for piece in self._own(tensor.id):
                if (values := self._share.pop(piece.target, None)) is None:
                    values = torch.empty(piece.elements, dtype=tensor.dtype, device=self._device)
                arrays[piece.target] = values
        with self._connection.drifting():
            self._connection.transfers.fetch(list(arrays.items()), is_share=True)
        self._share |= arrays

    def start_fetch(self, targets: Values) -> int | None:
        """Of this rank's pieces, into their places. Returns the ticket, if it owns any."""
        own = [
            (p, _part(p, values)) for tensor, values in targets.items() for p in self._own(tensor)
        ]
        return self._start_fetch(own) if own else None

    def start(self, tensors: list[int], targets: Values, are_fetched: bool = False) -> Gathered:
        """All ranks name the same `tensors`. This one wants those that are among the `targets`.

        If its own pieces `are_fetched`, the targets have them already. A rank that is cut off sends
        zeros for those that it cannot fetch. Its team can then seal no step, and catches up.
        """
        shares, lacking = [], []
        copies: _Copies = {tensor: [] for tensor in tensors if tensor in targets}
        for pieces in by_owner(self._pieces, tensors, self._group.size):
            share, packed = self._lay_out(pieces)
            shares.append(share)
            for piece, part in packed:
                is_own = piece.owner == self._group.rank
                if is_own and are_fetched:
                    part.copy_(_part(piece, targets[piece.tensor]))
                    continue
                if is_own and piece.target in self._share:
                    part.copy_(self._share[piece.target])
                elif is_own:
                    lacking.append((piece, part))
                if piece.tensor in targets:
                    copies[piece.tensor].append((_part(piece, targets[piece.tensor]), part))
        is_complete = not lacking or self._fetch_or_zero(lacking)
        return Gathered(self._group.all_gather(shares), shares, copies, is_complete)

    def _lay_out(self, pieces: list[Piece]) -> tuple[torch.Tensor, _Packed]:
        """Returns new memory for one owner's pieces, and each one's part of it."""
        spans, end = [], 0
        for piece in pieces:
            start = end + -end % _ALIGNMENT_BYTES
            end = start + piece.elements * self._tensors[piece.tensor].dtype.itemsize
            spans.append(slice(start, end))
        share = allocate([end], torch.uint8, self._device)
        return share, [
            (piece, share[span].view(self._tensors[piece.tensor].dtype))
            for piece, span in zip(pieces, spans, strict=True)
        ]

    def _start_fetch(self, parts: _Packed) -> int:
        tensors = [(piece.target, part) for piece, part in parts]
        return self._connection.transfers.start_fetch(tensors, is_share=True)

    def _fetch_or_zero(self, parts: _Packed) -> bool:
        with self._connection.drifting():
            self._connection.transfers.await_fetch(self._start_fetch(parts))
            return True
        for _, part in parts:
            part.zero_()
        return False

    def _own(self, tensor: int) -> list[Piece]:
        return [piece for piece in self._pieces[tensor] if piece.owner == self._group.rank]


def _part(piece: Piece, values: torch.Tensor) -> torch.Tensor:
    return piece.of(values.detach().view(-1))
