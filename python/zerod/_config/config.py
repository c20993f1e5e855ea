"""The rules that tie several keys together."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from zerod._config.checking import Settings
from zerod._config.credentials import VARIABLES, CredentialFiles
from zerod._config.keys import KEYS, RECORDERS
from zerod._config.launcher_defaults import without_defaults
from zerod._config.optimizers import OPTIMIZERS, OPTIONS
from zerod._config.reading import read
from zerod._config.types import (
    Component,
    Config,
    LoaderConfig,
    LossScaleConfig,
    PeriodicSave,
    Reports,
    Stage3,
    Teamwork,
)
from zerod.errors import ConfigError

# Set by the launcher if it has started the daemon as the configuration asks.
READ_BY_LAUNCHER = "ZEROD_READ_BY_LAUNCHER"
# The value of ZEROD_JOB, if the launcher has made that up.
TEMPORARY_JOB = "ZEROD_TEMPORARY_JOB"
_OVERRIDES = {
    "ZEROD_ADDRESS": "zerod.address",
    "ZEROD_DEVICE": "zerod.device",
    "ZEROD_JOB": "zerod.job",
    "ZEROD_TRANSPORT": "zerod.transport",
    **VARIABLES,
}
_DEVICE = "zero_optimization.offload_optimizer.device"
_RATIO = "zero_optimization.offload_optimizer.ratio"
_NVME_PATH = "zero_optimization.offload_optimizer.nvme_path"
_PARAM_DEVICE = "zero_optimization.offload_param.device"
_PARAM_NVME_PATH = "zero_optimization.offload_param.nvme_path"
_STAGE3_KEYS = tuple(
    f"zero_optimization.{name}"
    for name in (
        "param_persistence_threshold",
        "model_persistence_threshold",
        "prefetch_bucket_size",
        "max_live_parameters",
        "max_reuse_distance",
        "offload_param.device",
        "cpu_offload_param",
    )
)
_BUCKET_KEYS = ("zero_optimization.reduce_bucket_size", "zero_optimization.allgather_bucket_size")
_BF16_STATE_KEYS = ("bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states")
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_DYNAMIC_SCALE_KEYS = (
    "fp16.initial_scale_power",
    "fp16.loss_scale_window",
    "fp16.hysteresis",
    "fp16.consecutive_hysteresis",
    "fp16.min_loss_scale",
)


def load_config(
    source: Mapping[str, Any] | str | os.PathLike[str],
    *,
    world_size: int | None,
    environ: Mapping[str, str],
    has_gpu: Callable[[], bool] = lambda: False,
    has_data: bool | None = False,
    gets_optimizer: bool = True,
    leaves_auto: bool = False,
) -> Config:
    """Reads a dict or an Hjson file, and raises ConfigError for whatever zerod refuses.

    `source` is not changed. An empty variable in `environ` counts as unset. Without a
    `world_size`, it is the one that the batch sizes imply. `has_data` is None if that is unknown.
    `gets_optimizer` is false if the script passes none. `leaves_auto` is for a look at a file that
    Hugging Face has yet to complete.
    """
    settings = Settings(read(source), leaves_auto)
    on_gpu = settings["zerod.device"] != "cpu" and has_gpu()
    autocast_dtype = _autocast_dtype(settings, on_gpu)
    loss_scale = _loss_scale(settings, autocast_dtype)
    optimizer = _optimizer(settings)
    trains = gets_optimizer or optimizer is not None
    environ = without_defaults(environ, settings["zerod.address"], settings["zerod.job"])
    _apply_environment(settings, environ, trains)
    split = settings["tensor_parallel.autotp_size"] or 1
    world_size = world_size or _implied_world_size(settings) * split
    _check_tensor_parallel(settings, split, world_size)
    batch, micro_batch, accumulation = _batch_sizes(settings, world_size // split, bool(has_data))
    loader = _loader(settings, has_data, batch)
    deterministic = settings["zerod.deterministic"]
    dtype = _dtype(settings)
    stage3 = _stage3(settings)
    sets_daemon = not settings["zerod.address"] or bool(environ.get(READ_BY_LAUNCHER))
    on_disk, nvme_path = _nvme(settings, stage3 is not None, sets_daemon)
    tier, gpu_share = _tier(
        settings, on_gpu, on_disk, bool(stage3 and stage3.offloads), sets_daemon
    )
    team = _team(settings, on_gpu and world_size > 1 and split == 1, trains)
    may_overlap = trains and stage3 is None and split == 1
    if not may_overlap:
        settings.ignore(["zerod.overlap_step"])
    overlaps = may_overlap and settings["zerod.overlap_step"]
    teamwork = _teamwork(settings, team != "none", overlaps)
    return Config(
        stage=settings["zero_optimization.stage"],
        stage3=stage3,
        team=team,
        team_is_optional=settings["zerod.team"] == "auto",
        teamwork=teamwork,
        on_gpu=on_gpu,
        tier=tier,
        gpu_share=gpu_share,
        state=_state(settings, trains),
        gpu_memory_bytes=settings["zerod.gpu_memory"],
        cuda_ipc=settings["zerod.cuda_ipc"],
        nvme_path=nvme_path,
        periodic_save=_periodic_save(settings, trains),
        gathers_on_save=_gathers_on_save(settings, stage3 is not None or split > 1),
        world_size=world_size,
        tensor_parallel=split,
        dtype=dtype,
        auto_cast=settings["fp16.enabled"] and settings["fp16.auto_cast"],
        autocast_dtype=autocast_dtype,
        loss_scale=loss_scale,
        gradient_clipping=settings["gradient_clipping"],
        has_gradient_clipping="gradient_clipping" in settings.given,
        gradient_accumulation_steps=accumulation,
        manages_accumulation=settings["managed_gradient_accumulation"],
        train_batch_size=batch,
        train_micro_batch_size_per_gpu=micro_batch,
        optimizer=optimizer,
        scheduler=_scheduler(settings),
        address=settings["zerod.address"],
        credential_files=credential_files(settings),
        job=settings["zerod.job"],
        elastic=settings["zerod.elastic"],
        deterministic=deterministic,
        loader=loader,
        transport=settings["zerod.transport"],
        min_trainers=settings["zerod.min_trainers"],
        replicas=settings["zerod.replicas"],
        overlap_step=overlaps,
        step_timeout_s=settings["zerod.step_timeout_s"],
        reports=_reports(settings),
        prefers_universal=settings["checkpoint.load_universal"],
        node_local_storage=settings["checkpoint.use_node_local_storage"],
        left_to_auto=tuple(sorted(settings.left_to_auto)),
        no_effect=tuple(settings.no_effect),
    )


def credential_files(settings: Settings) -> CredentialFiles:
    return CredentialFiles(*(settings[path] or "" for path in VARIABLES.values()))


def _apply_environment(settings: Settings, environ: Mapping[str, str], trains: bool) -> None:
    if not (settings["zerod.address"] or environ.get("ZEROD_ADDRESS")):
        settings.ignore(VARIABLES.values())  # A private daemon's are generated.
    for variable, path in _OVERRIDES.items():
        if (value := environ.get(variable)) and (trains or variable != "ZEROD_JOB"):
            settings.override(path, value, variable)
    if settings["zerod.job"] and not settings["zerod.address"]:
        raise ConfigError(
            f'zerod.job (or ZEROD_JOB) is "{settings["zerod.job"]}", but a named job needs a '
            "daemon that outlives its trainers: set zerod.address or ZEROD_ADDRESS"
        )


def _check_tensor_parallel(settings: Settings, size: int, world_size: int) -> None:
    if size == 1:
        return
    given = f"tensor_parallel.autotp_size is {size}"
    if world_size % size != 0:
        raise ConfigError(f"{given}, which does not divide the launch's {world_size} trainers")
    if settings["zerod.deterministic"]:
        raise ConfigError(f"{given}, but zerod.deterministic needs lone trainers")
    if settings["zerod.team"] not in ("auto", "none"):
        raise ConfigError(f"{given}, and the ranks of each copy are its team: remove zerod.team")


def _team(settings: Settings, pays: bool, trains: bool) -> Literal["none", "host", "world"]:
    team: Literal["auto", "none", "host", "world"] = settings["zerod.team"]
    if not trains:
        settings.ignore(["zerod.team"])
        return "none"
    if team == "auto":
        return "world" if pays and not settings["zerod.deterministic"] else "none"
    if settings["zerod.deterministic"] and team != "none":
        raise ConfigError(f'zerod.deterministic needs lone trainers, but zerod.team is "{team}"')
    return team


def _reports(settings: Settings) -> Reports:
    recorders = {}
    for section in RECORDERS:
        paths = [p for p in KEYS if p.startswith(f"{section}.") and p != f"{section}.enabled"]
        if settings[f"{section}.enabled"]:
            recorders[section] = {path.partition(".")[2]: settings[path] for path in paths}
        else:
            settings.ignore(paths)
    return Reports(settings["steps_per_print"], settings["wall_clock_breakdown"], recorders)


def _stage3(settings: Settings) -> Stage3 | None:
    if settings["zero_optimization.stage"] != 3:
        settings.ignore(_STAGE3_KEYS)
        return None
    threshold, persistent, prefetch, live, reuse, device, legacy = (
        settings[key] for key in _STAGE3_KEYS
    )
    return Stage3(threshold, persistent, prefetch, live, reuse, device != "none" or legacy)


def _gathers_on_save(settings: Settings, is_partitioned: bool) -> bool:
    key = "zero_optimization.gather_16bit_weights_on_model_save"
    if not is_partitioned:
        settings.ignore([key])
    return settings[key] or not is_partitioned


def _teamwork(settings: Settings, in_team: bool, overlaps: bool) -> Teamwork:
    if not in_team:
        settings.ignore(_BUCKET_KEYS)
    name = settings["communication_data_type"] or "fp32"
    is_narrow = name.lower() in ("bf16", "bfp16", "bfloat16")
    if not in_team or not (is_narrow or name.lower() == "fp32"):
        settings.ignore(["communication_data_type"])
    reduce, gather = (settings[key] for key in _BUCKET_KEYS)
    return Teamwork(reduce, gather, torch.bfloat16 if is_narrow else torch.float32, overlaps)


def _tier(
    settings: Settings, on_gpu: bool, on_disk: bool, offloads: bool, sets_daemon: bool
) -> tuple[Literal["gpu", "cpu", "nvme"], float]:
    """Also returns the most of the state that may be on GPUs."""
    offloads |= on_disk or settings["zero_optimization.cpu_offload"]
    offloads |= settings["zerod.replicas"] > 1  # Copies are kept on no GPU.
    share = 1.0 if settings[_DEVICE] == "none" else 1 - settings[_RATIO]
    has_own_budget = settings["zerod.gpu_memory"] or settings["zerod.transport"] == "nccl"
    if offloads or not on_gpu or settings[_DEVICE] == "none" or (share and has_own_budget):
        settings.ignore([_RATIO])
    if settings["zerod.transport"] == "nccl" and not on_gpu:
        raise ConfigError('zerod.transport is "nccl", but this trainer is not on a GPU')
    if offloads or not on_gpu or share == 0:
        settings.ignore(["zerod.gpu_memory", "zerod.cuda_ipc"])
        return "nvme" if on_disk else "cpu", 0.0
    if not sets_daemon:
        settings.ignore(["zerod.gpu_memory"])
    return "gpu", 1.0 if has_own_budget else share


def _state(settings: Settings, trains: bool) -> Literal["fp32", "bf16", "int8"]:
    """DeepSpeed's keys ask for bf16 state, unless zerod's own says otherwise."""
    if not trains:
        settings.ignore(["zerod.state", *_BF16_STATE_KEYS])
        return "fp32"
    if "zerod.state" in settings.given or not settings["bf16.enabled"]:
        settings.ignore(_BF16_STATE_KEYS)
    elif any(settings[key] for key in _BF16_STATE_KEYS):
        return "bf16"
    state: Literal["fp32", "bf16", "int8"] = settings["zerod.state"]
    return state


def _nvme(settings: Settings, releases: bool, sets_daemon: bool) -> tuple[bool, str | None]:
    """Whether the state is on disk, and where a private daemon is to put it."""
    sections = [(_DEVICE, _NVME_PATH)] + [(_PARAM_DEVICE, _PARAM_NVME_PATH)] * releases
    asking = [(device, path) for device, path in sections if settings[device] == "nvme"]
    used = next((path for _, path in asking if settings[path]), None)
    if not sets_daemon:
        used = None
    elif asking and used is None and not settings["zerod.address"]:
        device, path = asking[0]
        raise ConfigError(f'{device} is "nvme", but {path} is missing: name a directory')
    settings.ignore([path for path in (_NVME_PATH, _PARAM_NVME_PATH) if path != used])
    return bool(asking), used and settings[used]


def _periodic_save(settings: Settings, trains: bool) -> PeriodicSave | None:
    if "zerod.checkpoint" not in settings.sections or not trains:
        settings.ignore(f"zerod.checkpoint.{name}" for name in ("dir", "every_steps", "keep"))
        return None
    values = {name: settings[f"zerod.checkpoint.{name}"] for name in ("dir", "every_steps")}
    for name, value in values.items():
        if value is None:
            raise ConfigError(f"zerod.checkpoint.{name} is missing")
    keep = settings["zerod.checkpoint.keep"] or 0
    return PeriodicSave(values["dir"], values["every_steps"], keep)


def _implied_world_size(settings: Settings) -> int:
    batch, micro_batch, accumulation = (settings[name] for name in _BATCH_KEYS)
    return max(1, batch // (micro_batch * (accumulation or 1))) if batch and micro_batch else 1


def _loader(settings: Settings, has_data: bool | None, batch: int | None) -> LoaderConfig | None:
    paths = [f"zerod.loader.{name}" for name in ("seed", "shuffle", "workers", "prefetch")]
    if has_data is None:
        return None
    if not has_data:
        if settings["zerod.deterministic"]:
            raise ConfigError("zerod.deterministic needs zerod's loader: pass training_data=")
        settings.ignore([*paths, "dataloader_drop_last"])
        return None
    if not settings["managed_gradient_accumulation"]:
        raise ConfigError(
            "managed_gradient_accumulation is false, but zerod's loader ends the steps; remove the "
            "key, or use a loader of the script's own"
        )
    if not batch:
        raise ConfigError("training_data needs train_batch_size or train_micro_batch_size_per_gpu")
    seed, shuffle, workers, prefetch = (settings[path] for path in paths)
    return LoaderConfig(seed, shuffle, settings["dataloader_drop_last"], workers, prefetch)


def _batch_sizes(
    settings: Settings, world_size: int, is_dealt: bool
) -> tuple[int | None, int | None, int]:
    """Completes batch = micro-batch x accumulation x trainers.

    A batch that `is_dealt` needs only be whole micro-batches, unless the accumulation is given too.
    """
    batch, micro_batch, accumulation = (settings[name] for name in _BATCH_KEYS)
    split = settings["tensor_parallel.autotp_size"] or 1
    if micro_batch and accumulation and batch == micro_batch * accumulation * world_size * split:
        batch //= split  # accelerate counts each rank of a tensor-parallel group.
    if is_dealt and batch and micro_batch and not accumulation and batch % micro_batch == 0:
        return batch, micro_batch, math.ceil(batch // micro_batch / world_size)
    if batch and micro_batch:
        accumulation = accumulation or batch // (micro_batch * world_size)
    elif "gradient_accumulation_steps" in settings.left_to_auto and not settings.leaves_auto:
        raise ConfigError(
            'gradient_accumulation_steps is "auto": zerod can work it out only from '
            "train_batch_size and train_micro_batch_size_per_gpu; write it in"
        )
    else:
        accumulation = accumulation or 1
        if batch:
            micro_batch = batch // (accumulation * world_size)
        elif micro_batch:
            batch = micro_batch * accumulation * world_size
    if batch and batch != micro_batch * accumulation * world_size:
        given = ", ".join(f"{name} is {settings[name]}" for name in _BATCH_KEYS if settings[name])
        whom = (
            "tensor-parallel groups" if settings["tensor_parallel.autotp_size"] > 1 else "trainers"
        )
        raise ConfigError(
            f"{given}, and the number of {whom} is {world_size}: train_batch_size must be the "
            "product of train_micro_batch_size_per_gpu, gradient_accumulation_steps and that number"
        )
    return batch, micro_batch, accumulation


def _dtype(settings: Settings) -> torch.dtype | None:
    if settings["fp16.enabled"] and settings["bf16.enabled"]:
        raise ConfigError("fp16.enabled and bf16.enabled are both true: choose one")
    if settings["fp16.enabled"]:
        return torch.float16
    return torch.bfloat16 if settings["bf16.enabled"] else None


def _autocast_dtype(settings: Settings, on_gpu: bool) -> torch.dtype | None:
    if not settings["torch_autocast.enabled"]:
        settings.ignore(["torch_autocast.dtype"])
        return None
    return settings["torch_autocast.dtype"] or (torch.float16 if on_gpu else torch.bfloat16)


def _loss_scale(settings: Settings, autocast_dtype: torch.dtype | None) -> LossScaleConfig:
    if not settings["fp16.enabled"]:
        settings.ignore(("fp16.auto_cast", "fp16.loss_scale", *_DYNAMIC_SCALE_KEYS))
        as_grad_scaler = LossScaleConfig(dynamic=True, initial=2.0**16, window=2000, hysteresis=1)
        return as_grad_scaler if autocast_dtype == torch.float16 else LossScaleConfig()
    if settings["fp16.loss_scale"]:
        settings.ignore(_DYNAMIC_SCALE_KEYS)
        return LossScaleConfig(initial=settings["fp16.loss_scale"])
    power, minimum = settings["fp16.initial_scale_power"], settings["fp16.min_loss_scale"]
    if minimum > 2**power:
        raise ConfigError(
            f"fp16.min_loss_scale is {minimum:g}: expected at most the first scale, "
            f"2^fp16.initial_scale_power = {2**power}"
        )
    return LossScaleConfig(
        dynamic=True,
        initial=2.0**power,
        window=settings["fp16.loss_scale_window"],
        hysteresis=settings["fp16.hysteresis"],
        consecutive_hysteresis=settings["fp16.consecutive_hysteresis"],
        minimum=minimum,
    )


def _type_of(settings: Settings, section: str) -> str | None:
    name: str | None = settings[f"{section}.type"]
    if name is None and section in settings.sections:
        raise ConfigError(f"{section}.type is missing")
    return name


def _optimizer(settings: Settings) -> Component | None:
    name = _type_of(settings, "optimizer")
    if name is None:
        return None
    prefix = "optimizer.params."
    given = {
        path.removeprefix(prefix): value
        for path, value in settings.given.items()
        if path.startswith(prefix)
    }
    params = {key: value for key, value in given.items() if value or key not in OPTIONS}
    if foreign := sorted(key for key in params if not OPTIMIZERS[name].takes(key)):
        raise ConfigError(f"{prefix}{foreign[0]} is not an argument of {name}; remove it")
    if name == "AdamW":
        settings.ignore([f"{prefix}adam_w_mode"])
    return Component(name, params)


def _scheduler(settings: Settings) -> Component | None:
    name = _type_of(settings, "scheduler")
    if name is None or any(path.startswith("scheduler.") for path in settings.left_to_auto):
        return None
    return Component(name, settings["scheduler.params"] or {})
