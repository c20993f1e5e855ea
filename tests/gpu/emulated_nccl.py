"""Stands in for PyTorch's NCCL backend on the emulated GPUs. Gloo moves the values.

The stand-in is of the same generation as the installed PyTorch's backend, and takes its real
options, so that `zerod._launch.torch_nccl` takes the branches that it would take on a GPU.
"""

from functools import partial

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

_COLLECTIVES = ("allreduce_", "allgather_", "_allgather_base_", "broadcast_", "barrier")
_COLLECTIVES += ("allgather_into_tensor_coalesced_", "allreduce_coalesced_", "scatter_")
_C10D = torch.library.Library("c10d", "IMPL")


def install(device_type):
    real = dist.ProcessGroupNCCL
    _TeamBackend.Options, _TeamBackend.device_type = real.Options, device_type
    if real is getattr(dist, "ProcessGroupNCCL2", None):
        dist.ProcessGroupNCCL = dist.ProcessGroupNCCL2 = _BoundTeamBackend
    else:
        dist.ProcessGroupNCCL = _TeamBackend
    _let_gloo_stand_in_for_nccl(device_type, has_lazy_init=hasattr(real.Options, "lazy_init"))


class _TeamBackend:
    """Like ProcessGroupNCCL up to PyTorch 2.15, it takes its GPU from its first collective.

    Its collectives run on a stream of their own, behind the caller's.
    """

    def __init__(self, store, rank, size, options):
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        self._stream = None

    def broadcast(self, values, root):
        return self._start(self._gloo.broadcast, {root: values})

    def allgather(self, outputs, inputs):
        """Like `reduce_scatter`, it takes uneven shares, and is done here only in place."""
        return self._start(self._gloo.broadcast, self._by_root(*outputs, *inputs))

    def reduce_scatter(self, outputs, inputs):
        return self._start(self._gloo.reduce, self._by_root(*inputs, *outputs))

    def abort(self):
        self._gloo.abort()

    def _by_root(self, shares, own):
        assert len(shares) == self._gloo.size() and own is shares[self._gloo.rank()]
        assert len({share.dtype for share in shares}) == 1
        assert all(map(len, shares)), "ProcessGroupNCCL2 takes empty tensors for one and the same"
        return dict(enumerate(shares))

    def _start(self, collective, by_root):
        (device,) = {values.device for values in by_root.values()}
        assert device.type == self.device_type
        if self._stream is None:
            self._stream = torch.Stream(device)
        return _TeamWork(collective, self._stream, by_root)


class _BoundTeamBackend(_TeamBackend):
    """Like ProcessGroupNCCL2, it is bound to a GPU as it is made, by default by its rank."""

    def __init__(self, store, rank, size, options, device_id=None):
        assert options.lazy_init, "it would connect with no deadline"
        super().__init__(store, rank, size, options)
        self._stream = torch.Stream(device_id or torch.device(self.device_type, rank % 2))


class _TeamWork:
    """A group of operations, one for each root."""

    def __init__(self, collective, stream, by_root):
        stream.wait_stream(torch.accelerator.current_stream())
        self._stream, self._copies, self._gloos = stream, [], []
        for root, values in by_root.items():
            assert values.device == stream.device and values.is_contiguous()
            on_cpu = torch.empty_like(values, device="cpu")
            with stream:
                on_cpu.copy_(values, non_blocking=True)
                values.copy_(on_cpu, non_blocking=True)  # So that a reader must wait.
            self._copies.append((values, on_cpu))
            self._gloos.append(collective(on_cpu, root))

    def is_completed(self):
        return all(work.is_completed() for work in self._gloos)

    def wait(self):
        for work in self._gloos:
            work.wait()
        while self._copies:
            values, on_cpu = self._copies.pop()
            with self._stream:
                values.copy_(on_cpu, non_blocking=True)
        torch.accelerator.current_stream().wait_stream(self._stream)


def _let_gloo_stand_in_for_nccl(device_type, has_lazy_init):
    """In the default process group, and those made from it."""
    start = dist.init_process_group

    def start_gloo(kind, pg_options=None, device_id=None, **more):
        if kind == "nccl":
            is_lazy = pg_options.lazy_init if has_lazy_init else device_id is None
            assert is_lazy, "it would connect ranks that may share a GPU"
            kind = f"cpu:gloo,{device_type}:gloo"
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
