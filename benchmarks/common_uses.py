"""Times common uses beyond the standard step: accumulation, LoRA, generate(), teams and loads.

The workload is a Llama of 135M parameters in bf16, on two CPU trainers of one thread, each with one
sequence of 64 tokens; AdamW; clipping at 1.0; and an allocator that keeps freed memory. The systems
of a comparison run in turn, and each one's time is the median of its runs.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from trainers import run_on_disk, run_trainers, verdict

ROUNDS = 3
# The systems sum gradients with different precision, and the loss itself is computed in bf16.
LOSS_TOLERANCE = 0.05


@dataclass(frozen=True)
class Case:
    system: str
    options: dict[str, Any]
    trainers: int = 2


def measure(*cases: Case) -> list[dict[str, float]]:
    """Returns each case's figures. Exits unless those that train have the same losses."""
    runs: list[list[dict[str, float]]] = [[] for _ in cases]
    expected: dict[int, list[float]] = {}
    for _ in range(ROUNDS):
        for case, own in zip(cases, runs, strict=True):
            ranks = run_trainers(
                "common_uses_worker.py", case.system, case.options, "tuned", case.trainers
            )
            timed = ranks[0].keys() - {"losses", "memory_bytes"}
            figures = {key: max(median(rank[key]) for rank in ranks) for key in timed}
            own.append(figures | {"GiB": sum(rank["memory_bytes"] for rank in ranks) / 2**30})
            if case.system != "compute":
                losses = ranks[0]["losses"]
                first = expected.setdefault(case.trainers, losses)
                if not all(
                    abs(a - b) <= LOSS_TOLERANCE for a, b in zip(losses, first, strict=True)
                ):
                    sys.exit(f"{case} has the losses {losses}, but another system has {first}")
    return [{key: median(run[key] for run in own) for key in own[0]} for own in runs]


def compare(what: str, ours: float, peer: float, at_most: float) -> None:
    verdict(f"{what}, {ours:.3f} / {peer:.3f}", ours / peer, at_most=at_most)


def bench_accumulation(_: Path) -> None:
    first, second = ({"micro_batches": 4, "steps": 3, "stage": stage} for stage in (1, 2))
    ours, stage2, peer = measure(
        Case("zerod", first), Case("zerod", second), Case("deepspeed", first)
    )
    compare("four micro-batches, stage 1 / stage 2, s", ours["step"], stage2["step"], 1.1)
    compare("stage 1 / ZeRO-1, s", ours["step"], peer["step"], 0.5)
    compare("stage 1 / ZeRO-1, GiB", ours["GiB"], peer["GiB"], 1)


def bench_lora(_: Path) -> None:
    options = {"lora": True, "stage": 3, "generates": True}
    ours, alone = measure(Case("zerod", options), Case("compute", options))
    compare("a LoRA step at stage 3 / compute alone, s", ours["step"], alone["step"], 1.4)
    compare("generate() at stage 3 / unsharded, s", ours["generate"], alone["generate"], 1.2)


def bench_narrow(_: Path) -> None:
    options = {"shape": "narrow", "bf16": False, "stage": 3, "generates": True}
    ours, alone = measure(Case("zerod", options), Case("compute", options))
    what = "generate() of 60 narrow layers in fp32 at stage 3 / unsharded, s"
    compare(what, ours["generate"], alone["generate"], 1.2)


def bench_team(_: Path) -> None:
    team, lone = measure(Case("zerod", {"team": "world"}), Case("zerod", {}))
    compare("a team on one host / lone trainers, s", team["step"], lone["step"], 1.4)


def bench_one_trainer(_: Path) -> None:
    options = {"bf16": False, "threads": 2}
    ours, peer = measure(Case("zerod", options, 1), Case("pytorch", options, 1))
    compare("one trainer in fp32 / PyTorch with fused AdamW, s", ours["step"], peer["step"], 1)


def bench_load(directory: Path) -> None:
    (ours,) = measure(Case("zerod", {"bf16": False, "checkpoint": str(directory)}))
    compare("load_checkpoint in fp32 / a step, s", ours["load"], ours["step"], 1.5)


if __name__ == "__main__":
    benches = {
        "accumulation": bench_accumulation,
        "lora": bench_lora,
        "narrow": bench_narrow,
        "team": bench_team,
        "one-trainer": bench_one_trainer,
        "load": bench_load,
    }
    run_on_disk(__doc__, "4 GB", ["torch", "transformers", "peft", "deepspeed", "zerod"], benches)
