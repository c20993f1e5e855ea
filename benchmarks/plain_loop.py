"""Times a plain PyTorch loop against the engine's own calls, and Muon against DDP with Muon.

The workload is that of training_step.py. The plain loop calls `loss.backward()`,
`clip_grad_norm_`, `optimizer.step()` and `zero_grad()`. The systems run in turn, and each one's
time is the median of its runs.
"""

from pathlib import Path
from statistics import median

from trainers import run_on_disk, verdict
from training_step import Setting, check_losses, launch


def compare(
    ours: tuple[str, Setting], peer: tuple[str, Setting], rounds: int, limit: float
) -> None:
    runs = [launch(*each) for each in [peer, ours] * rounds]
    check_losses(runs)
    peer_s, ours_s = (median(run.step_s for run in runs[first::2]) for first in (0, 1))
    what = f"{ours[0]} {ours_s * 1e3:.2f} ms / {peer[0]} {peer_s * 1e3:.2f} ms"
    verdict(what, ours_s / peer_s, at_most=limit)


def bench_loop(_: Path) -> None:
    print("\nGPT-2 small with AdamW")
    setting = Setting("tuned", {"steps": 15})
    compare(("zerod-plain", setting), ("zerod-shm", setting), rounds=3, limit=1.03)


def bench_tiny(_: Path) -> None:
    print("\nA perceptron of 12,480 parameters with AdamW")
    setting = Setting("tuned", {"tiny": True})
    compare(("zerod-plain", setting), ("zerod-shm", setting), rounds=3, limit=1.03)


def bench_muon(_: Path) -> None:
    print("\nGPT-2 small with torch.optim.Muon for the blocks' matrices, and AdamW for the rest")
    options = {"muon": True, "steps": 3}
    ddp = Setting("tuned", options | {"bucket_mib": 25})
    compare(("zerod-plain", Setting("tuned", options)), ("ddp", ddp), rounds=1, limit=0.7)


if __name__ == "__main__":
    benches = {"loop": bench_loop, "tiny": bench_tiny, "muon": bench_muon}
    run_on_disk(__doc__, "no space", ["torch", "zerod"], benches)
