"""Times zerod's mixed-precision AdamW step beside its peers and the memory's bandwidth.

The systems take turns step by step, because a shared host's bandwidth drifts within seconds. Each
peer is tried in several ways, and its very best counts. Times are medians. Bandwidth is
the best median of twelve loops that only move memory (read, copy, change in place), run once a
round with zerod's threads, pages and footprint. For the loops and the step alike, the bytes counted
are those loaded plus those stored. A run needs about 80 bytes of memory per parameter.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import torch

from optimizer_step_peers import MODES, DeepSpeedCpuAdam, Peer, TorchFused, Workload

TARGET_SPEEDUP = 2.3
TARGET_BANDWIDTH_SHARE = 0.85
# The push loads 2 and stores 2; the update loads 14 and stores 12.
BYTES_PER_PARAMETER = 30
TOLERANCE = 2**-8  # the peers' norms pass through bf16
SETTLE_S = 0.03  # OpenMP's idle threads spin for a while, which would slow the next system
PATTERN = 1_000_003
SAMPLE_STRIDE = 9_973
PEERS: dict[str, type[Peer]] = {
    "DeepSpeedCPUAdam": DeepSpeedCpuAdam,
    "PyTorch fused AdamW": TorchFused,
}


@dataclass(frozen=True)
class Result:
    """`master` and `model` hold every SAMPLE_STRIDE-th weight after the last step."""

    name: str
    step_s: float
    norm: float
    master: torch.Tensor
    model: torch.Tensor


def make_workload(parameters: int) -> Workload:
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(PATTERN, generator=generator)
    gradients = 0.01 * torch.randn(PATTERN, generator=generator)
    return Workload(parameters, weights, gradients.bfloat16())


class Zerod:
    """Drives optimizer_step_bench, which ends when its input closes."""

    def __init__(self, binary: Path, workload: Workload, threads: int, **choices: str) -> None:
        flags = {
            **choices,
            "parameters": workload.parameters,
            "pattern": PATTERN,
            "sample_stride": SAMPLE_STRIDE,
            "threads": threads,
            "lr": workload.lr,
            "eps": workload.eps,
            "weight_decay": workload.weight_decay,
            "max_norm": workload.max_norm,
        }
        self._process = subprocess.Popen(
            [binary.resolve(), *(f"--{name}={value}" for name, value in flags.items())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for pattern in (workload.weights, workload.gradients):
            self._send(pattern.view(torch.uint8).numpy().tobytes())

    def step(self) -> None:
        self._run(b"s")

    def measure_bandwidth(self) -> None:
        self._run(b"b")

    def finish(self) -> tuple[Result, dict[str, float]]:
        """Also returns the bytes per second of each loop that only moves memory."""
        output, _ = self._process.communicate()
        if self._process.returncode != 0:
            self._fail()
        report = json.loads(output)
        series = report["results"]
        result = Result(
            f"zerod ({report['simd']})",
            statistics.median(series["step_s"][len(MODES) :]),
            series["norm"][-1],
            torch.tensor(series["master"], dtype=torch.float32),
            torch.tensor(series["model"], dtype=torch.float32),
        )
        return result, {name: statistics.median(r[1:]) for name, r in report["bandwidth"].items()}

    def _send(self, data: bytes) -> None:
        assert self._process.stdin is not None
        try:
            self._process.stdin.write(data)
            self._process.stdin.flush()
        except BrokenPipeError:
            self._fail()

    def _run(self, command: bytes) -> None:
        assert self._process.stdout is not None
        self._send(command)
        if self._process.stdout.readline() != b"\n":
            self._fail()

    def _fail(self) -> NoReturn:
        self._process.kill()
        sys.exit(f"optimizer_step_bench failed with status {self._process.wait()}")


def take_turns(zerod: Zerod, workload: Workload, rounds: int) -> list[Result]:
    """Returns each peer's plain, whole and best tiled result.

    A round has one step per entry of MODES. An extra first round warms up.
    """
    peers = {name: kind(workload) for name, kind in PEERS.items()}
    step_s: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(1 + rounds):
        for mode in MODES:
            zerod.step()
            for name, peer in peers.items():
                start = time.perf_counter()
                peer.step(mode)
                step_s[name, mode].append(time.perf_counter() - start)
            time.sleep(SETTLE_S)
        zerod.measure_bandwidth()

    results = []
    for name, peer in peers.items():
        plain, whole, *tiled = (
            Result(
                f"{name}, {mode}",
                statistics.median(step_s[name, mode][1:]),
                peer.norm,
                peer.master[::SAMPLE_STRIDE].clone(),
                peer.model[::SAMPLE_STRIDE].float(),
            )
            for mode in MODES
        )
        results += [plain, whole, min(tiled, key=lambda result: result.step_s)]
    return results


def check_agreement(ours: Result, peer: Result, workload: Workload) -> None:
    start = workload.weights[torch.arange(0, workload.parameters, SAMPLE_STRIDE) % PATTERN]
    moved = torch.dist(ours.master, start)
    errors = {
        "norm": abs(peer.norm / ours.norm - 1),
        "weights' movement": float(torch.dist(peer.master, ours.master) / moved),
    }
    for what, error in errors.items():
        if not error <= TOLERANCE:
            sys.exit(f"{peer.name} and zerod disagree on the {what}: relative error {error:.1e}")
    for result in (ours, peer):
        if not torch.equal(result.model, result.master.bfloat16().float()):
            sys.exit(f"{result.name}: the bf16 weights are not the rounded fp32 weights")


def print_report(
    ours: Result, peers: list[Result], bandwidth: dict[str, float], parameters: int
) -> None:
    print(f"{'':40}{'step, ms':>10}{'M params/s':>12}{'time / zerod':>14}")
    for result in (ours, *peers):
        print(
            f"{result.name:40}{result.step_s * 1e3:10.1f}{parameters / result.step_s / 1e6:12.0f}"
            f"{result.step_s / ours.step_s:14.2f}"
        )
    loop = max(bandwidth, key=bandwidth.__getitem__)
    rate = BYTES_PER_PARAMETER * parameters / ours.step_s
    share = rate / bandwidth[loop]
    speedup = min(peer.step_s for peer in peers) / ours.step_s
    print("All results agree.")
    print(
        f"Speed: {speedup:.2f}x the fastest peer; "
        f"target {TARGET_SPEEDUP}x {'met' if speedup >= TARGET_SPEEDUP else 'NOT met'}"
    )
    print(
        f"Bandwidth: {rate / 1e9:.1f} of {bandwidth[loop] / 1e9:.1f} GB/s ({loop}), {share:.0%}; "
        f"target {TARGET_BANDWIDTH_SHARE:.0%} "
        f"{'met' if share >= TARGET_BANDWIDTH_SHARE else 'NOT met'}"
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--binary", type=Path, required=True, help="path of optimizer_step_bench")
    parser.add_argument("--parameters", type=positive, default=100_000_000)
    parser.add_argument("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=positive, default=9, help="timed steps in each way")
    args = parser.parse_args()
    if not args.binary.is_file():
        parser.error(f"{args.binary} does not exist; build with -DZEROD_BUILD_TESTS=ON")
    return args


def main() -> None:
    args = parse_arguments(__doc__)

    # DeepSpeed compiles its kernel on first use, with the ninja installed beside this Python.
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    torch.set_num_threads(args.threads)
    workload = make_workload(args.parameters)

    zerod = Zerod(args.binary, workload, args.threads)
    peers = take_turns(zerod, workload, args.rounds)
    ours, bandwidth = zerod.finish()
    for peer in peers:
        check_agreement(ours, peer, workload)
    print(f"Mixed-precision AdamW: {args.parameters:,} parameters, {args.threads} threads")
    print_report(ours, peers, bandwidth, args.parameters)


if __name__ == "__main__":
    main()
