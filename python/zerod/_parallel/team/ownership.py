"""Which rank of a team pushes and fetches each chunk."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

# Each rank gets this many ranges of a place's chunks. More would spread the work more evenly
# over a pass, in more and smaller collectives.
_RANGES_PER_RANK = 16


@dataclass
class Piece:
    """Consecutive chunks of a tensor that have one owner."""

    tensor: int
    owner: int
    first_chunk: int
    start: int  # In the flattened tensor.
    chunks: int = 0
    elements: int = 0

    @property
    def target(self) -> tuple[int, int, int]:
        return self.tensor, self.first_chunk, self.chunks

    def of(self, flat: torch.Tensor) -> torch.Tensor:
        return flat[self.start : self.start + self.elements]


def by_owner(pieces: list[list[Piece]], tensors: Iterable[int], ranks: int) -> list[list[Piece]]:
    """Sorts the pieces of these tensors, which `assign_owners` has listed by tensor."""
    owned: list[list[Piece]] = [[] for _ in range(ranks)]
    for tensor in tensors:
        for piece in pieces[tensor]:
            owned[piece.owner].append(piece)
    return owned


def assign_owners(
    chunks: Sequence[Sequence[tuple[int, int]]], nearness: Sequence[Sequence[int]]
) -> list[list[Piece]]:
    """Returns each tensor's pieces. A place's chunks go to the ranks that are nearest to it.

    `chunks` has each chunk's elements and place, by tensor. `nearness` is by rank, then by place.
    """
    totals: Counter[int] = Counter()
    for of_tensor in chunks:
        for elements, place in of_tensor:
            totals[place] += elements
    nearest = {}
    for place in totals:
        best = max(row[place] for row in nearness)
        nearest[place] = [rank for rank, row in enumerate(nearness) if row[place] == best]

    assigned: Counter[int] = Counter()
    load: Counter[int] = Counter()
    ranges: dict[int, tuple[int, int]] = {}  # By place: the present range's owner and end.
    pieces: list[list[Piece]] = []
    for tensor, of_tensor in enumerate(chunks):
        own: list[Piece] = []
        start = 0
        for chunk, (elements, place) in enumerate(of_tensor):
            owner, until = ranges.get(place, (0, 0))
            if assigned[place] >= until:
                owner = min(nearest[place], key=lambda rank: load[rank])
                length = totals[place] // (_RANGES_PER_RANK * len(nearest[place]))
                ranges[place] = owner, assigned[place] + length
            if not own or own[-1].owner != owner:
                own.append(Piece(tensor, owner, chunk, start))
            own[-1].chunks += 1
            own[-1].elements += elements
            start += elements
            assigned[place] += elements
            load[owner] += elements
        pieces.append(own)
    return pieces
