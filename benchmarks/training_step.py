"""Times a training step under zerod, DeepSpeed, FSDP2 and DDP, and compares their losses.

The workload is GPT-2 small in fp32 without dropout, on two CPU trainers of one thread, each with
one sequence of 64 tokens a step; AdamW; clipping at 1.0. The batch is small so that the cost of
synchronising shows, as it does on a GPU.

Time is the slower trainer's median of five steps, after two of warm-up. Memory is the sum of the
peak resident sizes of the trainers and daemons, so shared pages count once for each process that
touched them. torchrun's own process is left out.
"""

import argparse
import json
import math
import os
import statistics
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from chart import Comparison, draw
from trainers import LOSS_TOLERANCE, print_versions, run_trainers


@dataclass(frozen=True)
class Target:
    """One and the same run of `system` has to meet both ratios to the best of `peers`."""

    system: str
    peers: tuple[str, ...]
    step: float
    memory: float = math.inf


TARGETS = [
    Target("zerod-shm", ("ddp",), 0.85, 0.85),
    Target("zerod-shm", ("zero1", "zero2"), 0.65, 1),
    Target("zerod-grpc", ("zero1", "zero2"), 0.85),
    Target("zerod3", ("zero3",), 0.6, 0.7),
]


@dataclass(frozen=True)
class Setting:
    allocator: str
    options: dict[str, Any] = field(default_factory=dict)  # For the worker's run_* function.

    def __str__(self) -> str:
        options = (f"{name}={json.dumps(value)}" for name, value in self.options.items())
        return ", ".join([f"{self.allocator} allocator", *options])


_BOTH_ALLOCATORS = [Setting("tuned"), Setting("default")]
_DEEPSPEED = [
    Setting("tuned", {"bucket": 40_000_000}),
    Setting("default", {"bucket": 5_000_000}),
]
_FRUGAL = {"max_reuse_distance": 1_000_000, "prefetch_bucket_size": 5_000_000}
_ZEROD_3 = [Setting("tuned"), Setting("huge-page", _FRUGAL)]
# Each system runs set up for speed and then for memory.
SETTINGS = {
    "compute": _BOTH_ALLOCATORS,
    "ddp": [Setting("tuned", {"bucket_mib": 25}), Setting("default", {"bucket_mib": 25})],
    "fsdp2": [Setting("tuned", {"reshard": False}), Setting("default", {"reshard": True})],
    "zero1": _DEEPSPEED,
    "zero2": _DEEPSPEED,
    "zero3": [
        Setting("tuned", {"bucket": 40_000_000}),
        Setting(
            "huge-page",
            {
                "bucket": 5_000_000,
                "sub_group_size": 20_000_000,
                **{f"stage3_{key}": value for key, value in _FRUGAL.items()},
            },
        ),
    ],
    "zerod-shm": _BOTH_ALLOCATORS,
    "zerod-grpc": _BOTH_ALLOCATORS,
    "zerod-team": _BOTH_ALLOCATORS,
    "zerod3": _ZEROD_3,
    "zerod3-team": _ZEROD_3,
}
TITLES = {
    "compute": "Forward and backward alone",
    "ddp": "DDP, fused AdamW",
    "fsdp2": "FSDP2",
    "zero1": "DeepSpeed ZeRO-1",
    "zero2": "DeepSpeed ZeRO-2",
    "zero3": "DeepSpeed ZeRO-3",
    "zerod-shm": "zerod stage 2, shm",
    "zerod-grpc": "zerod stage 2, grpc",
    "zerod-team": "zerod stage 2, a team",
    "zerod3": "zerod stage 3",
    "zerod3-team": "zerod stage 3, a team",
}


@dataclass(frozen=True)
class Run:
    system: str
    setting: Setting
    step_s: float
    memory_gib: float
    losses: list[list[float]]  # By trainer, then by step.


def launch(system: str, setting: Setting) -> Run:
    ranks = run_trainers("training_step_worker.py", system, setting.options, setting.allocator)
    return Run(
        system,
        setting,
        step_s=max(statistics.median(rank["times_s"]) for rank in ranks),
        memory_gib=sum(rank["memory_bytes"] for rank in ranks) / 2**30,
        losses=[rank["losses"] for rank in ranks],
    )


def median_run(repeats: list[Run]) -> Run:
    return replace(
        repeats[0],
        step_s=statistics.median(run.step_s for run in repeats),
        memory_gib=statistics.median(run.memory_gib for run in repeats),
    )


def print_table(runs: list[Run]) -> None:
    print("\nEach system's best step and least memory, which may be from different runs.")
    print(f"{'':28}{'step, s':>9}{'memory, GiB':>13}")
    for system in dict.fromkeys(run.system for run in runs):
        step_s, memory_gib = best([run for run in runs if run.system == system])
        print(f"{TITLES[system]:28}{step_s:9.2f}{memory_gib:13.2f}")


def best(runs: list[Run]) -> tuple[float, float]:
    return min(run.step_s for run in runs), min(run.memory_gib for run in runs)


def judge(target: Target, runs: list[Run]) -> Comparison | None:
    """Prints each of our runs, and returns the one that does best by the target."""
    peers = [run for run in runs if run.system in target.peers]
    ours = [run for run in runs if run.system == target.system]
    if not peers or not ours:
        return None
    peer_s, peer_gib = best(peers)
    names = " or ".join(TITLES[peer] for peer in target.peers).replace("or DeepSpeed", "or")
    limit = f" and {target.memory}x the least memory" if target.memory < math.inf else ""
    print(f"\nTarget: {target.step}x the best step{limit} of {names}.")
    title = f"{TITLES[target.system]}\nagainst {names}"
    ratios = [Comparison(title, run.step_s / peer_s, run.memory_gib / peer_gib) for run in ours]

    def excess(each: Comparison) -> float:
        return max(each.step / target.step, each.memory / target.memory)

    for run, each in zip(ours, ratios, strict=True):
        print(f"  {run.system}, {run.setting}: step {each.step:.2f}x, ", end="")
        print(f"memory {each.memory:.2f}x: {'met' if excess(each) <= 1 else 'missed'}")
    return min(ratios, key=excess)


def check_losses(runs: list[Run]) -> None:
    """Exits unless every run has the losses of the first one that trains."""
    training = [run for run in runs if run.system != "compute"]
    if not training:
        return
    reference, largest = training[0], 0.0
    for run in training:
        for rank, (losses, expected) in enumerate(zip(run.losses, reference.losses, strict=True)):
            gaps = [abs(a - b) for a, b in zip(losses, expected, strict=True)]
            if not all(gap <= LOSS_TOLERANCE for gap in gaps):
                sys.exit(
                    f"\nThe losses of trainer {rank} disagree.\n"
                    f"{reference.system} ({reference.setting}): {expected}\n"
                    f"{run.system} ({run.setting}): {losses}"
                )
            largest = max(largest, *gaps)
    first, *_, last = reference.losses[0]
    print(
        f"\nThe loss fell from {first:.3f} to {last:.3f}; "
        f"every run is within {largest:.1e} of {reference.system} at every step."
    )


def parse_systems(text: str) -> list[str]:
    names = {name.strip() for name in text.split(",")}
    if unknown := sorted(names - SETTINGS.keys()):
        raise argparse.ArgumentTypeError(f"no system {unknown[0]!r}; use {','.join(SETTINGS)}")
    return [name for name in SETTINGS if name in names]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--systems", type=parse_systems, default=list(SETTINGS), help=f"of {','.join(SETTINGS)}"
    )
    parser.add_argument(
        "--rounds", type=int, default=1, help="runs of each setting, in turn; medians count"
    )
    parser.add_argument("--chart", type=Path, help="an image to draw the ratios in")
    arguments = parser.parse_args()
    systems = arguments.systems
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    packages = ["torch", "transformers"] + ["deepspeed"] * bool(
        {"zero1", "zero2", "zero3"} & set(systems)
    )
    print_versions(*packages)

    settings = [(system, setting) for system in systems for setting in SETTINGS[system]]
    every_run = []
    for system, setting in settings * arguments.rounds:
        print(f"  {system:12}{setting!s:64}", end="", flush=True)
        run = launch(system, setting)
        print(f"{run.step_s:6.2f} s {run.memory_gib:6.2f} GiB", flush=True)
        every_run.append(run)

    check_losses(every_run)
    runs = [median_run(every_run[i :: len(settings)]) for i in range(len(settings))]
    print_table(runs)
    comparisons = [each for target in TARGETS if (each := judge(target, runs))]
    if arguments.chart and comparisons:
        cores = len(os.sched_getaffinity(0))
        draw(comparisons, f"GPT-2 small, two CPU trainers, {cores} cores", arguments.chart)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
