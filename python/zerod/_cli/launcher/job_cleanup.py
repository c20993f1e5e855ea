"""Deletes the jobs that a launcher has named at random, however that launcher ends.

It is a process in a session of its own, which waits for the end of a pipe from the launcher. So no
job is deleted while its launcher lives. It is run by its path, and imports nothing slow.
"""

import json
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import Any

_TRAINERS_HAVE_ENDED = b"."
_TIMEOUT_S = 3600  # Other nodes' trainers have half of this to save.
_ZEROCTL_S = 60
_POLL_S = 0.5


class JobCleanup:
    def __init__(self, zeroctl: list[str], job: str, environ: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, job, *zeroctl],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=environ,
            start_new_session=True,
        )

    def finish(self) -> None:
        """Has the jobs deleted, once the trainers have ended. That goes on after an interrupt."""
        self._process.communicate(_TRAINERS_HAVE_ENDED)


def delete_jobs(zeroctl: list[str], job: str, force: bool, timeout_s: float = _TIMEOUT_S) -> str:
    """Deletes the jobs of all the script's engines. Returns why any is left.

    A job goes once its saves have ended and, unless by `force`, once its trainers have. If another
    trainer comes meanwhile, somebody has asked for the job by its name, and all are left alone.
    """
    names = re.compile(re.escape(job) + r"(-\d+)?")
    deadline = time.monotonic() + timeout_s

    def run(*arguments: str) -> bytes:
        command = [*zeroctl, *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=_ZEROCTL_S).stdout

    def find() -> list[dict[str, Any]]:
        jobs = json.loads(run("status", "--json"))["jobs"]
        return [one for one in jobs if names.fullmatch(one["name"])]

    try:
        launched = _trainers_of(found := find())
        while found:
            if not _trainers_of(found) <= launched:
                return "another launch has taken it up"
            if idle := [
                one for one in found if not one["saving"] and (force or not one["trainers"])
            ]:
                run("delete", *["--force"] * force, idle[0]["name"])
            elif time.monotonic() >= deadline:
                return f"it still has a save or a trainer after {timeout_s:g} s"
            else:
                time.sleep(_POLL_S)
            found = find()
    except subprocess.CalledProcessError as error:
        return str(error.stderr.decode().strip())
    except subprocess.TimeoutExpired:
        return f"the daemons did not answer within {_ZEROCTL_S} s"
    return ""


def _trainers_of(jobs: list[dict[str, Any]]) -> set[tuple[str, int]]:
    return {(trainer["host"], trainer["pid"]) for job in jobs for trainer in job["trainers"]}


def _main(job: str, *zeroctl: str) -> None:
    # A supervisor may signal every process of the launch, and the cleanup must come after that.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    force = sys.stdin.buffer.read() == _TRAINERS_HAVE_ENDED
    if why := delete_jobs(list(zeroctl), job, force):
        sys.exit(f"zerod: job {job} may be left on the daemons: {why}")


if __name__ == "__main__":
    _main(*sys.argv[1:])
