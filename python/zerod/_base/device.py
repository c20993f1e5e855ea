"""The GPU that a trainer computes on, and its side streams.

On a CUDA GPU, which has a `cuda_ordinal`, the C++ client copies and polls by itself, and asks only
for `stream_handle`. On any other, as under ROCm, it goes through PyTorch's device-neutral calls
here, and has neither CUDA IPC, the nccl transport nor the gpu tier.
"""

import ctypes
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import torch
from torch import nn
from torch.utils.dlpack import from_dlpack

from zerod import _native
from zerod._base.logs import log
from zerod.errors import ConfigError, ZerodError

CPU = torch.device("cpu")
_GPU_TYPE = "cuda"  # ROCm's too.
_PORTABLE = 1  # cudaHostRegisterPortable, and HIP's

# An event is a call that returns whether the work queued before it has ended.
Event = Callable[[], bool]
# See `Accelerator.adopt`.
Adopt = Callable[[Iterable[torch.Tensor]], None]


def has_gpu() -> bool:
    return bool(torch.get_device_module(_GPU_TYPE).is_available())


def choose_device(model: nn.Module, on_gpu: bool, local_rank: int) -> torch.device:
    """Returns the GPU that the model is on, or else the rank's own, or else the CPU."""
    tensors = (*model.parameters(), *model.buffers())
    found = {t.device for t in tensors if not t.is_cpu and not t.is_meta}
    names = " and ".join(sorted(map(str, found)))
    if len(found) > 1:
        raise ConfigError(f"the model is on {names}; a trainer has one device")
    if any(device.type != _GPU_TYPE for device in found):
        raise ConfigError(f"the model is on {names}; trainers run on the CPU, CUDA or ROCm")
    if not on_gpu:
        if found:
            raise ConfigError(f'the model is on {names}, but zerod.device is "cpu"')
        return CPU
    index = found.pop().index if found else local_rank % torch.accelerator.device_count()
    return torch.device(_GPU_TYPE, index)


def _dlpack_device(device: torch.device) -> tuple[int, int]:
    """The type and the index that the capsules of this device's tensors carry.

    They are read from a capsule, since `__dlpack_device__` works them out by other rules.
    """
    capsule = torch.to_dlpack(torch.empty(0, device=device))  # type: ignore[attr-defined]
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    # In a DLTensor they follow the pointer to the data.
    kind, index = (ctypes.c_int32 * 2).from_address(address + ctypes.sizeof(ctypes.c_void_p))
    return kind, index


class Accelerator:
    """Implements the C++ client's Device. Making one sets the thread's current device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.make_current()
        self.dlpack_device = _dlpack_device(device)
        self.cuda_ordinal: int | None = None
        self.uuid = self.pci_address = ""
        if torch.version.hip is None:
            try:
                self.uuid, self.cuda_ordinal = _native.cuda_uuid(device.index), device.index
                self.pci_address = _native.cuda_gpus()[device.index][1]
            except ZerodError as error:
                log.warning("the gpu tier, CUDA IPC and the nccl transport are off: %s", error)
        self._side_streams = [torch.Stream(device, priority=-1) for _ in range(2)]
        self._streams: list[torch.Stream] = []  # The last two streams that called `adopt`.

    @property
    def nccl_identity(self) -> str:
        """Identifies the GPU as NCCL does, which refuses two ranks on one. It may be empty."""
        return self.uuid and f"{self.uuid} {os.environ.get('NCCL_HOSTID', '')}"

    def current_stream(self) -> torch.Stream:
        return torch.accelerator.current_stream(self.device.index)

    def stream_handle(self) -> int:
        """Returns the current stream's cudaStream_t."""
        return int(torch.get_device_module(self.device).current_stream(self.device).cuda_stream)

    def set_stream(self, stream: torch.Stream) -> None:
        torch.accelerator.set_stream(stream)

    def make_current(self) -> None:
        """Sets this thread's device. A thread without one would make a context on GPU 0."""
        torch.accelerator.set_device_index(self.device.index)

    def adopt(self, tensors: Iterable[torch.Tensor]) -> None:
        """Lets the current stream use the tensors, whichever stream made or last used them."""
        stream = self.current_stream()
        if self._streams[-1:] != [stream]:
            self._streams = [*self._streams[-1:], stream]
            stream.wait_stream(self._streams[0])
        for tensor in tensors if len(self._streams) > 1 else ():
            tensor.record_stream(stream)

    def mark(self) -> Event:
        event = self.current_stream().record_event()

        def has_ended() -> bool:
            self.make_current()
            return event.query()

        return has_ended

    def start_copies(self, to_device: bool, pairs: list[tuple[object, object]]) -> Event:
        """Starts copying (target, source) pairs of DLPack capsules. A client thread calls it."""
        stream = self._side_streams[to_device]
        self.set_stream(stream)
        try:
            for target, source in pairs:
                from_dlpack(target).copy_(from_dlpack(source), non_blocking=True)
        except BaseException:
            stream.synchronize()
            raise
        return stream.record_event().query

    def pinning(self, address: int, size: int) -> tuple[Callable[[], object], Callable[[], object]]:
        """Returns a call that pins the memory and gives an error number, and one that unpins."""
        runtime = torch.cuda.cudart()

        def unpin() -> None:
            with suppress(RuntimeError):  # On a GPU that has failed, there is nothing to undo.
                self.make_current()
                runtime.cudaHostUnregister(address)

        return partial(runtime.cudaHostRegister, address, size, _PORTABLE), unpin

    def clear_error(self) -> None:
        """Clears a failed pin's error, which the next kernel launch would otherwise report."""
        with suppress(RuntimeError):
            torch.ones(1, device=self.device)
