"""How new values reach the weights that a rank keeps: from the daemons, or through its team."""

import threading
from collections.abc import Callable, Set
from functools import partial

import torch

from zerod._model.tensors import JobTensor, copy_into, dense_like, is_plain
from zerod._parallel.layout import Layout
from zerod._parallel.team import Refresh, RefreshBucket, Team
from zerod._weights.arrivals import Arrivals

FetchNow = Callable[[dict[int, torch.Tensor]], None]


class Delivery:
    """Delivers to a rank that fetches all its weights itself, and so owes its peers nothing."""

    def __init__(self, tensors: list[JobTensor], arrivals: Arrivals) -> None:
        self._tensors = tensors
        self._arrivals = arrivals

    def bring(
        self, values: dict[int, torch.Tensor], shared: Set[int], late: Set[int], fetch: FetchNow
    ) -> None:
        """Fills `values`, which are by tensor id, but leaves the `late` ones on their way.

        The `shared` ones are stale on every peer. `fetch` fills tensors from the daemons at once.
        """
        fetch({index: value for index, value in values.items() if index not in late})
        if late:
            self._arrivals.start([self._tensors[index] for index in sorted(late)])

    def must_retry(self, has_failed: bool) -> bool:
        """Returns whether to rejoin and fetch again, after a fetch that followed a rejoin."""
        return has_failed

    def begin_forward(self) -> bool:
        """Begins a training forward pass. Returns whether it gathers, and so must be ended."""
        return False

    def end_forward(self, failed: bool) -> None:
        """Ends a forward pass that gathers."""

    def finish(self) -> None:
        """Does this rank's part of the collectives that it still owes. It waits for its peers."""

    def drop(self) -> None:
        """Forgets what is owed. All peers call it once their memberships have ended."""


def delivery_for(
    layout: Layout, tensors: list[JobTensor], arrivals: Arrivals, overlaps: bool
) -> Delivery:
    if isinstance(layout, Team):
        return _TeamDelivery(tensors, layout, arrivals, overlaps)
    return Delivery(tensors, arrivals)


class _TeamDelivery(Delivery):
    """With `overlap_step`, the next training forward pass gathers each bucket as it gets there.

    Collectives are started only by the thread that trains, so that they keep their order among the
    script's own. Any other use of a weight fetches it from the daemons, and waits for no rank.

    A gathered value is certain only once all ranks have finished. If that fails, the weights are
    guarded again, so that their next use replaces them with the daemons' values, or raises.
    """

    def __init__(
        self, tensors: list[JobTensor], team: Team, arrivals: Arrivals, overlaps: bool
    ) -> None:
        super().__init__(tensors, arrivals)
        self._team = team
        self._overlaps = overlaps
        self._owed: Refresh | None = None
        self._guarded: set[RefreshBucket] = set()
        self._trainer_thread = 0
        self._is_in_forward = False

    def bring(
        self, values: dict[int, torch.Tensor], shared: Set[int], late: Set[int], fetch: FetchNow
    ) -> None:
        gathered = shared & values.keys() if self._team.is_whole else set()
        if gathered:
            self._gather({index: values[index] for index in sorted(gathered)}, late)
        fetch({index: value for index, value in values.items() if index not in gathered})

    def must_retry(self, has_failed: bool) -> bool:
        return self._team.any(has_failed)

    def begin_forward(self) -> bool:
        if self._owed is None or self._is_in_forward or not self._team.is_whole:
            return False
        if threading.get_ident() != self._trainer_thread:
            return False
        with self._arrivals.lock:
            self._is_in_forward = self._owed.open()
            if not self._is_in_forward:
                self.finish()
        return self._is_in_forward

    def end_forward(self, failed: bool) -> None:
        self._is_in_forward = False
        if not failed:
            self.finish()
        elif self._owed is not None:
            self._guard(self._owed)

    def finish(self) -> None:
        with self._arrivals.lock:
            refresh, self._owed = self._owed, None
            if refresh is None:
                return
            if not self._finish(refresh):
                return self._arrivals.recover()
            self._guarded.clear()
            self._arrivals.drop()

    def drop(self) -> None:
        self._owed = None
        self._guarded.clear()

    def _gather(self, values: dict[int, torch.Tensor], may_be_late: Set[int]) -> None:
        """Gathers `values`, which all ranks name alike. It leaves those that all may get late."""
        urgent = set(values)
        if self._overlaps:
            urgent = set(self._team.named_by_any(i for i in values if i not in may_be_late))
        self._gather_now({index: value for index, value in values.items() if index in urgent})
        # Unlike the weights themselves, these views are not guarded.
        if late := {i: value.detach() for i, value in values.items() if i not in urgent}:
            self._owed = self._team.start_refresh(late, is_late=True)
            self._trainer_thread = threading.get_ident()
            self._guard(self._owed)

    def _gather_now(self, values: dict[int, torch.Tensor]) -> None:
        if not values:
            return
        dense = {i: v.detach() if is_plain(v) else dense_like(v) for i, v in values.items()}
        if not self._finish(self._team.start_refresh(dense, is_late=False)):
            self._arrivals.wait()
        for index, value in values.items():
            if not is_plain(value):
                copy_into(value, dense[index])

    def _finish(self, refresh: Refresh) -> bool:
        is_certain = False
        try:
            is_certain = refresh.finish()
        finally:
            if not is_certain:
                self._guard(refresh)
        return is_certain

    def _guard(self, refresh: Refresh) -> None:
        with self._arrivals.lock:
            buckets = [b for b in refresh.buckets if not (b in self._guarded or b.is_fetched_alone)]
            self._guarded.update(buckets)
            self._arrivals.expect(
                (
                    [self._tensors[index] for index in bucket.values],
                    partial(self._get, refresh, bucket),
                )
                for bucket in buckets
            )

    def _get(self, refresh: Refresh, bucket: RefreshBucket) -> bool:
        if self._is_in_forward and threading.get_ident() == self._trainer_thread:
            refresh.receive(bucket)
        else:
            refresh.fetch_alone(b for b in refresh.buckets if b in self._guarded or b is bucket)
        self._guarded.discard(bucket)
        return True
