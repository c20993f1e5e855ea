"""The ranks that split one copy of the model."""

import random
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from zerod._base.logs import first_line
from zerod._launch.ranks import MAX_TIMEOUT_S, Launch
from zerod._launch.torch_nccl import group_arguments
from zerod.errors import ConfigError, Unavailable


class Mesh:
    """Every rank of the launch makes its own at the same time. All its ranks make each call."""

    def __init__(self, launch: Launch, size: int, device: torch.device, timeout_s: float) -> None:
        if not dist.is_initialized():
            raise ConfigError(
                "tensor parallelism needs torch.distributed: use a launcher, and leave out "
                "dist_init_required=False"
            )
        self.rank = launch.rank % size
        self.size = size
        self.launch_ranks = range(launch.rank - self.rank, launch.rank - self.rank + size)
        self._device = device
        if device.type != "cpu":
            torch.accelerator.set_device_index(device.index)
        timeout = timedelta(seconds=min(timeout_s, MAX_TIMEOUT_S))
        lazily = group_arguments(dist.get_backend(), device)
        groups: list[Any] = [  # Each rank takes part in making all.
            dist.new_group(list(range(first, first + size)), timeout, **lazily)
            for first in range(0, launch.world_size, size)
        ]
        self._group = groups[launch.rank // size]
        self.device_mesh = DeviceMesh.from_group(self._group, device.type)

    def any(self, is_true: bool) -> bool:
        return bool(self.exchange(torch.tensor([float(is_true)], dtype=torch.float64)).any())

    def exchange(self, own: torch.Tensor) -> torch.Tensor:
        """Returns every rank's tensor, stacked in main memory."""
        own = own.to(self._device)
        rows = [torch.empty_like(own) for _ in range(self.size)]
        try:
            dist.all_gather(rows, own, self._group)
        except RuntimeError as error:
            reason = first_line(error)
            raise Unavailable(f"the tensor-parallel group has ended: {reason}") from None
        return torch.stack(rows).cpu()

    def sync_random_state(self) -> None:
        """Copies the first rank's random state, since dropout must do the same on every rank."""
        version, words, gauss = random.getstate()
        random.setstate((version, tuple(self.exchange(torch.tensor(words))[0].tolist()), gauss))
        if (numpy := sys.modules.get("numpy")) is not None:  # Collators may draw from it.
            numpy.random.seed(int(self.exchange(torch.tensor([numpy.random.randint(2**31)]))[0]))
        torch.set_rng_state(self.exchange(torch.get_rng_state())[0].clone())
        if self._device.type != "cpu":
            module = torch.get_device_module(self._device)
            state = self.exchange(module.get_rng_state(self._device))[0].clone()
            module.set_rng_state(state, self._device)
