"""Models, data, and what plain PyTorch makes of them in one process."""

import copy

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

VOCABULARY = 2200
ADAMW = {"lr": 1e-2, "weight_decay": 0.1}
CLIP = 0.5
DECAY = {"type": "ExponentialLR", "params": {"gamma": 0.8}}


class Language(nn.Module):
    """Has tied, frozen and unused parameters, a buffer, and a tensor of two chunks."""

    def __init__(self, seed=0, recompute=False):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(VOCABULARY, 128)
        self.block = nn.Sequential(nn.Linear(128, 96), nn.Tanh(), nn.Linear(96, 128))
        self.frozen = nn.Linear(128, 128).requires_grad_(False)
        self.unused = nn.Linear(8, 8)
        self.norm = nn.LayerNorm(128)
        self.head = nn.Linear(128, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.register_buffer("offset", torch.randn(128) / 10)
        self.recompute = recompute

    def forward(self, tokens):
        hidden = self.embedding(tokens[:-1])
        hidden = hidden + self.offset.to(hidden.dtype)
        for _ in range(2):  # Recomputed, the block gets two gradients in one backward.
            hidden = hidden + (
                checkpoint(self.block, hidden, use_reentrant=True)
                if self.recompute
                else self.block(hidden)
            )
        logits = self.head(self.norm(self.frozen(hidden)))
        return functional.cross_entropy(logits.float(), tokens[1:])


class Dot(nn.Module):
    """The gradient of each parameter is the input of its name."""

    def __init__(self, **values):
        super().__init__()
        for name, value in values.items():
            self.register_parameter(name, nn.Parameter(value))

    def forward(self, inputs):
        return sum((getattr(self, name) * value).sum() for name, value in inputs.items())


class Replayed(Dot):
    """Like a CUDA graph, it gives its gradients in memory that the next forward pass overwrites."""

    def forward(self, inputs):
        memory = vars(self).setdefault("_memory", {})
        for name, value in inputs.items():
            memory.setdefault(name, torch.empty_like(value)).fill_(torch.nan)
        return sum(_Replay.apply(getattr(self, n), v, memory[n]) for n, v in inputs.items())


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context, weight, value, memory):
        context.value, context.memory = value, memory
        return (weight * value).sum()

    @staticmethod
    def backward(context, gradient):
        return torch.mul(context.value, gradient, out=context.memory).detach(), None, None


def tokens(*seed, length=12):
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    return torch.randint(VOCABULARY, (length + 1,), generator=generator)


def make_config(stage=2, accumulation=1, optimizer=("AdamW", ADAMW), clip=CLIP, **more):
    config = {
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": clip,
        "zero_optimization": {"stage": stage},
        **more,
    }
    if optimizer is not None:
        config["optimizer"] = {"type": optimizer[0], "params": optimizer[1]}
    return config


class Oracle:
    """With a `dtype`, it computes on a narrow copy and keeps sums and masters in fp32."""

    def __init__(self, model, make_optimizer=None, clip=CLIP, dtype=None):
        self.master = copy.deepcopy(model)
        self.start = copy.deepcopy(model.state_dict())
        self.optimizer = (make_optimizer or _adamw)(self.master)
        self._clip = clip
        self._model = self.master
        if dtype is not None:
            self._model = copy.deepcopy(model)
            for parameter in self._model.parameters():
                parameter.data = parameter.data.to(dtype)

    def step(self, batches, weights=None, scale=1.0):
        """Returns the gradient's norm."""
        weights = weights or [1.0] * len(batches)
        pairs = list(zip(self.master.parameters(), self._model.parameters(), strict=True))
        for batch, weight in zip(batches, weights, strict=True):
            if self._model is self.master:
                (self.master(batch) * weight / sum(weights)).backward()
                continue
            (self._model(batch) * scale).backward()
            for master, narrow in pairs:
                if narrow.grad is not None:
                    share = narrow.grad.float() * (weight / scale / sum(weights))
                    master.grad = share if master.grad is None else master.grad + share
                    narrow.grad = None
        norm = nn.utils.clip_grad_norm_(self.master.parameters(), self._clip or float("inf"))
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self._model is not self.master:
            for master, narrow in pairs:
                narrow.data.copy_(master)
        return float(norm)

    def error(self, state):
        """The distance of `state` from the oracle's, over how far that has moved."""
        expected = self.master.state_dict()
        assert list(state) == list(expected)
        moved = _distance(expected, self.start)
        assert moved > 0
        return _distance(expected, state) / moved


def _adamw(model):
    return torch.optim.AdamW(model.parameters(), **ADAMW)


def _distance(a, b):
    return sum(float((a[key].double() - b[key].double()).square().sum()) for key in a) ** 0.5


def assert_same(a, b):
    assert list(a) == list(b)
    for key in a:
        assert torch.equal(a[key], b[key]), key


def train(engine, batches, weights=None):
    """One step of as many micro-batches as there are."""
    for index, batch in enumerate(batches):
        engine.set_gradient_accumulation_boundary(index + 1 == len(batches))
        engine.backward(engine(batch), weight=1.0 if weights is None else weights[index])
        result = engine.step()
    engine.set_gradient_accumulation_boundary(None)
    return result


def run_steps(engine, steps):
    return [train(engine, [tokens(step, 0), tokens(step, 1)]) for step in steps]
