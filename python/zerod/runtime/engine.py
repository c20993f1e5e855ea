"""What `zerod.initialize` returns."""

from zerod._deepspeed.engine import DeepSpeedEngine

__all__ = ["DeepSpeedEngine"]
