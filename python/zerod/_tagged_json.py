"""Python values as strict JSON, for state that other trainers will load.

What JSON has no form for becomes {"$": TAG, "value": ...}. Decoding builds only the types named
here, so state from a daemon cannot run code. Any other object, such as a function, is left out:
the decoder takes the one at the same place in a freshly built value.
"""

import importlib
import inspect
import math
from collections import Counter, deque
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_TAG = "$"
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def _tagged(tag: str, value: Any, **details: Any) -> dict[str, Any]:
    return {_TAG: tag, "value": value, **details}


def encode(value: Any) -> Any:
    """The result shares nothing mutable with `value`."""
    kind = type(value)
    if value is None or kind in (str, int, bool):
        return value
    if kind is float:
        return value if math.isfinite(value) else _tagged("float", repr(value))
    if kind is list:
        return [encode(item) for item in value]
    if kind in (tuple, set, frozenset):
        return _tagged(kind.__name__, encode(list(value)))
    if kind is deque:
        return _tagged("deque", encode(list(value)), maxlen=value.maxlen)
    if isinstance(value, dict):
        if kind is dict and _TAG not in value and all(type(key) is str for key in value):
            return {key: encode(item) for key, item in value.items()}
        pairs = [[encode(key), encode(item)] for key, item in value.items()]
        return _tagged("counter" if kind is Counter else "dict", pairs)
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        return _tagged("tensor", encode(value.tolist()), dtype=dtype)
    if kind.__module__ == "numpy" and hasattr(value, "dtype") and value.dtype.kind in "biuf":
        return _tagged("numpy", encode(value.tolist()), dtype=value.dtype.name)
    if isinstance(value, LRScheduler):
        return _tagged("scheduler", encode(value.state_dict()))
    stateless = inspect.isroutine(value) or isinstance(value, type | partial | Optimizer)
    return _tagged("omitted", None if stateless else kind.__name__)


def is_whole(data: Any) -> bool:
    """Whether `encode` left out nothing that could have had a state of its own."""
    if isinstance(data, dict):
        lost = data.get(_TAG) == "omitted" and data["value"] is not None
        return not lost and all(map(is_whole, data.values()))
    return not isinstance(data, list) or all(map(is_whole, data))


def decode(data: Any, fresh: Any = None) -> Any:
    """Undoes `encode`. A scheduler within `fresh` is loaded in place."""
    if isinstance(data, list):
        return [decode(item, _member(fresh, index)) for index, item in enumerate(data)]
    if not isinstance(data, dict):
        return data
    if _TAG not in data:
        return {key: decode(item, _member(fresh, key)) for key, item in data.items()}

    tag, value = data[_TAG], data["value"]
    match tag:
        case "omitted":
            return fresh
        case "float":
            return float(value)
        case "tuple" | "set" | "frozenset":
            return _COLLECTIONS[tag](decode(value, fresh))
        case "deque":
            return deque(decode(value, fresh), data["maxlen"])
        case "counter" | "dict":
            # An emptied copy keeps what pairs cannot say, such as a defaultdict's factory.
            result = fresh.copy() if isinstance(fresh, dict) else {}
            result.clear()
            for encoded_key, item in value:
                key = decode(encoded_key)
                result[key] = decode(item, _member(fresh, key))
            return Counter(result) if tag == "counter" else result
        case "tensor":
            device = fresh.device if isinstance(fresh, torch.Tensor) else None
            return torch.tensor(decode(value), dtype=vars(torch)[data["dtype"]], device=device)
        case "numpy":
            # Indexing with () turns an array of no dimensions into a scalar.
            return importlib.import_module("numpy").array(decode(value), data["dtype"])[()]
        case "scheduler":
            fresh.load_state_dict(decode(value, fresh.state_dict()))
            return fresh
    raise ValueError(f"unknown tag {tag!r}")


def _member(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return container.get(key)
    if isinstance(container, list | tuple | deque) and key in range(len(container)):
        return container[key]
    return None
