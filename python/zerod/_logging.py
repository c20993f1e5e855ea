"""Makes the "zerod" logger heard in a program that has not set up logging."""

import logging
import sys

log = logging.getLogger("zerod")


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if log.handlers == [self] and not logging.getLogger().handlers:
            kind = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
            sys.stderr.write(f"zerod: {kind}{record.getMessage()}\n")


def enable() -> None:
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.handlers:
        log.addHandler(_Fallback())
