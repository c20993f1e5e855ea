"""Modules' `get_extra_state()`, which goes with every commit so that the job can hand it on."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from zerod import _native
from zerod._base.logs import log
from zerod._base.tagged_json import decode, encode, needs_fresh
from zerod._model.wrappers import match_names
from zerod.errors import ConfigError, ZerodError

# The rest of a commit's state is left to the schedule.
_MAX_BYTES = _native.MAX_CLIENT_STATE_BYTES * 3 // 4


class ExtraStates:
    def __init__(self, model: nn.Module, are_needed: bool) -> None:
        """If periodic saves or joiners need the states, no step is taken without them."""
        self._model = model
        self._are_needed = are_needed
        self._modules: dict[str, nn.Module] = {}
        self._tensors: object = None
        self._is_given_up = False
        self._fault = ""  # Why the modules' states are not those of the job's step.
        self.of_step: dict[str, Any] = {}  # Encoded, for the open step's commit.

    def before_step(self, tensors: object) -> None:
        """Encodes the states. The model is searched again only if `tensors` is a new list."""
        if self._fault:
            raise ZerodError(self._fault)
        if tensors is not self._tensors:
            self._tensors, self._modules, self._is_given_up = tensors, self._find(), False
        if not self._modules or self._is_given_up:
            return
        try:
            self.of_step = _encode(self._modules)
        except ConfigError as error:
            if self._are_needed:
                raise ConfigError(
                    f"periodic saves and elastic jobs need modules' extra states, but {error}; "
                    "keep large values as buffers, and the rest as plain values"
                ) from error
            self.of_step, self._is_given_up = {}, True

    def values(self) -> dict[str, Any]:
        """Returns the states by module, or nothing if they are not those of the job's step."""
        return {} if self._fault else _values(self._find())

    def encoded(self) -> dict[str, Any]:
        """Returns the present states encoded, or nothing if the job cannot hold them."""
        with suppress(ConfigError):
            return {} if self._fault else _encode(self._find())
        return {}

    def follow(self, client_state: bytes) -> None:
        """Sets the job's states. If one is missing, the weights can be read but not trained."""
        self._fault = "the modules' extra states could not be set"
        if missing := self._set(client_state, {}):
            self._fault = (
                f"the job does not have the extra state of module '{missing[0]}'; load a "
                "checkpoint that the script saved, or to go on without it, save one and load that "
                "with load_module_strict=False"
            )
            return log.warning("%s", self._fault)
        self._fault = ""

    def load(self, client_state: bytes, saved: Mapping[str, Any], path: str, strict: bool) -> None:
        """Sets a checkpoint's states. `saved` has those that the script's own save added."""
        self._fault = f"{path} is loaded, but its modules' extra states could not be set"
        if missing := self._set(client_state, saved):
            message = f"{path} is loaded, but lacks the extra state of module '{missing[0]}'"
            if strict:
                self._fault = f"{message}; to keep the module's own, pass load_module_strict=False"
                raise ZerodError(self._fault)
            log.warning("%s, which keeps its own", message)
        self._fault = ""

    def _set(self, client_state: bytes, others: Mapping[str, Any]) -> list[str]:
        """Sets the states, and returns the names of the modules that have none."""
        if not (modules := self._find()):
            return []
        states = dict(others)
        with suppress(KeyError, RecursionError, TypeError, ValueError):
            states |= decode(json.loads(client_state)["extra_state"])
        saved_as = match_names(modules, states)
        for name, saved in saved_as.items():
            modules[name].set_extra_state(states[saved])
        return [name for name in modules if name not in saved_as]

    def _find(self) -> dict[str, nn.Module]:
        return {
            name: module
            for name, module in self._model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
            and type(module).set_extra_state is not nn.Module.set_extra_state
        }


def _values(modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    return {name: module.get_extra_state() for name, module in modules.items()}


def _encode(modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    try:
        data: dict[str, Any] = encode(_values(modules))
    except Exception as error:
        raise ConfigError(f"they cannot be read ({error!r})") from error
    if culprit := needs_fresh(data, "extra_state"):
        raise ConfigError(f"{culprit}, which only pickle could store")
    if (size := len(json.dumps(data, separators=(",", ":")))) > _MAX_BYTES:
        sizes = _native.format_bytes(size), _native.format_bytes(_MAX_BYTES)
        raise ConfigError("they take {} once encoded, and the limit is {}".format(*sizes))
    return data
