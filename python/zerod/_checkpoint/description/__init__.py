"""Tells `zeroctl export` what model a job's tensors make up. The job takes this into every
checkpoint, so that an export needs neither the script nor PyTorch.

docs/checkpoint-format.md has the format.
"""

from zerod._checkpoint.description.describe import describe
from zerod._checkpoint.description.watch import AdapterWatch

__all__ = ["AdapterWatch", "describe"]
