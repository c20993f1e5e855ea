"""Starts the trainers of a benchmark's run, and gives it a command line."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

LAUNCH_TIMEOUT_S = 1800
LOSS_TOLERANCE = 1e-3

ALLOCATORS = {
    "default": {},
    # Keeps freed memory, which saves the page faults of getting it back.
    "tuned": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)},
    # Returns freed memory, but gets it back in huge pages.
    "huge-page": {"THP_MEM_ALLOC_ENABLE": "1"},
}


def environment(allocator: str, on_gpu: bool = False) -> dict[str, str]:
    """On the CPU a trainer has one thread. Beside a GPU, each library chooses how many it uses."""
    ours = ("MALLOC_", "THP_", "ZEROD_", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    return {
        **inherited,
        **ALLOCATORS[allocator],
        # DeepSpeed looks there for ninja.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "GLOO_SOCKET_IFNAME": "lo",
        **({"NCCL_SOCKET_IFNAME": "lo"} if on_gpu else on_cpu),
    }


def run_trainers(
    worker: str,
    system: str,
    options: dict[str, Any],
    allocator: str,
    trainers: int = 2,
    restarts: int = 0,
    prefix: Sequence[str] = (),
) -> list[Any]:
    """Returns each rank's result, or exits with their output. `prefix` runs the launcher."""
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile() as log:
        command = [*prefix, sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr=127.0.0.1", f"--nproc-per-node={trainers}"]
        command += [f"--max-restarts={restarts}", f"--log-dir={directory}"]
        command += [str(Path(__file__).with_name(worker))]
        command += [system, json.dumps(options), directory]
        env = environment(allocator)
        if restarts:  # The agent's own store would keep the dead trainers' addresses.
            env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        with subprocess.Popen(command, env=env, stdout=log, stderr=log) as torchrun:
            try:
                failure = "failed" if torchrun.wait(LAUNCH_TIMEOUT_S) else None
            except subprocess.TimeoutExpired:
                failure = f"took over {LAUNCH_TIMEOUT_S} s"
            finally:
                torchrun.terminate()  # Unlike SIGKILL, this lets it stop its trainers.
        if failure:
            log.seek(0)
            sys.exit(f"{log.read().decode(errors='replace')}\n{system} {options} {failure}")
        return [json.loads(Path(directory, f"{i}.json").read_text()) for i in range(trainers)]


def print_versions(*packages: str) -> None:
    try:
        versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    except metadata.PackageNotFoundError as error:
        sys.exit(f"{error.name} is not installed; run: pip install '.[bench]'")
    print(f"{len(os.sched_getaffinity(0))} cores, {versions}")


def against_target(what: str, ratio: float, at_most: float = math.inf, at_least: float = 0) -> str:
    target = f"at least {at_least}" if at_least else f"at most {at_most}"
    outcome = "met" if at_least <= ratio <= at_most else "missed"
    return f"{what}: {ratio:.3f} (target {target}: {outcome})"


def verdict(what: str, ratio: float, at_most: float = math.inf, at_least: float = 0) -> None:
    print(f"  {against_target(what, ratio, at_most, at_least)}")


def run_on_disk(
    description: str, space: str, packages: list[str], benches: Mapping[str, Callable[[Path], None]]
) -> None:
    """The command line of benchmarks that each work in a temporary directory."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--directory", default="build", help=f"on the disk to use; needs {space}")
    parser.add_argument("--only", choices=list(benches))
    arguments = parser.parse_args()
    print_versions(*packages)
    for name, bench in benches.items():
        if arguments.only in (None, name):
            with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
                try:
                    bench(Path(directory).resolve())
                except KeyboardInterrupt:
                    sys.exit(130)
