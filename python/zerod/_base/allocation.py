"""Memory for tensors that come and go with every module."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from contextlib import suppress

import torch

_MAPPED_BYTES = 1 << 17
_HUGE_PAGE_BYTES = 2 << 20
_LIBC = ctypes.CDLL(None)

# PyTorch's builds for the CPU alone lack it.
CAN_FORBID_ACCESS = hasattr(torch._C, "_set_storage_data_ptr_access_error_msg")


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Like `torch.empty`, but the memory is returned once the tensor is gone.

    malloc would not reuse it: autograd's small allocations land between the freed blocks, and the
    heap grows to the size of the whole model.
    """
    elements = math.prod(shape)
    size_bytes = elements * dtype.itemsize
    with torch.inference_mode(False):
        if device.type != "cpu" or size_bytes < _MAPPED_BYTES:
            return torch.empty(shape, dtype=dtype, device=device)
        if size_bytes >= _HUGE_PAGE_BYTES:  # The kernel aligns only whole huge pages.
            memory = mmap.mmap(-1, size_bytes + -size_bytes % _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
            with suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE, 0, size_bytes - size_bytes % _HUGE_PAGE_BYTES)
        else:
            memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
        return torch.frombuffer(memory, dtype=dtype, count=elements).view(shape)


def return_freed() -> None:
    """Returns to the kernel the memory that malloc still holds for freed tensors."""
    with suppress(AttributeError):  # Only glibc needs and has it.
        _LIBC.malloc_trim(0)


def forbid_access(tensor: torch.Tensor, message: str) -> None:
    """Makes every access to the tensor's storage raise this message, also from C++."""
    torch._C._set_storage_data_ptr_access_error_msg(torch._C._storage_id(tensor), message)  # type: ignore[attr-defined]
