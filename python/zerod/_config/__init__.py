"""DeepSpeed's configuration format, with zerod's own settings in its "zerod" section."""

from zerod._config.config import Component, Config, LossScaleConfig, Stage3, load_config

__all__ = ["Component", "Config", "LossScaleConfig", "Stage3", "load_config"]
