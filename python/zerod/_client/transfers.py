"""When a trainer's pushes and prefetches run beside its other work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from zerod import _native
from zerod._base.locking import exclusive
from zerod._base.logs import log
from zerod._model.tensors import Target, export

if TYPE_CHECKING:
    from zerod._client.connection import Connection

Arrays = Sequence[tuple[Target, object]]
# For calls that may have to be repeated, since what `export` returns serves only one.
Tensors = Sequence[tuple[Target, torch.Tensor]]


@dataclass
class _Fetch:
    tensors: Tensors
    is_share: bool
    remember: bool
    # The client's ticket, which lasts as long as the membership that `resumes` names.
    ticket: int = -1
    resumes: int = -1


class Transfers:
    """On the CPU a push is copied at once, unless it `overlaps`. From a GPU it always does.

    But NCCL work of ours must never race PyTorch's on the same GPU. So where there may be both, a
    transfer begins after the earlier collectives, and its caller waits for it.
    """

    def __init__(self, connection: "Connection", overlaps: bool) -> None:
        # A team's: makes the current stream wait for the collectives that are under way.
        self.follow_collectives: Callable[[], None] | None = None
        self.lock = connection.lock
        self._connection = connection
        self._overlaps = overlaps or connection.accelerator is not None
        self._fetches: dict[int, _Fetch] = {}  # Those under way, by their first ticket.
        self.follow_placement()

    def follow_placement(self) -> None:
        shards = self._connection.trainer.admission.shards
        self._over_nccl = {i for i, s in enumerate(shards) if s.transport is _native.Transport.nccl}
        self._share_is_over_nccl = bool(self._over_nccl)  # Until `note_share` knows better.
        self.report_fallbacks()

    def note_share(self, shards: set[int]) -> None:
        """Where this rank's share in its team is. Arrays that are of it say so by `is_share`."""
        self._share_is_over_nccl = bool(shards & self._over_nccl)

    @exclusive
    def push(
        self,
        arrays: Arrays,
        micro_batches: range = range(1),
        weight: float = 1,
        scale: float = 1,
        in_order: bool = False,
        is_share: bool = False,
    ) -> None:
        """The values must stay as they are until the step. One that is adrift pushes nothing."""
        contribution = micro_batches.start, len(micro_batches), weight, scale, in_order
        connection = self._connection
        connection.hold()
        if connection.is_adrift:
            return
        with connection.drifting():
            trainer = connection.trainer
            if not self._overlaps:
                trainer.push(arrays, *contribution)
            elif self._takes_turns(is_share):
                trainer.push(arrays, *contribution)
                trainer.flush()
            else:
                trainer.start_push(arrays, *contribution)

    @exclusive
    def flush(self, ending: int | None = None) -> None:
        """`ending` is a micro-batch whose pushes were `in_order`, and that has no more."""
        if not self._connection.is_adrift:
            with self._connection.drifting():
                trainer = self._connection.trainer
                trainer.flush() if ending is None else trainer.end_micro_batch(ending)
                if self._overlaps and self._connection.accelerator is None:
                    trainer.await_pushes()  # The script may have kept a gradient, and change it.

    def abandon(self, reason: str) -> None:
        if not self._connection.has_rejoined:
            self._connection.trainer.abandon(reason)

    @exclusive
    def fetch(self, tensors: Tensors, is_share: bool = False) -> None:
        def fetch() -> None:
            self._takes_turns(is_share)
            self._connection.trainer.fetch(_arrays(tensors))

        self._connection.resuming(fetch)

    @exclusive
    def start_fetch(self, tensors: Tensors, is_share: bool = False, remember: bool = False) -> int:
        """The ticket outlasts a resume, but not a rejoin."""
        fetch = _Fetch(
            [(target, values.detach()) for target, values in tensors], is_share, remember
        )
        self._connection.resuming(lambda: self._start(fetch))
        self._fetches[fetch.ticket] = fetch
        return fetch.ticket

    @exclusive
    def await_fetch(self, ticket: int) -> None:
        """It may be repeated."""
        if (fetch := self._fetches.get(ticket)) is None:
            return

        def wait() -> None:
            if fetch.resumes != self._connection.resumes:
                self._start(fetch)
            self._connection.trainer.await_fetch(fetch.ticket)

        self._connection.resuming(wait)
        del self._fetches[ticket]

    @exclusive
    def drop_fetch(self, ticket: int) -> None:
        if (fetch := self._fetches.pop(ticket, None)) is not None:
            self._connection.trainer.drop_fetch(fetch.ticket)

    def forget_fetches(self) -> None:
        self._fetches.clear()

    @exclusive
    def remember(self, tensors: Tensors) -> None:
        self._connection.resuming(lambda: self._connection.trainer.remember(_arrays(tensors)))

    @exclusive
    def edited(self, tensors: Tensors) -> list[int]:
        return self._connection.resuming(lambda: self._connection.trainer.edited(_arrays(tensors)))

    def report_fallbacks(self) -> None:
        """Only while no transfer is under way."""
        for reason in self._connection.trainer.take_fallbacks():
            log.warning("transfers take a slower way, since there is %s", reason)

    def _start(self, fetch: _Fetch) -> None:
        takes_turns, trainer = self._takes_turns(fetch.is_share), self._connection.trainer
        fetch.ticket = trainer.start_fetch(_arrays(fetch.tensors), fetch.remember)
        fetch.resumes = self._connection.resumes
        if takes_turns:
            trainer.await_fetch(fetch.ticket)

    def _takes_turns(self, is_share: bool) -> bool:
        if not (self._share_is_over_nccl if is_share else self._over_nccl):
            return False
        if self.follow_collectives is None:
            return dist.is_initialized()
        self.follow_collectives()
        return True


def _arrays(tensors: Tensors) -> Arrays:
    return [(target, export(values)) for target, values in tensors]
