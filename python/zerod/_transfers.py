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
        self._over_nccl = any(shard.transport is _native.Transport.nccl for shard in shards)
        self.report_fallbacks()

    def push(
        self, arrays: Arrays, micro_batches: range = range(1), weight: float = 1, scale: float = 1
    ) -> None:
        """The values must stay as they are until the step."""
        trainer = self._trainer()
        contribution = micro_batches.start, len(micro_batches), weight, scale
        if not self._on_gpu:
            trainer.push(arrays, *contribution)
        elif self._takes_turns():
            trainer.push(arrays, *contribution)
            trainer.flush()
        else:
            trainer.start_push(arrays, *contribution)

    def fetch(self, arrays: Arrays) -> None:
        self._takes_turns()
        self._trainer().fetch(arrays)

    def start_fetch(self, arrays: Arrays) -> int:
        takes_turns, trainer = self._takes_turns(), self._trainer()
        ticket = trainer.start_fetch(arrays)
        if takes_turns:
            trainer.await_fetch(ticket)
        return ticket

    def report_fallbacks(self) -> None:
        """Only while no transfer is under way."""
        for reason in self._trainer().take_fallbacks() if self._on_gpu else ():
            log.warning("transfers go through main memory, since there is %s", reason)

    def _takes_turns(self) -> bool:
        if self._over_nccl and self.follow_collectives is not None:
            self.follow_collectives()
            return True
        return self._over_nccl and dist.is_initialized()
