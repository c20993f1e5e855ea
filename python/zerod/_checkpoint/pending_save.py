"""A save that runs beside training."""

import math
import time

from zerod import _native
from zerod._base.logs import Meter
from zerod.errors import CheckpointError

_SLICE_S = 0.05  # Python handles signals between slices.


class SaveWatch:
    """Follows one save to its end, and remembers whether the script has seen its error."""

    def __init__(self, save: _native.Save, directory: str) -> None:
        self._save: _native.Save | None = save
        self._directory = directory
        self._path = ""
        self._error = ""
        self._error_is_known = False

    def result(self) -> str:
        """Returns the path of a save that has ended, or raises its error."""
        if self._error:
            self._error_is_known = True
            raise CheckpointError(self._error)
        return self._path

    def await_end(self, timeout_s: float = math.inf) -> None:
        """It needs no timeout, since a save that makes no progress fails by itself."""
        deadline, meter = time.monotonic() + timeout_s, Meter()
        while not self.poll(min(_SLICE_S, max(0, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"the save to {self._directory} is still under way")
            if (save := self._save) is not None:
                meter.show("saving", *save.headway())

    @property
    def unseen_error(self) -> str:
        """The error, unless `result` has raised it."""
        return "" if self._error_is_known else self._error

    def poll(self, timeout_s: float) -> bool:
        """Returns whether the save has ended within `timeout_s`."""
        if (save := self._save) is None:
            return True
        try:
            if (path := save.wait(timeout_s)) is None:
                return False
            self._path = path
        except CheckpointError as error:
            self._error = (
                f"cannot save to {self._directory}: {error}" if self._directory else str(error)
            )
        self._save = None
        return True


class PendingSave:
    """What `save_checkpoint(wait=False)` returns. The step that it holds is fixed already."""

    def __init__(self, watch: SaveWatch) -> None:
        self._watch = watch

    def done(self) -> bool:
        """Whether the save has ended, well or not."""
        return self._watch.poll(0)

    def wait(self, timeout_s: float | None = None) -> str:
        """Returns the checkpoint's path once it is durable, or raises CheckpointError.

        Raises TimeoutError after `timeout_s`; the save then goes on.
        """
        self._watch.await_end(math.inf if timeout_s is None else timeout_s)
        return self._watch.result()
