"""Makes the GPUs of tests/emulator those of PyTorch and zerod, in this process."""

import ctypes
import struct
import warnings
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

import emulated_nccl
from zerod._base import device as zerod_device

TYPE = "emulated"
LIBRARIES = Path(zerod_device.__file__).parents[2] / "lib"
CUDA_AND_NCCL = str(LIBRARIES / "libgpu_emulator.so")
_ATEN = torch.library.Library("aten", "IMPL")


def install():
    torch.ops.load_library(LIBRARIES / "libtorch_device.so")
    torch.utils.rename_privateuse1_backend(TYPE)
    torch._register_device_module(TYPE, _device_module())
    zerod_device._GPU_TYPE = TYPE
    torch.accelerator.empty_cache = lambda: None
    torch.cuda.cudart = _cudart
    with warnings.catch_warnings(action="ignore"):  # That these replace PyTorch's own.
        _ATEN.impl("_has_compatible_shallow_copy_type", _may_assign, "CompositeImplicitAutograd")
        emulated_nccl.install(TYPE)


def _device_module():
    """Random numbers come from the CPU's generator."""
    library = ctypes.CDLL(LIBRARIES / "libtorch_device.so")

    def ask(name, device=None):
        function = getattr(library, f"Emulated{name}")
        function.restype = ctypes.c_int64
        return function(_index(device))

    module = ModuleType(TYPE)
    vars(module).update(
        current_stream=lambda device: SimpleNamespace(cuda_stream=ask("CurrentStream", device)),
        mem_get_info=_free_and_total_bytes,
        memory_allocated=partial(ask, "AllocatedBytes"),
        memory_reserved=partial(ask, "AllocatedBytes"),  # Nothing is cached.
        max_memory_allocated=partial(ask, "PeakBytes"),
        reset_peak_memory_stats=partial(ask, "ResetPeak"),
        empty_cache=lambda: None,
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        device=torch.accelerator.device_index,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_device_properties=lambda _: SimpleNamespace(name="Emulated", uuid="e0e0e0e0-e0e0"),
        get_rng_state=lambda _=None: torch.get_rng_state(),
        set_rng_state=lambda state, _=None: torch.set_rng_state(state),
        manual_seed_all=lambda _: None,
        _is_in_bad_fork=lambda: False,
        _lazy_init=lambda: None,  # Without it, PyTorch 2.11 skips `accelerator.synchronize`.
        _sleep=lambda _: None,
    )
    return module


def count_memory(file, total_bytes):
    """Returns the variables with which processes share GPUs of that size."""
    file.write_bytes(struct.pack("3q", total_bytes, 0, 0))
    return {"EMULATED_GPU_MEMORY": str(file)}


def count_contexts():
    """That zerod's own code has made in this process."""
    return ctypes.CDLL(CUDA_AND_NCCL).EmulatedContexts()


def _index(device):
    index = getattr(device, "index", device)
    return torch.accelerator.current_device_index() if index is None else index


def _free_and_total_bytes(device=None):
    library, free, total = ctypes.CDLL(CUDA_AND_NCCL), ctypes.c_size_t(), ctypes.c_size_t()
    library.cudaSetDevice(_index(device))
    assert library.cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total)) == 0
    library.cuCtxSetCurrent(None)
    return free.value, total.value


def _may_assign(target, source):
    """As with CUDA, `target.data = source` may move it between main memory and a GPU."""
    return target.layout == source.layout and target.is_meta == source.is_meta


def _cudart():
    library = ctypes.CDLL(CUDA_AND_NCCL)
    library.cudaHostRegister.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint
    library.cudaHostUnregister.argtypes = (ctypes.c_void_p,)
    return library
