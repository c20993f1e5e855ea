"""Reading the checkpoints that DeepSpeed wrote, without DeepSpeed."""

from zerod._deepspeed.checkpoint.files import find_checkpoint
from zerod._deepspeed.checkpoint.importer import Importer, Unreachable

__all__ = ["Importer", "Unreachable", "find_checkpoint"]
