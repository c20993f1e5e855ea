"""A large tied weight, whose gradients go to the daemons use by use."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from oracle import Oracle, make_config, tokens, train
from zerod._gradients import tied


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(tied.MIN_ELEMENTS // 64, 64)
        self.middle = nn.Linear(64, 64)
        self.head = nn.Linear(64, tied.MIN_ELEMENTS // 64, bias=False)
        self.head.weight = self.embedding.weight
        self.repeats = 1

    def forward(self, batch):
        hidden = self.middle(self.embedding(batch[:-1])) / 8
        logits = sum(self.head(hidden) for _ in range(self.repeats))
        return functional.cross_entropy(logits, batch[1:])


@pytest.mark.parametrize(
    ("transport", "repeats", "diverted"), [("shm", 1, 2), ("shm", 3, 0), ("grpc", 1, 0)]
)
def test_it_matches_pytorch(attach, monkeypatch, transport, repeats, diverted):
    calls, divert = [], tied._divert
    monkeypatch.setattr(tied, "_divert", lambda *args: (calls.append(1), divert(*args))[1])
    model = Tied()
    model.repeats = repeats
    oracle = Oracle(model, lambda copy: torch.optim.SGD(copy.parameters(), lr=1, momentum=0.9))
    sgd = ("SGD", {"lr": 1, "momentum": 0.9})
    engine = attach(model, make_config(optimizer=sgd, zerod={"transport": transport}))
    for step in range(2):
        batches = [tokens(step, 0), tokens(step, 1)]
        norm = oracle.step(batches, [1, 3])
        assert train(engine, batches, [1, 3]).grad_norm == pytest.approx(norm, rel=1e-4)
    assert len(calls) == 4 * diverted
    assert oracle.error(engine.full_state_dict()) < 1e-4


def test_a_scripts_hook_still_gets_the_whole_gradient(attach):
    model, plain, seen = Tied(), Tied(), []
    engine = attach(model)
    model.head.weight.register_hook(seen.append)
    engine.backward(engine(tokens(0)))
    plain(tokens(0)).backward()
    assert len(seen) == 1
    assert torch.equal(seen[0], plain.head.weight.grad)


def test_a_retained_graph_is_left_as_it_was(attach):
    model, plain = Tied(), Tied()
    engine = attach(model)
    loss = engine(tokens(0))
    engine.backward(loss, retain_graph=True)
    plain(tokens(0)).backward()
    assert torch.equal(torch.autograd.grad(loss, model.head.weight)[0], plain.head.weight.grad)
