"""Makes the GPUs of tests/emulator those of PyTorch and zerod, in this process."""

import ctypes
import warnings
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.dlpack import DLDeviceType

from zerod import _accelerator

TYPE = "emulated"
LIBRARIES = Path(_accelerator.__file__).parents[1] / "lib"
CUDA_AND_NCCL = str(LIBRARIES / "libgpu_emulator.so")
_COLLECTIVES = ("allreduce_", "allgather_", "_allgather_base_", "broadcast_", "barrier")
_COLLECTIVES += ("allgather_into_tensor_coalesced_", "allreduce_coalesced_", "scatter_")
_ATEN, _C10D = torch.library.Library("aten", "IMPL"), torch.library.Library("c10d", "IMPL")


def install():
    torch.ops.load_library(LIBRARIES / "libtorch_device.so")
    torch.utils.rename_privateuse1_backend(TYPE)
    torch._register_device_module(TYPE, _device_module())
    torch.Tensor.__dlpack_device__ = _dlpack_device  # PyTorch's knows no renamed device.
    _accelerator._GPU_TYPE = TYPE
    torch.accelerator.empty_cache = lambda: None
    torch.cuda.cudart = _cudart
    dist.ProcessGroupNCCL = dist.ProcessGroupNCCL2 = _TeamBackend
    with warnings.catch_warnings(action="ignore"):  # That these replace PyTorch's own.
        _ATEN.impl("_has_compatible_shallow_copy_type", _may_assign, "CompositeImplicitAutograd")
        _let_gloo_stand_in_for_nccl()


def _device_module():
    """Random numbers come from the CPU's generator."""
    module = ModuleType(TYPE)
    vars(module).update(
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
        _sleep=lambda _: None,
    )
    return module


def _dlpack_device(tensor):
    kind = DLDeviceType.kDLCPU if tensor.is_cpu else DLDeviceType.kDLExtDev
    return kind, tensor.device.index or 0


def _may_assign(target, source):
    """As with CUDA, `target.data = source` may move it between main memory and a GPU."""
    return target.layout == source.layout and target.is_meta == source.is_meta


def _cudart():
    library = ctypes.CDLL(CUDA_AND_NCCL)
    library.cudaHostRegister.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint
    library.cudaHostUnregister.argtypes = (ctypes.c_void_p,)
    return library


class _TeamBackend:
    """Like ProcessGroupNCCL2, it is bound to a GPU, by default by its rank.

    Its collectives run on a stream of their own, behind the caller's.
    """

    Options = partial(SimpleNamespace, lazy_init=False)

    def __init__(self, store, rank, size, options, device_id=None):
        assert options.lazy_init, "it would connect with no deadline"
        gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        stream = torch.Stream(device_id or torch.device(TYPE, rank % 2))
        self.broadcast = partial(_TeamWork, gloo.broadcast, stream)
        self.reduce = partial(_TeamWork, gloo.reduce, stream)
        self.abort = gloo.abort


class _TeamWork:
    def __init__(self, collective, stream, values, rank):
        assert values.device == stream.device and values.is_contiguous()
        stream.wait_stream(torch.accelerator.current_stream())
        self._stream, self._values = stream, values
        self._on_cpu = torch.empty_like(values, device="cpu")
        with stream:
            self._on_cpu.copy_(values, non_blocking=True)
            values.copy_(self._on_cpu, non_blocking=True)  # So that a reader must wait.
        self._gloos = collective(self._on_cpu, rank)
        self.is_completed = self._gloos.is_completed

    def wait(self):
        self._gloos.wait()
        if (values := vars(self).pop("_values", None)) is not None:
            with self._stream:
                values.copy_(self._on_cpu, non_blocking=True)
        torch.accelerator.current_stream().wait_stream(self._stream)


def _let_gloo_stand_in_for_nccl():
    """In the default process group, and those made from it."""
    start = dist.init_process_group

    def start_gloo(kind, pg_options=None, device_id=None, **more):
        if kind == "nccl":
            assert pg_options.lazy_init, "it would connect ranks that may share a GPU"
            kind = f"cpu:gloo,{TYPE}:gloo"
        start(kind, **more)

    dist.init_process_group = start_gloo
    for name in _COLLECTIVES:
        _C10D.impl(name, partial(_on_cpu, getattr(torch.ops.c10d, name)), "PrivateUse1")


def _on_cpu(collective, *arguments):
    copies = tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments)
    result = collective(*copies)
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    for tensor, copy in zip(tree_leaves(arguments), tree_leaves(copies), strict=True):
        if isinstance(tensor, torch.Tensor):
            tensor.data.copy_(copy)
    return (arguments[0], result[-1]) if isinstance(result, tuple) else result
