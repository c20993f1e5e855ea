"""Weights that are on their way while the script goes on, and what makes their users wait.

Until its values have come, a tensor has a class of ours, which sees every PyTorch call on it. Its
module has a hook as well, for extensions that read the memory without such a call. For the uses
that pass by both, it has no memory meanwhile, and they raise. A tensor whose memory the script
holds in another way, as through a view, does not arrive late.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from traceback import walk_stack
from typing import Any

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from zerod._base.allocation import CAN_FORBID_ACCESS, forbid_access
from zerod._base.grouping import cut
from zerod._client.membership import Membership
from zerod._client.transfers import Transfers
from zerod._hook import Hook
from zerod._model.backing import count_users
from zerod._model.tensors import JobTensor, is_plain
from zerod.errors import ZerodError

# Smaller tensors share a fetch, so that they share its round trip.
_FETCH_BYTES = 1 << 20

_PROPERTIES = (
    "device",
    "dtype",
    "grad",
    "is_cpu",
    "is_cuda",
    "is_meta",
    "layout",
    "requires_grad",
    "shape",
)
_NEEDS_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    torch.Tensor.grad.__set__,  # type: ignore[union-attr]
    torch.Tensor.is_floating_point,
    torch.Tensor.numel,
    torch.Tensor.size,
}

# In evaluation these take another path if a weight below them has a class of ours, or a hook.
_WITH_FAST_PATH = nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer

# By the `id` of a tensor that is on its way: what waits for it.
_waits: dict[int, Callable[..., None]] = {}


class _Awaited(torch.Tensor):
    @classmethod
    @_disable_dynamo
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEEDS_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        # PyTorch may have found one in a container that it cannot flatten.
        for key in [id(x) for x in tree_leaves((args, kwargs)) if id(x) in _waits] or [*_waits]:
            _await(key)
        if func is torch.Tensor.detach and type(args[0]) is nn.Parameter and _is_making_one():
            return nn.Parameter(args[0])  # The result must have the weight's class.
        return func(*args, **(kwargs or {}))


class _AwaitedParameter(_Awaited, nn.Parameter):
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _await(id(self))
        return nn.Parameter.__deepcopy__(self, memo)


def _is_making_one() -> bool:
    """Whether the call comes from `nn.Parameter(weight)`."""
    return any(frame.f_code is nn.Parameter.__new__.__code__ for frame, _ in walk_stack(None))


def _await(key: int) -> None:
    if (wait := _waits.get(key)) is not None:
        wait()


def _await_before_fork() -> None:
    for wait in list(_waits.values()):
        with suppress(ZerodError):
            wait(recovers=False)


os.register_at_fork(before=_await_before_fork)


@dataclass(eq=False)
class _Fetch:
    values: dict[JobTensor, torch.Tensor]
    has_come: Callable[[], bool]  # It waits, and returns false if they were lost.
    hooks: list[RemovableHandle] = field(default_factory=list)
    memory: dict[JobTensor, torch.Tensor] = field(default_factory=dict)  # Taken from the `values`.


def can_arrive_late(value: torch.Tensor) -> bool:
    return CAN_FORBID_ACCESS and _can_guard(value) and not count_users(value)


def _can_guard(value: torch.Tensor) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and is_plain(value)


@lru_cache(maxsize=1 << 16)
def _without_memory(
    name: str, shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Returns a tensor of this form that raises when it is read."""
    size_bytes = shape.numel() * dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(0, device, size_bytes)
    strides = torch.empty(shape, device="meta").stride()
    with torch.inference_mode(False):
        empty = torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)
    forbid_access(
        empty,
        f"{name} was still on its way when this use of it began, which zerod.overlap_step cannot "
        "see; call engine.wait_for_weights() before it",
    )
    return empty


def is_compiled(model: nn.Module) -> bool:
    """Hooks would cut a compiled graph to pieces, and TorchScript would not see them."""
    return any(
        isinstance(module, torch.jit.ScriptModule)
        or module._compiled_call_impl is not None
        or "_orig_mod" in module._modules
        for module in model.modules()
    )


class Arrivals:
    """Guards the weights that are on their way. `on_loss` gets the ids of those that were lost.

    Any thread may wait. The training thread must do so before it uses the connection again.
    """

    def __init__(
        self,
        model: nn.Module,
        membership: Membership,
        transfers: Transfers,
        on_loss: Callable[[set[int]], None],
    ) -> None:
        self._model = model
        self.lock = membership.lock
        self._membership = membership
        self._transfers = transfers
        self._on_loss = on_loss
        self._fetches: deque[_Fetch] = deque()

    def start(self, tensors: list[JobTensor]) -> None:
        """Starts to fetch the tensors from the daemons, and guards them meanwhile."""
        groups = cut(tensors, lambda tensor: tensor.value().nbytes, _FETCH_BYTES)
        self.expect((group, self._start_fetch(group)) for group in groups)

    def expect(self, groups: Iterable[tuple[list[JobTensor], Callable[[], bool]]]) -> None:
        """Guards each group of tensors until its call, which waits for their values, is true."""
        for tensors, has_come in groups:
            self._guard(_Fetch({tensor: tensor.value() for tensor in tensors}, has_come))
        hook = Hook(lambda module, _: None if module.training else self.wait())
        for module in self._model.modules() if self._fetches else ():
            if isinstance(module, _WITH_FAST_PATH):
                self._fetches[-1].hooks.append(module.register_forward_pre_hook(hook, prepend=True))

    def wait(self, last: _Fetch | None = None, recovers: bool = True) -> None:
        """Waits for all fetches, or up to the `last`. The weights that do not come stay guarded."""
        resuming = nullcontext() if recovers else self._membership.without_resuming()
        with self.lock, resuming, torch._C._DisableFuncTorch():
            while self._fetches and (last is None or last in self._fetches):
                if self._has_come(self._fetches[0]):
                    self._release_first()
                elif recovers:
                    self.recover()
                else:
                    raise ZerodError("the job was lost before the last step's weights had arrived")

    def drop(self) -> set[int]:
        """Removes every guard without waiting. Returns the ids of those that had one."""
        ids = {tensor.id for fetch in self._fetches for tensor in fetch.values}
        while self._fetches:
            self._release_first()
        return ids

    def recover(self) -> None:
        """Treats all weights that are still guarded as lost, and has them fetched again."""
        lost = list(self._fetches)
        try:
            self._on_loss(self.drop())
        except BaseException:
            for fetch in lost:
                self._guard(fetch)
            raise

    def _start_fetch(self, tensors: list[JobTensor]) -> Callable[[], bool]:
        values = [(tensor.target, tensor.value()) for tensor in tensors]
        fetch = self._transfers.start_fetch(values, remember=True)
        return partial(self._transfers.await_fetch, fetch)

    def _has_come(self, fetch: _Fetch) -> bool:
        if not self._membership.usable:
            raise ZerodError(
                f"the new values of {next(iter(fetch.values)).name} had not arrived when the "
                "engine lost its job, and it has been closed since or this process has forked"
            )
        return fetch.has_come()

    def _guard(self, fetch: _Fetch) -> None:
        self._fetches.append(fetch)
        wait = partial(self.wait, fetch)
        for tensor, value in fetch.values.items():
            if not _can_guard(value):
                continue
            _waits[id(value)] = wait
            if CAN_FORBID_ACCESS:
                fetch.memory[tensor] = value.data
                value.data = _without_memory(tensor.name, value.shape, value.dtype, value.device)
            value.__class__ = _AwaitedParameter if isinstance(value, nn.Parameter) else _Awaited
        hook = Hook(lambda *_: wait())
        for owner in {each for t in fetch.values for each in (t.owner, *t.co_owners)}:
            # The model's own first hook tells whether the team takes part in this pass.
            is_first = owner is not self._model
            fetch.hooks.append(owner.register_forward_pre_hook(hook, prepend=is_first))

    def _release_first(self) -> None:
        fetch = self._fetches[0]
        with torch._C.DisableTorchFunctionSubclass():
            for tensor, memory in fetch.memory.items():
                fetch.values[tensor].data = memory
        fetch.memory.clear()
        for value in fetch.values.values():
            if type(value) in (_Awaited, _AwaitedParameter):
                value.__class__ = nn.Parameter if isinstance(value, nn.Parameter) else torch.Tensor
            _waits.pop(id(value), None)
        while fetch.hooks:
            fetch.hooks.pop().remove()
        self._fetches.popleft()
