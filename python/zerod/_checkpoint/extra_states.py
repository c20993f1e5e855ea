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
        """If they `are_needed` by periodic saves or joiners, no step is taken without them."""
        self._model = model
        self._are_needed = are_needed
        self._modules: dict[str, nn.Module] = {}
        self._tensors: object = None
        self._is_given_up = False
        self._lack = ""  # Why the modules' states are not those of the job's step.
        self.of_step: dict[str, Any] = {}  # Encoded, for the open step's commit.

    def before_step(self, tensors: object) -> None:
        """The model is searched again only when the job's list of `tensors` is a new one."""
        if self._lack:
            raise ZerodError(self._lack)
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
        """By module. Empty if they are not the job's."""
        return {} if self._lack else _values(self._find())

    def encoded(self) -> dict[str, Any]:
        """The present values, or nothing if the job cannot hold them."""
        with suppress(ConfigError):
            return {} if self._lack else _encode(self._find())
        return {}

    def follow(self, client_state: bytes) -> None:
        """Takes the job's. Without them the weights can still be read, but not trained."""
        self._lack = "the modules' extra states could not be set"
        if missing := self._set(client_state, {}):
            self._lack = (
                f"the job does not have the extra state of module '{missing[0]}'; load a "
                "checkpoint that the script saved, or to go on without it, save one and load that "
                "with load_module_strict=False"
            )
            return log.warning("%s", self._lack)
        self._lack = ""

    def load(self, client_state: bytes, saved: Mapping[str, Any], path: str, strict: bool) -> None:
        """`saved` has those that the script's own save added, which may be too large for a job."""
        self._lack = f"{path} is loaded, but its modules' extra states could not be set"
        if missing := self._set(client_state, saved):
            news = f"{path} is loaded, but lacks the extra state of module '{missing[0]}'"
            if strict:
                self._lack = f"{news}; to keep the module's own, pass load_module_strict=False"
                raise ZerodError(self._lack)
            log.warning("%s, which keeps its own", news)
        self._lack = ""

    def _set(self, client_state: bytes, others: Mapping[str, Any]) -> list[str]:
        """Returns the modules for which there is none."""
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
