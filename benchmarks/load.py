"""Drives load_generator.cc."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def load(address: str, **flags: int) -> Iterator[Callable[[int], float]]:
    """Yields what takes so many steps, and returns the seconds for one."""
    command = ["load_generator", f"--address={address}", *(f"--{k}={v}" for k, v in flags.items())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def answer() -> float:
            assert process.stdout is not None
            return float(process.stdout.readline() or sys.exit("the load generator has failed"))

        def take(steps: int) -> float:
            assert process.stdin is not None
            process.stdin.write(b"%d\n" % steps)
            process.stdin.flush()
            return answer() / steps

        answer()
        take(2)
        yield take
