"""A training step on one GPU: zerod at stage 2 beside plain PyTorch with fused AdamW.

Both train the same GPT-2 on the same tokens, with fp32 weights under bf16 autocast, and clip the
gradient. They take turns in one process. Only the end of a round waits for the GPU.
"""

import argparse
import copy
import gc
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import nn

import zerod
from gpt2 import SIZES, Gpt2

CASES = ["small:8:gpu", "small:32:gpu", "large:8:gpu", "small:8:cpu"]
PHASES = ("forward", "backward", "step")
WARM_UP_STEPS = 3
SEQUENCE_TOKENS = 1024
# Few enough that the loss falls within a few steps, so that a wrong update shows in it.
DISTINCT_TOKENS = 512
TARGET_RATIO = 1.05
LOSS_TOLERANCE = 0.02
CLIP = 1.0
ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
# It reads the weight, the gradient and two moments, and writes all but the gradient.
ADAMW_BYTES_PER_ELEMENT = 28
GIB = 2**30


@dataclass(frozen=True)
class Case:
    size: str
    sequences: int
    tier: str

    @staticmethod
    def parse(text: str) -> "Case":
        size, sequences, tier = text.split(":")
        if size not in SIZES or tier not in ("gpu", "cpu") or int(sequences) < 1:
            raise ValueError(text)
        return Case(size, int(sequences), tier)

    def __str__(self) -> str:
        return f"GPT-2 {self.size}, {self.sequences}x{SEQUENCE_TOKENS} tokens, {self.tier} tier"


class Mark:
    """Now, on the host's clock and in the current stream."""

    def __init__(self) -> None:
        self.event = torch.cuda.Event(enable_timing=True)
        self.event.record()
        self.time_s = time.perf_counter()


@dataclass
class System:
    name: str
    forward: nn.Module
    backward: Callable[[torch.Tensor], object]
    step: Callable[[], object]
    loss: float = float("nan")
    # What PyTorch's allocator holds for it between steps, and the most that a step adds.
    resident_bytes: int = 0
    transient_bytes: int = 0
    rounds_ms: list[float] = field(default_factory=list)
    marks: list[list[Mark]] = field(default_factory=list)

    def train(self, batches: torch.Tensor) -> None:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before_bytes, began_s = torch.cuda.memory_allocated(), time.perf_counter()
        for tokens in batches:
            marks = [Mark()]
            with torch.autocast("cuda", torch.bfloat16):
                loss = self.forward(tokens)
            marks.append(Mark())
            self.backward(loss)
            marks.append(Mark())
            self.step()
            self.marks.append([*marks, Mark()])
        torch.cuda.synchronize()
        self.rounds_ms.append((time.perf_counter() - began_s) * 1e3 / len(batches))
        self.loss = float(loss.detach())
        self.transient_bytes = torch.cuda.max_memory_allocated() - before_bytes

    def warm_up(self, batches: torch.Tensor, others_bytes: int) -> None:
        self.train(batches)
        self.resident_bytes = torch.cuda.memory_allocated() - others_bytes
        self.rounds_ms.clear()
        self.marks.clear()

    def phases_ms(self, between: Callable[[Mark, Mark], float]) -> str:
        return "/".join(
            f"{statistics.median(between(m[i], m[i + 1]) for m in self.marks):.1f}"
            for i in range(len(PHASES))
        )

    def __str__(self) -> str:
        host = self.phases_ms(lambda a, b: (b.time_s - a.time_s) * 1e3)
        stream = self.phases_ms(lambda a, b: a.event.elapsed_time(b.event))
        return (
            f"{self.name:8}{statistics.median(self.rounds_ms):7.1f} ms  host {host}  "
            f"stream {stream}  peak {(self.resident_bytes + self.transient_bytes) / GIB:.1f} GiB  "
            f"loss {self.loss:.4f}"
        )


def pytorch_system(model: nn.Module) -> System:
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, fused=True, **ADAMW)

    def step() -> None:
        nn.utils.clip_grad_norm_(parameters, CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return System("PyTorch", model, torch.Tensor.backward, step)


def zerod_engine(model: nn.Module, tier: str, gpu_memory: str | None) -> zerod.Engine:
    offload = {"offload_optimizer": {"device": "cpu"}} if tier == "cpu" else {}
    config = {
        "gradient_clipping": CLIP,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": {"stage": 2, **offload},
        "zerod": {"step_timeout_s": 20} | ({"gpu_memory": gpu_memory} if gpu_memory else {}),
    }
    return zerod.initialize(model=model, config=config)[0]


def build(size: str) -> nn.Module:
    with torch.device("cuda"):
        return Gpt2(SIZES[size])


def compare(case: Case, options: argparse.Namespace) -> bool:
    """Returns whether the state was where the case asks, and the losses agree."""
    shape = (WARM_UP_STEPS + options.rounds * options.steps, case.sequences, SEQUENCE_TOKENS + 1)
    torch.manual_seed(0)
    batches = torch.randint(DISTINCT_TOKENS, shape, device="cuda")
    warm_up, timed = batches[:WARM_UP_STEPS], batches[WARM_UP_STEPS:]

    others_bytes = torch.cuda.memory_allocated()
    peer = pytorch_system(build(case.size))
    engine = zerod_engine(copy.deepcopy(peer.forward), case.tier, options.gpu_memory)
    try:
        ours = System("zerod", engine, engine.backward, engine.step)
        peer_bytes = sum(parameter.nbytes for parameter in peer.forward.parameters())
        ours.warm_up(warm_up, others_bytes + peer_bytes)
        peer.warm_up(warm_up, others_bytes + ours.resident_bytes)
        for index, some in enumerate(timed.split(options.steps)):
            for system in (peer, ours) if index % 2 == 0 else (ours, peer):
                system.train(some)
        admission: Any = engine._connection.trainer.admission
    finally:
        engine.close()

    ratios = [a / b for a, b in zip(ours.rounds_ms, peer.rounds_ms, strict=True)]
    disagreement = abs(ours.loss / peer.loss - 1)
    (shard,) = admission.shards
    ratio = statistics.median(ratios)
    verdict = f"; the target is {TARGET_RATIO}: {'met' if ratio <= TARGET_RATIO else 'missed'}"
    print(
        f"{case}: {ratio:.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
        + (verdict if case.tier == "gpu" else "")
    )
    print(f"  {peer}\n  {ours}")
    print(
        f"  the daemon: {admission.tier.name} tier over {shard.transport.name}"
        f"{'+ipc' if shard.uses_ipc else ''}, {shard.gpu_bytes / GIB:.1f} GiB of state on the GPU; "
        f"the losses differ by {disagreement:.2%}"
    )
    return admission.tier.name == case.tier and disagreement < LOSS_TOLERANCE


def time_fused_adamw(repeats: int = 20) -> None:
    parameters = list(build("small").parameters())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(parameters, fused=True, **ADAMW)

    def clip_and_step() -> None:
        nn.utils.clip_grad_norm_(parameters, CLIP, foreach=True)
        optimizer.step()

    def median_ms(work: Callable[[], object]) -> float:
        work()
        # The host queues everything meanwhile, so that its own time does not count.
        torch.cuda._sleep(200_000_000)
        marks = [Mark()]
        for _ in range(repeats):
            work()
            marks.append(Mark())
        torch.cuda.synchronize()
        return float(statistics.median(a.event.elapsed_time(b.event) for a, b in pairwise(marks)))

    elements = sum(parameter.numel() for parameter in parameters)
    alone_ms = median_ms(optimizer.step)
    print(
        f"PyTorch's fused AdamW on {elements:,} elements: {alone_ms:.3f} ms "
        f"({elements * ADAMW_BYTES_PER_ELEMENT / alone_ms / 1e6:.0f} GB/s); "
        f"with clip_grad_norm_ {median_ms(clip_and_step):.3f} ms"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cases",
        nargs="+",
        type=Case.parse,
        default=[Case.parse(case) for case in CASES],
        metavar="SIZE:SEQUENCES:TIER",
        help=f"SIZE is one of {', '.join(SIZES)}, and TIER gpu or cpu [{' '.join(CASES)}]",
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=4, help="in a round")
    parser.add_argument("--gpu-memory", metavar="SIZE", help="zerod.gpu_memory")
    options = parser.parse_args()
    if min(options.rounds, options.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")
    if not torch.cuda.is_available():
        sys.exit("there is no CUDA GPU")

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, zerod {zerod.__version__}")
    time_fused_adamw()
    print(
        f"zerod's step time over PyTorch's: the median and range of {options.rounds} rounds. "
        f"host, stream: ms in {'/'.join(PHASES)}. peak: in the trainer."
    )
    failed = []
    for case in options.cases:
        gc.collect()
        torch.cuda.empty_cache()
        try:
            if not compare(case, options):
                failed.append(f"{case}: another tier was used, or the losses differ")
        except (zerod.ZerodError, torch.OutOfMemoryError) as error:
            failed.append(f"{case}: {error}")
    for failure in failed:
        print(f"FAILED {failure}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
