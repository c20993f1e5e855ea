"""`zerod.initialize`."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from zerod._base import logs
from zerod._base.device import choose_device, has_gpu
from zerod._compat.deepspeed_engine import DeepSpeedEngine
from zerod._config import Config, load_config
from zerod._config.config import TEMPORARY_JOB
from zerod._config.keys import ZENFLOW
from zerod._config.reading import read
from zerod._engine.engine import Engine, open_engines
from zerod._engine.loader import Batching, Loader
from zerod._launch.ranks import Launch
from zerod._launch.stand_in import note_attach
from zerod._launch.tasks import DEFAULT_PORT
from zerod._optim.builder import Given, build_optimizer
from zerod._optim.schedule import Scheduler, build_scheduler
from zerod.errors import ConfigError

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]

# How many of this process's engines have trained under a daemon's address and a ZEROD_JOB.
_uses: Counter[tuple[str | None, str | None]] = Counter()
_splits: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()  # From `tp_model_init`.
_is_unedited = ContextVar("is_unedited", default=False)  # The script was written for DeepSpeed.
_knows_position = ContextVar("knows_position", default=False)  # zerod restores it for the script.


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Given = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Scheduler | Callable[[Optimizer], Scheduler] | None = None,
    distributed_port: int = 29500,
    mpu: None = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: ConfigSource | None = None,
    mesh_param: None = None,
    config_params: ConfigSource | None = None,
) -> tuple[DeepSpeedEngine, Any, Loader | None, Scheduler | None]:
    """Attaches `model` to its job, and returns (engine, optimizer, loader, scheduler).

    The arguments are DeepSpeed's. `config` is a dict or a file, by default `args.deepspeed_config`.
    Every trainer of a launch calls it, and it returns once `min_trainers` have. The model is then
    cast as configured, is on `engine.device`, and holds the job's weights: the lowest rank's, if
    the job is new. There is a loader if there is `training_data`. Without an optimizer, the engine
    can only compute.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model= must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, Engine | nn.parallel.DistributedDataParallel):
        raise ConfigError(f"model= is a {type(model).__name__}; pass its .module")
    if collate_fn is not None and training_data is None:
        raise ConfigError("collate_fn= is for training_data=, which is missing")
    if mpu is not None or mesh_param is not None:
        raise ConfigError("mpu= and mesh_param= are not supported; see tensor_parallel.autotp_size")

    source = _with_split(
        _choose_source(args, config if config is not None else config_params), model
    )
    # DeepSpeed lets a script wrap its model again, as Lightning does in order to test it.
    is_unedited = _is_unedited.get()
    takes_all = is_unedited and (optimizer is not None or _trains_or_releases(read(source)))
    own = [each for each in open_engines() if each.module is model]
    engine = start_engine(
        model,
        source,
        optimizer,
        predecessors=[each for each in own if takes_all or each.optimizer is None],
        ignores_position=is_unedited and training_data is None,
        model_parameters=model_parameters,
        lr_scheduler=lr_scheduler,
        training_data=training_data,
        collate_fn=collate_fn,
        starts_process_group=dist_init_required is not False,
        port=distributed_port,
    )
    engine.stands_in = is_unedited
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def start_engine(
    model: nn.Module,
    source: ConfigSource,
    optimizer: Given,
    *,
    predecessors: list[Engine],
    model_parameters: Iterable[Any] | None = None,
    lr_scheduler: Scheduler | Callable[[Optimizer], Scheduler] | None = None,
    training_data: Any = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    starts_process_group: bool = False,
    port: int = DEFAULT_PORT,
    ignores_position: bool = False,
    is_local: bool = False,
) -> DeepSpeedEngine:
    """Makes an engine. `predecessors` have the same model; they hand it over, and are closed.

    A script that `ignores_position` does not ask where a job stands. So the launcher's restarts
    begin it anew, or at the checkpoint that it loads, unless the user has named the job.
    An engine that `is_local` has a job of its own, as if this process were the launch's only one.
    """
    logs.enable()
    environ = dict(os.environ)
    if ignores_position and not _knows_position.get() and _has_temporary_job(environ):
        del environ["ZEROD_JOB"]
    launch = Launch.discover(os.environ, port)
    if is_local:
        launch = replace(launch, rank=0, world_size=1)
    settings = load_config(
        source,
        world_size=launch.world_size,
        environ=environ,
        has_gpu=has_gpu,
        has_data=training_data is not None,
        gets_optimizer=optimizer is not None,
    )
    batching = None if training_data is None else Batching(training_data, settings)
    if launch.rank == 0:
        logs.report_no_effect(settings.no_effect)
        if ZENFLOW in settings.no_effect:
            logs.log.warning(
                "ZenFlow's approximation is not needed: every weight gets the exact update at "
                "every step, and gradient_accumulation_steps alone says how long a step is"
            )
    built = build_optimizer(settings, model, model_parameters, optimizer)
    if built is None and (batching or lr_scheduler is not None):
        raise ConfigError("there is no optimizer, which training_data= and lr_scheduler= need")
    if built is None and settings.scheduler is not None:
        logs.log.warning('the "scheduler" section has no effect: there is no optimizer')
    scheduler = None if built is None else build_scheduler(settings, built, lr_scheduler)
    if starts_process_group:
        _start_process_group(launch, settings, model)
    place = settings.address, settings.job
    is_counted = settings.job == environ.get("ZEROD_JOB", "")
    if is_counted and _uses[place]:
        # Otherwise a script's second model would take up the first one's weights.
        settings = replace(settings, job=f"{settings.job}-{_uses[place] + 1}")
    _check_save_directory(settings)
    data_settings = f", on {batching}" if batching else ""
    make_loader = None
    if batching is not None:
        make_loader = partial(
            Loader, training_data, collate_fn, batching, pin_memory=settings.on_gpu
        )
    engine = DeepSpeedEngine(
        model,
        built,
        scheduler,
        settings,
        launch,
        data_settings,
        bool(predecessors),
        source,
        make_loader,
    )
    if is_counted:
        _uses[place] += 1
    for predecessor in predecessors:
        predecessor.close()
    note_attach(environ)
    return engine


@wraps(initialize)
def initialize_unedited(*args: Any, **kwargs: Any) -> Any:
    token = _is_unedited.set(True)
    try:
        return initialize(*args, **kwargs)
    finally:
        _is_unedited.reset(token)


def tp_model_init(
    model: nn.Module, tp_size: int, dtype: object, config: object = None, tp_group: None = None
) -> nn.Module:
    """Notes the split, which `initialize` makes. The configuration decides the dtype."""
    if tp_group is not None:
        raise ConfigError("tp_group= is not supported: consecutive ranks form the groups")
    _splits[model] = tp_size
    return model


@contextmanager
def script_knows_its_position() -> Iterator[None]:
    """Lets the engines of an unedited script take up the launcher's job after a restart."""
    token = _knows_position.set(outlasts_restarts(os.environ))
    try:
        yield
    finally:
        _knows_position.reset(token)


def outlasts_restarts(environ: Mapping[str, str]) -> bool:
    """Whether ZEROD_JOB names a job that other processes may go on with."""
    may_restart = environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    return bool(environ.get("ZEROD_JOB")) and (may_restart or not _has_temporary_job(environ))


def _has_temporary_job(environ: Mapping[str, str]) -> bool:
    return "ZEROD_JOB" in environ and environ["ZEROD_JOB"] == environ.get(TEMPORARY_JOB)


def _trains_or_releases(document: Mapping[str, Any]) -> bool:
    zero = document.get("zero_optimization")
    return bool(document.get("optimizer")) or (isinstance(zero, Mapping) and zero.get("stage") == 3)


def _with_split(source: ConfigSource, model: nn.Module) -> ConfigSource:
    # The script may have wrapped the model since.
    if (size := next((_splits[each] for each in model.modules() if each in _splits), None)) is None:
        return source
    document = read(source)
    section = dict(document.get("tensor_parallel") or {})
    if (given := section.get("autotp_size") or size) != size:
        raise ConfigError(f"tensor_parallel.autotp_size is {given}, but tp_model_init got {size}")
    return {**document, "tensor_parallel": section | {"autotp_size": size}}


def _choose_source(args: Any, config: ConfigSource | None) -> ConfigSource:
    from_args = getattr(args, "deepspeed_config", None) or getattr(args, "deepscale_config", None)
    source = from_args if config is None else config
    if source is None:
        raise ConfigError("there is no configuration: pass config=, a dict or a file's path")
    if from_args is not None and from_args != source:
        raise ConfigError("config= and args.deepspeed_config are both given; keep one")
    return source


def _start_process_group(launch: Launch, config: Config, model: nn.Module) -> None:
    """Starts the default group, unless training is to begin before all ranks have come."""
    needs_all = (config.min_trainers or launch.world_size) >= launch.world_size
    # Under DeepSpeed there is always a group, so frameworks use it even in a lone process.
    is_expected = launch.is_launched or (_is_unedited.get() and launch.world_size == 1)
    if is_expected and needs_all and not dist.is_initialized():
        device = choose_device(model, config.on_gpu, launch.local_rank)
        backend = "nccl" if config.on_gpu else "gloo"
        launch.start_process_group(backend, config.step_timeout_s, device)


def _check_save_directory(config: Config) -> None:
    others = [engine.zerod_control.config for engine in open_engines()]
    taken_directories = {
        other.periodic_save.directory
        for other in others
        if other.periodic_save is not None and (other.job is None or other.job != config.job)
    }
    if config.periodic_save is not None and config.periodic_save.directory in taken_directories:
        raise ConfigError("another engine of this process has the same zerod.checkpoint.dir")
