"""The kinds of value that a key may take.

A kind is a function that returns the value in its canonical form, or raises ValueError with the
end of a sentence that starts "PATH is VALUE: ".
"""

import json
import math
import numbers
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from zerod import _native
from zerod.errors import ConfigError

Kind = Callable[[Any], Any]


def show(value: object) -> str:
    """Spells a value as a configuration file would, cut to fit in a message."""
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _finite(value: object) -> float | None:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    try:
        return float(value) if math.isfinite(value) else None
    except OverflowError:
        return None


def anything(value: object) -> object:
    return value


def boolean(value: object) -> bool:
    """Also takes 1 and 0."""
    if not isinstance(value, int) or value not in (0, 1):
        raise ValueError("expected true or false")
    return bool(value)


def half_dtype(value: object) -> torch.dtype:
    name = str(value).lower().removeprefix("torch.")
    if name not in ("bf16", "bfloat16", "fp16", "float16", "half"):
        raise ValueError('expected "bfloat16" or "float16"')
    return torch.bfloat16 if name.startswith("b") else torch.float16


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("expected a string that is not empty")
    return value.strip()


def any_text(value: object) -> str:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(name, str) or "\0" in name:
        raise ValueError("expected a string")
    return name


def path(value: object) -> str:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise ValueError("expected the path of a directory")
    return os.path.abspath(os.path.expanduser(name))


def size_in_bytes(value: object) -> int:
    with suppress(ValueError, ConfigError):
        return _native.parse_bytes(value) if isinstance(value, str) else integer(1)(value)
    raise ValueError('expected a size, such as "20GiB"')


def arguments(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("expected an object, {...}")
    return dict(value)


def integer(minimum: int, maximum: int | None = None) -> Kind:
    """Also takes a float with no fraction, such as 5e8."""
    bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"

    def parse(value: Any) -> int:
        real = _finite(value)
        too_large = real is not None and maximum is not None and real > maximum
        if real is None or not real.is_integer() or real < minimum or too_large:
            raise ValueError(f"expected a whole number {bounds}")
        return int(value)

    return parse


def period(value: object) -> int:
    """Parses a number of steps. Both 0 and infinity mean never."""
    return 0 if same(value, math.inf) else int(integer(0)(value))


def non_negative(value: object) -> float:
    real = _finite(value)
    if real is None or real < 0:
        raise ValueError("expected a number of at least 0")
    return real


def fraction(value: object) -> float:
    real = _finite(value)
    if real is None or not 0 <= real <= 1:
        raise ValueError("expected a number from 0 to 1")
    return real


def positive(value: object) -> float:
    real = _finite(value)
    if real is None or real <= 0:
        raise ValueError("expected a number above 0")
    return real


def betas(value: object) -> tuple[float, ...]:
    items = value if isinstance(value, list | tuple) else ()
    valid = tuple(real for real in map(_finite, items) if real is not None and 0 <= real < 1)
    if len(items) != 2 or len(valid) != 2:
        raise ValueError("expected two numbers, each at least 0 and below 1")
    return valid


def one_of(*choices: object, any_case: bool = False) -> Kind:
    spelled = [show(choice) for choice in choices]
    allowed = " or ".join(filter(None, [", ".join(spelled[:-1]), spelled[-1]]))

    def parse(value: object) -> object:
        for choice in choices:
            if same(value, choice) or (any_case and str(value).lower() == str(choice).lower()):
                return choice
        raise ValueError(f"expected {allowed}")

    return parse


def same(value: object, constant: object) -> bool:
    """Equality as in JSON, where true is not 1."""
    if not isinstance(value, str | numbers.Real | list | dict):
        return False
    return isinstance(value, bool) == isinstance(constant, bool) and bool(value == constant)
