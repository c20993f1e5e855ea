"""What DeepSpeed's scripts call before `initialize`."""

import argparse
import os
from datetime import timedelta

import torch.distributed as dist

from zerod._launch.ranks import Launch
from zerod._launch.torch_nccl import start_default_group
from zerod.accelerator import get_accelerator
from zerod.errors import ConfigError


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("zerod", "DeepSpeed's flags")
    group.add_argument(
        "--deepspeed", "--deepscale", action="store_true", help="for the script to read"
    )
    group.add_argument("--deepspeed_config", "--deepscale_config", help="the configuration file")
    return parser


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta = timedelta(minutes=30),
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts the default process group, if there is none. Without a launcher it has one rank."""
    if dist.is_initialized() or dist_init_required is False:
        return
    backend = dist_backend or get_accelerator().communication_backend_name()
    if init_method is not None or rank >= 0:
        if rank < 0 and init_method == "env://":
            Launch.discover(os.environ, distributed_port)
        start_default_group(
            backend,
            None,
            init_method=init_method,
            timeout=timeout,
            world_size=world_size,
            rank=rank,
        )
        return
    launch = Launch.discover(os.environ, distributed_port)
    if launch.world_size > 1 and not launch.has_store:
        raise ConfigError(
            f"WORLD_SIZE is {launch.world_size}, but MASTER_ADDR or MASTER_PORT is not set"
        )
    launch.start_process_group(backend, timeout.total_seconds())
    if launch.world_size == 1:  # Scripts go on to read these.
        for name, value in (("RANK", "0"), ("LOCAL_RANK", "0"), ("WORLD_SIZE", "1")):
            os.environ.setdefault(name, value)
