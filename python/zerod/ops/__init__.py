"""DeepSpeed's optimizer classes, for `zerod.initialize`."""

from zerod.ops import adagrad, adam, lamb, lion

__all__ = ["adagrad", "adam", "lamb", "lion"]
