"""`zerod.initialize`."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from zerod import _logging
from zerod._config import load_config
from zerod._engine import Engine
from zerod._launch import Launch
from zerod._optimizer import build_optimizer
from zerod._schedule import Scheduler, build_scheduler
from zerod.errors import ConfigError


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[list[Any]], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: None = None,
    lr_scheduler: Scheduler | Callable[[Optimizer], Scheduler] | None = None,
    *,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> tuple[Engine, Optimizer, None, Scheduler | None]:
    """Attaches `model` to its job, and returns (engine, optimizer, None, scheduler).

    The arguments are DeepSpeed's. `config` is a dict or a file, by default `args.deepspeed_config`.
    Every trainer of a launch calls it, and it returns once `min_trainers` have. The model is then
    cast as configured, is on `engine.device`, and holds the job's weights: the lowest rank's, if
    the job is new.
    """
    _logging.enable()
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model= must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, Engine | nn.parallel.DistributedDataParallel):
        raise ConfigError(f"model= is a {type(model).__name__}; pass its .module")
    if training_data is not None:
        raise ConfigError("training_data is not supported yet; use a DataLoader of your own")
    from_args = getattr(args, "deepspeed_config", None)
    source = from_args if config is None else config
    if source is None:
        raise ConfigError("there is no configuration: pass config=, a dict or a file's path")
    if from_args is not None and from_args != source:
        raise ConfigError("config= and args.deepspeed_config are both given; keep one")

    launch = Launch.discover(os.environ)
    settings = load_config(
        source, world_size=launch.world_size, environ=os.environ, has_gpu=torch.cuda.is_available
    )
    if launch.rank == 0:
        _logging.report_no_effect(settings.no_effect)
    built = build_optimizer(settings, model, model_parameters, optimizer)
    scheduler = build_scheduler(settings, built, lr_scheduler)
    return Engine(model, built, scheduler, settings, launch), built, None, scheduler
