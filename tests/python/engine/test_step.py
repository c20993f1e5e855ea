"""What goes into a step: optimizers, schedules, weights, and gradients of every shape."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import remote
import zerod
from oracle import ADAMW, Dot, Language, Oracle, make_config, tokens, train
from processes import freeze, together

every_stage = pytest.mark.parametrize("stage", [0, 1, 2])


def two_groups(model):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    vectors = [p for p in model.parameters() if p.dim() <= 1]
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0, "lr": 3e-2}]


OPTIMIZERS = {
    "adam": lambda model: Adam(two_groups(model), lr=1e-2, betas=(0.8, 0.9), weight_decay=0.1),
    "adamw": lambda model: AdamW(two_groups(model), lr=1e-2, eps=1e-6, weight_decay=0.1),
    "maximize": lambda model: AdamW(model.parameters(), lr=1e-2, maximize=True),
    "sgd": lambda model: SGD(two_groups(model), lr=0.5, weight_decay=0.01),
    "momentum": lambda model: SGD(two_groups(model), lr=0.5, momentum=0.9, dampening=0.1),
    "nesterov": lambda model: SGD(two_groups(model), lr=0.5, momentum=0.9, nesterov=True),
    "some": lambda model: AdamW(model.block.parameters(), lr=1e-2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_objects(attach, name):
    model = Language()
    oracle = Oracle(model, OPTIMIZERS[name], clip=0)
    engine = attach(model, make_config(optimizer=None, clip=0), optimizer=OPTIMIZERS[name](model))
    for step in range(4):
        train(engine, [tokens(step)])
        oracle.step([tokens(step)])
    assert oracle.error(engine.full_state_dict()) < 1e-4


SCHEDULERS = {
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 6),
    "one-cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=8),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [
            lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4),
            lr_scheduler.CosineAnnealingLR(optimizer, 5),
        ],
        milestones=[4],
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_warm_up_resumed_halfway_has_the_same_rate_at_every_step(attach, name):
    oracle = Oracle(Language())
    expected = SCHEDULERS[name](oracle.optimizer)
    config = make_config(zerod={"job": f"warm-up-{name}"})
    for seed, steps in enumerate([range(2), range(2, 6)]):
        engine = attach(Language(seed), config, lr_scheduler=SCHEDULERS[name])
        assert (engine.resumed, engine.global_steps) == (seed > 0, steps.start)
        for step in steps:
            assert train(engine, [tokens(step)]).lr == expected.get_last_lr()[0]
            oracle.step([tokens(step)])
            expected.step()
        masters = engine.full_state_dict()
        engine.close()
    assert oracle.error(masters) < 1e-4


@every_stage
def test_a_layer_that_is_not_called_keeps_its_weights_moments_and_count(attach, stage):
    model = Dot(always=torch.ones(3), sometimes=torch.ones(3), never=torch.ones(3))
    oracle = Oracle(model)
    engine = attach(model, make_config(stage))
    generator = torch.manual_seed(0)
    for used in [False, True, False, False, True, True]:
        names = ["always", "sometimes"] if used else ["always"]
        batches = [{name: torch.randn(3, generator=generator) for name in names}]
        batches.append({"always": torch.randn(3, generator=generator)})
        before = model.sometimes.clone()
        train(engine, batches)
        oracle.step(batches)
        assert torch.equal(model.sometimes, before) != used
    assert torch.equal(model.never, torch.ones(3))
    assert oracle.error(engine.full_state_dict()) < 1e-5


def test_a_tensor_that_only_one_trainer_uses(launch, clusters):
    model = Dot(shared=torch.ones(3), rare=torch.ones(3))
    oracle = Oracle(model)
    trainers = launch(2)
    together(trainers, remote.start, model=model, address=clusters[2])
    for step in range(3):
        batches = [{"shared": torch.tensor([1.0, step, 3])}, {"rare": torch.tensor([step, 2, 1.0])}]
        for trainer, batch in zip(trainers, batches, strict=True):
            trainer.submit(remote.step_on, [batch])
        assert [trainer.result().outcome for trainer in trainers] == ["applied"] * 2
        oracle.step(batches)
    for weights in together(trainers, remote.local_weights):
        assert oracle.error(weights) < 1e-5


@every_stage
def test_a_different_number_of_backward_calls_each_step(launch, clusters, stage):
    trainers, oracle, counts = launch(2), Oracle(Language()), random.Random(0)
    together(trainers, remote.start, make_config(stage), address=clusters[2])
    for step in range(4):
        dealt = [[tokens(step, rank, i) for i in range(counts.randint(1, 4))] for rank in (0, 1)]
        for trainer, batches in zip(trainers, dealt, strict=True):
            trainer.submit(remote.step_on, batches)
        norm = oracle.step(dealt[0] + dealt[1])
        assert [trainer.result().grad_norm for trainer in trainers] == pytest.approx(
            [norm] * 2, 1e-4
        )
    assert oracle.error(trainers[0].call(remote.masters)) < 1e-4


@every_stage
def test_several_backward_calls_before_one_step_call(attach, stage):
    model = Language()
    oracle, engine = Oracle(model), attach(model, make_config(stage))
    for step in range(3):
        batches = [tokens(step, i) for i in range(step + 1)]
        for batch in batches:
            engine.backward(engine(batch))
        assert engine.step().step == step + 1
        oracle.step(batches)
    assert oracle.error(engine.full_state_dict()) < 1e-4


@every_stage
def test_token_weights_divide_once_by_the_global_count(launch, clusters, stage):
    trainers, oracle = launch(2), Oracle(Language())
    together(trainers, remote.start, make_config(stage), address=clusters[2])
    for step, lengths in enumerate([([1, 200], [7, 0]), ([0, 0], [3, 90]), ([0, 40], [2, 5])]):
        dealt = [[tokens(step, n, length=n) for n in own] for own in lengths]
        for trainer, batches, own in zip(trainers, dealt, lengths, strict=True):
            trainer.submit(remote.step_on, batches, [torch.tensor(n) for n in own])
        full = [batch for batch in dealt[0] + dealt[1] if len(batch) > 1]
        norm = oracle.step(full, [len(batch) - 1 for batch in full])
        assert [trainer.result().grad_norm for trainer in trainers] == pytest.approx(
            [norm] * 2, 1e-4
        )
    assert oracle.error(trainers[1].call(remote.masters)) < 1e-4


def test_a_step_with_nothing_in_it_changes_nothing(attach):
    engine = attach(Dot(w=torch.ones(3)))
    result = train(engine, [{"w": torch.full((3,), torch.nan)}], [0])
    assert (result.outcome, result.step, result.grad_norm) == ("applied", 1, 0)
    assert torch.equal(engine.module.w, torch.ones(3))


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf"), 1e-30])
def test_a_bad_weight_is_refused_and_loses_nothing(attach, weight):
    engine = attach(Dot(w=torch.zeros(1)), make_config(clip=0, optimizer=("SGD", {"lr": 1})))
    engine.backward(engine({"w": torch.ones(1)}))
    with pytest.raises(zerod.ConfigError, match="weight is"):
        engine.backward(engine({"w": torch.ones(1)}), weight=weight)
    assert engine.step().outcome == "applied"
    assert engine.module.w.item() == -1


@pytest.mark.parametrize("transport", ["shm", "grpc"])
@pytest.mark.parametrize("stage", [1, 2])
def test_empty_tiny_huge_and_strided_tensors(attach, stage, transport):
    torch.manual_seed(0)
    values = {
        "empty": torch.randn(0, 5),
        "scalar": torch.randn(()),
        "long_rows": torch.randn(3, 2**18 + 5),
        "huge": torch.randn(6_000_001),
        "transposed": torch.randn(700, 500).t(),
        "gapped": torch.randn(8, 10)[:, ::2],
        "channels_last": torch.randn(4, 3, 5, 5).to(memory_format=torch.channels_last),
        **{f"tiny{i}": torch.randn(1 + i % 3) for i in range(900)},
    }
    model = Dot(**values)
    oracle = Oracle(model, clip=0)
    engine = attach(model, make_config(stage, clip=0, zerod={"transport": transport}))
    for _ in range(2):
        batches = [{name: torch.randn(v.shape) for name, v in values.items()} for _ in range(2)]
        train(engine, batches)
        oracle.step(batches)
    torch.testing.assert_close(engine.full_state_dict(), oracle.master.state_dict())
    torch.testing.assert_close(model.state_dict(), oracle.master.state_dict())
    assert not model.transposed.is_contiguous()


@every_stage
def test_reentrant_checkpointing(attach, stage):
    oracle, engine = Oracle(Language()), attach(Language(recompute=True), make_config(stage))
    for step in range(3):
        batches = [tokens(step, 0), tokens(step, 1)]
        assert train(engine, batches).grad_norm == pytest.approx(oracle.step(batches), rel=1e-4)
    assert oracle.error(engine.full_state_dict()) < 1e-4


class Lookup(nn.Embedding):
    def forward(self, indices):
        return super().forward(indices).square().sum()


def test_sparse_gradients(attach):
    model = Lookup(50, 4)
    oracle = Oracle(model)
    model.sparse = True
    engine = attach(model)
    train(engine, [torch.tensor([1, 7, 7])])
    oracle.step([torch.tensor([1, 7, 7])])
    assert oracle.error(engine.full_state_dict()) < 1e-4


@pytest.mark.parametrize(
    ("stage", "pushes_early", "holds"), [(1, False, False), (2, True, False), (2, True, True)]
)
def test_which_backward_pushes_while_it_runs(attach, start_daemon, stage, pushes_early, holds):
    """A stopped daemon holds up a hold, or a push that is larger than the lane, and so backward."""
    daemon = start_daemon("--lease", "60s")
    model = nn.Sequential(nn.Linear(4, 2048), nn.Linear(2048, 2048))
    settings = {"address": daemon.address, "step_timeout_s": 3}
    engine = attach(model, make_config(stage, accumulation=2, zerod=settings))
    engine._connection.membership.keeps_batches = holds
    reached_the_first_layer = []
    model[0].weight.register_hook(lambda _: reached_the_first_layer.append(True))
    freeze(daemon.process.pid)
    if not pushes_early:
        engine.backward(engine(torch.ones(4)).sum())
        assert reached_the_first_layer.pop()
        assert engine.step() is None
    with pytest.raises(zerod.StepTimeout, match=f"no answer from daemon {daemon.address}"):
        engine.backward(engine(torch.ones(4)).sum())
    assert not reached_the_first_layer


class Lazy(nn.Module):
    """PyTorch gives these gradients a negation bit, and no memory at all."""

    def __init__(self):
        super().__init__()
        self.real, self.imaginary = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
        self.signs = nn.Parameter(torch.ones(2, 2))

    def forward(self, inputs):
        rotated = torch.complex(self.real, self.imaginary).conj() * (2 + 3j)
        return rotated.real.sum() + nn.functional.linear(inputs, self.signs.sgn()).sum()


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_gradients_that_pytorch_keeps_lazily(attach, stage, micro_batches):
    engine = attach(Lazy(), make_config(stage, optimizer=("SGD", {"lr": 1}), clip=0))
    train(engine, [torch.ones(2)] * micro_batches)
    # The loss is 2 * real + 3 * imaginary, and a constant.
    assert (engine.real.item(), engine.imaginary.item()) == (-1, -2)
    assert torch.equal(engine.signs, torch.ones(2, 2))


def test_a_rate_that_rounds_to_just_below_zero(attach):
    engine = attach(Dot(w=torch.ones(1)))
    engine.optimizer.param_groups[0]["lr"] = -9e-18
    assert train(engine, [{"w": torch.ones(1)}]).outcome == "applied"
    assert engine.module.w.item() == 1


def test_another_thread_may_call_the_model_meanwhile(attach):
    engine, done = attach(Dot(w=torch.ones(3))), threading.Event()

    def evaluate():
        while not done.wait(0.0001):
            with torch.no_grad():
                engine({"w": torch.ones(3)})

    with ThreadPoolExecutor(1) as pool:
        evaluation = pool.submit(evaluate)
        try:
            outcomes = {train(engine, [{"w": torch.ones(3)}]).outcome for _ in range(200)}
        finally:
            done.set()
        evaluation.result()
    assert outcomes == {"applied"}


def test_a_parameter_frozen_for_a_while(attach):
    model = Language()
    oracle, engine = Oracle(model), attach(model, make_config(optimizer=("AdamW", ADAMW)))
    for step in range(4):
        for each in (model, oracle.master):
            each.block.requires_grad_(step not in (0, 2))
        train(engine, [tokens(step)])
        oracle.step([tokens(step)])
    assert oracle.error(engine.full_state_dict()) < 1e-4
