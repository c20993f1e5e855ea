"""Two runs that are too long for `make bench`: a large model, and many trainers.

large: GPT-2 XL in fp32, at stage 3 on the nvme tier, with two trainers and the workload of
training_step.py. Afterwards one process checks the first step's losses and gradient norm, for
which it needs 14 GiB.

many: a small GPT-2 learns the bytes of Python's argparse module, at stage 2 on 16 trainers, lone
and then as a team. One process then trains it on the same batches.
"""

import statistics
import sys
from pathlib import Path

from daemons import daemon, peak_bytes
from trainers import LOSS_TOLERANCE, run_on_disk, run_trainers

WORKER = "at_scale_worker.py"
TARGET_GIB = 6
MANY = 16


def check(what: str, ours: list[float], expected: list[float]) -> None:
    gap = max(abs(a - b) / max(1, abs(b)) for a, b in zip(ours, expected, strict=True))
    print(f"  {what}: within {gap:.1e} of one PyTorch process", flush=True)
    if not gap <= LOSS_TOLERANCE:
        sys.exit(f"They disagree: {ours}, but expected {expected}")


def mean_losses(by_rank: list[list[float]]) -> list[float]:
    return [statistics.mean(step) for step in zip(*by_rank, strict=True)]


def bench_large(directory: Path) -> None:
    print("\nGPT-2 XL", flush=True)
    with daemon("--memory", "512MiB", "--nvme-dir", str(directory)) as (address, pid):
        ranks = run_trainers(WORKER, "large", {"address": address}, "default")
        daemon_gib = peak_bytes(pid) / 2**30
    losses = mean_losses([rank["losses"] for rank in ranks])
    total_gib = daemon_gib + sum(rank["memory_bytes"] for rank in ranks) / 2**30
    print(f"  {ranks[0]['parameters']:,} parameters; ready after {ranks[0]['start_s']:.0f} s")
    print("  steps, s:", ", ".join(f"{seconds:.1f}" for seconds in ranks[0]["times_s"]))
    print("  losses:", ", ".join(f"{loss:.3f}" for loss in losses))
    verdict = "met" if total_gib < TARGET_GIB else "missed"
    print(
        f"  all processes: {total_gib:.2f} GiB, of which the daemon {daemon_gib:.2f} "
        f"(target under {TARGET_GIB}: {verdict})",
        flush=True,
    )
    if not losses[-1] < losses[0]:
        sys.exit("The loss did not fall.")
    (plain,) = run_trainers(WORKER, "large-plain", {"ranks": len(ranks)}, "default", trainers=1)
    check("the first loss and norm", [losses[0], ranks[0]["norms"][0]], plain)


def bench_many(directory: Path) -> None:
    print(f"\n{MANY} trainers", flush=True)
    ranks = run_trainers(WORKER, "many", {}, "default", trainers=MANY)
    (plain,) = run_trainers(WORKER, "many-plain", {"ranks": MANY}, "default", trainers=1)
    print(f"  In {len(plain)} steps the loss fell from {plain[0]:.3f} to {plain[-1]:.3f}.")
    for team in ranks[0]:
        check(f"team {team}, every loss", mean_losses([rank[team] for rank in ranks]), plain)


def main() -> None:
    benches = {"large": bench_large, "many": bench_many}
    run_on_disk(__doc__, "25 GB", ["torch", "transformers"], benches)


if __name__ == "__main__":
    main()
