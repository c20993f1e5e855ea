"""Runs one training program under PyTorch alone and under zerod, and compares what it has seen."""

import torch
from torch import nn

import zerod
from processes import together
from zerod._optim.combined import Combined


class Small(nn.Module):
    """Has a tied weight, an unused layer, a frozen one, and a branch that a batch may skip."""

    def __init__(self, width=12, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(width, 2 * width)
        self.second = nn.Linear(2 * width, width)
        self.again = nn.Linear(width, 2 * width, bias=False)
        self.again.weight = self.first.weight
        self.branch = nn.Linear(width, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.unused = nn.Linear(3, 3)

    def forward(self, inputs, branches=True):
        hidden = self.frozen(self.second(self.first(inputs).tanh()))
        if branches:
            hidden = hidden + self.branch(hidden).sin()
        return (self.again(hidden) - 0.3).square().mean(dim=1)


class Run:
    """What a program gets. Under PyTorch alone, a loss is the mean of those of all ranks."""

    def __init__(self, model, optimizer, ranks, engine=None):
        self.model, self.optimizer, self.engine = model, optimizer, engine
        self.ranks = ranks
        self.seen = []
        self._batches = 0

    @property
    def parameters(self):
        return list(self.model.parameters())

    def losses(self, **options):
        """Returns a loss for each sample of the next batch."""
        self._batches += 1
        call = self.model if self.engine is None else self.engine
        return sum(call(self._inputs(rank), **options) for rank in self.ranks) / len(self.ranks)

    def loss(self, **options):
        return self.losses(**options).mean()

    def skip_batches(self, count):
        self._batches += count

    def steps(self, count):
        for _ in range(count):
            self.optimizer.zero_grad()
            self.loss().backward()
            self.optimizer.step()

    def see(self, *values):
        for value in values:
            is_tensor = isinstance(value, torch.Tensor)
            self.seen.append(value.detach().clone().float().cpu() if is_tensor else value)

    def result(self):
        state = self.model.state_dict() if self.engine is None else self.engine.full_state_dict()
        return self.seen, dict(state)

    def _inputs(self, rank):
        generator = torch.Generator().manual_seed(1000 * self._batches + rank)
        inputs = torch.randn(4, self.model.branch.in_features, generator=generator)
        return inputs.to(self.model.first.weight.device, self.model.first.weight.dtype)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, weight_decay=0.1)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def plain_config(stage, address, **settings):
    zero = {"stage": stage} | ({"param_persistence_threshold": 0} if stage == 3 else {})
    return {"zero_optimization": zero, "zerod": {"address": address, **settings}}


def in_pytorch(program, make_optimizer=adamw, ranks=1, make_model=Small):
    model = make_model()
    optimizer = make_optimizer(model)
    program(
        run := Run(
            model, Combined(optimizer) if type(optimizer) is list else optimizer, range(ranks)
        )
    )
    return run.result()


def in_zerod(state, program, config, make_optimizer=adamw, make_model=Small):
    """`state` is a trainer process's, or None in the test's own."""
    model = make_model()
    engine, optimizer, *_ = zerod.initialize(
        model=model, optimizer=make_optimizer(model), config=config
    )
    try:
        program(run := Run(model, optimizer, [state.rank if state else 0], engine))
        return run.result()
    finally:
        engine.close()


def assert_alike(program, config, make_optimizer=adamw, trainers=(), tolerance=2e-5, **options):
    expected = in_pytorch(program, make_optimizer, len(trainers) or 1, **options)
    arguments = program, config, make_optimizer
    results = together(trainers, in_zerod, *arguments, **options)
    for result in results or [in_zerod(None, *arguments, **options)]:
        assert_close(result, expected, tolerance)


def assert_close(result, expected, tolerance=2e-5):
    torch.testing.assert_close(
        result, expected, rtol=10 * tolerance, atol=tolerance, equal_nan=True
    )
