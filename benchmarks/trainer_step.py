"""Times transformers' unedited Trainer on DeepSpeed, and with zerod standing in for that.

The model is a Llama in fp32 on two CPU trainers of one thread, each with two sequences of 64
tokens a step; AdamW; clipping at 1.0. The systems run in turn. A run's time is the slower
trainer's median step, and a system's is the median of its runs.
"""

import sys
from functools import partial
from pathlib import Path
from statistics import median

from trainers import LOSS_TOLERANCE, run_on_disk, run_trainers, verdict

ROUNDS = 3
STAND_IN = [sys.executable, "-m", "zerod", "run", "--"]
MODELS = {
    "small": {"width": 32, "layers": 2, "steps": 150},
    "large": {"width": 512, "layers": 8, "steps": 12},
}
SYSTEMS = [("compute", 0), ("deepspeed", 2), ("zerod", 2), ("deepspeed", 3), ("zerod", 3)]


def bench(model: dict[str, int], _: Path) -> None:
    print(f"\nA Llama of {model['layers']} layers and width {model['width']}")
    times: dict[tuple[str, int], list[float]] = {each: [] for each in SYSTEMS}
    losses = []
    for system, stage in SYSTEMS * ROUNDS:
        prefix = STAND_IN if system == "zerod" else []
        options = model | {"stage": stage}
        ranks = run_trainers("trainer_step_worker.py", system, options, "tuned", prefix=prefix)
        times[system, stage].append(max(rank["step_s"] for rank in ranks))
        losses += [ranks[0]["loss"]] * (system != "compute")
    if max(losses) - min(losses) > LOSS_TOLERANCE:
        sys.exit(f"the runs' mean losses differ: {losses}")
    step_ms = {each: 1e3 * median(own) for each, own in times.items()}
    print(f"  forward and backward alone: {step_ms['compute', 0]:.1f} ms")
    for stage in (2, 3):
        ours, theirs = step_ms["zerod", stage], step_ms["deepspeed", stage]
        what = f"stage {stage}, zerod {ours:.1f} ms / DeepSpeed {theirs:.1f} ms"
        verdict(what, ours / theirs, at_most=0.5)


if __name__ == "__main__":
    benches = {name: partial(bench, model) for name, model in MODELS.items()}
    run_on_disk(__doc__, "no space", ["torch", "transformers", "deepspeed", "zerod"], benches)
