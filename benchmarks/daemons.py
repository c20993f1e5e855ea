"""Starts the servers of a benchmark's run, and reads what they use."""

import ctypes
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

BIN = Path(sys.executable).parent


@contextmanager
def daemon(*flags: str) -> Iterator[tuple[str, int]]:
    """Its address and its pid."""
    command = [str(BIN / "zerod"), "--listen=127.0.0.1:0", "--log-level=error", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            if not (line := process.stdout.readline()):
                sys.exit("a daemon did not start")
            yield line.split()[-1], process.pid
        finally:
            process.kill()


@contextmanager
def etcd(directory: Path) -> Iterator[str]:
    """The address of one member with its default limits. `etcd` must be on the PATH."""
    address = _free_address()
    command = ["etcd", f"--data-dir={directory}", f"--listen-peer-urls=http://{_free_address()}"]
    command += [f"--{kind}-client-urls=http://{address}" for kind in ("listen", "advertise")]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield address
        finally:
            process.kill()


def peak_bytes(pid: int) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) << 10


def cpu_s(pid: int) -> float:
    """Of all its threads, to the nanosecond."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) != 0:
        raise ProcessLookupError(pid)
    return time.clock_gettime(clock.value)


def _free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"
