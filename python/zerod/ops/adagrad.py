"""PyTorch's Adagrad."""

from zerod._deepspeed.optimizers import DeepSpeedCPUAdagrad

__all__ = ["DeepSpeedCPUAdagrad"]
