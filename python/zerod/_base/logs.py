"""Makes the "zerod" logger heard in a program that has not set up logging."""

import logging
import sys
import time
from functools import cache

from zerod._native import format_progress

log = logging.getLogger("zerod")


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if log.handlers == [self] and not logging.getLogger().handlers:
            kind = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
            sys.stderr.write(f"zerod: {kind}{record.getMessage()}\n")


class Meter:
    """Logs how far a long operation is, every few seconds."""

    PERIOD_S = 5.0

    def __init__(self) -> None:
        self._due = time.monotonic() + self.PERIOD_S

    def show(self, verb: str, path: str, done_bytes: int, total_bytes: int) -> None:
        if total_bytes and time.monotonic() >= self._due:
            self._due = time.monotonic() + self.PERIOD_S
            log.info("%s %s: %s", verb, path, format_progress(done_bytes, total_bytes))


def enable() -> None:
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.handlers:
        log.addHandler(_Fallback())


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]


@cache
def warn_once(message: str) -> None:
    log.warning("%s", message)


def report_no_effect(keys: tuple[str, ...]) -> None:
    if keys:
        log.info("these settings have no effect here: %s", ", ".join(keys))
