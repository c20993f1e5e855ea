"""The short messages with which a team's ranks agree on their next collectives."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

from zerod._parallel.team.collectives import Collectives


class SyncPoint(IntEnum):
    first_gradient = 0  # A backward pass's first gradient opens the order of the buckets.
    at_work = 1
    end_of_pass = 2
    # The calls that all make together.
    step = 3
    load_checkpoint = 4
    load_state_dict = 5
    GatheredParameters = 6
    change_of_parameters = 7


@dataclass(frozen=True)
class Round:
    """What the ranks have said. A list of tensors has those that any rank named, ascending."""

    points: list[SyncPoint]  # By rank.
    has_deviated: bool  # Some rank's backward pass did not keep to the order of the buckets.
    wanted: list[int]  # Weights to gather.
    ready: list[int]  # Gradients to reduce.
    sent: list[int]  # Gradients that were in the buckets since the last round.

    @classmethod
    def exchange(
        cls,
        group: Collectives,
        tensors: int,
        point: SyncPoint,
        has_deviated: bool,
        *named: Iterable[int],
    ) -> "Round":
        """Runs a round. `named` has this rank's three lists, and `tensors` counts the job's."""
        messages = group.exchange(bytes([point, has_deviated]) + _encode(named, tensors))
        return cls(
            [SyncPoint(message[0]) for message in messages],
            any(message[1] for message in messages),
            *_unite([message[2:] for message in messages], tensors),
        )


def named_by_any(group: Collectives, tensors: int, own: Iterable[int]) -> list[int]:
    """Returns the tensors that any rank names. All ranks call it, outside any pass."""
    return _unite(group.exchange(_encode([own], tensors)), tensors)[0]


def _encode(lists: Iterable[Iterable[int]], tensors: int) -> bytes:
    bitmaps = (sum(1 << tensor for tensor in named) for named in lists)
    return b"".join(bits.to_bytes(_bitmap_bytes(tensors), "little") for bits in bitmaps)


def _unite(messages: list[bytes], tensors: int) -> list[list[int]]:
    size, lists = _bitmap_bytes(tensors), []
    for start in range(0, len(messages[0]), size):
        bits = 0
        for message in messages:
            bits |= int.from_bytes(message[start : start + size], "little")
        lists.append(_set_bits(bits))
    return lists


def _bitmap_bytes(tensors: int) -> int:
    return tensors // 8 + 1


def _set_bits(bits: int) -> list[int]:
    indexes = []
    while bits:
        indexes.append((bits & -bits).bit_length() - 1)
        bits &= bits - 1
    return indexes
