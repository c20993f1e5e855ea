"""Stage 3's parameters."""

from zerod.runtime.zero import partition_parameters

__all__ = ["partition_parameters"]
