"""A hook on a model that keeps the engine out of its copies and out of torch.compile.

This module must keep its path: the files that `torch.save(model)` writes name `zerod._hook.Hook`.
"""

from collections.abc import Callable
from functools import partial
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


class UntracedHook(Hook):
    """It leaves a compiled graph whole, and so is not called where torch.compile traces it.

    That is within a compiled function that calls the model, but not in a model that is compiled
    itself, unless its class is one of PyTorch's own.
    """

    def __init__(self, call: Callable[..., None] | None = None) -> None:
        from torch._dynamo import eval_frame

        super().__init__(call)
        # Otherwise it would be compiled as a function of its own, to nothing.
        eval_frame.skip_code(UntracedHook.__call__.__code__)

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling():
            Hook.__call__(self, *args)

    def __deepcopy__(self, memo: object) -> "UntracedHook":
        return UntracedHook()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model loads without zerod: its hook returns the arguments as they are."""
        return partial, (dict.get, {})
