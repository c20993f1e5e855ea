"""16-bit models, loss scaling, and gradients that are not finite."""

import pytest
import torch
from torch import nn

import remote
import zerod
from oracle import Dot, Oracle, assert_same, make_config, train
from processes import together

BF16 = {"bf16": {"enabled": True}}
PLAIN_SGD = {"optimizer": ("SGD", {"lr": 1.0}), "clip": 0}


def fp16(**settings):
    return {"fp16": {"enabled": True, **settings}}


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_masters_match_a_mixed_precision_reference(attach, stage, dtype):
    torch.manual_seed(0)
    model = Dot(w=torch.randn(300_000))
    oracle = Oracle(model, dtype=dtype)
    engine = attach(
        model, make_config(stage, **BF16 if dtype == torch.bfloat16 else fp16(loss_scale=64))
    )
    for _ in range(5):
        batches = [{"w": torch.randn(300_000).to(dtype) / 8} for _ in range(3)]
        train(engine, batches, [3, 1, 2])
        oracle.step(batches, [3, 1, 2], scale=1 if dtype == torch.bfloat16 else 64)
    masters = engine.full_state_dict()
    assert oracle.error(masters) < 1e-4
    assert torch.equal(model.w, masters["w"].to(dtype))


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_many_small_bf16_gradients_after_a_large_one(attach, stage):
    engine = attach(Dot(w=torch.zeros(1)), make_config(stage, **PLAIN_SGD, **BF16))
    sizes = [1024.0] + [0.25] * 255
    train(engine, [{"w": torch.tensor([size]).bfloat16()} for size in sizes])
    assert engine.full_state_dict()["w"].item() == -sum(sizes) / 256


def test_small_updates_add_up_in_masters_that_start_at_full_precision(attach):
    start = torch.tensor([1 + 2**-12])
    engine = attach(Dot(w=start.clone()), make_config(**PLAIN_SGD, **BF16))
    for _ in range(3):
        train(engine, [{"w": torch.tensor([2**-14]).bfloat16()}])
    assert engine.full_state_dict()["w"] == start - 3 * 2**-14
    assert engine.module.w.item() == 1


def test_a_large_weight_does_not_overflow_fp16(attach):
    engine = attach(Dot(w=torch.zeros(1)), make_config(**PLAIN_SGD, **fp16(loss_scale=1024)))
    result = train(engine, [{"w": torch.tensor([2.0]).half()}], [1e6])
    assert (result.outcome, engine.module.w.item()) == ("applied", -2)


@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
@pytest.mark.parametrize("stage", [1, 2])
def test_one_bad_value_in_one_shard_makes_every_shard_skip(launch, clusters, stage, bad):
    size = 4 * 2**18
    model = Dot(first=torch.ones(size), second=torch.ones(size))
    oracle, trainers = Oracle(model, clip=0), launch(2)
    together(trainers, remote.start, make_config(stage, clip=0), model, address=clusters[3])
    torch.manual_seed(0)
    good = {"first": torch.randn(size), "second": torch.randn(size)}
    together(trainers, remote.step_on, [good])
    before = trainers[0].call(remote.masters)

    poisoned = {**good, "second": good["second"].clone()}
    poisoned["second"][-1] = bad
    trainers[0].submit(remote.step_on, [good])
    results = [trainers[1].call(remote.step_on, [poisoned]), trainers[0].result()]
    assert [(result.outcome, result.step) for result in results] == [("skipped", 2)] * 2
    assert_same(trainers[0].call(remote.masters), before)
    assert "the gradient of second is not finite" in trainers[0].call(remote.log)

    # The moments and counts are untouched too.
    later = {name: torch.randn(size) for name in good}
    together(trainers, remote.step_on, [later])
    oracle.step([good])
    oracle.step([later])
    assert oracle.error(trainers[1].call(remote.masters)) < 1e-4


def test_a_dynamic_scale_falls_then_grows_and_the_scheduler_waits(attach):
    config = make_config(
        **PLAIN_SGD,
        **fp16(initial_scale_power=17, hysteresis=1, loss_scale_window=2),
        scheduler={"type": "ExponentialLR", "params": {"gamma": 0.5}},
        zerod={"job": "dynamic-scale"},
    )
    results = []
    for _ in range(6):  # A new trainer each time, which must carry on as the last one would have.
        engine = attach(Dot(w=torch.zeros(1)), config)
        results.append(train(engine, [{"w": torch.ones(1).half()}]))
        weight, skipped = engine.module.w.item(), engine.skipped_steps
        engine.close()
    assert [(result.outcome, result.loss_scale, result.lr) for result in results] == [
        ("skipped", 2**17, 1),
        ("skipped", 2**16, 1),
        ("applied", 2**15, 1),
        ("applied", 2**15, 0.5),
        ("applied", 2**15, 0.25),
        ("skipped", 2**16, 0.125),
    ]
    assert (weight, skipped) == (-1.75, 3)


@pytest.mark.parametrize("precision", [{}, BF16, fp16(initial_scale_power=4)], ids=str)
def test_when_every_step_overflows_an_error_names_the_tensor(attach, caplog, precision):
    engine = attach(Dot(fine=torch.ones(2), broken=torch.ones(2)), make_config(**precision))
    batch = {"fine": torch.ones(2), "broken": torch.tensor([1, torch.inf])}
    with pytest.raises(zerod.NonFiniteGradient, match="gradient of broken"):
        for _ in range(30):
            train(engine, [batch])
    assert caplog.text.count("step skipped: the gradient of broken") >= 4
    assert torch.equal(engine.full_state_dict()["fine"], torch.ones(2))


@pytest.mark.parametrize("precision", [BF16, fp16(auto_cast=True, loss_scale=1)], ids=str)
def test_batch_norm_trains_in_16_bits_and_other_buffers_keep_their_dtype(attach, precision):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model.register_buffer("frequencies", torch.tensor([1 / 3]))
    engine = attach(model, make_config(**precision))
    inputs = torch.randn(8, 4)
    engine.backward(engine(inputs.bfloat16() if precision is BF16 else inputs)[0].sum())
    assert engine.step().outcome == "applied"
    masters = engine.full_state_dict()
    assert masters["1.running_mean"].any()
    assert torch.equal(masters["frequencies"], torch.tensor([1 / 3]))
