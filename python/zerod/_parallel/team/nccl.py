"""A team's collectives on GPUs.

NCCL may never notice a lost peer, and the trainer's thread may be blocked behind a collective in
code that is not ours. So a thread watches them, and aborts those that cannot end. It polls only
those that are not known to have ended, since a query from another thread spoils the capture of a
CUDA graph.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import Any

import torch

from zerod._base.device import Accelerator, Event
from zerod._base.logs import first_line
from zerod.errors import Unavailable, ZerodError

_WATCH_S = 0.25
_POLL_S = 50e-6

Work = Any
# Why to give up on a collective that has been unfinished for so many seconds, if at all.
Verdict = Callable[[float], ZerodError | None]


class _Unfinished:
    """Numbers events, and forgets each once any thread has seen it end."""

    def __init__(self) -> None:
        self._events: dict[int, Event] = {}
        self._numbers = count()
        self._lock = threading.RLock()

    def add(self, event: Event) -> int:
        with self._lock:
            self._events[number := next(self._numbers)] = event
            return number

    def discard(self, number: int) -> None:
        with self._lock:
            self._events.pop(number, None)

    def has_ended(self, number: int) -> bool:
        with self._lock:
            if number in self._events and self._events[number]():
                del self._events[number]
            return number not in self._events

    def oldest(self) -> int | None:
        with self._lock:
            return next((each for each in list(self._events) if not self.has_ended(each)), None)


class Nccl:
    """Runs collectives. An aborted one leaves garbage, so `confirm` before relying on a result."""

    def __init__(self, backend: Any, accelerator: Accelerator, verdict: Verdict) -> None:
        self.backend = backend
        self._accelerator = accelerator
        self._verdict = verdict
        self._failure: ZerodError | None = None
        self._unawaited: dict[int, tuple[Work, int]] = {}  # Each with its event's number.
        self._unfinished = _Unfinished()
        self._awaited: torch.Event | None = None  # It follows all awaited work.
        self._side_stream: torch.Stream | None = None
        self._padding: dict[torch.dtype, list[torch.Tensor]] = {}
        self._closing = threading.Event()
        self._aborting = threading.Lock()  # The backend's abort is for one thread at a time.
        self._connect()
        self._watcher = threading.Thread(target=self._watch, name="zerod-team", daemon=True)
        self._watcher.start()

    def reduce_scatter(self, partitions: list[torch.Tensor], rank: int) -> Work:
        """PyTorch runs it as one group, with a reduce to each owner."""
        partitions = self._padded(partitions)
        return self.start(partial(self.backend.reduce_scatter, [partitions[rank]], [partitions]))

    def all_gather(self, partitions: list[torch.Tensor], rank: int) -> Work:
        """PyTorch runs it as one group, with a broadcast from each owner."""
        partitions = self._padded(partitions)
        return self.start(partial(self.backend.allgather, [partitions], [partitions[rank]]))

    def start(self, collective: Callable[[], Work]) -> Work:
        self.check()
        try:
            work = collective()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # Not every backend's is a DistError.
            raise self._give_up(_ended_by(error)) from None
        self._unawaited[id(work)] = work, self._unfinished.add(work.is_completed)
        return work

    def wait(self, work: Work, on_host: bool = False) -> None:
        """Makes the current stream wait for `work`, and for all that was awaited before.

        If the wait is `on_host` too, it returns once the collective has succeeded.
        """
        self.check()
        try:
            work.wait()
        except RuntimeError as error:
            raise self._give_up(_ended_by(error)) from None
        self._awaited = self._follow_awaited().record_event()
        number = self._unfinished.add(self._awaited.query)
        if id(work) in self._unawaited:
            self._unfinished.discard(self._unawaited.pop(id(work))[1])
        if on_host:
            self._block(lambda: self._unfinished.has_ended(number))

    def follow_all(self) -> None:
        """Makes the current stream wait for every collective so far."""
        for work, _ in list(self._unawaited.values()):
            self.wait(work)
        self._follow_awaited()

    def lead_side_stream(self) -> None:
        """Makes the side stream wait for what the current stream has been given so far."""
        self._side().wait_stream(self._accelerator.current_stream())

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        """Work in the block does not wait for the current stream, which then waits for that."""
        current = self._accelerator.current_stream()
        try:
            self._accelerator.set_stream(self._side())
            yield
        finally:
            self._accelerator.set_stream(current)
            current.wait_stream(self._side())

    def confirm(self) -> None:
        """Returns once every collective so far has succeeded."""
        self._block(lambda: self._unfinished.oldest() is None)

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def close(self) -> bool:
        """Aborts the backend, and returns whether that cut any collective short."""
        self._closing.set()
        self._watcher.join()
        if self._failure is not None:
            return True
        self._failure = Unavailable("the team has ended")
        try:
            return self._unfinished.oldest() is not None
        finally:
            self.backend.abort()  # A shutdown would wait for ranks that may be gone.

    def _connect(self) -> None:
        """Connects on another thread, since the first collective blocks until all ranks come."""
        connected: Future[None] = Future()

        def run() -> None:
            try:
                self._accelerator.make_current()
                self.backend.broadcast(torch.zeros(1, device=self._accelerator.device), 0).wait()
                self._awaited = self._accelerator.current_stream().record_event()
                self._unfinished.add(self._awaited.query)
                connected.set_result(None)
            except Exception as error:
                connected.set_exception(error)

        threading.Thread(target=run, name="zerod-connect", daemon=True).start()
        began = time.monotonic()
        while (error := self._verdict(time.monotonic() - began)) is None:
            with suppress(TimeoutError):
                return connected.result(_WATCH_S)
        raise error

    def _padded(self, partitions: list[torch.Tensor]) -> list[torch.Tensor]:
        """Gives each empty partition one element, in memory that is never freed under a collective.

        Empty tensors all have the same address. If the first two have, ProcessGroupNCCL2 takes them
        for one tensor, and gathers as if all the partitions were of one size.
        """
        if (dtype := partitions[0].dtype) not in self._padding:
            self._padding[dtype] = [partitions[0].new_zeros(1) for _ in partitions]
        pairs = zip(partitions, self._padding[dtype], strict=True)
        return [partition if len(partition) else padding for partition, padding in pairs]

    def _side(self) -> torch.Stream:
        if self._side_stream is None:
            self._side_stream = torch.Stream(self._accelerator.device, priority=-1)
        return self._side_stream

    def _follow_awaited(self) -> torch.Stream:
        stream = self._accelerator.current_stream()
        if self._awaited is not None:
            stream.wait_event(self._awaited)
        return stream

    def _block(self, has_ended: Event) -> None:
        """Waits for an event. The watcher thread gives this wait its deadline."""
        while self._failure is None and not has_ended():
            time.sleep(_POLL_S)
        self.check()

    def _watch(self) -> None:
        self._accelerator.make_current()
        watched: int | None = None
        since = 0.0
        while not self._closing.wait(_WATCH_S):
            try:
                if (oldest := self._unfinished.oldest()) is None or oldest != watched:
                    watched, since = oldest, time.monotonic()
                    continue
                failure = self._verdict(time.monotonic() - since)
                if failure is None and _has_lost_a_connection(self.backend):
                    failure = Unavailable("the team has ended: NCCL lost a connection")
            except RuntimeError as error:
                failure = _ended_by(error)
            if failure is not None:
                self._give_up(failure)
                return

    def _give_up(self, failure: ZerodError) -> ZerodError:
        """Aborts the backend, and returns the first failure."""
        self._failure = self._failure or failure
        with self._aborting, suppress(RuntimeError):
            self.backend.abort()
        return self._failure


def _ended_by(error: RuntimeError) -> ZerodError:
    return Unavailable(f"the team has ended: {first_line(error)}")


def _has_lost_a_connection(backend: Any) -> bool:
    """It is always false before PyTorch 2.7, which does not tell."""
    return hasattr(backend, "get_error") and backend.get_error().name == "COMM_ERROR"
