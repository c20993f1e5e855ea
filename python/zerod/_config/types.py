"""The configuration, once it has been checked."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from zerod._config.credentials import CredentialFiles

# A team's buckets. Smaller ones cost more calls. Larger ones take more memory, and leave more of
# the last one's time with nothing to run beside.
_BUCKETS_IN_MODEL = 48
_LEAST_BUCKET = 1 << 24
_MOST_BUCKET = 1 << 28


@dataclass(frozen=True)
class LossScaleConfig:
    """The default is no scaling. A static scale uses `initial` alone."""

    dynamic: bool = False
    initial: float = 1.0
    window: int = 1000
    hysteresis: int = 2
    consecutive_hysteresis: bool = False
    minimum: float = 1.0


@dataclass(frozen=True)
class Component:
    """An optimizer or a scheduler: its canonical name, and only the arguments that were given."""

    type: str
    params: Mapping[str, Any]


@dataclass(frozen=True)
class PeriodicSave:
    directory: str
    every_steps: int
    keep: int  # 0 keeps all.


@dataclass(frozen=True)
class Stage3:
    """Stage 3's limits, in elements. The default releases nothing."""

    persistence_threshold: int | None = None
    max_persistent: int = 0
    prefetch: int = 0
    max_live: int = 0
    max_reuse_distance: int = 0
    offloads: bool = False  # A team's ranks do not keep their partitions.


@dataclass(frozen=True)
class Teamwork:
    """What the ranks of a team must have in common."""

    reduce_bucket: int  # In elements. Until `sized_for`, both are upper limits.
    gather_bucket: int
    reduce_dtype: torch.dtype
    overlaps: bool

    def sized_for(self, trained_elements: int) -> "Teamwork":
        usual = min(max(trained_elements // _BUCKETS_IN_MODEL, _LEAST_BUCKET), _MOST_BUCKET)
        reduce, gather = min(self.reduce_bucket, usual), min(self.gather_bucket, usual)
        return replace(self, reduce_bucket=reduce, gather_bucket=gather)


@dataclass(frozen=True)
class LoaderConfig:
    seed: int
    shuffle: bool
    drop_last: bool
    workers: int
    prefetch: int


@dataclass(frozen=True)
class Reports:
    every_steps: int  # 0 is never.
    wall_clock: bool
    recorders: Mapping[str, Mapping[str, Any]]  # The sections that are enabled, with their values.


@dataclass(frozen=True)
class Config:
    stage: int
    stage3: Stage3 | None
    team: Literal["none", "host", "world"]
    team_is_optional: bool  # Trainers that cannot form one stay alone.
    teamwork: Teamwork
    on_gpu: bool
    tier: Literal["gpu", "cpu", "nvme"]
    state: Literal["fp32", "bf16", "int8"]  # How exactly the daemons keep masters and slots.
    gpu_share: float  # The gpu tier puts at most this part of the state on GPUs.
    gpu_memory_bytes: int | None  # For a private daemon.
    cuda_ipc: bool
    nvme_path: str | None  # For a private daemon.
    periodic_save: PeriodicSave | None
    gathers_on_save: bool  # Whether rank 0 may hold all weights to write them as one file.
    world_size: int
    tensor_parallel: int  # The ranks that split one copy of the model.
    dtype: torch.dtype | None  # None leaves the model as it is.
    auto_cast: bool
    autocast_dtype: torch.dtype | None  # Unless it is None, forward runs under torch.autocast.
    loss_scale: LossScaleConfig
    gradient_clipping: float  # 0 is off.
    has_gradient_clipping: bool  # Otherwise it is the default, which a script's limit replaces.
    gradient_accumulation_steps: int
    manages_accumulation: bool  # Otherwise every `engine.step()` updates.
    train_batch_size: int | None  # Both sizes are known, or neither.
    train_micro_batch_size_per_gpu: int | None
    optimizer: Component | None
    scheduler: Component | None
    address: str | None
    credential_files: CredentialFiles
    job: str | None
    elastic: bool
    deterministic: bool
    loader: LoaderConfig | None  # None without training_data.
    transport: Literal["auto", "shm", "grpc", "nccl"]
    min_trainers: int | None
    replicas: int
    overlap_step: bool
    step_timeout_s: float
    reports: Reports
    prefers_universal: bool  # Whether to load DeepSpeed's universal checkpoint first.
    node_local_storage: bool
    left_to_auto: tuple[str, ...]
    no_effect: tuple[str, ...]  # Paths of the keys met that do nothing here, for the caller to log.

    @property
    def scales_loss(self) -> bool:
        return torch.float16 in (self.dtype, self.autocast_dtype)
