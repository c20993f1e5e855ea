"""The lock that lets one thread at a time use an engine's connection."""

import os
import threading
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, Protocol, TypeVar

_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()


def make_lock() -> "threading.RLock":
    """Returns a lock that is free in a forked child, even if another thread was holding it."""
    _locks.add(lock := threading.RLock())
    return lock


def _free_locks() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_free_locks)


class _HasLock(Protocol):
    lock: "threading.RLock"


_Self = TypeVar("_Self", bound=_HasLock)
_P = ParamSpec("_P")
_T = TypeVar("_T")


def exclusive(method: Callable[Concatenate[_Self, _P], _T]) -> Callable[Concatenate[_Self, _P], _T]:
    """Makes a method hold its object's `lock`."""

    @wraps(method)
    def locked(self: _Self, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        with self.lock:
            return method(self, *args, **kwargs)

    return locked
