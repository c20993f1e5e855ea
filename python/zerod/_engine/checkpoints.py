"""An engine's saves and loads."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from zerod._base.logs import Meter, log
from zerod._checkpoint import user_state
from zerod._checkpoint.description import describe
from zerod._checkpoint.pending_save import PendingSave, SaveWatch
from zerod._checkpoint.storage import Storage
from zerod._client.connection import Connection
from zerod._config import Config
from zerod._engine.attached_model import AttachedModel
from zerod._engine.open_step import OpenStep
from zerod._engine.progress import Progress
from zerod._engine.saved_edits import SavedEdits
from zerod._model.changes import reshape_for_load
from zerod._model.tensors import JobTensor
from zerod._native import Kind, Loaded, Save, Trainer
from zerod._weights.edits import fingerprint_of
from zerod._weights.weights import Weights
from zerod.errors import CheckpointError, StorageTimeout, ZerodError

if TYPE_CHECKING:
    from zerod._native import Foreign

# In place of step_timeout_s, for a look at the storage that only decides on a warning.
_GLANCE_TIMEOUT_S = 4


@dataclass(frozen=True)
class Load:
    directory: str
    tag: str
    strict: bool
    optimizer_state: bool
    schedule: bool
    progress: bool
    foreign: "Foreign | None"


class Checkpoints:
    def __init__(
        self,
        config: Config,
        model: nn.Module,
        connection: Connection,
        progress: Progress,
        weights: Weights,
        open_step: OpenStep,
        attached: AttachedModel,
        is_reporter: bool,
    ) -> None:
        """Only the trainer that `is_reporter` logs what all trainers would log alike."""
        self._periodic = config.periodic_save
        self._step_timeout_s = config.step_timeout_s
        self._is_named = config.job is not None
        self._saved_edits: dict[JobTensor, int] = {}  # Their fingerprints, until the next step.
        self._model = model
        self._membership = membership = connection.membership
        self._schema = connection.schema
        self._weights = weights
        self._open = open_step
        self._gradient = open_step.gradient
        self._states = open_step.states
        self._own_updates = open_step.own_updates
        self._sealer = open_step.sealer
        self._edits = attached.edits
        self._attached = attached
        self._progress = progress
        self._extra_states = progress.extra_states
        self._is_reporter = is_reporter
        self._pending: SaveWatch | None = None
        self._failed: SaveWatch | None = None  # The first failed save that the script has not seen.
        self._loading: Load | None = None
        self._other_shapes: dict[str, list[int]] = {}  # With which the last load would have fitted.
        self._start = progress.steps, time.time()  # The step and the time at which it began.
        is_new = not membership.admission.is_resumed
        # Both hold until the first step. A load of a periodic save also clears the first.
        self._may_be_restart = is_reporter and is_new
        self._is_just_resumed = is_reporter and not is_new

    @property
    def _trainer(self) -> Trainer:
        return self._membership.trainer

    def save(
        self,
        directory: str,
        tag: str,
        client_state: Mapping[str, Any] | None,
        latest: bool,
        without_frozen: bool,
    ) -> PendingSave:
        encoded = user_state.pack(client_state, self._extra_states.values())
        self._sealer.restate("other")
        self._await_own_save()
        self._send_optimizer_state()
        start = partial(self._start_save, directory, tag, latest, without_frozen, encoded)
        edits = self._gather_edits(without_frozen)
        save = start(edits)
        try:
            edits.write_into(save, directory)
        except CheckpointError:
            if self._progress.trainers > 1:
                raise
            # The daemons may write where this trainer may not. A sole one can give them its edits.
            SaveWatch(save, directory).await_end()
            self._edits.write(self._weights.edited())
            save = start(edits := self._gather_edits(without_frozen))
            edits.write_into(save, directory)
        self._pending = SaveWatch(save, directory)
        is_kept = self._is_named and self._progress.trainers == 1
        self._saved_edits = {t: fingerprint_of(t) for t in edits.edited} if is_kept else {}
        return PendingSave(self._pending)

    def send_saved_edits(self) -> None:
        """Before a sole trainer leaves, its job gets the edits that it has saved and not undone."""
        saved = self._saved_edits
        if saved and self._membership.trainers == 1:
            edited = self._weights.edited([t for t in self._attached.tensors if t in saved])
            if unchanged := [each for each in edited if fingerprint_of(each) == saved[each]]:
                self._edits.write(unchanged)

    def _start_save(
        self,
        directory: str,
        tag: str,
        latest: bool,
        without_frozen: bool,
        encoded: bytes,
        edits: SavedEdits,
    ) -> Save:
        # A trainer that has yet to catch up knows less than the job does.
        state = b"" if self._trainer.is_behind() else self._progress.state()
        states = state, encoded, describe(self._model, edits.tensors)
        return self._trainer.start_save(
            directory,
            tag,
            latest,
            without_frozen,
            *states,
            edits.buffers,
            edits.specs,
            edits.origins,
        )

    def restate_last(self) -> None:
        """A periodic save waits for this."""
        self._sealer.restate("last")

    def before_step(self) -> None:
        self._progress.refuse_faults()
        self._saved_edits = {}
        self._extra_states.before_step(self._attached.tensors)
        if self._pending is not None and self._pending.poll(0):
            self._await_own_save()
        if self._may_be_restart and self._periodic is not None:
            directory = self._periodic.directory
            if _glance(directory, lambda: os.path.exists(os.path.join(directory, "latest"))):
                log.warning(
                    "%s has checkpoints, but this run has not resumed one; to resume, call "
                    "engine.load_checkpoint first",
                    directory,
                )
        self._may_be_restart = self._is_just_resumed = False

    def close(self) -> str:
        """Waits for saves. Returns the error of one that the script has not been told of."""
        error = self._await_saves()
        if self._failed and self._failed.unseen_error:
            return self._failed.unseen_error
        # The coordinator was lost before it could tell how the last periodic save had ended.
        if error and not error.startswith("cannot save"):
            step = self._unconfirmed_step()
            return f"the periodic save of step {step} was not confirmed: {error}" if step else ""
        return error

    def _unconfirmed_step(self) -> int:
        """Returns this engine's last step that was due to be saved, or 0 if its files are there."""
        assert self._periodic is not None
        first_step, first_time = self._start
        step = self._progress.steps - self._progress.steps % self._periodic.every_steps
        directory = self._periodic.directory
        with suppress(StorageTimeout):
            if Storage(directory, self._step_timeout_s).call(
                _is_saved, directory, step, first_time
            ):
                return 0
        return step if step > first_step else 0

    def load(self, request: Load) -> tuple[str | None, dict[str, Any] | None]:
        try:
            return self._load(request)
        except CheckpointError:
            shapes = self._other_shapes
            if not shapes or (undo := reshape_for_load(self._attached.tensors, shapes)) is None:
                raise
        try:
            return self._load(request)
        except CheckpointError:
            undo()
            self._attached.follow_changes()
            raise

    def _load(self, request: Load) -> tuple[str | None, dict[str, Any] | None]:
        self._other_shapes = {}
        self._attached.follow_changes()
        if self._attached.find_changes() is not None:
            raise CheckpointError(
                "the model's tensors have changed, which the job learns only at the end of the "
                "open step; finish that before the load"
            )
        self._attached.barrier("load_checkpoint")
        self._await_saves()
        self._trainer.forget_loaded()
        self._loading = request
        return self.finish_load()

    def finish_load(self) -> tuple[str | None, dict[str, Any] | None]:
        """Goes on with the load that was just asked for, or one that Ctrl-C interrupted."""
        if (request := self._loading) is None:
            return None, None
        meter = Meter()
        loaded = self._trainer.load(
            request.directory,
            request.tag,
            request.strict,
            request.optimizer_state,
            request.progress,
            "" if request.schedule else "without the schedule",
            lambda checking, *headway: meter.show("checking" if checking else "loading", *headway),
            request.foreign,
        )
        if loaded.path:
            self._weights.expect(loaded.tensors)
            self._open.drop(is_state_replaced=request.optimizer_state)
            self._progress.begin_step()
            if request.progress:
                self._note_restart(loaded, request)
                self._progress.load(
                    loaded.progress,
                    optimizer_state=request.optimizer_state,
                    schedule=request.schedule,
                )
                self._start = self._progress.steps, self._start[1]
        self._loading, self._other_shapes = None, loaded.other_shapes
        self._weights.refresh()
        if gained := self._schema.optional_slots().intersection(loaded.lacking_slots):
            self._schema.want_slots(gained)
            self._gradient.take_out()
            return self.load(request)
        loaded.raise_error()
        if self._is_reporter:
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
        client_state, extra = user_state.unpack(loaded.user_state, loaded.path)
        committed = loaded.progress.client_state
        self._extra_states.load(committed, extra, loaded.path, request.strict)
        return loaded.path, client_state

    def _note_restart(self, loaded: Loaded, request: Load) -> None:
        if self._periodic is not None and self._may_be_restart:
            directory, path, real = self._periodic.directory, loaded.path, os.path.realpath
            self._may_be_restart = _glance(
                directory, lambda: os.path.dirname(real(path)) != real(directory)
            )
        if (
            self._is_just_resumed
            and not request.tag
            and loaded.progress.step < self._progress.steps
        ):
            log.warning(
                "the job had resumed at step %d, and this load takes it back to step %d; to avoid "
                "that, load only if engine.resumed is false",
                self._progress.steps,
                loaded.progress.step,
            )

    def _await_saves(self) -> str:
        """Returns the last periodic save's error, if it has one."""
        self.restate_last()
        self._await_own_save()
        if self._periodic is not None:
            with suppress(ZerodError):  # The membership has ended, which has been reported.
                return _await(SaveWatch(self._trainer.watch_saves(), ""))
        return ""

    def _await_own_save(self) -> None:
        if self._pending is not None:
            if _await(self._pending) and not (self._failed and self._failed.unseen_error):
                self._failed = self._pending
            self._pending = None

    def _send_optimizer_state(self) -> None:
        if self._progress.trainers == 1:
            self._attached.follow_changes()
        edited = [tensor.name for tensor in self._states.edited()]
        shared = [own.twin.name for own in self._own_updates.edited()]
        if (edited or shared) and self._progress.trainers > 1:
            raise CheckpointError(
                f"the optimizer state of {(edited or shared)[0]} was edited since the last step, "
                "and the checkpoint would lack that; call "
                "optimizer.load_state_dict(optimizer.state_dict()) on every trainer before saving"
            )
        self._states.send()
        if shared:
            self._states.run_writing(self._own_updates.make_write)

    def _gather_edits(self, without_frozen: bool) -> SavedEdits:
        """They stay out of the job, since the script may undo them after the save."""
        attached = self._attached
        # This comes first, since it turns a frozen parameter's replacement into an edit.
        changed = None if attached.find_changes() is None else attached.list_present()
        edited = self._weights.edited()
        if without_frozen:
            edited = [tensor for tensor in edited if tensor.kind is not Kind.FROZEN]
        # What forward has done to buffers is part of a step.
        if self._open.has_gradients:
            edited = [tensor for tensor in edited if tensor.kind is not Kind.BUFFER]
        return SavedEdits(
            self._weights, self._schema, attached.tensors, edited, changed, without_frozen
        )


def _glance(directory: str, look: Callable[[], bool]) -> bool:
    """It is false if the storage does not answer."""
    try:
        return Storage(directory, _GLANCE_TIMEOUT_S).call(look)
    except StorageTimeout:
        return False


def _is_saved(directory: str, step: int, since: float) -> bool:
    for manifest in Path(directory).glob(f"global_step{step}*/manifest.json"):
        is_of_step = manifest.parent.name.partition("-")[0] == f"global_step{step}"
        with suppress(OSError):
            if is_of_step and manifest.stat().st_mtime >= since:
                return True
    return False


def _await(save: SaveWatch) -> str:
    """Logs and returns an error that the script has not seen."""
    save.await_end()
    if save.unseen_error:
        log.error("%s", save.unseen_error)
    return save.unseen_error
