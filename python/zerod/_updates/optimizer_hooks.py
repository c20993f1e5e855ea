"""Makes the `step`, the `state` and the state dict of the script's optimizer act on the job."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim import Optimizer

from zerod._base.logs import log
from zerod._model.tensors import JobTensor
from zerod._optim.combined import members_of, parameters_of
from zerod._optim.rules import runs_in_trainers
from zerod._optim.twin import StepCall
from zerod._updates.modes import Modes
from zerod._updates.own_updates import OwnUpdates
from zerod._updates.state_view import Entry, References, StateView
from zerod._updates.states import States
from zerod.errors import ZerodError


class OptimizerHooks:
    """It serves an optimizer, and each member of a combined one."""

    def __init__(self, optimizer: Optimizer, states: States, own_updates: OwnUpdates) -> None:
        self._own_updates = own_updates
        self._optimizer = optimizer
        self._states = states
        self._references = References(states)
        self._views = {each: self._make_view(each) for each in _with_members(optimizer)}
        self._modes: list[Modes] = []
        self._loaded: dict[Any, Any] = {}
        self._hooks: list[Any] = []

    def begin(
        self, step: weakref.WeakMethod[Callable[[StepCall], None]], modes: dict[Optimizer, Modes]
    ) -> None:
        """`step` is the engine's, which an optimizer does not keep open."""
        for each, view in self._views.items():
            each.state = view  # type: ignore[assignment]
            vars(each)["step"] = MethodType(_make_step(step), each)
            # GradScaler then unscales the gradients itself, as for an optimizer that is not fused.
            vars(each)["_step_supports_amp_scaling"] = False
            before = each.register_load_state_dict_pre_hook(self._before_load)
            after = each.register_load_state_dict_post_hook(self._after_load, prepend=True)
            self._hooks += [each.register_state_dict_post_hook(_with_plain_entries), before, after]
            vars(each)["load_state_dict"] = partial(self._load, each, before.id, after.id)
        self._modes = list(modes.values())
        for each, own in modes.items():
            vars(each).update({name: partial(own.switch, name) for name in ("train", "eval")})

    def take_first_states(self, first: dict[Optimizer, dict[Any, Any]], is_resumed: bool) -> None:
        """Gives a new job the state that `first_states` has found. All trainers call it."""
        for each, state in first.items():
            for key, values in state.items():
                if not is_resumed or not isinstance(key, torch.Tensor):
                    self._views[each][key] = values
        self._states.send()

    def follow_assignments(self) -> None:
        """Takes up a `state` that the script, or a class's own load, has put in place of ours."""
        self._references.take_edits()
        for each in self._views:
            if each.state is not self._views[each]:
                assigned = dict(each.state)
                self._renew_view(each)
                self._replace(each, assigned)

    def check_amendment(self, tensors: list[JobTensor]) -> None:
        self.follow_assignments()
        self._states.check_amendment(tensors)

    @contextmanager
    def as_in_job(self) -> Iterator[None]:
        """Gives the optimizers the modes that go with the job's weights."""
        with ExitStack() as stack:
            for modes in self._modes:
                stack.enter_context(modes.as_in_job())
            yield

    def end(self, is_used: bool) -> None:
        """If the optimizer `is_used` later, what the script holds of the state stays readable."""
        while self._hooks:
            self._hooks.pop().remove()
        for each in self._views:
            vars(each).pop("load_state_dict", None)
        for _ in range(len(self._references.exposed) + 1):  # One failure must not keep the rest.
            with suppress(ZerodError):
                self._references.take_edits()
        with suppress(ZerodError):
            self._references.detach_all(parameters_of(self._optimizer) if is_used else [])
        self._states.is_closed = True

    def _make_view(self, optimizer: Optimizer) -> StateView:
        members = members_of(self._optimizer)
        others = [each for each in members if each is not optimizer] if optimizer in members else []
        return StateView(self._references, optimizer, others)

    def _renew_view(self, optimizer: Optimizer) -> None:
        """As in PyTorch, a script that has put the old state aside keeps that."""
        old = weakref.ref(self._views[optimizer])
        self._views[optimizer] = view = self._make_view(optimizer)
        optimizer.state = view  # type: ignore[assignment]
        if (held := old()) is not None:
            held.detach()

    def _replace(self, optimizer: Optimizer, state: dict[Any, Any]) -> None:
        view = self._views[optimizer]
        view.shared.clear()
        self._states.forget_departed(optimizer)
        blank: dict[Any, Any] = {each: {} for each in parameters_of(optimizer)}
        for key, values in (blank | state).items():
            view[key] = values

    def _before_load(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Keeps the state from PyTorch, which would round it to the weights' dtype."""
        saved = [group["params"] for group in state_dict["param_groups"]]
        if list(map(len, saved)) != [len(group["params"]) for group in optimizer.param_groups]:
            return state_dict  # PyTorch refuses it.
        numbers = (number for group in saved for number in group)
        parameters = dict(zip(numbers, parameters_of(optimizer), strict=True))
        state = {parameters.get(key, key): own for key, own in state_dict["state"].items()}
        self._loaded = _as_upgraded(optimizer, state, state_dict["param_groups"])
        for key, values in self._loaded.items():
            if isinstance(key, torch.Tensor):
                self._states.check(key, values)
        return state_dict | {"state": {}}

    def _after_load(self, optimizer: Optimizer) -> None:
        loaded, self._loaded = self._loaded, {}
        for each in _with_members(optimizer):
            self._renew_view(each)
        self._replace(optimizer, loaded)
        self._send()

    def _load(
        self, optimizer: Optimizer, last_before: int, first_after: int, *args: Any, **kwargs: Any
    ) -> Any:
        """The script's hooks see the state, since those with these ids run nearest to the load."""
        hooks: Any = vars(optimizer)
        hooks["_optimizer_load_state_dict_pre_hooks"].move_to_end(last_before)
        hooks["_optimizer_load_state_dict_post_hooks"].move_to_end(first_after, last=False)
        result = type(optimizer).load_state_dict(optimizer, *args, **kwargs)
        self.follow_assignments()  # A class's own load, as that of bitsandbytes, may run no hooks.
        self._send()
        return result

    def _send(self) -> None:
        self._states.send()
        if self._own_updates.edited():
            self._states.run_writing(self._own_updates.make_write)


def first_states(optimizer: Optimizer) -> dict[Optimizer, dict[Any, Any]]:
    """Returns the state that the members have, and takes off what an earlier engine has left."""
    found: dict[Optimizer, dict[Any, Any]] = {}
    for each in _with_members(optimizer):
        if isinstance(each.state, StateView):
            each.state = defaultdict(dict)
            for name in ("step", "train", "eval"):
                vars(each).pop(name, None)
            found[each] = {}
    if found:
        log.warning("this optimizer's state stayed with its earlier job; a new job starts afresh")
    for each in members_of(optimizer):
        found[each] = {k: v for k, v in each.state.items() if not _is_as_made(each, v)}
    return found


def _as_upgraded(
    optimizer: Optimizer, state: dict[Any, Any], saved_groups: list[dict[str, Any]]
) -> dict[Any, Any]:
    """Lets the class convert what its older releases have saved, as it does within a load."""
    copies = {key: dict(own) if isinstance(own, Mapping) else own for key, own in state.items()}
    pairs = zip(saved_groups, optimizer.param_groups, strict=True)
    groups = [saved | {"params": own["params"]} for saved, own in pairs]
    scratch = object.__new__(type(optimizer))
    vars(scratch).update(vars(optimizer))
    scratch.__setstate__({"state": defaultdict(dict, copies), "param_groups": groups})
    return dict(scratch.state)


def _is_as_made(optimizer: Optimizer, state: Any) -> bool:
    """Adagrad makes its state at once, with the values that the daemons start from too."""
    if not isinstance(optimizer, torch.optim.Adagrad) or runs_in_trainers(optimizer):
        return False
    start = optimizer.defaults["initial_accumulator_value"]
    return not state or (not state["step"] and bool((state["sum"] == start).all()))


def call_with_hooks(optimizer: Optimizer, call: Callable[[], Any]) -> Any:
    """Surrounds the call with the step hooks of the optimizer and of its members."""
    for each in _with_members(optimizer):
        call = partial(Optimizer.profile_hook_step(lambda _, call=call: call()), each)
    return call()


def _with_members(optimizer: Optimizer) -> list[Optimizer]:
    """Returns the members, and then the optimizer unless it is its own only member."""
    return list(dict.fromkeys((*members_of(optimizer), optimizer)))


def _make_step(find: weakref.WeakMethod[Callable[[StepCall], None]]) -> Callable[..., Any]:
    def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        if (run := find()) is None:
            raise ZerodError(
                "the optimizer's engine is closed, since nothing referred to it any more; keep the "
                "engine that zerod.initialize returns in a variable"
            )
        members = [each for each in members_of(optimizer) if each is not optimizer]
        if options and not all(map(runs_in_trainers, members_of(optimizer))):
            raise TypeError(f"step() got an unexpected keyword argument {min(options)!r}")
        made = StepCall(optimizer, options, has_closure=closure is not None)
        with torch.enable_grad():
            made.result = made.loss = None if closure is None else closure()
        call: Callable[[], Any] = partial(run, made)
        for each in members:
            call = partial(call_with_hooks, each, call)
        call()
        for each in (optimizer, *members):
            vars(each)["_opt_called"] = True  # Otherwise PyTorch's schedulers warn.
        return made.result

    hooked: Callable[..., Any] = _disable_dynamo(Optimizer.profile_hook_step(step))
    vars(hooked)["_wrapped_by_lr_sched"] = True
    return hooked


def _with_plain_entries(_: Optimizer, state_dict: dict[str, Any]) -> None:
    state = state_dict["state"]
    state.update({key: own.lend() for key, own in state.items() if isinstance(own, Entry)})
