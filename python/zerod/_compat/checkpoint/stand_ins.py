"""Harmless classes, to be made in place of those that a pickle names."""

import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any


class StandIn:
    """Keeps the arguments and the state that the unpickler gives it."""

    def __new__(cls, *arguments: Any) -> Any:
        made = super().__new__(cls)
        made.arguments, made.state = arguments, {}
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    arguments: tuple[Any, ...]
    state: Any


class _Mapping:
    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


class _Sequence:
    def __new__(cls, *_: Any) -> Any:
        return []


def choose(path: Path, names: list[str]) -> list[Any]:
    """Returns a stand-in for each name in a file. PyTorch fills only plain dicts and lists."""
    kinds: dict[str, type] = {}
    if names:
        with zipfile.ZipFile(path) as archive:
            record = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            _DryRun(archive.read(record), kinds).load()
    return [(kinds.get(name, StandIn), name) for name in names]


class _DryRun(pickle.Unpickler):
    """Imports nothing: every name is a stand-in, which notes in `kinds` how it is filled."""

    def __init__(self, data: bytes, kinds: dict[str, type]) -> None:
        super().__init__(io.BytesIO(data))
        self._kinds = kinds

    def find_class(self, module: str, name: str) -> type:
        kinds, key = self._kinds, f"{module}.{name}"

        class Watched(StandIn):
            def __setitem__(self, *_: Any) -> None:
                kinds[key] = _Mapping

            def extend(self, _: Any) -> None:
                kinds[key] = _Sequence

        return Watched

    def persistent_load(self, _: Any) -> None:
        return None
