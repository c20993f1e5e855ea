"""Every tier, stage, dtype and data path of a lone CUDA trainer against PyTorch."""

from functools import partial

import psutil
import pytest
import torch

import zerod
from harness import (
    BF16,
    DEVICE,
    GPU,
    GPU_BUDGET,
    Oracle,
    assert_same,
    check_engine,
    config_for,
    core,
    dot,
    elements,
    gpu_bytes,
    gradients,
    route,
    tiny,
    tokens,
    train_beside,
    usual_route,
)
from oracle import train
from plain_rules import RULES
from processes import eventually, has_ended

MIB = 2**20
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}
PRECISIONS = {torch.bfloat16: BF16, torch.float16: FP16}


def assert_trains_like_pytorch(attach, config, **settings):
    model = tiny()
    reference, engine = Oracle(model), attach(model, config, **settings)
    assert engine.device == DEVICE
    assert {parameter.device for parameter in model.parameters()} == {DEVICE}
    train_beside(engine, reference, range(4))
    check_engine(engine, reference)
    return engine


@pytest.mark.parametrize("stage", [1, 2, 3], ids="stage{}".format)
@pytest.mark.parametrize("tier", ["gpu", "cpu"])
def test_gpt2(attach, tier, stage):
    engine = assert_trains_like_pytorch(attach, config_for(tier, stage))
    assert route(engine) == usual_route(tier)
    if tier == "gpu":
        assert gpu_bytes(engine) >= 16 * elements(engine)
    else:
        assert gpu_bytes(engine) == 0


@pytest.mark.parametrize(
    "tier, settings, transport",
    [
        ("gpu", {"cuda_ipc": False}, "shm"),
        ("gpu", {"transport": "grpc"}, "grpc"),
        ("cpu", {"transport": "grpc"}, "grpc"),
    ],
    ids=["gpu-pinned", "gpu-grpc", "cpu-grpc"],
)
def test_without_ipc(attach, tier, settings, transport):
    engine = assert_trains_like_pytorch(attach, config_for(tier), **settings)
    assert route(engine) == (tier, transport)


def test_a_daemon_without_the_gpu_serves_the_cpu_and_nvme_tiers(attach, start_daemon, tmp_path):
    address = start_daemon("--nvme-dir", tmp_path).address
    for asked, given in [("gpu", "cpu"), ("nvme", "nvme")]:
        engine = assert_trains_like_pytorch(attach, config_for(asked), address=address)
        assert route(engine) == (given, "shm")


@pytest.mark.parametrize("tier, stage", [("gpu", 2), core("cpu", 3), ("nvme", 2)])
def test_a_rocm_build_needs_only_pytorchs_own_calls(
    attach, start_daemon, tmp_path, monkeypatch, tier, stage
):
    address = start_daemon(*GPU_BUDGET, "--nvme-dir", tmp_path).address
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.delattr(zerod._native, "cuda_uuid")
    model = tiny()
    reference, engine = Oracle(model), attach(model, config_for(tier, stage), address=address)
    train_beside(engine, reference, range(2))
    for each in (model, reference.master):
        each.norm.bias.data[0] += 1
    train_beside(engine, reference, range(2, 4))
    check_engine(engine, reference)
    assert route(engine) == ("cpu" if tier == "gpu" else tier, "shm")


def test_state_beyond_the_budget_overflows_onto_the_cpu(attach, start_daemon):
    small = start_daemon("--gpu", "0", "--gpu-memory", "64MiB")
    engine = assert_trains_like_pytorch(attach, config_for(), address=small.address)
    assert route(engine) == usual_route("gpu")
    assert 0 < gpu_bytes(engine) <= 48 * MIB < 16 * elements(engine)
    (card,) = small.status()["daemons"][0]["gpus"]
    assert gpu_bytes(engine) <= card["used_bytes"] <= card["budget_bytes"] == 64 * MIB


def test_the_private_daemon_gets_the_gpu_and_ends_with_the_job(attach):
    before = set(psutil.Process().children())
    engine = assert_trains_like_pytorch(attach, config_for(), address=None, gpu_memory="1GiB")
    assert route(engine) == usual_route("gpu")
    (private,) = (c for c in set(psutil.Process().children()) - before if c.name() == "zerod")
    engine.close()
    eventually(lambda: has_ended(private.pid))


def test_status_shows_the_gpu_and_a_job_gives_its_memory_back(attach, start_daemon):
    daemon = start_daemon(*GPU_BUDGET)

    def card():
        (only,) = daemon.status()["daemons"][0]["gpus"]
        return only

    engine = attach(dot(), config_for(), address=daemon.address)
    train(engine, [gradients(0)])
    job, busy, state_bytes = daemon.job(), card(), gpu_bytes(engine)
    assert [(s["tier"], s["gpu_bytes"]) for s in job["shards"]] == [("gpu", state_bytes)]
    assert [trainer["transports"] for trainer in job["trainers"]] == [["shm+ipc"]]
    properties = GPU.get_device_properties(DEVICE)
    assert str(properties.uuid) in busy["uuid"]
    assert (busy["model"], busy["budget_bytes"]) == (properties.name, 1024 * MIB)
    engine.close()
    eventually(lambda: card()["used_bytes"] <= busy["used_bytes"] - state_bytes)


@pytest.mark.parametrize("tier", ["gpu", "cpu"])
def test_a_tensor_that_is_larger_than_all_transfer_buffers(attach, tier):
    lengths = {"huge": 40_000_001, "few": 3}
    model = dot(lengths)
    reference, engine = Oracle(model), attach(model, config_for(tier))
    train_beside(engine, reference, range(2), partial(gradients, lengths=lengths))
    check_engine(engine, reference)


@pytest.mark.parametrize("state", ["fp32", "bf16", core("int8")])
def test_each_state_has_the_cpu_tiers_bits_and_saves_them(attach, tmp_path, state):
    lengths, results = {"large": 300_001, "few": 3}, []
    for tier in ("gpu", "cpu"):
        config = config_for(tier, clip=0, **BF16)
        for numbers in (range(2), range(2, 4)):
            engine = attach(dot(lengths), config, state=state)
            if numbers.start > 0:
                engine.load_checkpoint(tmp_path / tier)
            for step in numbers:
                train(engine, [gradients(step, lengths=lengths, dtype=torch.bfloat16)])
            engine.save_checkpoint(tmp_path / tier)
        assert route(engine) == usual_route(tier)
        results.append(engine.full_state_dict())
    assert_same(*results)
    assert not torch.equal(results[0]["large"], dot(lengths).large.cpu())


def test_sgd_with_momentum(attach):
    settings = {"lr": 0.5, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}
    model = tiny()
    reference = Oracle(model, lambda copy: torch.optim.SGD(copy.parameters(), **settings))
    engine = attach(model, config_for(optimizer=("SGD", settings)))
    train_beside(engine, reference, range(4))
    check_engine(engine, reference)
    assert route(engine) == usual_route("gpu")


@pytest.mark.parametrize("name", RULES)
def test_the_other_rules(attach, name):
    arguments, kind = RULES[name]
    model = dot()
    reference = Oracle(model, lambda copy: kind(copy.parameters(), **arguments))
    engine = attach(model, config_for(optimizer=(name, arguments)))
    train_beside(engine, reference, range(3), gradients)
    # Where Lion's direction is all but zero, rounding decides its sign.
    check_engine(engine, reference, 3e-3 if name == "Lion" else 1e-4)
    assert route(engine) == usual_route("gpu")


@pytest.mark.parametrize("dtype", PRECISIONS, ids=["bf16", "fp16"])
@pytest.mark.parametrize("tier", ["gpu", "cpu"])
def test_16_bit_masters_and_a_step_that_overflows(attach, tier, dtype):
    model, batch = dot(), partial(gradients, dtype=dtype)
    reference = Oracle(model, dtype=dtype)
    engine = attach(model, config_for(tier, **PRECISIONS[dtype]))
    train_beside(engine, reference, range(2), batch)

    before, poisoned = engine.full_state_dict(), batch(9)
    poisoned["many"][-1] = 1000 if dtype == torch.float16 else torch.inf
    assert train(engine, [batch(8), poisoned]).outcome == "skipped"
    assert_same(engine.full_state_dict(), before)

    train_beside(engine, reference, range(2, 4), batch)
    check_engine(engine, reference)
    assert route(engine) == usual_route(tier)


@pytest.mark.parametrize(
    "dtype, stage", [(torch.bfloat16, 3), (torch.float16, 2)], ids=["bf16-stage3", "fp16-stage2"]
)
def test_gpt2_in_16_bits(attach, dtype, stage):
    model = tiny()
    reference = Oracle(model, dtype=dtype)
    engine = attach(model, config_for("gpu", stage, **PRECISIONS[dtype]))
    # Masters that differ in their last bit round to other weights, and the runs then part.
    tolerance = 4 * torch.finfo(dtype).eps
    train_beside(engine, reference, range(3), tokens, tolerance)
    check_engine(engine, reference, tolerance)
    assert model.head.weight.dtype == dtype
    assert route(engine) == usual_route("gpu")
