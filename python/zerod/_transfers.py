"""When a trainer's pushes and prefetches run beside its other work."""

from collections.abc import Callable, Sequence

import torch.distributed as dist

from zerod import _native
from zerod._accelerator import Accelerator
from zerod._logging import log

# A tensor's id, or that and some of its chunks; and the exported values.
Arrays = Sequence[tuple[int | tuple[int, int, int], object]]


class Transfers:
    """On the CPU a push is copied at once. On a GPU it goes in the background, once it is computed.

    But NCCL work of ours must never race PyTorch's on the same GPU. So where there may be both, a
    transfer begins after the earlier collectives, and its caller waits for it.
    """

    def __init__(
        self, trainer: Callable[[], _native.Trainer], accelerator: Accelerator | None
    ) -> None:
        # A team's: makes the current stream wait for the collectives that are under way.
        self.follow_collectives: Callable[[], None] | None = None
        self._trainer = trainer
        self._on_gpu = accelerator is not None
        shards = trainer().admission.shards
        self._over_nccl = {i for i, s in enumerate(shards) if s.transport is _native.Transport.nccl}
        self._share_is_over_nccl = False
        self.report_fallbacks()

    def note_share(self, shards: set[int]) -> None:
        """Where this rank's share in its team is. Arrays that are of it say so by `is_share`."""
        self._share_is_over_nccl = bool(shards & self._over_nccl)

    def push(
        self,
        arrays: Arrays,
        micro_batches: range = range(1),
        weight: float = 1,
        scale: float = 1,
        is_share: bool = False,
    ) -> None:
        """The values must stay as they are until the step."""
        trainer = self._trainer()
        contribution = micro_batches.start, len(micro_batches), weight, scale
        if not self._on_gpu:
            trainer.push(arrays, *contribution)
        elif self._takes_turns(is_share):
            trainer.push(arrays, *contribution)
            trainer.flush()
        else:
            trainer.start_push(arrays, *contribution)

    def fetch(self, arrays: Arrays, is_share: bool = False) -> None:
        self._takes_turns(is_share)
        self._trainer().fetch(arrays)

    def start_fetch(self, arrays: Arrays, is_share: bool = False) -> int:
        takes_turns, trainer = self._takes_turns(is_share), self._trainer()
        ticket = trainer.start_fetch(arrays)
        if takes_turns:
            trainer.await_fetch(ticket)
        return ticket

    def report_fallbacks(self) -> None:
        """Only while no transfer is under way."""
        for reason in self._trainer().take_fallbacks() if self._on_gpu else ():
            log.warning("transfers go through main memory, since there is %s", reason)

    def _takes_turns(self, is_share: bool) -> bool:
        if not (self._share_is_over_nccl if is_share else self._over_nccl):
            return False
        if self.follow_collectives is None:
            return dist.is_initialized()
        self.follow_collectives()
        return True
