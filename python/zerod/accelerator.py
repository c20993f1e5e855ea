"""DeepSpeed's `get_accelerator()`: the kind of device that trainers compute on."""

import os
from typing import Any

import torch

__all__ = ["get_accelerator"]


def get_accelerator() -> Any:
    is_on_gpu = os.environ.get("ZEROD_DEVICE") != "cpu" and torch.cuda.is_available()
    return _Cuda() if is_on_gpu else _Cpu()


class _Device:
    def is_available(self) -> bool:
        return True

    def is_fp16_supported(self) -> bool:
        return True

    def memory_cached(self, device_index: int | None = None) -> int:
        return int(self.memory_reserved(device_index))

    def max_memory_cached(self, device_index: int | None = None) -> int:
        return int(self.max_memory_reserved(device_index))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"get_accelerator() has no {name} in zerod")


class _Cuda(_Device):
    """Attributes that it lacks are looked up on `torch.cuda`."""

    def device_name(self, device_index: int | None = None) -> str:
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(torch.cuda.current_device())

    def communication_backend_name(self) -> str:
        return "nccl"

    def total_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[1]

    def available_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[0]

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cuda, name)


class _Cpu(_Device):
    """Its memory statistics are those of the process's resident set."""

    def device_name(self, device_index: int | None = None) -> str:
        return "cpu"

    def current_device_name(self) -> str:
        return "cpu"

    def communication_backend_name(self) -> str:
        return "gloo"

    def current_device(self) -> int:
        return int(os.environ.get("LOCAL_RANK") or 0)

    def device_count(self) -> int:
        return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)

    def is_bf16_supported(self) -> bool:
        return True

    def manual_seed_all(self, seed: int) -> None:
        torch.manual_seed(seed)

    def memory_allocated(self, device_index: int | None = None) -> int:
        return _read_bytes("/proc/self/status", "VmRSS:")

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return _read_bytes("/proc/self/status", "VmHWM:")

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")

    def memory_stats(self, device_index: int | None = None) -> dict[str, int]:
        now, peak = self.memory_allocated(), self.max_memory_allocated()
        return {"allocated_bytes.all.current": now, "allocated_bytes.all.peak": peak}

    def total_memory(self, device_index: int | None = None) -> int:
        return _read_bytes("/proc/meminfo", "MemTotal:")

    def available_memory(self, device_index: int | None = None) -> int:
        return _read_bytes("/proc/meminfo", "MemAvailable:")

    def _needs_no_work(self, device_index: int | None = None) -> None:
        pass

    manual_seed = manual_seed_all
    memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated
    reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats
    set_device = synchronize = empty_cache = _needs_no_work


def _read_bytes(path: str, key: str) -> int:
    """The file gives KiB."""
    with open(path) as file:
        return next(int(line.split()[1]) for line in file if line.startswith(key)) * 1024
