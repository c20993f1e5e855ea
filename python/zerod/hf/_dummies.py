"""Builds the configuration's optimizer and scheduler in the place of accelerate's dummies."""

import math
from typing import Any

from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from zerod._optim.builder import optimizer_from_config
from zerod._optim.schedule import Scheduler, scheduler_from_config
from zerod.errors import ConfigError
from zerod.hf._document import Document


def replace_dummies(
    objects: tuple[Any, ...], models: list[nn.Module], document: Document, copies: int
) -> list[Any]:
    """A dummy's `total_num_steps` counts the steps of all `copies` of the model."""
    made: dict[int, Any] = {}
    for each in objects:
        for section, real in (("optimizer", Optimizer), ("scheduler", LRScheduler)):
            if isinstance(each, real) and document.get(section):
                raise ConfigError(
                    f'the configuration has a "{section}" section, and prepare got a '
                    f"{type(each).__name__}: remove the section, or pass accelerate's dummy"
                )
        if isinstance(each, DummyOptim):
            made[id(each)] = _optimizer(each, document, [*models, *objects])
    for each in objects:
        if isinstance(each, DummyScheduler):
            optimizer = made.get(id(each.optimizer), each.optimizer)
            made[id(each)] = _scheduler(each, optimizer, document, copies)
    return [made.get(id(each), each) for each in objects]


def _optimizer(dummy: Any, document: Document, prepared: list[Any]) -> Optimizer:
    values = {"lr": dummy.lr, "weight_decay": dummy.weight_decay, **dummy.kwargs}
    document.fill({f"optimizer.params.{name}": value for name, value in values.items()})
    if (spec := document.take("optimizer")) is None:
        raise ConfigError('a DummyOptim needs an "optimizer" section in the configuration')
    models = nn.ModuleList(each for each in prepared if isinstance(each, nn.Module))
    return optimizer_from_config(spec, models, list(dummy.params))


def _scheduler(dummy: Any, optimizer: Optimizer, document: Document, copies: int) -> Scheduler:
    if dummy.lr_scheduler_callable is not None:
        scheduler: Scheduler = dummy.lr_scheduler_callable(optimizer)
        return scheduler
    values = {
        "warmup_min_lr": 0,
        "warmup_max_lr": optimizer.param_groups[0]["lr"],
        "warmup_num_steps": max(1, dummy.warmup_num_steps),
        "total_num_steps": dummy.total_num_steps and math.ceil(dummy.total_num_steps / copies),
    }
    document.fill({f"scheduler.params.{name}": value for name, value in values.items()})
    if (spec := document.take("scheduler")) is None:
        raise ConfigError('a DummyScheduler needs a "scheduler" section in the configuration')
    return scheduler_from_config(spec, optimizer)
