"""Finds the end of a `loss.backward()` that the script has called itself."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch.autograd import Variable


def surround_backward(
    context: AbstractContextManager[Any], on_success: Callable[[], None], may_end_early: bool
) -> None:
    """From within a backward pass, enters `context` until that pass ends. `on_success` follows.

    If the pass raises, `context` ends as usual if it `may_end_early`, and otherwise with an error.
    """
    stack = ExitStack()
    stack.enter_context(context)

    def end() -> None:
        stack.close()
        on_success()

    def fail() -> None:
        stack.__exit__(RuntimeError, RuntimeError("the backward pass has failed"), None)

    _at_end(end, stack.close if may_end_early else fail)


def _at_end(end: Callable[[], None], fail: Callable[[], None]) -> None:
    def callback() -> None:
        on_failure.detach()
        outer = torch._C._current_autograd_node()  # noqa: SLF001
        if outer is None:
            return end()

        def go_on(*_: object) -> None:
            handle.remove()
            _at_end(end, fail)

        # Reentrant checkpointing runs a pass within a node of the script's own.
        handle = outer.register_hook(go_on)

    # A pass that raises drops its callbacks without calling them.
    on_failure = weakref.finalize(callback, fail)
    on_failure.atexit = False
    Variable._execution_engine.queue_callback(callback)  # noqa: SLF001
