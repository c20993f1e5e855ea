"""ZeRO as a service: optimizer state lives in shard daemons, and trainers are their clients."""

from importlib import import_module
from importlib.metadata import version
from types import ModuleType

from zerod import checkpointing, comm, ops, runtime, utils, zero
from zerod._checkpoint.pending_save import PendingSave
from zerod._client.reader import Reader, Snapshot, connect
from zerod._compat.deepspeed_engine import DeepSpeedEngine
from zerod._compat.inference import init_inference
from zerod._compat.initialize import initialize
from zerod._compat.startup import add_config_arguments, init_distributed
from zerod._engine.engine import Engine
from zerod._engine.follower import StepResult
from zerod._engine.loader import Loader
from zerod.accelerator import get_accelerator
from zerod.errors import (
    BatchLost,
    CheckpointError,
    ConfigError,
    NonFiniteGradient,
    RolledBack,
    StepTimeout,
    TrainerLost,
    Unavailable,
    ZerodError,
)

__version__ = version("zerod")

__all__ = [
    "BatchLost",
    "CheckpointError",
    "ConfigError",
    "DeepSpeedEngine",
    "Engine",
    "Loader",
    "NonFiniteGradient",
    "PendingSave",
    "Reader",
    "RolledBack",
    "Snapshot",
    "StepResult",
    "StepTimeout",
    "TrainerLost",
    "Unavailable",
    "ZerodError",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "connect",
    "get_accelerator",
    "init_distributed",
    "init_inference",
    "initialize",
    "ops",
    "runtime",
    "utils",
    "zero",
]


def __getattr__(name: str) -> ModuleType:
    if name == "hf":  # It imports transformers.
        return import_module("zerod.hf")
    raise AttributeError(f"module 'zerod' has no attribute {name!r}")
