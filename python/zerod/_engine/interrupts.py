"""Remembers that an exception has cut a call short, so that the next one can finish its work."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupts:
    def __init__(self, lock: "threading.RLock") -> None:
        self.is_pending = False
        self._lock = lock

    @contextmanager
    def resumable(self) -> Iterator[None]:
        """Holds the engine's lock. After an exception, the weights may be stale."""
        try:
            with self._lock:
                yield
        except BaseException:
            self.is_pending = True
            raise
