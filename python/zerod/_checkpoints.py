"""An engine's saves and loads."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from zerod._config import Config
from zerod._connection import Connection
from zerod._gradients import Gradients
from zerod._logging import Meter, log
from zerod._native import Kind
from zerod._pending_save import PendingSave
from zerod._progress import Progress
from zerod._tagged_json import decode, encode, needs_fresh
from zerod._weights import Weights
from zerod.errors import CheckpointError, ZerodError


@dataclass(frozen=True)
class Load:
    directory: str
    tag: str
    strict: bool
    optimizer_state: bool
    schedule: bool
    progress: bool


class Checkpoints:
    def __init__(
        self,
        config: Config,
        connection: Connection,
        weights: Weights,
        gradients: Gradients,
        progress: Progress,
        speaks: bool,
    ) -> None:
        """What all trainers would log alike is logged by the one that `speaks`."""
        self._periodic = config.periodic_save
        self._connection = connection
        self._weights = weights
        self._gradients = gradients
        self._progress = progress
        self._speaks = speaks
        self._pending: PendingSave | None = None
        self._loading: Load | None = None
        self._may_be_restart = speaks and connection.trainer.admission.needs_weights
        self._warned_of_buffers = False

    def save(
        self,
        directory: str,
        tag: str,
        user_state: Mapping[str, Any] | None,
        latest: bool,
        without_frozen: bool,
    ) -> PendingSave:
        encoded = _encode_user_state(user_state)
        self._await_own_save()
        self._send_edits()
        save = self._connection.trainer.start_save(
            directory, tag, latest, without_frozen, self._progress.state(), encoded
        )
        self._pending = PendingSave(save, directory)
        return self._pending

    def before_step(self) -> None:
        if self._pending is not None and self._pending.done():
            self._await_own_save()
        if self._may_be_restart and self._periodic is not None:
            directory = self._periodic.directory
            if os.path.exists(os.path.join(directory, "latest")):
                log.warning(
                    "%s has checkpoints, but this run starts afresh and its own will replace them; "
                    "to resume, call engine.load_checkpoint first",
                    directory,
                )
        self._may_be_restart = False

    def await_saves(self) -> None:
        """Logs what fails."""
        self._await_own_save()
        if self._periodic is not None:
            with suppress(ZerodError):  # The membership has ended, which has been reported.
                self._pending = PendingSave(self._connection.trainer.watch_saves(), "")
            self._await_own_save()

    def load(self, request: Load) -> tuple[str | None, dict[str, Any] | None]:
        self.await_saves()
        self._connection.trainer.forget_loaded()
        self._loading = request
        return self.finish_load()

    def finish_load(self) -> tuple[str | None, dict[str, Any] | None]:
        """Goes on with the load that was just asked for, or one that Ctrl-C interrupted."""
        if (request := self._loading) is None:
            return None, None
        meter = Meter()
        loaded = self._connection.trainer.load(
            request.directory,
            request.tag,
            request.strict,
            request.optimizer_state,
            request.progress,
            lambda checking, *headway: meter.show("checking" if checking else "loading", *headway),
        )
        if loaded.path:
            self._may_be_restart = False
            self._weights.expect(loaded.tensors)
            self._gradients.reset()
            if request.progress:
                self._progress.load(
                    loaded.progress, loss_scale=request.optimizer_state, schedule=request.schedule
                )
        self._loading = None
        self._weights.refresh()
        loaded.raise_error()
        if self._speaks:
            for warning in loaded.warnings:
                log.warning("%s", warning)
            if loaded.path:
                log.info("loaded %s, of step %d", loaded.path, loaded.progress.step)
            else:
                log.warning(
                    "there is no checkpoint in %s, so nothing was loaded", request.directory
                )
        if not loaded.path:
            return None, None
        return loaded.path, _decode_user_state(loaded.user_state, loaded.path)

    def _await_own_save(self) -> None:
        if self._pending is not None:
            self._pending._await_end()
            if news := self._pending._take_news():
                log.error("%s", news)
            self._pending = None

    def _send_edits(self) -> None:
        """Sending is collective and saving is not, so only a sole trainer can."""
        edited = self._weights.edited()
        parameters = [tensor for tensor in edited if tensor.kind is not Kind.BUFFER]
        if self._gradients.micro_batches:  # What forward has done to buffers is part of a step.
            edited = parameters
        if not edited:
            return
        if self._progress.trainers == 1:
            return self._weights.write(edited)
        remedy = "call engine.load_state_dict(model.state_dict()) on every trainer before saving"
        if parameters:
            raise CheckpointError(
                f"{parameters[0].name} has changed since the last step, and the checkpoint would "
                f"lack that; {remedy}"
            )
        if not self._warned_of_buffers:
            self._warned_of_buffers = True
            log.warning(
                "%s has changed since the last step, and is saved as it was then; to save the "
                "change, %s",
                edited[0].name,
                remedy,
            )


def _encode_user_state(state: Mapping[str, Any] | None) -> bytes:
    if state is not None and not isinstance(state, Mapping):
        raise CheckpointError(f"client_state must be a dict, not a {type(state).__name__}")
    try:
        data = encode(dict(state or {}))
    except RecursionError:
        raise CheckpointError("client_state contains itself") from None
    if place := needs_fresh(data, "client_state"):
        raise CheckpointError(
            f"{place} is an object that only pickle could store, and zerod never unpickles; use "
            "numbers, strings, bytes, tensors, arrays, paths, and containers of them"
        )
    return json.dumps(data, separators=(",", ":")).encode()


def _decode_user_state(text: bytes, path: str) -> dict[str, Any]:
    try:
        return dict(decode(json.loads(text))) if text else {}
    except Exception as error:
        raise ZerodError(f"{path} is loaded, but its client_state is unreadable: {error}") from None
