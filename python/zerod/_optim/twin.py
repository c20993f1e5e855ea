"""Runs an optimizer's own code on fp32 stand-ins, and leaves it and the model as they are."""

import copy
import pickle
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from inspect import isroutine
from io import IOBase
from itertools import chain, repeat
from logging import Logger
from random import Random
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from zerod._model.lazy import own_attributes
from zerod._optim.combined import parameters_of
from zerod.errors import ConfigError

# What an optimizer keeps for all its parameters together. A key is ("attribute", NAME),
# ("state", KEY), or the number of a group and a key of that.
Shared = dict[tuple[str | int, Any], Any]

# zerod or a scheduler has put these on the optimizer.
_NOT_ITS_OWN = {"state", "param_groups", "step", "train", "eval", "load_state_dict", "_opt_called"}
_LENT = "_zerod_attributes"  # This attribute names further ones.
_ABSENT = object()


@dataclass
class Work:
    """One parameter's values. A call changes `master` and `state`."""

    parameter: torch.Tensor
    master: torch.Tensor
    gradient: torch.Tensor | None
    state: dict[Any, Any]


@dataclass
class StepCall:
    """A call of `step`. Any closure has been called by now, for the gradient."""

    optimizer: Optimizer
    options: dict[str, Any] = field(default_factory=dict)
    has_closure: bool = False
    loss: Any = None
    result: Any = None  # What the call is to return.

    def arguments(self) -> dict[str, Any]:
        losses = [self.loss]

        def closure() -> Any:
            if not losses:
                raise ConfigError("zerod cannot run an optimizer that calls its closure twice")
            return losses.pop()

        return self.options | ({"closure": closure} if self.has_closure else {})


class Twin:
    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self.optimizer = optimizer
        self.name = type(optimizer).__name__
        self._device = device
        # The state that the last call has made for parameters which it was not given.
        self.stray_states: list[dict[Any, Any]] = []
        self._stand_ins: dict[torch.Tensor, nn.Parameter] = {}
        # bitsandbytes finds its settings for single parameters by their identity, and notes them.
        getattr(optimizer, "check_overrides", int)()

    def call(
        self,
        method: str,
        batch: Sequence[Work],
        shared: Shared | None = None,
        step: StepCall | None = None,
    ) -> Shared:
        """Calls a copy of the optimizer for which the other parameters have no gradient or state.

        The copy begins with the values of `shared`. Returns the shared values that it has changed.
        """
        self._stand_ins = {each: self._stand_in(each) for each in parameters_of(self.optimizer)}
        twin = object.__new__(type(self.optimizer))
        swaps: dict[int, Any] = {id(each): stand_in for each, stand_in in self._stand_ins.items()}
        given = _shared_of(self.optimizer) | (shared or {})
        before, own = (self._copy(given, swaps | {id(self.optimizer): twin}) for _ in range(2))
        groups = (group["params"] for group in self.optimizer.param_groups)
        vars(twin).update(
            {name: OrderedDict() for name in vars(self.optimizer) if _is_hooks(name)},
            state=defaultdict(dict),
            param_groups=[{"params": self._copy(each, swaps)} for each in groups],
        )
        assign(twin, own)
        function = getattr(type(twin), method)
        if getattr(function, "hooked", False):  # The script's own call has run the step hooks.
            function = function.__wrapped__
        with (
            self._guarding_class(),
            self._lending(twin, batch),
            torch.autocast(self._device.type, enabled=False),
        ):
            result = function(twin, **(step.arguments() if step else {}))
        if step is not None and result is not None:
            step.result = result
        after = _shared_of(twin)
        changed = {k: v for k, v in after.items() if not is_same(before.get(k, _ABSENT), v)}
        refusals = dict.fromkeys(map(id, self._stand_ins.values()), _ABSENT)
        copied: Shared = self._copy(changed, refusals)
        return copied

    def _stand_in(self, parameter: torch.Tensor) -> nn.Parameter:
        if (stand_in := self._stand_ins.get(parameter)) is None:
            stand_in = nn.Parameter(self._idle(parameter.shape))
        stand_in.__dict__ = own_attributes(parameter)
        stand_in.requires_grad_(parameter.requires_grad)
        return stand_in

    def _idle(self, shape: torch.Size) -> torch.Tensor:
        """It takes no memory. An optimizer that reads it gets a result that cannot go unnoticed."""
        return torch.full((), torch.nan, dtype=torch.float32, device=self._device).expand(shape)

    @contextmanager
    def _guarding_class(self) -> Iterator[None]:
        """Refuses a class that counts in a class attribute, which every call would advance."""
        before = _class_numbers(type(self.optimizer))
        yield
        for (owner, name), value in _class_numbers(type(self.optimizer)).items():
            if before.get((owner, name), value) is not value:
                setattr(owner, name, before[owner, name])
                raise ConfigError(
                    f"zerod cannot run {self.name}, since it changes {owner.__name__}.{name}; keep "
                    "that in an attribute of the object"
                )

    @contextmanager
    def _lending(self, twin: Optimizer, batch: Sequence[Work]) -> Iterator[None]:
        lent = [(self._stand_ins[work.parameter], work) for work in batch]
        try:
            for stand_in, work in lent:
                stand_in.data = work.master
                stand_in.grad = work.gradient
                if work.state:
                    twin.state[stand_in] = work.state
            yield
            for stand_in, work in lent:
                work.master, work.state = stand_in.data, twin.state.get(stand_in, {})
                if not is_same(vars(stand_in), own_attributes(work.parameter)):
                    raise self._refusal()
            given = {id(stand_in) for stand_in, _ in lent}
            self.stray_states = [
                state
                for key, state in twin.state.items()
                if state and isinstance(key, torch.Tensor) and id(key) not in given
            ]
        finally:
            for stand_in, _ in lent:
                stand_in.grad, stand_in.data = None, self._idle(stand_in.shape)

    def _copy(self, value: Any, swaps: Mapping[int, Any]) -> Any:
        """Copies all that a call could change. `swaps` replaces objects, and their `id`s too."""
        kind = type(value)
        swap = swaps.get(value if kind is int else id(value))
        if swap is _ABSENT or (swap is None and isinstance(value, Optimizer | nn.Module)):
            raise self._refusal()
        if swap is not None:
            return id(swap) if kind is int else swap
        if kind in (list, tuple, set):
            return kind(self._copy(item, swaps) for item in value)
        if kind is deque:
            return deque(self._copy(list(value), swaps), value.maxlen)
        if isinstance(value, dict):
            copied = value.copy()
            copied.clear()
            copied.update({self._copy(k, swaps): self._copy(v, swaps) for k, v in value.items()})
            return copied
        if kind is MethodType:
            return MethodType(value.__func__, self._copy(value.__self__, swaps))
        if kind is FunctionType:  # It cannot be given the stand-ins.
            held = [cell.cell_contents for cell in value.__closure__ or ()], value.__defaults__
            self._copy(held, dict.fromkeys(swaps, _ABSENT) | {id(value): value})
            return value
        if kind is torch.Generator:
            return torch.Generator(value.device).set_state(value.get_state())
        if isinstance(value, GeneratorType):
            raise ConfigError(
                f"zerod cannot run {self.name}, since it holds a generator, which cannot be copied "
                "or saved; compute those values from a count of the steps"
            )
        if _is_opaque(value):
            return copy.deepcopy(value)
        if _has_own_values(value):
            copied = copy.copy(value)
            vars(copied).update(self._copy(vars(value), {**swaps, id(value): copied}))
            return copied
        return value.detach().clone() if kind is torch.Tensor else value

    def _refusal(self) -> ConfigError:
        return ConfigError(
            f"zerod cannot run {self.name}, since it refers to parameters or optimizers outside "
            "param_groups and state; keep each parameter's values in self.state[parameter], and "
            "pass optimizers that it wraps to zerod.initialize as a list"
        )


def _class_numbers(kind: type) -> dict[tuple[type, str], int | float]:
    attributes = ((owner, *each) for owner in kind.__mro__ for each in vars(owner).items())
    return {(owner, name): x for owner, name, x in attributes if type(x) in (int, float)}


def _is_opaque(value: object) -> bool:
    """Whether it has values that can change, and that only copying and pickling can see."""
    is_of_numpy = type(value).__module__.partition(".")[0] == "numpy" and not callable(value)
    is_file = isinstance(value, IOBase)
    return is_of_numpy or (isinstance(value, Iterator | Random | bytearray) and not is_file)


def _has_own_values(value: object) -> bool:
    """Whether it is an ordinary object, and none that the whole process shares."""
    is_shared = isinstance(value, (type, ModuleType, Enum, Logger, torch.Tensor, partial))
    is_manager = type(value).__module__.startswith("bitsandbytes.optim")
    return hasattr(value, "__dict__") and not (is_shared or is_manager or isroutine(value))


def present_values(optimizer: Optimizer, keys: Iterable[tuple[str | int, Any]]) -> Shared:
    holders = {key: _holder(optimizer, key[0]) for key in keys}
    return {key: holder[key[1]] for key, holder in holders.items() if key[1] in holder}


def assign(optimizer: Optimizer, shared: Shared) -> None:
    for (place, key), value in shared.items():
        _holder(optimizer, place)[key] = value


def adopt(optimizer: Optimizer, shared: Shared) -> None:
    """Like `assign`, but changes objects other than tensors in place: a script may hold them."""
    for (place, key), value in shared.items():
        holder = _holder(optimizer, place)
        is_held = key in holder and isinstance(place, str)  # Groups share values with each other.
        holder[key] = _updated(holder[key], value) if is_held else value


def _updated(old: Any, new: Any) -> Any:
    if type(old) is not type(new) or old is new:
        return new
    if isinstance(old, list):
        old[:] = map(_updated, chain(old, repeat(None)), new)
    elif isinstance(old, dict):
        values = {key: _updated(old.get(key), value) for key, value in new.items()}
        old.clear()
        old.update(values)
    elif _has_own_values(old) and not _is_opaque(old):
        _updated(vars(old), vars(new))
    else:
        return new
    return old


@contextmanager
def assigned(optimizer: Optimizer, shared: Shared) -> Iterator[None]:
    """Gives the optimizer these values within the block."""
    before = {key: _holder(optimizer, key[0]).get(key[1], _ABSENT) for key in shared}
    assign(optimizer, shared)
    try:
        yield
    finally:
        assign(optimizer, before)
        for (place, key), value in before.items():
            if value is _ABSENT:
                del _holder(optimizer, place)[key]


def is_same(
    first: Any, second: Any, compare: Callable[[torch.Tensor, torch.Tensor], bool] = torch.equal
) -> bool:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if type(first) is torch.Tensor:
        forms = [(each.shape, each.dtype, each.device) for each in (first, second)]
        return forms[0] == forms[1] and compare(first, second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(
            is_same(value, second[key], compare) for key, value in first.items()
        )
    if isinstance(first, torch.Generator):
        return torch.equal(first.get_state(), second.get_state())
    if _is_opaque(first):
        return pickle.dumps(first) == pickle.dumps(second)
    if isinstance(first, MethodType):
        return first.__func__ is second.__func__
    if _has_own_values(first) and not isinstance(first, Optimizer):
        return is_same(vars(first), vars(second), compare)
    if isinstance(first, list | tuple | deque):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(is_same(a, b, compare) for a, b in pairs)
    return not isinstance(first, torch.Tensor) and (first == second) is True


def _holder(optimizer: Optimizer, place: str | int) -> Any:
    if isinstance(place, int):
        return optimizer.param_groups[place]
    return vars(optimizer) if place == "attribute" else optimizer.state


def lend_attributes(optimizer: Optimizer, /, **attributes: Any) -> None:
    """Adds those that the optimizer lacks. They are no part of its state, and no twin has them."""
    lent = vars(optimizer).setdefault(_LENT, {_LENT})
    lent.update(name for name in attributes if not hasattr(optimizer, name))
    vars(optimizer).update({name: value for name, value in attributes.items() if name in lent})


def _shared_of(optimizer: Optimizer) -> Shared:
    lent = vars(optimizer).get(_LENT, ())
    shared: Shared = {
        ("attribute", name): value
        for name, value in vars(optimizer).items()
        if name not in _NOT_ITS_OWN and name not in lent and not _is_hooks(name)
    }
    for number, group in enumerate(optimizer.param_groups):
        shared |= {(number, key): value for key, value in group.items() if key != "params"}
    state = getattr(optimizer.state, "shared", optimizer.state)
    return shared | {("state", k): v for k, v in state.items() if not isinstance(k, torch.Tensor)}


def _is_hooks(name: str) -> bool:
    return name.startswith("_optimizer_") and name.endswith("_hooks")
