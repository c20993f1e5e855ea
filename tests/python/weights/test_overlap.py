"""With overlap_step, weights arrive after step() has returned, and nobody can tell."""

import copy
import ctypes
import io
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from torch import nn

import elastic
import remote
import zerod
from models import Causal, Outsiders, stage3
from oracle import Dot, Language, Oracle, assert_same, make_config, run_steps, tokens, train
from processes import freeze, together
from zerod._weights.arrivals import Arrivals


def overlapping(config=None, **settings):
    return (config or make_config()) | {"zerod": {"overlap_step": True, **settings}}


def is_awaited(model):
    return any(type(parameter) is not nn.Parameter for parameter in model.parameters())


@pytest.fixture
def before_fetch(monkeypatch):
    """Runs what it is given once, between the next step's decision and its fetches."""
    actions, start = [], Arrivals.start

    def act_and_start(self, values):
        while values and actions:
            actions.pop()()
        start(self, values)

    monkeypatch.setattr(Arrivals, "start", act_and_start)
    return actions.append


@pytest.mark.parametrize(
    ("make_model", "config", "transport"),
    [
        (Language, make_config(0), "shm"),
        (Language, make_config(1, bf16={"enabled": True}), "grpc"),
        (lambda: Language(recompute=True), make_config(2), "shm"),
        (Outsiders, make_config(2), "grpc"),
        (lambda: Causal("llama"), make_config(2), "shm"),
    ],
)
def test_the_results_are_the_same_bit_for_bit(attach, make_model, config, transport):
    plain = attach(make_model(), config | {"zerod": {"transport": transport}})
    engine = attach(make_model(), overlapping(config, transport=transport))
    assert run_steps(engine, range(4)) == run_steps(plain, range(4))
    assert is_awaited(engine) and not is_awaited(plain)
    assert_same(engine.module.state_dict(), plain.module.state_dict())
    assert not is_awaited(engine)
    model_hooks, *others = (len(module._forward_pre_hooks) for module in engine.module.modules())
    assert model_hooks == len(plain.module._forward_pre_hooks) and not any(others)
    assert_same(engine.full_state_dict(), plain.full_state_dict())


def test_two_trainers_on_the_loader_match_one_that_does_not_overlap(launch, clusters):
    config, settings = elastic.loader_config(), {"address": clusters[2], "deterministic": True}
    expected = elastic.undisturbed(launch, config=config, steps=6, **settings)
    trainers = launch(2)
    together(trainers, elastic.start, config, overlap_step=True, **settings)
    together(trainers, elastic.train_until, 6)
    for weights in together(trainers, remote.local_weights):
        assert_same(weights, expected)


def test_the_loader_does_not_wait_for_the_weights(attach, clusters):
    config = overlapping(elastic.loader_config(), address=clusters[1])
    engine, _, loader, _ = zerod.initialize(
        model=elastic.Restless(), training_data=elastic.Noisy(), config=config
    )
    seen = []
    for batch in loader.until(2):
        seen.append(is_awaited(engine))
        engine.backward(engine(batch))
        engine.step()
    engine.close()
    assert seen == [False] * 5 + [True] + [False] * 4


class Peeking(nn.Linear):
    """Reads its memory as an extension would, unseen by PyTorch."""

    def peek(self):
        return ctypes.c_float.from_address(self.address).value

    def forward(self, inputs):
        self.seen = self.peek()
        return super().forward(inputs).sum()


def saved_and_loaded(model):
    torch.save(model.weight, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def closed(engine):
    engine.close()
    return torch.tensor(engine.module.peek())


USES = {
    "forward": lambda engine: (engine.module(torch.ones(1)), engine.module.seen)[1],
    "operator": lambda engine: torch.ones(1) @ engine.weight,
    "list": lambda engine: torch.cat(tensors=[engine.weight]),
    "data": lambda engine: engine.weight.data,
    "state_dict": lambda engine: engine.state_dict()["module.weight"],
    "deepcopy": lambda engine: copy.deepcopy(engine.module).weight,
    "pickle": lambda engine: saved_and_loaded(engine.module),
    "compiled": lambda engine: torch.compile(lambda w: w * 1, backend="eager")(engine.weight),
    "wait_for_weights": lambda engine: (engine.wait_for_weights(), torch.tensor(engine.peek()))[1],
    "close": closed,
}


def test_step_returns_before_the_weights_and_every_use_waits(attach, start_daemon, before_fetch):
    daemon, model = start_daemon(), Peeking(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    config = make_config(optimizer=("SGD", {"lr": 1}), clip=0)
    engine = attach(model, overlapping(config, address=daemon.address))
    model.address = model.weight.data_ptr()

    for step, (name, use) in enumerate(USES.items()):
        before_fetch(lambda: freeze(daemon.process.pid))
        train(engine, [-torch.ones(1)])
        engine.zero_grad()
        assert model.weight.shape == (1, 1) and model.weight.numel() == 1
        assert model.peek() == step
        thaw = threading.Timer(0.05, daemon.process.send_signal, [signal.SIGCONT])
        thaw.start()
        value = use(engine)
        assert (value if name == "forward" else value.item()) == step + 1, name
        assert type(value) in (float, torch.Tensor, nn.Parameter), name
        thaw.join()
        del value


HOLDERS = [
    lambda weight: weight.data,
    lambda weight: weight.detach()[1:],
    lambda weight: weight.detach().numpy(),
    lambda weight: nn.Parameter(weight),
]


def test_a_weight_whose_memory_the_script_holds_arrives_within_the_step(attach):
    model = Dot(held=torch.zeros(1 << 20), free=torch.zeros(4))
    engine = attach(model, overlapping(make_config(optimizer=("SGD", {"lr": 1}), clip=0)))
    for step, hold in enumerate(HOLDERS, start=1):
        alias = hold(model.held)
        train(engine, [{"held": -1.0, "free": 1.0}])
        assert alias[-1] == step
        assert type(model.held) is nn.Parameter and is_awaited(model)


def given_to_another(weight):
    other = torch.zeros(4)
    other.data = weight
    return other


# PyTorch shows these uses to no subclass.
UNSEEN_USES = {
    "tensor": torch.tensor,
    "as_tensor": lambda weight: torch.as_tensor(weight, dtype=torch.float64),
    "data": given_to_another,
    "Parameter": nn.Parameter,
    "grad": torch.func.grad(lambda weight: weight.square().sum() / 2),
    "vjp": lambda weight: torch.func.vjp(torch.clone, weight)[0],
    "C++": lambda weight: torch.from_dlpack(torch.to_dlpack(weight)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use", UNSEEN_USES.values(), ids=UNSEEN_USES)
def test_no_use_reads_a_weight_that_is_on_its_way(attach, start_daemon, before_fetch, use):
    daemon, model = start_daemon(), Dot(w=torch.zeros(4))
    config = make_config(optimizer=("SGD", {"lr": 1}), clip=0)
    engine = attach(model, overlapping(config, address=daemon.address))
    before_fetch(lambda: freeze(daemon.process.pid))
    train(engine, [{"w": -1.0}])
    thaw = threading.Timer(0.1, daemon.process.send_signal, [signal.SIGCONT])
    thaw.start()
    try:
        assert use(model.w).tolist() == [1] * 4
    except RuntimeError as error:
        assert "call engine.wait_for_weights() before it" in str(error)
    thaw.join()
    engine.wait_for_weights()
    assert use(model.w).tolist() == [1] * 4


def test_edits_loads_and_new_parameters_come_after_the_arrival(attach, tmp_path):
    states = []
    for config in (make_config(), overlapping()):
        engine = attach(Language(), config)
        train(engine, [tokens(0)])
        engine.save_checkpoint(tmp_path / str(len(states)))
        with torch.no_grad():
            engine.norm.weight.mul_(0.5)
        train(engine, [tokens(1)])
        states.append(engine.full_state_dict())
        train(engine, [tokens(2)])
        engine.load_checkpoint(tmp_path / str(len(states) - 1))
        train(engine, [tokens(3)])
        engine.frozen.requires_grad_(True)
        train(engine, [tokens(4)])
        states.append(engine.module.state_dict())
    assert_same(states[0], states[2])
    assert_same(states[1], states[3])


@pytest.mark.parametrize("first_use", ["forward", "state_dict", "close"])
def test_a_restart_while_they_arrive_loses_nothing(attach, cluster, before_fetch, first_use):
    config = overlapping(address=cluster.coordinator.address, job="j")
    engine, oracle = attach(Language(), config), Oracle(Language())
    before_fetch(lambda: cluster.stop("a"))
    assert train(engine, [tokens(0)]).outcome == "applied"
    oracle.step([tokens(0)])
    cluster.start("a")
    if first_use == "forward":
        assert train(engine, [tokens(1)]).outcome == "applied"
        oracle.step([tokens(1)])
    elif first_use == "close":
        engine.close()
    assert oracle.error(engine.module.state_dict()) < 1e-4


def test_a_loss_that_only_an_unused_weight_meets_costs_no_batch(attach, cluster, monkeypatch):
    model = Dot(used=torch.zeros(1 << 18), unused=torch.zeros(4))
    config = make_config(optimizer=("SGD", {"lr": 1}), clip=0)
    engine = attach(model, overlapping(config, address=cluster.coordinator.address, job="j"))
    start_fetch = engine._connection.transfers.start_fetch

    def stop_before_the_second(arrays, **options):
        if arrays[0][0] == 1:
            model.used.sum()
            cluster.stop("a")
        return start_fetch(arrays, **options)

    monkeypatch.setattr(engine._connection.transfers, "start_fetch", stop_before_the_second)
    train(engine, [{"used": 1.0, "unused": 1.0}])
    monkeypatch.undo()
    cluster.start("a")
    engine.backward((model.used * 1.0).sum())
    assert engine.step().outcome == "applied"
    assert (model.used.max(), model.unused.max()) == (-2, -1)


@pytest.mark.parametrize("use", ["state_dict", "save_checkpoint", "loader"])
def test_a_rollback_while_they_arrive_is_told_or_replayed(cluster, before_fetch, use):
    checkpoint = {"dir": str(cluster.directory / "saves"), "every_steps": 2}
    settings = {"address": cluster.coordinator.address, "job": "j", "checkpoint": checkpoint}
    model = elastic.Tally()
    engine, _, loader, _ = zerod.initialize(
        model=model,
        training_data=elastic.Noisy(),
        config=overlapping(elastic.tally_config(), **settings),
    )

    def train_until(step):
        for batch in loader.until(step):
            engine.backward(engine(batch))
            engine.step()

    with closing(engine):
        train_until(2)
        cluster.await_job(lambda job: job.get("last_checkpoint"))
        before_fetch(lambda: (cluster.kill("a"), cluster.start("a")))
        if use == "loader":
            train_until(3)
            assert engine.global_steps == 3 and model.uses.sum().item() == pytest.approx(-3)
            return
        assert train(engine, [[torch.arange(2)]]).step == 3
        with pytest.raises(zerod.RolledBack, match="from step 3 to step 2"):
            model.state_dict() if use == "state_dict" else engine.save_checkpoint(cluster.directory)


def test_a_gradient_that_the_script_kept_may_change_after_backward(attach):
    model, kept = Dot(w=torch.zeros(1 << 23)), []
    model.w.register_hook(lambda gradient: kept.append(gradient.detach()))
    engine = attach(model, overlapping(make_config(optimizer=("SGD", {"lr": 1}), clip=0)))
    engine.backward(engine({"w": torch.ones(1 << 23)}))
    kept.pop()[-8:].zero_()
    engine.step()
    assert model.w.max() == -1


class Encoder(nn.TransformerEncoder):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True), 2)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_evaluation_takes_the_same_fast_path(attach):
    inputs, padding, outputs = torch.randn(2, 4, 16), torch.arange(4).expand(2, 4) > 2, []
    for config in (make_config(), overlapping()):
        engine = attach(Encoder(), config)
        engine.backward(engine(inputs).exp().mean())
        engine.step()
        with torch.no_grad():
            outputs.append(engine.eval()(inputs, src_key_padding_mask=padding))
    assert torch.equal(*outputs)


def test_threads_and_forked_children_get_the_new_weights(attach):
    model = Dot(**{f"w{i}": torch.zeros(1 << 19) for i in range(8)})
    engine = attach(model, overlapping(make_config(optimizer=("SGD", {"lr": 1}), clip=0)))
    batch = {name: 1.0 for name, _ in model.named_parameters()}
    train(engine, [batch])
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda w: w.max().item(), model.parameters())) == [-1] * 8
    train(engine, [batch])
    if (child := os.fork()) == 0:
        os._exit(0 if not is_awaited(model) and model.w7.detach().numpy().max() == -2 else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_weights_that_never_arrive_cannot_be_read(attach, start_daemon, before_fetch):
    daemon = start_daemon()
    engine = attach(Language(), overlapping(address=daemon.address))
    before_fetch(daemon.stop)
    train(engine, [tokens(0)])
    for _ in range(2):
        with pytest.raises(zerod.Unavailable):
            engine.module.state_dict()
    engine.close()
    with pytest.raises(zerod.ZerodError, match=r"embedding\.weight had not arrived"):
        engine.module(tokens(1))


def test_it_says_where_it_has_no_effect(attach, caplog):
    attach(Language(), overlapping(stage3()))
    assert "no effect here: zerod.overlap_step" in caplog.text
    model = Language()
    model.block = torch.compile(model.block, backend="eager")
    engine = attach(model, overlapping())
    train(engine, [tokens(0)])
    assert "no effect on a compiled" in caplog.text and not is_awaited(engine)
