"""What a script adds to a checkpoint: its `client_state`, and its modules' extra states."""

import json
from collections.abc import Mapping
from typing import Any

from zerod._base.tagged_json import decode, encode, needs_fresh
from zerod.errors import CheckpointError, ZerodError


def pack(client_state: Mapping[str, Any] | None, extra_states: Mapping[str, Any]) -> bytes:
    if client_state is not None and not isinstance(client_state, Mapping):
        raise CheckpointError(f"client_state must be a dict, not a {type(client_state).__name__}")
    parts = {"client_state": dict(client_state or {}), "extra_state": dict(extra_states)}
    data = {name: _encode(name, part) for name, part in parts.items()}
    return json.dumps(data, separators=(",", ":")).encode()


def unpack(text: bytes, path: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the `client_state` and the extra states."""
    try:
        parts = decode(json.loads(text)) if text else {"client_state": {}, "extra_state": {}}
        return dict(parts["client_state"]), dict(parts["extra_state"])
    except Exception as error:
        raise ZerodError(f"{path} is loaded, but its client_state is unreadable: {error}") from None


def _encode(name: str, value: Any) -> Any:
    try:
        data = encode(value)
    except RecursionError:
        raise CheckpointError(f"{name} contains itself") from None
    if culprit := needs_fresh(data, name):
        raise CheckpointError(
            f"{culprit}, which only pickle could store, and zerod never unpickles; use plain "
            "numbers, strings, bytes, tensors, arrays, paths, and containers of them"
        )
    return data
