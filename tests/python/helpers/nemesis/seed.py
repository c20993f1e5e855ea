"""Runs the episodes of one seed in this process, and prints its verdict."""

import itertools
import shutil
import sys
import time
from pathlib import Path

from nemesis.episode import Episode
from nemesis.plan import draw_plan
from nemesis.supervisor import Supervisor
from processes import release_ports


def run_seed(seed, seconds, directory):
    """Returns whether all held. The files of an episode with findings stay in `directory`."""
    deadline_s = time.monotonic() + seconds
    faults, steps, findings = 0, 0, []
    for number in itertools.count(1):
        plan = draw_plan(seed, number)
        home = directory / f"{number}-{plan.shape}"
        with Supervisor(home, plan.shape) as supervisor:
            episode = Episode(supervisor)
            episode.run(plan, deadline_s)
        release_ports()
        faults += episode.faults
        steps += len(supervisor.trainers.history.norms)
        findings += [f"{home.name}: {finding}" for finding in episode.findings]
        if not episode.findings:
            shutil.rmtree(home)
        if time.monotonic() > deadline_s:
            break
    print(*findings, sep="\n", file=sys.stderr)
    verdict = f"FAILED with {len(findings)} findings, first {findings[0]}" if findings else "passed"
    print(f"{number} episodes, {faults} faults, {steps} steps: {verdict.splitlines()[0]}")
    return not findings


if __name__ == "__main__":
    sys.exit(not run_seed(int(sys.argv[1]), float(sys.argv[2]), Path(sys.argv[3])))
