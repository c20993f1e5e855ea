"""Makes PyTorch's NCCL groups connect at their first collective, and on the trainer's GPU.

The backend up to PyTorch 2.14 does so by itself. Its successor, ProcessGroupNCCL2, connects as it
is made, on a GPU that it infers from the rank: that blocks without heeding Ctrl-C, fails for ranks
that share a GPU, and may pick the wrong one. From 2.15 it serves the name "nccl", and from 2.16
it is also `dist.ProcessGroupNCCL`.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# At an error PyTorch would sleep for a minute, and end the process. Each group reads these once.
_TORCHS_OWN_HANDLING = [
    f"TORCH_NCCL_{name}"
    for name in (
        "ASYNC_ERROR_HANDLING",
        "DUMP_ON_TIMEOUT",
        "ENABLE_MONITORING",
        "WAIT_TIMEOUT_DUMP_MILSEC",
    )
]


def make_backend(device: torch.device, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """Makes a backend for a team, which handles errors itself."""
    kind: Any = dist.ProcessGroupNCCL
    options = kind.Options()
    options._timeout = timeout
    with _switched_off(_TORCHS_OWN_HANDLING):
        if not _is_the_only_backend_new():
            return kind(store, rank, size, options)
        options.lazy_init = True
        return kind(store, rank, size, options, device)


def start_default_group(backend: str, device: torch.device | None, **arguments: Any) -> None:
    """Calls `init_process_group`. Without a device, PyTorch takes that of the local rank."""
    lazily = group_arguments(backend, device)
    dist.init_process_group(backend, **arguments, **lazily)
    if lazily and not _is_the_only_backend_new():
        # In 2.15 a DeviceMesh takes a group that has a device for one that has connected.
        dist.distributed_c10d._get_default_group().bound_device_id = None


def group_arguments(backend: str, device: torch.device | None) -> dict[str, Any]:
    """Returns the arguments that make a new group of that backend connect lazily."""
    names = {part.split(":")[-1] for part in backend.lower().split(",")}
    if "nccl" not in names or not dist.is_nccl_available():
        return {}
    options: Any = dist.ProcessGroupNCCL.Options()
    is_new = hasattr(options, "lazy_init") and os.environ.get("TORCH_DIST_USE_NCCL2") != "0"
    if not is_new and not _is_the_only_backend_new():
        return {}  # A device would make the old one connect at once.
    options.lazy_init = True
    return {"pg_options": options, "device_id": device}


def _is_the_only_backend_new() -> bool:
    return dist.ProcessGroupNCCL is getattr(dist, "ProcessGroupNCCL2", None)


@contextmanager
def _switched_off(variables: list[str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(dict.fromkeys(variables, "0"))
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
