"""Strikes real daemons, etcd and trainers with seeded faults, and prints a line for each seed."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

# For the last burst, the checks and the undisturbed run. Each of those has a deadline of its own.
_OVERTIME_S = 900


class SeedRun:
    """A seed's process. It leads a process group of its own, which has all that it starts."""

    def __init__(self, seed, seconds, logs):
        self._seed, self._deadline_s = seed, time.monotonic() + seconds + _OVERTIME_S
        self._directory = Path(tempfile.mkdtemp(prefix=f"seed{seed}-", dir=logs)).resolve()
        # None of the caller's addresses, credentials or ranks may reach these trainers.
        kept = ("HOME", "LD_LIBRARY_PATH", "PATH", "TMPDIR")
        environ = {name: os.environ[name] for name in kept if name in os.environ}
        environ |= {"OMP_NUM_THREADS": "1", "ZEROD_DEVICE": "cpu"}
        environ["PYTHONPATH"] = str(Path(__file__).resolve().parents[1])
        command = [sys.executable, "-m", "nemesis.seed", str(seed), str(seconds), self._directory]
        with (
            (self._directory / "verdict").open("w") as verdict,
            (self._directory / "findings.log").open("w") as log,
        ):
            self._process = subprocess.Popen(
                command, stdout=verdict, stderr=log, env=environ, process_group=0
            )

    def is_over(self):
        """The process is not reaped yet, so that its group's id cannot pass to another."""
        has_ended = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return has_ended is not None or time.monotonic() > self._deadline_s

    def end(self):
        """Prints the seed's line, and returns whether it passed."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        has_passed = self._process.wait() == 0
        verdict = (self._directory / "verdict").read_text().strip() or "FAILED without a verdict"
        if has_passed:
            shutil.rmtree(self._directory)
        else:
            verdict += f" (see {self._directory})"
        print(f"seed {self._seed}: {verdict}", flush=True)
        return has_passed


def seed_range(text):
    first, _, last = text.partition("-")
    if not (seeds := range(int(first), int(last or first) + 1)):
        raise ValueError(text)
    return seeds


def main():
    parser = argparse.ArgumentParser(prog="nemesis", description=__doc__)
    parser.add_argument("seeds", nargs="+", type=seed_range, help="such as 7, or 1-20")
    parser.add_argument("--seconds", type=float, required=True, help="of faults, for each seed")
    parser.add_argument("--at-once", type=int, default=1, help="how many seeds run at a time")
    parser.add_argument("--logs", type=Path, required=True, help="keeps the files of failures")
    options = parser.parse_args()
    if options.at_once < 1:
        parser.error("--at-once must be at least 1")
    options.logs.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit("interrupted"))
    waiting = [seed for seeds in options.seeds for seed in seeds]
    running, passes = [], []
    try:
        while waiting or running:
            if waiting and len(running) < options.at_once:
                running.append(SeedRun(waiting.pop(0), options.seconds, options.logs))
            for run in [run for run in running if run.is_over()]:
                running.remove(run)
                passes.append(run.end())
            time.sleep(0.2)
    finally:
        for run in running:
            run.end()
    return 0 if all(passes) else 1


if __name__ == "__main__":
    sys.exit(main())
