"""Tensor parallelism: consecutive ranks split one copy of the model, and contribute as one."""

from zerod._parallel.tensor_parallel.splitting import Splitting, split_if_asked

__all__ = ["Splitting", "split_if_asked"]
