"""torch.compile makes one graph of a model at stage 3, which still holds few weights at a time."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from models import Causal, Routed, calm_adamw, stage3
from oracle import Oracle, tokens, train
from zerod._model.backing import Backing

# It divides a graph between forward and backward as Inductor does, and needs no C++ compiler.
QUICK_BACKEND = "aot_eager_decomp_partition"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_trains_like_pytorch(attach, model, batches, backend=QUICK_BACKEND, **options):
    """Returns how many graphs were compiled."""
    counter = CompileCounterWithBackend(backend)
    oracle, engine = Oracle(model, calm_adamw), attach(model, stage3())
    model.forward = torch.compile(model.forward, backend=counter, **options)
    for batch in batches:
        assert train(engine, [batch]).grad_norm == pytest.approx(oracle.step([batch]), rel=1e-4)
    assert oracle.error(engine.full_state_dict()) < 1e-4
    return counter.frame_count


def test_a_transformer_is_one_graph(attach):
    batches = map(tokens, range(3))
    assert assert_trains_like_pytorch(attach, Causal("llama"), batches, fullgraph=True) == 1


class Products(nn.Sequential):
    """Inductor has no kernel to build for it."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(*(nn.Linear(64, 64, bias=False) for _ in range(8)))
        self.requires_grad_(False)  # Otherwise gradients would take over the weights' memory.
        self[0].requires_grad_(True)


def test_inductor_frees_each_weight_after_its_use(attach, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    storages, alive, current = [], [], Backing.current

    class Noting:
        def __init__(self, backing):
            self._values = current(backing)

        def clone(self):
            storages.append(StorageWeakRef((values := self._values.clone()).untyped_storage()))
            alive.append(sum(not storage.expired() for storage in storages))
            return values

    model, inputs = Products(), torch.randn(128, 64)
    oracle, engine = Oracle(model, calm_adamw), attach(model, stage3())
    oracle.master.register_forward_hook(lambda *call: call[2].square().mean())
    model.forward = torch.compile(model.forward, fullgraph=True, options={"cpp.vec_isa_ok": False})
    engine(inputs)
    for _ in range(2):
        with monkeypatch.context() as patch:
            patch.setattr(Backing, "current", lambda backing: Noting(backing))
            engine.backward(engine(inputs).square().mean())
        engine.step()
        oracle.step([inputs])
    assert oracle.error(engine.full_state_dict()) < 1e-4
    assert len(alive) == 2 * (8 + 7) and max(alive) <= 2


class Using(Routed):
    def __init__(self, use):
        super().__init__(experts=2)
        self.use = use

    def forward(self, hidden):
        return self.use(self.experts[1], self.experts[0](hidden)).square().mean()


def views_across_a_break(expert, hidden):
    first, second = expert.weight.chunk(2)
    rows = expert.weight[: len(hidden)]
    torch._dynamo.graph_break()
    return hidden @ first.T @ second + rows


def an_edit_through_a_view(expert, hidden):
    expert.weight[: len(hidden)].data.mul_(0.5)
    return expert(hidden)


def rows_by_a_dynamic_size(expert, hidden):
    return hidden * expert.weight[: len(hidden)]


def recomputation(expert, hidden):
    return checkpoint(expert, hidden, use_reentrant=False)


def a_higher_order_operator(expert, hidden):
    return torch.cond(hidden.sum() > 0, lambda x: expert(x).sin(), lambda x: expert(x), (hidden,))


@pytest.mark.parametrize(
    ("use", "is_one_graph"),
    [
        (views_across_a_break, False),
        (an_edit_through_a_view, False),
        (rows_by_a_dynamic_size, True),
        (recomputation, True),
        (a_higher_order_operator, True),
    ],
)
def test_other_uses_of_a_weight(attach, use, is_one_graph):
    model = Using(use)
    batches = [torch.randn(rows, 64) for rows in (3, 4, 5)]
    graphs = assert_trains_like_pytorch(attach, model, batches, fullgraph=is_one_graph)
    assert not is_one_graph or graphs <= 2  # The second is for any number of rows.


def test_blocks_that_are_alike_share_a_graph(attach):
    model, counter = Routed(), CompileCounterWithBackend(QUICK_BACKEND)
    oracle, engine = Oracle(model, calm_adamw), attach(model, stage3())
    apply = torch.compile(lambda expert, hidden: nn.Linear.forward(expert, hidden), backend=counter)
    for expert in model.experts:
        expert.forward = apply.__get__(expert)
    train(engine, [range(6)])
    oracle.step([range(6)])
    assert oracle.error(engine.full_state_dict()) < 1e-4
    assert counter.frame_count == 2  # The first one's input needs no gradient.

    stale = engine([0, 1])
    train(engine, [[0, 1]])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(stale)
