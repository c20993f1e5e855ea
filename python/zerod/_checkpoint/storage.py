"""The use of checkpoint storage, which may hang. It is the twin of the client's `Storage`."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import ParamSpec, TypeVar

from zerod import _native

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Storage:
    """The calls of one load, or the like, in one directory."""

    def __init__(self, directory: str | os.PathLike[str], step_timeout_s: float) -> None:
        self._directory = os.fsencode(directory).decode(errors="replace")
        self._step_timeout_s = step_timeout_s
        self._is_admitted = False

    def call(self, work: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Runs `work` on another thread, and raises StorageTimeout if that gets no further.

        The thread is then left behind, as it is after Ctrl-C, and may yet go on with `work`.
        """
        if not self._is_admitted:
            _native.admit_to_storage(self._directory)
        call = _native.StorageCall(self._directory, self._step_timeout_s)
        outcome: Future[_T] = Future()

        def run() -> None:
            call.begin()
            try:
                outcome.set_result(work(*args, **kwargs))
            except BaseException as error:
                outcome.set_exception(error)
            call.end()

        Thread(target=run, name="zerod-storage", daemon=True).start()
        self._is_admitted = False  # Until this thread is known not to hang.
        call.wait()
        self._is_admitted = True
        return outcome.result()
