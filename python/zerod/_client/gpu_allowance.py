"""How much of a trainer's GPU the job's state may take, where no budget was set.

Nobody knows what a model's activations need until it has run. So the state starts with no more of
the GPU than an optimizer in this process would hold, and the rest waits in main memory. From the
second step on it gets whatever the steps have left free, less a margin, and gives some back if they
come to need more.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType
from typing import ClassVar
from weakref import WeakSet

import torch

from zerod._base.device import Accelerator
from zerod._base.logs import log
from zerod._config import Config, Stage3
from zerod._model.lazy import backing_of
from zerod._model.tensors import JobTensor
from zerod._native import Kind, Shard, StatePrecision, Tier, format_bytes, shard_footprint

# The first step sets up what later ones do not: CUDA graphs, or a second engine's pass.
_FIRST_REVIEW = 2
_FP32_BYTES = 4
# The daemon's CUDA context, and gradients on their way.
_FIXED_OVERHEAD_BYTES = 1 << 30
_MOST_BUFFER_BYTES = 1 << 30
# A job that starts with no room on any GPU would get the cpu tier, and stay there.
_LEAST_BYTES = 32 << 20


def least_released_elements(tensors: Sequence[JobTensor], limits: Stage3 | None) -> int:
    """Returns the least size of a frozen weight that a lone trainer releases, or 0 for none."""
    if limits is None or limits.persistence_threshold is None:
        return 0
    kept = [
        tensor.shape.numel()
        for tensor in tensors
        if tensor.kind is Kind.FROZEN and (tensor.must_stay or not tensor.can_become_lazy)
    ]
    return min(max([limits.persistence_threshold, *kept]) + 1, 2**62)


class GpuAllowance:
    # This process's allowances. Engines on one GPU must not count on the same free memory.
    _all: ClassVar[WeakSet["GpuAllowance"]] = WeakSet()

    def __init__(
        self,
        accelerator: Accelerator,
        tensors: Sequence[JobTensor],
        config: Config,
        rule: tuple[str, list[str]],
        least_released: int,
    ) -> None:
        """Make it before the model goes to the GPU. `rule` is the one with the most slots."""
        self._device, self.uuid = accelerator.device, accelerator.uuid
        self._memory = torch.get_device_module(self._device)
        self._total_bytes: int = self._memory.mem_get_info(self._device)[1]
        self._config, self._rule, self._least_released = config, rule, least_released
        self._told_overflow_bytes = 0
        self.start(tensors, ())
        self._all.add(self)
        with suppress(RuntimeError):  # An allocator of the script's own may keep no statistics.
            # An earlier model's peak says nothing about this one. DeepSpeed resets it here too.
            self._memory.reset_peak_memory_stats(self._device)

    def start(self, tensors: Sequence[JobTensor], shards: Sequence[Shard]) -> None:
        """Sets `size_bytes` for tensors whose steps have not been seen yet."""
        free_bytes = self._memory.mem_get_info(self._device)[0] + sum(self._own(shards))
        optimizer_bytes = released_bytes = 0
        for tensor in tensors:
            elements = tensor.shape.numel()
            if tensor.kind is Kind.FROZEN and 0 < self._least_released <= elements:
                released_bytes += _size_bytes(tensor)
            elif not _is_on_the_gpu(tensor):
                free_bytes -= _size_bytes(tensor)
            if tensor.kind is Kind.TRAINABLE:
                arrays = len(self._rule[1]) + (tensor.dtype != torch.float32)
                optimizer_bytes += elements * _FP32_BYTES * arrays
        overhead_bytes = _FIXED_OVERHEAD_BYTES + min(_MOST_BUFFER_BYTES, self._total_bytes // 32)
        # A small model's state is not worth a move.
        wanted_bytes = max(optimizer_bytes - overhead_bytes, self._total_bytes // 64, _LEAST_BYTES)
        first_bytes = max(min(wanted_bytes + released_bytes, free_bytes // 2), _LEAST_BYTES)
        self._most_bytes = self._share_bytes(tensors)
        self._first_bytes = min(first_bytes, self._most_bytes)
        self.size_bytes: int = self._first_bytes
        self._steps = self._peak_bytes = 0
        self.claim_bytes = 0  # By how much the state is about to grow, or shrink.

    def review(self, shards: Sequence[Shard]) -> None:
        """Adjusts `size_bytes` to the memory that steps need. Call it after the last backward."""
        step, own = self._steps + 1, self._own(shards)
        with suppress(RuntimeError):
            before = self._peak_bytes  # A script may reset PyTorch's.
            self._peak_bytes = max(before, self._memory.max_memory_allocated(self._device))
            # Others may have come to the GPU or left it, which is looked for ever more rarely.
            is_due = self._peak_bytes > before or step.bit_count() == 1
            if own and is_due and step >= _FIRST_REVIEW:
                others = [each for each in self._all if each is not self and each.uuid == self.uuid]
                spare_bytes = spare_memory(
                    self._memory,
                    self._device,
                    self._peak_bytes,
                    claimed_bytes=sum(each.claim_bytes for each in others),
                    wants_more=any(shard.overflow_bytes for shard in shards),
                )
                fitting_bytes = min(max(own) + spare_bytes // len(own), self._most_bytes)
                self.size_bytes = max(self._first_bytes, fitting_bytes)
                self._claim(shards)

    def end_step(self, shards: Sequence[Shard]) -> None:
        self._steps += 1
        # Growth may have been put off. What has not shrunk by now never will.
        if self.claim_bytes:
            self._claim(shards)
            self.claim_bytes = max(self.claim_bytes, 0)

    def report(self, shards: Sequence[Shard]) -> None:
        """Logs how much state stays in main memory, if that has changed. Call it after a step."""
        overflow_bytes = sum(shard.overflow_bytes for shard in shards)
        if self._steps < _FIRST_REVIEW or overflow_bytes == self._told_overflow_bytes:
            return
        self._told_overflow_bytes = overflow_bytes
        on_gpus = format_bytes(sum(shard.gpu_bytes for shard in shards))
        if self.size_bytes == self._most_bytes:
            return log.info("%s of the job's state is on GPUs, as its ratio asks", on_gpus)
        if overflow_bytes == 0:
            return log.info("all %s of the job's state is now on GPUs", on_gpus)
        log.warning(
            "%s of the job's state does not fit on the GPUs, and is updated in main memory, which "
            "is slower. The GPUs hold %s of it. This trainer has needed up to %s of its GPU's %s, "
            "and %s is free now. Use smaller micro-batches or more GPUs, end other programs on the "
            "GPU, or set a larger budget with zerod.gpu_memory or the daemons' --gpu-memory",
            format_bytes(overflow_bytes),
            on_gpus,
            format_bytes(self._peak_bytes),
            format_bytes(self._total_bytes),
            format_bytes(self._memory.mem_get_info(self._device)[0]),
        )

    def close(self) -> None:
        self._all.discard(self)

    def _share_bytes(self, tensors: Sequence[JobTensor]) -> int:
        """Returns the most that `offload_optimizer.ratio` leaves to one GPU."""
        config = self._config
        if config.gpu_share == 1:
            return self._total_bytes
        elements: Counter[str] = Counter()
        for tensor in tensors:
            if tensor.kind is Kind.TRAINABLE:
                elements[str(tensor.dtype).removeprefix("torch.")] += tensor.shape.numel()
        state = *self._rule, StatePrecision[config.state], 0
        # The nvme tier has all of the state on disk, and nothing else.
        state_bytes = sum(
            shard_footprint(count, dtype, *state, Tier.nvme, 0).disk_bytes
            for dtype, count in elements.items()
            if count
        )
        return max(int(state_bytes * config.gpu_share / config.world_size), _LEAST_BYTES)

    def _own(self, shards: Sequence[Shard]) -> list[int]:
        """Returns the bytes of state on this GPU, for each daemon that uses it."""
        return [
            size_bytes
            for shard in shards
            for uuid, size_bytes in zip(shard.gpus, shard.bytes_on_gpus, strict=True)
            if uuid == self.uuid
        ]

    def _claim(self, shards: Sequence[Shard]) -> None:
        allowed_bytes = sum(self.size_bytes - size_bytes for size_bytes in self._own(shards))
        self.claim_bytes = min(allowed_bytes, sum(shard.overflow_bytes for shard in shards))


def spare_memory(
    memory: ModuleType, device: torch.device, peak_bytes: int, claimed_bytes: int, wants_more: bool
) -> int:
    """Returns how much a job's state may grow on a GPU, which is negative if it must shrink.

    `memory` is `torch.cuda`. Other jobs are about to take `claimed_bytes`.
    """
    free_bytes, total_bytes = memory.mem_get_info(device)
    slack_bytes = total_bytes // 32
    step_bytes = peak_bytes - memory.memory_allocated(device)
    # Later batches may be larger, and PyTorch's cache wastes some.
    margin_bytes = step_bytes // 2 + slack_bytes
    usable_bytes = free_bytes + memory.memory_reserved(device) - claimed_bytes
    spare_bytes: int = usable_bytes - peak_bytes - margin_bytes
    must_shrink = spare_bytes < -margin_bytes // 2
    # The daemon cannot use what lies in PyTorch's cache, and needs some room even to shrink.
    if must_shrink or (wants_more and spare_bytes > slack_bytes):
        memory.empty_cache()
        free_bytes = memory.mem_get_info(device)[0]
    if must_shrink:
        return spare_bytes
    # What is still reserved is in fragments or in CUDA graphs' pools, where a step may not fit.
    return max(0, int(free_bytes - claimed_bytes - step_bytes - margin_bytes))


def _size_bytes(tensor: JobTensor) -> int:
    return tensor.own_shape.numel() * tensor.dtype.itemsize


def _is_on_the_gpu(tensor: JobTensor) -> bool:
    value = tensor.value_as_found()
    return not value.is_cpu and backing_of(value) is None
