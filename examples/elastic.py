"""Trains one model twice: alone, and with trainers that are added and killed. Plots both losses."""

import argparse
import json
import math
import os
import queue
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

import zerod

STEPS = 600
MICRO_BATCHES = 6
PATIENCE_S = 120
# After which step what is done. A new trainer takes some seconds to import PyTorch.
DISTURBANCES = {1: "add", 30: "add", 220: "kill", 260: "add", 380: "kill", 500: "kill"}


@dataclass
class Run:
    losses: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    trainers: dict[int, int] = field(default_factory=dict)
    kills: list[int] = field(default_factory=list)

    def curve(self) -> dict[int, float]:
        """A killed trainer may take its part of a step's loss with it."""
        whole = {step: own for step, own in self.losses.items() if len(own) == MICRO_BATCHES}
        return {step: math.fsum(whole[step]) / MICRO_BATCHES for step in sorted(whole)}


@contextmanager
def daemon() -> Iterator[str]:
    program = Path(sys.executable).with_name("zerod")
    command = [str(program), "--listen", "127.0.0.1:0", "--log-level", "error"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def train(address: str, job: str, disturbances: Mapping[int, str]) -> Run:
    run, lines = Run(), queue.Queue[Any](maxsize=1000)
    started: list[subprocess.Popen[str]] = []

    def relay(trainer: subprocess.Popen[str]) -> None:
        for line in trainer.stdout or ():
            lines.put(json.loads(line))
        lines.put(trainer.wait())

    def add() -> None:
        script = str(Path(__file__).with_name("elastic_trainer.py"))
        environ = os.environ | {"ZEROD_ADDRESS": address, "ZEROD_JOB": job}
        command = [sys.executable, script, str(STEPS)]
        started.append(subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, text=True))
        threading.Thread(target=relay, args=(started[-1],), daemon=True).start()

    add()
    ended = 0
    try:
        while ended < len(started):
            if isinstance(line := lines.get(timeout=PATIENCE_S), int):
                ended += 1
                if line > 0:
                    sys.exit("a trainer failed; its error is above")
                continue
            step = line["step"]
            run.losses[step] += line["losses"]
            if run.trainers.get(step) is not None:
                continue
            run.trainers[step] = line["trainers"]
            if step % 50 == 0:
                print(f"{job}: step {step}, trainers: {line['trainers']}", flush=True)
            if disturbances.get(step) == "add":
                print(f"{job}: starting another trainer", flush=True)
                add()
            elif disturbances.get(step) == "kill" and line["trainers"] > 1:
                print(f"{job}: kill -9 {started[len(run.kills)].pid}, the oldest", flush=True)
                started[len(run.kills)].kill()
                run.kills.append(step)
    finally:
        for trainer in started:
            trainer.kill()
    return run


def weights_of(address: str, job: str) -> dict[str, torch.Tensor]:
    with zerod.connect(address, job).snapshot() as view:
        return view.state_dict()


def plot(calm: Run, disturbed: Run, path: Path) -> None:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    for run, style in [
        (calm, {"color": "#b8c4d0", "linewidth": 4, "label": "one trainer, undisturbed"}),
        (disturbed, {"color": "#c0392b", "linewidth": 0.7, "label": "trainers added and killed"}),
    ]:
        top.plot(*zip(*run.curve().items(), strict=True), **style)
    bottom.step(*zip(*sorted(disturbed.trainers.items()), strict=True), color="#c0392b")
    for step in disturbed.kills:
        bottom.annotate(" kill -9", (step, disturbed.trainers[step] - 0.3), fontsize=8)
    top.set(ylabel="loss")
    top.legend(frameon=False)
    most = max(disturbed.trainers.values())
    bottom.set(xlabel="step", ylabel="trainers", yticks=range(1, most + 1), ylim=(0.5, most + 0.5))
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("elastic.png"))
    path = parser.parse_args().plot
    with daemon() as address:
        print(f"To look on from another terminal: zeroctl --address {address} status --watch")
        calm, disturbed = train(address, "calm", {}), train(address, "disturbed", DISTURBANCES)
        ours, theirs = weights_of(address, "disturbed"), weights_of(address, "calm")
    plot(calm, disturbed, path)
    is_same = all(torch.equal(ours[name], theirs[name]) for name in theirs)
    print(f"The weights are {'the same, bit for bit' if is_same else 'DIFFERENT'}. See {path}.")
    return 0 if is_same else 1


if __name__ == "__main__":
    sys.exit(main())
