"""Attaches a model's tensors to its job, and again whenever the script changes them."""

import threading
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import nn

from zerod._base.locking import exclusive
from zerod._checkpoint.description import AdapterWatch, describe
from zerod._client.connection import Connection
from zerod._config import Config
from zerod._engine.gradients import Gradients
from zerod._engine.progress import Progress
from zerod._hook import Hook
from zerod._model.tensors import JobTensor, list_tensors, replaced, walk
from zerod._native import Kind
from zerod._optim.builder import check_parameters
from zerod._optim.rules import rules_of
from zerod._parallel.layout import Call, Layout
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
        tensors: list[JobTensor],
    ) -> None:
        self.lock = connection.lock
        self._model = model
        self._optimizer = progress.optimizer
        self._config = config
        self._connection = connection
        self._membership = connection.membership
        self._rank_monitor = connection.rank_monitor
        self._layout = layout
        self._progress = progress
        self._weights = weights
        self._gradients = gradients
        self._hooks = []
        self._forwards = _Forwards()
        self._bind(tensors, weights.bind)
        if config.stage3 is not None or (config.overlap_step and layout.is_partitioned):
            self._hooks = [
                model.register_forward_pre_hook(Hook(self._before_forward), prepend=True),
                model.register_forward_hook(Hook(self._after_forward)),
                model.register_forward_hook(Hook(self._after_failure), always_call=True),
            ]

    def barrier(self, call: Call) -> None:
        """Prepares for a call that waits for all trainers at the coordinator."""
        self._weights.drop_cache()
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
        """Between steps, gives the job what was added or unfrozen. It waits for all trainers."""
        if self._gradients.micro_batches or self._gradients.is_running:
            return
        if self.find_change(trained_only=False) is None:
            return
        check_parameters(self._optimizer, self._model)
        tensors = list_tensors(
            self._model, self._optimizer, self._config.dtype, self._connection.device, self.tensors
        )
        self._layout.assign_boxes(tensors)
        present = {tensor.identity: tensor.id for tensor in self.tensors}
        sources = [present.get(tensor.identity, -1) for tensor in tensors]
        for tensor, source in zip(tensors, sources, strict=True):
            is_idle = tensor.kind is Kind.FROZEN and tensor.value_as_found().requires_grad
            if source < 0 and is_idle:
                raise ZerodError(
                    f"{tensor.name} was added after zerod.initialize, but not to the optimizer, so "
                    "it would never train; call optimizer.add_param_group, or freeze it"
                )
        self.barrier("change_of_parameters")
        self._weights.gather_edits()
        self._weights.write(self._weights.edited())
        specs = [tensor.spec() for tensor in tensors]
        self._connection.review_gpu_memory(tensors)
        description = describe(self._model, tensors)
        self._connection.trainer.amend(specs, rules_of(self._optimizer), sources, description)
        try:
            self._gradients.remove_hooks()
            self._bind(tensors, self._weights.rebind)
        except BaseException:
            self._connection.close()
            raise

    def follow_changes_in_forward(self) -> None:
        """Allows replaced parameters, for torch.func's sake. Backward and step refuse them."""
        try:
            is_due = torch.is_grad_enabled() and self.find_change(trained_only=False) is not None
        except ZerodError:
            return
        if is_due:
            self.follow_changes()

    def end_forwards(self) -> None:
        """Ends the forward passes that Ctrl-C cut short, since it calls no hook."""
        while self._forwards.with_peers:
            self._after_failure()

    def refuse_changes(self) -> None:
        if (change := self.find_change(trained_only=True)) is not None:
            raise ZerodError(
                f"{change} within a step; make such changes after step(), and let the next "
                "forward pass go through engine(...)"
            )

    def remove_hooks(self) -> None:
        self._gradients.remove_hooks()
        for hook in self._hooks:
            hook.remove()

    def _bind(
        self, tensors: list[JobTensor], bind_weights: Callable[[list[JobTensor]], None]
    ) -> None:
        self.tensors = tensors
        self._names = {name for tensor in tensors for name in tensor.names}
        self._groups = self._present_groups()
        self._adapters = AdapterWatch(self._model, tensors)
        self._layout.partition(tensors)
        bind_weights(tensors)
        self._gradients.bind(tensors)

    def find_change(self, trained_only: bool) -> str | None:
        """Describes a change of the model or the optimizer that the job does not know of yet."""
        present = {name: value for name, _, _, value in walk(self._model)}
        unknown = {id(value): name for name, value in present.items()}
        listed = {member for group in self._groups for member in group}
        unfrozen = None
        for tensor in self.tensors:
            if tensor.parameter is None:
                continue
            if unknown.pop(id(tensor.parameter), None) is None:
                raise replaced(tensor.name)
            is_listed = id(tensor.parameter) in listed
            if tensor.kind is Kind.FROZEN and is_listed and tensor.parameter.requires_grad:
                unfrozen = f"{tensor.name} was unfrozen"
        for name in unknown.values():
            if isinstance(value := present[name], nn.Parameter) and value.requires_grad:
                return f"{name} was added"
        if not self.has_the_jobs_groups():
            return "the optimizer's parameters or groups changed"
        if not trained_only and (new := present.keys() - self._names):
            return f"{min(new)} was added or renamed"
        return unfrozen

    def new_description(self) -> bytes:
        """Returns the model's description for a commit, if its adapters have changed."""
        return self._adapters.for_commit()

    def has_the_jobs_groups(self) -> bool:
        return self._present_groups() == self._groups

    def _present_groups(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self._optimizer.param_groups]

    def _before_forward(self, model: nn.Module, _: object) -> None:
        forwards, releases = self._forwards.with_peers, self._config.stage3 is not None
        forwards.append(False)
        if releases and len(forwards) == 1:
            self.follow_changes_in_forward()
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
