"""AdamW, unless told otherwise."""

from zerod._optim.deepspeed_optimizers import DeepSpeedCPUAdam, FusedAdam

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]
