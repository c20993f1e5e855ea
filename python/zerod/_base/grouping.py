"""Groups tensors, so that one transfer or collective serves several."""

from collections.abc import Callable, Iterable
from typing import TypeVar

_T = TypeVar("_T")


def cut(items: Iterable[_T], size_of: Callable[[_T], int], full_size: int) -> list[list[_T]]:
    """Cuts `items` into groups, in order. A group ends with the item that fills it."""
    groups: list[list[_T]] = []
    size = 0
    for item in items:
        if not groups or size >= full_size:
            groups.append([])
            size = 0
        groups[-1].append(item)
        size += size_of(item)
    return groups
