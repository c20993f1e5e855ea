"""`python -m zerod run`: any command, with zerod in DeepSpeed's place."""

import argparse
import os
import shutil
import signal
import subprocess
import threading
import time

from zerod._base.logs import log
from zerod._cli.launcher.parent_death import pass_on, with_keeper
from zerod._launch.private_daemon import ENDS_BY_ITSELF
from zerod._launch.stand_in import program_path, standing_in

_FROM_THE_KEYBOARD = signal.SIGINT, signal.SIGQUIT
_FORWARDED = *_FROM_THE_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
_SI_KERNEL = 0x80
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
        kept = with_keeper(command, spared=ENDS_BY_ITSELF)
        child = subprocess.Popen(kept, env=os.environ | variables, close_fds=False)
        status = _forward_signals(child)
    return pass_on(status)


def _forward_signals(child: subprocess.Popen[bytes]) -> int:
    """Returns the child's status, once it has ended."""
    for number in _FORWARDED:  # These serve a signal that reaches another thread.
        signal.signal(number, lambda number, _: child.send_signal(number))
    awaited = {*_FORWARDED, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    threading.Thread(target=_wake_each_second, args=[threading.get_ident()], daemon=True).start()
    while (status := child.poll()) is None:
        if (sent := signal.sigwaitinfo(awaited)).si_signo == signal.SIGCHLD:
            continue
        # A terminal has sent it to the command too, which may count its signals.
        if sent.si_signo not in _FROM_THE_KEYBOARD or sent.si_code != _SI_KERNEL:
            child.send_signal(sent.si_signo)
    return status


def _wake_each_second(thread: int) -> None:
    """Has `thread` look for signals that have reached another one.

    `sigtimedwait` would not do: it returns garbage if its time runs out during Ctrl-Z.
    """
    while True:
        time.sleep(1)
        signal.pthread_kill(thread, signal.SIGCHLD)
