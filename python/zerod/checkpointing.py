"""DeepSpeed's activation checkpointing, by way of `torch.utils.checkpoint`."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils import checkpoint as torch_checkpoint

from zerod._config.reading import read

__all__ = ["checkpoint", "configure", "is_configured", "non_reentrant_checkpoint", "reset"]

# Whether a checkpoint's inputs wait in main memory. It is None until `configure` is called.
_saves_on_cpu: bool | None = None


def configure(
    mpu_: object,
    deepspeed_config: Any = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Only `checkpoint_in_cpu`, or the file's `cpu_checkpointing`, has an effect."""
    global _saves_on_cpu
    if checkpoint_in_cpu is None and deepspeed_config is not None:
        section = read(deepspeed_config).get("activation_checkpointing") or {}
        checkpoint_in_cpu = section.get("cpu_checkpointing")
    _saves_on_cpu = bool(checkpoint_in_cpu)


def is_configured() -> bool:
    return _saves_on_cpu is not None


def reset() -> None:
    """Frees the buffers that outlast a backward pass, of which there are none."""


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `function` now, and again in backward. A tuple of one output is unpacked."""
    outputs = non_reentrant_checkpoint(function, *args, **kwargs)
    if not isinstance(outputs, tuple | list):
        return outputs
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def non_reentrant_checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # PyTorch looks only at positional arguments for what to save, and for whose random state.
    def call(*values: Any) -> Any:
        return function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    on_cpu = torch.autograd.graph.save_on_cpu(pin_memory=torch.cuda.is_available())
    with on_cpu if _saves_on_cpu else nullcontext():
        return torch_checkpoint.checkpoint(call, *args, *kwargs.values(), use_reentrant=False)
