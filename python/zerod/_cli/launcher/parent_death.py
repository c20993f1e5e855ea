"""Runs a command that the kernel kills when the launcher ends, however that ends.

The agent starts its processes itself, each in its own session, so this goes in front of their
command line. The kernel does not kill a command's descendants; for those there is the *keeper*, a
process between the launcher and the command. This file is run by its path, and imports nothing
slow.
"""

import ctypes
import os
import signal
import sys
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_KEEPER = "--keeper"


def dying_with_parent(command: list[str]) -> list[str]:
    """Wraps `command`. Start it from the main thread, since it dies with the starting thread."""
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), *command]


def with_keeper(command: list[str], spared: str) -> list[str]:
    """Wraps `command` so that its descendants die too, if it or this process is killed.

    Those that have the environment variable `spared` live on. The keeper forwards this process's
    signals, and ends as `pass_on` says.
    """
    return [sys.executable, "-I", "-S", __file__, _KEEPER, str(os.getpid()), spared, *command]


def pass_on(status: int) -> int:
    """Returns a child's status as a shell would give it, or dies of SIGINT if the child has."""
    if status == -signal.SIGINT:  # A shell stops its script only if the command has died of that.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        signal.raise_signal(signal.SIGINT)
    return status if status >= 0 else 128 - status


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value)) != 0:
        sys.exit("zerod: cannot tie the command to the launcher")


def _become(launcher_pid: int, command: list[str]) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != launcher_pid:
        sys.exit(1)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"zerod: cannot run {command[0]}: {error.strerror}")


def _keep(launcher_pid: int, spared: str, command: list[str]) -> int:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # A descendant that loses its parent becomes a child.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCHLD)
    keeper_pid = os.getpid()
    if (command_pid := os.fork()) == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _become(keeper_pid, command)
    os.setsid()  # It must outlast a kill of the launcher's whole process group.
    status = _await_command(launcher_pid, command_pid)
    if status == -signal.SIGKILL:  # After a kill of that group, the command may be the first to go.
        while killed := [pid for pid in _children() if not _has(pid, spared) and _kill(pid)]:
            for pid in killed:
                os.waitpid(pid, 0)
    return pass_on(status)


def _await_command(launcher_pid: int, command_pid: int) -> int:
    """Returns the command's status, or that of SIGKILL as soon as the launcher is gone."""
    while os.getppid() == launcher_pid:
        ended_pid, status = os.waitpid(-1, os.WNOHANG)
        if ended_pid == command_pid:
            return os.waitstatus_to_exitcode(status)
        if ended_pid == 0:
            sent = signal.sigwaitinfo(signal.valid_signals())
            if sent.si_pid == launcher_pid and sent.si_signo != signal.SIGCHLD:
                _kill(command_pid, sent.si_signo)
    return -signal.SIGKILL


def _children() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(name))
    return children


def _has(pid: int, variable: str) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
        return f"\0{variable}=".encode() in b"\0" + file.read()
    return False


def _kill(pid: int, number: int = signal.SIGKILL) -> bool:
    """Returns false for a process of another user."""
    with suppress(PermissionError):
        os.kill(pid, number)
        return True
    return False


if __name__ == "__main__":
    if sys.argv[1] == _KEEPER:
        sys.exit(_keep(int(sys.argv[2]), sys.argv[3], sys.argv[4:]))
    _become(int(sys.argv[1]), sys.argv[2:])
