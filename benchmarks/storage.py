"""Times the nvme tier and checkpoints, beside fio and DeepSpeed on the same disk.

The workload is that of training_step.py. Every time is the slower trainer's median. The disk's
rates are the best that fio reaches with O_DIRECT and blocks of 1 MiB, measured just before and
just after the runs that they are compared with.
"""

import json
import os
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

from daemons import daemon, peak_bytes
from trainers import LOSS_TOLERANCE, run_on_disk, run_trainers, verdict

MIB = 1 << 20
# A little under a quarter of the model's state: 124M parameters of 16 bytes.
TIGHT_BUDGET = "470MiB"
FIO_S = 4
BUCKETS = {"reduce_bucket_size": 40_000_000, "allgather_bucket_size": 40_000_000}


def disk_rate(directory: Path, mixed: bool) -> float:
    """Bytes a second, reads and writes together. Only writing alone syncs, as a save does."""
    rates = []
    # zerod's buffers are in huge pages, which can double a disk's rate, so fio's are too.
    environ = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    for engine, depth, order in (
        ("io_uring", 16, ""),
        ("io_uring", 32, "rand"),
        ("libaio", 64, ""),
    ):
        command = ["fio", "--name=disk", f"--filename={directory / 'fio'}", "--size=2G", "--bs=1M"]
        command += ["--direct=1", f"--ioengine={engine}", f"--iodepth={depth}", "--time_based"]
        command += [f"--rw={order}rw"] if mixed else [f"--rw={order}write", "--end_fsync=1"]
        command += [f"--runtime={FIO_S}", "--output-format=json"]
        fio = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environ)
        if fio.returncode == 0:  # io_uring may be blocked.
            job = json.loads(fio.stdout)["jobs"][0]
            rates.append(float(job["read"]["bw_bytes"] + job["write"]["bw_bytes"]))
    (directory / "fio").unlink(missing_ok=True)
    if not rates:
        sys.exit(f"fio failed: {fio.stderr}")
    return max(rates)


class Runner:
    """Exits if a run's losses are not those of the first."""

    def __init__(self) -> None:
        self._losses: list[float] = []

    def __call__(
        self, title: str, system: str, config: dict[str, Any], allocator: str, **options: Any
    ) -> list[Any]:
        print(f"  {title:58}", end="", flush=True)
        ranks = run_trainers("storage_worker.py", system, {"config": config, **options}, allocator)
        losses = [loss for rank in ranks for loss in rank["losses"]]
        self._losses = self._losses or losses
        if not all(abs(a - b) <= LOSS_TOLERANCE for a, b in zip(losses, self._losses, strict=True)):
            sys.exit(f"\nThe losses disagree: {losses}, but the first run's are {self._losses}")
        memory_bytes = sum(rank["memory_bytes"] for rank in ranks)
        if "daemon_pid" in options:
            memory_bytes += peak_bytes(options["daemon_pid"])
        print(f"{step_s(ranks):6.2f} s a step {memory_bytes / 2**30:6.2f} GiB", flush=True)
        return ranks


def step_s(ranks: list[Any]) -> float:
    return float(max(rank["step_s"] for rank in ranks))


def held_s(ranks: list[Any], kind: str) -> float:
    return float(max(statistics.median(save["held_s"] for save in rank[kind]) for rank in ranks))


def bench_nvme(run: Runner, directory: Path) -> None:
    print("\nThe nvme tier")
    offload = {"device": "nvme", "nvme_path": str(directory / "state")}
    peers = []
    for title, allocator, group, pipelined in (
        ("as it comes", "default", 10**9, False),
        ("pipelined", "tuned", 2 * 10**7, True),
    ):
        pipeline = {"pipeline_read": pipelined, "pipeline_write": pipelined, "buffer_count": 16}
        zero: dict[str, Any] = {"stage": 3, "sub_group_size": group}
        zero["reduce_bucket_size"] = 40_000_000
        zero |= {"offload_optimizer": offload | pipeline if pipelined else offload}
        aio = {"block_size": MIB, "queue_depth": 16}
        (directory / "state").mkdir(exist_ok=True)
        config = {"zero": zero, "aio": aio}
        peers.append(step_s(run(f"DeepSpeed ZeRO-3, {title}", "deepspeed", config, allocator)))

    ours = {"zero": {"stage": 2, "offload_optimizer": offload}}
    private = run("zerod, private daemon", "zerod", ours, "default")
    before = disk_rate(directory, mixed=True)
    with daemon("--memory", TIGHT_BUDGET, "--nvme-dir", offload["nvme_path"]) as (address, pid):
        tight_config = ours | {"zerod": {"address": address}}
        tight = run(
            f"zerod, --memory {TIGHT_BUDGET}", "zerod", tight_config, "default", daemon_pid=pid
        )
    after = disk_rate(directory, mixed=True)

    rate = min(rank["update_rate"] for rank in tight)
    print(
        f"  The update moves {tight[0]['update_bytes'] / MIB:.0f} MiB at {rate / MIB:.0f} MiB/s; "
        f"fio, mixed: {before / MIB:.0f} MiB/s before and {after / MIB:.0f} after."
    )
    ratio = rate / statistics.mean([before, after])
    verdict("update's rate / fio's", ratio, at_least=0.8)
    for title, ranks in (("private daemon", private), (f"--memory {TIGHT_BUDGET}", tight)):
        ratio = step_s(ranks) / min(peers)
        verdict(f"step / DeepSpeed's best, {title}", ratio, at_most=0.6)


def bench_saves(run: Runner, directory: Path) -> None:
    print("\nCheckpoints")
    saves = str(directory / "saves")
    peers = []
    for stage in (2, 3):
        config: dict[str, Any] = {"zero": {"stage": stage, **BUCKETS}}
        ranks = run(f"DeepSpeed ZeRO-{stage}", "deepspeed", config, "tuned", saves=saves)
        peers.append(held_s(ranks, "blocking"))
        print(f"    its save, which syncs nothing: {peers[-1]:.2f} s")

    before = disk_rate(directory, mixed=False)
    config = {"zero": {"stage": 2}}
    runs = {
        "a trainer writes": run("zerod, a trainer writes", "zerod", config, "default", saves=saves)
    }
    with daemon("--checkpoint-root", str(directory)) as (address, _):
        config |= {"zerod": {"address": address}}
        title = "the daemon writes"
        runs[title] = run(
            f"zerod, {title} (its memory not counted)", "zerod", config, "default", saves=saves
        )
    after = disk_rate(directory, mixed=False)
    print(f"  fio, writing: {before / MIB:.0f} MiB/s before and {after / MIB:.0f} after.")

    for title, ranks in runs.items():
        size, seconds = ranks[0]["blocking"][0]["bytes"], held_s(ranks, "blocking")
        following = zip(*(save["after_s"] for save in ranks[0]["beside"]), strict=True)
        slow_downs = ", ".join(f"{statistics.median(s) / step_s(ranks):.2f}x" for s in following)
        print(
            f"  When {title}: {size / MIB:.0f} MiB are durable in {seconds:.2f} s. wait=False "
            f"returns in {1000 * held_s(ranks, 'beside'):.0f} ms; the next steps take {slow_downs}."
        )
        ratio = size / seconds / statistics.mean([before, after])
        verdict("  blocking save's rate / fio's", ratio, at_least=0.7)
        ratio = held_s(ranks, "beside") / min(peers)
        verdict("  wait=False / DeepSpeed's fastest save", ratio, at_most=0.05)


def main() -> None:
    run = Runner()
    benches = {"nvme": partial(bench_nvme, run), "saves": partial(bench_saves, run)}
    run_on_disk(__doc__, "8 GiB", ["torch", "transformers", "deepspeed"], benches)


if __name__ == "__main__":
    main()
