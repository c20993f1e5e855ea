"""The random state of a rank: the global generators, and those that its data keeps for itself."""

import random
from array import array
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from zerod._base.tagged_json import decode, encode
from zerod._compat.transformers.search import GENERATORS, Search


class Randomness:
    """It knows a generator by its path from the `roots`, which is the same in a new process."""

    def __init__(self, device: torch.device, roots: Sequence[object]) -> None:
        self._search = Search(roots)
        self._global = {"python": random, "numpy": numpy.random, "cpu": torch.default_generator}
        self._device = None if device.type == "cpu" else device
        self.search()

    def search(self) -> dict[str, object]:
        """Finds the generators again, and returns all the objects that it has met, by path.

        A collator may make its own generator only at its first call.
        """
        objects = dict(self._search.walk())
        own = {path: each for path, each in objects.items() if _has_state(each)}
        self._generators: dict[str, object] = self._global | own
        return objects

    def capture(self) -> dict[str, Any]:
        """Returns the state of each generator as JSON."""
        states: dict[str, Any] = {path: _state_of(each) for path, each in self._generators.items()}
        if (device := self._device) is not None:
            states["device"] = torch.get_device_module(device).get_rng_state(device)
        return {path: encode(state) for path, state in states.items()}

    def restore(self, encoded: dict[str, Any]) -> None:
        """It takes what `capture` has returned, or any part of that."""
        states = {path: decode(state) for path, state in encoded.items()}
        if (of_device := states.pop("device", None)) is not None and self._device is not None:
            torch.get_device_module(self._device).set_rng_state(of_device, self._device)
        objects = self.search() if states.keys() - self._global.keys() else {}
        for path, state in states.items():
            owner, _, name = path.rpartition(".")
            if path not in self._generators and owner in objects and name.isidentifier():
                self._generators[path] = _make_for(state)
                setattr(objects[owner], name, self._generators[path])
            if path in self._generators:
                _set_state(self._generators[path], state)


def _has_state(value: object) -> bool:
    return issubclass(kind := type(value), GENERATORS) and not issubclass(kind, random.SystemRandom)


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
