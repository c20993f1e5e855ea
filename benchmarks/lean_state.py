"""Measures a daemon's memory and the time of a step with each `zerod.state`, in memory and on disk.

One trainer has the bf16 layers of overlap.py, which do not sleep here, so a step is all update and
transfers. Each state has a daemon of its own, and they take turns.
"""

from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median

import torch

from daemons import daemon, peak_bytes
from overlap import ELEMENTS, LAYERS, Run
from trainers import run_on_disk, verdict

ROUNDS = 5
BYTES = {"fp32": 14, "bf16": 10, "int8": 7}
# It has room for the sums and the weights, so that only masters and slots go to the disk.
NVME_BUDGET = "800MiB"


def bench(on_disk: bool, directory: Path) -> None:
    flags = ["--nvme-dir", str(directory), "--memory", NVME_BUDGET] if on_disk else []
    offload = {"device": "nvme" if on_disk else "cpu"}
    with ExitStack() as stack:
        runs, pids, idle_bytes = {}, {}, {}
        for state in BYTES:
            address, pids[state] = stack.enter_context(daemon(*flags))
            idle_bytes[state] = peak_bytes(pids[state])
            run = Run(torch.bfloat16, {"offload_optimizer": offload}, address=address, state=state)
            runs[state] = stack.enter_context(closing(run))
        rounds = [{state: run.time() for state, run in runs.items()} for _ in range(ROUNDS)]
        print(f"\nThe {offload['device']} tier")
        for state, target in BYTES.items():
            each = (peak_bytes(pids[state]) - idle_bytes[state]) / (LAYERS * ELEMENTS)
            step_ms = 1e3 * median(times[state] for times in rounds)
            print(f"  {state}: {step_ms:.0f} ms a step, {each:.2f} bytes of memory a parameter")
            if not on_disk:
                verdict(f"memory / {target} bytes a parameter", each / target, at_most=1.03)
    if on_disk:
        ratio = median(times["int8"] / times["fp32"] for times in rounds)
        verdict("step with int8 / with fp32", ratio, at_most=0.5)


if __name__ == "__main__":
    torch.set_num_threads(1)
    benches = {"cpu": partial(bench, False), "nvme": partial(bench, True)}
    run_on_disk(__doc__, "4 GB", ["torch", "zerod"], dict(benches))
