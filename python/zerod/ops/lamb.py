"""LAMB."""

from zerod._deepspeed.optimizers import FusedLamb

__all__ = ["FusedLamb"]
