"""ZeRO as a service: optimizer state lives in shard daemons, and trainers are their clients."""

from importlib.metadata import version

from zerod._engine import Engine, StepResult
from zerod._initialize import initialize
from zerod.errors import ConfigError, NonFiniteGradient, StepTimeout, Unavailable, ZerodError

__version__ = version("zerod")

__all__ = [
    "ConfigError",
    "Engine",
    "NonFiniteGradient",
    "StepResult",
    "StepTimeout",
    "Unavailable",
    "ZerodError",
    "initialize",
]
