"""What zerod costs apart from the work: on a tiny model, for each tensor, for gRPC, and when idle.

`load_generator` and `transport_bench` must be on the PATH.
"""

import json
import subprocess
import time
from pathlib import Path
from statistics import median

from torch import nn

import zerod
from daemons import cpu_s, daemon
from load import load
from trainers import run_on_disk, verdict
from training_step import SETTINGS, Setting, check_losses, launch

TENSORS = 10_000
IDLE_S = 20
# gRPC's own threads wake about once a second.
NO_CPU_PERCENT = 0.1


def bench_tiny(_: Path) -> None:
    print("\nA perceptron of 12,480 parameters, on two trainers; the median of three runs in turn")
    systems = ("compute", "ddp", "zero2", "zerod-shm")
    settings = [(system, setting) for system in systems for setting in SETTINGS[system]]
    runs = [
        launch(system, Setting(setting.allocator, setting.options | {"tiny": True}))
        for system, setting in settings * 3
    ]
    check_losses(runs)
    medians = [median(run.step_s for run in runs[i :: len(settings)]) for i in range(len(settings))]
    best_s = {
        system: min(s for s, (its, _) in zip(medians, settings, strict=True) if its == system)
        for system in systems
    }
    print("  " + ", ".join(f"{system} {step_s * 1e3:.2f} ms" for system, step_s in best_s.items()))
    verdict("step / ZeRO-2's", best_s["zerod-shm"] / best_s["zero2"], at_most=0.5)


def bench_tensors(_: Path) -> None:
    print(f"\n{TENSORS:,} tensors, and one of their total size, through the C++ client")
    for elements in (4096, 1024, 256):
        with (
            daemon() as (address, _pid),
            load(address, tensors=TENSORS, elements=elements) as many,
            load(address, elements=TENSORS * elements) as one,
        ):
            pairs = [(many(3), one(3)) for _round in range(15)]
        many_s, one_s = map(median, zip(*pairs, strict=True))
        what = f"of {elements} elements: {many_s * 1e3:.1f} ms / {one_s * 1e3:.1f} ms"
        verdict(what, many_s / one_s, at_most=2)


def bench_transport(_: Path) -> None:
    rates = json.loads(subprocess.check_output("transport_bench"))
    print(f"\nTCP on loopback moves {rates['tcp'] / 1e9:.2f} GB/s")
    for way in ("push", "fetch"):
        what = f"a grpc lane's {way}, {rates[way] / 1e9:.2f} GB/s, / TCP"
        verdict(what, rates[way] / rates["tcp"], at_least=0.7)


def bench_idle(_: Path) -> None:
    print(f"\nPercent of a core, over {IDLE_S} s without trainers")
    for title, settings in (("with no job", {}), ("with a job that waits", {"job": "idle"})):
        with daemon() as (address, first), daemon(f"--join={address}") as (_address, second):
            config = {"optimizer": {"type": "Adam"}, "zerod": {"address": address, **settings}}
            zerod.initialize(model=nn.Linear(1024, 1024), config=config)[0].close()
            time.sleep(12)  # A new coordinator keeps time for one lease.
            before_s = {pid: cpu_s(pid) for pid in (first, second)}
            time.sleep(IDLE_S)
            for role, pid in (("the coordinator", first), ("another daemon", second)):
                percent = 100 * (cpu_s(pid) - before_s[pid]) / IDLE_S
                verdict(f"{role}, {title}", percent, at_most=NO_CPU_PERCENT)


if __name__ == "__main__":
    benches = {
        "tiny": bench_tiny,
        "tensors": bench_tensors,
        "transport": bench_transport,
        "idle": bench_idle,
    }
    run_on_disk(__doc__, "no space", ["torch", "deepspeed", "zerod"], benches)
