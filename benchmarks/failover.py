"""What a second copy costs a step, and how long a killed daemon stalls training.

One trainer runs the workload of training_step.py on three daemons. It reaches them over shm, and
they reach each other over TCP on loopback. `etcd` must be on the PATH.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import zerod
from daemons import BIN, daemon, etcd
from trainers import run_on_disk
from training_step_worker import ADAMW, engine_config, loss_of, model_and_batches

LEASE_S = 3
TARGET_S = 2
WARM_UP_STEPS, TIMED_STEPS, MOST_STEPS = 2, 8, 60


class Cluster:
    """The first daemon is the coordinator."""

    def __init__(self, stack: ExitStack, directory: Path, elects: bool) -> None:
        self.pids: list[int] = []
        addresses: list[str] = []
        flags = [f"--lease={LEASE_S}s", "--memory=4GiB"]
        flags += [f"--etcd=http://{stack.enter_context(etcd(directory))}"] if elects else []
        for _ in range(3):
            join = [f"--join={addresses[0]}"] if addresses and not elects else []
            address, pid = stack.enter_context(daemon(*flags, *join))
            addresses.append(address)
            self.pids.append(pid)
        self.address = ",".join(addresses)

    def job(self) -> Any:
        command = [str(BIN / "zeroctl"), "--address", self.address, "status", "--json"]
        return json.loads(subprocess.check_output(command))["jobs"][0]


class Run:
    def __init__(self, cluster: Cluster, replicas: int) -> None:
        self.cluster = cluster
        model, self._batches = model_and_batches(MOST_STEPS)
        config = engine_config(stage=2) | {
            "optimizer": {"type": "AdamW", "params": ADAMW},
            "zerod": {"address": cluster.address, "replicas": replicas, "device": "cpu"},
        }
        self.engine, *_ = zerod.initialize(model=model, config=config)
        self.losses: list[float] = []

    def attempt(self, victim: int | None = None, number: int = signal.SIGKILL) -> float:
        """Returns how long it took; or, if it kills a daemon after backward, how long from then."""
        began_at = time.monotonic()
        loss = loss_of(self.engine, self._batches[self.engine.global_steps])
        self.engine.backward(loss)
        if victim is not None:
            os.kill(self.cluster.pids[victim], number)
            began_at = time.monotonic()
        result = self.engine.step()
        if result is not None and result.outcome == "applied":
            self.losses.append(float(loss.detach()))
        return time.monotonic() - began_at


@contextmanager
def running(directory: Path, elects: bool, replicas: int) -> Iterator[Run]:
    with ExitStack() as stack:
        run = Run(Cluster(stack, directory, elects), replicas)
        stack.callback(run.engine.close)
        yield run


def time_in_turns(*runs: Run) -> list[float]:
    """Each one's median. They take turns step by step, so that the machine's drift cancels."""
    rounds = [[run.attempt() for run in runs] for _ in range(WARM_UP_STEPS + TIMED_STEPS)]
    return [median(times) for times in zip(*rounds[WARM_UP_STEPS:], strict=True)]


def strike(run: Run, what: str, victim: int, number: int, target_s: float, step_s: float) -> None:
    stall_s = run.attempt(victim, number)
    rebuild = [run.attempt()]
    while run.cluster.job()["copies"] < 2:
        rebuild.append(run.attempt())
    later = [run.attempt() for _ in range(2)]
    print(
        f"From {what} until the step begins again: {stall_s:.2f} s; the target is under "
        f"{target_s} s: {'met' if stall_s < target_s else 'missed'}."
    )
    for label, times in (("until the copies are whole", rebuild), ("after that", later)):
        print(f"  Steps {label}: {', '.join(f'{each / step_s:.2f}x' for each in times)}")


def compare(directory: Path) -> None:
    with (
        running(directory / "plain", elects=False, replicas=1) as plain,
        running(directory / "shard", elects=True, replicas=2) as copied,
    ):
        with running(directory / "etcd", elects=True, replicas=1) as elected:
            plain_s, elected_s, copied_s = time_in_turns(plain, elected, copied)
        print(f"A step with one copy: {plain_s:.2f} s")
        print(f"With etcd: {elected_s:.2f} s, {elected_s / plain_s:.2f}x")
        print(f"With etcd and two copies: {copied_s:.2f} s, {copied_s / plain_s:.2f}x")
        strike(copied, "killing a shard", 1, signal.SIGKILL, TARGET_S, copied_s)
        while len(plain.losses) < len(copied.losses):
            plain.attempt()
    all_losses = [copied.losses]
    # A host that is lost closes no connection, and so is like one that is frozen.
    for verb, number in (("killing", signal.SIGKILL), ("freezing", signal.SIGSTOP)):
        with running(directory / verb, elects=True, replicas=2) as run:
            what = f"{verb} the coordinator"
            strike(run, what, 0, number, LEASE_S + TARGET_S, *time_in_turns(run))
        all_losses.append(run.losses)
    for losses in all_losses:
        if any(ours != theirs for ours, theirs in zip(losses, plain.losses, strict=False)):
            sys.exit("the losses after a kill differ from the undisturbed ones")


if __name__ == "__main__":
    os.environ["RANK"] = "0"
    run_on_disk(__doc__, "1 GB", ["torch", "zerod"], {"failover": compare})
