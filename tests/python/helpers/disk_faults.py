"""Steers disk_faults.cc in the processes that are started with `environ()`."""

import errno
import os
import pickle
import struct
import sys
import time
from pathlib import Path

from processes import run

ERROR, KILL, SHORT, HOLD, ERRORS, SLOW, HOLD_ONE = 1, 2, 3, 4, 5, 6, 7
READS, WRITES, OTHERS, REMOVALS = 1, 2, 4, 8
STREAMS = 16  # Reads without an offset, as Python's are.
_PLAN = struct.Struct("5q")


def build(directory):
    library, source = directory / "disk_faults.so", Path(__file__).with_suffix(".cc")
    result = run("c++", "-std=c++20", "-shared", "-fPIC", source, "-o", library, "-ldl")
    assert result.returncode == 0, result.stderr
    return library


class FaultyDisk:
    def __init__(self, library, scratch):
        self.path = scratch.resolve() / "disk"
        self.path.mkdir()
        self._library, self._plan, self._trace = library, scratch / "plan", scratch / "trace"
        self._plan.touch()
        self.arm(0)

    def environ(self, io_uring=True, fallocate=True, locks=True, own_host=False):
        return {
            **os.environ,
            "LD_PRELOAD": str(self._library),
            "FAULTS_DIRECTORY": str(self.path),
            "FAULTS_PLAN": str(self._plan),
            "FAULTS_TRACE": str(self._trace),
            **({} if io_uring else {"FAULTS_BLOCK_IO_URING": "1"}),
            **({} if fallocate else {"FAULTS_NO_FALLOCATE": "1"}),
            **({} if locks else {"FAULTS_NO_LOCKS": "1"}),
            **({"FAULTS_OWN_HOST": "1"} if own_host else {}),
        }

    def call(self, function, *arguments):
        """Returns `function(self, *arguments)`, from a new process that has this disk."""
        call = self._plan.with_name("call")
        call.write_bytes(pickle.dumps((function, self, *arguments)))
        environ = {**self.environ(), "PYTHONPATH": os.pathsep.join(sys.path)}  # For its test file.
        result = run(sys.executable, __file__, call, env=environ)
        assert result.returncode == 0, result.stderr
        return pickle.loads(call.read_bytes())

    def arm(self, fault, kinds=WRITES | OTHERS, after=0, error=errno.EIO):
        """ERROR, KILL and HOLD_ONE strike once, `after` so many operations; ERRORS begin then.

        The others last until `mend`.
        """
        self._trace.write_text("")
        with self._plan.open("r+b") as plan:
            plan.write(_PLAN.pack(fault, kinds, error, after, 0))

    def make_unreadable(self, file, unreadable=True):
        """The sticky bit marks it, since root may read a file whatever its permissions."""
        file.chmod(0o1644 if unreadable else 0o644)

    def age(self, folder, minutes):
        """Its files were last changed so long ago."""
        then = time.time() - 60 * minutes
        for file in folder.iterdir():
            os.utime(file, (then, then))

    def mend(self):
        with self._plan.open("r+b") as plan:
            plan.write(bytes(8))

    def struck(self):
        return _PLAN.unpack(self._plan.read_bytes())[-1]

    def trace(self):
        """(verb, path) of all but reads and removals since `arm`."""
        lines = self._trace.read_text().splitlines()
        return [(verb, Path(path)) for verb, path in (line.split(" ", 1) for line in lines)]


if __name__ == "__main__":
    function, *arguments = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[1]).write_bytes(pickle.dumps(function(*arguments)))
