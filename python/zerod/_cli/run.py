"""`python -m zerod run`: any command, with zerod in DeepSpeed's place."""

import argparse
import os
import shutil
import signal
import subprocess
from contextlib import suppress

from zerod._base.logs import log
from zerod._cli.launcher.parent_death import dying_with_parent
from zerod._launch.stand_in import program_path, standing_in

_FROM_THE_KEYBOARD = signal.SIGINT, signal.SIGQUIT
_FORWARDED = *_FROM_THE_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
_NOT_FOUND = 127


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -- COMMAND [ARGUMENT ...]"
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(flags: argparse.Namespace) -> int:
    """Returns the command's exit status, or 128 + N if it was ended by the signal N."""
    if not (command := flags.words[flags.words[:1] == ["--"] :]):
        log.error("name a command: python -m zerod run -- COMMAND [ARGUMENT ...]")
        return 2
    if not shutil.which(command[0], path=program_path(os.environ)):
        hint = f"; write python {command[0]}" if command[0].endswith(".py") else ""
        log.error("%s is not a program that can be run%s", command[0], hint)
        return _NOT_FOUND
    with standing_in(os.environ) as variables:
        child = subprocess.Popen(
            dying_with_parent(command), env=os.environ | variables, close_fds=False
        )

        def forward(number: int, _: object) -> None:
            # A terminal has sent it to the command too, which may count its signals.
            if number not in _FROM_THE_KEYBOARD or not _is_in_the_foreground():
                child.send_signal(number)

        for number in _FORWARDED:
            signal.signal(number, forward)
        status = child.wait()
    return status if status >= 0 else 128 - status


def _is_in_the_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
