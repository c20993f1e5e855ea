"""Lion."""

from zerod._optim.deepspeed_optimizers import DeepSpeedCPULion, FusedLion

__all__ = ["DeepSpeedCPULion", "FusedLion"]
