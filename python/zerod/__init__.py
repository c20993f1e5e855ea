"""ZeRO as a service: optimizer state lives in shard daemons, and trainers are their clients."""

from importlib.metadata import version

from zerod import zero
from zerod._engine import Engine
from zerod._initialize import initialize
from zerod._loader import Loader
from zerod._pending_save import PendingSave
from zerod._reader import Reader, Snapshot, connect
from zerod._stepper import StepResult
from zerod.errors import (
    CheckpointError,
    ConfigError,
    NonFiniteGradient,
    RolledBack,
    StepTimeout,
    Unavailable,
    ZerodError,
)

__version__ = version("zerod")

__all__ = [
    "CheckpointError",
    "ConfigError",
    "Engine",
    "Loader",
    "NonFiniteGradient",
    "PendingSave",
    "Reader",
    "RolledBack",
    "Snapshot",
    "StepResult",
    "StepTimeout",
    "Unavailable",
    "ZerodError",
    "connect",
    "initialize",
    "zero",
]
