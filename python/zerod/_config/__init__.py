"""DeepSpeed's configuration format, with zerod's own settings in its "zerod" section."""

from zerod._config.config import load_config
from zerod._config.types import Component, Config, LossScaleConfig, Reports, Stage3

__all__ = ["Component", "Config", "LossScaleConfig", "Reports", "Stage3", "load_config"]
