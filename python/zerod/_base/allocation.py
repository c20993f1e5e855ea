"""Memory for tensors that come and go with every module."""

import ctypes
import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import torch

_MAPPED_BYTES = 1 << 17
_HUGE_PAGE_BYTES = 2 << 20
_LIBC = ctypes.CDLL(None)

# PyTorch's builds for the CPU alone lack it.
CAN_FORBID_ACCESS = hasattr(torch._C, "_set_storage_data_ptr_access_error_msg")


class Allocator:
    """Makes tensors whose main memory serves the next ones, or else goes back to the kernel.

    malloc would do neither: autograd's small allocations land between the freed blocks, and the
    heap grows to the size of the whole model. New memory costs more to fault in than to fill.

    It never has more memory than its tensors have needed at one time, but for a tensor's rounding.
    """

    def __init__(self, most_spare_bytes: float) -> None:
        self._most_spare_bytes = most_spare_bytes
        self._freed: deque[mmap.mmap] = deque()  # Any thread may drop a tensor.
        self._spare: list[mmap.mmap] = []
        self._spare_bytes = self._used_bytes = self._peak_bytes = 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        elements = math.prod(shape)
        size_bytes = elements * dtype.itemsize
        with torch.inference_mode(False):
            if device.type != "cpu" or size_bytes < _MAPPED_BYTES:
                return torch.empty(shape, dtype=dtype, device=device)
            view = memoryview(memory := self._take(size_bytes))
            weakref.finalize(view, self._freed.append, memory).atexit = False
            return torch.frombuffer(view, dtype=dtype, count=elements).view(shape)

    def trim(self, most_bytes: float = math.inf) -> None:
        """Returns the spare memory beyond the limit, or beyond `most_bytes`, the oldest first."""
        while self._freed:
            self._spare.append(memory := self._freed.popleft())
            self._used_bytes -= len(memory)
            self._spare_bytes += len(memory)
        while self._spare and self._spare_bytes > min(most_bytes, self._most_spare_bytes):
            self._spare_bytes -= len(self._spare.pop(0))

    def _take(self, size_bytes: int) -> mmap.mmap:
        self.trim()
        mapped_bytes = _mapped_bytes(size_bytes)
        for index, memory in enumerate(reversed(self._spare), 1):
            if len(memory) == mapped_bytes:
                del self._spare[-index]
                self._spare_bytes -= mapped_bytes
                self._used_bytes += mapped_bytes
                return memory
        self._used_bytes += mapped_bytes
        self._peak_bytes = max(self._peak_bytes, self._used_bytes)
        self.trim(self._peak_bytes - self._used_bytes)
        memory = mmap.mmap(-1, mapped_bytes, mmap.MAP_PRIVATE)
        if size_bytes >= _HUGE_PAGE_BYTES:
            with suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE, 0, size_bytes - size_bytes % _HUGE_PAGE_BYTES)
        return memory


def _mapped_bytes(size_bytes: int) -> int:
    """The kernel aligns a mapping only if it consists of whole huge pages."""
    return size_bytes + -size_bytes % (_HUGE_PAGE_BYTES if size_bytes >= _HUGE_PAGE_BYTES else 1)


def return_freed() -> None:
    """Returns to the kernel the memory that malloc still holds for freed tensors."""
    with suppress(AttributeError):  # Only glibc needs and has it.
        _LIBC.malloc_trim(0)


def forbid_access(tensor: torch.Tensor, message: str) -> None:
    """Makes every access to the tensor's storage raise this message, also from C++."""
    torch._C._set_storage_data_ptr_access_error_msg(torch._C._storage_id(tensor), message)  # type: ignore[attr-defined]
