"""The parameters that a stage-3 trainer does not keep."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from zerod._base.allocation import return_freed
from zerod._base.locking import exclusive
from zerod._base.logs import log
from zerod._client.membership import Membership
from zerod._client.transfers import Transfers
from zerod._config import Stage3
from zerod._model import lazy
from zerod._model.backing import Backing, Edit, Resident, count_users, withdraw_unused
from zerod._model.tensors import JobTensor, is_plain
from zerod._native import Kind
from zerod._parallel.layout import Layout
from zerod._parallel.team import Team
from zerod._weights.cache import Cache, Fetch, Values
from zerod.errors import ZerodError


class JobBacking(Backing):
    """The job has the values, except for edits that have yet to reach it."""

    belongs_to_job = True
    unit: int

    def __init__(self, tensor: JobTensor, released: "Released") -> None:
        super().__init__(tensor.name, tensor.device)
        self.tensor = tensor
        self.released = released
        self.lock = released.lock
        self.edited: torch.Tensor | None = None

    @property
    def is_loading(self) -> bool:
        return self.released.loading is not None

    @exclusive
    def is_edited(self) -> bool:
        self.keep_changes()
        self.check_copied_memory()
        if self.edited is not None and self.exposed is not None and count_users(self.exposed):
            self.released.check_untied(self.tensor, self.exposed)
        return self.edited is not None

    def read(self) -> torch.Tensor:
        if self.edited is not None:
            return self.edited
        return self.released.use(self.unit)[self.tensor.id]

    def copy(self) -> torch.Tensor:
        with torch.inference_mode(False):
            if self.edited is not None:
                return self.edited.clone()
            values = torch.empty(self.tensor.own_shape, dtype=self.tensor.dtype, device=self.device)
        self.fetch_into(values)
        return values

    def fetch_into(self, values: torch.Tensor) -> None:
        self.released.fetch({self.tensor.id: values})

    def keep(self, values: torch.Tensor) -> None:
        if self.edited is None:
            self.released.note_edit(self.tensor)
        self.edited = values

    def replacement(self, values: torch.Tensor) -> Backing | None:
        """A parameter that is resized stays in memory until the job has been amended."""
        if (
            values.shape == self.tensor.own_shape
            or lazy.backing_of(self.tensor.parameter) is not self
        ):
            return None
        self.tensor.is_outdated = True
        return Resident(self.name, values)

    def edit(self, edit: Edit) -> None:
        loading = self.released.loading
        is_copy = edit.operator is torch.ops.aten.copy_.default and edit.geometry is None
        if loading is not None and is_copy and edit.args[0].shape == self.tensor.shape:
            loading[self.tensor.id] = edit.args[0]
            return
        if loading is not None and self.tensor.id in loading:
            self.keep(lazy.copy_of(loading.pop(self.tensor.id).to(self.device, self.tensor.dtype)))
        super().edit(edit)


class _OnHost(Backing):
    """Keeps a GPU's weight in main memory, for a state dict that outlives its engine."""

    def __init__(self, name: str, values: torch.Tensor) -> None:
        super().__init__(name, values.device)
        self._values = values.cpu()

    def read(self) -> torch.Tensor:
        return self._values.to(self.device)

    def copy(self) -> torch.Tensor:
        return self._values.to(self.device, copy=True)

    def keep(self, values: torch.Tensor) -> None:
        self._values = values


class _ClosedJob(Backing):
    belongs_to_job = True

    def read(self) -> torch.Tensor:
        raise ZerodError(
            f"{self.name} stayed with the job when its engine closed; before close(), call "
            "engine.save_checkpoint() or engine.full_state_dict()"
        )

    def copy(self) -> torch.Tensor:
        return self.read()

    def keep(self, values: torch.Tensor) -> None:
        self.read()


class _OwnFetch:
    """A fetch without peers. A lone trainer that is cut off rejoins, since it needs the weights."""

    def __init__(
        self,
        membership: Membership,
        transfers: Transfers,
        may_rejoin: bool,
        tensors: dict[int, JobTensor],
        values: Values,
    ) -> None:
        self._membership, self._transfers = membership, transfers
        self._may_rejoin = may_rejoin
        self._values = [(tensors[index].target, each) for index, each in values.items()]
        self._fetch = self._transfers.start_fetch(self._values)

    def wait(self) -> None:
        while not self._transfers.await_fetch(self._fetch):
            if not self._may_rejoin:
                return self._transfers.fetch(self._values)  # This raises the failure, if it lasts.
            if self._membership.has_failed():
                self._membership.rejoin()
            self._fetch = self._transfers.start_fetch(self._values)

    def drop(self) -> None:
        self._transfers.drop_fetch(self._fetch)


class Released:
    def __init__(
        self,
        model: nn.Module,
        tensors: list[JobTensor],
        limits: Stage3 | None,
        membership: Membership,
        transfers: Transfers,
        layout: Layout,
    ) -> None:
        """Releases the parameters that `limits` does not let stay. Without limits, all stay."""
        self.backings: dict[int, JobBacking] = {}
        # During load_state_dict: what is to be written, by tensor id, in place of copies of it.
        self.loading: dict[int, torch.Tensor] | None = None
        self.lock = membership.lock
        self.is_outdated = False  # The job's tensors have changed, and so may have their ids.
        self._pass_thread: int | None = None  # Only this thread's reads involve the peers.
        self._model = model
        self._tensors = tensors
        self._limits = limits = limits or Stage3()
        self._adopt = transfers.adopt
        by_id = {tensor.id: tensor for tensor in tensors}
        self._start_alone = partial(_OwnFetch, membership, transfers, layout.is_alone, by_id)
        self._layout = layout
        self._edited_elements = 0
        with _swappable(model):
            lazy.give_ties_memory(tensor.value_as_found() for tensor in tensors)
            self._release(tensors)
        withdraw_unused()
        if self.backings:
            return_freed()
        groups = self._group()
        for unit, group in enumerate(groups):
            for tensor in group:
                self.backings[tensor.id].unit = unit
        self.cache = self._own_cache = Cache(groups, limits, self._start_each_alone)
        if isinstance(layout, Team):
            # What a rank reads outside the team's passes must not change what it asks for within
            # them, or ranks that run the same modules would no longer keep in step.
            self.cache = Cache(groups, limits, lambda units: list(layout.gather(units)))

    @exclusive
    def use(self, unit: int) -> Values:
        self._check_current()
        is_together = self._layout.is_in_pass and self._runs_passes()
        cache = self.cache if is_together else self._own_cache
        self._adopt(())  # Before a prefetch that another stream began is finished.
        values = cache.use(cache.units[unit])
        self._adopt(values.values())
        return values

    @exclusive
    def begin_pass(self) -> None:
        self._pass_thread = threading.get_ident()
        if self._own_cache is not self.cache:
            self._own_cache.clear()

    @contextmanager
    def backward(self) -> Iterator[None]:
        self.begin_pass()
        self.cache.in_backward = True
        try:
            yield
        finally:
            self.cache.in_backward = False
        self.rest()

    @exclusive
    def rest(self) -> None:
        for cache in {self.cache, self._own_cache} if self._runs_passes() else {self._own_cache}:
            cache.rest()
        withdraw_unused()

    @exclusive
    def clear(self) -> None:
        for cache in {self.cache, self._own_cache}:
            cache.clear()

    @exclusive
    def end_step(self, changed: Collection[int] = ()) -> None:
        for cache in {self.cache, self._own_cache}:
            cache.end_step(changed)

    @exclusive
    def note_step(self) -> None:
        for cache in {self.cache, self._own_cache}:
            cache.note_step()

    @exclusive
    def fetch(self, values: Values) -> None:
        """Fills `values` from the daemons at once, without any other trainer's help."""
        self._check_current()
        self._start_alone(values).wait()

    def note_edit(self, tensor: JobTensor) -> None:
        before = self._edited_elements
        self._edited_elements += tensor.own_shape.numel()
        if before <= max(self._limits.max_live, 1 << 26) < self._edited_elements:
            log.warning(
                "edited weights stay in memory until the next step, and now exceed "
                "stage3_max_live_parameters; edit them within "
                "zerod.zero.GatheredParameters(..., modifier_rank=0), a few at a time"
            )

    def check_untied(self, tensor: JobTensor, memory: torch.Tensor) -> None:
        """Raises if another tensor lies in a released one's `memory`, and either is trained."""
        start, end = memory.data_ptr(), memory.data_ptr() + memory.nbytes
        for other in self._tensors:
            if other is tensor or Kind.TRAINABLE not in (tensor.kind, other.kind):
                continue
            value = other.value() if other.has_form else None
            if (backing := lazy.backing_of(value)) is not None:
                value = backing.exposed
            if value is not None and start - value.nbytes < value.data_ptr() < end:
                raise ZerodError(
                    f"{tensor.name} and {other.name} were given the same .data after "
                    "zerod.initialize; at stage 3 do that before it, or assign one Parameter to "
                    "both, and otherwise assign a clone()"
                )

    @exclusive
    def renew(self, ids: Iterable[int]) -> None:
        """Notes that the job has newer values of these tensors, which also replace any edits."""
        backings = [self.backings[index] for index in ids]
        if not backings:
            return
        self.end_step(changed=[backing.unit for backing in backings])
        withdraw_unused()
        # So that autograd refuses a compiled graph from before, which has saved only these.
        torch.autograd.graph.increment_version([backing.graph_input for backing in backings])
        for backing in backings:
            backing.edited = None
            backing.refill(backing.fetch_into)
        edits = (backing.edited for backing in self.backings.values())
        self._edited_elements = sum(values.numel() for values in edits if values is not None)
        self._layout.renew_partition([backing.tensor for backing in backings])

    @exclusive
    def give_back(self, restore: bool) -> None:
        """Gives the model its weights, if they are within the limit and can still be fetched.

        Beyond the limit it keeps those that the script holds, as in a state dict.
        """
        parameters = [
            parameter
            for backing in self.backings.values()
            if (parameter := backing.tensor.parameter) is not None
            and lazy.backing_of(parameter) is backing
        ]
        fits = sum(parameter.numel() for parameter in parameters) <= self._limits.max_live
        try:
            with _swappable(self._model):
                self.clear()
                withdraw_unused()
                for parameter in parameters if restore else ():
                    _restore(parameter, fits)
        except ZerodError as error:
            log.warning("the model does not get its weights back: %s", error)
        finally:
            for parameter in parameters:
                if isinstance(backing := lazy.backing_of(parameter), JobBacking):
                    lazy.make_lazy(
                        parameter,
                        _ClosedJob(backing.name, backing.device),
                        parameter.shape,
                        parameter.dtype,
                    )

    def _runs_passes(self) -> bool:
        return threading.get_ident() == self._pass_thread

    def _check_current(self) -> None:
        if self.is_outdated:
            raise ZerodError(
                "this parameter was removed from its model and has no values any more, or another "
                "thread changed the model's parameters during this read"
            )

    def _release(self, tensors: list[JobTensor]) -> None:
        threshold, persistent, stuck = self._limits.persistence_threshold, 0, []
        for tensor in tensors:
            if (parameter := tensor.parameter) is None:
                continue
            elements = tensor.own_shape.numel()
            has_room = persistent + elements <= self._limits.max_persistent
            if (
                threshold is None
                or tensor.must_stay
                or elements == 0
                or (elements <= threshold and has_room)
            ):
                persistent += elements
                if lazy.backing_of(parameter) is not None:
                    if (memory := _memory_of(tensor, parameter)) is None:
                        memory = torch.empty(
                            tensor.own_shape, dtype=tensor.dtype, device=tensor.device
                        )
                    lazy.make_plain(parameter, memory)
            elif not tensor.can_become_lazy or not self._make_lazy(tensor, parameter):
                stuck.append(tensor.name)
        if stuck:
            log.warning(
                "%s and %d more stay in memory: a parameter can be released only if it is a plain "
                "nn.Parameter that no view, weak reference or autograd graph holds at initialize",
                stuck[0],
                len(stuck) - 1,
            )

    def _make_lazy(self, tensor: JobTensor, parameter: nn.Parameter) -> bool:
        """The weight keeps its memory while the script holds that, as in an earlier state dict."""
        memory, backing = _memory_of(tensor, parameter), JobBacking(tensor, self)
        if memory is not None and not is_plain(memory):
            if count_users(memory) > 1:  # The parameter is one.
                return False
            memory = None
        try:
            lazy.make_lazy(parameter, backing, tensor.own_shape, tensor.dtype)
        except RuntimeError:
            return False
        if memory is not None and count_users(memory):
            backing.share(memory, is_edit=False)
        self.backings[tensor.id] = backing
        return True

    def _group(self) -> list[list[JobTensor]]:
        """Groups the released tensors by module, unless a module alone is over the limit."""
        by_module = defaultdict(list)
        for backing in self.backings.values():
            by_module[id(backing.tensor.owner)].append(backing.tensor)
        groups = []
        for tensors in by_module.values():
            fits = sum(tensor.own_shape.numel() for tensor in tensors) <= self._limits.max_live
            groups += [tensors] if fits else [[tensor] for tensor in tensors]
        return groups

    def _start_each_alone(self, units: list[Values]) -> list[Fetch]:
        return [self._start_alone(values) for values in units]


def _memory_of(tensor: JobTensor, parameter: nn.Parameter) -> torch.Tensor | None:
    """Returns the parameter's memory, unless a cast or a move is to replace it anyway."""
    memory = lazy.hand_over(parameter)
    if memory is None or (memory.dtype, memory.device) != (tensor.dtype, tensor.device):
        return None
    return memory


def _restore(parameter: nn.Parameter, fits: bool) -> None:
    backing = lazy.backing_of(parameter)
    assert backing is not None
    if (values := backing.exposed) is None:
        if not fits and not lazy.is_in_state_dict(parameter):
            return
        values = backing.copy()
    if fits:
        lazy.make_plain(parameter, values)
    else:
        keep = Resident if values.is_cpu or values is backing.exposed else _OnHost
        lazy.make_lazy(parameter, keep(backing.name, values), values.shape, values.dtype)


@contextmanager
def _swappable(model: nn.Module) -> Iterator[None]:
    """Lets the model's parameters become lazy or plain within the block."""
    recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    for rnn in recurrent:
        rnn._flat_weight_refs = []
    try:
        yield
    finally:
        for rnn in recurrent:
            rnn._init_flat_weights()
        for module in model.modules():
            is_lazy = any(lazy.backing_of(value) for value in module._parameters.values())
            (lazy.guard_state_dict if is_lazy else lazy.unguard_state_dict)(module)
