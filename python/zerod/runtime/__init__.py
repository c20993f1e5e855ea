"""The parts of `deepspeed.runtime` that scripts import."""

from zerod.runtime import engine, lr_schedules, zero

__all__ = ["engine", "lr_schedules", "zero"]
