"""What `zerod.initialize` returns."""

from zerod._compat.deepspeed_engine import DeepSpeedEngine

__all__ = ["DeepSpeedEngine"]
