"""PyTorch's Adagrad."""

from zerod._optim.deepspeed_optimizers import DeepSpeedCPUAdagrad

__all__ = ["DeepSpeedCPUAdagrad"]
