"""Python values as strict JSON, for state that other trainers will load.

What JSON has no form for becomes {"$": TAG, "value": ...}. Decoding builds only the types named
here, so state from a daemon or a file cannot run code. Any other object, such as a function, is
left out: the decoder takes the one at the same place in a freshly built value.
"""

import base64
import ctypes
import importlib
import inspect
import math
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Iterable
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_TAG = "$"
_COLLECTIONS: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "Size": torch.Size,
}


def _tagged(tag: str, value: Any, **details: Any) -> dict[str, Any]:
    return {_TAG: tag, "value": value, **details}


def encode(value: Any) -> Any:
    """Returns the JSON form of `value`, which shares nothing mutable with it."""
    kind = type(value)
    if value is None or kind in (str, int, bool):
        return value
    if isinstance(value, str) and not isinstance(value, Enum):
        return "".join(value)
    if kind is float:
        return value if math.isfinite(value) else _tagged("float", repr(value))
    if kind is list:
        return [encode(item) for item in value]
    if kind in _COLLECTIONS.values():
        return _tagged(kind.__name__, encode(list(value)))
    if kind is deque:
        return _tagged("deque", encode(list(value)), maxlen=value.maxlen)
    if isinstance(value, dict):
        if kind is dict and _TAG not in value and all(type(key) is str for key in value):
            return {key: encode(item) for key, item in value.items()}
        pairs = [[encode(key), encode(item)] for key, item in value.items()]
        return _tagged("counter" if kind is Counter else "dict", pairs)
    if isinstance(value, torch.Tensor):
        return _encode_tensor(value)
    if kind is bytes:
        return _tagged("bytes", base64.b64encode(value).decode())
    if kind is Namespace:
        return _tagged("namespace", encode(vars(value)))
    if isinstance(value, PurePath):
        return _tagged("path", str(value))
    if isinstance(value, torch.dtype | torch.device):
        return _tagged(kind.__name__, str(value).removeprefix("torch."))
    if kind.__module__ == "numpy" and hasattr(value, "dtype") and value.dtype.kind in "biuf":
        text = base64.b64encode(value.tobytes()).decode()
        return _tagged("numpy", text, dtype=value.dtype.str, shape=list(value.shape))
    if isinstance(value, LRScheduler):
        return _tagged("scheduler", encode(value.state_dict()))
    stateless = inspect.isroutine(value) or isinstance(value, type | partial | Optimizer)
    return _tagged("omitted", None if stateless else kind.__name__)


def bytes_of(tensor: torch.Tensor) -> bytes:
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    plain.copy_(tensor.detach().to_dense())
    return ctypes.string_at(plain.data_ptr(), plain.nbytes)


def _encode_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    text = base64.b64encode(bytes_of(tensor)).decode()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _tagged("tensor", text, dtype=dtype, shape=list(tensor.shape))


def _decode_tensor(data: dict[str, Any]) -> torch.Tensor:
    values, dtype = bytearray(base64.b64decode(data["value"])), _dtype(data["dtype"])
    flat = torch.frombuffer(values, dtype=dtype) if values else torch.empty(0, dtype=dtype)
    return flat.reshape(data["shape"]).clone()


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"unknown dtype {name!r}")
    return dtype


def needs_fresh(data: Any, where: str) -> str | None:
    """Describes the first value that `decode` cannot build by itself. `where` names `data`."""
    members: Iterable[tuple[str, Any]] = ()
    if isinstance(data, list):
        members = ((f"[{index}]", item) for index, item in enumerate(data))
    elif isinstance(data, dict):
        if data.get(_TAG) in ("omitted", "scheduler"):
            kind = data["value"] if isinstance(data["value"], str) else "function or object"
            return f"{where} is of type {kind}"
        tagged = _TAG in data
        members = (("" if tagged else f"[{key!r}]", item) for key, item in data.items())
    return next(filter(None, (needs_fresh(item, where + step) for step, item in members)), None)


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
        case "tuple" | "set" | "frozenset" | "Size":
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
            return _decode_tensor(data).to(
                fresh.device if isinstance(fresh, torch.Tensor) else "cpu"
            )
        case "bytes":
            return base64.b64decode(value)
        case "namespace":
            return Namespace(**decode(value))
        case "path":
            return Path(value)
        case "dtype":
            return _dtype(value)
        case "device":
            return torch.device(value)
        case "numpy":
            values = bytearray(base64.b64decode(value))
            flat = importlib.import_module("numpy").frombuffer(values, data["dtype"])
            return flat.reshape(data["shape"])[()]  # Without dimensions, that makes it a scalar.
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
