"""The learning-rate schedule, and the state that lets another trainer continue it."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Protocol, runtime_checkable

from torch.optim import Optimizer
from torch.optim import lr_scheduler as torch_schedulers

from zerod._base.logs import log
from zerod._base.tagged_json import decode, encode, is_whole
from zerod._config import Component, Config
from zerod._config.keys import DEEPSPEED_SCHEDULERS
from zerod._config.optimizers import OPTIONS
from zerod._optim import deepspeed_schedules
from zerod._optim.combined import members_of
from zerod.errors import ConfigError


@runtime_checkable
class Scheduler(Protocol):
    """PyTorch's schedulers, and others of the same shape."""

    def step(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any], /) -> None: ...


def build_scheduler(
    config: Config,
    optimizer: Optimizer,
    lr_scheduler: Scheduler | Callable[[Optimizer], Scheduler] | None,
) -> Scheduler | None:
    """Returns `lr_scheduler`, what it makes of the optimizer, or else the configuration's."""
    if lr_scheduler is None:
        return (
            None if config.scheduler is None else scheduler_from_config(config.scheduler, optimizer)
        )
    if config.scheduler is not None:
        log.warning('the "scheduler" section has no effect: a scheduler was passed in')
    scheduler: Any = lr_scheduler
    if isinstance(scheduler, type) or (
        callable(scheduler) and not isinstance(scheduler, Scheduler)
    ):
        scheduler = scheduler(optimizer)
    return check_scheduler(scheduler, optimizer)


def check_scheduler(scheduler: object, optimizer: Optimizer) -> Scheduler:
    """Returns `scheduler`, if it is one and is that of `optimizer`."""
    name = type(scheduler).__name__
    if not isinstance(scheduler, Scheduler):
        raise ConfigError(
            "lr_scheduler must have step, state_dict and load_state_dict, or be a function that "
            f"makes such an object from the optimizer; got a {name}"
        )
    if getattr(scheduler, "optimizer", optimizer) not in (optimizer, *members_of(optimizer)):
        raise ConfigError(
            f"the {name} belongs to another optimizer; pass that one as optimizer=, "
            "or pass a function that makes the scheduler from zerod's"
        )
    return scheduler


def scheduler_from_config(spec: Component, optimizer: Optimizer) -> Scheduler:
    module = deepspeed_schedules if spec.type in DEEPSPEED_SCHEDULERS else torch_schedulers
    for name, value in spec.params.items():
        # PyTorch stores most arguments unchecked, and would fail at some later step.
        if isinstance(value, str) and not name.endswith(("mode", "strategy", "type")):
            raise ConfigError(f'scheduler.params.{name} is "{value}": expected a number')
    try:
        scheduler: Scheduler = getattr(module, spec.type)(optimizer, **spec.params)
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"scheduler.params do not suit {spec.type}: {error}") from error
    return scheduler


def classes_of(scheduler: object) -> str:
    """Names a scheduler and those that it is made of."""
    if scheduler is None:
        return "no scheduler"
    parts = [classes_of(part) for part in getattr(scheduler, "_schedulers", ())]
    return type(scheduler).__name__ + (f"({', '.join(parts)})" if parts else "")


class Schedule:
    """An optimizer's hyperparameters over time. `scheduler` may be None."""

    def __init__(self, optimizer: Optimizer, scheduler: Scheduler | None) -> None:
        self._optimizer = optimizer
        self._scheduler = scheduler

    def advance(self) -> None:
        """Call after each applied step. ReduceLROnPlateau needs a metric, so its user steps it."""
        # PyTorch's schedulers warn unless this says that the optimizer has stepped.
        scheduler = self._scheduler
        vars(getattr(scheduler, "optimizer", self._optimizer))["_opt_called"] = True
        if scheduler is not None and not isinstance(scheduler, torch_schedulers.ReduceLROnPlateau):
            scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        """The groups' hyperparameters and the scheduler's state, as strict JSON."""
        scheduler = self._scheduler
        return self.encode(self._groups(), None if scheduler is None else scheduler.state_dict())

    def encode(self, groups: list[dict[str, Any]], scheduler: Any) -> dict[str, Any]:
        """As `state_dict`, if the groups and the scheduler had these states."""
        return {
            "groups": encode(groups),
            "scheduler_type": self._scheduler_type(),
            "scheduler": encode(scheduler),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises ConfigError if the scheduler's type or the number of groups differs."""
        self._check_groups(state)
        if not self.has_scheduler_of(state):
            raise ConfigError(
                f"the saved state's scheduler is {state['scheduler_type']}, "
                f"and this trainer's is {self._scheduler_type()}"
            )
        if self._scheduler is not None:
            fresh = self._scheduler.state_dict()
            self._scheduler.load_state_dict(decode(state["scheduler"], fresh))
        self.load_groups(state)

    def load_groups(self, state: Mapping[str, Any]) -> None:
        """Loads the groups' hyperparameters, and leaves the scheduler as it is."""
        self._check_groups(state)
        groups = self._optimizer.param_groups
        for group, values in zip(groups, decode(state["groups"], groups), strict=True):
            # The options choose the group's rule, which the job has fixed.
            group.update({key: value for key, value in values.items() if key not in OPTIONS})

    def is_one_step_after(self, start: Mapping[str, Any], takes_back: bool) -> bool:
        """Whether one step leads from `start` to the scheduler's state. It may take that back."""
        present = self.state_dict()
        is_restorable = is_whole(present) and len(present["groups"]) == len(start["groups"])
        if present["scheduler"] == start["scheduler"] or not is_restorable:
            return False
        try:
            self.load_state_dict(start)
        except Exception:  # A scheduler that refuses its own state cannot be resumed anyway.
            return False
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            self.advance()  # It fails if the scheduler's step() needs arguments.
        stepped = self.state_dict()
        is_one_step = bool(stepped["scheduler"] == present["scheduler"])
        self.load_state_dict(start if is_one_step and takes_back else present)
        if is_one_step and takes_back:
            self._load_changes(stepped, present)
        return is_one_step

    def _load_changes(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
        """Loads those of the groups' hyperparameters that differ between the two states."""
        groups = self._optimizer.param_groups
        states = (decode(state["groups"]) for state in (before, after))
        for group, old, new in zip(groups, *states, strict=False):
            group.update({key: new[key] for key in new if encode(new[key]) != encode(old.get(key))})

    def has_scheduler_of(self, state: Mapping[str, Any]) -> bool:
        return bool(state["scheduler_type"] == self._scheduler_type())

    def _check_groups(self, state: Mapping[str, Any]) -> None:
        if len(state["groups"]) != len(groups := self._optimizer.param_groups):
            raise ConfigError(
                f"the saved state has {len(state['groups'])} optimizer groups, "
                f"and this optimizer has {len(groups)}"
            )

    def _groups(self) -> list[dict[str, Any]]:
        return [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for group in self._optimizer.param_groups
        ]

    def _scheduler_type(self) -> str | None:
        return None if self._scheduler is None else type(self._scheduler).__name__
