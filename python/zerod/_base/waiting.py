"""Waits by polling, so that Ctrl-C is heeded, with a deadline and with reminders in the log."""

import time
from collections.abc import Callable

from zerod._base.logs import log

_POLL_S = 0.02
_REMINDER_S = 30


def poll(ready: Callable[[], bool], deadline: float, what: str) -> bool:
    """Returns whether it was `ready` by the `deadline`, which is on the monotonic clock."""
    reminder = time.monotonic() + _REMINDER_S
    while not ready():
        if time.monotonic() >= deadline:
            return False
        if time.monotonic() >= reminder:
            reminder += _REMINDER_S
            log.warning("still waiting for %s", what)
        time.sleep(_POLL_S)
    return True
