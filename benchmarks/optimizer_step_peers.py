"""The mixed-precision AdamW step, done with PyTorch's fused AdamW and with DeepSpeedCPUAdam.

A step takes bf16 gradients, finds their norm, clips, updates fp32 state and writes bf16 weights.
Every buffer is preallocated on huge pages, as zerod's are, and at its best each optimizer clips
and narrows inside its own kernel where it can.
"""

import contextlib
import math
import mmap
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils import clip_grad_norm_

TILES = (1 << 18, 1 << 19, 1 << 20, 1 << 21, 1 << 22)
PLAIN = "public API"
# The ways to run a step, by name, with the elements that each works on at a time.
MODES = {PLAIN: TILES[-1], "whole tensor": None} | {f"tiles of {t >> 10}Ki": t for t in TILES}


@dataclass(frozen=True)
class Workload:
    """`weights` (fp32) and `gradients` (bf16) are patterns that repeat over the model."""

    parameters: int
    weights: torch.Tensor
    gradients: torch.Tensor
    lr: float = 1e-3
    # Near a clipped gradient's size: with a tiny one Adam would hide a wrong clip.
    eps: float = 1e-4
    weight_decay: float = 0.1
    max_norm: float = 1.0


def huge_zeros(count: int, dtype: torch.dtype) -> torch.Tensor:
    memory = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).zero_()


def huge_repeat(pattern: torch.Tensor, count: int) -> torch.Tensor:
    result = huge_zeros(count, pattern.dtype)
    for part in result.split(len(pattern)):
        part.copy_(pattern[: len(part)])
    return result


@dataclass(frozen=True)
class Piece:
    """Views of one run of the model. `wide` is where its gradient goes as fp32."""

    gradient: torch.Tensor
    wide: torch.Tensor
    master: torch.Tensor
    exp_avg: torch.Tensor
    exp_avg_sq: torch.Tensor
    model: torch.Tensor


class Peer(ABC):
    """Runs each step in one of MODES.

    PLAIN is what a training script does: widen the gradients, clip_grad_norm_, optimizer.step(),
    narrow the weights. The others call the optimizer's kernel directly. Whole, the gradient is
    widened into a buffer of the model's size; tiled, into one that stays in cache, which moves the
    fewest bytes.
    """

    def __init__(self, workload: Workload) -> None:
        count = workload.parameters
        self.workload = workload
        self.master = huge_repeat(workload.weights, count)
        self.model = huge_zeros(count, torch.bfloat16)
        self.steps = 0
        self.norm = math.nan
        wide = huge_zeros(count, torch.float32)
        gradients = huge_repeat(workload.gradients, count)
        self._norm_parts = gradients.split(1 << 22)
        arrays = (
            gradients,
            self.master,
            huge_zeros(count, torch.float32),
            huge_zeros(count, torch.float32),
            self.model,
        )
        self._pieces = {}
        for mode, tile in MODES.items():
            splits = (array.split(tile or count) for array in (wide, *arrays))
            self._pieces[mode] = [
                Piece(gradient, own if mode == PLAIN else wide[: len(gradient)], *rest)
                for own, gradient, *rest in zip(*splits, strict=True)
            ]
        self._masters = [piece.master for piece in self._pieces[PLAIN]]
        self._plain = self._make_optimizer(
            self._masters, lr=workload.lr, eps=workload.eps, weight_decay=workload.weight_decay
        )

    def step(self, mode: str) -> None:
        """Leaves the gradient's norm in `norm`."""
        if mode == PLAIN:
            self._plain_step()
        else:
            self._kernel_step(self._pieces[mode])

    def _plain_step(self) -> None:
        for piece in self._pieces[PLAIN]:
            piece.master.grad = piece.wide.copy_(piece.gradient)
            self._plain.state[piece.master].update(
                step=self._count(self.steps), exp_avg=piece.exp_avg, exp_avg_sq=piece.exp_avg_sq
            )
        self.norm = float(clip_grad_norm_(self._masters, self.workload.max_norm, foreach=True))
        self._plain.step()
        self.steps += 1
        for piece in self._pieces[PLAIN]:
            piece.model.copy_(piece.master)

    def _kernel_step(self, pieces: list[Piece]) -> None:
        # The fastest norm that PyTorch has. Each part's sum is rounded to bf16.
        self.norm = math.sqrt(sum(float(torch.dot(part, part)) for part in self._norm_parts))
        clip = min(1.0, self.workload.max_norm / (self.norm + 1e-6))
        self.steps += 1
        for piece in pieces:
            piece.wide.copy_(piece.gradient)
            self._update(piece, clip)

    @abstractmethod
    def _make_optimizer(self, parameters: list[torch.Tensor], **settings: Any) -> Any: ...

    @abstractmethod
    def _count(self, steps: int) -> Any:
        """A step count as that optimizer keeps it."""

    @abstractmethod
    def _update(self, piece: Piece, clip: float) -> None: ...


class TorchFused(Peer):
    def _make_optimizer(self, parameters: list[torch.Tensor], **settings: Any) -> Any:
        return torch.optim.AdamW(parameters, fused=True, **settings)

    def _count(self, steps: int) -> Any:
        return torch.tensor(float(steps))

    def _update(self, piece: Piece, clip: float) -> None:
        torch._fused_adamw_(
            [piece.master],
            [piece.wide],
            [piece.exp_avg],
            [piece.exp_avg_sq],
            [],
            [self._count(self.steps)],
            lr=self.workload.lr,
            beta1=0.9,
            beta2=0.999,
            weight_decay=self.workload.weight_decay,
            eps=self.workload.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=torch.tensor(1 / clip),
        )
        piece.model.copy_(piece.master)


class DeepSpeedCpuAdam(Peer):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._optimizer = self._make_optimizer([self.master])
        self._kernels = self._optimizer.ds_opt_adam
        self._fuses = hasattr(self._optimizer, "copy_supported") and (
            self._optimizer.copy_supported()
        )
        self._scales = hasattr(self._optimizer, "grad_scale_supported") and (
            self._optimizer.grad_scale_supported()
        )

    def _make_optimizer(self, parameters: list[torch.Tensor], **settings: Any) -> Any:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        return DeepSpeedCPUAdam(parameters, adamw_mode=True, **settings)

    def _count(self, steps: int) -> Any:
        return steps

    def _update(self, piece: Piece, clip: float) -> None:
        work = self.workload
        settings = (work.lr, 0.9, 0.999, work.eps, work.weight_decay, True)
        state = (piece.master, piece.wide, piece.exp_avg, piece.exp_avg_sq)
        arguments = (self._optimizer.opt_id, self.steps, *settings, *state)
        if self._fuses:
            self._kernels.adam_update_scaled_copy(*arguments, clip, piece.model)
            return
        if self._scales:
            self._kernels.adam_update_scaled(*arguments, clip)
        else:
            piece.wide.mul_(clip)
            self._kernels.adam_update(*arguments)
        piece.model.copy_(piece.master)
