"""Tensor parallelism: consecutive ranks split one copy of the model, and contribute as one."""

from zerod._parallel.tensor_parallel.splitting import TensorParallel, refuse_if_split

__all__ = ["TensorParallel", "refuse_if_split"]
