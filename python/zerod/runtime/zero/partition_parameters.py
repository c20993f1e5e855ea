"""Stage 3's parameters."""

from zerod._compat.parameters import ZeroParamStatus
from zerod.zero import GatheredParameters, Init

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus"]
