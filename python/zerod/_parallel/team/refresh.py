"""Brings every rank of a team the job's new values of the tensors that all of them keep."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum

from zerod._client.membership import Membership
from zerod._client.transfers import Fetch, Transfers
from zerod._parallel.team.collectives import Collectives
from zerod._parallel.team.gather import Gather, Gathered, Values

# This many buckets are on their way behind the one that is waited for.
_LOOKAHEAD = 1


class _Need(Enum):
    """What a rank says before the first bucket of a late refresh."""

    BUCKETS = b"b"
    NOTHING = b"n"  # It has fetched every bucket by itself.
    REJOIN = b"r"


@dataclass(eq=False)
class RefreshBucket:
    number: int
    values: Values
    fetch: Fetch | None = None  # It brings this rank's pieces.
    gathered: Gathered | None = None
    is_fetched_alone: bool = False


class Refresh:
    """Fetches this rank's whole partition at once, and gathers each bucket as its part arrives.

    Every rank owes the team all of the collectives, in order, and must `finish` before it does
    anything else with the team. Only `fetch_alone` waits for no other rank. One that `is_late` runs
    during the next forward pass, on a stream of its own.
    """

    def __init__(
        self,
        buckets: list[Values],
        is_late: bool,
        gather: Gather,
        group: Collectives,
        membership: Membership,
        transfers: Transfers,
        guarded: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.buckets = [RefreshBucket(number, values) for number, values in enumerate(buckets)]
        self._is_late = is_late
        self._gather = gather
        self._group = group
        self._membership = membership
        self._transfers = transfers
        self._guarded = guarded
        self._is_open = not is_late
        self._is_complete = True
        self._started = self._received = 0
        with guarded():
            for bucket in self.buckets:
                bucket.fetch = gather.start_fetch(bucket.values)

    def open(self) -> bool:
        """Waits for the other ranks. Returns whether all will ask for the buckets one by one.

        If some rank will not, all must `finish` at once. Otherwise that rank could wait in a
        collective of the script's own for ranks that wait for its part of a bucket.
        """
        if self._is_open:
            return True
        self._is_open = True
        need = _Need.NOTHING if self.buckets[0].is_fetched_alone else _Need.BUCKETS
        with self._guarded():
            if self._membership.is_cut_off() and not self._membership.resume():
                need, self._is_complete = _Need.REJOIN, False
            needs = set(map(_Need, self._group.exchange(need.value)))
            self._group.lead_side_stream()
        if _Need.BUCKETS not in needs or _Need.REJOIN in needs:
            self._started = self._received = len(self.buckets)
        return needs == {_Need.BUCKETS}

    def receive(self, last: RefreshBucket) -> None:
        """Returns once the buckets up to this one are in place, and have their fingerprints.

        Their values can be relied on only when `finish` has agreed so.
        """
        with self._guarded(), self._group.side_stream() if self._is_late else nullcontext():
            while self._received <= last.number:
                for bucket in self.buckets[self._started : self._received + 1 + _LOOKAHEAD]:
                    self._start(bucket)
                    self._started += 1
                self._unpack(self.buckets[self._received])
                self._received += 1

    def finish(self) -> bool:
        """Returns whether all ranks had their pieces. If one was cut off, it sent other values."""
        self.open()
        self.receive(self.buckets[-1])
        with self._guarded():
            # A rank that aborts a collective may leave its peers with wrong values and no error.
            # It then misses this round.
            return not self._group.any(not self._is_complete)

    def fetch_alone(self, buckets: Iterable[RefreshBucket]) -> None:
        """Fetches these buckets from the daemons. No collective writes to them afterwards."""
        buckets = [bucket for bucket in buckets if not bucket.is_fetched_alone]
        if not buckets:
            return
        self._transfers.fetch([pair for each in buckets for pair in each.values.items()])
        for bucket in buckets:
            bucket.is_fetched_alone = True
        for bucket in buckets:
            if bucket.fetch is not None:
                self._transfers.drop_fetch(bucket.fetch)

    def _start(self, bucket: RefreshBucket) -> None:
        if bucket.is_fetched_alone:
            # The script may have edited the weights since, so this rank's pieces are fetched again.
            bucket.gathered = self._gather.start(list(bucket.values), {})
            self._is_complete &= bucket.gathered.is_complete
            return
        if bucket.fetch is not None and not self._transfers.await_fetch(bucket.fetch):
            self._is_complete = False
        bucket.gathered = self._gather.start(list(bucket.values), bucket.values, are_fetched=True)

    def _unpack(self, bucket: RefreshBucket) -> None:
        assert bucket.gathered is not None
        if bucket.is_fetched_alone:
            bucket.gathered.copies.clear()
        bucket.gathered.finish(self._group, on_host=True)
        if not bucket.is_fetched_alone:
            values = list(bucket.values.items())
            self._membership.defer_failure(lambda: self._transfers.remember(values))
            self._is_complete &= not self._membership.has_failed()
