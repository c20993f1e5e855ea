"""Runs a command that the kernel kills when the launcher ends, however that ends.

The agent starts its processes itself, each in its own session, so this goes in front of their
command line. It is run by its path, and imports nothing slow.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def dying_with_parent(command: list[str]) -> list[str]:
    """Wraps `command`. Start it from the main thread, since it dies with the starting thread."""
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), *command]


def _become(launcher_pid: int, command: list[str]) -> None:
    if ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) != 0:
        sys.exit(f"zerod: cannot tie {command[0]} to the launcher")
    if os.getppid() != launcher_pid:
        sys.exit(1)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"zerod: cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    _become(int(sys.argv[1]), sys.argv[2:])
