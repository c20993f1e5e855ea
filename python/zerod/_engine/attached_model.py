"""Ties a model's tensors to its job, and again whenever the script changes which there are."""

import threading
from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from zerod._base.locking import exclusive
from zerod._checkpoint.description import AdapterWatch, describe
from zerod._client.connection import Connection
from zerod._config import Config
from zerod._engine.gradients import Gradients
from zerod._hook import Hook
from zerod._model.tensors import JobTensor, list_tensors, replaced, walk
from zerod._native import Kind
from zerod._optim.builder import check_parameters
from zerod._optim.rules import rule_of
from zerod._parallel.team import Call, Team
from zerod._parallel.tensor_parallel import Splitting
from zerod._weights.weights import Weights
from zerod.errors import ZerodError


class _Forwards(threading.local):
    """A thread's forward passes that are under way. Any thread may run one."""

    def __init__(self) -> None:
        self.with_team: list[bool] = []  # For each, whether the team joins in.


class AttachedModel:
    """`weights` and `gradients` are replaced whenever `tensors` is."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        config: Config,
        connection: Connection,
        tensors: list[JobTensor],
        splitting: Splitting | None,
    ) -> None:
        self.splitting = splitting
        self.lock = connection.lock
        self.rejoin_in_step = connection.rejoin  # The stepper has one that tells of a rollback.
        self.await_returns: Callable[[], None] = lambda: None  # The stepper sets its own.
        self._model = model
        self._optimizer = optimizer
        self._config = config
        self._connection = connection
        self._hooks = []
        self._forwards = _Forwards()
        roster = connection.roster
        self.team = None if roster is None or splitting else Team(roster, config, connection)
        # Those with whom this trainer is admitted, is lost and rejoins.
        self.fellows = self.team if splitting is None else splitting.group
        try:
            self._bind(tensors)
        except BaseException:
            if self.team is not None:
                self.team.close()
            raise
        if config.stage3 is not None or (config.overlap_step and self.team is not None):
            self._hooks = [
                model.register_forward_pre_hook(Hook(self._before_forward), prepend=True),
                model.register_forward_hook(Hook(self._after_forward)),
                model.register_forward_hook(Hook(self._after_failure), always_call=True),
            ]

    def meet(self, call: Call) -> None:
        """Before a call that waits for all trainers at the coordinator."""
        self.weights.released.clear()
        if call in ("step", "change_of_parameters"):
            # So all of a team are in the job before any of it goes to the coordinator.
            self._connection.hold()
        if self.team is not None:
            self.finish_gathering()
            self.team.meet(call)
        if call != "step":  # That waits just before its seal.
            self.await_returns()

    def finish_gathering(self) -> None:
        """With overlap_step a rank owes its team the last step's weights, before anything else."""
        if self.weights.gathered is not None:
            self.weights.gathered.finish()

    @exclusive
    def follow_changes(self) -> None:
        """Between steps, gives the job what was added or unfrozen. It waits for all trainers."""
        if self.gradients.micro_batches or self.gradients.is_running:
            return
        if self.find_change(trained_only=False) is None:
            return
        check_parameters(self._optimizer, self._model)
        tensors = list_tensors(
            self._model, self._optimizer, self._config.dtype, self._connection.device, self.tensors
        )
        if self.splitting is not None:
            self.splitting.describe(tensors)
        present = {tensor.identity: tensor.id for tensor in self.tensors}
        sources = [present.get(tensor.identity, -1) for tensor in tensors]
        for tensor, source in zip(tensors, sources, strict=True):
            is_idle = tensor.kind is Kind.FROZEN and tensor.value_as_found().requires_grad
            if source < 0 and is_idle:
                raise ZerodError(
                    f"{tensor.name} was added after zerod.initialize, but not to the optimizer, so "
                    "it would never train; call optimizer.add_param_group, or freeze it"
                )
        self.meet("change_of_parameters")
        self.weights.share_edits()
        self.weights.write(self.weights.edited())
        specs, groups = [tensor.spec() for tensor in tensors], len(self._optimizer.param_groups)
        self._connection.review_gpu_memory(tensors)
        description = describe(self._model, tensors)
        self._connection.trainer.amend(
            specs, rule_of(self._optimizer), groups, sources, description
        )
        try:
            self.gradients.remove_hooks()
            released = self.weights.released
            self._bind(tensors)
            released.is_outdated = True
        except BaseException:
            self._connection.close()
            raise

    def follow_changes_in_forward(self) -> None:
        """torch.func replaces parameters for one call. Backward and step refuse what lasts."""
        try:
            is_due = torch.is_grad_enabled() and self.find_change(trained_only=False) is not None
        except ZerodError:
            return
        if is_due:
            self.follow_changes()

    def follow_placement(self) -> None:
        """After chunks have moved, or may have. All of a team call it."""
        self._connection.transfers.follow_placement()
        if self.team is not None and self.team.is_whole:
            self.weights.released.clear()
            self.team.bind(self.tensors)
            self.weights.expect(range(len(self.tensors)))

    def end_forwards(self) -> None:
        """Ctrl-C ends a forward pass without calling any hook."""
        while self._forwards.with_team:
            self._after_failure()

    def refuse_changes(self) -> None:
        if (change := self.find_change(trained_only=True)) is not None:
            raise ZerodError(
                f"{change} within a step; make such changes after step(), and let the next "
                "forward pass go through engine(...)"
            )

    def remove_hooks(self) -> None:
        self.gradients.remove_hooks()
        for hook in self._hooks:
            hook.remove()

    def _bind(self, tensors: list[JobTensor]) -> None:
        self.tensors = tensors
        self._names = {name for tensor in tensors for name in tensor.names}
        self._groups = self._present_groups()
        self.adapters = AdapterWatch(self._model, tensors)
        if self.team is not None:
            self.team.bind(tensors)
        self.weights = Weights(
            self._model,
            tensors,
            self._config,
            self._connection,
            self.team,
            self.splitting,
            lambda: self.rejoin_in_step(),
        )
        self.gradients = Gradients(
            tensors, self._connection, self._config.stage < 2, self.team, self._config.deterministic
        )

    def find_change(self, trained_only: bool) -> str | None:
        """What the job does not know of yet."""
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

    def has_the_jobs_groups(self) -> bool:
        return self._present_groups() == self._groups

    def _present_groups(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self._optimizer.param_groups]

    def _before_forward(self, model: nn.Module, _: object) -> None:
        forwards, releases = self._forwards.with_team, self._config.stage3 is not None
        forwards.append(False)
        if releases and len(forwards) == 1:
            self.follow_changes_in_forward()
        if self.team is None or not (model.training and torch.is_grad_enabled()):
            return
        if releases:
            self.team.begin_pass()
            self.weights.released.begin_pass()
            forwards[-1] = True
        elif self.weights.gathered is not None:
            forwards[-1] = self.weights.gathered.begin_forward()

    def _after_forward(self, *_: object) -> None:
        self.weights.released.rest()
        if (forwards := self._forwards.with_team) and forwards[-1]:
            forwards[-1] = False
            self._end_forward_with_team(failed=False)

    def _after_failure(self, *_: object) -> None:
        if (forwards := self._forwards.with_team) and forwards.pop():
            self._end_forward_with_team(failed=True)

    def _end_forward_with_team(self, failed: bool) -> None:
        assert self.team is not None and self.weights.gathered is not None
        if self._config.stage3 is not None:
            self.team.end_pass(failed)
        else:
            self.weights.gathered.end_forward(failed)
