"""Pushes and fetches tensors, and decides when that runs beside the trainer's other work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from zerod import _native
from zerod._base.device import Accelerator, Adopt
from zerod._base.locking import exclusive
from zerod._base.logs import log
from zerod._client.membership import Membership
from zerod._model.tensors import Target, export

Arrays = Sequence[tuple[Target, object]]
Slots = Sequence[tuple[str, object]]  # Arrays of one tensor, each with the name of its slot.
# For calls that may have to be repeated, since what `export` returns serves only one.
Tensors = Sequence[tuple[Target, torch.Tensor]]


@dataclass(eq=False)
class Fetch:
    """A fetch that has been started. It is started again after a resume, but a rejoin ends it."""

    tensors: Tensors | None  # None once it has been awaited or dropped.
    is_partition: bool
    remember: bool
    rejoins: int
    # The client's ticket, which lasts as long as the session that `resumes` names.
    ticket: int = 0
    resumes: int = -1


class Transfers:
    """On the CPU a push is copied at once, unless it `overlaps`. From a GPU it always overlaps.

    But NCCL work of ours must never race PyTorch's on the same GPU. So where there may be both, a
    transfer begins after the earlier collectives, and its caller waits for it.

    Pushes and started fetches defer the session's failure. The other calls raise it.
    """

    def __init__(
        self, membership: Membership, overlaps: bool, accelerator: Accelerator | None
    ) -> None:
        self.accelerator = accelerator
        self.adopt: Adopt = accelerator.adopt if accelerator else lambda _: None
        # A team sets it. It makes the current stream wait for the collectives that are under way.
        self.follow_collectives: Callable[[], None] | None = None
        self.lock = membership.lock
        self._membership = membership
        self._overlaps = overlaps or accelerator is not None
        self.follow_placement()

    @property
    def _trainer(self) -> _native.Trainer:
        return self._membership.trainer

    def follow_placement(self) -> None:
        shards = self._membership.admission.shards
        self._over_nccl = {i for i, s in enumerate(shards) if s.transport is _native.Transport.nccl}
        self._partition_is_over_nccl = bool(self._over_nccl)  # Until `note_partition` knows better.
        self.report_fallbacks()

    def is_all_over_shm(self) -> bool:
        shards = self._membership.admission.shards
        return all(shard.transport is _native.Transport.shm for shard in shards)

    def note_partition(self, shards: set[int]) -> None:
        """Notes which shards hold this rank's partition. Its transfers pass `is_partition`."""
        self._partition_is_over_nccl = bool(shards & self._over_nccl)

    @exclusive
    def push(
        self,
        arrays: Arrays,
        micro_batches: range = range(1),
        weight: float = 1,
        scale: float = 1,
        in_order: bool = False,
        is_partition: bool = False,
        replaces: bool = False,
    ) -> None:
        """The values must stay as they are until the step. A lost step pushes nothing."""

        def push() -> None:
            is_serial = self._overlaps and self._serialize(is_partition)
            contribution = micro_batches.start, len(micro_batches), weight, scale, in_order
            waits = is_serial or not self._overlaps
            self._trainer.push(arrays, *contribution, waits=waits, replaces=replaces)
            if is_serial:
                self._trainer.flush()

        self._membership.hold()
        self._membership.unless_lost(push)

    @exclusive
    def flush(self, ending: int | None = None) -> None:
        """`ending` is a micro-batch whose pushes were `in_order`, and that has no more."""

        def flush() -> None:
            self._trainer.flush() if ending is None else self._trainer.end_micro_batch(ending)
            if self._overlaps and self.accelerator is None:
                self._trainer.await_pushes()  # The script may have kept a gradient, and change it.

        self._membership.unless_lost(flush)

    def abandon(self, reason: str) -> None:
        self._trainer.abandon(reason)

    @exclusive
    def fetch(self, tensors: Tensors, is_partition: bool = False) -> None:
        def fetch() -> None:
            self._serialize(is_partition)
            self._trainer.fetch(_arrays(tensors))

        self._membership.resuming(fetch)

    @exclusive
    def read(self, arrays: Arrays, slot: str) -> None:
        """Fetches masters, sums of gradients, or one of the rule's slots. It does not resume."""
        self._serialize(is_partition=False)
        self._trainer.fetch(arrays, slot)

    def begin_write(self) -> None:
        """Makes the next `write` a new one. Otherwise it repeats the last, or goes on with it."""
        self._trainer.forget_written()

    def write(
        self,
        ids: Sequence[int],
        produce: Callable[[int], tuple[str, object]],
        is_negligible: bool = False,
        proposal: int = 0,
    ) -> list[int]:
        """Offers these tensors in a write round. Returns those that any trainer wrote."""
        return self._trainer.write(ids, lambda index: [produce(index)], {}, is_negligible, proposal)

    def is_proposal_shared(self) -> bool:
        """Whether all trainers took part in the last `write`, and with the same `proposal`."""
        return self._trainer.is_proposal_shared()

    def write_state(
        self, ids: Sequence[int], produce: Callable[[int], Slots], update_counts: dict[int, int]
    ) -> list[int]:
        """Like `write`, with any number of arrays for each tensor."""
        return self._trainer.write(ids, produce, update_counts)

    @exclusive
    def start_fetch(
        self, tensors: Tensors, is_partition: bool = False, remember: bool = False
    ) -> Fetch:
        membership = self._membership
        detached = [(target, values.detach()) for target, values in tensors]
        fetch = Fetch(detached, is_partition, remember, membership.rejoins)
        membership.defer_failure(lambda: membership.resuming(lambda: self._start(fetch)))
        return fetch

    @exclusive
    def await_fetch(self, fetch: Fetch) -> bool:
        """Returns False if a failure or a rejoin has ended the fetch. It may be repeated."""
        membership = self._membership

        def wait() -> None:
            if fetch.resumes != membership.resumes:
                self._start(fetch)
            self._trainer.await_fetch(fetch.ticket)
            fetch.tensors = None

        if fetch.rejoins != membership.rejoins:
            return False
        if fetch.tensors is not None:
            membership.defer_failure(lambda: membership.resuming(wait))
        return fetch.tensors is None

    @exclusive
    def drop_fetch(self, fetch: Fetch) -> None:
        if fetch.tensors is not None and self._membership.usable:
            fetch.tensors = None
            self._trainer.drop_fetch(fetch.ticket)

    @exclusive
    def remember(self, tensors: Tensors) -> None:
        self._membership.resuming(lambda: self._trainer.remember(_arrays(tensors)))

    @exclusive
    def edited(self, tensors: Tensors) -> list[int]:
        return self._membership.resuming(lambda: self._trainer.edited(_arrays(tensors)))

    @exclusive
    def report_fallbacks(self) -> None:
        """Call it only while no transfer is under way."""
        for reason in self._trainer.take_fallbacks():
            log.warning("transfers take a slower way, since there is %s", reason)

    def _start(self, fetch: Fetch) -> None:
        is_serial = self._serialize(fetch.is_partition)
        fetch.ticket = self._trainer.start_fetch(_arrays(fetch.tensors or ()), fetch.remember)
        fetch.resumes = self._membership.resumes
        if is_serial:
            self._trainer.await_fetch(fetch.ticket)

    def _serialize(self, is_partition: bool) -> bool:
        """Returns whether the transfer must run alone, having put it behind the collectives."""
        if not (self._partition_is_over_nccl if is_partition else self._over_nccl):
            return False
        if self.follow_collectives is None:
            return dist.is_initialized()
        self.follow_collectives()
        return True


def _arrays(tensors: Tensors) -> Arrays:
    return [(target, export(values)) for target, values in tensors]
