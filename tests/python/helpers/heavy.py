"""A model that is all state and no compute, and what processes take for it."""

import re
from pathlib import Path

import torch
from torch import nn

MIB = 1 << 20
NVME = {"stage": 2, "offload_optimizer": {"device": "nvme"}}


class Heavy(nn.Module):
    """Every gradient of a batch `x` is `x` times a fixed pattern."""

    def __init__(self, millions, dtype=torch.float32):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        row = torch.randn(1000, generator=generator).to(dtype)
        self.register_buffer("pattern", row, persistent=False)
        self.weights = nn.ParameterList((row + i).repeat(1000, 1) for i in range(millions))

    def forward(self, x):
        return sum((weight.sum(0) * self.pattern * x).sum() for weight in self.weights)


def resident_bytes(pid, peak=True):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+) kB", status)[1]) << 10


def disk_traffic(pid):
    """The bytes that have been read from disks, and written to them."""
    text = Path(f"/proc/{pid}/io").read_text()
    return [int(re.search(rf"^{name}_bytes: (\d+)", text, re.M)[1]) for name in ("read", "write")]
