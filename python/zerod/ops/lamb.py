"""LAMB."""

from zerod._optim.deepspeed_optimizers import FusedLamb

__all__ = ["FusedLamb"]
