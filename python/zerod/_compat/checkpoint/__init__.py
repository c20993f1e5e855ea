"""Reading the checkpoints that DeepSpeed wrote, without DeepSpeed."""

from zerod._compat.checkpoint.files import find_checkpoint
from zerod._compat.checkpoint.importer import Importer, Unreachable

__all__ = ["Importer", "Unreachable", "find_checkpoint"]
