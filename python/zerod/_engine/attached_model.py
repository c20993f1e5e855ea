"""Attaches a model's tensors to its job, and again whenever the script changes them.

An amendment needs all trainers, and no pushed gradient. A change of what is trained, or a new name,
is followed at the next forward pass. Any other may come from a forward pass, and on some trainers
only. The step then leaves that tensor out, and the amendment follows it if all have proposed it.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from zerod._base.locking import exclusive
from zerod._checkpoint.description import AdapterWatch, describe
from zerod._client.connection import Connection
from zerod._config import Config
from zerod._engine.progress import Progress
from zerod._engine.removed import RemovedParameters
from zerod._gradients.gradients import Gradients
from zerod._hook import Hook, UntracedHook
from zerod._model import lazy
from zerod._model.backing import Resident
from zerod._model.changes import Changes, ChangeWatch, find_sources
from zerod._model.tensors import JobTensor, list_tensors
from zerod._model.wrappers import unwrap
from zerod._native import Kind
from zerod._optim.builder import check_parameters
from zerod._parallel.layout import Call, Layout
from zerod._updates.optimizer_hooks import OptimizerHooks
from zerod._weights.edits import Edits
from zerod._weights.weights import Weights
from zerod.errors import TrainerLost, ZerodError


class _Forwards(threading.local):
    """The forward passes that one thread has under way. Any thread may run one."""

    def __init__(self) -> None:
        self.with_peers: list[bool] = []  # For each, whether the peers take part.


class AttachedModel:
    """Owns the list of the job's `tensors`, and binds the weights and gradients to it."""

    def __init__(
        self,
        model: nn.Module,
        config: Config,
        connection: Connection,
        layout: Layout,
        progress: Progress,
        weights: Weights,
        gradients: Gradients,
        optimizer_hooks: OptimizerHooks,
        tensors: list[JobTensor],
    ) -> None:
        self.lock = connection.lock
        self.edits = Edits(model, connection, layout, weights)
        self._model = model
        self._optimizer = progress.optimizer
        self._config = config
        self._connection = connection
        self._schema = connection.schema
        self._membership = connection.membership
        self._rank_monitor = connection.rank_monitor
        self._layout = layout
        self._progress = progress
        self._weights = weights
        self._gradients = gradients
        self._optimizer_hooks = optimizer_hooks
        self._hooks: list[RemovableHandle] = []
        self._forwards = _Forwards()
        self._on_forward: Callable[[], None] | None = None
        self._owner: object = None
        self._removed = RemovedParameters()
        self._is_let_go = False
        self._deferred: Changes | None = None  # What the last backward or step has found.
        self._has_computed = False  # Whether the open step has had a forward pass with gradients.
        # The numbers of rejoins and trainers with which all have proposed the same changes.
        self._agreed: tuple[int, int] | None = None
        self._bind(tensors, weights.bind)

    def watch_forwards(self, on_forward: Callable[[], None]) -> None:
        """Has `on_forward` called before each forward pass of the model."""
        self._on_forward, model, config = on_forward, self._model, self._config
        if config.stage3 is not None or (config.overlap_step and self._layout.is_partitioned):
            self._hooks = [
                model.register_forward_pre_hook(Hook(self._before_forward), prepend=True),
                model.register_forward_hook(Hook(self._after_forward)),
                model.register_forward_hook(Hook(self._after_failure), always_call=True),
            ]
        elif not isinstance(model, torch.jit.ScriptModule):  # It takes no hooks.
            hook = UntracedHook(lambda *_: on_forward())
            self._hooks = [model.register_forward_pre_hook(hook, prepend=True)]

    @property
    def sees_forwards(self) -> bool:
        """Whether it is certain that calling the model calls `on_forward`."""
        model = self._model
        is_compiled = model._compiled_call_impl is not None or unwrap(model) is not model
        return bool(self._hooks) and not is_compiled

    def keep_alive(self, owner: object) -> None:
        """Holds a reference to `owner` for as long as the model is attached."""
        self._owner = owner

    def barrier(self, call: Call) -> None:
        """Prepares for a call that waits for all trainers at the coordinator."""
        self._weights.drop_cache(for_step=call == "step")
        if call in ("step", "change_of_parameters"):
            # So all of a team are in the job before any of it goes to the coordinator.
            self._membership.hold()
        self._weights.finish_gathering()
        self._layout.barrier(call)
        if call == "step":  # A step waits for the others just before its seal.
            return
        # After a restart, a load or a change must not go ahead without the ranks that are late.
        with suppress(TrainerLost):  # The next step raises it.
            self._rank_monitor.await_others(self._progress.steps, self._membership.count_trainers)

    @exclusive
    def follow_changes(self) -> None:
        """Between steps, amends the job to have the model's tensors. It waits for all trainers."""
        if not self._is_in_step and (self.find_changes() or self._schema.lacks_slots()):
            self._amend()

    @exclusive
    def keep_state_off_gpus(self, is_off: bool) -> None:
        """Between steps, chunks move only at an amendment."""
        if self._is_in_step:
            raise ZerodError("the optimizer's state can move only between two steps")
        if self._connection.withhold_gpu_memory(is_off):
            self._amend()

    def _amend(self) -> None:
        tensors, sources = self.list_present()
        present = {tensor.identity for tensor in tensors}
        removed = [tensor for tensor in self.tensors if tensor.identity not in present]
        added = [tensor for tensor, source in zip(tensors, sources, strict=True) if source < 0]
        self._optimizer_hooks.check_amendment(tensors)
        self._refuse_views(added, tensors)
        self.barrier("change_of_parameters")
        self.edits.write_all()
        # What leaves the job keeps its values if they fit, and what enters it may be a view.
        restored = removed if self._weights.fit_in_memory(removed) else []
        copies = self._weights.copy_released(restored + added)
        self._connection.amend(tensors, sources, describe(self._model, tensors))
        try:
            self._gradients.remove_hooks()
            for cell, values in copies.items():
                cell.backing = Resident(cell.backing.name, values)
            for parameter in (tensor.parameter for tensor in restored):
                if parameter is not None and lazy.cell_of(parameter) in copies:
                    lazy.make_plain(parameter, lazy.read(parameter))
            self._removed.update(removed, tensors, self._optimizer)
            self._bind(tensors, self._weights.rebind)
        except BaseException:
            self._connection.close()
            raise

    def _refuse_views(self, added: list[JobTensor], tensors: list[JobTensor]) -> None:
        """At stage 3 a new tensor gets memory of its own, and so could not follow a trained one."""
        trained = (t for t in tensors if t.kind is Kind.TRAINABLE and t not in added)
        names = {id(lazy.cell_of(tensor.value_as_found())): tensor.name for tensor in trained}
        for tensor in added:
            if (cell := lazy.cell_of(tensor.value_as_found())) is not None and id(cell) in names:
                raise ZerodError(
                    f"{tensor.name} was added as a view of {names[id(cell)]}; at stage 3 add it "
                    "before zerod.initialize, or add a clone()"
                )

    def follow_due_changes(self, in_forward: bool = False) -> None:
        """Follows the changes that cannot wait for the step's end.

        A forward pass allows any, for torch.func's sake. Backward and step refuse what is left.
        """
        if self._is_in_step or (in_forward and not torch.is_grad_enabled()):
            return
        try:
            changes = self._watch.find()
        except ZerodError:
            if in_forward:
                return
            raise
        has_computed, self._has_computed = self._has_computed, True
        if changes is None or (in_forward and changes.is_temporary):
            return
        known = set() if self._deferred is None else self._deferred.new_names
        if changes.urgent or (
            not has_computed and (self._config.deterministic or changes.new_names - known)
        ):
            self.follow_changes()
            self._has_computed = True

    def has_urgent_change(self) -> bool:
        """Whether what is trained has changed for good, and a backward pass may follow."""
        with suppress(ZerodError):
            changes = self._watch.find() if torch.is_grad_enabled() else None
            return changes is not None and bool(changes.urgent) and not changes.is_temporary
        return False

    def find_changes(self) -> Changes | None:
        """Call it outside forward passes, since it takes a replaced parameter to stay."""
        return self._watch.find(adopts=True)

    def list_present(self) -> tuple[list[JobTensor], list[int]]:
        """Returns the tensors that an amendment would give the job, and their sources in it."""
        former = {id(t.parameter): t.name for t in self.tensors} | self._removed.names
        check_parameters(self._optimizer, self._model, former)
        tensors = list_tensors(
            self._model, self._optimizer, self._config.dtype, self._connection.device, self.tensors
        )
        self._layout.assign_boxes(tensors)
        self._removed.refuse_returns(tensors)
        names = {name for tensor in self.tensors for name in tensor.names}
        for tensor in tensors:
            is_new = tensor.kind is Kind.FROZEN and id(tensor.parameter) not in former
            if is_new and tensor.value_as_found().requires_grad:
                raise ZerodError(
                    f"{tensor.name} was {'replaced' if tensor.name in names else 'added'} after "
                    "zerod.initialize, but is not in the optimizer, so it would never train; call "
                    "optimizer.add_param_group, or freeze it"
                )
        return tensors, find_sources(self.tensors, tensors)

    def send_edits(self) -> None:
        """Call it just before a seal, and after `refuse_changes`. It proposes what that found."""
        self._agreed, self._has_computed = None, False
        if self.edits.send(0 if self._deferred is None else self._deferred.digest):
            self._agreed = self._membership.rejoins, self._membership.trainers

    def after_step(self) -> None:
        """Call it once a step is over, whatever its outcome."""
        membership = self._membership
        membership.unless_lost(self.edits.join_ties)
        agreed, self._agreed = self._agreed, None
        # A trainer that has joined or returned since knows of no proposal.
        if agreed == (membership.rejoins, membership.trainers) and not membership.is_step_lost():
            self.follow_changes()

    @exclusive
    def let_go(self) -> None:
        """Makes the model an ordinary one, if this rank can hold all of it. All trainers call it.

        The job stays, and takes what the script then does to the model as edits and changes.
        """
        is_split = any(tensor.slice is not None for tensor in self.tensors)
        if self._is_in_step or is_split or not self._weights.fit_in_memory(self.tensors):
            return
        self.remove_hooks()
        self._is_let_go = True
        self._set_releasing(False)

    @exclusive
    def take_back(self) -> None:
        """Undoes `let_go`. All trainers call it."""
        if self._is_let_go:
            self.follow_changes()
            self._set_releasing(True)
            self._hook_again()

    def end_forwards(self) -> None:
        """Ends the forward passes that Ctrl-C cut short, since it calls no hook."""
        while self._forwards.with_peers:
            self._after_failure()

    def refuse_changes(self) -> None:
        """Raises for a change that the open step cannot go on with. Others wait for its end."""
        self._deferred = changes = self.find_changes()
        if changes is not None and changes.urgent:
            self.list_present()  # It may know a better remedy.
            raise ZerodError(
                f"{changes.urgent} within a step; make such changes after step(), and let the "
                "next forward pass call the model or the engine, outside any compiled function"
            )
        if changes is not None and self._config.deterministic:
            self._has_computed = False  # So the next forward pass follows the change.
            raise ZerodError(
                "a tensor was added, removed or resized within a step, which zerod.deterministic "
                "cannot repeat for each micro-batch; make the change between steps, if need be by "
                "a forward pass under torch.no_grad()"
            )
        if self._is_let_go:
            self._hook_again()

    def remove_hooks(self) -> None:
        self._gradients.remove_hooks()
        self._removed.remove_hooks()
        self._owner = None
        while self._hooks:
            self._hooks.pop().remove()

    @property
    def _is_in_step(self) -> bool:
        return bool(self._gradients.micro_batches or self._gradients.is_running)

    def _set_releasing(self, releases: bool) -> None:
        if self._config.stage3 is not None:
            self.barrier("change_of_parameters")
            self.edits.write_all()
            self._layout.partition(self.tensors)
            self._weights.set_releasing(releases)

    def _hook_again(self) -> None:
        assert self._on_forward is not None
        self._is_let_go = False
        self._gradients.bind(self.tensors)
        self.watch_forwards(self._on_forward)

    def _bind(
        self, tensors: list[JobTensor], bind_weights: Callable[[list[JobTensor]], None]
    ) -> None:
        self.tensors = tensors
        self.edits.bind(tensors)
        self._watch = ChangeWatch(self._model, self._optimizer, tensors)
        self._deferred, self._has_computed = None, False
        self._adapters = AdapterWatch(self._model, tensors)
        self._layout.partition(tensors)
        bind_weights(tensors)
        self._gradients.bind(tensors, takes=not self._is_let_go)

    def new_description(self) -> bytes:
        """Returns the model's description for a commit, if its adapters have changed."""
        return self._adapters.for_commit()

    def has_the_jobs_groups(self) -> bool:
        return self._watch.has_the_jobs_groups()

    def _before_forward(self, model: nn.Module, _: object) -> None:
        forwards = self._forwards.with_peers
        forwards.append(False)
        if len(forwards) == 1 and self._on_forward is not None:
            self._on_forward()
        if model.training and torch.is_grad_enabled():
            forwards[-1] = self._weights.begin_forward()

    def _after_forward(self, *_: object) -> None:
        self._weights.release_last_used()
        if (forwards := self._forwards.with_peers) and forwards[-1]:
            forwards[-1] = False
            self._weights.end_forward(failed=False)

    def _after_failure(self, *_: object) -> None:
        if (forwards := self._forwards.with_peers) and forwards.pop():
            self._weights.end_forward(failed=True)
