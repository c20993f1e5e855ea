"""A team's own process groups, with waits that have a deadline and heed Ctrl-C."""

import ctypes
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from zerod._base.device import Accelerator
from zerod._base.logs import first_line, log
from zerod._launch.ranks import MAX_TIMEOUT_S, TeamInfo
from zerod._launch.torch_nccl import make_backend
from zerod._native import Trainer
from zerod._parallel.team.nccl import Nccl
from zerod.errors import StepTimeout, Unavailable, ZerodError

_SLICE = timedelta(milliseconds=100)
_LOOK_AROUND_S = 0.5
_REMINDER_S = 30
# The backends' own deadline comes after ours, which names who is missing.
_GRACE_S = 5

# The backend's handles: one for a collective on NCCL, and one for each owner on Gloo.
Work = list[Any]


class Collectives:
    """Tensors travel on their device's backend. Messages go by Gloo, so that no device waits."""

    def __init__(
        self,
        team_info: TeamInfo,
        trainer: Trainer,
        device: torch.device,
        accelerator: Accelerator | None,
        timeout_s: float,
    ) -> None:
        self.rank = team_info.rank
        self.size = len(team_info.launch_ranks)
        self._team_info = team_info
        self._timeout_s = timeout_s
        self._trainer = trainer
        self._under_way: dict[int, Any] = {}  # The unfinished work on Gloo.
        self._is_starting = False
        self._nccl: Nccl | None = None
        self._asker: threading.Thread | None = None
        self._ended: str | None = None
        self._messages: Any = None
        self._tensors: Any = None
        try:
            self._messages = self._connect("messages", dist.ProcessGroupGloo)
            if accelerator is None or device.type == "cpu":
                self._tensors = self._connect("tensors", dist.ProcessGroupGloo)
            else:
                self._tensors = self._connect("tensors", partial(make_backend, device))
                self._nccl = Nccl(self._tensors, accelerator, self._verdict)
        except BaseException as error:
            self._leak()
            if isinstance(error, RuntimeError) and not isinstance(error, ZerodError):
                raise Unavailable(f"cannot connect the team: {first_line(error)}") from error
            raise

    def exchange(self, message: bytes) -> list[bytes]:
        """Returns every rank's message. All must be of one length."""
        own, size = torch.frombuffer(bytearray(message), dtype=torch.uint8), len(message)
        received = torch.empty(self.size, size, dtype=torch.uint8, device="cpu")
        self._poll(self._start(self._messages.allgather, [list(received)], [own]))
        joined = received.numpy().tobytes()
        return [joined[start : start + size] for start in range(0, len(joined), size)]

    def any(self, is_true: bool) -> bool:
        return b"1" in self.exchange(b"1" if is_true else b"0")

    def reduce_scatter(self, partitions: list[torch.Tensor]) -> Work:
        """`partitions` has a flat tensor for each owner, whose length is the same on all ranks.

        Afterwards this rank's own tensor has the sum, and the others mean nothing.
        """
        if self._nccl is not None:
            return [self._nccl.reduce_scatter(partitions, self.rank)]
        return self._for_each_owner(self._tensors.reduce, partitions)

    def all_gather(self, partitions: list[torch.Tensor]) -> Work:
        """Afterwards each of the `partitions` has its owner's values."""
        if self._nccl is not None:
            return [self._nccl.all_gather(partitions, self.rank)]
        return self._for_each_owner(self._tensors.broadcast, partitions)

    def wait(self, work: Work, on_host: bool = False) -> None:
        """Waits for a collective. On a GPU the stream waits, and the caller only if `on_host`."""
        for each in work:
            self._poll(each) if self._nccl is None else self._nccl.wait(each, on_host)

    def lead_side_stream(self) -> None:
        if self._nccl is not None:
            self._nccl.lead_side_stream()

    def side_stream(self) -> AbstractContextManager[None]:
        """On a GPU, collectives in the block run beside what the current stream computes."""
        return nullcontext() if self._nccl is None else self._nccl.side_stream()

    def follow_all(self) -> None:
        """Makes a GPU's current stream wait for every collective so far."""
        if self._nccl is not None:
            self._nccl.follow_all()

    def confirm(self) -> None:
        """Returns once the collectives that a GPU has queued have succeeded.

        A rank that aborts one may leave its peers with wrong values and no error. That only shows
        in that it takes no further part, and never seals.
        """
        if self._nccl is not None:
            self._nccl.confirm()

    def name(self, rank: int) -> str:
        return f"rank {self._team_info.launch_ranks[rank]}"

    def close(self, why: str) -> None:
        """Ends the groups. Peers that wait for this rank get an error."""
        if self._tensors is None:
            return
        with suppress(RuntimeError):
            self._team_info.store.compare_set("ended", "", f"on {self.name(self.rank)}, {why}")
        is_stuck = not all(work.is_completed() for work in self._under_way.values())
        is_stuck |= self._is_starting
        if self._nccl is not None:
            is_stuck |= self._nccl.close()
        if is_stuck:
            self._leak()
            with suppress(RuntimeError):
                self._team_info.store.set("stuck", "")
        self._messages = self._tensors = self._nccl = None
        self._under_way = {}

    def _leak(self) -> None:
        """Keeps the backends forever, since their destructors would wait for absent ranks."""
        immortal = self._messages, self._tensors, self._under_way
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(immortal))

    def _connect(self, name: str, make: Callable[..., Any]) -> Any:
        timeout = timedelta(seconds=min(self._timeout_s, MAX_TIMEOUT_S) + _GRACE_S)
        return make(PrefixStore(name, self._team_info.store), self.rank, self.size, timeout)

    def _for_each_owner(
        self, collective: Callable[..., Any], partitions: list[torch.Tensor]
    ) -> Work:
        """Starts a collective for each owner, since Gloo has none for unequal lengths."""
        filled = [
            (partition, owner) for owner, partition in enumerate(partitions) if len(partition)
        ]
        return [self._start(collective, partition, owner) for partition, owner in filled]

    def _verdict(self, waited_s: float) -> ZerodError | None:
        """Returns why to give up on a GPU's collective, if at all. It never blocks its thread."""
        if waited_s >= self._timeout_s:
            return StepTimeout(f"waited {self._timeout_s:g}s (step_timeout_s) for the team's GPUs")
        # A rank that ends in good order may have done its part, and a whole team may rejoin.
        if waited_s < _GRACE_S:
            return None
        if loss := self._trainer.team_loss():
            return Unavailable(f"the team has ended: {loss}")
        # After an orderly stop, a teammate may be waiting for the daemon's return.
        if self._trainer.is_cut_off() and not self._trainer.was_sent_away():
            return Unavailable("the team has ended: it has lost its job")
        if self._asker is None or not self._asker.is_alive():
            self._asker = threading.Thread(target=self._ask_whether_ended, daemon=True)
            self._asker.start()
        return None if self._ended is None else Unavailable(f"the team has ended: {self._ended}")

    def _ask_whether_ended(self) -> None:
        """Runs on a thread of its own, since the store may never answer."""
        self._ended = self._read("ended")

    def _start(self, collective: Callable[..., Any], *arguments: object) -> Any:
        """Starts a collective on Gloo. Ctrl-C may come before its work is recorded."""
        self._is_starting = True
        work = collective(*arguments)
        self._under_way[id(work)] = work
        self._is_starting = False
        return work

    def _poll(self, work: Any) -> None:
        start = time.monotonic()
        look, reminder = start + _LOOK_AROUND_S, start + _REMINDER_S
        is_announced = False
        while not _ends_within_a_slice(work):
            if (now := time.monotonic()) < look:
                continue
            look, is_announced = now + _LOOK_AROUND_S, True
            with suppress(RuntimeError):
                self._team_info.store.set(f"waiting/{self.rank}", "")
            # A rank that ends in good order may have done its part. If not, its sockets tell.
            if self._read("stuck") is not None:
                raise Unavailable(f"the team has ended: {self._read('ended')}")
            if now - start >= self._timeout_s:
                raise StepTimeout(
                    f"waited {self._timeout_s:g}s (step_timeout_s) for {self._absent()} of the team"
                )
            if now >= reminder:
                reminder += _REMINDER_S
                log.warning("still waiting for %s of the team", self._absent())
        try:
            work.wait()
        except RuntimeError as error:
            why = self._read("ended") or f"one of it was lost ({first_line(error)})"
            raise Unavailable(f"the team has ended: {why}") from None
        del self._under_way[id(work)]
        self._trainer.note_wait(time.monotonic() - start)
        if is_announced:
            with suppress(RuntimeError):
                self._team_info.store.delete_key(f"waiting/{self.rank}")

    def _read(self, key: str) -> str | None:
        with suppress(RuntimeError):
            if self._team_info.store.check([key]):
                return self._team_info.store.get(key).decode()
        return None

    def _absent(self) -> str:
        with suppress(RuntimeError):
            store = self._team_info.store
            absent = [rank for rank in range(self.size) if not store.check([f"waiting/{rank}"])]
            if absent:
                return ", ".join(map(self.name, absent[:4])) + ", ..." * (len(absent) > 4)
        return "the rest"


def _ends_within_a_slice(work: Any) -> bool:
    with suppress(RuntimeError):  # Either a timeout, or the error that it ended with.
        work.wait(_SLICE)
    return bool(work.is_completed())
