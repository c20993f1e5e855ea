"""The search for the generators of random numbers that a dataset or a collator has or uses."""

import gc
import random
import sys
import weakref
from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from itertools import compress
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any

import numpy
import torch
from torch.utils.data import Dataset

GENERATORS = random.Random, numpy.random.RandomState, numpy.random.Generator, torch.Generator
_VALUES = NoneType, str, bytes, int, float, numpy.ndarray, numpy.generic, torch.Tensor
_LEAVES = *_VALUES, ModuleType, torch.nn.Module, *weakref.ProxyTypes
_WRAPPERS = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    partial: ("func", "args", "keywords"),
}
_FEW_ITEMS = 64  # A longer container is likely to hold samples, so it is scanned in bulk first.
_SCANNED_AT_ONCE = 1024
_LONGEST_PATH = 200  # A longer one is hashed, or a linked list would take quadratic memory.
# Their code is not searched for global generators. Their objects are.
_LIBRARIES = {"torch", "transformers", "datasets", "accelerate", "zerod", *sys.stdlib_module_names}

_Parts = Iterator[tuple[str, object]]


class Search:
    """It visits all that the `roots` lead to, but scans a container of samples only once."""

    def __init__(self, roots: Sequence[object]) -> None:
        self._roots = roots
        # By a container's `id` and length: that container, and the code that its samples have.
        self._samples: dict[tuple[int, int], tuple[object, list[object] | None]] = {}

    def walk(self) -> _Parts:
        """Yields each object once with its path, and the nearest first. It leaves out samples."""
        queue = deque((str(index), root) for index, root in enumerate(self._roots))
        seen: dict[int, object] = {id(self): self}
        while queue:
            path, value = queue.popleft()
            if issubclass(type(value), _LEAVES) or id(value) in seen:
                continue
            seen[id(value)] = value
            if not issubclass(type(value), GENERATORS):
                if len(path) > _LONGEST_PATH:
                    path = sha256(path.encode(errors="replace")).hexdigest()
                parts = *_parts_of(value), *self._items_of(value, seen)
                queue.extend((path + step, part) for step, part in parts)
            yield path, value
        self._samples = {key: each for key, each in self._samples.items() if key[0] in seen}

    def _items_of(self, value: Any, seen: Container[int]) -> _Parts:
        """It calls no method of a subclass, since a dataset may draw numbers in those."""
        if kind := _base_among(type(value), (list, tuple, deque)):
            items = list(kind.__iter__(value))
        else:
            items = list(dict.values(value)) if issubclass(type(value), dict) else []
        if len(items) > _FEW_ITEMS:
            if (key := (id(value), len(items))) not in self._samples:
                self._samples[key] = value, _code_of_samples(items, seen)
            if (code := self._samples[key][1]) is not None:
                return ((f"(code {index})", part) for index, part in enumerate(code))
        return ((f"[{index}]", part) for index, part in enumerate(items))


def _base_among(kind: type, bases: Iterable[type]) -> Any:
    return next((base for base in bases if issubclass(kind, base)), None)


def _code_of_samples(items: list[object], known: Container[int]) -> list[object] | None:
    """Returns the classes and functions within `items`, or None if those are not mere samples.

    They are not if they hold a generator, or a dataset, which may make one later.
    """
    code: list[object] = []
    pending: list[object] = [items]
    seen: set[int] = set()
    while pending:
        parts = gc.get_referents(*pending[-_SCANNED_AT_ONCE:])
        del pending[-_SCANNED_AT_ONCE:]
        kinds = {kind for kind in set(map(type, parts)) if not issubclass(kind, _LEAVES)}
        if not kinds:
            continue
        ends = {kind for kind in kinds if issubclass(kind, (*GENERATORS, Dataset))}
        of_code = {kind for kind in kinds if issubclass(kind, type | FunctionType)}
        for part in compress(parts, map(kinds.__contains__, map(type, parts))):
            if id(part) not in seen and id(part) not in known:
                if type(part) in ends:
                    return None
                seen.add(id(part))
                (code if type(part) in of_code else pending).append(part)
    return code


def _parts_of(value: Any) -> _Parts:
    """It avoids `isinstance` and `getattr`, for which a proxy object would run its own code."""
    kind = type(value)
    if kind is FunctionType:
        yield from _used_by(value)
    elif wrapper := _base_among(kind, _WRAPPERS):
        yield from ((f"({name})", getattr(value, name)) for name in _WRAPPERS[wrapper])
    elif issubclass(kind, type):
        if not _is_of_library(value):
            yield from ((f"({name})", part) for name, part in vars(value).items())
            yield from ((f"({base.__name__})", base) for base in value.__bases__)
    else:
        with suppress(AttributeError):
            attributes = dict(object.__getattribute__(value, "__dict__"))
            yield from ((f".{name}", part) for name, part in attributes.items())
        yield from _slots_of(value)
        yield "(class)", kind


def _slots_of(value: object) -> _Parts:
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if isinstance(slot, MemberDescriptorType):
                    with suppress(AttributeError):  # The slot has no value yet.
                        yield f".{name}", slot.__get__(value)


def _used_by(function: FunctionType) -> _Parts:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield f"({name})", cell.cell_contents
    if not _is_of_library(function):
        yield from (("(defaults)", function.__defaults__), ("(kw)", function.__kwdefaults__))
        names = _names_in(function.__code__)
        yield from ((f"({name})", function.__globals__.get(name)) for name in names)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):  # Such as a comprehension.
            yield from _names_in(inner)


def _is_of_library(definition: type | FunctionType) -> bool:
    return str(definition.__module__).partition(".")[0] in _LIBRARIES
