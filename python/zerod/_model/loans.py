"""Keeps a lazy tensor's memory for as long as a script may use its address.

An address holds nothing alive, so something else must: the forward or backward call that asked for
it, or an entry of a state dict.
"""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from zerod._model.backing import Backing

_CALL_MODULE = nn.Module._call_impl.__code__
# peft compares the addresses of the embeddings, once it has merged an adapter.
_CALLS = "forward", "merge_and_unload"
_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__


@contextmanager
def unseen() -> Iterator[None]:
    """Hides zerod's own operators from torch.func and from modes, such as the compiler's."""
    with torch._C._DisableFuncTorch(), _disable_current_modes():
        yield


class Loan:
    """Exposes a backing's memory for as long as this object lives."""

    def __init__(self, backing: Backing, for_operator: bool) -> None:
        self.backing = backing
        with unseen():
            backing.expose(for_operator)
        weakref.finalize(self, _end, backing).atexit = False


def _end(backing: Backing) -> None:
    with unseen():
        backing.conceal()


def lend_to_call(backing: Backing) -> bool:
    """Exposes the memory until the innermost forward or backward call returns, if there is one.

    The loan is kept among that frame's variables. Unlike hooks on every module, this costs nothing
    where no address is asked for, cuts no compiled graph, and covers other modules' weights too.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and not _is_call(frame):
        frame = frame.f_back
    if frame is None:
        return False
    loans = frame.f_locals.setdefault("zerod loans", {})
    if backing not in loans:
        loans[backing] = Loan(backing, for_operator=True)
    return True


def _is_call(frame: FrameType) -> bool:
    """Whether it runs a module, an autograd.Function, or a hook that backward has called."""
    if frame.f_code is _CALL_MODULE or frame.f_code.co_name in _CALLS:
        return True
    if frame.f_back is None:  # On a GPU, backward has a thread of its own.
        return torch._C._current_graph_task_id() != -1
    return frame.f_back.f_code is _RUN_BACKWARD


class Entry:
    """What a tensor of a state dict shares with its views. Libraries that save it take its address.

    They do so for the whole model at once, to find tied weights. A GPU may have no room for that,
    so there the address is that of a copy in main memory.
    """

    def __init__(self) -> None:
        self._loan: Loan | None = None
        self._copy: torch.Tensor | None = None

    def memory(self, backing: Backing) -> torch.Tensor:
        if backing.device.type == "cpu":
            if self._loan is None or self._loan.backing is not backing:
                self._loan = Loan(backing, for_operator=False)
            assert backing.exposed is not None
            return backing.exposed
        values = backing.copy() if backing.exposed is None else backing.exposed
        if self._copy is None:
            self._copy = torch.empty_like(values, device="cpu")
        return self._copy.copy_(values)
