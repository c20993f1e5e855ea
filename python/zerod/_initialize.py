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
from zerod._loader import Batching, Loader
from zerod._optimizer import build_optimizer
from zerod._schedule import Scheduler, build_scheduler
from zerod.errors import ConfigError


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[list[Any]], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Scheduler | Callable[[Optimizer], Scheduler] | None = None,
    *,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> tuple[Engine, Optimizer, Loader | None, Scheduler | None]:
    """Attaches `model` to its job, and returns (engine, optimizer, loader, scheduler).

    The arguments are DeepSpeed's. `config` is a dict or a file, by default `args.deepspeed_config`.
    Every trainer of a launch calls it, and it returns once `min_trainers` have. The model is then
    cast as configured, is on `engine.device`, and holds the job's weights: the lowest rank's, if
    the job is new. There is a loader if there is `training_data`.
    """
    _logging.enable()
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model= must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, Engine | nn.parallel.DistributedDataParallel):
        raise ConfigError(f"model= is a {type(model).__name__}; pass its .module")
    if collate_fn is not None and training_data is None:
        raise ConfigError("collate_fn= is for training_data=, which is missing")
    from_args = getattr(args, "deepspeed_config", None)
    source = from_args if config is None else config
    if source is None:
        raise ConfigError("there is no configuration: pass config=, a dict or a file's path")
    if from_args is not None and from_args != source:
        raise ConfigError("config= and args.deepspeed_config are both given; keep one")

    launch = Launch.discover(os.environ)
    settings = load_config(
        source,
        world_size=launch.world_size,
        environ=os.environ,
        has_gpu=torch.cuda.is_available,
        has_data=training_data is not None,
    )
    batching = None if training_data is None else Batching(training_data, settings)
    if launch.rank == 0:
        _logging.report_no_effect(settings.no_effect)
    built = build_optimizer(settings, model, model_parameters, optimizer)
    scheduler = build_scheduler(settings, built, lr_scheduler)
    engine = Engine(
        model, built, scheduler, settings, launch, f", on {batching}" if batching else ""
    )
    if batching is None:
        return engine, built, None, scheduler
    loader = Loader(training_data, collate_fn, batching, engine._stepper, settings.on_gpu)
    return engine, built, loader, scheduler
