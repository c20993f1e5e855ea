"""DeepSpeed's `comm`. What is not defined here is `torch.distributed`'s."""

import os
from typing import Any

import torch.distributed as dist

from zerod._compat.startup import init_distributed
from zerod._launch.ranks import Launch

__all__ = ["get_local_rank", "get_rank", "get_world_size", "init_distributed", "is_initialized"]

is_initialized = dist.is_initialized


def get_rank(group: Any = None) -> int:
    return Launch.discover(os.environ).rank if group is None else dist.get_rank(group)


def get_world_size(group: Any = None) -> int:
    return Launch.discover(os.environ).world_size if group is None else dist.get_world_size(group)


def get_local_rank() -> int:
    return Launch.discover(os.environ).local_rank


def get_world_group() -> Any:
    return dist.group.WORLD


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(dist, name)
