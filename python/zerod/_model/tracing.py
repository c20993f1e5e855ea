"""What stands for a lazy parameter's values while torch.compile traces a graph.

The graph's input is a handle for the backing, and an operator of ours fetches the values before
each use. So backward saves only the handle, and blocks that are alike share one graph.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, UnsupportedOperatorException
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from zerod._model.backing import Backing, backing_for
from zerod.errors import ZerodError

Unwrap = Callable[[Any], Any]

_library = torch.library.Library("zerod", "DEF")
# `use` differs between a weight's uses. Otherwise they would be merged, and the values kept.
_library.define(
    "fetch(Tensor handle, int use, int[] shape, ScalarType dtype, Device place) -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else [],
)


def _fetch(handle: torch.Tensor, *_: object) -> torch.Tensor:
    """Returns a copy, since a compiled graph reuses the memory of an operator's result."""
    return backing_for(handle).current().clone()


def _fetch_no_values(
    handle: torch.Tensor, use: int, shape: list[int], dtype: torch.dtype, place: torch.device
) -> torch.Tensor:
    return handle.new_empty(shape, dtype=dtype, device=place)


_library.impl("fetch", _fetch, "CPU")
torch.library.register_fake("zerod::fetch", _fetch_no_values, lib=_library)


class Traced(Backing):
    def __init__(
        self, handle: torch.Tensor, shape: torch.Size, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.graph_input = handle
        self._form = list(shape), dtype, device
        self._uses = 0
        super().__init__("a weight in a compiled graph", device)

    def read(self) -> torch.Tensor:
        self._uses += 1
        values: torch.Tensor = torch.ops.zerod.fetch(self.graph_input, self._uses, *self._form)
        return values

    def copy(self) -> torch.Tensor:
        return self.read()

    def keep(self, values: torch.Tensor) -> None:
        """Cuts the graph, so that the edit is made outside it."""
        raise UnsupportedOperatorException(torch.ops.aten.copy_.default)

    def _make_handle(self) -> torch.Tensor:
        return self.graph_input


def is_compiling() -> bool:
    """Older versions of PyTorch set their own flag only in an export."""
    return torch.compiler.is_compiling() or torch._guards.CompileContext.try_get() is not None


def accept_higher_order_operators(lazy: type, unwrap: Unwrap) -> None:
    """Lets operators such as a compiled Triton call or torch.cond take tensors of the `lazy` class.

    PyTorch wants a rule for each. Unlike with other operators, it would apply its own rules for
    tracing before a tensor's, so those are wrapped.
    """
    for operator in torch._ops._higher_order_ops.values():
        rules = operator.python_key_table
        if lazy not in rules:
            rules[lazy] = partial(_run, operator, partial(tree_map_only, lazy, unwrap))
            for mode in rules.keys() & {FakeTensorMode, FunctionalTensorMode}:
                rules[mode] = partial(_trace, operator, rules[mode], lazy, unwrap)


def _run(operator: Any, unwrap_all: Callable[[Any], Any], /, *args: Any, **kwargs: Any) -> Any:
    return operator(*unwrap_all(args), **unwrap_all(kwargs))


def _trace(
    operator: Any, rule: Any, lazy: type, unwrap: Unwrap, mode: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if not (weights := [x for x in tree_leaves((args, kwargs)) if isinstance(x, lazy)]):
        return rule(mode, *args, **kwargs)
    with mode:
        copies = {id(weight): unwrap(weight) for weight in weights}
    args, kwargs = tree_map_only(lazy, lambda weight: copies[id(weight)], (args, kwargs))
    result = rule(mode, *args, **kwargs)
    tracked = (x.elem for x in copies.values() if isinstance(x, FunctionalTensor))
    if any(map(torch._functionalize_has_data_mutation, tracked)):  # type: ignore[attr-defined]
        raise ZerodError(
            f"{operator.name()} may change a weight that stage 3 has released, which a compiled "
            "graph cannot do; make that call in a function with @torch.compiler.disable"
        )
    return result


class ForCompiler:
    """Decorates `__tensor_flatten__`, by which torch.compile knows the tensors that it can trace.

    A state dict's lack it, so that libraries do not save their handles. torch.nn does not find
    it either, since Module.to would swap the parameter for a new one that has no hooks.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if tensor is not None and not isinstance(tensor._cell.backing, Traced):
            caller = sys._getframe(1)
            while caller.f_back and caller.f_globals is vars(torch.utils._python_dispatch):
                caller = caller.f_back
            if tensor._entry or caller.f_globals.get("__name__", "").startswith("torch.nn."):
                raise AttributeError("__tensor_flatten__")
        return self._method.__get__(tensor, owner)
