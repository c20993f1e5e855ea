"""How a step's cost grows with the model and with the members, and the metadata of a huge job.

The load is the C++ client's, in fp32 over shm. `load_generator`, `metadata_size_bench` and `etcd`
must be on the PATH. The models have plain SGD, so that the largest fits in 11 GiB of memory.
"""

import json
import subprocess
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from statistics import median

from daemons import BIN, cpu_s, daemon, etcd, peak_bytes
from load import load
from trainers import run_on_disk, verdict

TENSOR_ELEMENTS = 10**7
SIZES = (10**8, 25 * 10**7, 5 * 10**8, 10**9)
MEMBERS = (4, 16, 64, 128, 256)
DAEMONS = 16
ROUNDS = 7
# What noise may add to a straight line.
LINEAR = 1.2


def model(address: str, size: int) -> AbstractContextManager[Callable[[int], float]]:
    return load(address, tensors=size // TENSOR_ELEMENTS, elements=TENSOR_ELEMENTS, sgd=True)


def bench_parameters(_: Path) -> None:
    print("\nEach size takes turns with a job of 100M parameters, so that drift cancels.")
    print(f"{'parameters':>12}{'step, s':>9}{'ns each':>9}{'/ at 100M':>11}{'bytes each':>12}")
    with (
        daemon("--memory=1GiB") as (small_address, small_pid),
        model(small_address, SIZES[0]) as small,
    ):
        for size in SIZES:
            with daemon("--memory=8GiB") as (address, pid), model(address, size) as large:
                pairs = [(large(1), small(size // SIZES[0])) for _ in range(ROUNDS)]
                bytes_each = peak_bytes(pid) / size
            step_s = median(ours for ours, _ in pairs)
            ratio = median(ours / theirs for ours, theirs in pairs) * SIZES[0] / size
            print(f"{size:12,}{step_s:9.3f}{step_s / size * 1e9:9.2f}", end="")
            print(f"{ratio:11.2f}{bytes_each:12.2f}")
        memory = bytes_each / (peak_bytes(small_pid) / SIZES[0])
    verdict("time for a parameter, 1B / 100M", ratio, at_most=LINEAR)
    verdict("the daemon's memory for a parameter, 1B / 100M", memory, at_most=LINEAR)


def bench_members(_: Path) -> None:
    print(f"\nThe coordinator holds no shard, and {DAEMONS} more daemons do.")
    print(f"{'members':>8}{'step, ms':>10}{'its CPU, ms a step':>20}{'us a member':>13}")
    with ExitStack() as stack:
        address, pid = stack.enter_context(daemon("--lease=60s"))
        for _each in range(DAEMONS):
            stack.enter_context(daemon(f"--join={address}", "--memory=8GiB", "--threads=1"))
        zeroctl = [str(BIN / "zeroctl"), f"--address={address}"]
        subprocess.run([*zeroctl, "drain", address], check=True, stdout=subprocess.DEVNULL)
        costs_s = {}
        for members in MEMBERS:
            with load(address, tensors=DAEMONS, elements=1 << 18, members=members) as take:
                (job,) = json.loads(subprocess.check_output([*zeroctl, "status", "--json"]))["jobs"]
                if (len(job["shards"]), len(job["trainers"])) != (DAEMONS, members):
                    raise RuntimeError(f"the job is not the one asked for: {job}")
                rounds = []
                for _round in range(ROUNDS):
                    before_s = cpu_s(pid)
                    rounds.append((take(30), (cpu_s(pid) - before_s) / 30))
            step_s, costs_s[members] = map(median, zip(*rounds, strict=True))
            print(f"{members:8}{step_s * 1e3:10.1f}{costs_s[members] * 1e3:20.2f}", end="")
            print(f"{costs_s[members] / members * 1e6:13.0f}")
    fewer, most = MEMBERS[-3], MEMBERS[-1]
    ratio = costs_s[most] / costs_s[fewer] * fewer / most
    verdict(f"its CPU for a member, at {most} / at {fewer}", ratio, at_most=LINEAR)


def bench_metadata(directory: Path) -> None:
    with etcd(directory) as address:
        time.sleep(3)  # Its election.
        sizes = json.loads(subprocess.check_output(["metadata_size_bench", f"--etcd={address}"]))
    print(
        f"\n{sizes['parameters']:,} parameters in {sizes['tensors']:,} tensors, with two copies on "
        f"{sizes['shards']} daemons. An etcd with default limits took it, and gave it back."
    )
    for what in ("creation", "step"):
        print(f"  {what}: {sizes[f'{what}_bytes']:,} bytes, {sizes[f'{what}_s']:.3f} s")


if __name__ == "__main__":
    benches = {"parameters": bench_parameters, "members": bench_members, "metadata": bench_metadata}
    run_on_disk(__doc__, "1 GB", ["zerod"], benches)
