"""The random state of a rank: the global generators, and those that its data keeps for itself."""

import random
import sys
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch

from zerod._base.tagged_json import decode, encode

_KINDS = random.Random, numpy.random.RandomState, numpy.random.Generator, torch.Generator
_LEAVES = str, bytes, int, float, ModuleType, torch.Tensor, torch.nn.Module, numpy.ndarray
_MOST_OBJECTS = 2000
_MOST_ITEMS = 64  # A longer list holds samples, and no generators.
# Their code is not searched for global generators. Their objects are.
_LIBRARIES = {"torch", "transformers", "datasets", "accelerate", *sys.stdlib_module_names}


class Randomness:
    """It knows a generator by its path from the `roots`, which is the same in a new process."""

    def __init__(self, device: torch.device, roots: Sequence[object]) -> None:
        self._device = device
        self._roots = roots
        self.search()

    def search(self) -> None:
        """Finds the generators again. A collator may make its own only at its first call."""
        self._objects = dict(islice(_reachable(self._roots), _MOST_OBJECTS))
        self._generators = {path: each for path, each in self._objects.items() if _has_state(each)}

    def capture(self) -> dict[str, Any]:
        """Returns the state as JSON."""
        state = {
            "python": _state_of(random),
            "numpy": _state_of(numpy.random),
            "cpu": torch.get_rng_state(),
            "own": {path: _state_of(each) for path, each in self._generators.items()},
        }
        if self._device.type != "cpu":
            state["device"] = torch.get_device_module(self._device).get_rng_state(self._device)
        encoded: dict[str, Any] = encode(state)
        return encoded

    def restore(self, encoded: dict[str, Any]) -> None:
        state = decode(encoded)
        _set_state(random, state["python"])
        _set_state(numpy.random, state["numpy"])
        torch.set_rng_state(state["cpu"])
        if self._device.type != "cpu" and "device" in state:
            torch.get_device_module(self._device).set_rng_state(state["device"], self._device)
        self.search()
        for path, own in state["own"].items():
            owner, _, name = path.rpartition(".")
            if path not in self._generators and hasattr(self._objects.get(owner), "__dict__"):
                self._generators[path] = _make_for(own)
                setattr(self._objects[owner], name, self._generators[path])
            if path in self._generators:
                _set_state(self._generators[path], own)


def _has_state(value: object) -> bool:
    return isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom)


def _state_of(generator: Any) -> tuple[str, Any]:
    """The modules `random` and `numpy.random` count as generators."""
    if isinstance(generator, torch.Generator):
        return "torch", generator.get_state()
    if isinstance(generator, numpy.random.Generator):
        return "numpy", generator.bit_generator.state
    if hasattr(generator, "get_state"):
        return "legacy numpy", generator.get_state(legacy=False)
    version, words, gauss = generator.getstate()
    return "python", (version, array("I", words).tobytes(), gauss)


def _set_state(generator: Any, saved: tuple[str, Any]) -> None:
    kind, state = saved
    if kind == "numpy":
        generator.bit_generator.state = state
    elif kind == "python":
        generator.setstate((state[0], tuple(array("I", state[1])), state[2]))
    else:
        generator.set_state(state)


def _make_for(saved: tuple[str, Any]) -> object:
    kind, state = saved
    if kind in ("torch", "python"):
        return torch.Generator() if kind == "torch" else random.Random()
    bits = getattr(numpy.random, state["bit_generator"])()
    return numpy.random.Generator(bits) if kind == "numpy" else numpy.random.RandomState(bits)


def _reachable(roots: Sequence[object]) -> Iterator[tuple[str, object]]:
    """Yields each object once with its path, and the nearest first."""
    queue = deque((str(index), root) for index, root in enumerate(roots))
    seen: set[int] = set()
    while queue:
        path, value = queue.popleft()
        if value is None or isinstance(value, _LEAVES) or id(value) in seen:
            continue
        seen.add(id(value))
        yield path, value
        if not isinstance(value, _KINDS):
            queue.extend((path + step, part) for step, part in _parts_of(value))


def _parts_of(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, MethodType):
        yield from (("(self)", value.__self__), ("(function)", value.__func__))
    elif isinstance(value, partial):
        yield from (("(function)", value.func), ("(args)", value.args), ("(kw)", value.keywords))
    elif isinstance(value, FunctionType):
        yield from _used_by(value)
    elif isinstance(value, type):
        if not _is_of_library(value):
            yield from ((f"({name})", part) for name, part in vars(value).items())
            yield from ((f"({base.__name__})", base) for base in value.__bases__)
    else:
        yield from ((f".{name}", part) for name, part in getattr(value, "__dict__", {}).items())
        yield "(class)", type(value)
        if isinstance(value, list | tuple | dict) and type(value).__module__ == "builtins":
            items = value.values() if isinstance(value, dict) else value
            if len(items) <= _MOST_ITEMS:
                yield from ((f"[{index}]", part) for index, part in enumerate(items))


def _used_by(function: FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield f"({name})", cell.cell_contents
    if not _is_of_library(function):
        names = _names_in(function.__code__)
        yield from ((f"({name})", function.__globals__.get(name)) for name in names)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):  # Such as a comprehension.
            yield from _names_in(inner)


def _is_of_library(definition: type | FunctionType) -> bool:
    return str(definition.__module__).partition(".")[0] in _LIBRARIES
