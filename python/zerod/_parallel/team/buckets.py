"""The order in which a team reduces its buckets of gradients."""

from array import array
from collections import Counter, deque
from collections.abc import Container, Sequence

from zerod._base.grouping import cut

# This many buckets of gradients may wait behind one that still lacks a gradient.
_WAITING_BUCKETS = 2


class BucketOrder:
    """The buckets that a backward pass is expected to fill, which are the same on every rank.

    Once the ranks have agreed to `open` it, each owes the team these reductions in this order, so
    they need no further agreement. It starts as the reverse of the model's order. After a pass that
    differs from it, the ranks `report` how their gradients came, and all `learn` the same new one.
    """

    def __init__(self, trained: list[int], elements: Sequence[int], bucket_elements: int) -> None:
        self.is_open = False
        self._elements = elements
        self._bucket_elements = bucket_elements
        self._buckets = cut(reversed(trained), elements.__getitem__, bucket_elements)
        self._had_gradients = set(trained)  # The tensors with one in the last pass, on any rank.
        self._arrivals: Counter[int] = Counter()  # In the order of each tensor's first gradient.
        self._was_forced = False
        self._owed: deque[list[int]] = deque()
        self._missing: list[int] = []  # What the first owed bucket may lack. The last is certain.
        self._most_waiting = 0

    @property
    def is_owed(self) -> bool:
        return bool(self._owed)

    @property
    def has_deviated(self) -> bool:
        """Whether this rank's gradients came in another way than expected, if it had any."""
        return bool(self._arrivals) and (
            self._was_forced or self._arrivals != Counter(self._expected())
        )

    def open(self) -> None:
        self.is_open = True
        self._owed = deque(self._buckets)
        self._start_first()

    def note_arrival(self, tensor: int) -> None:
        self._arrivals[tensor] += 1

    def take_due(self, waiting: Container[int], waiting_elements: int) -> list[int] | None:
        """Returns the next bucket if all its gradients are `waiting`, or if too many others are."""
        if not self._owed:
            return None
        while self._missing and self._missing[-1] in waiting:
            self._missing.pop()
        if self._missing and waiting_elements <= self._most_waiting:
            return None
        self._was_forced |= bool(self._missing)
        return self.take()

    def take(self) -> list[int]:
        bucket = self._owed.popleft()
        self._start_first()
        return bucket

    def report(self) -> bytes:
        """For each tensor, how far into the pass its gradient came: 0 if none did, and negated if
        several did."""
        positions = array("f", [0]) * len(self._elements)
        for number, (tensor, count) in enumerate(self._arrivals.items(), start=1):
            positions[tensor] = number / len(self._arrivals) * (1 if count == 1 else -1)
        return positions.tobytes()

    def learn(self, reports: list[bytes]) -> None:
        """Ends the pass, with every rank's report, or with none if no rank has departed."""
        if reports:
            self._reorder(list(zip(*(array("f", report) for report in reports), strict=True)))
        else:
            self._had_gradients = set(self._expected())
        self.is_open = self._was_forced = False
        self._arrivals.clear()

    def _reorder(self, positions: list[tuple[float, ...]]) -> None:
        """Expects the tensors that had a gradient in this pass and in the one before.

        Other gradients, and a tensor's later ones, have to wait for the end of the order. So it
        ends where a bucket of those has come, or they would force the rest to be sent as zeros.
        """
        latest = {t: max(map(abs, by_rank)) for t, by_rank in enumerate(positions) if any(by_rank)}
        expected, unexpected_elements = [], 0
        for tensor in sorted(latest, key=latest.__getitem__):
            if tensor in self._had_gradients:
                expected.append(tensor)
            if tensor not in self._had_gradients or min(positions[tensor]) < 0:
                unexpected_elements += self._elements[tensor]
            if unexpected_elements > self._bucket_elements:
                break
        self._buckets = cut(expected, self._elements.__getitem__, self._bucket_elements)
        self._had_gradients = set(latest)

    def _expected(self) -> list[int]:
        return [tensor for bucket in self._buckets for tensor in bucket]

    def _start_first(self) -> None:
        self._missing = list(self._owed[0]) if self._owed else []
        own_elements = sum(self._elements[tensor] for tensor in self._missing)
        self._most_waiting = own_elements + _WAITING_BUCKETS * self._bucket_elements
