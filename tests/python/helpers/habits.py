"""What scripts do to their models between steps and in forward passes.

Each habit is a model whose `after_step` makes the change. Its forward pass returns the loss.
"""

import copy

import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import prune

from models import CALM_ADAMW


class Habit(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self.prepare()

    def prepare(self):
        pass

    def make_optimizer(self):
        return torch.optim.AdamW(self.parameters(), **CALM_ADAMW)

    def first(self, inputs):
        return inputs

    def forward(self, inputs):
        return self.net(self.first(inputs)).square().mean()

    def after_step(self, optimizer, step):
        pass


class Teacher(Habit):
    def prepare(self):
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.register_buffer("updates", torch.tensor(0))

    def first(self, inputs):
        return inputs + self.teacher(inputs)

    def after_step(self, optimizer, step):
        self.updates += 1
        for old, new in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            old.data.lerp_(new.data, 0.5)


class CopiedTeacher(Teacher):
    def after_step(self, optimizer, step):
        self.teacher.load_state_dict(copy.deepcopy(self.net.state_dict()), assign=True)


class Clamp(Habit):
    def after_step(self, optimizer, step):
        self.net[0].weight.data.clamp_(-0.2, 0.2)


class Unfreeze(Habit):
    def prepare(self):
        self.net[0].requires_grad_(False)

    def after_step(self, optimizer, step):
        self.net[0].weight.requires_grad_(True)
        self.net[0].bias.requires_grad_(step >= 2)


class NewHead(Habit):
    """The old heads stay in the optimizer."""

    def after_step(self, optimizer, step):
        self.net[2] = nn.Linear(8, 3 + step)
        optimizer.add_param_group({"params": self.net[2].parameters()})


class Removal(Habit):
    def prepare(self):
        self.net.extend([nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False)])
        self.register_buffer("spare", torch.ones(2))

    def after_step(self, optimizer, step):
        if step == 0:
            self.spare = None
        elif step < 3:
            del self.net[-1]


class Growth(Habit):
    """As `resize_token_embeddings` does, it keeps the Parameter."""

    def prepare(self):
        self.net[2].bias = None

    def after_step(self, optimizer, step):
        weight = self.net[2].weight
        weight.data = torch.cat([weight.data, torch.randn(2, 8)])

    def make_optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)  # Adam's state would not fit.


class Shrinkage(Growth):
    """The new Parameter is a view of the old one."""

    def after_step(self, optimizer, step):
        self.net[2].weight = nn.Parameter(self.net[2].weight.data[1:])
        optimizer.param_groups[0]["params"] = list(self.parameters())


class Pruning(Habit):
    def after_step(self, optimizer, step):
        if step == 0:
            prune.custom_from_mask(self.net[0], "weight", torch.rand(8, 8) > 0.5)


class Observers(Habit):
    """They resize their buffers in the first forward pass."""

    def prepare(self):
        self.net.qconfig = quantization.get_default_qat_qconfig("x86")
        quantization.prepare_qat(self.net, inplace=True)


class GrowingBuffer(Habit):
    def prepare(self):
        self.register_buffer("seen", torch.zeros(1, 8))
        self.register_buffer("late", None)

    def first(self, inputs):
        self.seen, self.late = torch.cat([self.seen, inputs[:1]]), inputs[1]
        return inputs + self.seen.mean(0)


class Tables(Habit):
    """It makes frozen tables anew in each forward pass, as some position embeddings do."""

    def prepare(self):
        self.longer = nn.Parameter(torch.ones(1, 8), requires_grad=False)
        self.alike = nn.Parameter(torch.ones(8), requires_grad=False)

    def first(self, inputs):
        self.longer = nn.Parameter(torch.cat([self.longer, inputs[:1]]), requires_grad=False)
        self.alike = nn.Parameter(self.alike / 2 + inputs[0], requires_grad=False)
        return inputs + self.longer.mean(0) * self.alike


class Sparse(Habit):
    def prepare(self):
        self.register_buffer("edges", torch.eye(4).roll(1, 0).to_sparse())
        self.register_buffer("rows", torch.eye(4).flip(0).to_sparse_csr())

    def first(self, inputs):
        return torch.sparse.mm(self.edges, self.rows @ inputs)

    def after_step(self, optimizer, step):
        self.rows.values().mul_(1.5)
        self.edges = (self.edges.to_dense() + torch.eye(4).roll(step + 2, 0)).to_sparse()


class Float8(Habit):
    def prepare(self):
        self.packed = nn.Parameter(torch.randn(8, 8).to(torch.float8_e4m3fn), requires_grad=False)
        self.register_buffer("scales", torch.rand(8).to(torch.float8_e5m2))

    def first(self, inputs):
        return inputs @ self.packed.float() * self.scales.float()

    def after_step(self, optimizer, step):
        self.packed.data.copy_(self.packed.float().roll(1))


class Columns(Habit):
    def prepare(self):
        halves = torch.randn(8, 16).mul_(0.3).chunk(2, dim=1)
        self.net[0].weight, self.net[2].weight = map(nn.Parameter, halves)


class TiedData(Habit):
    def prepare(self):
        self.net[2].weight.data = self.net[0].weight.data.t()

    def make_optimizer(self):
        return torch.optim.AdamW(self.parameters(), **CALM_ADAMW | {"weight_decay": 0})

    def after_step(self, optimizer, step):
        self.net[0].weight.data[0] = 0


HABITS = [
    *(Teacher, Clamp, Unfreeze, NewHead, Removal, Growth, Shrinkage, Pruning, Observers),
    *(CopiedTeacher, GrowingBuffer, Tables, Sparse, Float8, Columns, TiedData),
]


def batch(step):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(step))


def practise(model, optimizer, steps, engine=None):
    """It calls the model itself. Without an engine it is plain PyTorch."""
    for step in steps:
        if engine is None:
            model(batch(step)).backward()
            optimizer.step()
            optimizer.zero_grad()
        else:
            engine.backward(model(batch(step)))
            assert engine.step().outcome == "applied"
        torch.manual_seed(step)
        model.after_step(optimizer, step)
