"""How much of the update and the transfers overlap_step hides, when compute takes no CPU.

As on a GPU, the host only waits for each layer: here it sleeps. One trainer has 48 layers of 2^21
parameters in fp32, with AdamW at stage 2. A step without sleeps or overlap is all update and
transfers; what overlap_step saves, over that, is the share that it hides. The runs take turns.
The same layers in bf16 show how much the daemon hides by computing weights ahead.
"""

import sys
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import nn

import zerod
from trainers import run_on_disk, verdict

LAYERS, ELEMENTS = 48, 1 << 21
ROUNDS, STEPS = 7, 5


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, weight: torch.Tensor, layer: Any) -> Any:
        context.layer = layer
        time.sleep(layer.forward_s)
        return hidden + weight[-1]

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        time.sleep(context.layer.backward_s)
        return gradients[0], context.layer.gradient.detach(), None


class Layer(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(ELEMENTS, dtype=dtype))
        self.gradient = torch.randn(ELEMENTS, dtype=dtype)
        self.forward_s = self.backward_s = 0.0

    def forward(self, hidden: torch.Tensor) -> Any:
        return Sleep.apply(hidden, self.weight, self)


class Run:
    def __init__(
        self, dtype: torch.dtype, zero: dict[str, Any], clip: float = 1, **settings: Any
    ) -> None:
        """`zero` and `settings` go into the sections "zero_optimization" and "zerod"."""
        torch.manual_seed(0)
        self._layers = [Layer(dtype) for _ in range(LAYERS)]
        config = {
            "gradient_clipping": clip,
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
            "zero_optimization": {"stage": 2, **zero},
            "zerod": {"device": "cpu", **settings},
        }
        self._engine, *_ = zerod.initialize(model=nn.Sequential(*self._layers), config=config)
        self.close = self._engine.close
        self.losses: list[float] = []

    def time(self, forward_s: float = 0, backward_s: float = 0, steps: int = STEPS) -> float:
        """The seconds of a step in the steady state."""
        for layer in self._layers:
            layer.forward_s, layer.backward_s = forward_s / LAYERS, backward_s / LAYERS
        ends_s = []
        for _ in range(1 + steps):
            # As in real training, no two steps have the same norm.
            self._layers[0].gradient[0] = 1000 + 8 * (len(self.losses) % 100)
            loss = self._engine(torch.zeros(()))
            self._engine.backward(loss)
            self._engine.step()
            self.losses.append(loss.item())
            ends_s.append(time.perf_counter())
        self._engine.wait_for_weights()
        return (ends_s[-1] - ends_s[0]) / steps


def compare(transport: str) -> None:
    make = partial(Run, torch.float32, {}, transport=transport)
    with closing(make()) as plain, closing(make(overlap_step=True)) as overlapped:
        for title, forward, backward in (("each pass", 1, 1), ("both together", 1 / 3, 2 / 3)):
            rounds = []
            for _ in range(ROUNDS):
                overlapped.time()
                work_s = plain.time()
                sleeps = forward * work_s, backward * work_s
                rounds.append((work_s, plain.time(*sleeps), overlapped.time(*sleeps)))
            work_s, plain_s, overlapped_s = map(median, zip(*rounds, strict=True))
            hidden = median((without - ours) / work for work, without, ours in rounds)
            print(
                f"\nOver {transport}, update and transfers take {work_s * 1e3:.0f} ms. With sleeps "
                f"as long in {title}, a step takes {plain_s * 1e3:.0f} ms, and "
                f"{overlapped_s * 1e3:.0f} ms with overlap_step."
            )
            verdict("hidden", hidden, at_least=0.8)
        if plain.losses != overlapped.losses:
            sys.exit("overlap_step changes the losses")


def bench_hidden(_: Path) -> None:
    """The sleeps last three times as long as a clipped step without them, a third in forward."""
    make = partial(Run, torch.bfloat16, {})
    with ExitStack() as stack:
        runs = {
            "no step clipped": make(clip=1e9),
            "every step clipped": make(),
            "every step clipped, with overlap_step": make(overlap_step=True),
        }
        for run in runs.values():
            stack.enter_context(closing(run))
        ratios: dict[str, list[float]] = {title: [] for title in runs}
        works_s = []
        for _round in range(ROUNDS):
            works_s.append(work_s := runs["every step clipped"].time())
            for title, run in runs.items():
                run.time(work_s, 2 * work_s, steps=2)
                ratios[title].append(run.time(work_s, 2 * work_s) / (3 * work_s))
    print(f"\nIn bf16, a step without sleeps takes {median(works_s) * 1e3:.0f} ms.")
    for title, own in ratios.items():
        if title == "every step clipped":
            print(f"  step / sleeps, {title}: {median(own):.3f}")
        else:
            verdict(f"step / sleeps, {title}", median(own), at_most=1.1)


def bench_overlap(_: Path) -> None:
    for transport in ("shm", "grpc"):
        compare(transport)


if __name__ == "__main__":
    torch.set_num_threads(1)
    benches = {"overlap": bench_overlap, "hidden": bench_hidden}
    run_on_disk(__doc__, "no space", ["torch", "zerod"], dict(benches))
