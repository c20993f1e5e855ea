"""A hook on a model that keeps the engine out of its copies and out of torch.compile.

This module must keep its path: the files that `torch.save(model)` writes name `zerod._hook.Hook`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo


class Hook:
    """A copy of the model gets one that does nothing, and so no copy of the engine."""

    def __init__(self, call: Callable[..., None] | None = None) -> None:
        self._call = call

    @_disable_dynamo
    def __call__(self, *args: Any) -> None:
        if self._call is not None:
            with torch._C._DisableFuncTorch():  # The engine's own tensors are not transformed.
                self._call(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()
