"""Models and calls that show what a team does with its collectives, on CPUs and GPUs alike."""

import random
from collections import Counter

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from models import CALM_ADAMW, Routed, stage3
from oracle import make_config, train

EXPERT = 64 * 65  # The elements of one of `Routed`'s.


def team_config(stage=2, bucket=EXPERT, optimizer=("AdamW", CALM_ADAMW), **more):
    zero = {"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    if stage == 3:
        zero |= {"param_persistence_threshold": 64, "prefetch_bucket_size": 2 * bucket}
    return make_config(optimizer=optimizer, zero_optimization=zero, **more)


def at_stage(stage, accumulation=1):
    return stage3(
        accumulation,
        param_persistence_threshold=128,
        reduce_bucket_size=20000,
        allgather_bucket_size=20000,
        stage=stage,
    )


class Counted:
    """Counts the calls of a backend's methods, by their names."""

    def __init__(self, backend, counts, prefix=""):
        self._backend, self._counts, self._prefix = backend, counts, prefix

    def __getattr__(self, name):
        method = getattr(self._backend, name)

        def call(*arguments):
            self._counts[self._prefix + name] += 1
            return method(*arguments)

        return call


def count_calls(team):
    """From now on it counts the backend's calls, and the Gloo rounds as "round of allgather"."""
    group, counts = team._group, Counter()
    group._messages = Counted(group._messages, counts, "round of ")
    if group._nccl is None:
        group._tensors = Counted(group._tensors, counts)
    else:
        group._nccl.backend = Counted(group._nccl.backend, counts)
    return counts


def calls_of_steps(state, batches):
    """Takes a step on each. Returns its rounds, and the backend's calls that move tensors."""
    counts, steps = count_calls(state.engine._layout), []
    for batch in batches:
        assert train(state.engine, [batch]).outcome == "applied"
        del counts["get_error"]
        steps.append((counts.pop("round of allgather"), dict(counts)))
        counts.clear()
    return steps


class Erratic(Routed):
    """A negative index is recomputed, so each such use gives the expert a gradient of its own."""

    def forward(self, route):
        hidden = self.start.clone().requires_grad_()
        for index in route:
            expert = self.experts[index]
            use = checkpoint(expert, hidden, use_reentrant=True) if index < 0 else expert(hidden)
            hidden = hidden + use.tanh()
        return hidden.square().mean()


def erratic_steps(seed, ranks, experts, steps):
    """By step and rank, the routes of 0 to 3 micro-batches. Some steps repeat the one before."""
    draw, result = random.Random(seed), []

    def route(usable):
        chosen = [index for index in usable if draw.random() < 0.9] or usable
        if draw.random() < 0.4:
            draw.shuffle(chosen)
        for _ in range(draw.choice([0, 0, 1, 6])):
            chosen.insert(draw.randrange(len(chosen) + 1), draw.choice(usable) - experts)
        return chosen

    while len(result) < steps:
        usable = sorted(draw.sample(range(experts), draw.choice([2, experts - 1, experts])))
        by_rank = [[route(usable) for _ in range(draw.randrange(4))] for _ in range(ranks)]
        if any(by_rank):
            result += [by_rank] * draw.choice([1, 1, 3])
    return result[:steps]


def step_on_own(state, by_rank):
    if by_rank[state.rank]:
        return train(state.engine, by_rank[state.rank])
    state.engine.set_gradient_accumulation_boundary(True)
    return state.engine.step()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context, weight, memory, value):
        context.memory, context.value = memory.fill_(torch.nan), value
        return weight.sum() * value

    @staticmethod
    def backward(context, gradient):
        return context.memory.copy_(gradient * context.value)[:], None, None


class Replayed(nn.Module):
    """As with a CUDA graph, its gradients are views of memory that the next forward overwrites.

    A batch has each weight's index and gradient, in the order of use.
    """

    def __init__(self, weights=8):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(EXPERT) for _ in range(weights))
        self.register_buffer("pool", torch.zeros(weights, EXPERT), persistent=False)

    def forward(self, batch):
        self.pool.fill_(torch.nan)
        return sum(_Replay.apply(self.weights[i], self.pool[i].data, value) for i, value in batch)


def replay_a_step(state, batches):
    """A forward follows each backward at once, the step's last one too."""
    engine = state.engine
    for number, batch in enumerate(batches, start=1):
        engine.set_gradient_accumulation_boundary(number == len(batches))
        engine.backward(engine(batch), weight=1)
        with torch.no_grad():
            engine(batch)
        result = engine.step()
    return result.outcome


# In the expected order; against it, with weights left out; and too few to fill a bucket.
REPLAYS = [
    [[(i, 1.0 + i) for i in range(8)]] * 2,
    [[(i, 2.0) for i in (7, 5, 3, 1, 0)], [(6, 4.0), (2, 8.0)]],
    [[(4, 2.0)]],
]


def replayed_weights():
    """What SGD at a rate of 1 makes of the `REPLAYS`."""
    expected = {f"weights.{index}": torch.zeros(EXPERT) for index in range(8)}
    for batches in REPLAYS:
        for index, value in (use for batch in batches for use in batch):
            expected[f"weights.{index}"] -= value / len(batches)
    return expected
